"""Asks whether this process's GPU work finishes. Every driver call is on a thread that can be abandoned."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Callable, Generic, TypeVar

from hvdsafe.gpu.driver import STICKY, Driver, DriverError
from hvdsafe.model.evidence import Context, ContextState, StreamState
from hvdsafe.util import threads

T = TypeVar("T")
_SLICE = 0.05
_UNRESPONSIVE = 0.5  # a driver call that should return at once is blocked after this long
_LONGEST_POLL = 0.005
_DRAINING = 0.2  # an event on an idle stream is done by then


class Progress:
    """What a wait has seen so far. Any driver call may block, even on a healthy GPU and even the last."""

    def __init__(self) -> None:
        self.polled_at = time.monotonic()
        self.pending_for = 0.0  # the driver has said so
        self.finished_at: float | None = None
        self.waits_by_design = False

    def poll(self, is_done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while True:
            asked_after = time.monotonic() - began
            if is_done():
                break
            self.polled_at, self.pending_for = time.monotonic(), asked_after
            time.sleep(min(asked_after / 20, _LONGEST_POLL))
        self.finish()

    def finish(self) -> None:
        self.finished_at = time.monotonic()


# Waits for a device's compute stream, given its ordinal. If it has no way to, it returns without finishing.
StreamWait = Callable[[int, Progress], None]


class _Task(Generic[T]):
    def __init__(self, name: str, work: Callable[[Progress], T]) -> None:
        self.progress = Progress()
        self.future: Future[T] = threads.start(name, lambda: work(self.progress))

    def is_stuck_in_clean_up(self) -> bool:
        finished_at = self.progress.finished_at
        return not self.future.done() and finished_at is not None and time.monotonic() - finished_at > _UNRESPONSIVE


class _Budget:
    """A time limit that stands still while the process is stopped."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds

    def wait(self, task: _Task[T], until: Callable[[], bool] = lambda: False) -> bool:
        while self._left > 0 and not task.future.done() and not until():
            began = time.monotonic()
            threads.finishes(task.future, min(self._left, _SLICE))
            self._left -= min(time.monotonic() - began, 2 * _SLICE)
        return task.future.done()


class Probe:
    def __init__(self) -> None:
        self._driver: Driver | None = None
        self._tasks: dict[str, _Task[object]] = {}
        self._lock = threading.Lock()

    def pci_bus_ids(self, seconds: float) -> list[str]:
        """Returns those of the devices in use. This reads the driver's tables and does not touch a GPU."""
        driver = self._load()
        if driver is None:
            return []
        task, _ = self._start("identify", lambda _: list(map(driver.pci_bus_id, driver.active_devices().values())))
        return threads.result_within(task.future, seconds) or []

    def run(self, seconds: float, compute_stream: StreamWait | None = None) -> list[Context]:
        """Returns one finding for each active context, after `seconds` at most, and a moment for the streams."""
        driver = self._load()
        if driver is None:
            return []
        listing, _ = self._start("list", lambda _: _devices_of(driver))
        if not _Budget(max(seconds, _UNRESPONSIVE)).wait(listing) or listing.future.exception():
            return [_finding(-1, "", listing, False, None)]
        devices = listing.future.result()
        streams = self._look_at_streams(list(devices), compute_stream, seconds) if compute_stream else {}
        waits = {ordinal: self._wait_for_context(driver, ordinal, handle) for ordinal, (handle, _) in devices.items()}
        budget = _Budget(seconds)
        for ordinal, (task, is_fresh) in waits.items():
            if not is_fresh and budget.wait(task):  # it knew nothing of the work queued since it began
                # Another thread may start the next wait first, but that too begins after this call did.
                task, _ = self._wait_for_context(driver, ordinal, devices[ordinal][0])
                waits[ordinal], is_fresh = (task, True), True
            if is_fresh:
                budget.wait(task, until=task.is_stuck_in_clean_up)
        return [_finding(ordinal, devices[ordinal][1], *waits[ordinal], streams.get(ordinal)) for ordinal in devices]

    def _look_at_streams(self, ordinals: list[int], wait: StreamWait, seconds: float) -> dict[int, _Task[None]]:
        # They come first, because waiting for a whole context can block the driver for other threads.
        streams = {ordinal: self._start(f"stream-{ordinal}", partial(wait, ordinal))[0] for ordinal in ordinals}
        budget = _Budget(min(seconds, 2 * _DRAINING))
        for task in streams.values():
            budget.wait(task, until=partial(_has_answered, task.progress))
        return streams

    def wait_for_default_stream(self, ordinal: int, progress: Progress) -> None:
        """Is a `StreamWait` for frameworks that compute on the default stream or on blocking streams."""
        driver = self._load()
        if driver is not None:
            with driver.current_context(driver.active_devices()[ordinal]), driver.event_after(None) as event:
                progress.poll(lambda: driver.is_done(event))

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Lets this thread query events without invalidating a graph capture of another thread's.

        A driver that does not answer blocks here, without the GIL, and not in a framework's call that holds it.
        """
        driver = self._load()
        with contextlib.ExitStack() as contexts:
            for device in driver.active_devices().values() if driver else ():
                assert driver is not None
                contexts.enter_context(driver.current_context(device))
                driver.destroy_event(driver.new_event())
            yield

    def _load(self) -> Driver | None:
        self._driver = self._driver or Driver.loaded()
        return self._driver

    def _start(self, name: str, work: Callable[[Progress], T]) -> tuple[_Task[T], bool]:
        """Joins an unfinished task of this name instead of starting another, so a wedged GPU costs one thread."""
        with self._lock:
            earlier = self._tasks.get(name)
            if earlier is not None and not earlier.future.done():
                return earlier, False  # type: ignore[return-value]
            task = _Task(f"gpu-{name}", work)
            self._tasks[name] = task  # type: ignore[assignment]
            return task, True

    def _wait_for_context(self, driver: Driver, ordinal: int, device: int) -> tuple[_Task[None], bool]:
        def wait(progress: Progress) -> None:
            with driver.current_context(device) as context:
                if driver.has_context_events:
                    with driver.event_after(context) as event:
                        progress.poll(lambda: driver.is_done(event))
                else:
                    progress.waits_by_design = True
                    driver.synchronize()
                    progress.finish()

        return self._start(f"context-{ordinal}", wait)


def _devices_of(driver: Driver) -> dict[int, tuple[int, str]]:
    """Returns the handle and the PCI id of each ordinal."""
    return {ordinal: (handle, driver.pci_bus_id(handle)) for ordinal, handle in driver.active_devices().items()}


def _has_answered(stream: Progress) -> bool:
    return stream.finished_at is not None or stream.pending_for >= _DRAINING


def _finding(ordinal: int, pci: str, task: _Task[T], is_fresh: bool, stream: _Task[None] | None) -> Context:
    progress = task.progress
    error = task.future.exception() if task.future.done() else None
    if error is not None:
        is_sticky = isinstance(error, DriverError) and error.code in STICKY
        state = ContextState.FAULT if is_sticky else ContextState.ERROR
        return Context(ordinal, state, StreamState.UNKNOWN, str(error), pci)
    if progress.finished_at is not None and is_fresh:
        return Context(ordinal, ContextState.IDLE, StreamState.IDLE, pci=pci)
    is_waiting = progress.waits_by_design and progress.finished_at is None
    is_blocked = not is_waiting and time.monotonic() - progress.polled_at >= _UNRESPONSIVE
    # A wait that cannot poll says something only while the driver is seen to answer.
    compute = _state_of(stream, driver_answers=not is_blocked and not progress.waits_by_design)
    return Context(ordinal, ContextState.BLOCKED if is_blocked else ContextState.PENDING, compute, pci=pci)


def _state_of(stream: _Task[None] | None, driver_answers: bool) -> StreamState:
    if stream is not None and stream.progress.finished_at is not None:
        return StreamState.IDLE
    if stream is None or stream.future.done():
        return StreamState.UNKNOWN
    is_pending = stream.progress.pending_for >= _DRAINING or (stream.progress.waits_by_design and driver_answers)
    return StreamState.PENDING if is_pending else StreamState.UNKNOWN


probe = Probe()
