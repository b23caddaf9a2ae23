"""Takes the lines of retry's protocol out of a job's output."""

from __future__ import annotations

import re

_START = b"hvdsafe retry "
# Launchers may put a rank's number before its line, and a report may quote it.
_TAG = rb"(?:^(?:\[[\w,@-]+\] ?(?:<stderr>:)?| *\d+:)?[ |]*)?"
_LONGEST_LINE = 1 << 14


class LogFilter:
    def __init__(self, token: str) -> None:
        self._start = _START + token.encode() + b" "
        self._line = re.compile(_TAG + re.escape(self._start) + rb"(.*?)\r?\n", re.MULTILINE)
        self.held = b""  # the end of the output so far, if that may be the beginning of such a line

    def feed(self, chunk: bytes) -> tuple[bytes, list[str]]:
        """Returns the bytes for the user's log, and the messages."""
        text, messages = self.held + chunk, []
        if self._start in text:  # spares most of the log the slow pattern
            messages = [message.decode(errors="replace") for message in self._line.findall(text)]
            text = self._line.sub(b"", text)
        end = self._start_of_unfinished_line(text)
        self.held = text[end:]
        return text[:end], messages

    def _start_of_unfinished_line(self, text: bytes) -> int:
        start = text.find(self._start, -_LONGEST_LINE)
        if start >= 0:
            return start
        lengths = [length for length in range(len(self._start)) if text.endswith(self._start[:length])]
        return len(text) - max(lengths)
