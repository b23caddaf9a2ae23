"""The process that the launcher watches under `hvdsafe run`. The rank is its child.

Launchers kill all ranks soon after one's death, and a container or a cgroup kills the monitor too. So the supervisor
keeps a death to itself until the rank's monitor is done, and then ends as the rank did. Meanwhile it passes signals
on to the rank, and the rank's stderr on to the log.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import sys
import threading
from typing import NoReturn

from hvdsafe.supervisor import stderr_relay
from hvdsafe.util import debug, linux

AWAITED_SIGNALS = {
    *linux.ASKED_TO_END, signal.SIGQUIT, signal.SIGABRT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU,
    signal.SIGURG, signal.SIGCHLD,
}  # fmt: skip
_SI_KERNEL = 0x80
_PAUSE = 0.1
_SILENT_PAUSES = 150  # counted and not timed, so that a suspension does not use them up


def main(signals_everyone: str, rank: int, parent_signals_group: int, hold_pipe: int, *relayed: int) -> NoReturn:
    """`signals_everyone` names a program that signals all processes of a job if it signals more than its children."""
    linux.take_helper_name()  # so that `pkill python` signals the rank once
    if relayed:
        threading.Thread(target=stderr_relay.serve, args=relayed, daemon=True).start()
    # A container's end takes the monitor with it, even where it is the launcher that has asked for it.
    if not _await_end_of(rank, bool(parent_signals_group), signals_everyone) or not parent_signals_group:
        _await_release(hold_pipe)
    if relayed:
        stderr_relay.hand_over(*relayed)
    _end_like(os.waitpid(rank, 0)[1])


def _end_like(status: int) -> NoReturn:
    if not os.WIFSIGNALED(status):
        os._exit(os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the rank's core file must not be replaced by ours
    with debug.ignoring(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # process 1 cannot kill itself


def _await_end_of(rank: int, parent_signals_group: bool, signals_everyone: str) -> bool:
    """Leaves it a zombie, whose status its monitor can read. Returns whether the launcher is ending the job."""
    is_ending = False
    while not _has_ended(rank):
        received = signal.sigwaitinfo(AWAITED_SIGNALS)
        if received.si_signo == signal.SIGCHLD:
            continue
        is_parents = received.si_code != _SI_KERNEL and received.si_pid == os.getppid()
        is_ending = is_parents and received.si_signo in linux.ASKED_TO_END
        went_to_group = (
            parent_signals_group if is_parents else received.si_code == _SI_KERNEL or received.si_pid == rank
        )
        went_to_all = not is_parents and _name_of(received.si_pid) == signals_everyone
        with debug.ignoring(OSError):
            if not went_to_all and not (went_to_group and os.getpgid(rank) == os.getpgrp()):
                os.kill(rank, received.si_signo)
    return is_ending


def _has_ended(rank: int) -> bool:
    """Also reaps the orphans that process 1 of a container adopts."""
    while True:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None or ended.si_pid == rank:
            return ended is not None
        os.waitpid(ended.si_pid, 0)


def _name_of(pid: int) -> str:
    with debug.ignoring(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
        return name.read().strip()
    return ""


def _await_release(hold_pipe: int) -> None:
    silent_pauses = 0
    while silent_pauses < _SILENT_PAUSES and not signal.sigpending() & linux.ASKED_TO_END:
        if not select.select([hold_pipe], [], [], _PAUSE)[0]:
            silent_pauses += 1
        elif os.read(hold_pipe, 1 << 16):
            silent_pauses = 0
        else:
            return


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
