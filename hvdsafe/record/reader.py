"""The monitor's side of the flight record. A torn frame is never believed: its last whole value stands."""

from __future__ import annotations

import json
import marshal
import mmap
import time
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

from hvdsafe.model.facts import Facts
from hvdsafe.record import layout, notes, position
from hvdsafe.record.layout import IDLE, Activity, Cell, Section, StepTime
from hvdsafe.util import codec


class SlotReading(NamedTuple):
    words: Sequence[int]
    activity: Activity


class Reading(NamedTuple):
    read_at: int  # on the clock of the record's own times
    steps: int
    stepped_at: int
    slots: Sequence[SlotReading]  # up to the last that has ever been used
    sections: Sequence[Section]
    facts: Facts
    notes: str
    members: Mapping[str, str]  # the packed ranks of process sets, by their keys
    step_times: Sequence[StepTime]
    position: str = ""
    own_steps_seen: int = 0
    paused_at: int = 0
    pause: float = 0.0
    backward_passes: int = 0


UNUSED_SLOT = SlotReading([0] * (layout.SLOT_WORDS_SIZE // 8), IDLE)
_NO_FACTS = Facts()


def _step_times(raw: bytes) -> list[StepTime]:
    return list(map(StepTime._make, layout.STEP_TIME.iter_unpack(raw)))


class Reader:
    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self._memory = memory
        self.header = memoryview(memory)[: layout.HEADER_SIZE].cast("Q")
        self._raw_slots = [bytes(layout.SLOT_SIZE)] * layout.SLOTS
        self._slots = [UNUSED_SLOT] * layout.SLOTS
        self._used = 1
        self._cells: dict[Cell, tuple[bytes, Any]] = {}

    def read(self) -> Reading:
        all_slots = bytes(self._memory[layout.HEADER_SIZE : layout.NOTES.offset])
        while not all_slots.endswith(bytes((layout.SLOTS - self._used) * layout.SLOT_SIZE)):
            self._used += 1
        for index in range(self._used):
            raw = all_slots[index * layout.SLOT_SIZE : (index + 1) * layout.SLOT_SIZE]
            if raw != self._raw_slots[index]:
                self._raw_slots[index] = raw
                self._slots[index] = SlotReading(
                    memoryview(raw[: layout.SLOT_WORDS_SIZE]).cast("Q").tolist(),
                    Activity.decode(raw[layout.SLOT_WORDS_SIZE :]) or self._slots[index].activity,
                )
        reductions = sum(slot.words[layout.REDUCTIONS] for slot in self._slots[: self._used])
        return Reading(
            read_at=time.monotonic_ns(),
            steps=self.header[layout.STEPS],
            stepped_at=self.header[layout.STEPPED_AT],
            slots=self._slots[: self._used],
            sections=self._cell(layout.SECTIONS, lambda raw: [Section(*entry) for entry in json.loads(raw)]) or [],
            facts=self.facts(),
            notes=self._cell(layout.NOTES, lambda raw: notes.show_all(marshal.loads(raw))) or "",
            members=self._cell(layout.MEMBERS, json.loads) or {},
            step_times=self._cell(layout.STEP_TIMES, _step_times) or [],
            position=position.read(self.header).in_words(reductions),
            backward_passes=self.header[layout.BACKWARD_PASSES],
            own_steps_seen=self.header[layout.OWN_STEPS_SEEN],
            paused_at=self.header[layout.PAUSED_AT],
            pause=self.header[layout.PAUSE] / 1e9,
        )

    def facts(self) -> Facts:
        return self._cell(layout.FACTS, lambda raw: codec.decode(Facts, json.loads(raw))) or _NO_FACTS

    def backend_record(self) -> bytes:
        return self._cell(layout.BACKEND_RECORD, bytes) or b""

    def _cell(self, cell: Cell, decode: Callable[[bytes], Any]) -> Any:
        known_head, content = self._cells.get(cell, (bytes(layout.FRAME_OVERHEAD), None))
        head = bytes(self._memory[cell.offset : cell.offset + layout.FRAME_OVERHEAD])
        if head != known_head:
            end = cell.offset + min(layout.frame_length(head), cell.size)
            payload = layout.unframe(head + self._memory[cell.offset + layout.FRAME_OVERHEAD : end])
            if payload:
                content = decode(payload)
                self._cells[cell] = (head, content)
        return content
