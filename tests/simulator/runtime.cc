// The runtime API, on top of the driver's. Both have the same handles and error numbers.
#include "runtime.h"

#include <dlfcn.h>

#include <cstring>
#include <string>

using namespace simulator;

static thread_local cudaError_t last_error;

cudaError_t simulator::noted(CUresult result) {
    if (result && result != CUDA_ERROR_NOT_READY) last_error = (cudaError_t)result;
    return (cudaError_t)result;
}

static CUcontext current_context() {
    static CUresult started = cuInit(0);
    CUcontext context = nullptr;
    if (!started) cuCtxGetCurrent(&context);
    return context;
}

void simulator::make_context_current() {
    if (!current_context()) cudaSetDevice(0);
}

#define ON_DEVICE(call) (current_context(), noted(call))
#define IN_CONTEXT(call) (make_context_current(), noted(call))

// Errors. A sticky one stays after it has been fetched.

cudaError_t cudaPeekAtLastError() {
    CUcontext context = current_context();
    return context && context->error ? (cudaError_t)context->error.load() : last_error;
}

cudaError_t cudaGetLastError() {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

// Devices.

cudaError_t cudaSetDevice(int device) {
    static CUcontext retained[64];
    current_context();
    Locked locked(hardware_lock);
    CUresult error = retained[device] ? CUDA_SUCCESS : cuDevicePrimaryCtxRetain(&retained[device], device);
    return noted(error ? error : cuCtxSetCurrent(retained[device]));
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_context() ? current_context()->ordinal : 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return ON_DEVICE(cuDeviceGetCount(count)); }
cudaError_t cudaDriverGetVersion(int *version) { return noted(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
    return ON_DEVICE(cuDeviceGetPCIBusId(id, size, device));
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int one, int other) {
    return ON_DEVICE(cuDeviceCanAccessPeer(can, one, other));
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *low, int *high) {
    return noted(cuCtxGetStreamPriorityRange(low, high));
}
cudaError_t cudaDeviceSynchronize() { return IN_CONTEXT(cuCtxSynchronize()); }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return ON_DEVICE(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *out, int device) {
    auto attribute = [=](cudaDeviceAttr which) {
        int value = 0;
        return cudaDeviceGetAttribute(&value, which, device), value;
    };
    *out = {};
    out->major = attribute(cudaDevAttrComputeCapabilityMajor);
    out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    out->warpSize = attribute(cudaDevAttrWarpSize);
    out->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    std::fill_n(out->maxThreadsDim, 3, out->maxThreadsPerBlock);
    std::fill_n(out->maxGridSize, 3, attribute(cudaDevAttrMaxGridDimY));
#if CUDART_VERSION < 13000
    out->clockRate = attribute(cudaDevAttrClockRate);
    out->memoryClockRate = attribute(cudaDevAttrMemoryClockRate);
#endif
    out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    cuDeviceTotalMem(&out->totalGlobalMem, device);
    cuDeviceGetUuid(&out->uuid, device);
    return noted(cuDeviceGetName(out->name, sizeof out->name, device));
}

static CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                                        cudaDriverEntryPointQueryResult *result) {
    *function = (void *)not_supported;
    for (const char *version : {"", "_v2"})
        if (void *found = dlsym(RTLD_DEFAULT, (std::string(name) + version).c_str())) *function = found;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}

// Memory.

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return IN_CONTEXT(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void **address, size_t bytes) { return IN_CONTEXT(cuMemAlloc((CUdeviceptr *)address, bytes)); }
cudaError_t cudaFree(void *address) { return IN_CONTEXT(cuMemFree((CUdeviceptr)address)); }
cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned) { return cudaMalloc(address, bytes); }
cudaError_t cudaMallocHost(void **address, size_t bytes) { return cudaMalloc(address, bytes); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *) {
    return *attributes = {}, cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return IN_CONTEXT(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
    return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    return IN_CONTEXT(cuMemsetD8Async((CUdeviceptr)to, value, bytes, stream));
}
cudaError_t cudaMemset(void *to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

// Streams and events.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return IN_CONTEXT(cuStreamCreate(stream, flags));
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int) {
    return cudaStreamCreateWithFlags(out, flags);
}
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return noted(cuStreamDestroy(stream)); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return IN_CONTEXT(cuStreamQuery(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return IN_CONTEXT(cuStreamSynchronize(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return IN_CONTEXT(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return IN_CONTEXT(cuEventCreate(event, flags));
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return noted(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return IN_CONTEXT(cuEventRecord(event, stream)); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return noted(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return noted(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
    return noted(cuEventElapsedTime(milliseconds, first, last));
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return noted(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return IN_CONTEXT(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return IN_CONTEXT(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return IN_CONTEXT(cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **,
#endif
                                     size_t *dependencies) {
    static CUgraph_st unfinished;
    if (graph) *graph = &unfinished;
    if (dependencies) *dependencies = 0;
    return IN_CONTEXT(capture_of(stream, (CUstreamCaptureStatus *)status, id));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    return *executable = (cudaGraphExec_t) new CUgraph_st(*graph), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
    return *count = graph->tasks.size(), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    return IN_CONTEXT(cuGraphLaunch(graph, stream));
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete (CUgraph)graph, cudaSuccess; }

// Objects that a graph keeps alive are never freed here.
cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *data, cudaHostFn_t, unsigned, unsigned) {
    return *object = (cudaUserObject_t)data, cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
