// Kernel launches and cuBLAS. A kernel does nothing and takes no time, except for three kinds:
// - PyTorch's fill, since DDP compares numbers that it has filled in. A bad address is a sticky error.
// - That of torch.cuda._sleep, which spins for as many cycles as it is told.
// - A matrix product, which takes its time and uses the memory.
#include <cstring>
#include <map>
#include <string>

#include "runtime.h"

using namespace simulator;

static constexpr double kCyclesPerSecond = 1.41e9, kProductsPerSecond = 1e12;

static std::map<const void *, const char *> &names() {
    static auto *registered = new std::map<const void *, const char *>;
    return *registered;
}

static Task fill(size_t item_size, void **arguments) {
    int count = *(int *)arguments[0];
    std::string value((const char *)arguments[1], item_size);
    char *address = *(char **)arguments[2];
    CUcontext context;
    cuCtxGetCurrent(&context);
    return {[=] {
        if ((size_t)address < 4096) return fail(context, CUDA_ERROR_ILLEGAL_ADDRESS), true;
        // Large tensors are left alone, so that they take none of the host's memory.
        for (int index = 0; index < std::min(count, 4096); index++)
            memcpy(address + index * item_size, value.data(), item_size);
        return true;
    }};
}

static Task task_of(const void *function, void **arguments) {
    static const std::map<char, size_t> size_of_mangled_type = {{'b', 1}, {'h', 1}, {'i', 4},
                                                                {'f', 4}, {'l', 8}, {'d', 8}};
    Locked locked(hardware_lock);
    std::string name = names().count(function) ? names()[function] : "";
    if (name.find("spin_kernel") != name.npos) return kernel(*(long *)arguments[0] / kCyclesPerSecond, Load::kSpins);
    size_t functor = name.find("FillFunctorI");
    if (functor == name.npos || name.find("vectorized_elementwise_kernel") == name.npos) return {};
    auto size = size_of_mangled_type.find(name[functor + strlen("FillFunctorI")]);
    return size == size_of_mangled_type.end() ? Task{} : fill(size->second, arguments);
}

cudaError_t cudaLaunchKernel(const void *function, dim3, dim3, void **arguments, size_t, cudaStream_t stream) {
    make_context_current();
    return noted(launch_task(stream, task_of(function, arguments)));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->ptxVersion = attributes->binaryVersion = 80;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
    return *blocks = 1, cudaSuccess;
}

extern "C" {

// What the code that nvcc generates calls.

static thread_local cudaStream_t configured_stream;
static void *fat_binary;

void **__cudaRegisterFatBinary(void *) { return &fat_binary; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void **, const char *function, char *, const char *name) {
    Locked locked(hardware_lock);
    if (strstr(name, "FillFunctor") || strstr(name, "spin_kernel")) names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return configured_stream = stream, 0; }

cudaError_t __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, cudaStream_t *stream) {
    return *stream = configured_stream, cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **handle, const void *function) { return *handle = function, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t,
                               cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, 0, stream);
}

// cuBLAS, for float32 without a bias. A handle is the place of its stream.

int cublasCreate_v2(cudaStream_t **handle) { return *handle = new cudaStream_t{}, 0; }
int cublasDestroy_v2(cudaStream_t *handle) { return delete handle, 0; }
int cublasSetStream_v2(cudaStream_t *handle, cudaStream_t stream) { return *handle = stream, 0; }
int cublasGetMathMode(cudaStream_t *, int *mode) { return *mode = 0; }
int cublasSetMathMode() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasSetSmCountTarget() { return 0; }

int cublasSgemm_v2(cudaStream_t *handle, int, int, int rows, int columns, int depth) {
    constexpr int execution_failed = 13;
    make_context_current();
    return launch_task(*handle, kernel(1.0 * rows * columns * depth / kProductsPerSecond, Load::kWorks))
               ? execution_failed
               : 0;
}

int cublasSgemmEx(cudaStream_t *handle, int, int, int rows, int columns, int depth) {
    return cublasSgemm_v2(handle, 0, 0, rows, columns, depth);
}

int cublasGemmEx(cudaStream_t *handle, int, int, int rows, int columns, int depth) {
    return cublasSgemm_v2(handle, 0, 0, rows, columns, depth);
}
}
