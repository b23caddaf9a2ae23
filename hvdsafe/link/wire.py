"""What travels between monitors, and its bytes: bounded JSON. Whatever is malformed raises `Malformed`."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Dict, NamedTuple, Tuple

from hvdsafe.model import messages
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.messages import Message
from hvdsafe.model.state import NEVER, RankState
from hvdsafe.util import codec
from hvdsafe.util.codec import Malformed

# Monitors of different versions do not understand each other. Raise this when a message changes its meaning.
VERSION = 10
MAX_MESSAGE = 2 << 20
PackedState = Dict[str, Any]


class OtherVersion(Malformed):
    pass


class Answer(NamedTuple):
    question_id: str
    ranks: str  # packed: equal answers travel once
    evidence: Evidence


@dataclass(frozen=True)
class News(Message):
    """Goes up."""

    states: Tuple[Any, ...]  # packed
    answers: Tuple[Answer, ...] = ()


@dataclass(frozen=True)
class Beat(Message):
    """Comes down in return for news."""


@dataclass(frozen=True)
class Question(Message):
    id: str
    packed: Any  # one of the leader's messages


@dataclass(frozen=True)
class Bye(Message):
    """A hub leaves on purpose, so its silence is no lost host."""

    state: Any  # packed


def encode(message: Message) -> bytes:
    return json.dumps({"version": VERSION, "message": messages.pack(message)}, separators=(",", ":")).encode()


def decode(raw: bytes) -> Message:
    if len(raw) > MAX_MESSAGE:
        raise Malformed("too long")
    try:
        envelope = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Malformed("not JSON") from error
    if not isinstance(envelope, dict):
        raise Malformed("not an object")
    if envelope.get("version") != VERSION:
        raise OtherVersion("from another version of hvdsafe")
    return messages.unpack(envelope.get("message"))


class _Field(NamedTuple):
    part: str  # empty for the state's own
    default: object
    decode: codec.Decode
    is_time: bool


def _fields_of(kind: Any, part: str) -> dict[str, _Field]:
    fields = {}
    for name, decode_field in codec.field_decoders(kind).items():
        default = kind._field_defaults.get(name)
        if name not in _PARTS:
            fields[name] = _Field(part, default, decode_field, is_time=default == NEVER)
    return fields


_PARTS: dict[str, Any] = {
    name: type(default) for name, default in RankState._field_defaults.items() if isinstance(default, tuple)
}
_FIELDS = _fields_of(RankState, "")
for _name, _kind in _PARTS.items():
    _FIELDS.update(_fields_of(_kind, _name))


def pack_state(state: RankState, now: float) -> PackedState:
    """Returns one flat object without the defaults.

    Times travel as ages, so that two hosts' clocks are never compared.
    """
    packed = {}
    for name, field in _FIELDS.items():
        value = getattr(getattr(state, field.part) if field.part else state, name)
        if value != field.default:
            packed[name] = round(now - value, 4) if field.is_time else codec.encode(value)
    return packed


def unpack_state(packed: Any, now: float, size: int) -> RankState:
    parts: dict[str, dict[str, Any]] = {"": {}}
    try:
        for name, data in packed.items():
            field = _FIELDS[name]
            value = field.decode(data)
            if field.is_time and math.isinf(value):
                raise ValueError(f"{name} is infinite")
            parts.setdefault(field.part, {})[name] = now - value if field.is_time else value
        state = RankState(**parts.pop(""), **{part: _PARTS[part](**fields) for part, fields in parts.items()})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Malformed(f"bad state: {error}") from error
    if not 0 <= state.rank < size or state.seen_at == NEVER:
        raise Malformed("no such rank, or no time")
    return state
