"""Keeps a program under `hvdsafe run` when it starts itself again through exec, say to change its environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, Callable

from hvdsafe.adapters import hooks
from hvdsafe.rank.session import session
from hvdsafe.record.writer import recorder
from hvdsafe.supervisor import start
from hvdsafe.util import debug, spawn

RUN = [*spawn.module_words("hvdsafe"), "run"]  # the new Python may have another path
_FLAGS_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def keep_protected(script: str | None) -> None:
    """Wraps `execv` and `execve`, in which all of os's exec functions end."""
    real_execve = os.execve
    pid, own_script = os.getpid(), script and os.path.abspath(script)

    def wrap(real_exec: Callable[..., Any]) -> Callable[..., Any]:
        def hook(path: Any, argv: Any, *more: Any, **named: Any) -> Any:
            command = None
            with debug.ignoring(OSError, TypeError, ValueError):
                if os.getpid() == pid:
                    command = protected_command(path, [os.fsdecode(word) for word in argv], own_script)
            if command is None:
                return real_exec(path, argv, *more, **named)
            environment = more[0] if more else named.get("env", os.environ)
            session.give_stderr_back()
            recorder.note_facts(is_restarting=True)
            try:
                with start.handing_over() as variables:
                    return real_execve(sys.executable, command, {**environment, **variables})
            finally:
                recorder.note_facts(is_restarting=False)

        return hooks.mark(hook, real_exec)

    os.execv, os.execve = wrap(os.execv), wrap(os.execve)


def protected_command(path: Any, argv: Sequence[str], own_script: str | None) -> list[str] | None:
    """Returns the same under `hvdsafe run`, if it runs a script or module in this Python.

    Another may not have hvdsafe.
    """
    if own_script and os.path.samefile(path, own_script):
        return [sys.executable, *RUN, own_script, *argv[1:]]
    flags, program = split_command(argv)
    return [sys.executable, *flags, *RUN, *program] if is_this_python(path) and _is_runnable(program) else None


def _is_runnable(program: Sequence[str]) -> bool:
    return bool(program) and (program[0] == "-m" or os.path.isfile(program[0]))


def is_this_python(path: Any) -> bool:
    same_folder = os.path.dirname(os.path.abspath(path)) == os.path.dirname(sys.executable)  # so the same environment
    return same_folder and os.path.samefile(path, sys.executable)


def split_command(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns Python's own flags, and the program with its arguments."""
    first = 1
    while first < len(argv) and argv[first].startswith("-") and argv[first][:2] not in ("-", "-c", "-m"):
        first += 2 if argv[first] in _FLAGS_WITH_VALUE else 1
    flags, program = list(argv[1:first]), list(argv[first:])
    return flags, program[3:] if program[:3] == ["-m", "hvdsafe", "run"] else program
