// What runtime.cc shares with kernels.cc.
#pragma once
#include <cuda_runtime_api.h>

#include "gpu.h"

namespace simulator {

cudaError_t noted(CUresult result);  // as the thread's last error
void make_context_current();

}  // namespace simulator
