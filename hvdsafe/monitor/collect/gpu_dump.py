"""Has the driver write the rank's GPU core dump, reads the kernels' names from it, and keeps it beside the report."""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

from hvdsafe.model.evidence import NO_EVIDENCE, Evidence, Kernel
from hvdsafe.model.messages import DumpPlaces
from hvdsafe.model.signatures import Term
from hvdsafe.monitor.assignment import CurrentAssignment
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.util import codec, debug, spawn
from hvdsafe.util.text import duration

_POLL = 0.1
_APPEARING = 2.0  # a dump that is under way has a file by then
_LONG_TRIGGER = 1 << 20
_CHUNK = 1 << 22


class _NoKernel(Exception):
    pass


class DumpTaker:
    def __init__(self, process: RankProcess, assignment: CurrentAssignment) -> None:
        self._process, self._assignment = process, assignment
        self._began_on = time.time()
        self._dump: Path | None = None

    def name_kernels(self, seconds: float, triggers: bool) -> Evidence:
        """Reads the kernels from a dump.

        Without `triggers`, it looks for the dump that the driver writes by itself after a fault.
        """
        places = self._assignment().settings.dump_places
        try:
            if places is None:
                raise _NoKernel(f"gpu_dump was not on when {Term.GPU_DRIVER.text} started")
            if places.file is None:
                raise _NoKernel(f"{Term.GPU_DUMP_VARIABLE.text} sends the dump to a command")
            deadline = time.monotonic() + seconds
            self._dump = (
                self._trigger(places.file, places, deadline) if triggers else self._after_fault(places.file, deadline)
            )
            return Evidence(kernels=self._read_when_whole(self._dump, deadline))
        except (_NoKernel, OSError) as error:
            return Evidence(missing=(f"the kernel's name: {error}",))

    def _matches(self, pattern: str) -> dict[Path, float]:
        """Returns the files that the driver's pattern stands for, each with the time of its last change."""
        words = {"%p": str(self._process.pid), "%h": socket.gethostname(), "%t": "[0-9]*"}
        paths = map(Path, glob.glob(re.sub("%[pht]", lambda found: words[found[0]], glob.escape(pattern))))
        return {path: path.stat().st_mtime for path in paths}

    def _after_fault(self, pattern: str, deadline: float) -> Path:
        deadline = min(deadline, time.monotonic() + _APPEARING)
        while True:
            fresh = {path: at for path, at in self._matches(pattern).items() if at >= self._began_on - _APPEARING}
            if fresh:
                return max(fresh, key=fresh.__getitem__)
            if not self._pause(deadline):
                raise _NoKernel("the driver wrote no dump for this error")

    def _trigger(self, pattern: str, places: DumpPlaces, deadline: float) -> Path:
        before, began, sent = self._matches(pattern), time.monotonic(), self._write_to_pipe(places, 1)
        while self._pause(deadline):
            for path, _ in self._matches(pattern).items() - before.items():
                return path
            # Some drivers are said to act only on much more than a byte.
            if time.monotonic() - began > _APPEARING and sent < _LONG_TRIGGER:
                with debug.ignoring(OSError, _NoKernel):
                    sent += self._write_to_pipe(places, _LONG_TRIGGER - sent)
        raise _NoKernel(f"the driver wrote no dump within {duration(deadline - began)}; a longer gpu_dump may help")

    def _write_to_pipe(self, places: DumpPlaces, size: int) -> int:
        pipes = {path: at for path, at in self._matches(places.pipe).items() if path.is_fifo()}
        if not pipes:
            raise _NoKernel("the driver has no pipe for dumps; it may be too old, or may not have started")
        descriptor = os.open(max(pipes, key=pipes.__getitem__), os.O_WRONLY | os.O_NONBLOCK)
        try:
            return os.write(descriptor, bytes(size))
        finally:
            os.close(descriptor)

    def _pause(self, deadline: float) -> bool:
        """Returns False if nothing more can come."""
        if self._process.look().is_dead or time.monotonic() + _POLL > deadline:
            return False
        time.sleep(_POLL)
        return True

    def _read_when_whole(self, dump: Path, deadline: float) -> tuple[Kernel, ...]:
        # The driver does not say when it is done, so the file is tried whenever it has stopped growing.
        size, tried, problem = -1, -1, "it was still being written"
        while True:
            may_grow = size < 0 or self._pause(deadline)
            before, size = size, dump.stat().st_size
            if size != tried and (size == before or self._process.look().is_dead):
                try:
                    return _read(dump, deadline - time.monotonic())
                except _NoKernel as error:
                    tried, problem = size, str(error)
            if not may_grow:
                raise _NoKernel(f"the dump cannot be read: {problem}")

    def keep(self, seconds: float) -> Evidence:
        """Moves the dump beside the report. A dump in a place of the user's choice stays there."""
        assignment, dump = self._assignment(), self._dump
        places = assignment.settings.dump_places
        if dump is None or places is None:
            return NO_EVIDENCE
        if dump.parent != Path(places.own_folder):
            return Evidence(gpu_dump=str(dump))
        kept = assignment.folder.path / f"gpu-rank-{assignment.rank}-{self._process.pid}.nvcudmp"
        try:
            assignment.folder.create()
            _copy_privately(dump, kept, time.monotonic() + seconds)
        except OSError as error:
            return Evidence(missing=(f"the GPU's dump: {error}",))
        return Evidence(gpu_dump=str(kept))

    def clean_up(self) -> None:
        places = self._assignment().settings.dump_places
        if places is not None:
            shutil.rmtree(places.own_folder, ignore_errors=True)


def _read(dump: Path, seconds: float) -> tuple[Kernel, ...]:
    reader = spawn.start("hvdsafe.gpu.dump_reader", str(dump), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, errors = reader.communicate(timeout=max(seconds, 0))
    except subprocess.TimeoutExpired:
        reader.kill()
        raise _NoKernel("time ran out; a longer gpu_dump may help") from None
    if reader.returncode:
        raise _NoKernel(errors.decode(errors="replace").strip().rpartition("\n")[2][:200] or "the reader crashed")
    return tuple(codec.decode(Kernel, kernel) for kernel in json.loads(output))


def _copy_privately(source: Path, target: Path, deadline: float) -> None:
    with source.open("rb") as reading, open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
        try:
            while copy.write(reading.read(_CHUNK)):
                if time.monotonic() > deadline:
                    raise TimeoutError("it is too large to be copied in time; a longer gpu_dump may help")
        except OSError:
            target.unlink()
            raise
