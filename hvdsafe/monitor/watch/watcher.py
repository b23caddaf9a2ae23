"""Puts a rank's state together from its sources: the flight record, the kernel, stderr, its threads and its GPU.

Each source that may block has a thread of its own and keeps its latest finding. `look` only reads those.
"""

from __future__ import annotations

import mmap
import os
import signal
from concurrent.futures import Future
from typing import Callable

from hvdsafe.diagnosis.waiting import Finding
from hvdsafe.launchers import launcher
from hvdsafe.link.control import Control
from hvdsafe.model.evidence import Context, ContextState
from hvdsafe.model.facts import Facts
from hvdsafe.model.messages import AskProbe, Descriptors, Probed
from hvdsafe.model.state import (
    FINISHING_KERNELS,
    NEVER,
    Doing,
    Failure,
    Held,
    Inspector,
    Phase,
    Process,
    RankState,
    Trouble,
    Waiting,
)
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.watch import procfs
from hvdsafe.monitor.watch.gpu_use import SAMPLE_SECONDS, GpuUse, Training
from hvdsafe.monitor.watch.log_scanner import LogScanner
from hvdsafe.monitor.watch.process import RankProcess, count_oom_kills
from hvdsafe.monitor.watch.record_tracker import RecordTracker
from hvdsafe.monitor.watch.sampler import SamplerInputs, Stall
from hvdsafe.monitor.watch.signals import HandledSignals
from hvdsafe.monitor.watch.stall_watch import StallWatch
from hvdsafe.monitor.watch.stderr_reader import StderrReader
from hvdsafe.monitor.watch.step_times import StepTimes, lone_step
from hvdsafe.record import layout
from hvdsafe.record.reader import Reader
from hvdsafe.util import debug, threads

PROBE_SECONDS = 1.0
_WAITS = (Doing.VOTE, Doing.COLLECTIVE, Doing.SHUTDOWN, Doing.GPU_SYNC)
_OOM_WINDOW = 5.0


class Watcher:
    def __init__(
        self,
        process: RankProcess,
        descriptors: Descriptors,
        control: Control,
        assignment: CurrentAssignment,
        clock: Callable[[], float],
        look_soon: Callable[[], None],
    ) -> None:
        self._process, self._descriptors, self._control = process, descriptors, control
        self._assignment, self._clock, self.look_soon = assignment, clock, look_soon
        self._reader = Reader(mmap.mmap(descriptors.record, layout.SIZE))
        self._signals = HandledSignals(descriptors.signals)
        self.tracker = RecordTracker(clock())
        self._step_times = StepTimes(lambda: procfs.thread_times(process.pid))
        self.log_scanner = LogScanner()
        self.stderr = StderrReader(descriptors, assignment().options.read_stderr, self._hear)
        self.gpu = GpuUse(process.pid, control, assignment, self._training, clock)
        sources = SamplerInputs(process, control, self._signals.count, lambda: self.log_scanner.shuffle_reports)
        self.stall_watch = StallWatch(sources, clock)
        self.facts = Facts()
        self.state = RankState(assignment().rank, launcher.host_name(process.pid), process.pid, clock(), Phase.LOADING)
        self._gpu_fault, self._gpu_fault_checked_at = "", NEVER
        self._gpu_check: Future[None] | None = None
        self._oom_kills = (clock(), count_oom_kills())
        self._launcher: RankProcess | None = None
        self._is_suspended = False
        self.process_group = os.getpgid(process.pid)
        launcher_pid = launcher.process_above(process.pid)
        with debug.ignoring(OSError):
            self._launcher = RankProcess(launcher_pid) if launcher_pid else None

    def duties(self) -> dict[str, Callable[[], None]]:
        return {
            "stalls": self.stall_watch.run,
            "gpu": self.gpu.run,
            "stderr": lambda: self.stderr.follow(lambda: self._assignment().tick),
            "relay": self.stderr.keep_relay_running,
        }

    def look(self, is_being_traced: bool) -> RankState:
        """Brings the state up to date. For the monitor's main thread only."""
        self._reader.header[layout.MONITOR_TICKS] += 1
        before, assignment, tracker = self.state, self._assignment(), self.tracker
        if before.dead:
            self.state = before._replace(seen_at=self._clock())
            return self.state
        sighting = self._process.look()
        now, reading = self._clock(), self._reader.read()
        self.facts = reading.facts
        held = Held.NO if is_being_traced else sighting.held
        was_suspended, self._is_suspended = self._is_suspended, held is Held.STOPPED or self._waits_for_launcher()
        if self._is_suspended:
            tracker.pause(now)
        elif was_suspended:  # a job is resumed rank by rank, and the first to wake must give the others time
            tracker.liveness_tracker.restart_clock(now)
        stall = self.stall_watch.current
        self.stall_watch.pass_findings_to(tracker.liveness_tracker, counts_work=not tracker.pace.retrying)
        tracker.update(now, reading, assignment.options, assignment.size, stall.awaited)
        self._note_gpu_work(now)
        if stall.awaits_remote and not assignment.settings.is_timeout_given:
            tracker.allow_for_server()
        slow_after, services = assignment.options.slow_after, self.facts.service_threads
        self._step_times.update(now, reading.step_times, slow_after, self.gpu.device, services)
        alone = lone_step(tracker.past, now, slow_after, tracker.pace) if self.facts.may_step_alone else None
        process = self._of_living_process(now, held)
        self.state = before._replace(
            rank=assignment.rank,
            seen_at=now,
            phase=tracker.phase,
            work=tracker.work,
            pace=tracker.pace._replace(split=self._step_times.split, lone_step=alone),
            limit=tracker.limit,
            process=self._of_dead_process(now, process) if sighting.is_dead else process,
            trouble=self._trouble(now),
            inspector=self._inspector(now),
            device=self.gpu.device,
            liveness=tracker.liveness(now, assignment.options, stall.spins),
            groups=tracker.groups,
            queue=tracker.queue,
        )
        self.stall_watch.note_stall(self._stall(now))
        self._check_gpu_fault(now)
        return self.state

    def _note_gpu_work(self, now: float) -> None:
        stalled_since, worked_at = self.state.stalled_since, self.gpu.worked_at
        if now - stalled_since >= self._assignment().options.shortest_limit / 4:
            self.gpu.sample_in_stall(stalled_since)
        if worked_at - SAMPLE_SECONDS > stalled_since and not self.tracker.pace.retrying:
            self.tracker.liveness_tracker.note_work(worked_at, Finding(Waiting.OPAQUE, FINISHING_KERNELS))

    def read_facts(self) -> Facts:
        return self._reader.facts()

    def backend_record(self) -> bytes:
        return self._reader.backend_record()

    def _waits_for_launcher(self) -> bool:
        # Grid Engine suspends a job by stopping mpirun alone, and the ranks then block on their output.
        return self._launcher is not None and self._launcher.look().held is Held.STOPPED

    def _of_living_process(self, now: float, held: Held) -> Process:
        before = self.state.process
        process = before._replace(held=held, status=self._status_given(), is_saving=self.facts.is_saving)
        process = process._replace(is_stopping=self.facts.is_stopping)
        if held is Held.STOPPED and before.held is not Held.STOPPED:
            process = process._replace(stopped_at=now)
        if self.facts.has_left and before.left_at == NEVER:
            process = process._replace(left_at=now)
        if self._signals.take_request_to_end():
            step = self.tracker.pace.step
            is_repeated = now - before.signalled_at < 60 and step == before.signalled_step
            process = process if is_repeated else process._replace(signalled_at=now, signalled_step=step)
        if now - self._oom_kills[0] > _OOM_WINDOW and held is Held.NO and not self._process.look().is_exiting:
            self._oom_kills = (now, count_oom_kills())
        return process

    def _status_given(self) -> int | None:
        """Returns what the rank gave to sys.exit, unless it has caught that and trained on."""
        return self.facts.status if self.tracker.training_count <= self.facts.training_before_exit else None

    def _of_dead_process(self, now: float, process: Process) -> Process:
        status = self._process.status()
        oom_killed = status in (None, -signal.SIGKILL) and count_oom_kills() > self._oom_kills[1]
        return process._replace(held=Held.NO, died_at=now, status=status, oom_killed=oom_killed)

    def _trouble(self, now: float) -> Trouble:
        trouble, facts = self.state.trouble, self.facts
        if facts.failure not in (Failure.NONE, trouble.failure) and trouble.failure is not Failure.GPU_FAULT:
            trouble = trouble._replace(failure=facts.failure, failure_text=facts.failure_text, failed_at=now)
        elif not self.state.failed and self._gpu_fault:
            trouble = trouble._replace(failure=Failure.GPU_FAULT, failure_text=self._gpu_fault, failed_at=now)
        elif not self.state.failed and self.log_scanner.last_error:
            trouble = trouble._replace(thread_error=f"its log showed {self.log_scanner.last_error}")
        is_recent = self.tracker.pace.reductions <= facts.reductions_before_error
        last_error, failed_call = (facts.last_error, facts.failed_call) if is_recent else ("", "")
        trouble = trouble._replace(last_error=last_error, failed_call=failed_call)
        trouble = trouble._replace(timeout_logged_at=self.log_scanner.backend_timeout_at)
        return trouble._replace(thread_error=facts.thread_error) if facts.thread_error else trouble

    def _inspector(self, now: float) -> Inspector:
        # It repeats itself every period for as long as the stall lasts.
        is_fresh = now - self.log_scanner.stall_at < 2.5 * self.facts.stall_period + 1
        return Inspector(self.log_scanner.stall(), self.log_scanner.stall_at) if is_fresh else Inspector()

    def _hear(self, chunk: bytes) -> None:
        self.log_scanner.feed(chunk, self._clock(), self.state.pace.progress_at)
        if self.log_scanner.gpu_fault_at > self._gpu_fault_checked_at:
            self.look_soon()

    def _training(self) -> Training:
        return Training(self.state.pace, self.tracker.is_warm, self.tracker.input_share, self.facts.service_threads)

    def _stall(self, now: float) -> Stall | None:
        state, tracker, assignment = self.state, self.tracker, self._assignment()
        longest_pause = max(0.1, min(assignment.options.shortest_limit / 6, 5.0))
        usual = min(2 * max(state.pace.step_time, min(assignment.tick, 0.3)), longest_pause)
        since = max(state.pace.progress_at, state.pace.phase_at)
        keeps_pace = max(now - since, tracker.seconds_since_any_call) < usual
        is_waiting = tracker.activity.doing in _WAITS or state.pace.retrying or state.phase is Phase.INIT
        if keeps_pace or is_waiting or state.dead or state.stopped:
            return None
        return Stall(
            since,
            since + min(assignment.options.shortest_limit, state.limit.allowance) / 4,
            tracker.stepped_at,
            longest_pause,
            tracker.training_threads,
            self.facts.service_threads + self.facts.other_ranks,
            tracker.activity.traits,
            has_python=state.phase is not Phase.FINALIZING,
        )

    def _check_gpu_fault(self, now: float) -> None:
        logged_at, state = self.log_scanner.gpu_fault_at, self.state
        is_due = logged_at > self._gpu_fault_checked_at and now - max(state.pace.progress_at, state.work.since) > 0.3
        if is_due and (self._gpu_check is None or self._gpu_check.done()):
            self._gpu_fault_checked_at = logged_at
            self._gpu_check = threads.start("fault", self._confirm_gpu_fault)

    def _confirm_gpu_fault(self) -> None:
        # A line in the log may be a quotation or a child's. Only the driver can say that the context is lost.
        self._gpu_fault = next((found.error for found in self.probe_gpus() if found.state is ContextState.FAULT), "")
        self.look_soon()

    def probe_gpus(self, seconds: float = PROBE_SECONDS) -> tuple[Context, ...]:
        answer = self._control.ask_within(seconds + 1.5, AskProbe(seconds), Probed)
        contexts = answer.contexts if answer else ()
        self.gpu.note_contexts(contexts)
        return contexts
