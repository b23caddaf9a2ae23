"""A job's folder, and the files in it. Every write is atomic."""

from __future__ import annotations

import json
import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdsafe.errors import FileError, ForeignFileError
from hvdsafe.util import debug, scrub

FORMAT = 1
REPORT = "report.json"
REPORT_TEXT = "report.txt"
# What code raises that trusts the inside of a damaged report.
DAMAGE = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError)
MAX_FILE_SIZE = 256 << 20
# Marks a report folder that hvdsafe made, and so may remove once it is empty.
_MADE_HERE = ".made-by-hvdsafe"
_CLAIM = ".claimed"
_REPORT_FIELDS = {"cause": str, "culprits": list, "summary": str, "ranks": list, "stacks": list}


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hvdsafe")


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    except BaseException:
        with debug.ignoring(FileNotFoundError):
            partial.unlink()
        raise


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **scrub.data(content)}) + "\n")


def read_json(path: Path, fields: Mapping[str, type]) -> dict[str, Any]:
    """Returns a file of hvdsafe's that has these fields. Anything else raises a FileError that says what is wrong."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):  # reading a pipe or a device may never end
            raise FileError(f"{path} is not a regular file, so it is no file of hvdsafe's.")
        if found.st_size > MAX_FILE_SIZE:
            raise FileError(f"{path} is larger than {MAX_FILE_SIZE >> 20} MiB, so it is no file of hvdsafe's.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is cut short or is not JSON ({error}). Get a whole copy of the file.") from error
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ForeignFileError(f"{path} has format {version}; this release reads up to {FORMAT}. Upgrade hvdsafe.")
    if version != FORMAT or not all(isinstance(content.get(name), kind) for name, kind in fields.items()):
        raise ForeignFileError(
            f"{path} is not the file of hvdsafe's that is needed here, which has {', '.join(fields)}."
        )
    return dict(content)


def read_report(path: Path) -> dict[str, Any]:
    return read_json(path, _REPORT_FIELDS)


class JobFolder:
    def __init__(self, base: Path, name: str) -> None:
        self.base, self.name, self.path = base, name, base / name

    def create(self) -> None:
        for attempts_left in (2, 1, 0):  # another job that ends may remove the base folder in between
            try:
                with debug.ignoring(FileExistsError):
                    self.base.mkdir(parents=True)
                    (self.base / _MADE_HERE).touch()
                self.path.mkdir(exist_ok=True)
                return
            except FileNotFoundError:
                if not attempts_left:
                    raise

    def remove_if_empty(self) -> None:
        with debug.ignoring(OSError):
            self.path.rmdir()
        with debug.ignoring(OSError):
            if os.listdir(self.base) == [_MADE_HERE]:
                (self.base / _MADE_HERE).unlink()
                self.base.rmdir()

    def _is_claimed(self, since: float) -> bool:
        # An older claim is that of an earlier launch whose folder had the same name.
        try:
            return (self.path / _CLAIM).stat().st_mtime >= since
        except OSError:
            return False

    def claim(self, since: float) -> bool:
        """Returns False if another monitor, cut off from this one, is writing this job's report."""
        try:
            self.create()
            if (self.path / _CLAIM).exists() and not self._is_claimed(since):
                (self.path / _CLAIM).rmdir()
            (self.path / _CLAIM).mkdir()
        except FileExistsError:
            return not (self.path / _CLAIM).is_dir()
        except OSError as error:
            debug.ignored(error)  # with nowhere to agree, two reports are better than none
        return True

    def save(self, report: dict[str, Any], text: str) -> Path | None:
        """Returns the path of report.txt. A folder that is full or read-only gives way to the temporary one."""
        with debug.ignoring(OSError):
            self.create()
            return _add_report(self.path, report, text)
        with debug.ignoring(OSError):
            return _add_report(Path(tempfile.mkdtemp(prefix=f"hvdsafe-{self.name}-")), report, text)
        return None


def _add_report(folder: Path, report: dict[str, Any], text: str) -> Path:
    if (folder / REPORT).exists():  # under action="warn", a job can have several
        number = len(list(folder.glob("report-*.json"))) + 1
        for suffix in ("json", "txt"):
            with debug.ignoring(FileNotFoundError):
                (folder / f"report.{suffix}").rename(folder / f"report-{number}.{suffix}")
    write_report(folder, report, text)
    return folder / REPORT_TEXT


def write_report(folder: Path, report: dict[str, Any], text: str) -> None:
    write_atomically(folder / REPORT_TEXT, text)
    write_json(folder / REPORT, report)
