"""Merges the state of a model's metrics over all ranks, and refuses a metric for which that cannot be done."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from hvdsafe.errors import UsageError
from hvdsafe.util import debug

_Metric = tf.keras.metrics.Metric
_KERAS = ("keras.", "tf_keras.")
_TRIAL_SIZE = 8  # for a dimension that is unknown
_additive: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_overridden(metric: Any, method: str) -> bool:
    owner = next(base for base in type(metric).__mro__ if method in vars(base))
    return not owner.__module__.startswith(_KERAS)


def _needs_trial(metric: Any) -> bool:
    is_known = _is_overridden(metric, "merge_state") or metric in _additive
    return not is_known and _is_overridden(metric, "update_state")


def _state(metric: Any) -> list[Any]:
    return [variable.numpy() for variable in metric.variables]


def _set_state(metric: Any, values: list[Any]) -> None:
    for variable, value in zip(metric.variables, values):
        variable.assign(value)


def _empty_state(metric: Any) -> list[Any]:
    own = _state(metric)
    metric.reset_state()
    empty = _state(metric)
    _set_state(metric, own)
    return empty


def _refusal(metric: Any) -> UsageError:
    return UsageError(
        f"The metric '{metric.name}' ({type(metric).__name__}) is not seen to keep sums in its variables, so its "
        "state cannot be added up over the ranks. Give it a merge_state method."
    )


def merge_over_ranks(model: Any) -> None:
    """Leaves the same state on every rank. A metric may be listed twice, or be a part of another."""
    done: set[int] = set()
    for number, metric in enumerate(sorted(model.metrics, key=lambda found: not _is_overridden(found, "merge_state"))):
        name = f"hvdsafe.metric.{number}"
        if not _is_overridden(metric, "merge_state"):
            _add_up(metric, name, done)
        elif not done.issuperset(map(id, metric.variables)):
            _merge(metric, name)
        done.update(map(id, metric.variables))


def _add_up(metric: Any, name: str, done: set[int]) -> None:
    is_own = _is_overridden(metric, "update_state")
    empty = _empty_state(metric) if is_own else [0] * len(metric.variables)
    if _needs_trial(metric) and not all(map(np.array_equal, _state(metric), empty)):
        raise _refusal(metric)  # it was updated where no arguments could be seen
    for index, (variable, start) in enumerate(zip(metric.variables, empty)):
        if id(variable) not in done:
            added = tf.where(tf.equal(variable, start), tf.zeros_like(variable), variable - start)  # it may be infinite
            variable.assign(start + hvd.allreduce(added, op=hvd.Sum, name=f"{name}.{index}"))


def _merge(metric: Any, name: str) -> None:
    gathered = [hvd.allgather(part[None], name=f"{name}.{index}") for index, part in enumerate(metric.variables)]
    other = copy.deepcopy(metric)
    _set_state(metric, [values[0] for values in gathered])
    for rank in range(1, hvd.size()):
        _set_state(other, [values[rank] for values in gathered])
        metric.merge_state([other])


@contextlib.contextmanager
def checking(model: Any) -> Iterator[None]:
    """Notes in the first step what each metric of the program's own is given, and then tries it on the like."""
    given: dict[int, Any] = {}

    def get_attribute(metric: Any, name: str) -> Any:
        found = object.__getattribute__(metric, name)
        if name != "update_state" or name not in vars(metric):  # Keras puts its wrapper there, once it has made it
            return found

        def update_state(*arguments: Any, **keywords: Any) -> Any:
            given[id(metric)] = tf.nest.map_structure(_spec_of, (arguments, keywords))
            return found(*arguments, **keywords)

        vars(update_state)["autograph_info__"] = None  # keeps AutoGraph from converting it
        return update_state

    _Metric.__getattribute__ = get_attribute  # on the class, since Keras copies and makes metrics in that step
    try:
        yield
    finally:
        del _Metric.__getattribute__
    for metric in model.metrics:
        if id(metric) in given and _needs_trial(metric):
            if not _adds_up(metric, given[id(metric)]):
                raise _refusal(metric)
            _additive.add(metric)


def _spec_of(value: Any) -> Any:
    return tf.TensorSpec(value.shape, value.dtype) if isinstance(value, tf.Tensor) else value


def _adds_up(metric: Any, specs: Any) -> bool:
    """Returns whether two updates in a row change the state by as much as each does alone."""

    def made_up(scale: float, spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec):
            return spec
        sizes = [_TRIAL_SIZE] if spec.shape.rank is None else spec.shape.as_list()
        values = chance.uniform(0, scale, [_TRIAL_SIZE if size is None else size for size in sizes])
        return tf.cast(values if spec.dtype.is_floating else values.round(), spec.dtype)

    def state_after(*updates: Any) -> Any:
        metric.reset_state()
        for arguments, keywords in updates:
            metric.update_state(*arguments, **keywords)
        parts = _state(metric) or tf.nest.flatten(metric.result())
        return np.concatenate([np.ravel(part).astype(float) for part in parts])

    own, chance = _state(metric), np.random.default_rng(0)
    try:
        with debug.ignoring(Exception), np.errstate(invalid="ignore"):
            for scale in (1.0, 1000.0):  # small values suit most, but may not get past a threshold
                first, second = (tf.nest.map_structure(partial(made_up, scale), specs) for _ in range(2))
                empty, both = state_after(), state_after(first, second)
                if not np.array_equal(empty, both):
                    break
            expected = state_after(first) + state_after(second) - empty if own else empty
            return bool(np.allclose(both, expected, rtol=0.01, atol=0, equal_nan=True) and np.isfinite(empty).all())
        # It takes no made-up values. Only what it has from one of Keras's own sums is known then.
        return isinstance(metric, (tf.keras.metrics.Mean, tf.keras.metrics.Sum)) and len(own) <= 2
    finally:
        _set_state(metric, own)
