"""A simulated GPU, on which the frameworks' GPU builds run unmodified. It follows NVIDIA's documentation.

Its memory is the host's, and nearly no kernel computes anything. What it keeps is the order of work, and who waits.

| file | what it stands for |
|---|---|
| gpu.cc | The hardware: streams, a launch queue that fills, events, and the rules of graph capture. |
| driver.cc, core_dumps.cc | libcuda.so.1. |
| faults.cc | Nothing real. Tests call it to break the GPU. |
| nvml.cc | libnvidia-ml.so.1. It reads what the GPUs do from the files of activity.h. |
| runtime.cc, kernels.cc | libcudart and cuBLAS. |
| nccl.cc | libnccl, with its proxy thread. |

The last three are preloaded. A call that they lack goes to NVIDIA's own library, which then fails for want of a GPU.
"""
