"""Splits the process of `hvdsafe run` into the supervisor, which keeps the pid, and the rank, which is its child."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

from hvdsafe.launchers import launcher, slurm
from hvdsafe.supervisor import stderr_route, supervisor
from hvdsafe.supervisor.stderr_route import RelayDescriptors
from hvdsafe.util import debug, linux, spawn
from hvdsafe.util.descriptors import OwnedDescriptors

_HANDOVER_VARIABLE = "_HVDSAFE_SUPERVISOR"  # passes the descriptors on to the program that the rank execs

_owned = OwnedDescriptors()
_descriptors: list[int] = []  # the hold pipe, and then those of the relay if there is one
os.register_at_fork(after_in_child=_owned.close_all)


def hold_pipe() -> int | None:
    """Returns the pipe that keeps the supervisor waiting, for as long as a monitor holds it open and writes to it."""
    return next(filter(_owned.is_intact, _descriptors[:1]), None)


def relay() -> RelayDescriptors | None:
    """Returns the supervisor's relay, if that still leads where stderr does."""
    if len(_descriptors) <= 1 or not all(map(_owned.is_intact, _descriptors)):
        return None
    found = RelayDescriptors(*_descriptors[1:])
    return found if os.path.samestat(os.fstat(2), os.fstat(found.original)) else None


def supervise(reads_stderr: bool) -> None:
    """Returns in the rank. Raises OSError, and then changes nothing."""
    pid, *numbers = map(int, os.environ.pop(_HANDOVER_VARIABLE, "0").split())
    if pid == os.getpid():
        *kept, launchers_pid = numbers
        _descriptors.extend(map(_owned.adopt, kept))
        _hide_supervisor(launchers_pid)
        return
    parent = launcher.parent()
    if parent is not None:
        _fork(parent.signals_group, os.getppid() if parent.takes_signals else 0, reads_stderr)


@contextlib.contextmanager
def handing_over() -> Iterator[dict[str, str]]:
    """Keeps the supervisor's descriptors open across an exec. Gives the variables that the new program needs."""
    kept = _descriptors if all(map(_owned.is_intact, _descriptors)) else []
    for descriptor in kept:
        os.set_inheritable(descriptor, True)
    try:
        yield {_HANDOVER_VARIABLE: " ".join(map(str, [os.getpid(), *kept, os.getppid()]))} if kept else {}
    finally:
        for descriptor in kept:
            os.set_inheritable(descriptor, False)


def _fork(parent_signals_group: bool, launchers_pid: int, reads_stderr: bool) -> None:
    supervisors_pid, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.AWAITED_SIGNALS)
    try:
        hold_reader, hold_writer = _owned.pipe(os.O_NONBLOCK)
        relayed = stderr_route.open_relay(_owned) if reads_stderr and stderr_route.needs_relay() else None
        # Copies that the child does not lose, as it loses all that we own.
        kept = [os.dup(descriptor) for descriptor in (hold_writer, *(relayed or ()))]
        try:
            rank = os.fork()
        except OSError:
            for descriptor in kept:
                os.close(descriptor)
            raise
        if rank:
            _become_supervisor(
                rank, parent_signals_group, [hold_reader, *([relayed.reader, relayed.copy] if relayed else [])]
            )
        linux.die_with_parent(supervisors_pid)
        _descriptors.extend(map(_owned.adopt, kept))
        _hide_supervisor(launchers_pid)
    except OSError:
        _owned.close_all()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become_supervisor(rank: int, parent_signals_group: bool, descriptors: list[int]) -> NoReturn:
    # A new image is smaller, and `pgrep -f train.py` then finds only the rank.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.chdir("/")  # like PYTHONPATH, the script's folder may hold a select.py
    os.environ.pop("PYTHONPATH", None)
    words = map(str, [slurm.STEP_DAEMON, rank, int(parent_signals_group), *descriptors])
    try:
        os.execv(sys.executable, [sys.executable, "-S", "-s", *spawn.module_words(supervisor.__name__), *words])
    except OSError as error:  # this process must not go on as a second rank
        print(f"hvdsafe: cannot start the supervisor: {error}", file=sys.stderr, flush=True)
        os._exit(os.EX_OSERR)


def _hide_supervisor(launchers_pid: int) -> None:
    """Makes the rank's pid name its process group, and its parent the launcher, as they would without a supervisor."""
    rank, real_getppid = os.getpid(), os.getppid
    if os.getpgrp() == os.getppid():
        _pass_for_group_leader(os.getpgrp())

    def getppid() -> int:
        return launchers_pid if os.getpid() == rank else real_getppid()

    if launchers_pid:
        os.getppid = getppid


def _pass_for_group_leader(group: int) -> None:
    # Programs signal their own group to end their workers.
    rank, real_kill, real_killpg = os.getpid(), os.kill, os.killpg

    def meant(named: int) -> int:
        with debug.ignoring(OSError):
            return group if named == rank and os.getpgid(rank) == group else named
        return named

    def kill(pid: int, number: int) -> None:
        real_kill(-meant(rank) if pid == -rank else pid, number)

    def killpg(named: int, number: int) -> None:
        real_killpg(meant(named), number)

    for wrapper in (kill, killpg):
        wrapper.__module__, wrapper.__qualname__ = "os", wrapper.__name__  # or it could not be pickled
        setattr(os, wrapper.__name__, wrapper)
