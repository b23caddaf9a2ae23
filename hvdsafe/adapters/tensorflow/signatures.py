"""How TensorFlow shows in stacks, thread names and logs."""

from hvdsafe.model.signatures import Signature, Term

PATTERNS = {
    Signature.SPIN_LOCK: r"nsync\w*_spin|\bSpinLock(::Slow|Delay|Wait)",
    Signature.IDLE_LOOP: r"WaitForWork|UnboundedWorkQueue::PooledThreadFunc.*\n.*(wait|nsync)",
    Signature.RUNNING_OP: r"ExecutorState.*::Process|Device::Compute\(|Op(Kernel)?\b.*::(Do)?Compute\(",
    Signature.COLLECTIVE_OP: r"(?i:collective)",
    Signature.PIPELINE_WAIT: r"IteratorGetNext\w*Op|IteratorResource::GetNext",
    Signature.QUEUE_WAIT: r"QueueDequeue",
    Signature.SHUFFLE_STAGE: r"ShuffleDataset",
    Signature.FILTER_STAGE: r"FilterDataset",
    Signature.GENERATED_FILE: r"__autograph_generated_file",
    Signature.PYTHON_OP_FILE: r"ops/script_ops\.py$",
    Signature.GENERATOR_FUNCTION: r"^generator_py_func$",
    Signature.LOADER_FILE: r"keras/.*(/data_utils|/py_dataset_adapter)\.py$",
    Signature.SHUFFLE_COUNT: r"Filling up shuffle buffer .*?\d+ of \d+",
}
TERMS = {Term.FRAMEWORK_PAUSE: "TensorFlow may sleep for {seconds} as it frees an iterator"}
