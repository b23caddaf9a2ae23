"""The JSON of an event, and the file in the job's folder that keeps them."""

from __future__ import annotations

import datetime
import enum
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Dict

from hvdsafe.events.services import without_markup
from hvdsafe.util import scrub
from hvdsafe.util.text import printable, shorten

FILE = "events.jsonl"
_LONGEST_HEADLINE = 1500  # Discord takes 2,000 characters in all
JobEvent = Dict[str, Any]


class Kind(enum.Enum):
    STALL = "stall"
    SLOW = "slow"
    RECOVERED = "recovered"
    ABORT = "abort"
    FINISHED = "finished"
    RESTART = "restart"
    GIVE_UP = "give_up"
    TEST = "test"


def make(
    kind: Kind,
    headline: str,
    *,
    name: str,
    job: str,
    attempt: int,
    ranks: Iterable[int] = (),
    hosts: Iterable[str] = (),
    **details: object,
) -> JobEvent:
    # A chat shows only `text`, so that names the experiment, the job and the hosts too.
    named_hosts = sorted(set(filter(None, hosts)))
    where = f", on {', '.join(named_hosts[:4])}{', ...' if named_hosts[4:] else ''}" if named_hosts else ""
    origin = ", ".join(filter(None, ("hvdsafe", name, f"job {job}{where}")))
    return {
        "event": kind.value,
        "name": scrub.text(name),
        "job": job,
        "attempt": attempt,
        "time": datetime.datetime.now().astimezone().isoformat(timespec="milliseconds"),
        "ranks": sorted(ranks),
        "hosts": named_hosts,
        "text": without_markup(
            printable(f"{headline[:1].upper()}{shorten(headline[1:], _LONGEST_HEADLINE)} ({origin})")
        ),
        **scrub.data(details),
    }


def keep(event: JobEvent, folder: Path) -> None:
    with (folder / FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(event) + "\n")
