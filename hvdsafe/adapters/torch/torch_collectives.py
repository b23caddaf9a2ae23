"""torch.distributed: the hooks for its collectives, and for the backward pass in which DDP waits for its own.

They are on the native classes and not on `all_reduce` and its kin, which torch.compile knows by their identity.
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from typing import Any, Callable, NamedTuple, cast

from hvdsafe.adapters import hooks, late_hooks, own_count
from hvdsafe.adapters.torch import torch, torch_groups, torch_optimizers
from hvdsafe.adapters.torch.torch_groups import C10D, reader
from hvdsafe.model.frames import file_and_line, is_users
from hvdsafe.model.state import Doing
from hvdsafe.options import Options
from hvdsafe.record import layout
from hvdsafe.record.layout import Activity
from hvdsafe.record.writer import recorder
from hvdsafe.util import debug, threads
from hvdsafe.util.text import pack_ranks, shorten

# The methods of ProcessGroup in all versions, under the name that users know them by.
_COLLECTIVES = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "reduce_scatter": (
        "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "reduce_scatter_single",
        "reduce_scatter_single_coalesced",
    ),
    "all_gather": (
        "allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced", "all_gather_single",
        "all_gather_single_coalesced",
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    **{name: (name,) for name in ("barrier", "broadcast", "gather", "reduce", "scatter")},
}  # fmt: skip
# PyTorch may count these as collectives, although the members do not all make the same number of them.
_UNCOUNTED = {
    "send": ("send",),
    "recv": ("recv", "recv_anysource"),
    "monitored_barrier": ("monitored_barrier",),
    "a batch of transfers": ("_end_coalescing",),
}
_TRAITS = {"all_reduce": layout.REDUCES, "reduce_scatter": layout.REDUCES, "broadcast": layout.BROADCASTS}
_UNREAD = Activity(Doing.COLLECTIVE, "a collective", layout.COLLECTIVE)
_BACKWARD = Activity(Doing.CALL, "backward()", layout.NATIVE | layout.CHANGES_NO_VARIABLE)
DDP_BACKWARD = Activity(
    Doing.CALL, "backward() with DDP's all_reduce", _BACKWARD.traits | layout.COLLECTIVE | layout.REDUCES
)
# In these, the first tensor has the same size and type on all members.
_SIZED = ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter")
_MOST_SIZES = 1024
_MAX_PENDING = 65536


class _Call(NamedTuple):
    issuing: Activity  # it may block, but is not what finishes
    waiting: Activity


class _Group(NamedTuple):
    name: str
    ranks: str  # packed
    is_everyone: bool
    calls: dict[tuple[str, int, Any], _Call]  # by the collective, and the size and type of its tensor


class _Following:
    """What the hooks know while the backend is up."""

    def __init__(self) -> None:
        self.groups: dict[int, _Group] = {}  # by the id of the group, which must not be kept alive
        self.group_of: dict[Activity, str] = {}
        self.pending: dict[int, Activity] = {}  # by the id of the Work, which takes no attribute
        self.is_ddp_step = False
        # For `rescue`: the DDP models whose forward pass has run, and those of the last backward pass.
        self.forwarded: list[weakref.ref[Any]] = []
        self.in_backward: list[weakref.ref[Any]] = []
        self.members = functools.lru_cache(maxsize=None)(recorder.note_members)

    def call(self, group: Any, name: str, tensors: Any = None) -> _Call:
        while type(tensors) is list:
            tensors = tensors[0]
        key = (name, 0, None) if tensors is None else (name, tensors.numel(), tensors.dtype)
        known = self.groups.get(id(group))
        if known is None:
            group_name, ranks = torch_groups.name_and_ranks(group)
            known = self.groups[id(group)] = _Group(group_name, pack_ranks(ranks), torch_groups.is_default(group), {})
            weakref.finalize(group, self.groups.pop, id(group), None)
        call = known.calls.get(key)
        if call is None:
            if len(known.calls) >= _MOST_SIZES:
                self.group_of.pop(known.calls.pop(next(iter(known.calls))).waiting, None)
            call = known.calls[key] = self._describe(known, *key)
        return call

    def _describe(self, group: _Group, name: str, elements: int, dtype: Any) -> _Call:
        # A transfer between two ranks needs no others, but has no members of its own to show.
        among = 0 if group.is_everyone and name not in _UNCOUNTED else self.members(group.ranks)
        title = name if dtype is None else f"{name} of {elements} {str(dtype).replace('torch.', '')}"
        title += "" if group.is_everyone else f" among ranks {shorten(group.ranks[:61], 60)}"
        issuing = Activity(Doing.COLLECTIVE, title, layout.COLLECTIVE, among=among)
        waiting = Activity(Doing.COLLECTIVE, title, layout.COLLECTIVE | _TRAITS.get(name, 0), among=among)
        if name not in _UNCOUNTED:
            self.group_of[waiting] = group.name
        return _Call(issuing, waiting)


_following: _Following | None = None


def follow(options: Options) -> None:
    global _following
    following = _following = _following or _Following()
    reader.start(options, lambda: following.group_of.get(recorder.training_slot.current), following.pending)


def stop_following() -> None:
    global _following
    _following = None
    reader.let_go_of_groups()


def _issuing(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_sized = name in _SIZED

    def hook(group: Any, *arguments: Any, **keywords: Any) -> Any:
        following, slot, call = _following, recorder.thread.slot, None
        try:
            call = following.call(group, name, arguments[0] if is_sized and arguments else None) if following else None
            if recorder.facts.groups.is_queued:
                _note_own_timeout(keywords.get("opts", arguments[-1] if arguments else None))
        except hooks.MISFITS as error:
            debug.ignored(error)
        outer = slot.current if call is None else slot.enter(call.issuing)
        try:
            work = original(group, *arguments, **keywords)
        except BaseException as error:
            if call is not None:
                hooks.note_error(error, call.waiting.name)
                slot.fail(outer)
            hooks.hide_frame(error)
            raise
        if following is None or call is None:
            return work
        if work is None:  # there will be no wait
            slot.current = call.waiting
            slot.finish(outer)
        else:
            slot.enter(outer)
            if len(following.pending) >= _MAX_PENDING:  # some programs wait through futures
                following.pending.clear()
            following.pending[id(work)] = call.waiting
        return work

    return _as_native_method(hook, original)


def _note_own_timeout(options: Any) -> None:
    timeout = getattr(options, "timeout", None)
    if timeout is not None and timeout.total_seconds() > recorder.facts.groups.wait_limit:
        reader.queue.may_wait_longer = True


def _noting_longer_wait(original: Callable[..., None]) -> Callable[..., None]:
    def hook(*arguments: Any, **keywords: Any) -> None:
        reader.queue.may_wait_longer = True
        original(*arguments, **keywords)

    return _as_native_method(hook, original)


def _as_native_method(hook: Any, original: Any) -> Callable[..., Any]:
    # In a Python subclass, pybind takes the hook for an override. Only the frame's name keeps it from recursing.
    hook.__code__ = hook.__code__.replace(co_name=original.__name__)
    return hooks.mark(hook, original)


def _uncounted(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook(group: Any, *arguments: Any, **keywords: Any) -> Any:
        before = torch_groups.sequence_numbers(group) if _following else {}
        try:
            return original(group, *arguments, **keywords)
        finally:
            with debug.ignoring(KeyError):
                for kind, number in torch_groups.sequence_numbers(group).items() if before else ():
                    reader.uncounted[torch_groups.name_and_ranks(group)[0], kind] += number - before[kind]

    return _as_native_method(hook, original)


def _describe_wait(arguments: tuple[Any, ...]) -> Activity | None:
    return _following.pending.pop(id(arguments[0]), _UNREAD) if _following else None


def _describe_for_ddp(name: str, arguments: tuple[Any, ...]) -> Activity | None:
    return _following.call(arguments[0], name).waiting if _following else None


def _describe_new_group(arguments: tuple[Any, ...]) -> Activity | None:
    if _following is None:
        return None
    among = _following.members(pack_ranks(arguments[2]))
    return Activity(Doing.COLLECTIVE, "new_group", layout.COLLECTIVE, among=among)


def _describe_backward(_: tuple[Any, ...]) -> Activity | None:
    following = _following
    if following is None or recorder.thread.slot.current.traits & layout.NATIVE:  # activation checkpointing nests them
        return None
    own_count.note_backward_pass()
    is_ddp_step, following.is_ddp_step = following.is_ddp_step, False
    following.in_backward, following.forwarded = following.forwarded, []
    if recorder.facts.groups.is_queued:
        reader.queue.backward_line = _users_line()
    return DDP_BACKWARD if is_ddp_step else _BACKWARD


_is_users = functools.lru_cache(maxsize=None)(is_users)


def _users_line() -> str:
    for frame in threads.outwards(sys._getframe(1)):
        if _is_users(frame.f_code.co_filename):
            return file_and_line(frame.f_code.co_filename, frame.f_lineno)
    return ""


def models_in_backward() -> list[Any]:
    return [model() for model in _following.in_backward if model() is not None] if _following else []


def _expecting_ddp_step(original: Callable[..., None]) -> Callable[..., None]:
    # DDP calls it after each forward pass whose gradients it is going to average.

    def hook(*arguments: Any) -> None:
        if _following is not None:
            _following.is_ddp_step = True
            if recorder.observer:
                with debug.ignoring(*hooks.MISFITS):
                    model = weakref.ref(sys._getframe(1).f_locals["self"])
                    _following.forwarded += [] if model in _following.forwarded else [model]
        original(*arguments)

    return hooks.mark(hook, original)


def _noting_new_group(original: Callable[..., None]) -> Callable[..., None]:
    def hook(name: str, group: Any) -> None:
        original(name, group)
        reader.note_new_group(name, group)

    return hooks.mark(hook, original)


def _hook_collectives() -> None:
    dist: Any = importlib.import_module("torch.distributed")
    c10d, native = importlib.import_module(C10D), importlib.import_module("torch._C._distributed_c10d")
    torch_groups.is_default(None)  # raises where PyTorch keeps its groups in another way
    if hooks.is_hooked(native.Work.wait):
        return
    hooks.watch(native.Work, "wait", _describe_wait, _UNREAD)
    for name, methods in {**_COLLECTIVES, **_UNCOUNTED}.items():
        for method in filter(vars(dist.ProcessGroup).__contains__, methods):
            original = getattr(dist.ProcessGroup, method)
            setattr(dist.ProcessGroup, method, _issuing(_uncounted(original) if name in _UNCOUNTED else original, name))
    autograd = importlib.import_module("torch.autograd")
    hooks.watch(autograd, "backward", _describe_backward, _BACKWARD)
    # TorchScript knows that function by its identity.
    importlib.import_module("torch.jit._builtins")._register_builtin(autograd.backward, "aten::backward")
    dist.Reducer.prepare_for_backward = _expecting_ddp_step(dist.Reducer.prepare_for_backward)
    # The counts cover these too, so a version without them loses only their names.
    with debug.ignoring(*hooks.MISFITS):
        dist.ProcessGroup._start_coalescing = _uncounted(dist.ProcessGroup._start_coalescing)
        hooks.watch(dist, "_broadcast_coalesced", functools.partial(_describe_for_ddp, "broadcast"), _UNREAD)
        hooks.watch(
            dist, "_verify_params_across_processes", functools.partial(_describe_for_ddp, "DDP's set-up"), _UNREAD
        )
        hooks.watch(c10d, "_new_process_group_helper", _describe_new_group, _UNREAD)
    with debug.ignoring(*hooks.MISFITS):  # every way of making a group ends in this
        vars(c10d)["_register_process_group"] = _noting_new_group(c10d._register_process_group)
    with debug.ignoring(*hooks.MISFITS):  # reports then count backward passes
        torch_optimizers.follow_all()
    for owner in [found for found in vars(native).values() if isinstance(found, type)]:
        if "_add_ephemeral_timeout" in vars(owner) and not hooks.is_hooked(vars(owner)["_add_ephemeral_timeout"]):
            cast(Any, owner)._add_ephemeral_timeout = _noting_longer_wait(cast(Any, owner)._add_ephemeral_timeout)
    for module in ("torch._dynamo.trace_rules", "torch._dynamo.skipfiles"):  # or torch.compile would trace the hooks
        late_hooks.when_defined(module, "", "add", lambda rules: rules.add("hvdsafe"))


HOOKS = (hooks.Hook("torch.distributed", _hook_collectives, torch.LOSS_OF_COLLECTIVES), torch.LOADER_HOOK)
