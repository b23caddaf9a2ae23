"""How CUDA and NCCL show in stacks, thread names and logs."""

from hvdsafe.model.signatures import Signature, Term

PATTERNS = {
    Signature.SERVICE_THREAD: r"^(cuda[-\d]|NCCL)",
    Signature.GPU_LIBRARY: r"^libcuda(rt)?[.-]",
    Signature.GPU_CALL: r"^cu(da)?[A-Z]\w+$",
    Signature.GPU_WAIT: r"^cu(da)?\w+(Synchronize|Query)",
    Signature.STREAM_WAIT: r"^cu(da)?(Event|Stream)Synchronize",
    Signature.NETWORK_LIBRARY: r"^libnccl\b",
    Signature.NETWORK_CALL: r"^p?nccl[A-Z]",
    Signature.COLLECTIVE_OP: r"(?i:nccl)",
    Signature.COLLECTIVE_KERNEL: r"^(void )?nccl",
    Signature.LOADER_FILE: r"/nvidia/dali/",
    # NCCL's text for ncclRemoteError, that name, and what its transports log.
    Signature.NETWORK_ERROR: (
        r"remote process exited or there was a network error|ncclRemoteError|NET/IB ?: Got completion .*(error|status)"
    ),
}
TERMS = {
    Term.GPU_DRIVER: "the CUDA driver",
    Term.GPU_DUMP_VARIABLE: "CUDA_COREDUMP_FILE",
    Term.GPU_COLLECTIVES: "NCCL",
}
