"""Sees the files that a program saves and loads: through Python's audit events, and where frameworks bypass those."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from hvdsafe.adapters import late_hooks
from hvdsafe.util import debug

_FILE_EVENTS = frozenset(("open", "os.rename", "os.link", "os.symlink"))
ALL_FILES = "*"  # of a checkpoint that is a folder, and gets its name as a whole


class Listener:
    """Each method does nothing unless it is overridden."""

    def on_write(self, path: str) -> None: ...

    def on_read(self, path: str) -> None: ...

    def on_tensorflow_save(self) -> None: ...

    def on_tensorflow_restore(self, prefix: str) -> None: ...

    def on_optimizer_step(self) -> None: ...


# These take the listener, and then the arguments of the framework's function under the same names.


def _save(listener: Listener, *_: Any, **__: Any) -> None:
    listener.on_tensorflow_save()


def _restore(listener: Listener, saver: Any, save_path: Any, *_: Any, **__: Any) -> None:
    listener.on_tensorflow_restore(os.fsdecode(save_path))


def _restore_in_session(listener: Listener, saver: Any, sess: Any, save_path: Any) -> None:
    listener.on_tensorflow_restore(os.fsdecode(save_path))


def _open(listener: Listener, file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> None:
    if mode.startswith(("w", "x")):
        listener.on_write(os.fsdecode(name))
    elif mode.startswith("r"):
        listener.on_read(os.fsdecode(name))


def _open_torch_archive(listener: Listener, name_or_buffer: Any) -> None:
    listener.on_write(os.fsdecode(name_or_buffer))


def _step(listener: Listener, *_: Any, **__: Any) -> None:
    listener.on_optimizer_step()


_PLACES: tuple[tuple[str, str, str, Callable[..., None]], ...] = (
    # tf.train.Checkpoint, SavedModel, and Keras in those formats. The module moved in TensorFlow 2.10.
    ("tensorflow.python.checkpoint.checkpoint", "TrackableSaver", "save", _save),
    ("tensorflow.python.checkpoint.checkpoint", "TrackableSaver", "restore", _restore),
    ("tensorflow.python.training.tracking.util", "TrackableSaver", "save", _save),
    ("tensorflow.python.training.tracking.util", "TrackableSaver", "restore", _restore),
    # Sessions, Estimator and RETURNN.
    ("tensorflow.python.training.saver", "Saver", "save", _save),
    ("tensorflow.python.training.saver", "Saver", "restore", _restore_in_session),
    # Keras's HDF5 files. Some versions read them through tf.io.gfile.
    ("h5py._hl.files", "File", "__init__", _open),
    ("tensorflow.python.lib.io.file_io", "FileIO", "__init__", _open),
    ("torch.serialization", "", "_open_zipfile_writer", _open_torch_archive),
    # PyTorch reduces each gradient by itself, so the number of reductions does not tell the first step from later ones.
    ("horovod.torch.optimizer", "_DistributedOptimizer", "step", _step),
)


def _tell_of_file_event(listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        target = os.fsdecode(arguments[1])
        listener.on_write(target)
        if event == "os.symlink" or os.path.isdir(arguments[0]):
            listener.on_write(os.path.join(target, ALL_FILES))
        return
    path, _, flags = arguments
    if isinstance(path, int) or flags & os.O_APPEND:  # a descriptor, or a log
        return
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        listener.on_write(os.fsdecode(path))
    else:
        listener.on_read(os.fsdecode(path))


def follow(listener: Listener) -> None:
    """Tells `listener` for the rest of the process's life, also of frameworks that are imported later."""
    late_hooks.install(
        late_hooks.Place(module, owner, function, before=functools.partial(tell, listener))
        for module, owner, function, tell in _PLACES
    )
    file_events, is_finalizing = _FILE_EVENTS, sys.is_finalizing

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        # It outlives this module's globals, which Python clears as it exits.
        if event in file_events and not is_finalizing():
            with debug.ignoring(Exception):  # it would fail the program's call
                _tell_of_file_event(listener, event, arguments)

    if sys.version_info >= (3, 8):
        sys.addaudithook(on_audit_event)
