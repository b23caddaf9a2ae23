"""Each way in which a job dies, under a real launcher."""

import signal

import pytest

from tests.jobs.harness import LIMIT, assert_ended, stacks_of, wait_for_log

portable = pytest.mark.portable

COMPILED_STEP = """
    hvdsafe.init()

    @tf.function
    def step(hang):
        def blocking_op(hang):
            if hang:
                block_for_ever()
            return 1.0
        return hvd.allreduce(tf.py_function(blocking_op, [hang], tf.float32), name="gradients")

    for index in range(5):
        step(tf.constant(index == 3 and rank in HANGING))
"""


def killed_by(number):
    return 128 + number, number  # Open MPI adds 128, and MPICH does not


@pytest.mark.parametrize("hanging", [[0], [1, 2], [0, 1, 2]])
def test_blocked_in_a_graph_op(jobs, hanging):
    outcome = jobs.run(f"HANGING = {hanging}\n", COMPILED_STEP, ranks=3)
    report = assert_ended(outcome, "stuck", hanging, frame="block_for_ever")
    assert "PyFuncOp::Compute" in stacks_of(report, hanging[0])


def test_a_system_monitor_on_a_waiting_rank_hides_no_hang(jobs):
    system_monitor = """
        HANGING = [1]
        if rank == 0:
            threading.Thread(target=read_slowly, args=[600], daemon=True).start()
    """
    assert_ended(jobs.run(system_monitor, COMPILED_STEP), "stuck", [1], frame="block_for_ever")


def test_without_ptrace_horovod_names_the_rank_in_a_compiled_step(jobs, no_ptrace):
    outcome = jobs.run_program(
        jobs.script(
            """
            hvdsafe.init()
            queue = tf.queue.FIFOQueue(1, tf.float32, shapes=[()])
            step = tf.function(lambda hang: hvd.allreduce(tf.cond(hang, queue.dequeue, lambda: 1.0)))
            for index in range(5):
                step(tf.constant(index == 3 and rank == 1))
            """
        ),
        launcher=[no_ptrace, "mpirun", "-np", "3", "--bind-to", "none"],
        timeout=6,
        warn_after=0.5,
    )
    report = assert_ended(outcome, "stuck", [1], frame="<module>")
    assert "ptrace is forbidden" in outcome.log and "Suspect: rank 1 in tf.function" in outcome.log
    assert not any(group["native"] for group in report["stacks"])


@portable
def test_blocked_on_a_lock_with_descendants(jobs):
    outcome = jobs.run(
        """
        hvdsafe.init()
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        subprocess.run("setsid sleep 600 &", shell=True)
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                time.sleep(600)
            os._exit(0)
        train()
        hvdsafe.step(file="part\\n\\x1b[31m7")
        if rank == 1:
            block_for_ever()
        train()
        """,
        ranks=3,
        warn_after=0.7,
    )
    report = assert_ended(outcome, "stuck", [1], frame="block_for_ever")
    assert [group["ranks"] for group in report["stacks"]] == [[1], [0, 2]]
    assert 'in allreduce "gradients"' in report["others"] or "in allreduce" in report["others"]
    assert "Suspect: rank 1" in outcome.log
    assert r"file=part\n\x1b[31m7" in outcome.log


@portable
def test_all_ranks_hold_the_gil_without_ptrace(jobs, no_ptrace):
    launcher = [no_ptrace, "mpirun", "-np", "1"]
    outcome = jobs.run("hvdsafe.init(); train(); hold_the_gil()", launcher=launcher, exit_code=99)
    assert_ended(outcome, "stuck", [0], status=99, frame="hold_the_gil")


def test_one_rank_holds_the_gil(jobs):
    outcome = jobs.run_program("-m", "hvdsafe.drill.job", "gil", "--rank=0")
    assert_ended(outcome, "stuck", [0], frame="hold_the_gil")


def test_ranks_in_a_barrier_of_mpi4py_are_not_blamed(jobs):
    outcome = jobs.run(
        """
        from mpi4py import MPI
        hvdsafe.init()
        train()
        block_for_ever() if rank == 0 else MPI.COMM_WORLD.Barrier()
        """
    )
    assert_ended(outcome, "stuck", [0], frame="block_for_ever")


def test_input_never_yields_inside_keras(jobs):
    outcome = jobs.run(
        """
        import horovod.tensorflow.keras as hvd_keras
        hvdsafe.init()

        def examples():
            for index in range(20):
                if rank == 1 and index == 5:
                    block_for_ever()
                yield [[1.0]], [[1.0]]

        spec = tf.TensorSpec([1, 1])
        model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
        model.compile(hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD()), "mse")
        model.fit(tf.data.Dataset.from_generator(examples, output_signature=(spec, spec)), verbose=0)
        """
    )
    assert_ended(outcome, "input_stall", [1], frame="block_for_ever")


def test_a_loader_thread_died(jobs):
    outcome = jobs.run(
        """
        import queue
        hvdsafe.init()
        train()
        batches = queue.Queue()
        threading.Thread(target=raise_an_error if rank == 0 else lambda: batches.put(1), name="loader").start()
        while batches.empty():  # polling is no sign of life
            time.sleep(0.05)
        train()
        """
    )
    report = assert_ended(outcome, "stuck", [0])
    assert "thread loader died of ValueError: the drill's exception" in report["why"]


def test_a_loader_process_died(jobs):
    outcome = jobs.run(
        """
        import multiprocessing
        hvdsafe.init()
        train()
        batches = multiprocessing.Queue()
        multiprocessing.Process(target=raise_an_error if rank == 1 else lambda: batches.put(1)).start()
        for batch in hvdsafe.iterate(iter(batches.get, None)):
            train()
        """
    )
    assert "ValueError: the drill's exception" in assert_ended(outcome, "input_stall", [1])["why"]


@pytest.mark.parametrize("rank", [pytest.param(0, marks=portable), 1])
def test_stopped(jobs, rank):
    outcome = jobs.run_program("-m", "hvdsafe.drill.job", "frozen", f"--rank={rank}")
    assert_ended(outcome, "frozen", [rank], frame="stop_process")


def test_disk_sleep(jobs):
    outcome = jobs.run(
        """
        def sleep_uninterruptibly():
            # The caller of posix_spawn is in state D until its child has opened this pipe, which nobody writes to.
            os.mkfifo("pipe")
            os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", os.O_RDONLY, 0)])

        hvdsafe.init()
        train()
        sleep_uninterruptibly() if rank == 1 else train()
        """
    )
    assert "disk sleep" in assert_ended(outcome, "frozen", [1], frame="sleep_uninterruptibly")["why"]


def test_a_collective_on_one_rank_only(jobs):
    outcome = jobs.run(
        """
        hvdsafe.init()
        train()
        if rank == 0:
            hvd.allgather(tf.ones(1), name="metrics")
        train()
        """,
        ranks=3,
    )
    why = assert_ended(outcome, "mismatch", [0], frame="<module>")["why"]
    assert "allgather" in why and "allreduce" in why


@portable
def test_different_barriers_need_no_deadline(jobs):
    outcome = jobs.run("hvdsafe.init(); hvdsafe.barrier('save' if rank == 1 else 'epoch')", ranks=3, timeout="1h")
    why = assert_ended(outcome, "mismatch", [1])["why"]
    assert 'barrier "save"' in why and 'barrier "epoch"' in why


def test_endless_steps_pass_busy_timeout(jobs):
    outcome = jobs.run_program("-m", "hvdsafe.drill.job", "late", "--rank=0", busy_timeout=4)
    assert_ended(outcome, "late", [0], frame="step_for_ever")


@pytest.mark.parametrize(
    ("fault", "call", "cause"),
    [
        ("block_for_ever", "agree(True, timeout=2)", "stuck"),
        ("step_for_ever", "barrier('epoch', timeout='2s')", "late"),
    ],
)
def test_a_missed_deadline(jobs, fault, call, cause):
    outcome = jobs.run(f"hvdsafe.init(); {fault}() if rank == 1 else hvdsafe.{call}", timeout="1h")
    assert "passed its deadline of 2s" in assert_ended(outcome, cause, [1], frame=fault)["why"]


def test_an_outer_section_still_counts(jobs):
    outcome = jobs.run(
        """
        hvdsafe.init()
        train()
        if rank == 0:
            with hvdsafe.section("upload", timeout=3), hvdsafe.section("part", timeout="1h"):
                step_for_ever()
        train()
        """
    )
    assert 'section "upload" passed' in assert_ended(outcome, "late", [0])["why"]


def test_a_deadline_holds_without_a_monitor(jobs):
    outcome = jobs.run(
        "hvdsafe.init(); hvdsafe.barrier(); block_for_ever() if rank else hvdsafe.barrier('b', timeout=1)", enabled="no"
    )
    assert (outcome.status, outcome.reports, outcome.survivors) == (75, [], [])
    assert 'barrier "b" passed its deadline' in outcome.log


@portable
def test_an_exception_beside_a_thread_and_peers_that_retry(jobs):
    outcome = jobs.run(
        """
        hvdsafe.init()
        threading.Thread(target=block_for_ever).start()
        train()
        if rank == 1:
            raise_an_error()
        while True:
            try:
                train()
            except Exception:
                pass
        """,
        timeout="1h",
    )
    report = assert_ended(outcome, "exception", [1], status=1, frame="raise_an_error")
    assert report["why"] == "ValueError: the drill's exception"


def test_an_exception_under_another_excepthook_runs_the_exit_handlers(jobs):
    outcome = jobs.run(
        """
        import atexit
        atexit.register(tell, "cleaned up", rank)
        hvdsafe.init()
        sys.excepthook = sys.__excepthook__
        train()
        if rank == 0:
            raise_an_error()
        train()
        """,
        timeout="1h",
    )
    assert_ended(outcome, "exception", [0], status=1, frame="raise_an_error")
    assert "cleaned up 0" in outcome.log


@pytest.mark.parametrize(
    ("fault", "rank", "number", "frame"),
    [
        pytest.param("read_a_null_pointer", 1, signal.SIGSEGV, "read_a_null_pointer", marks=portable),
        ("os.abort", 0, signal.SIGABRT, "<module>"),
        pytest.param("get_killed", 0, signal.SIGKILL, None, marks=portable),
    ],
)
def test_a_fatal_signal(jobs, fault, rank, number, frame):
    outcome = jobs.run(
        f"""
        hvdsafe.init()
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        train()
        if rank == {rank}:
            {fault}()
        train()
        """,
        timeout="1h",
    )
    report = assert_ended(outcome, "crash", [rank], status=killed_by(number), frame=frame)
    assert number.name in report["why"]


@pytest.mark.parametrize(
    ("leave", "wait", "status"),
    [pytest.param("sys.exit()", "train()", 75, marks=portable), ("sys.exit(3)", "hvdsafe.barrier()", 3)],
)
def test_one_rank_leaves(jobs, leave, wait, status):
    outcome = jobs.run(f"hvdsafe.init(); train(); {leave} if rank == 0 else {wait}", timeout="1h")
    assert "hvdsafe.iterate" in assert_ended(outcome, "early_exit", [0], status=status)["next"]


@portable
def test_one_rank_never_reaches_init(jobs):
    outcome = jobs.run_program("-m", "hvdsafe.drill.job", "init_timeout", "--rank=0", ranks=3, startup_timeout=6)
    assert_ended(outcome, "init_timeout", [0], status=(75, 9))  # MPICH reports its kill of the rank without a monitor


def test_init_never_returns(jobs):
    script = """
        from mpi4py import MPI
        hvdsafe.init([MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()][rank])  # each waits on another communicator
    """
    assert assert_ended(jobs.run(script, startup_timeout=3), "init_timeout", [])["suspects"] == [0, 1]


def test_under_run_the_rank_before_init_has_a_stack(jobs):
    script = jobs.script("block_for_ever() if rank == 1 else hvd.init()")
    outcome = jobs.run_program("-m", "hvdsafe", "run", script, startup_timeout=4)
    assert_ended(outcome, "init_timeout", [1], frame="block_for_ever")


@pytest.mark.parametrize("order", ["block(); hvdsafe.init()", pytest.param("hvdsafe.init(); block()", marks=portable)])
def test_one_rank_never_finishes_exiting(jobs, order):
    outcome = jobs.run(f"block = block_at_exit if rank == 1 else int; {order}; train()", timeout="1h", exit_timeout=2)
    assert_ended(outcome, "exit_timeout", [1], frame="block_for_ever")


def test_abort_runs_callbacks_that_cannot_hold_it_up(jobs):
    outcome = jobs.run(
        """
        hvdsafe.init()
        hvdsafe.on_abort(block_for_ever)
        hvdsafe.on_abort(raise_an_error)
        hvdsafe.on_abort(lambda abort: tell("told", rank, abort.cause, os.path.exists(abort.report)))
        hvdsafe.abort("the loss is NaN") if rank == 1 else train()
        """,
        timeout="1h",
        callback_timeout=1,
    )
    assert assert_ended(outcome, "requested", [1])["why"] == "the loss is NaN"
    for text in ("told 0 requested True", "told 1 requested True", "did not finish within", "raised ValueError"):
        assert text in outcome.log


@portable
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_blames_nobody_and_ends_everything(jobs, number):
    script = """
        hvdsafe.init()
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        train()
        tell("ready")
        train_until("never")
    """
    with jobs.start(script, timeout="1h") as job:
        wait_for_log(job, "ready", 2)
        job.process.send_signal(number)
        outcome = job.finish(LIMIT, grace=10)
    assert outcome.status is not None
    assert (outcome.reports, outcome.survivors) == ([], []), outcome.log


def test_a_job_whose_report_folder_cannot_be_written_still_ends(jobs):
    (jobs.folder / "a-file").touch()
    env = {"TMPDIR": str(jobs.folder)}
    outcome = jobs.run("hvdsafe.init(); train(); block_for_ever()", launcher=[], dir="a-file/reports", env=env)
    assert (outcome.status, outcome.survivors) == (75, [])
    (fallback,) = jobs.folder.glob("hvdsafe-*/report.txt")
    assert "block_for_ever" in fallback.read_text() and str(fallback) in outcome.log
