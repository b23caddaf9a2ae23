"""Examines the state of a PyTorch program before `rescue` saves it: is it whole on this rank, and is it finite."""

from __future__ import annotations

import gc
import io
import itertools
import math
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, Callable

from hvdsafe.util import debug

# By name, so that nothing is imported for them. They are PyTorch's, FairScale's and DeepSpeed's.
_SHARDED = frozenset((
    "DTensor", "ShardedTensor", "FlatParameter", "FullyShardedDataParallel", "ZeroRedundancyOptimizer", "OSS",
    "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3",
))  # fmt: skip
_HOMES = ("torch.", "fairscale.", "deepspeed.")
_PLAIN_COMM_HOOKS = ("Builtin", "allreduce_hook", "fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook")
_PARAMETER_HOOKS = ("_in_backward_optimizers", "_post_accumulate_grad_hooks", "_backward_hooks")
_UPDATES_IN_BACKWARD = "a hook or an optimizer may change its weights during the backward pass"


def shards_in_process() -> str:
    """Returns the name of a class of which this process has an object that holds only a part, or nothing."""
    if "torch" not in sys.modules:
        return ""
    return _sharded_among(set(map(type, _all_objects())))


def _all_objects() -> Iterator[Any]:
    """Exhaust it in one call into C. While the list is held, another thread could not resize a tuple that it builds."""
    return itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))


def _all_modules() -> list[Any]:
    classes = {found for found in set(map(type, _all_objects())) if issubclass(found, import_module("torch").nn.Module)}
    objects, again = itertools.tee(_all_objects())
    return list(itertools.compress(objects, map(classes.__contains__, map(type, again))))


def shards_in(content: Any) -> str:
    """As `shards_in_process`. It calls no `state_dict`, which is a collective for some of them."""
    return _sharded_among(set(map(type, _parts_of(content))))


def _sharded_among(classes: Iterable[type]) -> str:
    bases = (base for found in classes for base in found.__mro__ if base.__name__ in _SHARDED)
    return min((base.__name__ for base in bases if base.__module__.startswith(_HOMES)), default="")


def _parts_of(content: Any) -> Iterator[Any]:
    torch = import_module("torch")
    yield content
    if isinstance(content, (Mapping, list, tuple)):
        for item in content.values() if isinstance(content, Mapping) else content:
            yield from _parts_of(item)
    elif isinstance(content, torch.nn.Module):
        yield from itertools.chain(content.modules(), content.parameters())
    elif isinstance(content, torch.optim.Optimizer):
        yield from (weights for group in content.param_groups for weights in group["params"])


def as_state_dicts(content: Any) -> Any:
    """Replaces whatever has a `state_dict` by that, also inside of plain dicts, lists and tuples."""
    if hasattr(content, "state_dict") and not isinstance(content, type):
        return content.state_dict()
    if type(content) is dict:
        return {name: as_state_dicts(value) for name, value in content.items()}
    return type(content)(map(as_state_dicts, content)) if type(content) in (list, tuple) else content


def is_finite(saved: Any) -> bool:
    """Looks at every array that saving would write. Masks and running extremes may be infinite by design."""
    torch, modules = (
        import_module("torch"),
        _all_modules(),
    )  # a state_dict does not say which of its tensors are trained
    buffers, parameters = _addresses_in(modules, "_buffers"), _addresses_in(modules, "_parameters")
    for array in _arrays_in(saved):
        tensor = array.detach() if torch.is_tensor(array) else torch.tensor(array.copy())
        tensor = tensor._values() if tensor.is_sparse else tensor
        if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
            continue
        is_scalar = tensor.dim() == 0 and tensor.data_ptr() not in parameters
        is_mask = tensor.data_ptr() in buffers
        tensor = tensor.float() if tensor.element_size() == 1 else tensor  # few ops take 8-bit floats
        if tensor.isnan().any() or not (is_scalar or (tensor.isfinite() | (is_mask & (tensor == -math.inf))).all()):
            return False
    return True


def _addresses_in(modules: Sequence[Any], kind: str) -> set[int]:
    addresses = set()
    for tensor in [tensor for module in modules for tensor in vars(module).get(kind, {}).values()]:
        with debug.ignoring(Exception):  # it is None, sparse or not yet made
            addresses.add(tensor.data_ptr())
    return addresses


def _arrays_in(content: Any) -> list[Any]:
    torch, numpy, found = import_module("torch"), sys.modules.get("numpy"), []

    class Finder(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if torch.is_tensor(part) or (numpy and isinstance(part, numpy.ndarray) and part.dtype.kind in "fc"):
                found.append(part)
                return len(found)
            return None

    Finder(io.BytesIO(), protocol=2).dump(content)  # the protocol of torch.save
    return found


def watch_backward(models: Sequence[Any]) -> Callable[[], str]:
    """Call it as DDP's backward pass begins. Its result later says why that pass may have changed weights, if so."""

    def parameters() -> list[Any]:
        return [weights for model in models for weights in _parameters_of(model)]

    def doubt() -> str:
        is_plain = bool(models) and all(name.startswith(_PLAIN_COMM_HOOKS) for name in comm_hooks if name)
        has_hooks = any(getattr(weights, name, None) for weights in parameters() for name in _PARAMETER_HOOKS)
        has_changed = [weights._version for weights in parameters()] != versions
        return "" if is_plain and not has_hooks and not has_changed else _UPDATES_IN_BACKWARD

    versions = [weights._version for weights in parameters()]
    # Now, since the pass holds the lock that this needs.
    comm_hooks = [model._get_ddp_logging_data().get("comm_hook") for model in models]
    return doubt


def _parameters_of(model: Any) -> Any:
    # From PyTorch 2.0 on, DDP keeps a list, which spares every step a walk through all modules.
    return getattr(model, "_module_parameters", None) or model.parameters()
