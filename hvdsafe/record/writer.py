"""The rank's side of the flight record. Outside the sample of timed steps, no hook makes a system call or locks."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import json
import marshal
import mmap
import os
import threading
import time
from functools import partial
from time import monotonic_ns
from typing import Any

from hvdsafe.model.facts import Facts
from hvdsafe.record import layout, notes
from hvdsafe.record.layout import ENTERED_AT, FINISHED_AT, IDLE, Activity, Cell, Section
from hvdsafe.record.stopwatch import stopwatch
from hvdsafe.util import codec, threads
from hvdsafe.util.text import shorten

# Of very many open sections, the record has room for this many of each: the outermost, the innermost, and those whose
# limit runs out first.
_SECTIONS_OF_EACH_KIND = 32
_PLAIN_TYPES = frozenset((int, float, str, bool, type(None)))
_NOTES_START = layout.NOTES.offset
_NOTES_ROOM = layout.NOTES.size - layout.FRAME_OVERHEAD


class CallObserver(abc.ABC):
    """Is told of each call that a hook sees, and may hold the thread or raise."""

    @abc.abstractmethod
    def reset(self) -> None: ...

    @abc.abstractmethod
    def note_submission(self, collective: str) -> None:
        """Notes that a collective is being started whose wait comes later."""

    @abc.abstractmethod
    def note_entry(self, slot: Slot, activity: Activity, arguments: tuple[Any, ...] = ()) -> None: ...

    @abc.abstractmethod
    def note_exit(self, slot: Slot, has_failed: bool) -> None: ...


class Slot:
    """One thread's part of the record. It is free again once the thread has ended."""

    __slots__ = ("_counted_at", "_free", "_memory", "_pid", "current", "frame", "words")

    def __init__(self, memory: memoryview, free: list[memoryview] | None = None, is_shared: bool = False) -> None:
        self._memory, self._free, self._pid = memory, free, os.getpid()
        self.words = memory[: layout.SLOT_WORDS_SIZE].cast("Q")
        self.frame = memoryview(bytearray(layout.ACTIVITY_SIZE)) if is_shared else memory[layout.SLOT_WORDS_SIZE :]
        self.current = IDLE
        self._counted_at = [0] * (layout.BATCHES + 1)  # when each kind of call last finished
        self.words[layout.THREAD] = threads.own_native_id()

    def enter(self, activity: Activity) -> Activity:
        """Returns the outer activity, to hand to `finish` or `fail`."""
        outer = self.current
        if recorder.observer:
            recorder.observer.note_entry(self, activity)
        if stopwatch.owner is self.words:
            stopwatch.switch(outer, activity)
        self.current = activity
        self.words[ENTERED_AT] = monotonic_ns()
        self.frame[:] = activity.encoded
        return outer

    def finish(self, outer: Activity) -> None:
        if recorder.observer:
            recorder.observer.note_exit(self, has_failed=False)
        now, counter = monotonic_ns(), self.current.counter
        if now >= stopwatch.due:
            stopwatch.note_finish(self.words, self.current, outer, now, self._counted_at[counter])
        self.words[counter] += 1
        self.words[FINISHED_AT] = self._counted_at[counter] = now
        self.current = outer
        self.frame[:] = outer.encoded

    def fail(self, outer: Activity) -> None:
        if recorder.observer:
            recorder.observer.note_exit(self, has_failed=True)
        collective = self.current.traits & layout.COLLECTIVE
        self.words[layout.FAILED_COLLECTIVES if collective else layout.FAILED_CALLS] += 1
        self.enter(outer)

    def __del__(self, getpid: Any = os.getpid) -> None:
        # A forked child drops the other threads' slots before any handler can take the shared memory from it.
        if self._free is not None and getpid() == self._pid:
            self.frame[:] = bytes(len(self.frame))
            self.words[layout.THREAD] = 0
            self._free.append(self._memory)


class _ThreadSlot(threading.local):
    def __init__(self, first: list[Slot], free: list[memoryview], shared: memoryview) -> None:
        try:
            self.slot = first.pop() if first else Slot(free.pop(), free)
        except IndexError:  # more threads than slots
            self.slot = Slot(shared, is_shared=True)


class Recorder:
    """Writes to private memory until `attach` gives it the shared one, so that callers never need to check."""

    def __init__(self) -> None:
        self._sections: dict[int, tuple[Section, float]] = {}  # each with the time at which its limit runs out
        self._ids = itertools.count(1)
        self.observer: CallObserver | None = None
        self.detach()

    def attach(self, memory: mmap.mmap | bytearray) -> None:
        """Writes to `memory` from now on. The calling thread becomes the training thread."""
        self._lock = threading.RLock()
        self._memory = view = memoryview(memory)
        self.header = view[: layout.HEADER_SIZE].cast("Q")
        self.header[layout.STEPPED_AT] = monotonic_ns()
        starts = range(layout.HEADER_SIZE, layout.NOTES.offset, layout.SLOT_SIZE)
        first, *others, shared = (view[start : start + layout.SLOT_SIZE] for start in starts)
        self.thread = _ThreadSlot([Slot(first)], others[::-1], shared)  # the monitor reads up to the last in use
        self.training_slot = self.thread.slot
        if self.observer:
            self.observer.reset()
        self.facts = Facts()
        self._members: dict[str, str] = {}
        stopwatch.attach(partial(self._write_bytes, layout.STEP_TIMES), lambda: self.facts.service_threads)
        self._write_sections()  # one may be open around init

    def detach(self) -> None:
        self.attach(mmap.mmap(-1, layout.SIZE, mmap.MAP_PRIVATE))

    def hide_this_thread(self) -> None:
        """Stops recording this thread. Its calls are hvdsafe's own, and no progress of the program's."""
        self.thread.slot = Slot(memoryview(bytearray(layout.SLOT_SIZE)))

    def note_pause(self, seconds: float) -> None:
        """Notes a pause.

        The framework may now sleep for this long, which is no hang. The next finished call ends the pause.
        """
        header, now = self.header, monotonic_ns()
        left = header[layout.PAUSED_AT] + header[layout.PAUSE] - now
        header[layout.PAUSE], header[layout.PAUSED_AT] = max(int(seconds * 1e9), left), now

    def write_notes(self, given: dict[str, Any]) -> None:
        # marshal is several times faster than JSON, and both ends are the same Python.
        payload = marshal.dumps(given) if _PLAIN_TYPES.issuperset(map(type, given.values())) else None
        if payload is None or len(payload) > _NOTES_ROOM:
            payload = marshal.dumps(_as_text(given))
        framed = layout.frame(payload)
        self._memory[_NOTES_START : _NOTES_START + len(framed)] = framed

    def note_facts(self, **changes: Any) -> None:
        with self._lock:
            self.facts = dataclasses.replace(self.facts, **changes)
            self._write(layout.FACTS, codec.encode(self.facts))

    def note_error(self, text: str, call: str) -> None:
        """Notes an error that has left a framework's call, and that the program may catch."""
        self.note_facts(last_error=text, failed_call=call, reductions_before_error=self.total(layout.REDUCTIONS))

    def note_backend_record(self, content: bytes) -> None:
        with self._lock:
            self._write_bytes(layout.BACKEND_RECORD, content)

    def error_since_last_step(self) -> str:
        return self.facts.last_error if self.total(layout.REDUCTIONS) <= self.facts.reductions_before_error else ""

    def note_exit_status(self, status: int) -> None:
        self.note_facts(status=status, training_before_exit=self._training_count())

    def exit_status(self) -> int | None:
        """Returns what the program gave to sys.exit, unless it has caught that and trained on."""
        return self.facts.status if self._training_count() <= self.facts.training_before_exit else None

    def _training_count(self) -> int:
        return self.total(layout.REDUCTIONS) + self.header[layout.STEPS]

    def total(self, word: int) -> int:
        """Returns the sum over all threads."""
        words = self._memory[layout.HEADER_SIZE : layout.NOTES.offset].cast("Q")
        return sum(words[word :: layout.SLOT_SIZE // words.itemsize])

    def note_members(self, packed_ranks: str) -> int:
        """Notes the members of a process set.

        Returns their key, which is all that an activity has room for, and is never 0.
        """
        with self._lock:
            key = next(self._ids)
            self._members[str(key)] = packed_ranks
            while not self._write(layout.MEMBERS, self._members):
                del self._members[next(iter(self._members))]
        return key

    def open_section(self, name: str, timeout: float) -> int:
        with self._lock:
            section = Section(next(self._ids), shorten(name, 80), timeout, threads.own_native_id(), monotonic_ns())
            self._sections[section.id] = (section, time.monotonic() + timeout)
            self._write_sections()
        return section.id

    def close_section(self, section_id: int) -> None:
        with self._lock:
            self._sections.pop(section_id, None)
            self._write_sections()

    def _write_sections(self) -> None:
        # At any moment, the garbage collector may close the section of an abandoned generator on this very thread.
        written = None
        while written != self._sections:
            written = self._sections.copy()
            self._write(layout.SECTIONS, _most_telling(list(written.values())))

    def _write(self, cell: Cell, content: object) -> bool:
        return self._write_bytes(cell, json.dumps(content, ensure_ascii=False).encode(errors="replace"))

    def _write_bytes(self, cell: Cell, payload: bytes) -> bool:
        framed = layout.frame(payload)
        if len(framed) > cell.size:
            return False
        self._memory[cell.offset : cell.offset + len(framed)] = framed
        return True


def _most_telling(opened: list[tuple[Section, float]]) -> list[Section]:
    count = _SECTIONS_OF_EACH_KIND
    if len(opened) > 3 * count:
        most_urgent = sorted(opened, key=lambda entry: entry[1])[:count]
        opened = sorted({*opened[:count], *most_urgent, *opened[-count:]})
    return [section for section, _ in opened]


def _as_text(given: dict[str, Any]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for key, value in given.items():
        candidate = {**kept, shorten(key, 40): notes.show(value)}
        if len(marshal.dumps(candidate)) > _NOTES_ROOM:
            break
        kept = candidate
    return kept


recorder = Recorder()
