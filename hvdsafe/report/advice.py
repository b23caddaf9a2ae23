"""The report's line on what to do next."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hvdsafe.gpu.log_lines import is_out_of_memory, is_unknown_error
from hvdsafe.model.causes import TRAITS, Cause
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence, MemoryHolder
from hvdsafe.model.signatures import Signature
from hvdsafe.model.state import Loop, RankState
from hvdsafe.model.verdict import Verdict
from hvdsafe.model.xids import Remedy, remedy_for
from hvdsafe.report import place
from hvdsafe.util.text import ranks_do

_REMEDIES = {
    Remedy.APPLICATION: "that points to the program and not to the GPU; restart from the last checkpoint",
    Remedy.RESET: "that GPU on {host} needs a reset; until then, restart from the last checkpoint without it",
    Remedy.HARDWARE: "that points to the hardware; take {host} out of service, and restart from the last checkpoint",
}
_WITHOUT_STEPS = "CUDA_LAUNCH_BLOCKING=1 pins it to its kernel"
_TO_STOP_TOGETHER = {
    Loop.OWN: "if the data is uneven or one rank stops early, loop over hvdsafe.iterate(batches)",
    Loop.FIT: "if a callback such as EarlyStopping has ended model.fit there, give it to all ranks, after "
    "MetricAverageCallback; if the data is uneven, use hvdsafe.keras.fit",
    Loop.CONFIGURED: "read that rank's own log for why it stopped before the others",
    Loop.TRAINER: "if a callback has stopped training there, have it decide alike on all ranks; if the data is "
    "uneven, give all ranks the same number of batches",
}
_AFTER_A_SKIPPED_BATCH = {
    Loop.OWN: "skip a batch on all ranks or on none, with hvdsafe.agree, and loop over hvdsafe.iterate(batches)",
    Loop.FIT: "give all ranks the same steps_per_epoch, or use hvdsafe.keras.fit",
    Loop.CONFIGURED: "check how the config shards the data",
    Loop.TRAINER: "skip a batch on all ranks or on none, and give all ranks the same number of batches",
}


def name_hosts(states: Sequence[RankState]) -> str:
    hosts = sorted({state.host for state in states if state.host})
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if len(hosts) > 4 else "")


def without_pointers(advice: str) -> str:
    """Rewords advice for a message that has no stacks below it."""
    return re.sub(r" below\b", " in the report", advice)


def advice(
    verdict: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence], with_fewer_steps: Sequence[int]
) -> str:
    loop = blamed[0].pace.loop if blamed else Loop.OWN
    marks_steps = bool(blamed) and not blamed[0].pace.counts_calls
    general = (verdict.advice or TRAITS[verdict.cause].advice).format(
        host=name_hosts(blamed) or "its host",
        to_stop_together=_TO_STOP_TOGETHER[loop],
        to_find_the_kernel="HVDSAFE_SYNC_STEPS=1 pins it to its step" if marks_steps else _WITHOUT_STEPS,
    )
    if with_fewer_steps and not verdict.advice:
        reason = f"{ranks_do(with_fewer_steps, 'has', 'have')} probably skipped a batch, or the data is uneven"
        general = f"{reason}; {_AFTER_A_SKIPPED_BATCH[loop]}; if it is neither, look for a branch on the rank"
    if verdict.cause is Cause.STUCK and any(state.limit.is_learned for state in blamed):
        general = "read its stack below; if this pause is normal, a hvdsafe.section(name) around it has its own limit"
    particular = (_on_our_fault, _on_the_gpu, _on_memory, _on_a_lock_file, _on_a_blocker, _on_an_error, _on_a_crash)
    return next(filter(None, (advise(verdict, blamed, evidence) for advise in particular)), general)


def _on_our_fault(_: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence]) -> str:
    if any(evidence.get(state.rank, NO_EVIDENCE).own_thread for state in blamed):
        return "hvdsafe caused this hang; send this report to its maintainers, and restart with HVDSAFE_ENABLED=false"
    return ""


def _on_a_lock_file(verdict: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence]) -> str:
    frames = evidence.get(blamed[0].rank, NO_EVIDENCE).main_frames if blamed else ()
    polls = any(Signature.LOCK_FILE_POLL.is_in(frame.file) for frame in frames)
    if polls and verdict.cause in (Cause.STUCK, Cause.LATE, Cause.INPUT_STALL, Cause.INIT_TIMEOUT):
        return "that call waits for a lock file, which a killed run may have left; delete it if no job holds it"
    return ""


def _on_a_blocker(verdict: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence]) -> str:
    if verdict.cause not in (Cause.STUCK, Cause.INPUT_STALL, Cause.FROZEN) or not blamed or blamed[0].stopped:
        return ""
    found = evidence.get(blamed[0].rank, NO_EVIDENCE)
    blocker, child = place.main_blocker(blamed[0], found), place.hung_child(found)
    stopped = place.stopped_child(found)
    if stopped is not None:
        return f"find what stopped child process {stopped.pid} on {blamed[0].host}: a signal or a debugger"
    if blocker is not None and blocker.is_file:
        return f"check that file and its mount on {blamed[0].host}"
    if blocker is not None:
        return (
            f"find out why {blocker.target} does not answer; if that is normal, wait in a hvdsafe.section(timeout=...)"
        )
    return f"read the stack of child process {child.pid} below" if child else ""


def _on_an_error(verdict: Verdict, blamed: Sequence[RankState], _: Mapping[int, Evidence]) -> str:
    has_caught_one = any(state.trouble.last_error for state in blamed)
    if verdict.cause is Cause.MISMATCH and has_caught_one and verdict.culprits and not verdict.advice:
        return "fix that error, or let it end the program: a rank that recovers by itself is out of step with the rest"
    return ""


def _on_a_crash(verdict: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence]) -> str:
    words = evidence.get(blamed[0].rank, NO_EVIDENCE).last_words if blamed else None
    if verdict.cause is Cause.CRASH and words and words.tail:
        return f"read its last output below, and the kernel's log (dmesg) on {name_hosts(blamed)}"
    return ""


def _on_the_gpu(verdict: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence]) -> str:
    gpus = [(state, evidence.get(state.rank, NO_EVIDENCE).gpu) for state in blamed]
    lost = [state for state, gpu in gpus if gpu and gpu.lost]
    if lost:
        return f"the GPU is lost to the driver; take {name_hosts(lost)} out of service"
    if verdict.cause is Cause.GPU_ERROR and is_unknown_error(verdict.why):
        return f"the GPU may be lost to the driver; look for Xid errors on {name_hosts(blamed)}"
    logged = [(xid, meaning, state) for state, gpu in gpus if gpu for xid, meaning in gpu.xids]
    if not logged or verdict.cause not in (Cause.GPU_HANG, Cause.GPU_ERROR, Cause.UNKNOWN, Cause.CRASH):
        return ""
    xid, meaning, state = max(logged, key=lambda entry: remedy_for(entry[0]))
    # After an error of the program's, the usual advice says more.
    if remedy_for(xid) < (Remedy.APPLICATION if verdict.cause is Cause.GPU_HANG else Remedy.RESET):
        return ""
    remedy = _REMEDIES[remedy_for(xid)].format(host=state.host)
    return f"the GPU of rank {state.rank} logged Xid {xid} ({meaning}); {remedy}"


def _on_memory(verdict: Verdict, blamed: Sequence[RankState], evidence: Mapping[int, Evidence]) -> str:
    if any(state.process.oom_killed for state in blamed):
        return f"ask for more memory on {name_hosts(blamed)}, or use less: smaller buffers, fewer loader processes"
    found = evidence.get(blamed[0].rank, NO_EVIDENCE) if blamed else NO_EVIDENCE
    raised_for_memory = verdict.cause is Cause.EXCEPTION and is_out_of_memory(blamed[0].trouble.failure_text)
    if not raised_for_memory and not (found.last_words and found.last_words.out_of_memory):
        return ""
    holders: Sequence[MemoryHolder] = found.gpu.holders if found.gpu else ()
    others = [holder for holder in holders if not holder.is_own]
    if not others:
        return "memory ran out; use smaller batches"
    held = ", ".join(f"pid {holder.pid} holds {holder.mib} MiB" for holder in others[:4])
    doubt = "; one of them may be this rank" if any(holder.is_own is None for holder in others) else ""
    return f"memory ran out; on that GPU, {held}{doubt}"
