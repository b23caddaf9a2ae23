"""CUDA and NCCL, as they show in stacks. The probe and NVML are in `gpu/`."""
