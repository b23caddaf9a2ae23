"""How PyTorch and Gloo show in stacks, thread names and logs."""

from hvdsafe.model.signatures import Signature, Term

PATTERNS = {
    Signature.SERVICE_THREAD: r"^(pt_nccl|pt_tcpstore|(pt_)?gloo)",
    Signature.NETWORK_LIBRARY: r"^libgloo\b",
    Signature.NETWORK_CALL: r"^gloo::",
    Signature.IDLE_LOOP: (
        r"gloo::.*Loop::run|(ProcessGroupGloo::runLoop|c10::ThreadPool::main_loop|ReadyQueue::pop).*\n.*wait"
        r"|LibUVStoreDaemon::run|TCPStoreMasterDaemon::run"
    ),
    Signature.LOADER_FILE: r"/torch/utils/data/|/torchdata/",
    Signature.LOCK_FILE_POLL: r"/torch/utils/file_baton\.py$|-packages/filelock/",  # PyTorch's compiler uses that
    Signature.UNTIMED_WAIT_FILE: r"/torch/distributed/distributed_c10d\.py$",
    Signature.BYSTANDER_FILE: r"/torch/utils/data/_utils/pin_memory\.py$|/torch/_inductor/compile_worker/",
    # As Gloo, NCCL, Work.wait, monitored_barrier and the stores put it. A DataLoader has a timeout too.
    Signature.BACKEND_TIMEOUT: (
        r"gloo/transport.*Timed out|Watchdog caught collective|Operation timed out(!| after)"
        r"|failed to pass monitoredBarrier|Application timeout caused|Dist(Store|Network)Error.*[Tt]imed? ?out"
        r"|Error: (Socket Timeout|Wait timeout|The client socket has timed out)"
        r"|NCCL operation timed out|retrieving ncclUniqueId.*timeout"
    ),
    Signature.SIZE_MISMATCH: r"op\.preamble\.length <= op\.nbytes",
    Signature.RANK_OF_LINE: r"^\[rank(\d+)\]:",
}
TERMS = {Term.BACKEND_RECORD_FOLDER: "flight-recorder", Term.BACKEND_RECORD_READER: "torchfrtrace"}
