"""CUDA and NVML: the probe that runs in a rank, and the NVML process that a monitor can abandon."""
