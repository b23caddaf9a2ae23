"""One rank's share of the data, in any form that Keras takes, as batches that Python fetches epoch by epoch."""

from __future__ import annotations

import collections
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from hvdsafe.errors import OptionError

# Its path differs between versions of Keras.
data_adapter: Any = sys.modules[tf.keras.Model.evaluate.__module__].data_adapter
_UNLIMITED = -1  # as steps_per_epoch


def is_array(value: object) -> bool:
    return bool(tf.is_tensor(value)) or hasattr(value, "__array__")


def _is_list_of_inputs(x: Any, settings: dict[str, Any]) -> bool:
    # Or else a list of arrays is a list of batches.
    if not isinstance(x, (list, tuple)) or not x or not all(map(is_array, x)):
        return False
    has_several_inputs = len(getattr(settings["model"], "inputs", None) or ()) > 1
    return has_several_inputs or settings["batch_size"] is not None


def _keeping_errors(batches: Iterator[Any], errors: list[Exception]) -> Iterator[Any]:
    # Keras reads a generator through tf.data, which would turn the program's exception into one of its own. This must
    # not refer to the shard: Python cannot free a cycle that passes through tf.data.
    try:
        for batch in batches:  # noqa: UP028 - `yield from` would close the program's generator
            yield batch
    except Exception as error:  # noqa: BLE001 - raised again when its batch is due
        errors.append(error)


class _KerasData(data_adapter.DataHandler):  # type: ignore[misc]
    """Keras batches, shuffles and weights the data. It must neither count the steps nor refuse an empty shard."""

    def _infer_steps(self, steps: int | None, dataset: Any) -> None:
        self.length: int | None = super()._infer_steps(steps, dataset)

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec


class _IterableData:
    """The same for batches that Keras does not take, such as a list of them."""

    element_spec = None

    def __init__(self, x: Iterable[Any], settings: dict[str, Any]) -> None:
        self._batches, self._class_weight = x, settings.get("class_weight")
        self._initial_epoch, self._epochs = settings["initial_epoch"], settings["epochs"]
        steps = settings["steps_per_epoch"]
        own_length = operator.length_hint(x, _UNLIMITED)
        length = own_length if steps is None else steps
        self.length = None if length == _UNLIMITED else length
        self._starts_afresh = length == own_length

    def enumerate_epochs(self) -> Iterator[tuple[int, Iterator[Any]]]:
        iterator = self._one_pass()
        for epoch in range(self._initial_epoch, self._epochs):
            yield epoch, self._one_pass() if self._starts_afresh else iterator

    def _one_pass(self) -> Iterator[Any]:
        add_weights = self._class_weight and data_adapter._make_class_weight_map_fn(self._class_weight)
        for batch in self._batches:
            yield add_weights(*tf.nest.map_structure(tf.convert_to_tensor, batch)) if add_weights else batch


class Shard:
    """Iterating over it gives the batches of the current epoch."""

    def __init__(self, x: Any, **settings: Any) -> None:
        """The arguments are those of Keras's DataHandler."""
        self._has_given_length = settings["steps_per_epoch"] not in (None, _UNLIMITED)
        self._errors: list[Exception] = []
        self.is_endless = False  # and no number of steps was given
        self._data = self._open(x, settings)
        self._iterator: Iterator[Any] = iter(())
        self._rest_of_epoch: Iterator[Any] = iter(())
        self._first_step = 0
        self.element_spec = self._data.element_spec
        self.has_run_dry = False  # before steps_per_epoch was reached

    @property
    def length(self) -> int | None:
        return self._data.length

    def _open(self, x: Any, settings: dict[str, Any]) -> _KerasData | _IterableData:
        if isinstance(x, (tf.data.Dataset, tf.compat.v1.data.Dataset)):
            if settings["steps_per_epoch"] is None and x.cardinality() == tf.data.INFINITE_CARDINALITY:
                settings["steps_per_epoch"] = _UNLIMITED  # another rank or a callback may end the epoch
                self.is_endless = True
            return _KerasData(x, **settings)
        if settings["y"] is not None or is_array(x) or isinstance(x, dict) or _is_list_of_inputs(x, settings):
            return _KerasData(x, **settings)
        if isinstance(x, tf.keras.utils.Sequence) and len(x):
            return _KerasData(x, **settings)
        if not isinstance(x, Iterable) and not hasattr(x, "__getitem__"):
            raise OptionError(f"The data must be arrays or an iterable of batches, and {type(x).__name__} is neither.")
        if settings["sample_weight"] is not None:
            raise OptionError("sample_weight goes with arrays. Give each batch as (x, y, sample_weight) instead.")
        if isinstance(x, Iterator) and (settings["workers"] > 1 or settings["use_multiprocessing"]):
            return _KerasData(x, **settings)
        if isinstance(x, Iterator):
            x = _keeping_errors(x, self._errors)
            for first in x:  # Keras cannot look at an empty generator
                return _KerasData(itertools.chain([first], x), **settings)
        return _IterableData(x, settings)

    def epochs(self, first_epoch: int, first_step: int) -> Iterator[int]:
        self._data._initial_epoch, self._first_step = first_epoch, first_step
        for epoch, iterator in self._data.enumerate_epochs():
            if iterator is self._iterator and self.length is not None and not self._has_given_length:
                # For arrays, one iterator runs through all epochs, and a shorter shard may have ended the last one.
                collections.deque(self._rest_of_epoch, maxlen=0)
            self._iterator = iterator
            yield epoch
            self._first_step = 0

    def __iter__(self) -> Iterator[Any]:
        self._rest_of_epoch = self._batches_of_epoch()
        return self._rest_of_epoch

    def _batches_of_epoch(self) -> Iterator[Any]:
        is_limited = self._has_given_length or isinstance(self._data, _KerasData)
        limit = max(self.length - self._first_step, 0) if is_limited and self.length is not None else None
        count = 0
        for batch in itertools.islice(self._iterator, limit):
            count += 1
            yield batch
        if self._errors:
            raise self._errors.pop()
        self.has_run_dry = self._has_given_length and count != limit
