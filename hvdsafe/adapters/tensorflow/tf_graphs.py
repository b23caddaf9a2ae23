"""Reads from a TensorFlow graph, once, whether a call involves other ranks. The graph is not changed."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Callable

from hvdsafe.adapters.tensorflow import tf_pauses
from hvdsafe.model.state import Doing
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity

_COLLECTIVE = re.compile(r"Horovod(?:Grouped)?(Allreduce|Allgather|Broadcast|Alltoall|Reducescatter|Join)")
_READERS = {
    "IteratorGetNext",
    "IteratorGetNextSync",
    "IteratorGetNextAsOptional",
    "MultiDeviceIteratorGetNextFromShard",
}
WRITES = re.compile(r"Assign|Apply|Resource(?!Gather)|^Scatter(?!Nd$)")
_MAY_WRITE = re.compile(WRITES.pattern + "|PyFunc")
_XLA = "_XlaMustCompile"  # an attribute of a call, which is listed among the types of the ops
_MAX_CACHED = 4096


def collective_of(op_type: str) -> str:
    found = _COLLECTIVE.match(op_type)
    return found[1].lower() if found else ""


def traits_of(collectives: Iterable[str]) -> int:
    kinds = set(collectives) - {""}
    traits = (layout.COLLECTIVE if kinds else 0) | (layout.BROADCASTS if "broadcast" in kinds else 0)
    return traits | (layout.REDUCES if kinds & {"allreduce", "reducescatter"} else 0)


def _traits_of_function(op_types: set[str]) -> int:
    reads_input = not _READERS.isdisjoint(op_types) and _XLA not in op_types
    traits = traits_of(map(collective_of, op_types)) | (layout.READS_INPUT if reads_input else 0)
    if not any(map(_MAY_WRITE.search, op_types)):
        traits |= layout.CHANGES_NO_VARIABLE
    return traits | (layout.LOOPS if any(op_type.endswith("While") for op_type in op_types) else 0)


def _remember(cache: dict[Any, Activity], key: object, name: str, traits: int) -> Activity:
    """Caches the activity of later runs, and returns that of the first."""
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = Activity(Doing.CALL, name, traits | layout.NATIVE)
    return Activity(Doing.CALL, name, traits | layout.NATIVE | layout.FIRST_RUN)


def _name_of_function(name: bytes) -> str:
    return "tf.function " + re.sub(r"^_*(inference|forward)_+|_\d+$", "", name.decode())


class Functions:
    def __init__(self) -> None:
        self._cache: dict[bytes, Activity] = {}

    def describe_by_name(self, arguments: tuple[Any, ...]) -> Activity:
        """Describes a call of `Context.call_function(self, name, ...)`."""
        return self._cache.get(arguments[1]) or self._inspect(arguments[0], arguments[1])

    def describe_defined(self, arguments: tuple[Any, ...]) -> Activity | None:
        """Describes a call of `_EagerDefinedFunction.call(self, context, ...)`, which also adds calls to graphs."""
        function, context = arguments[:2]
        if not context.executing_eagerly():
            return None
        return self._cache.get(function.name) or self._inspect_defined(function)

    def _inspect_defined(self, function: Any) -> Activity:
        shown = _name_of_function(function.name)
        _remember(self._cache, function.name, shown, layout.COLLECTIVE)
        op_types = _op_types_from(function.definition.node_def, partial(function_in_graph, function.graph))
        return _remember(self._cache, function.name, shown, _traits_of_function(op_types))

    def _inspect(self, context: Any, name: bytes) -> Activity:
        shown, look_up = _name_of_function(name), partial(function_in_context, context)
        # Remembered first, so that a graph that cannot be read is tried only once.
        _remember(self._cache, name, shown, layout.COLLECTIVE)
        op_types = _op_types_from(look_up(name.decode()).node_def, look_up)
        return _remember(self._cache, name, shown, _traits_of_function(op_types))


def function_in_context(context: Any, name: str) -> Any:
    return context.get_function_def(name) if context.has_function(name) else None


def function_in_graph(graph: Any, name: str) -> Any:
    function = graph._get_function(name)
    if function is None:
        return None
    return function.cached_definition if hasattr(function, "cached_definition") else function.definition  # up to 2.12


def nodes_from(nodes: Iterable[Any], look_up: Callable[[str], Any]) -> Iterator[Any]:
    """Yields these nodes and those of all functions that they call, such as the branches of a tf.cond."""
    unread = list(nodes)
    seen: set[str] = set()
    while unread:
        node = unread.pop()
        yield node
        for name in set(functions_called_by(node)) - seen:
            seen.add(name)
            definition = look_up(name)
            if definition is not None:
                unread += definition.node_def


def _op_types_from(nodes: Iterable[Any], look_up: Callable[[str], Any]) -> set[str]:
    op_types = set()
    for node in nodes_from(nodes, look_up):
        op_types.add(node.op)
        if _XLA in node.attr and node.attr[_XLA].b:
            op_types.add(_XLA)
    return op_types


def _may_call_functions(op_type: str) -> bool:
    return any(word in op_type for word in ("Call", "If", "While", "Case", "For", "Dataset", "__"))


def functions_called_by(node: Any) -> list[str]:
    if not _may_call_functions(node.op):
        return []
    functions = [function for value in node.attr.values() for function in (value.func, *value.list.func)]
    return [node.op, *(function.name for function in functions if function.name)]


class Sessions:
    """Knows ops and tensors by their ids, which hold for as long as their graph lives."""

    def __init__(self) -> None:
        self._cache: dict[tuple[object, ...], Activity] = {}
        self._without_collectives: set[int] = set()
        self._without_readers: set[int] = set()
        self._without_writes: set[int] = set()
        self._initializers: set[tuple[object, ...]] = set()  # the keys of the runs that make an iterator
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def describe_run(self, arguments: tuple[Any, ...]) -> Activity:
        """Describes a call of `Session._do_run(self, handle, targets, fetches, ...)`."""
        key = tuple(map(id, arguments[2] + arguments[3]))
        activity = self._cache.get(key) or self._inspect(key, arguments[0]._graph, arguments[2], arguments[3])
        if key in self._initializers:
            tf_pauses.note_initializer(arguments[0], key)
        return activity

    def describe_fetches(self, session: Any, fetches: Any) -> Activity:
        graph, nest = session._graph, sys.modules["tensorflow"].nest
        elements = [graph.as_graph_element(fetch) for fetch in nest.flatten(fetches)]
        key = tuple(map(id, elements))
        return self._cache.get(key) or self._inspect(key, graph, [getattr(one, "op", one) for one in elements], [])

    @staticmethod
    def note_callable(made: Any, session: Any, options: Any) -> Any:
        # A callable does not keep what it runs, so this does.
        made._hvdsafe_run = (session._graph, [*options.target, *options.fetch])
        return made

    def describe_callable(self, arguments: tuple[Any, ...]) -> Activity:
        graph, names = arguments[0]._hvdsafe_run
        key = (id(graph), *names)
        if key in self._cache:
            return self._cache[key]
        return self._inspect(key, graph, [graph.get_operation_by_name(name.partition(":")[0]) for name in names], [])

    def _inspect(self, key: tuple[object, ...], graph: Any, targets: list[Any], fetches: list[Any]) -> Activity:
        if graph not in self._graphs:
            self._graphs.add(graph)
            weakref.finalize(graph, self._forget).atexit = False
        _remember(self._cache, key, "Session.run", layout.COLLECTIVE)
        ops = [*targets, *(tensor.op for tensor in fetches)]
        if any(op.type == "MakeIterator" for target in targets for op in (target, *target.control_inputs)):
            self._initializers.add(key)
        found = _collectives_before(ops, self._without_collectives)
        traits = layout.READS_INPUT if _has_before(_is_reader, ops, self._without_readers) else 0
        traits |= 0 if _has_before(_may_write, ops, self._without_writes) else layout.CHANGES_NO_VARIABLE
        name = f'Session.run with {found[0][1]} "{found[0][0]}"' if found else "Session.run"
        return _remember(self._cache, key, name, traits_of(kind for _, kind in found) | traits)

    def _forget(self) -> None:
        self._cache.clear()
        self._without_collectives.clear()
        self._without_readers.clear()
        self._without_writes.clear()
        self._initializers.clear()


def _is_reader(op: Any) -> bool:
    return op.type in _READERS


def _may_write(op: Any) -> bool:
    return any(map(_MAY_WRITE.search, _op_types_of(op)))


def _op_types_of(op: Any) -> set[str]:
    if not _may_call_functions(op.type):
        return {op.type}
    return _op_types_from([op.node_def], partial(function_in_graph, op.graph))


def _has_before(is_wanted: Callable[[Any], bool], ops: Sequence[Any], cleared: set[int]) -> bool:
    unread, seen = list(ops), set()
    while unread:
        op = unread.pop()
        if id(op) not in seen and id(op) not in cleared:
            if is_wanted(op):
                return True
            seen.add(id(op))
            unread += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    cleared |= seen
    return False


def _collectives_before(ops: Sequence[Any], cleared: set[int]) -> list[tuple[str, str]]:
    """Returns the names of the ops that are or call collectives, each with the kind."""
    unread, seen = list(ops), set()
    found: list[tuple[str, str]] = []
    while unread:
        op = unread.pop()
        if id(op) in seen or id(op) in cleared:
            continue
        seen.add(id(op))
        kinds = set(map(collective_of, _op_types_of(op))) - {""}
        found += [(op.name, kind) for kind in kinds]
        if not kinds:
            unread += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    if not found:
        cleared |= seen
    return sorted(found)
