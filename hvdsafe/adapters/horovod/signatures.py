"""How Horovod shows in stacks, thread names and logs."""

from hvdsafe.model.signatures import Signature

PATTERNS = {
    Signature.NETWORK_CALL: r"^horovod::common::",
    Signature.IDLE_LOOP: r"BackgroundThreadLoop|horovod::common::ThreadPool::loop",
    Signature.COLLECTIVE_OP: r"(?i:horovod)",
    Signature.TRANSFER: r"horovod::common::\w*(Allreduce|Allgather|Broadcast|Alltoall|Reducescatter)\w*::Execute",
    Signature.STALL_NOTICE: r"stall_inspector\.cc",
    Signature.STALL_HEADING: r"(Missing|Stalled) ranks:",
    Signature.STALL_LINE: r"^(\d{1,6})!?: \[(.*?)(?: \.\.\.)?\]$",
}
