"""Messages as bytes: bounded JSON objects. Whatever is malformed raises `Malformed` and nothing else."""

from __future__ import annotations

import json
from typing import Any

from hvdsafe.diagnosis.state import NEVER, TIME_FIELDS, RankState
from hvdsafe.record.control import Message
from hvdsafe.record.layout import Doing, Phase

MAX_MESSAGE = 2 << 20
_MAX_TEXT = 4096
_DEFAULTS = {**RankState._field_defaults, "rank": -1}
_TYPES: dict[str, tuple[type, ...]] = {
    name: (int,) if default is None else (float, int) if isinstance(default, float) else (type(default),)
    for name, default in _DEFAULTS.items()
}
_TYPES.update(phase=(int,), doing=(str,), stall=(list,))
_TIMES = frozenset(TIME_FIELDS)
_PHASES = {phase.value: phase for phase in Phase}
_DOINGS = {doing.value: doing for doing in Doing}


class Malformed(ValueError):
    pass


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode(raw: bytes) -> Message:
    if len(raw) > MAX_MESSAGE:
        raise Malformed("too long")
    try:
        message = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Malformed("not JSON") from error
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise Malformed("no type")
    return message


def pack_state(state: RankState, now: float) -> Message:
    """Times travel as ages, so that the clocks of two hosts are never compared."""
    packed: Message = {}
    value: Any
    for name, value in zip(RankState._fields, state):
        if value != _DEFAULTS[name]:
            packed[name] = round(now - value, 4) if name in _TIMES else value
    return packed


def unpack_state(packed: Any, now: float, size: int) -> RankState:
    if type(packed) is not dict:
        raise Malformed("a state must be an object")
    fields = {}
    try:
        for name, value in packed.items():
            kind = type(value)
            if kind not in _TYPES[name] or (kind is str and len(value) > _MAX_TEXT):
                raise Malformed(f"bad {name}")
            if kind in (int, float) and not -1e15 < value < 1e15:
                raise Malformed(f"{name} is out of range")
            fields[name] = now - value if name in _TIMES else value
        if "phase" in fields:
            fields["phase"] = _PHASES[fields["phase"]]
        if "doing" in fields:
            fields["doing"] = _DOINGS[fields["doing"]]
        if "stall" in fields:
            fields["stall"] = tuple((str(ranks), str(names)) for ranks, names in fields["stall"])
        state = RankState(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise Malformed(f"bad state: {error}") from error
    if not 0 <= state.rank < size or state.seen_at == NEVER:
        raise Malformed("no such rank, or no time")
    return state
