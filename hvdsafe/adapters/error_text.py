"""An exception as one line, without the stacks and hints that frameworks put around its message."""

from __future__ import annotations

import re

from hvdsafe.gpu.log_lines import is_gpu_fault
from hvdsafe.util import debug
from hvdsafe.util.text import shorten

_STACK_OF_THE_OP = re.compile(r"^\s*(Original stack trace for|Caused by op|Errors may have originated)", re.MULTILINE)
_AROUND_THE_MESSAGE = re.compile(
    r"Graph execution error|Detected at node|Node: |\d+ (root error|successful op|derived error)|Hint: |\[\[|<stack"
)
_ROOT_ERROR = re.compile(r"\(\d+\) [A-Z][\w ]+: +")
_FUNCTION_NODE = re.compile(r"\{\{function_node \S+?\}\} ")


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception as failure:  # noqa: BLE001 - the user's __str__
        debug.ignored(failure)
        text = ""
    text = _FUNCTION_NODE.sub("", text)
    lines = [line for line in _STACK_OF_THE_OP.split(text)[0].splitlines() if line.strip()]
    gpu_lines = list(filter(is_gpu_fault, lines))
    message = " ".join(line.strip() for line in gpu_lines[:1] or _message_in(lines))
    name = type(error).__name__
    if not message:
        return name
    return shorten(message if message.startswith(f"{name}: ") else f"{name}: {message}", 600)


def _message_in(lines: list[str]) -> list[str]:
    if lines and lines[0].startswith("in user code"):  # AutoGraph's stack comes first
        return lines[-1:]
    if not any(_AROUND_THE_MESSAGE.match(line.strip()) for line in lines):
        return lines
    for line in lines:
        root_error = _ROOT_ERROR.match(line.strip())
        if root_error:
            return [line.strip()[root_error.end() :]]
        if not line[0].isspace() and not _AROUND_THE_MESSAGE.match(line):
            return [line]
    return [line for line in lines if not _AROUND_THE_MESSAGE.match(line.strip())][-1:]
