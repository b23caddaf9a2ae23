"""Ready functions for `hvdsafe.rescue`.

Each writes atomically, and keeps the file that it replaces. What may be half a step goes under another name, where no
script resumes from it by itself.
"""

from __future__ import annotations

import os
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Callable

from hvdsafe.adapters.torch import torch_state
from hvdsafe.errors import UsageError
from hvdsafe.rescuing.gate import gate
from hvdsafe.rescuing.rescuer import Rescue
from hvdsafe.util import debug

__all__ = ["checkpoint", "keras", "torch"]
Saver = Callable[[Rescue], str]
_HALF_STEP = "half-step"
# A job that fails over its loss has the same ruined weights on every rank.
_RUINED = "the state holds NaN or infinite values, so the last checkpoint is left as it is"
_LARGEST_COUNTER = 4  # elements, which takes in the state of a random generator


def checkpoint(checkpoint: Any, directory: str | os.PathLike[str]) -> Saver:
    """Saves a `tf.train.Checkpoint` as the one that `tf.train.latest_checkpoint(directory)` finds."""
    folder = os.fspath(directory)
    if not (hasattr(checkpoint, "write") and hasattr(checkpoint, "save_counter")):
        raise UsageError(f"savers.checkpoint needs a tf.train.Checkpoint, not {type(checkpoint).__name__}.")
    folder = folder if "://" in folder else os.path.abspath(folder)

    def write(is_whole_step: bool) -> str:
        prefix = str(checkpoint.write(f"{folder}/{'rescue' if is_whole_step else _HALF_STEP}-{_milliseconds()}"))
        if is_whole_step and not gate.has_moved_since_freeze:
            _list_as_latest(prefix)
        return prefix

    return _TensorFlowSaver(write, lambda: _tracked_by(checkpoint))


def keras(model: Any, path: str | os.PathLike[str]) -> Saver:
    """Saves a Keras model with its optimizer to a .keras or .h5 file, or its weights alone to a .weights.h5 file."""
    file = Path(path).absolute()
    if file.suffix not in (".keras", ".h5", ".hdf5"):
        raise UsageError(
            f"savers.keras writes one file, so '{path}' must end in .keras, .h5 or .weights.h5. "
            "For a folder, use savers.checkpoint(tf.train.Checkpoint(model=model), folder)."
        )
    write = model.save_weights if file.name.endswith(".weights.h5") else model.save
    return _TensorFlowSaver(
        lambda is_whole_step: _write_file(write, file, is_whole_step),
        lambda: [*model.variables, getattr(model.optimizer, "iterations", None), *_variables_of(model.optimizer)],
    )


def torch(state: Mapping[str, Any] | Callable[[], Any], path: str | os.PathLike[str]) -> Saver:
    """Saves with `torch.save`: a dict, or what a function returns. Values with a `state_dict` are saved as that."""
    return _TorchSaver(state, Path(path).absolute())


def _write_file(write: Callable[[str], object], file: Path, is_whole_step: bool) -> str:
    unfinished = file.with_name(f".{secrets.token_hex(4)}-{file.name}")  # Keras goes by the ending
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        write(str(unfinished))
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())
        if not is_whole_step or gate.has_moved_since_freeze:
            file = file.with_name(f"{_HALF_STEP}-{_milliseconds()}-{file.name}")
        _keep(file)
        unfinished.replace(file)
    finally:
        with debug.ignoring(FileNotFoundError):
            unfinished.unlink()
    return str(file)


def _keep(file: Path) -> None:
    """Gives the file a second name, which a script that looks for the same beginning or ending does not find."""
    if not file.exists():
        return
    kept = file.with_name(f"before-rescue-{_milliseconds()}-{file.name}.old")
    try:
        os.link(file.resolve(), kept)
    except OSError:  # the file system has no hard links
        shutil.copy2(file, kept)


def _milliseconds() -> int:
    return time.time_ns() // 10**6


def _list_as_latest(prefix: str) -> None:
    """Enters it in the folder's list of checkpoints, which another rank has kept so far."""
    train, folder = import_module("tensorflow").compat.v1.train, os.path.dirname(prefix)
    state = train.get_checkpoint_state(folder)
    paths = [*(state.all_model_checkpoint_paths if state else ()), prefix]
    times = [*(state.all_model_checkpoint_timestamps if state else ()), time.time()]
    names = [os.path.basename(path) if os.path.dirname(path) == folder else path for path in paths]
    train.update_checkpoint_state(
        folder,
        names[-1],
        names,
        all_model_checkpoint_timestamps=times if len(times) == len(names) else None,
        last_preserved_timestamp=state.last_preserved_timestamp if state else times[-1] - 1,
    )


def _variables_of(optimizer: Any) -> list[Any]:
    variables = getattr(optimizer, "variables", ())  # a method up to Keras 2.10, and in the legacy optimizers
    return list(variables() if callable(variables) else variables)


def _tracked_by(checkpoint: Any) -> list[Any]:
    tf = import_module("tensorflow")
    if hasattr(tf.train, "TrackableView"):  # 2.10 and later
        return list(tf.train.TrackableView(checkpoint).descendants())
    return list(import_module("tensorflow.python.training.tracking.util").list_objects(checkpoint))


class _TorchSaver:
    def __init__(self, state: Any, file: Path) -> None:
        self._state, self._file = state, file

    def _content(self) -> Any:
        return self._state() if callable(self._state) and not hasattr(self._state, "state_dict") else self._state

    def refuse_shards(self) -> None:
        content = None
        with debug.ignoring(Exception):  # it may name variables that are set only once training runs
            content = self._content()
        self._refuse_shards_in(content)

    def _refuse_shards_in(self, content: Any) -> None:
        shards = torch_state.shards_in(content)
        if shards:
            raise UsageError(
                f"rescue cannot save sharded state ({shards}), since it runs on one rank, which holds only a part. "
                "Remove the call of rescue, and rely on your regular checkpoints."
            )

    def __call__(self, rescue: Rescue) -> str:
        source = self._content()
        self._refuse_shards_in(source)
        content = torch_state.as_state_dicts(source)
        self._refuse_shards_in(content)
        if not torch_state.is_finite(content):
            raise ValueError(_RUINED)
        return _write_file(lambda name: import_module("torch").save(content, name), self._file, rescue.is_whole_step)


class _TensorFlowSaver:
    """A compiled step counts itself without waiting for its gradients, so the counters are kept from before it."""

    def __init__(self, write: Callable[[bool], str], list_parts: Callable[[], Iterable[Any]]) -> None:
        self._tf = import_module("tensorflow")
        if not self._tf.executing_eagerly():
            raise UsageError("The ready savers need eager mode. With a Session, give rescue a function of your own.")
        self._write, self._list_parts = write, list_parts
        self._counters: list[Any] = []
        self._values: list[Any] = []
        self._steps = 0

    def before_compiled_step(self) -> None:
        if self._steps < 4:  # the first steps may make more variables
            self._counters = list(filter(self._is_counter, self._list_parts()))
        self._steps += 1
        self._values = [counter.read_value() for counter in self._counters]

    def _is_counter(self, part: Any) -> bool:
        if not isinstance(part, self._tf.Variable) or part.name.startswith("save_counter"):
            return False
        return bool(part.dtype.is_integer and (part.shape.num_elements() or 0) in range(1, _LARGEST_COUNTER + 1))

    def _is_sound(self, variable: Any) -> bool:
        """Masks and running extremes may be infinite by design."""
        tf = self._tf
        may_be_infinite = not variable.trainable and (variable.shape.rank == 0 or tf.less(variable, 0))
        is_sound = tf.math.is_finite(variable) | (tf.math.is_inf(variable) & may_be_infinite)
        return bool(tf.reduce_all(is_sound))

    def __call__(self, rescue: Rescue) -> str:
        tf = self._tf
        floats = [part for part in self._list_parts() if isinstance(part, tf.Variable) and part.dtype.is_floating]
        if not all(map(self._is_sound, floats)):
            raise ValueError(_RUINED)
        if rescue.is_in_step:
            for counter, value in zip(self._counters, self._values):
                counter.assign(value)
        return self._write(rescue.is_whole_step)
