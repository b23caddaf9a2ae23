"""TensorFlow: bytes over Horovod's allgather, the compute stream, and helpers for uneven data."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module as _module
from typing import Any, Callable

from hvdsafe.adapters.tensorflow import tf_step_count
from hvdsafe.adapters.tensorflow.tf_hooks import HOOKS as HOOKS
from hvdsafe.adapters.tensorflow.tf_hooks import time_work as time_work
from hvdsafe.errors import UsageError
from hvdsafe.gpu.probe import Progress, probe
from hvdsafe.record.writer import recorder

# The first op fixes which GPUs and how many threads TensorFlow uses, and programs choose those after init.
FIRST_OP_FIXES_DEVICES = True


def tracing_test() -> Callable[[], bool]:
    inside_function: Callable[[], bool] = _module("tensorflow.python.framework.ops").inside_function
    contexts = _module("tensorflow.python.eager.context")

    def is_tracing() -> bool:
        context = contexts._context  # the first test is the cheap one, and step() makes it on every call
        return not (context and context._thread_local_data.is_eager) and inside_function()

    is_tracing()  # raises here, and not in the program, if it does not fit
    return is_tracing


class Allgather:
    """Joins all ranks' bytes in a session of its own, without a GPU.

    An eager op would set up the program's devices, and Horovod would take it for any eager allgather of the program's.
    """

    def __init__(self, name: str, **among: Any) -> None:
        tf = _module("tensorflow").compat.v1
        with tf.Graph().as_default() as graph, tf.device("/CPU:0"):
            self._own = tf.placeholder(tf.uint8, [None])
            self._all = _module("horovod.tensorflow").allgather(self._own, name=name, **among)
        config = tf.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=1, use_per_session_threads=True)
        self._session = tf.Session(graph=graph, config=config)

    def __call__(self, own: bytes) -> bytes:
        return bytes(self._session.run(self._all, {self._own: list(own)}))

    def close(self) -> None:
        self._session.close()


def wait_for_compute_stream(ordinal: int, progress: Progress) -> None:
    tf = _module("tensorflow")
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 13) or not tf.test.is_built_with_cuda():
        probe.wait_for_default_stream(ordinal, progress)
        return
    # Newer streams are non-blocking, so the default stream sees nothing of them. A copy waits for the compute stream.
    context = _module("tensorflow.python.eager.context").context_safe()
    if context is None or not context._initialized:
        _wait_in_own_session(progress)
        return
    if len(context.list_logical_devices("GPU")) != 1:
        return
    with _module("tensorflow.python.eager.context").eager_mode(), tf.device("/CPU:0"):
        value = tf.constant(0.0)
        progress.waits_by_design = True
        with tf.device("/GPU:0"):
            tf.identity(value).numpy()
    progress.finish()


def _wait_in_own_session(progress: Progress) -> None:
    """All sessions of a process share a GPU's compute stream, so the program's graph can be left alone."""
    tf = _module("tensorflow").compat.v1
    on_one_gpu = [session for session in tf_step_count.open_sessions() if _count_gpus(session) == 1]
    if not on_one_gpu:
        return
    # TensorFlow refuses a session that sees other GPUs than the first.
    config = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    config.gpu_options.CopyFrom((on_one_gpu[0]._config or config).gpu_options)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with tf.Graph().as_default() as graph, tf.device("/GPU:0"):
        value = tf.placeholder(tf.float32, [])
        copy = tf.identity(value)
    options = _module("tensorflow.core.protobuf.config_pb2").CallableOptions(feed=[value.name], fetch=[copy.name])
    recorder.hide_this_thread()
    with contextlib.closing(tf.Session(graph=graph, config=config)) as session:
        run = session._make_callable_from_options(options)  # first, so that only the copy takes time
        progress.waits_by_design = True
        run(_module("numpy").zeros((), "float32"))
        progress.finish()


def _count_gpus(session: Any) -> int:
    return sum(device.device_type == "GPU" for device in session.list_devices())


def is_end_of_data(error: Exception) -> bool:
    # OutOfRangeError is how Session.run says StopIteration.
    errors: Any = sys.modules.get("tensorflow.python.framework.errors_impl")
    return errors is not None and isinstance(error, errors.OutOfRangeError)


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
    """Returns a batch of zeros shaped like the dataset's, with 1 for each unknown size.

    It works for an empty dataset too.
    """
    tf = _module("tensorflow")

    def zeros(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
            raise UsageError(f"Cannot make a filler for {spec}. Pass a real batch as filler.")
        return tf.zeros([1 if size is None else size for size in spec.shape], spec.dtype)

    return tf.nest.map_structure(zeros, dataset.element_spec)
