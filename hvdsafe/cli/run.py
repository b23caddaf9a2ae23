"""`hvdsafe run`: starts protection, then the program, as `python` would."""

from __future__ import annotations

import os
import runpy
import sys
from typing import Callable

from hvdsafe.errors import UsageError
from hvdsafe.launchers import launcher
from hvdsafe.options import Options, resolve
from hvdsafe.rank import own_ranks, restarts
from hvdsafe.rank.endings import note_exit_status
from hvdsafe.rank.lifecycle import protect_at_once, protect_from_init
from hvdsafe.supervisor import start
from hvdsafe.util import debug


def prepare(words: list[str], launchers_words: list[str]) -> Callable[[], object]:
    words = words[1:] if words[:1] == ["--"] else words
    is_module = words[:1] == ["-m"]
    if len(words) <= is_module:
        raise UsageError("Name the program: hvdsafe run SCRIPT [ARGS...], or hvdsafe run -m MODULE [ARGS...].")
    target = words[is_module]
    sys.argv = [target, *launchers_words, *words[is_module + 1 :]]
    if target.startswith("-"):
        raise UsageError(f"run takes no option '{target}'. Set options in the environment, as in HVDSAFE_TIMEOUT=10m.")
    before = launcher.words_before_run(os.path.basename(target))
    if before:
        raise UsageError(f"{target} starts the ranks, so it comes first, as in: {before} hvdsafe run train.py")
    if not is_module and not os.path.isfile(target):
        hint = " Leave out `python`: hvdsafe run stands in its place." if target.startswith("python") else ""
        raise UsageError(f"There is no script '{target}'.{hint}")
    # Unnamed threads take the process's name, and the program's must not pass for hvdsafe's in a report.
    with debug.ignoring(OSError), open("/proc/self/comm", "w") as name:
        name.write(os.path.basename(sys.executable))
    options = Options(**resolve({}))
    if options.enabled:
        with debug.ignoring(OSError):  # the launcher then ends the job as soon as a rank dies
            start.supervise(options.read_stderr)
    program = ["-m", target] if is_module else [os.path.abspath(target)]
    if own_ranks.is_copy():
        protect_from_init()
        own_ranks.follow(program)
    elif protect_at_once():
        restarts.keep_protected(None if is_module else target)
        own_ranks.follow(program)
    with debug.ignoring(FileNotFoundError):  # Python also does without a working directory that is gone
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if is_module:
        # What `python -m` itself calls. Unlike run_module, it leaves the program in __main__ for exit handlers.
        return lambda: _as_new_main(lambda: runpy._run_module_as_main(target))  # type: ignore[attr-defined]
    return lambda: _as_new_main(lambda: _run_script(os.path.abspath(target)))


def _as_new_main(run: Callable[[], object]) -> None:
    sys.modules["hvdsafe._launcher"] = sys.modules["__main__"]  # keeps the frames below us alive
    sys.modules["__main__"] = type(sys)("__main__")
    try:
        run()
    except SystemExit as leaving:
        note_exit_status(leaving.code)
        raise
    except Exception as error:
        status = own_ranks.status_of_workers(error)
        if status is not None:
            sys.exit(status)
        raise


def _run_script(path: str) -> None:
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = path
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, namespace)
