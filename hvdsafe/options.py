"""The table of options, and their three spellings: argument, environment and config."""

from __future__ import annotations

import contextlib
import difflib
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

from hvdsafe.errors import OptionError
from hvdsafe.util import values
from hvdsafe.util.text import shorten

ENV_PREFIX = "HVDSAFE_"
CONFIG_PREFIX = "hvdsafe_"
# `hvdsafe retry` sets these for the job to read. They are not options.
RETRY_VARIABLES = ("HVDSAFE_ATTEMPT", "HVDSAFE_BLAMED_HOSTS")
_SERVICE_VARIABLE = re.compile(r"(\w+?)_(SERVICE_HOST|SERVICE_PORT(?:_\w+)?|PORT|PORT_\d+_(?:TCP|UDP|SCTP)(?:_\w+)?)")
_DUMP_LIMIT = 30.0
_Settle = Callable[[Sequence[Any]], Any]


class Timeout(NamedTuple):
    seconds: float
    auto: bool = False  # learned limits may undercut `seconds`


def _timeout(value: object) -> Timeout:
    mode, _, fixed = values.word(value).partition(":")
    if mode.strip() == "auto":
        return Timeout(values.seconds(fixed or "10m"), auto=True)
    return Timeout(values.seconds(value))


def _dump_limit(value: object) -> float:
    """Returns the limit in seconds; 0 for no dump."""
    with contextlib.suppress(ValueError):
        return _DUMP_LIMIT if values.boolean(value) else 0.0
    try:
        seconds = values.seconds(value)
    except ValueError as error:
        raise ValueError(f"expected true, false or a time limit: {error}") from None
    return 0.0 if seconds == values.OFF else seconds


def _action(value: object) -> str:
    return values.choice(value, ("abort", "warn"))


def _option(default: str | None, parse: Callable[[object], Any], settle: _Settle | None, secret: bool = False) -> Any:
    """`settle` picks among the values that different ranks were given. With None, each such rank keeps its own."""
    metadata = {"parse": parse, "default": default, "settle": settle}
    return field(default=None if default is None else parse(default), metadata=metadata, repr=not secret)


def _longest_timeout(given: Sequence[Timeout]) -> Timeout:
    return Timeout(max(timeout.seconds for timeout in given), auto=all(timeout.auto for timeout in given))


def _mildest_action(given: Sequence[str]) -> str:
    return "warn" if "warn" in given else "abort"


_first = operator.itemgetter(0)


@dataclass(frozen=True)
class Options:
    """docs/options.md explains each option; a test keeps it in step with this table."""

    timeout: Timeout = _option("10m", _timeout, _longest_timeout)
    warn_after: float = _option("1m", values.seconds, max)
    busy_timeout: float = _option("2h", values.seconds, max)
    startup_timeout: float = _option("30m", values.seconds, max)
    exit_timeout: float = _option("5m", values.seconds, max)
    callback_timeout: float = _option("10s", values.seconds, max)
    action: str = _option("abort", _action, _mildest_action)
    exit_code: int = _option("75", values.exit_code, _first)
    name: Optional[str] = _option(None, values.name, None)
    dir: str = _option("hvdsafe-reports", values.path, None)
    enabled: bool = _option("true", values.boolean, all)
    native_stacks: bool = _option("true", values.boolean, all)
    read_stderr: bool = _option("true", values.boolean, all)
    sync_steps: bool = _option("false", values.boolean, None)
    stop_signal: int = _option("off", values.stop_signal, None)
    interface: Optional[str] = _option(None, values.interface, None)
    ports: Optional[Tuple[int, int]] = _option(None, values.ports, None)
    timings: Optional[str] = _option(None, values.path_or_off, None)
    debug: str = _option("false", values.log_target, None)
    gpu_dump: float = _option("false", _dump_limit, min)
    notify: Tuple[str, ...] = _option("off", values.urls, None, secret=True)
    notify_command: str = _option("off", values.shell_command, None, secret=True)
    notify_timeout: float = _option("10s", values.limited_seconds, max)
    metrics_file: str = _option("off", values.path_or_off, None)
    metrics_port: Optional[Tuple[str, int]] = _option("off", values.address, None)

    @property
    def slow_after(self) -> float:
        """The time over which steps are compared. Metrics need that even where warnings are off."""
        return 60.0 if self.warn_after == values.OFF else self.warn_after

    @property
    def shortest_limit(self) -> float:
        return min(self.timeout.seconds, self.warn_after, self.exit_timeout, self.startup_timeout)

    @property
    def count_period(self) -> float:
        """How often a rank reads how many collectives its groups have begun."""
        return max(0.05, min(self.shortest_limit / 20, 1.0))


_PARSERS = {option.name: option.metadata["parse"] for option in fields(Options)}
_DEFAULTS = {option.name: option.metadata["default"] for option in fields(Options)}
_MEANINGS = {
    "timeout": 'end the job when all ranks have been blocked for this long; "auto" learns shorter limits',
    "warn_after": "warn of a stall or a slow rank after this long",
    "busy_timeout": "end the job when a rank has worked for this long without finishing a step",
    "startup_timeout": "the limit in place of timeout until the first step",
    "exit_timeout": "the limit in place of timeout once a rank has finished",
    "callback_timeout": "the time that on_abort callbacks get",
    "action": '"warn" writes the reports and leaves the job running',
    "exit_code": "the job's exit status after a hang",
    "name": "the experiment's name in messages; by default the scheduler's job name, the config or the script",
    "dir": "the folder for reports",
    "enabled": "false turns the watchdog off",
    "native_stacks": "false never uses ptrace",
    "read_stderr": "read the rank's stderr, for its last errors and Horovod's warnings",
    "sync_steps": "wait for the GPU in each step(), to pin a CUDA error to its step",
    "stop_signal": "a signal, such as SIGUSR1, that stops all ranks on the same step",
    "interface": "the network interface that the monitors use",
    "ports": "the ports that the monitors use, such as 20000-20100",
    "timings": 'the file for the limits that timeout="auto" learns',
    "debug": "true, or a file's name, for a debug log",
    "gpu_dump": "name the hung or faulting kernel, from a CUDA core dump",
    "notify": "URLs that are told of stalls, slow ranks and aborts",
    "notify_command": "a shell command that gets each such event on its standard input",
    "notify_timeout": "the time that receivers get for one event",
    "metrics_file": "a file for Prometheus metrics",
    "metrics_port": "a port for Prometheus metrics",
}
SECRETS = {option.name for option in fields(Options) if not option.repr}


def overview() -> str:
    """Returns a line for each option, with its default."""
    named = {name: f"{name} ({default or 'unset'})" for name, default in _DEFAULTS.items()}
    return "\n".join(f"{heading:<23} {_MEANINGS[name]}" for name, heading in named.items())


def differing(given_to_ranks: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the options that would not be the same on all ranks, leaving out those that each may well have its own
    of.
    """
    names = []
    for option in fields(Options):
        given = [options[option.name] for options in given_to_ranks if option.name in options]
        is_missing_on_some = 0 < len(given) < len(given_to_ranks)
        is_contested = option.metadata["settle"] is not None and len(set(given)) > 1
        if is_contested or (is_missing_on_some and set(given) != {option.default}):
            names.append(option.name)
    return names


def settle(given_to_ranks: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
    """Returns the values for `rank` of the options that differ. A given value beats a default."""
    settled, names = {}, differing(given_to_ranks)
    for option in fields(Options):
        if option.name in names:
            given = [options[option.name] for options in given_to_ranks if option.name in options]
            pick = option.metadata["settle"]
            settled[option.name] = pick(given) if pick else given_to_ranks[rank].get(option.name, given[0])
    return settled


def resolve(
    arguments: Mapping[str, object], config: object = None, environ: Mapping[str, str] = os.environ
) -> dict[str, Any]:
    """Returns the options that were set, checked.

    The environment wins over arguments, and arguments over the config.
    """
    from_environ = {
        name: value
        for name, value in environ.items()
        if name.upper().startswith(ENV_PREFIX) and name not in RETRY_VARIABLES and values.word(value)
    }
    from_environ = {name: value for name, value in from_environ.items() if not _is_of_a_service(name, environ)}
    return {
        **_read(_config_entries(config), lambda name: CONFIG_PREFIX + name, "in the config"),
        **_read(arguments, str, "in the arguments of init"),
        **_read(from_environ, lambda name: ENV_PREFIX + name.upper(), "in the environment"),
    }


def _is_of_a_service(name: str, environ: Mapping[str, str]) -> bool:
    """Returns whether Kubernetes has set the variable, as it does in every pod for a Service named hvdsafe-metrics."""
    found = _SERVICE_VARIABLE.fullmatch(name)
    if found is None or f"{found[1]}_SERVICE_HOST" not in environ:
        return False
    return found[2] != "PORT" or "://" in environ[name]  # the pod's own value replaces the Service's


def deadline(timeout: object) -> float:
    """Returns the `timeout=` of a single call, in seconds."""
    try:
        return values.OFF if timeout is None else values.seconds(timeout)
    except ValueError as error:
        raise OptionError(f"Bad value {timeout!r} for timeout: {error}") from None


def _read(entries: Mapping[str, object], spell: Callable[[str], str], where: str) -> dict[str, Any]:
    names = {spell(name): name for name in _PARSERS}
    parsed = {}
    for key, value in entries.items():
        if key not in names:
            raise OptionError(f"Unknown option '{key}' {where}.{_advice(key, names)}")
        if value is not None:
            try:
                parsed[names[key]] = _parse(names[key], values.unquoted(value))
            except ValueError as error:
                quoted = "" if names[key] in SECRETS else f" {shorten(repr(value), 80)}"
                raise OptionError(f"Bad value{quoted} for {key} {where}: {error}") from None
    return parsed


def _parse(name: str, value: object) -> Any:
    if values.is_text_for_none(value):
        if _DEFAULTS[name] not in ("off", "false"):
            raise ValueError("as text, that is no value. Leave the option out for its default; 'off' removes a limit.")
        value = _DEFAULTS[name]  # both readings come to the same
    return _PARSERS[name](value)


def _advice(key: str, spellings: Mapping[str, str]) -> str:
    # Compared without the prefix, which would make every name look close to every other.
    bare = re.sub(f"^{CONFIG_PREFIX}", "", key.lower().replace("-", "_"))
    closest = difflib.get_close_matches(bare, list(_PARSERS), n=1)
    for spelling, name in spellings.items():
        if name in closest:
            return f" Did you mean '{spelling}'?"
    return f" The options are: {', '.join(spellings)}."


def _config_entries(config: Any) -> dict[str, object]:
    items: Iterable[tuple[object, object]]
    if config is None:
        items = ()
    elif isinstance(config, Mapping):
        items = config.items()
    elif hasattr(config, "typed_dict") and hasattr(config, "dict"):
        # RETURNN keeps `++key value` and plain-text configs in `dict`, split at commas.
        items = [*((key, ",".join(parts)) for key, parts in config.dict.items()), *config.typed_dict.items()]
    else:
        raise OptionError(f"config must be a mapping or a RETURNN Config, not {type(config).__name__}.")
    return {
        key: value
        for key, value in items
        if isinstance(key, str) and key.lower().replace("-", "_").startswith(CONFIG_PREFIX)
    }
