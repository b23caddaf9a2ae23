"""What a program can tell hvdsafe: a step is done, a block has its own limit, the GPU should have finished."""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
from collections.abc import Iterator
from time import monotonic_ns

from hvdsafe.errors import CudaError, CudaTimeout, OptionError
from hvdsafe.gpu.probe import probe
from hvdsafe.model.evidence import ContextState
from hvdsafe.model.state import Doing, Failure
from hvdsafe.options import deadline
from hvdsafe.rank.session import session
from hvdsafe.record import notes as note_texts
from hvdsafe.record.layout import GIVEN_STEP, STEPPED_AT, STEPS, Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util import values
from hvdsafe.util.text import duration
from hvdsafe.votes import channel


def step(**notes: object) -> None:
    """Marks progress. The last notes, such as the epoch, batch or file, appear in the report.

    A whole number under the name `global_step` is the position that all messages show.
    """
    options = session.options
    if not options.enabled:
        return
    if channel.is_tracing():
        channel.refuse_tracing("step")
    if options.sync_steps:
        _synchronize_step(notes)
    header = recorder.header
    header[STEPS] += 1
    header[STEPPED_AT] = monotonic_ns()
    if notes:
        recorder.write_notes(notes)
        given = notes.get("global_step")
        if given is not None and isinstance(given, numbers.Integral) and 0 <= int(given) < sys.maxsize:
            header[GIVEN_STEP] = int(given) + 1


def _synchronize_step(notes: dict[str, object]) -> None:
    # The work may be that of the last notes or of these, as step() may come before or after it. The report gets both.
    marked = note_texts.show_all(notes)
    synchronize(math.inf, f" at step {recorder.header[STEPS] + 1}" + (f" ({marked})" if marked else ""))


def section(name: str, *, timeout: object = None) -> contextlib._GeneratorContextManager[None]:
    """Returns a context manager and decorator that names a block.

    With `timeout`, that is the block's only limit, on this rank and on those that wait for it. It is a hard deadline.
    """
    if not isinstance(name, str):
        raise OptionError('section needs a name, as in @hvdsafe.section("upload", timeout=3600).')
    # With "off", the block still has a limit of its own, which is never reached.
    return _section(name, math.inf if timeout is None else min(deadline(timeout), values.LONGEST))


@contextlib.contextmanager
def _section(name: str, seconds: float) -> Iterator[None]:
    if session.options.enabled:
        channel.refuse_tracing("section")
    section_id = recorder.open_section(name, seconds)
    try:
        yield
    finally:
        recorder.close_section(section_id)


def cuda_synchronize(timeout: object = None) -> None:
    """Waits for this process's GPU work. Returns at once if it has no CUDA context.

    A missed `timeout` or a sticky error ends the job with a report. Before `init`, or where nothing ends the job, it
    raises CudaTimeout or CudaError instead; without a `timeout`, it then waits as long as the option of that name.
    """
    channel.refuse_tracing("cuda_synchronize")
    synchronize(deadline(timeout), "")


def synchronize(seconds: float, when: str) -> None:
    is_watched = session.is_monitored() and session.is_up
    if is_watched and session.options.action == "abort":
        patience = seconds + session.options.gpu_dump + 60  # the monitor ends the job first
    else:
        patience = min(seconds, session.options.timeout.seconds) if math.isinf(seconds) else seconds
    slot = recorder.thread.slot
    outer = slot.enter(Activity(Doing.GPU_SYNC, "cuda_synchronize", timeout=seconds))
    try:
        for context in probe.run(patience):
            device = f"CUDA device {context.device}"
            if context.state is ContextState.FAULT and is_watched:
                session.fail_and_await_end(Failure.GPU_FAULT, f"{device} reports {context.error}{when}")
            if context.error:
                raise CudaError(f"{device} reports {context.error}{when}.")
            if context.state is not ContextState.IDLE:
                raise CudaTimeout(f"{device} did not finish its work within {duration(patience)}.")
    finally:
        slot.enter(outer)
