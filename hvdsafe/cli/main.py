"""Parses the command line. Each command's module is imported only when it runs."""

from __future__ import annotations

import argparse
import importlib
import io
import re
import sys
from collections.abc import Sequence

from hvdsafe import __version__
from hvdsafe.cli import help_lists
from hvdsafe.errors import Error, OptionError, UsageError
from hvdsafe.util import linux, values
from hvdsafe.util.text import printable

_JOB_HELP = "a job's or experiment's name, a unique part of it, or its folder (default: the only running job)"
_BACKEND_HELP = "default: torch under torchrun or without Horovod, and otherwise horovod"


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def _duration(text: str) -> float:
    try:
        return values.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"bad value '{text}': {error}") from None


def _pause(text: str) -> float:
    is_zero = re.fullmatch(r"0+(\.0*)?\s*(ms|s|m|h)?", values.word(text))
    return 0.0 if is_zero or _duration(text) == values.OFF else _duration(text)


def _parser() -> argparse.ArgumentParser:
    lists = {"run": help_lists.options(), "drill": help_lists.drills(), "retry": help_lists.causes()}
    parser = argparse.ArgumentParser(
        prog="hvdsafe",
        description="A hang watchdog for Horovod and torch.distributed.",
        epilog=lists["run"],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hvdsafe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, usage: str | None = None, json: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage=usage and f"hvdsafe {name} {usage}",
            epilog=lists.get(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if json:
            command.add_argument("--json", action="store_true", help="print the data as JSON")
        return command

    run = add("run", "protect an unchanged program", "(SCRIPT | -m MODULE) [ARGS...]", json=False)
    run.add_argument("program", nargs="*", help="what would follow `python`")
    status = add("status", "show what each rank of a running job does")
    status.add_argument("job", nargs="?", help=_JOB_HELP)
    status.add_argument("--watch", action="store_true", help="wait for the job to start, and refresh until it ends")
    dump = add("dump", "show the stacks of all ranks, and leave the job running")
    dump.add_argument("job", nargs="?", help=_JOB_HELP)
    dump.add_argument("--full", action="store_true", help="every frame of every thread")
    abort = add("abort", "end a running job now, with a report, as its deadline would")
    abort.add_argument(
        "job", nargs="?", help="a job's or experiment's whole name, its id in the scheduler, or its folder"
    )
    report = add("report", "show a report, or put one together for a job that was killed")
    report.add_argument("path", nargs="?", help="a report, a job's folder or a folder of jobs (default: the latest)")
    report.add_argument("--rank", type=int, help="show this rank in full")
    report.add_argument("--full", action="store_true", help="show all ranks in full")
    report.add_argument("--trace", metavar="FILE", nargs="?", const="trace.json", help="write a timeline for Perfetto")
    report.add_argument("--html", metavar="FILE", nargs="?", const="report.html", help="write the report as a web page")
    history = add("history", "sum up reports by cause and by host")
    history.add_argument("folders", nargs="*", metavar="DIR", help="folders of jobs (default: that of the option dir)")
    history.add_argument("--html", metavar="FILE", nargs="?", const="history.html", help="write it as a web page")
    doctor = add("doctor", "check this host, or under a launcher all hosts")
    doctor.add_argument("--backend", choices=["horovod", "torch"], help=_BACKEND_HELP)
    doctor.add_argument("--notify", action="store_true", help="only send a test event to notify and notify_command")
    drill = add("drill", "inject faults and check the verdicts", "[-h] [OPTIONS] [CAUSE...] [-- LAUNCH COMMAND]")
    drill.add_argument(
        "causes", nargs="*", metavar="CAUSE", help="the drills to run, from the list below (default: all)"
    )
    drill.add_argument(
        "--dir", help="where the drill's reports go; all hosts must share it (default: a temporary folder here)"
    )
    drill.add_argument(
        "--framework", choices=["tensorflow", "torch"], help="default: the first that Horovod was built for"
    )
    drill.add_argument("--backend", choices=["horovod", "torch", "mpi"], help=_BACKEND_HELP)
    retry = add("retry", "start a job again after a hang or GPU fault", "[-h] [OPTIONS] -- COMMAND...", json=False)
    retry.add_argument(
        "-n", "--attempts", type=_positive, default=3, metavar="N", help="attempts without progress (default: 3)"
    )
    retry.add_argument("--total", type=_positive, metavar="N", help="attempts in all (default: 100, or -n if more)")
    retry.add_argument(
        "--on",
        action="append",
        metavar="CAUSE,...",
        help="the causes to start again after, as in default,killed (default: hangs, GPU faults and lost hosts)",
    )
    retry.add_argument(
        "--pause",
        type=_pause,
        default="2s",
        metavar="TIME",
        help="before a restart; it doubles up to 5m while there is no progress (default: 2s)",
    )
    retry.add_argument(
        "--grace",
        type=_duration,
        default="1m",
        metavar="TIME",
        help="how long mpirun may wait for a lost host (default: 1m)",
    )
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    # deepspeed and torch.distributed.launch put this before the program's own arguments.
    launchers_words = [word for word in words[:1] if word.startswith(("--local_rank=", "--local-rank="))]
    words = words[len(launchers_words) :]
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        return argparse.Namespace(command="run", program=words[1:], launchers_words=launchers_words)
    split = words.index("--") if "--" in words and words[0] in ("drill", "retry") else len(words)
    return _parser().parse_args(words[:split], argparse.Namespace(launch=words[split + 1 :]))


def main(words: Sequence[str] | None = None) -> int:
    given = _parse(list(sys.argv[1:] if words is None else words))
    command = importlib.import_module(
        "hvdsafe.retry.command" if given.command == "retry" else f"hvdsafe.cli.{given.command}"
    )
    try:
        if given.command != "run":
            if isinstance(sys.stdout, io.TextIOWrapper):  # users' text, in any locale
                sys.stdout.reconfigure(errors="backslashreplace")
            return int(command.main(given))
        program = command.prepare(given.program, given.launchers_words)
    except Error as error:
        print(f"hvdsafe {given.command}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, (OptionError, UsageError)) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        linux.point_at_nothing(1)
        return 0
    program()  # outside the handlers above: its exceptions are its own
    return 0
