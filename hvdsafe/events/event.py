"""The JSON of an event, and the file in the job's folder that keeps them."""

from __future__ import annotations

import datetime
import enum
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Dict

from hvdsafe.util import scrub
from hvdsafe.util.text import printable

FILE = "events.jsonl"
JobEvent = Dict[str, Any]


class Kind(enum.Enum):
    STALL = "stall"
    SLOW = "slow"
    RECOVERED = "recovered"
    ABORT = "abort"
    RESTART = "restart"
    GIVE_UP = "give_up"
    TEST = "test"


def make(
    kind: Kind,
    headline: str,
    *,
    job: str,
    attempt: int,
    ranks: Iterable[int] = (),
    hosts: Iterable[str] = (),
    **details: object,
) -> JobEvent:
    # A chat shows only `text`, so that names the job and the hosts too.
    named_hosts = sorted(set(filter(None, hosts)))
    where = f", on {', '.join(named_hosts[:4])}{', ...' if named_hosts[4:] else ''}" if named_hosts else ""
    return {
        "event": kind.value,
        "job": job,
        "attempt": attempt,
        "time": datetime.datetime.now().astimezone().isoformat(timespec="milliseconds"),
        "ranks": sorted(ranks),
        "hosts": named_hosts,
        "text": printable(f"{headline[:1].upper()}{headline[1:]} (hvdsafe, job {job}{where})"),
        **scrub.data(details),
    }


def keep(event: JobEvent, folder: Path) -> None:
    with (folder / FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(event) + "\n")
