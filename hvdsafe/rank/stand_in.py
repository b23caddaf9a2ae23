"""Under `hvdsafe run`, the process that the launcher watches is a stand-in, and the rank is its child.

mpirun and torchrun kill all ranks soon after one's death. The stand-in keeps a death to itself for as long as the
rank's monitor needs the others alive, and then ends as the rank did.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import sys
from typing import NoReturn

from hvdsafe import launcher
from hvdsafe.model.state import ASKED_TO_END
from hvdsafe.util import debug, linux, spawn
from hvdsafe.util.descriptors import OwnedDescriptors

_PASSED_ON = {
    *ASKED_TO_END, signal.SIGQUIT, signal.SIGABRT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU,
    signal.SIGURG,
}  # fmt: skip
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_PAUSE = 0.1
_SILENT_PAUSES = 150  # counted and not timed, so that a suspension does not use them up

_owned = OwnedDescriptors()
_lifelines: list[int] = []
os.register_at_fork(after_in_child=_owned.close_all)


def lifeline() -> int | None:
    """The stand-in stays for as long as a monitor holds this pipe open and writes to it."""
    return next(filter(_owned.is_intact, _lifelines), None)


def is_needed() -> bool:
    """It is known whom these launchers signal. srun, or a script in between, may signal one process or all."""
    is_mpiruns_child = launcher.mpi_launcher_of(os.getpid()) == os.getppid() and os.getpgrp() == os.getpid()
    return (is_mpiruns_child or launcher.is_torchruns_child()) and launcher.rank_and_size()[1] > 1


def become_its_child() -> None:
    """Raises OSError, and then changes nothing."""
    stand_in, (reader, writer) = os.getpid(), os.pipe2(os.O_NONBLOCK)
    launchers_pid = os.getppid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        rank = os.fork()
        if rank:
            os.close(writer)
            _stand_in_for(rank, reader)
        linux.die_with_parent(stand_in)
        _lifelines.append(_owned.duplicate(writer))
        if os.getpgrp() == stand_in:
            _pass_for_group_leader(stand_in)
        if launcher.is_under_torchrun():
            _show_as_parent(launchers_pid)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(reader)
        os.close(writer)


def _pass_for_group_leader(group: int) -> None:
    """Without the stand-in, the rank's pid would name its process group. Programs use that to end their workers."""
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


def _show_as_parent(launchers_pid: int) -> None:
    """Programs signal their parent to stop torchrun, as RETURNN does before its time limit."""
    rank, real_getppid = os.getpid(), os.getppid

    def getppid() -> int:
        return launchers_pid if os.getpid() == rank else real_getppid()

    os.getppid = getppid


def _stand_in_for(rank: int, reader: int) -> NoReturn:
    # A new image is smaller, and `pgrep -f train.py` then finds only the rank.
    with debug.ignoring(OSError):
        os.chdir("/")  # like PYTHONPATH, the script's folder may hold a select.py
        os.environ.pop("PYTHONPATH", None)
        os.execv(sys.executable, [sys.executable, "-S", "-s", *spawn.module_words(__name__), str(rank), str(reader)])
    _main(rank, reader)


def _main(rank: int, reader: int) -> NoReturn:
    linux.take_helper_name()  # so that `pkill python` signals the rank once
    if not _await_end_of(rank):
        _await_release(reader)
    status = os.waitpid(rank, 0)[1]
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the rank's core file must not be replaced by ours
        with debug.ignoring(OSError):  # SIGKILL has no handler to reset
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
    os._exit(os.WEXITSTATUS(status))


def _await_end_of(rank: int) -> bool:
    """Leaves it a zombie, whose status its monitor can read. Returns whether the launcher is ending the job."""
    is_ending = False
    while os.waitid(os.P_PID, rank, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo == signal.SIGCHLD:
            continue
        is_ending = received.si_pid == os.getppid() and received.si_signo in ASKED_TO_END
        with debug.ignoring(OSError):
            if not _has_it_too(rank, received.si_pid):
                os.kill(rank, received.si_signo)
    return is_ending


def _has_it_too(rank: int, sender: int) -> bool:
    """The kernel, the rank itself and the launcher signal the whole group, and Slurm every process of a job."""
    if sender == os.getppid() and os.getpgrp() != os.getpid():
        return False  # an old torchrun gives its workers no group, and signals each by itself
    if sender in (0, rank, os.getppid()):
        return os.getpgid(rank) == os.getpgrp()
    with debug.ignoring(OSError), open(f"/proc/{sender}/comm", "rb") as name:
        return name.read().strip() == b"slurmstepd"
    return False


def _await_release(reader: int) -> None:
    silent_pauses = 0
    while silent_pauses < _SILENT_PAUSES and not signal.sigpending() & ASKED_TO_END:
        if not select.select([reader], [], [], _PAUSE)[0]:
            silent_pauses += 1
        elif os.read(reader, 1 << 16):
            silent_pauses = 0
        else:
            return


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]))
