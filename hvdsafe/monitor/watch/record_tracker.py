"""Turns successive readings of the flight record into a rank's work, pace and limits. The time is passed in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from hvdsafe.diagnosis import learning
from hvdsafe.diagnosis.liveness import LivenessTracker
from hvdsafe.diagnosis.waiting import Finding
from hvdsafe.model.signatures import Term
from hvdsafe.model.state import ENTERING_CALLS, Doing, GpuQueue, Groups, Limit, Liveness, Pace, Phase, Waiting, Work
from hvdsafe.monitor.watch.recent_past import RecentPast
from hvdsafe.options import Options
from hvdsafe.record import layout
from hvdsafe.record.layout import IDLE, Activity, Section
from hvdsafe.record.reader import UNUSED_SLOT, Reading, SlotReading
from hvdsafe.util.text import duration

_UNSEEN = Activity(Doing.CALL, "Python code or an unseen collective", layout.COLLECTIVE)
_RETRIES = 3  # failed collectives in a row that show a retry loop rather than one caught error
_AROUND_A_PAUSE = 1.0  # for the Python code between it and the next call
_SHARE_SECONDS = 10.0
_CALLS_OF_A_WARM_LONE_RANK = 20  # alone, Horovod skips its collectives


def _finished_at(reading: Reading) -> int:
    return max(reading.stepped_at, *(slot.words[layout.FINISHED_AT] for slot in reading.slots))


def _total(word: int, slots: Sequence[SlotReading]) -> int:
    return sum(slot.words[word] for slot in slots)


class RecordTracker:
    def __init__(self, now: float) -> None:
        self.phase = Phase.LOADING
        self.work = Work(since=now)
        self.pace = Pace(starting=True, phase_at=now)
        self.liveness_tracker = LivenessTracker(now)
        self.limit = Limit()
        self.groups = Groups()
        self.queue = GpuQueue()
        self.activity = IDLE  # of the training thread
        self.training_threads: tuple[int, ...] = ()  # the one that called init, and those that take part in collectives
        self.stepped_at = 0.0  # when one of them last finished anything, on the kernel's monotonic clock
        self.training_count = 0  # of its reductions and marked steps
        self.is_warm = False  # a training step has finished, so nothing is compiled for the first time any more
        self.seconds_since_any_call = 0.0  # finished, on any thread
        self.next_deadline = math.inf  # of the hard ones that have not passed
        self.input_share = 0.0
        self.timings = learning.Timings()
        self.past = RecentPast()
        self._previous_read_at = self._read_at = now
        self._counts_changed_at = now
        self._seconds_averaged = 0.0
        self._reading: Reading | None = None
        self._slot_since = [now] * layout.SLOTS
        self._slot_lag = [0.0] * layout.SLOTS
        self._section_since: dict[int, float] = {}
        self._awaited_sections: Sequence[Section] = ()
        self._failures_in_a_row = 0

    def liveness(self, now: float, options: Options, spins: bool) -> Liveness:
        stalled_since = max(self.pace.progress_at, self.pace.phase_at, self.limit.excused_at)
        hold = min(options.shortest_limit, options.busy_timeout, self.limit.allowance) / 2
        return self.liveness_tracker.liveness(now, stalled_since, self.limit.excused_at >= now, spins, hold)

    def pause(self, now: float) -> None:
        """Moves all times on. The rank has been stopped since the last reading, and that time does not count."""
        seconds, pace = now - self._read_at, self.pace
        self.pace = pace._replace(
            progress_at=pace.progress_at + seconds,
            synced_at=pace.synced_at + seconds,
            phase_at=pace.phase_at + seconds,
        )
        self.liveness_tracker.shift(seconds)
        self.work = self.work._replace(since=self.work.since + seconds)
        self.limit = self.limit._replace(excused_at=self.limit.excused_at + seconds)
        self._slot_since = [since + seconds for since in self._slot_since]
        self._section_since = {key: since + seconds for key, since in self._section_since.items()}

    def update(self, now: float, reading: Reading, options: Options, size: int, awaited: Collection[int] = ()) -> None:
        """`awaited` are the threads that the training thread waits for."""
        self._previous_read_at, self._read_at = self._read_at, now
        elapsed = now - self._previous_read_at
        work_before, step_before, active_before = self.work, self.pace.step, self._active_at()
        before, self._reading = self._reading, reading
        if reading.facts.phase is not self.phase:
            self.phase, self._slot_since[0], self._slot_lag[0] = reading.facts.phase, now, 0.0
            self.pace = self.pace._replace(phase_at=now)
            self.liveness_tracker.restart_clock(now)
        if before is None or reading.slots != before.slots or reading.steps != before.steps:
            self._note_movement(now, before or reading, reading)
            self._note_counts(reading, size)
            self._note_training_threads(reading)
        sections = [found for found in reading.sections if found.thread in (*self.training_threads, *awaited)]
        self._note_sections(now, reading, sections)
        self.work = self._work(reading, sections)
        self._note_groups(now, before or reading, reading, options)
        self._keep_statistics(now, elapsed, reading, work_before, step_before)
        self.seconds_since_any_call = (reading.read_at - _finished_at(reading)) / 1e9
        self.limit = self._hard_limits(now, reading, sections)
        if options.timeout.auto and self.is_warm and self._active_at() != active_before:
            self._learn(work_before, max(self.pace.step - step_before, 0), quiet=now - active_before)
        self.limit = _with_pause(self._with_allowance(reading, options), reading)._replace(
            rescue_seconds=reading.facts.rescue_seconds, is_init_optional=reading.facts.is_init_optional
        )

    def allow_for_server(self) -> None:
        """Gives a rank that waits for an unseen server as long as its program gives its own collectives."""
        seconds = self.groups.longest_wait_limit
        if seconds > self.limit.allowance:
            reason = f"it waits for a server, and the process group's timeout is {duration(seconds)}"
            self.limit = self.limit._replace(allowance=seconds, allowance_reason=reason)

    def _when(self, stamp: int, reading: Reading) -> float:
        """Returns the time of something that the last reading did not have.

        The rank's clock runs on while the job is suspended.
        """
        return max(self._read_at - (reading.read_at - stamp) / 1e9, self._previous_read_at)

    def _active_at(self) -> float:
        return max(self.pace.progress_at, self.liveness_tracker.alive_at, self.limit.excused_at)

    def _note_movement(self, now: float, before: Reading, reading: Reading) -> None:
        since_before = self._slot_since[0]
        for index, (old, new) in enumerate(itertools.zip_longest(before.slots, reading.slots, fillvalue=UNUSED_SLOT)):
            if old.words != new.words or old.activity.encoded != new.activity.encoded:
                has_deadline = new.activity.timeout < math.inf
                self._slot_since[index] = self._when(new.words[layout.ENTERED_AT], reading) if has_deadline else now
                began = self._when(max(new.words[layout.ENTERED_AT], new.words[layout.FINISHED_AT]), reading)
                self._slot_lag[index] = round(max(self._slot_since[index] - began, 0.0), 3)

        def grew(word: int, slots: int = layout.SLOTS) -> int:
            return _total(word, reading.slots[:slots]) - _total(word, before.slots[:slots])

        if grew(layout.FAILED_COLLECTIVES):
            self.pace = self.pace._replace(raised_at=now)
        # Feeder threads finish calls without end while the step they feed is stuck, so theirs count only between steps.
        counted = layout.SLOTS if reading.slots[0].activity.doing is Doing.PYTHON else 1
        lag = now - self._when(_finished_at(reading), reading)
        if grew(layout.COLLECTIVES) or grew(layout.REDUCTIONS):
            self.pace = self.pace._replace(progress_at=now, progress_lag=lag, synced_at=now)
            self._failures_in_a_row = 0
        elif grew(layout.LOCAL_CALLS, counted) or reading.steps != before.steps:
            self.pace = self.pace._replace(progress_at=now, progress_lag=lag)
            self._failures_in_a_row = 0
        elif grew(layout.FAILED_COLLECTIVES):
            self._failures_in_a_row += grew(layout.FAILED_COLLECTIVES)
        elif self._failures_in_a_row < _RETRIES and grew(layout.BATCHES, counted):
            self.liveness_tracker.note_work(now, Finding(Waiting.ADVANCING, "it is taking batches"))
        elif self._failures_in_a_row < _RETRIES and self._slot_since[0] != since_before:
            self.liveness_tracker.note_work(now, Finding(Waiting.OPAQUE, ENTERING_CALLS))

    def _note_training_threads(self, reading: Reading) -> None:
        first, *others = (slot.words for slot in reading.slots)
        training = [first, *(words for words in others if words[layout.COLLECTIVES] or words[layout.REDUCTIONS])]
        self.training_threads = tuple(filter(None, (words[layout.THREAD] for words in training)))
        self.stepped_at = max(reading.stepped_at, *(words[layout.FINISHED_AT] for words in training)) / 1e9

    def _note_counts(self, reading: Reading, size: int) -> None:
        reductions = _total(layout.REDUCTIONS, reading.slots)
        collectives = reductions + _total(layout.COLLECTIVES, reading.slots)
        calls = collectives + _total(layout.LOCAL_CALLS, reading.slots)
        self.training_count = reductions + reading.steps
        # A first step() comes before the first step as often as after it.
        self.is_warm = bool(reductions) or reading.steps > 1 or (size == 1 and calls >= _CALLS_OF_A_WARM_LONE_RANK)
        is_alone_and_going = size == 1 and self.phase >= Phase.RUNNING and calls > 1
        self.pace = self.pace._replace(
            starting=not (collectives or self.is_warm or is_alone_and_going),
            step=reading.steps or calls,
            counts_calls=not reading.steps,
            is_warm=self.is_warm,
            reductions=reductions,
            votes=_total(layout.VOTES_BEGUN, reading.slots),
        )

    def _note_groups(self, now: float, before: Reading, reading: Reading, options: Options) -> None:
        groups = reading.facts.groups
        if [count.begun for count in groups.counts] != [count.begun for count in before.facts.groups.counts]:
            self._counts_changed_at = now
        stand_still = now - max(self._counts_changed_at, self.pace.synced_at) >= 2 * options.count_period
        self.groups = groups if stand_still or reading.facts.has_left else groups._replace(counts=())
        queue = reading.facts.queue
        if before is reading or queue != before.facts.queue:
            self.queue = queue._replace(gives_up_at=now + queue.gives_up_at - reading.read_at / 1e9)

    def _note_sections(self, now: float, reading: Reading, awaited: Sequence[Section]) -> None:
        known = self._section_since
        self._section_since = {
            section.id: known.get(section.id, self._when(section.opened_at, reading)) for section in reading.sections
        }
        has_opened = any(section.id not in known for section in awaited)
        has_closed = any(section.id not in self._section_since for section in self._awaited_sections)
        self._awaited_sections = awaited
        if (has_opened or has_closed) and self._failures_in_a_row < _RETRIES:
            self.liveness_tracker.note_work(now, Finding(Waiting.OPAQUE, "it is going through sections"))

    def _work(self, reading: Reading, sections: Sequence[Section]) -> Work:
        self.activity = activity = reading.slots[0].activity
        index = 0
        if activity.doing in (Doing.PYTHON, Doing.INPUT):
            # Training or voting may happen on another thread.
            for other, slot in enumerate(reading.slots):
                if other and slot.activity.traits & layout.COLLECTIVE:
                    index, activity = other, slot.activity
        if activity.doing is Doing.PYTHON and reading.facts.is_blind:
            activity = _UNSEEN
        return Work(
            doing=activity.doing,
            name=activity.name,
            collective=bool(activity.traits & layout.COLLECTIVE),
            background=index > 0,
            among=reading.members.get(str(activity.among), ""),
            since=self._slot_since[index],
            since_lag=self._slot_lag[index],
            section=" > ".join(section.name for section in sections)[-200:],
        )

    def _hard_limits(self, now: float, reading: Reading, awaited: Sequence[Section]) -> Limit:
        # Any thread's deadline holds. But only a section that training waits for excuses the rank.
        limit, deadlines = Limit(excused_at=self.limit.excused_at, has_section=bool(reading.sections)), [math.inf]
        for section in reading.sections:
            if section.timeout < math.inf:
                ends_at = self._section_since[section.id] + section.timeout
                deadlines.append(ends_at)
                if section in awaited:
                    limit = limit._replace(excused_at=now, excused_until=max(limit.excused_until, ends_at))
                if now >= ends_at:
                    limit = limit._replace(overdue=_overdue(f'section "{section.name}"', section.timeout))
        for slot, since in zip(reading.slots, self._slot_since):
            activity = slot.activity
            waits_for_gpu = activity.doing is Doing.GPU_SYNC
            if waits_for_gpu and activity.timeout < math.inf:
                limit = limit._replace(excused_at=now)
            deadlines.append(since + activity.timeout)
            if now - since >= activity.timeout:
                limit = limit._replace(overdue=_overdue(activity.name, activity.timeout), gpu_is_overdue=waits_for_gpu)
        self.next_deadline = min(at for at in deadlines if at > now)
        return limit

    def _with_allowance(self, reading: Reading, options: Options) -> Limit:
        is_first_run = bool(self.activity.traits & layout.FIRST_RUN)
        is_past_shutdown = reading.facts.has_left and self.phase is Phase.RUNNING
        if is_past_shutdown or (reading.facts.is_blind and not self.is_warm):
            return self.limit._replace(allowance=math.inf, allowance_reason="no limit applies")
        name, seconds = "timeout", options.timeout.seconds
        if self.pace.starting or self.phase <= Phase.INIT or (is_first_run and not self.is_warm):
            name, seconds = "startup_timeout", options.startup_timeout
        elif options.timeout.auto and self.is_warm and not is_first_run and self.phase is Phase.RUNNING:
            learned = self.timings.limit(learning.kind_of(self.work.section, self.activity.name), seconds)
            if learned is not None:
                return self.limit._replace(allowance=learned[0], allowance_reason=learned[1], is_learned=True)
        return self.limit._replace(allowance=seconds, allowance_reason=f"{name} is {duration(seconds)}")

    def _learn(self, earlier: Work, steps: int, quiet: float) -> None:
        if earlier.doing is not Doing.PYTHON:
            self.timings.add(learning.kind_of(earlier.section, ""), steps, 0.0)  # gaps too short to be seen
        runs = int(self.work.since != earlier.since or steps > 0)
        self.timings.add(learning.kind_of(earlier.section, earlier.name), runs, quiet)

    def _keep_statistics(self, now: float, elapsed: float, reading: Reading, earlier: Work, step_before: int) -> None:
        work, pace = self.work, self.pace
        if work.since != earlier.since or work.section != earlier.section or self.past.is_empty:
            self.past.note_activity(now, " > ".join(filter(None, (work.section, work.name))) or "Python")
        if pace.step != step_before:
            finished_at = self._when(_finished_at(reading), reading)
            self.past.note_step(finished_at, reading.steps or reading.own_steps_seen or pace.step)
        # A moving average, which begins with the first step and not at zero.
        self._seconds_averaged = min(self._seconds_averaged + elapsed, _SHARE_SECONDS) if not pace.starting else elapsed
        weight = min(elapsed / self._seconds_averaged, 1.0) if elapsed else 0.0
        waits_for_input = float(self.activity.doing is Doing.INPUT)
        waits_for_peers = float(self.activity.doing in (Doing.VOTE, Doing.COLLECTIVE))
        self.input_share += weight * (waits_for_input - self.input_share)
        self.pace = pace._replace(
            notes=reading.notes,
            position=reading.position,
            backward_passes=reading.backward_passes,
            loop=reading.facts.loop,
            retrying=self._failures_in_a_row >= _RETRIES and now - pace.raised_at < 60,
            wait_share=round(pace.wait_share + weight * (waits_for_peers - pace.wait_share), 4),
            step_time=pace.step_time if pace.step == step_before else self.past.median_step_time(),
        )


def _with_pause(limit: Limit, reading: Reading) -> Limit:
    seconds, first = reading.pause + _AROUND_A_PAUSE, reading.slots[0].words
    if reading.paused_at <= max(reading.stepped_at, first[layout.FINISHED_AT]):
        return limit
    if seconds <= limit.allowance:
        return limit._replace(pause=seconds)
    reason = Term.FRAMEWORK_PAUSE.text.format(seconds=duration(reading.pause))
    return limit._replace(allowance=seconds, allowance_reason=reason, is_learned=False, pause=seconds)


def _overdue(name: str, timeout: float) -> str:
    return f"{name} passed its deadline of {duration(timeout)}"
