"""TensorFlow: the hooks, votes over Horovod's collectives, and helpers for uneven data.

All hooks sit where TensorFlow executes, never where it builds graphs, so graphs and saved models stay as they were.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, Callable

from hvdsafe.adapters import hooks, tf_graphs
from hvdsafe.errors import UsageError
from hvdsafe.gpu.probe import probe
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity, Doing

_UNREAD_CALL = Activity(Doing.CALL, "a TensorFlow call", layout.NATIVE | layout.COLLECTIVE)
_UNREAD_OP = Activity(Doing.COLLECTIVE, "a Horovod op", layout.COLLECTIVE)
_NEXT = Activity(Doing.INPUT, "next() of a tf.data iterator", layout.NATIVE)


def _module(name: str) -> Any:
    return importlib.import_module(name)


def _hook_functions() -> None:
    context_class = _module("tensorflow.python.eager.context").Context
    hooks.watch(context_class, "call_function", tf_graphs.Functions().describe, _UNREAD_CALL)


def _hook_sessions() -> None:
    session_class = _module("tensorflow.python.client.session").BaseSession
    hooks.watch(session_class, "_do_run", tf_graphs.Sessions().describe, _UNREAD_CALL)
    hooks.watch(session_class._Callable, "__call__", lambda _: _UNREAD_CALL, _UNREAD_CALL)  # Keras in graph mode


@functools.lru_cache(maxsize=4096)
def _eager_op(op_type: str, name: str | None) -> Activity:
    if not (kind := tf_graphs.collective_of(op_type)):
        return Activity(Doing.CALL, op_type)
    return Activity(Doing.COLLECTIVE, f'{kind} "{name}"' if name else kind, tf_graphs.traits_of([kind]))


def _hook_eager_collectives() -> None:
    # The generated wrappers reach eager execution through these two globals, and build graphs through others.
    ops = _module("horovod.tensorflow.mpi_ops").MPI_LIB
    if not isinstance(ops.pywrap_tfe, hooks.Passthrough):
        fast, slow = hooks.Passthrough(ops.pywrap_tfe), hooks.Passthrough(ops._execute)
        hooks.watch(fast, "TFE_Py_FastPathExecute", lambda given: _eager_op(given[1], given[2]), _UNREAD_OP)
        hooks.watch(slow, "execute", lambda given: _eager_op(given[0].decode(), None), _UNREAD_OP)
        ops.pywrap_tfe, ops._execute = fast, slow


def _hook_iterators() -> None:
    iterator_class = _module("tensorflow.python.data.ops.iterator_ops").OwnedIterator
    hooks.watch(iterator_class, "_next_internal", lambda _: _NEXT, _NEXT)


HOOKS: dict[str, Callable[[], None]] = {
    "tf.function": _hook_functions,
    "Session.run": _hook_sessions,
    "Horovod's eager ops": _hook_eager_collectives,
    "tf.data iterators": _hook_iterators,
}


def tracing_test() -> Callable[[], bool]:
    inside_function: Callable[[], bool] = _module("tensorflow").inside_function
    contexts = _module("tensorflow.python.eager.context")

    def is_tracing() -> bool:
        context = contexts._context  # the first test is the cheap one, and step() makes it on every call
        return not (context and context._thread_local_data.is_eager) and inside_function()

    return is_tracing


@contextlib.contextmanager
def _eagerly_on_cpu() -> Iterator[None]:
    with _module("tensorflow.python.eager.context").eager_mode(), _module("tensorflow").device("/CPU:0"):
        yield


def allgather(numbers: list[int], name: str, process_set: Any) -> list[list[int]]:
    tf, hvd = _module("tensorflow"), _module("horovod.tensorflow")
    with _eagerly_on_cpu():
        rows = hvd.allgather(tf.constant([numbers], tf.int64), name, process_set=process_set or hvd.global_process_set)
        return list(rows.numpy().tolist())


def allgather_object(item: Any) -> list[Any]:
    with _eagerly_on_cpu():
        return list(_module("horovod.tensorflow").allgather_object(item, name="hvdsafe.link"))


def wait_for_compute_stream(ordinal: int) -> bool:
    tf = _module("tensorflow")
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 13) or not tf.test.is_built_with_cuda():
        return probe.wait_for_default_stream(ordinal)
    # Newer streams are non-blocking, so the default stream sees nothing of them. A copy waits for the compute stream.
    context = _module("tensorflow.python.eager.context").context_safe()
    if context is None or not context._initialized or len(context.list_logical_devices("GPU")) != 1:
        return False
    with _eagerly_on_cpu():
        value = tf.constant(0.0)
        with tf.device("/GPU:0"):
            tf.identity(value).numpy()
    return True


def session_batches(session: Any, next_element: Any) -> Iterator[dict[Any, Any]]:
    """Takes batches out of a TF1 iterator until OutOfRangeError, each as the `feed_dict` for a training step.

    The step itself must not find the end of the data, since the other ranks would wait in its allreduce.
    """
    tf = _module("tensorflow")
    tensors = tf.nest.flatten(next_element)
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield dict(zip(tensors, session.run(tensors)))


def filler_like(dataset: Any) -> Any:
    """A batch of zeros shaped like the dataset's, with 1 for each unknown size. It works for an empty dataset too."""
    tf = _module("tensorflow")

    def zeros(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
            raise UsageError(f"Cannot make a filler for {spec}. Pass a real batch as filler.")
        return tf.zeros([1 if size is None else size for size in spec.shape], spec.dtype)

    return tf.nest.map_structure(zeros, dataset.element_spec)
