"""Brings protection to the ranks that a program under `hvdsafe run` starts itself.

Those are the workers of torch.multiprocessing, and copies of the program, as Lightning starts them. Other children
may be servers that idle for hours, so they are left alone.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

from hvdsafe.adapters import hooks, late_hooks
from hvdsafe.launchers import launcher
from hvdsafe.rank import interception, lifecycle, restarts
from hvdsafe.rank.session import session
from hvdsafe.util import debug, spawn

_SPAWN = "torch.multiprocessing.spawn"
_COPY_VARIABLE = "_HVDSAFE_IS_COPY"
_RUN_AS_COPY = [*spawn.module_words("hvdsafe", first=f"import os; os.environ['{_COPY_VARIABLE}'] = '1'; "), "run"]


def is_copy() -> bool:
    """Returns whether the program has started this process. Only the first call tells."""
    return bool(os.environ.pop(_COPY_VARIABLE, ""))


def follow(program: list[str]) -> None:
    """Passes protection on to the ranks that this process starts.

    `program` is the script's whole path, or "-m" and the module.
    """
    late_hooks.when_defined(_SPAWN, "", "start_processes", functools.partial(_hook_workers, program))
    if launcher.rank_and_size()[1] == 1:  # the copy of a launcher's rank would take that rank's number
        _hook_copies(program)


def status_of_workers(error: BaseException) -> int | None:
    """Returns the status of the workers, if the error only says that hvdsafe has ended them."""
    is_exit = type(error).__module__ == _SPAWN and getattr(error, "exit_code", None) == session.options.exit_code
    return session.options.exit_code if is_exit else None


def _become_launcher() -> None:
    # A process that never gets through init would be ended for that. Its own init, if any, protects it again.
    interception.trust_all_ranks()
    session.stop_protection()


def _hook_workers(program: list[str], module: Any) -> None:
    def start_processes(call: functools.partial[Any]) -> Any:
        if session.is_up:
            return call()
        _become_launcher()
        if call.args:
            return call.func(functools.partial(_work, program, call.args[0]), *call.args[1:], **call.keywords)
        return call(fn=functools.partial(_work, program, call.keywords["fn"]))

    if not hooks.is_hooked(module.start_processes):  # as it is in a forked worker
        late_hooks.replace_everywhere("start_processes", start_processes, module)
        module.ProcessContext.join = _naming_the_error(module)


def _naming_the_error(module: Any) -> Callable[..., Any]:
    """Returns a `join` that raises a worker's error as without hvdsafe, which may have ended another worker first."""
    real_join = module.ProcessContext.join

    def join(context: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return real_join(context, *arguments, **keywords)
        except module.ProcessExitedException as error:
            failed = _with_an_error(context)
            if error.exit_code != 1 or not failed:
                raise
        context.sentinels = {context.processes[failed[0]].sentinel: failed[0]}
        return real_join(context, *arguments, **keywords)

    return hooks.mark(join, real_join)


def _with_an_error(context: Any) -> list[int]:
    """Returns the workers that have left an error for their parent, the earliest first where that is known."""
    if hasattr(context, "error_queues"):  # as in PyTorch 2.1
        return [index for index, errors in enumerate(context.error_queues) if not errors.empty()]
    written = [
        (os.path.getmtime(path), index) for index, path in enumerate(context.error_files) if os.path.exists(path)
    ]
    return [index for _, index in sorted(written)]


def _work(program: list[str], function: Callable[..., object], *arguments: object) -> None:
    """Runs a worker's function under protection."""
    lifecycle.protect_from_init()
    follow(program)
    try:
        function(*arguments)
    except Exception as error:
        hooks.hide_frame(error)
        session.note_fatal_error(error)  # PyTorch catches it, so no exception hook sees it
        raise


def _hook_copies(program: list[str]) -> None:
    real_init, pid = subprocess.Popen.__init__, os.getpid()

    def hook(popen: Any, args: Any, *more: Any, **named: Any) -> None:
        if os.getpid() == pid and not session.is_up and not more and not {"shell", "executable"} & named.keys():
            with debug.ignoring(OSError, TypeError, ValueError, IndexError):
                args = _as_protected_copy(args, named.get("cwd") or ".", program) or args
        real_init(popen, args, *more, **named)

    subprocess.Popen.__init__ = hooks.mark(hook, real_init)  # type: ignore[method-assign]


def _as_protected_copy(args: Any, folder: Any, program: list[str]) -> list[str] | None:
    if not isinstance(args, (list, tuple)):
        return None
    words = [os.fsdecode(word) for word in args]
    flags, started = restarts.split_command(words)
    if not started or not restarts.is_this_python(shutil.which(words[0]) or words[0]):
        return None
    if started[0] == "-m":
        is_copy = program[0] == "-m" and started[1] in (program[1], f"{program[1]}.__main__")
    else:
        is_copy = os.path.samefile(Path(folder, started[0]), program[0])
    if not is_copy:
        return None
    _become_launcher()
    return [sys.executable, *flags, *_RUN_AS_COPY, *started]
