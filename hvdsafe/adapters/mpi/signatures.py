"""How MPI and its transports show in stacks, thread names and logs."""

from hvdsafe.model.signatures import Signature, Term

PATTERNS = {
    Signature.SERVICE_THREAD: r"^async$",  # UCX's
    Signature.NETWORK_LIBRARY: r"^(lib(mpi|open-pal|open-rte|pmix|uc[pts]|fabric|psm2?|ibverbs|mlx5)\b|mca_)",
    Signature.BLOCKING_LIBRARY: r"^libmpi",
    Signature.NETWORK_CALL: r"^P?MPI_",
    Signature.FILE_CALL: r"MPI_File_",
    Signature.FINALIZE_CALL: r"(?i:mpi_finalize)",
    Signature.IDLE_LOOP: r"event_base_loop",
    Signature.CRASH_NOISE: r"^\[\S+:\d+\] (?!\[ [45]\]|Fail)",  # Open MPI's stack, but for the frames that crashed
}
TERMS = {Term.FINALIZE_CALL: "MPI_Finalize"}
