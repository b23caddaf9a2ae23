"""Keeps what a diagnosis needs from the rank's stderr, in bounded memory."""

from __future__ import annotations

import collections
import re

from hvdsafe.gpu import log_lines
from hvdsafe.model.evidence import LastWords
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import NEVER
from hvdsafe.util.text import pack_ranks, shorten

_LONGEST_DUMP = 1 << 18
_DUMP_SECONDS = 2.0  # a crash dump that was read this long before a death is not of that death
_LONGEST_LINE = 8192
_ERROR_LINE = re.compile(r"[\w.]*(Error|Exception)\w*(: |$)")
_QUICK_LOOK = re.compile(
    rb"CU|uda|rror|fail|illegal|F[ \d]|what\(\)|ranks:|free|corrupt|smash|Traceback"
    rb"|assert|timed out|address|program counter|MPS|NET/|Watchdog"
)
_FAULTHANDLER_LINE = re.compile(rb'  File "|(Current t|T)hread 0x|Extension modules:|  <no Python')
_RETRY_LINE = re.compile(rb"hvdsafe retry \w{16} ")
_MAX_STALL_GROUPS = 64
# Errors that the rank outlived by this long did not kill it.
_OUTLIVED = 5.0


class LogScanner:
    def __init__(self) -> None:
        self.stall_at = NEVER
        self.last_error = ""
        self.gpu_fault_at = self.backend_timeout_at = NEVER
        self.shuffle_reports = 0  # how often TensorFlow has logged a new count for a shuffle buffer
        self._shuffle_count = ""
        self._dump: list[bytes] = []  # the latest that faulthandler wrote for a crash, and what followed it
        self._dump_at, self._dump_room = NEVER, 0
        self._owing: dict[str, list[int]] = {}
        self._in_stall = self._in_traceback = False
        self._unfinished = b""
        self._tail: collections.deque[bytes] = collections.deque(maxlen=40)
        self._notable: list[tuple[float, str]] = []

    def feed(self, chunk: bytes, now: float, progress_at: float) -> None:
        *lines, unfinished = (self._unfinished + chunk).split(b"\n")
        self._unfinished = unfinished[-_LONGEST_LINE:]
        for count in Signature.SHUFFLE_COUNT.pattern.findall(b"\n".join(lines).decode(errors="replace")):
            self.shuffle_reports += count != self._shuffle_count
            self._shuffle_count = count
        for raw in lines:
            raw = raw.rstrip(b"\r").rpartition(b"\r")[2][:_LONGEST_LINE]
            line = raw.decode(errors="replace")
            if raw.startswith(b"Fatal Python error"):
                self._dump, self._dump_at, self._dump_room = [], now, _LONGEST_DUMP
            if self._dump_room > 0 and now - self._dump_at <= _DUMP_SECONDS:
                self._dump.append(raw)
                self._dump_room -= len(raw) + 1
                if _FAULTHANDLER_LINE.match(raw) or Signature.CRASH_NOISE.is_in(line):
                    continue
            if self._in_stall or self._in_traceback or _QUICK_LOOK.search(raw):
                self._read(line, now, progress_at)
            is_programs = not (self._in_stall or Signature.STALL_NOTICE.is_in(line) or _RETRY_LINE.search(raw))
            if raw.strip() and is_programs:
                self._tail.append(raw)

    def _read(self, line: str, now: float, progress_at: float) -> None:
        owing = Signature.STALL_LINE.pattern.match(line) if self._in_stall else None
        if Signature.STALL_HEADING.is_in(line):
            self._in_stall, self._owing, self.stall_at = True, {}, now
        elif owing:
            names = shorten(owing[2], 600)
            if names in self._owing or len(self._owing) < _MAX_STALL_GROUPS:
                self._owing.setdefault(names, []).append(int(owing[1]))
        else:
            self._in_stall = False
            if line.startswith("Traceback (most"):
                self._in_traceback = True
            elif self._in_traceback and line.startswith(" "):
                return  # the program's source, which may spell out any error
            elif self._in_traceback:
                self._in_traceback = False
                self.last_error = shorten(line, 300) if _ERROR_LINE.match(line) else self.last_error
            if Signature.BACKEND_TIMEOUT.is_in(line):
                self.backend_timeout_at = now
            if log_lines.may_be_fatal(line):
                self._note(shorten(line, 500), now, progress_at)

    def _note(self, line: str, now: float, progress_at: float) -> None:
        kept = [entry for entry in self._notable if entry[0] >= progress_at - _OUTLIVED]
        is_fault = log_lines.is_gpu_fault(line)
        # The first few of each kind are enough: what follows them are echoes.
        if sum(log_lines.is_gpu_fault(earlier) == is_fault for _, earlier in kept) < 8:
            kept.append((now, line))
        self._notable = kept
        if is_fault:
            self.gpu_fault_at = now

    def crash_dump(self, died_at: float) -> str:
        return b"\n".join(self._dump).decode(errors="replace") if self._dump_at >= died_at - _DUMP_SECONDS else ""

    def stall(self) -> tuple[tuple[str, str], ...]:
        return tuple((pack_ranks(ranks), names) for names, ranks in self._owing.copy().items())

    def last_words(self, progress_at: float) -> LastWords:
        notable = [line for at, line in self._notable if at >= progress_at - _OUTLIVED]
        tail = [shorten(raw.decode(errors="replace"), 500) for raw in self._tail.copy()]
        return log_lines.last_words(notable, tail)
