"""The probe's real ctypes path against the simulated driver, each case in a fresh process."""

import pytest

CASES = [
    "nothing_is_loaded_initialised_or_created",
    "one_active_device_of_two",
    "work_on_either_stream",
    "a_wait_that_timed_out_does_not_stand_in_for_the_next",
    "sticky_and_harmless_errors",
    "a_call_that_blocks_is_no_pending_work",
    "two_threads_synchronize_at_once",
    "a_wedged_driver_costs_one_thread",
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("driver", ["old_driver", "new_driver"])
def test_probe(jobs, request, driver, case):
    outcome = jobs.run(f"probing.{case}", launcher=[], env={"LD_LIBRARY_PATH": str(request.getfixturevalue(driver))})
    assert outcome.status == 0, outcome.log
