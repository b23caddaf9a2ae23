"""How the command line asks a running job things.

Requests are files, so they work from any host that shares the job's folder, need no open port, and let in only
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
    ABORT = "abort"


class Request(NamedTuple):
    kind: Kind
    id: str

    def path_in(self, folder: Path) -> Path:
        return folder / f"ask-{self.kind.value}-{self.id}"

    def answer_in(self, folder: Path) -> Path:
        return folder / f"answer-{self.id}.json"


def pending(folder: Path) -> list[Request]:
    matches = (re.fullmatch(r"ask-(status|dump|abort)-([^-]+)", name) for name in os.listdir(folder))
    found = [Request(Kind(match[1]), match[2]) for match in matches if match]
    return [request for request in found if _is_allowed(request, folder)]


def _is_allowed(request: Request, folder: Path) -> bool:
    # Colleagues can often write to a project's folders. Only who could kill the job may end it.
    return request.kind is not Kind.ABORT or request.path_in(folder).lstat().st_uid in (0, folder.stat().st_uid)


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
        if not _is_allowed(asked, folder):
            raise FileError(f"Job {folder.name} is another user's. Only its owner can end it.")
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
