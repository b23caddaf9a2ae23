"""How the command line asks a running job things.

Requests are files, so they work from any host that shares the job's folder, need no open port, and let in exactly
those who may write to that folder. Folders are listed rather than files polled, which NFS would answer from its cache.
"""

from __future__ import annotations

import enum
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from hvdsafe.errors import FileError
from hvdsafe.jobdir import store
from hvdsafe.util import debug

_POLL = 0.05


class Kind(enum.Enum):
    STATUS = "status"
    DUMP = "dump"


class Request(NamedTuple):
    kind: Kind
    id: str

    def path_in(self, folder: Path) -> Path:
        return folder / f"ask-{self.kind.value}-{self.id}"

    def answer_in(self, folder: Path) -> Path:
        return folder / f"answer-{self.id}.json"


def pending(folder: Path) -> list[Request]:
    matches = (re.fullmatch(r"ask-(status|dump)-([^-]+)", name) for name in os.listdir(folder))
    return [Request(Kind(match[1]), match[2]) for match in matches if match]


def reply(folder: Path, request: Request, answer: dict[str, Any]) -> None:
    store.write_json(request.answer_in(folder), answer)
    request.path_in(folder).unlink()


def clear(folder: Path) -> None:
    """Removes what commands that were killed, or that gave up, have left behind."""
    with debug.ignoring(OSError):
        for path in (*folder.glob("ask-*"), *folder.glob("answer-*.json")):
            with debug.ignoring(FileNotFoundError):
                path.unlink()


def ask(folder: Path, kind: Kind, seconds: float) -> dict[str, Any] | None:
    """Returns the job's answer, or None if none came in time."""
    asked = Request(kind, os.urandom(6).hex())
    request, answer = asked.path_in(folder), asked.answer_in(folder)
    deadline = time.monotonic() + seconds
    try:
        request.touch()
        while True:
            names = os.listdir(folder)
            if answer.name in names:
                return store.read_json(answer, {"ranks": list})
            has_ended = not any(name.startswith("rank-") for name in names)
            if has_ended or time.monotonic() > deadline:
                return None
            time.sleep(_POLL)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FileError(f"Cannot leave a request in {folder}: {error.strerror}. Ask as the job's owner.") from error
    finally:
        for path in (request, answer):
            with debug.ignoring(OSError):
                path.unlink()
        # If the job has ended meanwhile, the request kept its monitors from removing the folder.
        store.JobFolder(folder.parent, folder.name).remove_if_empty()
