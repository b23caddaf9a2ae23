"""The hooks for TensorFlow 1.14 and later.

They record only what TensorFlow executes, and add nothing to a graph, so graphs and saved models stay as they were.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any, Callable

from hvdsafe.adapters import hooks
from hvdsafe.adapters.hooks import Hook
from hvdsafe.adapters.tensorflow import tf_graphs
from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.stopwatch import BusyClock, stopwatch
from hvdsafe.util import debug

_UNREAD_CALL = Activity(Doing.CALL, "a TensorFlow call", layout.NATIVE | layout.COLLECTIVE)
_UNREAD_OP = Activity(Doing.COLLECTIVE, "a Horovod op", layout.COLLECTIVE)
_NEXT = Activity(Doing.INPUT, "next() of a tf.data iterator", layout.NATIVE | layout.READS_INPUT)
# Seen from outside, any call may have collectives, may trace in Python, and may be the first of its graph.
_COARSE_TRAITS = layout.COLLECTIVE | layout.FIRST_RUN
_COARSE_RUN = Activity(Doing.CALL, "Session.run", _COARSE_TRAITS)
_COARSE_LOSS = (
    "Its calls still count as progress. But reports tell less well who only waits, and startup_timeout stands in for "
    "timeout in them unless the program calls hvdsafe.step()."
)


def _hook_functions() -> None:
    functions = tf_graphs.Functions()
    context_class = import_module("tensorflow.python.eager.context").Context
    if hasattr(context_class, "call_function"):  # 2.13 and later
        hooks.watch(context_class, "call_function", functions.describe_by_name, _UNREAD_CALL)
        return
    home = import_module("tensorflow.python.eager.function")
    if not hasattr(home, "_EagerDefinedFunction"):  # 2.11 and 2.12
        home = import_module("tensorflow.python.eager.polymorphic_function.monomorphic_function")
    hooks.watch(home._EagerDefinedFunction, "call", functions.describe_defined, _UNREAD_CALL)


def _hook_functions_coarsely(on_use: Callable[[], None]) -> None:
    function_class = type(import_module("tensorflow").function(lambda: None))
    hooks.watch_coarsely(function_class, "__call__", Activity(Doing.CALL, "a tf.function", _COARSE_TRAITS), on_use)


def _session_class() -> Any:
    return import_module("tensorflow.python.client.session").BaseSession


def _hook_sessions() -> None:
    def watch_callable(made: Any, *given: Any) -> Any:
        return hooks.watched(made, lambda _: sessions.describe_fetches(*given[:2]), _COARSE_RUN)

    sessions = tf_graphs.Sessions()
    hooks.watch(_session_class(), "_do_run", sessions.describe_run, _UNREAD_CALL)
    _after(_session_class(), "make_callable", watch_callable)  # it bypasses _do_run; queue runners use it


def _hook_sessions_coarsely(on_use: Callable[[], None]) -> None:
    hooks.watch_coarsely(_session_class(), "run", _COARSE_RUN, on_use)
    _after(_session_class(), "make_callable", functools.partial(_watch_result, on_use))


def _hook_session_callables() -> None:
    # Keras in graph mode runs these, and they bypass `_do_run`.
    session_class, sessions = _session_class(), tf_graphs.Sessions()
    hooks.watch(session_class._Callable, "__call__", sessions.describe_callable, _UNREAD_CALL)
    _after(session_class, "_make_callable_from_options", sessions.note_callable)


def _hook_session_callables_coarsely(on_use: Callable[[], None]) -> None:
    _after(_session_class(), "_make_callable_from_options", functools.partial(_watch_result, on_use))


def _watch_result(on_use: Callable[[], None], made: Any, *_: Any) -> Any:
    on_use()
    return hooks.watched(made, lambda _: _COARSE_RUN, _COARSE_RUN)


def _after(owner: object, name: str, amend: Callable[..., Any]) -> None:
    """Makes `owner.name` return `amend(its result, *its positional arguments)`."""
    original = getattr(owner, name)

    def hook(*arguments: Any, **keywords: Any) -> Any:
        return amend(original(*arguments, **keywords), *arguments)

    if not hooks.is_hooked(original):
        setattr(owner, name, hooks.mark(hook, original))


@functools.lru_cache(maxsize=4096)
def _eager_op(op_type: str, name: str | None) -> Activity:
    kind = tf_graphs.collective_of(op_type)
    if not kind:
        return Activity(Doing.CALL, op_type)
    return Activity(Doing.COLLECTIVE, f'{kind} "{name}"' if name else kind, tf_graphs.traits_of([kind]))


def _describe_fast_path(given: tuple[Any, ...]) -> Activity:
    if given[1].startswith("Horovod"):
        return _eager_op(given[1], given[2])
    return _eager_op(given[2], given[3])  # up to 2.3, the device's name comes first


def _hook_eager_collectives() -> None:
    # The generated wrappers reach eager execution through two globals, and build graphs through others.
    wrappers = vars(import_module("horovod.tensorflow.mpi_ops").MPI_LIB)
    fast_name = "pywrap_tfe" if "pywrap_tfe" in wrappers else "_pywrap_tensorflow"  # up to 2.1
    if not isinstance(wrappers[fast_name], hooks.Passthrough):
        fast, slow = hooks.Passthrough(wrappers[fast_name]), hooks.Passthrough(wrappers["_execute"])
        hooks.watch(fast, "TFE_Py_FastPathExecute", _describe_fast_path, _UNREAD_OP)
        hooks.watch(slow, "execute", lambda given: _eager_op(given[0].decode(), None), _UNREAD_OP)
        wrappers.update({fast_name: fast, "_execute": slow})


def _hook_eager_collectives_coarsely(on_use: Callable[[], None]) -> None:
    def describe(op_type: str, _: tuple[Any, ...]) -> Activity | None:
        if not import_module("tensorflow").executing_eagerly():
            return None
        on_use()
        return _eager_op(op_type, None)

    wrappers = import_module("horovod.tensorflow.mpi_ops").MPI_LIB
    for name in [name for name in vars(wrappers) if name.startswith("horovod_") and not name.endswith("_fallback")]:
        hooks.watch(wrappers, name, functools.partial(describe, name.title().replace("_", "")), _UNREAD_OP)


def _hook_iterators() -> None:
    home = import_module("tensorflow.python.data.ops.iterator_ops")
    iterator_class = home.OwnedIterator if hasattr(home, "OwnedIterator") else home.IteratorV2  # up to 2.0
    hooks.watch(iterator_class, "_next_internal", lambda _: _NEXT, _NEXT)


def _hook_iterators_coarsely(on_use: Callable[[], None]) -> None:
    hooks.watch_coarsely(import_module("tensorflow").compat.v2.data.Dataset, "__iter__", _NEXT, on_use)


def time_work() -> None:
    """Times the Python of tf.py_function, tf.numpy_function and Dataset.from_generator, which all go through one
    registry.
    """
    registry = import_module("tensorflow.python.ops.script_ops")._py_funcs

    @functools.lru_cache(maxsize=256)
    def clock_of(token: object) -> BusyClock:
        with debug.ignoring(*hooks.MISFITS):
            function = registry._funcs[token]
            if "generator" in getattr(function, "_func", function).__name__:
                return stopwatch.generators
        return stopwatch.functions

    def begin(given: tuple[Any, ...]) -> Callable[[], None]:
        clock = clock_of(given[1] if len(given) > 1 else None)
        clock.enter()
        return clock.leave

    hooks.time_calls(type(registry), "__call__", begin)


HOOKS = (
    Hook("tf.function", _hook_functions, _COARSE_LOSS, _hook_functions_coarsely),
    Hook("Session.run", _hook_sessions, _COARSE_LOSS, _hook_sessions_coarsely),
    Hook("Keras in graph mode", _hook_session_callables, _COARSE_LOSS, _hook_session_callables_coarsely),
    Hook(
        "Horovod's eager ops",
        _hook_eager_collectives,
        "They still count as progress, but reports lack the tensors' names.",
        _hook_eager_collectives_coarsely,
    ),
    Hook(
        "tf.data iterators",
        _hook_iterators,
        "A rank that waits for one may be reported as stuck, and not as input_stall.",
        _hook_iterators_coarsely,
    ),
)
