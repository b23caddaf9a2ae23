"""The sources of evidence. Those of one depth run side by side, each under its own time limit."""

from __future__ import annotations

import dataclasses
import functools
import signal
import time
from typing import Callable, NamedTuple

from hvdsafe.jobdir.store import JobFolder
from hvdsafe.link.control import Control
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence, PythonThread
from hvdsafe.model.frames import is_users
from hvdsafe.model.messages import AskStep, Collect, Depth, KeepBackendRecord, Ping, Step
from hvdsafe.model.signatures import Term
from hvdsafe.model.state import Failure, Phase
from hvdsafe.monitor.collect import blockers, children
from hvdsafe.monitor.collect.gpu_dump import DumpTaker
from hvdsafe.monitor.collect.stacks import NATIVE_LIMIT, StackTaker, merge, parse_dump
from hvdsafe.monitor.watch.watcher import PROBE_SECONDS, Watcher
from hvdsafe.options import Options
from hvdsafe.util import debug, threads

_DUMPED_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class Sources(NamedTuple):
    """The rank, as collectors reach it."""

    watcher: Watcher
    stacks: StackTaker
    dumps: DumpTaker
    control: Control
    options: Options
    folder: JobFolder


class Collector(NamedTuple):
    name: str  # follows "Missing for rank 3:"
    depth: Depth
    collect: Callable[[Sources, Collect], Evidence]
    seconds: float  # its limit, beyond the request's patience
    is_wanted: Callable[[Collect], bool] = lambda _: True


def _python_stacks(sources: Sources, request: Collect) -> Evidence:
    watcher = sources.watcher
    watcher.gpu.wake()  # a GPU not yet found must be asked for now: taking native stacks will stop the rank
    if watcher.state.phase is Phase.FINALIZING:
        return NO_EVIDENCE
    found = Evidence(python=sources.stacks.ask(request.patience) or sources.stacks.all_by_signal(watcher.facts))
    if any(is_users(frame.file) for frame in found.main_frames):
        return found
    # An exception may have unwound the program since the last look at the record.
    return Evidence(python=found.python, traceback=watcher.read_facts().traceback)


def _offered_stacks(sources: Sources, request: Collect) -> Evidence:
    is_finalizing = sources.watcher.state.phase is Phase.FINALIZING
    return NO_EVIDENCE if is_finalizing else Evidence(python=sources.stacks.ask(request.patience))


def _main_thread_from_outside(sources: Sources, request: Collect) -> Evidence:
    """Reads the stack of a rank that is stopped or holds the GIL from its memory."""
    if not sources.options.native_stacks or _offered_stacks(sources, request).python:
        return NO_EVIDENCE
    pid = sources.watcher.state.pid
    return Evidence(python=merge([PythonThread("MainThread", True, 1, children.main_threads([pid])[0].get(pid, ()))]))


def _traceback(sources: Sources, _: Collect) -> Evidence:
    # Apart from the stacks, so that a failed rank has its traceback even if those do not come in time.
    facts = sources.watcher.read_facts()
    return NO_EVIDENCE if facts.failure is Failure.NONE else Evidence(traceback=facts.traceback)


def _blockers(sources: Sources, _: Collect) -> Evidence:
    watcher = sources.watcher
    awaited = watcher.stall_watch.current.awaited.union(watcher.tracker.training_threads)
    return NO_EVIDENCE if watcher.state.dead else Evidence(blockers=blockers.find(watcher.state.pid, awaited))


def _children(sources: Sources, request: Collect) -> Evidence:
    if sources.watcher.state.dead or not sources.options.native_stacks:
        return NO_EVIDENCE
    at_other_ends = [pid for blocker in _blockers(sources, request).blockers for pid in blocker.children]
    return children.look_at(sources.watcher.stall_watch.current.children.union(at_other_ends))


def _step_count(sources: Sources, request: Collect) -> Evidence:
    answer = sources.control.ask_within(request.patience, AskStep(), Step)
    return Evidence(position=answer.position) if answer else NO_EVIDENCE


def _backend_record(sources: Sources, request: Collect) -> Evidence:
    watcher = sources.watcher
    if not watcher.state.dead:
        sources.control.ask_within(request.patience, KeepBackendRecord(), Ping)
    content = watcher.backend_record()
    if not content:
        return NO_EVIDENCE
    folder = sources.folder.path / Term.BACKEND_RECORD_FOLDER.text
    try:
        sources.folder.create()
        folder.mkdir(exist_ok=True)
        (folder / f"rank_{watcher.state.rank}").write_bytes(content)
    except OSError as error:
        return Evidence(missing=(f"the backend's record: {error}",))
    return Evidence(backend_records=str(folder))


def _gpu_contexts(sources: Sources, request: Collect) -> Evidence:
    if sources.control.ask_within(request.patience, Ping(), Ping) is None:
        return NO_EVIDENCE  # the probe needs the GIL
    return Evidence(contexts=sources.watcher.probe_gpus())


def _native_stacks(sources: Sources, _: Collect) -> Evidence:
    if sources.watcher.state.dead:
        return NO_EVIDENCE
    if not sources.options.native_stacks:
        return Evidence(missing=("native stacks: the option native_stacks is off",))
    return sources.stacks.by_ptrace(sources.watcher.facts)


def _gpu_figures(sources: Sources, request: Collect) -> Evidence:
    sample, is_blocked = sources.watcher.gpu.fresh_sample(request.patience)
    missing = ("fresh GPU figures: NVML does not answer, which points to the driver",) if is_blocked else ()
    return Evidence(gpu=sample, missing=missing)


def _last_words(sources: Sources, _: Collect) -> Evidence:
    watcher, state = sources.watcher, sources.watcher.state
    watcher.stderr.await_relay(0.1)
    watcher.stderr.catch_up()
    words = watcher.log_scanner.last_words(state.pace.progress_at)
    if not (state.dead or state.failed or state.trouble.thread_error or words.quote):
        words = dataclasses.replace(words, tail=())
    # Children that crash write their dumps to the same log.
    status = state.process.status
    wrote_a_dump = state.dead and (status is None or -status in _DUMPED_SIGNALS)
    dump = watcher.log_scanner.crash_dump(state.process.died_at) if wrote_a_dump else ""
    return Evidence(last_words=words, python=parse_dump(dump, None))


def _events(sources: Sources, _: Collect) -> Evidence:
    return sources.watcher.tracker.past.as_evidence(sources.watcher.state.seen_at)


def _main_thread(sources: Sources, _: Collect) -> Evidence:
    return Evidence(python=sources.stacks.main_by_signal())


def _kernels(sources: Sources, request: Collect) -> Evidence:
    return sources.dumps.name_kernels(request.patience, triggers=request.depth is Depth.RUNNING_KERNELS)


def _dump_file(sources: Sources, request: Collect) -> Evidence:
    return sources.dumps.keep(request.patience)


# Where two give the same field, the earlier one stands.
COLLECTORS = (
    Collector("Python stacks", Depth.GLANCE, _offered_stacks, 0.3),
    Collector("what its threads wait for", Depth.CLOSER_LOOK, _blockers, 0.7),
    Collector("its children", Depth.CLOSER_LOOK, _children, children.LIMIT + 1),
    Collector("the main thread's stack", Depth.CLOSER_LOOK, _main_thread_from_outside, children.LIMIT + 1),
    Collector("Python stacks", Depth.ALL_RANKS, _python_stacks, 0.7),
    Collector("the traceback", Depth.ALL_RANKS, _traceback, 0.7),
    # Before native stacks are taken: a call that a tracer has interrupted may no longer tell what it is.
    Collector("what its threads wait for", Depth.ALL_RANKS, _blockers, 0.7, lambda asked: asked.takes_native_stacks),
    Collector("the GPU probe", Depth.ALL_RANKS, _gpu_contexts, PROBE_SECONDS + 1.7, lambda asked: asked.probes_gpus),
    Collector("last words", Depth.SUSPECTS, _last_words, 0.4),
    Collector(
        "native stacks", Depth.SUSPECTS, _native_stacks, NATIVE_LIMIT + 1, lambda asked: asked.takes_native_stacks
    ),
    Collector("its children", Depth.SUSPECTS, _children, children.LIMIT + 1, lambda asked: asked.takes_native_stacks),
    Collector("GPU figures", Depth.SUSPECTS, _gpu_figures, 0.2),
    Collector("recent activities", Depth.SUSPECTS, _events, 0.4),
    Collector("its step count", Depth.STEP_COUNT, _step_count, 0.3),
    Collector("the backend's record", Depth.BACKEND_RECORD, _backend_record, 0.5),
    Collector("the main thread's stack", Depth.MAIN_THREAD, _main_thread, 0.7),
    Collector("the kernel's name", Depth.RUNNING_KERNELS, _kernels, 0.5),
    Collector("the kernel's name", Depth.FAULTED_KERNELS, _kernels, 0.5),
    Collector("the GPU's dump", Depth.DUMP_FILE, _dump_file, 0.5),
)


def _wanted(request: Collect) -> list[Collector]:
    return [collector for collector in COLLECTORS if collector.depth is request.depth and collector.is_wanted(request)]


def time_limit(request: Collect) -> float:
    return request.patience + max(collector.seconds for collector in _wanted(request))


def collect(sources: Sources, request: Collect) -> Evidence:
    began, found = time.monotonic(), NO_EVIDENCE
    running = [
        (collector, threads.start("collect", functools.partial(collector.collect, sources, request)))
        for collector in _wanted(request)
    ]
    for collector, future in running:
        if not threads.finishes(future, began + request.patience + collector.seconds - time.monotonic()):
            part = Evidence(missing=(f"{collector.name}: no answer in time",))
        elif future.exception():
            part = Evidence(missing=(f"{collector.name}: internal error {future.exception()!r}",))
        else:
            part = future.result()
        found = found.with_additions(part)
    debug.log(f"collected for {request.depth.value}: {', '.join(name for name, got in vars(found).items() if got)}")
    return found
