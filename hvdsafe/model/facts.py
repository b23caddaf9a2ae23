"""The rare news that a rank leaves in its flight record."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from hvdsafe.model.evidence import PythonFrame
from hvdsafe.model.state import Failure, GpuQueue, Groups, Loop, Phase


@dataclass(frozen=True)
class Facts:
    phase: Phase = Phase.LOADING
    has_left: bool = False  # it has begun to shut its backend down
    status: Optional[int] = None  # what it gave to sys.exit
    training_before_exit: int = 0  # its reductions and marked steps by then
    is_saving: bool = False  # its rescue function is running
    is_stopping: bool = False  # its stop_signal has arrived
    is_restarting: bool = False  # it is about to call exec, and the new program will be protected

    failure: Failure = Failure.NONE
    failure_text: str = ""
    traceback: Tuple[PythonFrame, ...] = ()
    thread_error: str = ""
    last_error: str = ""  # that has left a framework's call
    failed_call: str = ""
    reductions_before_error: int = 0

    own_threads: Tuple[int, ...] = ()  # hvdsafe's, by their native ids
    backend_threads: Tuple[int, ...] = ()
    responder_thread: Optional[int] = None
    main_ident: Optional[int] = None

    loop: Loop = Loop.OWN
    may_step_alone: bool = False  # the ranks may be averaging their weights only now and then
    log_files: Tuple[str, ...] = ()  # a toolkit's own, where its users look first
    other_ranks: Tuple[int, ...] = ()  # the pids of those on this host, which may be this rank's children
    has_callbacks: bool = False
    rescue_seconds: float = 0.0  # 0 without a function
    is_init_optional: bool = True  # until one has begun, the program may need none
    is_blind: bool = False  # a hook that sees collectives does not fit
    stall_period: float = 60.0  # of Horovod's stall inspector
    groups: Groups = Groups()
    queue: GpuQueue = GpuQueue()  # its time is on the kernel's monotonic clock

    @property
    def service_threads(self) -> tuple[int, ...]:
        """What these do is no sign of the program's life."""
        return self.own_threads + self.backend_threads
