"""Writes the files that a command is asked for."""

from __future__ import annotations

from pathlib import Path

from hvdsafe.errors import FileError, UsageError


def write(name: str, text: str) -> None:
    try:
        Path(name).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise FileError(f"Cannot write {name}: {error.strerror}.") from error


def write_page(name: str, page: str) -> str:
    """Returns what to tell the user."""
    # In `--html report.json`, the user has meant the file to read.
    if not name.lower().endswith((".html", ".htm")):
        raise UsageError(
            f"--html takes the name of the page to write, which ends in .html. To read {name}, put it first."
        )
    write(name, page)
    return f"Wrote {name}. Open it in a browser.\n"
