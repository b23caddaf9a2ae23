"""Counts what each thread and child of a rank does during one stall, and each server that the rank waits for."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from hvdsafe.model.samples import Counters, Kind, Sensor, Sleep, Use, Worker
from hvdsafe.monitor.watch import procfs, system_calls
from hvdsafe.monitor.watch.descriptor_counters import DescriptorCounters
from hvdsafe.monitor.watch.procfs import Task
from hvdsafe.util import debug, linux, processes

_CLOCK_BOOTTIME = 7  # conda's builds of Python 3.7 and 3.8 lack the name


@dataclass
class _Account:
    started: float
    first: Counters
    last: Counters
    usual: Use
    was_runnable: bool


class Count(NamedTuple):
    workers: list[Worker]
    missing: tuple[Sensor, ...]
    is_main_thread_asleep: bool
    awaits_remote: bool


class WorkerCounters:
    """`stepped_at` is when the rank last finished anything, on the monotonic clock."""

    def __init__(self, pid: int, stepped_at: float) -> None:
        self._pid = pid
        self._stepped_at = _since_boot() - (time.monotonic() - stepped_at)
        self._counted_at = math.inf
        self._tasks: dict[int, Task] = {}
        self._accounts: dict[int, _Account] = {}
        self._last_sockets: dict[int, list[int]] = {}  # on which each awaited thread slept when it was last seen to
        self._descriptors = DescriptorCounters(pid)
        self._shared: Counters | None = None

    def count(self, seconds: float, ignoring: set[int], awaited: set[int], finds_servers: bool) -> Count:
        """Returns what was done in the `seconds` since the last count. At the first, that is nothing."""
        began = _since_boot()
        self._descriptors.read_sockets()
        threads, sockets = self._read_threads(ignoring, awaited)
        # A signal wakes a thread inside its wait, and on a loaded host it is then often found waiting for a core.
        self._last_sockets = {
            number: self._last_sockets.get(number, found) if threads[number].sleep is Sleep.UNKNOWN else found
            for number, found in sockets.items()
        }
        inodes = [inode for found in self._last_sockets.values() for inode in found]
        servers = list(map(self._descriptors.server_of, inodes)) if finds_servers else []
        earlier, self._accounts = self._accounts, {}
        before, self._shared = self._shared, self._descriptors.totals(self._pid, [self._pid])
        shared = self._shared.since(self._shared if before is None else before)
        workers = []
        for number, task in threads.items():
            worker = self._settle(number, Kind.NATIVE, task, earlier.get(number), seconds)
            inodes = sockets.get(number, [])
            got_messages = any(map(self._descriptors.has_had_messages, inodes))
            is_silent = bool(inodes) and all(map(self._descriptors.is_silent, inodes))
            worker = worker._replace(got_messages=got_messages, has_silent_socket=is_silent)
            workers.append(worker._replace(done=worker.done.plus(shared)))
        starters = {child: number for number, task in threads.items() for child in task.children}
        tasks = dict(threads)
        for number, (kind, family) in self._families(set(filter(None, servers)), ignoring).items():
            with debug.ignoring(OSError):
                tasks[number] = self._read_family(number, family)
                worker = self._settle(number, kind, tasks[number], earlier.get(number), seconds)
                is_peer = not family.isdisjoint(servers)
                workers.append(
                    worker._replace(started_by=starters.get(number, 0), family=tuple(family), is_peer=is_peer)
                )
        self._counted_at = began
        relevant = [tasks[number] for number in (awaited | {self._pid}) & tasks.keys()]
        missing = {
            Sensor.IO: any(task.lacks_io for task in relevant),
            Sensor.SOCKETS: not self._descriptors.sees_sockets,
            Sensor.SLEEPS: any(task.lacks_sleep for number, task in threads.items() if number in awaited),
        }
        is_asleep = self._pid not in threads or not threads[self._pid].is_runnable
        return Count(workers, tuple(sensor for sensor in missing if missing[sensor]), is_asleep, None in servers)

    def _read_threads(self, ignoring: set[int], awaited: set[int]) -> tuple[dict[int, Task], dict[int, list[int]]]:
        """Also returns the inodes of the sockets on which each awaited thread sleeps."""
        earlier, self._tasks, sockets = self._tasks, {}, {}
        for number in set(map(int, os.listdir(f"/proc/{self._pid}/task"))) - ignoring:
            folder, task = f"/proc/{self._pid}/task/{number}", earlier.get(number)
            has_slept = task and task.schedule and not task.is_runnable and procfs.schedule_of(folder) == task.schedule
            with debug.ignoring(OSError):
                if task is None or not has_slept or number in awaited:
                    self._tasks[number] = task = procfs.read_task(folder, with_children=False)
                    if number in awaited or task.lacks_sleep:
                        sleep, inodes = system_calls.sleep_of(self._pid, number)
                        is_sharper = task.sleep in (Sleep.UNKNOWN, Sleep.POLL)
                        task = task._replace(sleep=sleep if is_sharper else task.sleep, lacks_sleep=False)
                        sockets[number] = inodes if number in awaited else []
                self._tasks[number] = task
        return self._tasks, sockets

    def _families(self, servers: Collection[int], ignoring: set[int]) -> dict[int, tuple[Kind, set[int]]]:
        """Returns each child and each server, with its descendants."""
        children = processes.children_by_parent()
        families = {pid: (Kind.CHILD, processes.family_of(pid, children)) for pid in children.get(self._pid, ())}
        families = {pid: found for pid, found in families.items() if found[1].isdisjoint(ignoring)}
        own = {pid for _, family in families.values() for pid in family}
        families.update({pid: (Kind.SERVER, processes.family_of(pid, children)) for pid in set(servers) - own})
        return families

    def _read_family(self, eldest: int, family: set[int]) -> Task:
        """Raises OSError if it has gone, or is a helper of ours that process 1 of a container has adopted."""
        task = procfs.read_task(f"/proc/{eldest}", with_children=True)
        if task.name == linux.HELPER_NAME:
            raise ProcessLookupError(eldest)
        counters = [task.counters, self._descriptors.totals(eldest, family)]
        for pid in family - {eldest}:
            with debug.ignoring(OSError):
                counters.append(procfs.read_task(f"/proc/{pid}", with_children=True).counters)
        return task._replace(counters=functools.reduce(Counters.plus, counters))

    def _settle(self, number: int, kind: Kind, task: Task, account: _Account | None, seconds: float) -> Worker:
        counters, is_newborn = task.counters, False
        if account is None or account.started != task.started:
            is_newborn = task.started + procfs.TICK > self._counted_at
            age = max(_since_boot() - task.started, procfs.TICK)
            moved = counters.read + counters.written + counters.sent + counters.received
            first = Counters(memory=counters.memory) if is_newborn else counters
            account = _Account(task.started, first, first, Use(counters.cpu / age, moved / age), False)
        done = counters.since(account.last)
        if account.was_runnable and task.is_runnable and not done.wakeups:
            done = done._replace(runnable=max(done.runnable, seconds))  # the kernel adds a wait only once it is over
        account.last, account.was_runnable = counters, task.is_runnable
        self._accounts[number] = account
        return Worker(
            number,
            kind,
            task.name,
            done,
            counters.since(account.first),
            account.usual,
            task.sleep,
            is_new=task.started + procfs.TICK > self._stepped_at,
            is_newborn=is_newborn,
        )


def _since_boot() -> float:
    return time.clock_gettime(_CLOCK_BOOTTIME)
