"""Reads which variables a compiled step works on, and whether it changes any before it averages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, Tuple

from hvdsafe.adapters.tensorflow import tf_graphs

# Gives the nodes of a graph, and a way to look up the functions that they call.
GraphReader = Callable[[], Tuple["Sequence[Any]", Callable[[str], Any]]]
_FLOATS = (1, 2, 14, 19)  # of TensorFlow's DataType
_WRITES_FIRST = "its compiled step changes variables before it averages them"


def reader_of(arguments: tuple[Any, ...]) -> GraphReader:
    """Takes the arguments of a hooked call, and keeps none of its tensors alive."""
    owner = arguments[0]
    if hasattr(owner, "call_function"):
        name, look_up = arguments[1].decode(), partial(tf_graphs.function_in_context, owner)
        return lambda: (look_up(name).node_def, look_up)
    if hasattr(type(owner), "definition") or "definition" in vars(owner):
        return lambda: (owner.definition.node_def, partial(tf_graphs.function_in_graph, owner.graph))
    graph = owner._hvdsafe_run[0] if hasattr(owner, "_hvdsafe_run") else owner._graph
    return lambda: (graph.as_graph_def().node, partial(tf_graphs.function_in_graph, graph))


def variables_in(arguments: tuple[Any, ...]) -> frozenset[int]:
    """Returns the ids of the handles that a function gets, which stay the same when it is traced anew."""
    inputs = arguments[2] if len(arguments) > 2 and not hasattr(arguments[0], "_do_run") else ()
    return frozenset(id(tensor) for tensor in inputs if getattr(tensor, "_handle_data", None) is not None)


def doubt(read: GraphReader) -> str:
    return _WRITES_FIRST if _writes_before_collective(*read()) else ""


def _writes_before_collective(nodes: Sequence[Any], look_up: Callable[[str], Any]) -> bool:
    """Integers are left out, since the ready savers correct counters."""
    by_name = {node.name: node for node in nodes}
    reducing = [node for node in nodes if any(map(_is_collective, tf_graphs.nodes_from([node], look_up)))]
    for node in reducing:
        called = filter(None, map(look_up, tf_graphs.functions_called_by(node)))
        if any(_writes_before_collective(function.node_def, look_up) for function in called):
            return True
    unread, before = list(reducing), {}
    while unread:
        names = {name.lstrip("^").partition(":")[0] for name in unread.pop().input}
        found = {name: by_name[name] for name in names if name in by_name and name not in before}
        before.update(found)
        unread += found.values()
    return any(map(_writes_floats, tf_graphs.nodes_from(before.values(), look_up)))


def _is_collective(node: Any) -> bool:
    return bool(tf_graphs.collective_of(node.op))


def _writes_floats(node: Any) -> bool:
    types = [node.attr[name].type for name in ("dtype", "T") if name in node.attr]
    return bool(tf_graphs.WRITES.search(node.op)) and any(number in _FLOATS for number in types)
