"""The NVML process, which serves all monitors of a job on one host, and ends when the last has gone.

It answers each AskGpu with a GpuSampled, as lines of JSON. An NVML call can block for ever, so this runs apart from
the monitors, which do not wait for it, and has a thread for each of them.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import select
import socket
import sys
import time
from typing import Any, Callable

import pynvml

from hvdsafe.gpu import holders
from hvdsafe.model import messages, xids
from hvdsafe.model.evidence import GpuSample, MemoryHolder
from hvdsafe.model.messages import AskGpu, GpuSampled
from hvdsafe.util import debug, linux, threads

_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_MOST_EVENTS = 1000  # at one look
_SHARES_SECONDS = 2.0  # over which the use by each process is asked for; NVML samples it about once a second
_MIB = 1 << 20


class Gpu:
    def __init__(self, pci_bus_id: str) -> None:
        self.lost = False
        self._xids: dict[int, str] = {}  # each once, so that a flood of one hides no other
        self._handle = self._ask(pynvml.nvmlDeviceGetHandleByPciBusId, pci_bus_id.encode())
        self._identity = GpuSample(
            pci_bus_id,
            uuid=self._query("nvmlDeviceGetUUID"),
            name=self._query("nvmlDeviceGetName"),
            index=self._query("nvmlDeviceGetIndex"),
        )
        self._events = self._ask(pynvml.nvmlEventSetCreate)
        if self._events is not None:
            self._query("nvmlDeviceRegisterEvents", pynvml.nvmlEventTypeXidCriticalError, self._events)

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Returns None where NVML will not say: under MIG, without permission, on an old driver."""
        try:
            answer = function(*arguments)
        except pynvml.NVMLError as error:
            debug.ignored(error)
            self.lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            return None
        return answer.decode() if isinstance(answer, bytes) else answer

    def _query(self, name: str, *arguments: object) -> Any:
        if self._handle is None or not hasattr(pynvml, name):
            return None
        return self._ask(getattr(pynvml, name), self._handle, *arguments)

    def mib_by_pid(self) -> dict[int, int]:
        return {} if self._handle is None else self._ask(holders.mib_by_pid, self._handle) or {}

    def sample(self, held: tuple[MemoryHolder, ...] = ()) -> GpuSample:
        for _ in range(0 if self._events is None else _MOST_EVENTS):
            event = self._ask(pynvml.nvmlEventSetWait, self._events, 0)
            if event is None:
                break
            self._xids[event.eventData] = xids.meaning_of(event.eventData)
        use, memory = self._query("nvmlDeviceGetUtilizationRates"), self._query("nvmlDeviceGetMemoryInfo")
        throttling = self._query("nvmlDeviceGetCurrentClocksEventReasons")
        if throttling is None:
            throttling = self._query("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        ecc_kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        return dataclasses.replace(
            self._identity,
            use=None if use is None else use.gpu,
            memory_mib=None if memory is None else (memory.used // _MIB, memory.total // _MIB),
            xids=tuple(self._xids.items()),
            ecc_errors=self._query("nvmlDeviceGetTotalEccErrors", *ecc_kind),
            throttling=tuple(reason for bit, reason in _THROTTLE_REASONS.items() if throttling & bit),
            lost=self.lost,
            holders=held,
            finishes_kernels=None if use is None else self._finishes_kernels(use, held),
        )

    def _finishes_kernels(self, use: Any, held: tuple[MemoryHolder, ...]) -> bool:
        """A kernel that hangs, or waits for other GPUs, keeps the GPU fully busy and leaves its memory alone."""
        runs, uses_memory = use.gpu > 0, use.memory > 0
        own = [holder.pid for holder in held if holder.is_own]
        if runs and own and len(held) > 1:
            since = int((time.time() - _SHARES_SECONDS) * 1e6)
            shares = self._query("nvmlDeviceGetProcessUtilization", since)
            if shares is not None:
                runs = any(share.smUtil for share in shares if share.pid in own)
                uses_memory = any(share.memUtil for share in shares if share.pid in own)
        return bool(runs and (uses_memory or use.gpu < 100))


def _count_idle_gpus() -> int:
    idle = 0
    with debug.ignoring(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with debug.ignoring(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                idle += not holders.mib_by_pid(handle)
    return idle


def _the_ranks_own(samples: list[GpuSample], troubled: str) -> GpuSample:
    """Picks the sample of the GPU that the rank computes on. TensorFlow opens a context on every visible one.

    The rank's is the one in trouble, or where it holds most.
    """

    def claim(sample: GpuSample) -> tuple[bool, bool, int]:
        return sample.pci == troubled, sample.lost, sum(holder.mib for holder in sample.holders if holder.is_own)

    best = max(samples, key=lambda sample: (claim(sample), len(sample.xids)))
    # Under MIG, and often in a container, no holder is known to be the rank.
    is_a_guess = sum(claim(sample) == claim(best) for sample in samples) > 1
    return dataclasses.replace(best, one_of=len(samples)) if is_a_guess else best


def _serve(connection: socket.socket) -> None:
    gpus: dict[str, Gpu] = {}
    holders_of = functools.lru_cache(maxsize=None)(holders.Holders)
    try:
        pynvml.nvmlInit()
        for line in connection.makefile("rb"):
            request = messages.unpack(json.loads(line))
            assert isinstance(request, AskGpu)
            gpus.update({pci: Gpu(pci) for pci in request.pci_bus_ids if pci not in gpus})
            held = holders_of(request.rank_pid).describe({pci: gpus[pci].mib_by_pid() for pci in request.pci_bus_ids})
            samples = [gpus[pci].sample(held[pci]) for pci in request.pci_bus_ids]
            idle_gpus = _count_idle_gpus() if request.counts_idle_gpus else None
            own = _the_ranks_own(samples, request.troubled)
            if any(sample.finishes_kernels for sample in samples):  # a rank may compute on several
                own = dataclasses.replace(own, finishes_kernels=True)
            answer = GpuSampled(own, idle_gpus)
            connection.sendall(json.dumps(messages.pack(answer)).encode() + b"\n")
    finally:
        connection.shutdown(socket.SHUT_RDWR)


def main(listener: socket.socket) -> None:
    poller = select.poll()
    clients: dict[int, socket.socket] = {}
    poller.register(listener, select.POLLIN)
    while True:
        for descriptor, _ in poller.poll():
            if descriptor != listener.fileno():
                poller.unregister(descriptor)
                del clients[descriptor]
                continue
            connection = listener.accept()[0]
            if linux.is_own_users(connection):
                clients[connection.fileno()] = connection
                poller.register(connection, select.POLLRDHUP)  # its thread may be blocked, and not notice
                threads.start("nvml", functools.partial(_serve, connection))
        if not clients:
            os._exit(0)


if __name__ == "__main__":
    linux.become_helper()
    debug.configure(sys.argv[1], "NVML")
    main(socket.socket(fileno=int(sys.argv[2])))
