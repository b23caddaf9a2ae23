// The driver API, against NVIDIA's cuda.h. With -DOLD_DRIVER it lacks what came with CUDA 12.5.
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "gpu.h"

using namespace simulator;

extern "C" {
int simulated_inits, simulated_contexts_created, simulated_gpu_touches;
}

static thread_local CUcontext current;
static constexpr size_t kMemory = 8UL << 30;
static auto &allocations = *new std::map<CUdeviceptr, size_t>;

#define CHECK(call) \
    if (CUresult error = (call)) return error
#define NEEDS_INIT CHECK(simulated_inits ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED)
#define NEEDS_DEVICE \
    NEEDS_INIT;      \
    CHECK(0 <= device && device < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE)
#define NEEDS_CONTEXT CHECK(enter(__func__))
#define LOCKED(expression)            \
    [&] {                             \
        Locked locked(hardware_lock); \
        return expression;            \
    }()

static CUresult enter(const char *call) {
    NEEDS_INIT;
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    simulated_gpu_touches++;
    block_if_broken(call);
    return current->error;
}

static CUstream resolve(CUstream stream) {
    return stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD ? stream
                                                                                  : LOCKED(current->streams[0]);
}

template <class T, class Value>
static CUresult give(T *out, Value value) {
    if (out) *out = (T)value;
    return CUDA_SUCCESS;
}

static CUresult wait_for_all_work() {
    Positions end = LOCKED(end_of(current));
    return wait_for(current, end);
}

// Devices and contexts.

CUresult cuInit(unsigned) {
    Locked locked(hardware_lock);
    if (!simulated_inits++) arm_core_dumps();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
#ifdef OLD_DRIVER
    return give(version, 11040);
#else
    return give(version, CUDA_VERSION);
#endif
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
#define NAME(code) \
    case code:     \
        return give(name, #code)
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        NAME(CUDA_ERROR_UNKNOWN);
        default:
            *name = nullptr;
            return CUDA_ERROR_INVALID_VALUE;
    }
}
CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGetCount(int *count) {
    NEEDS_INIT;
    return give(count, device_count());
}
CUresult cuDeviceGet(CUdevice *out, int device) {
    NEEDS_DEVICE;
    return give(out, device);
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    NEEDS_DEVICE;
    return give(bytes, kMemory);
}
CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice) {
    NEEDS_DEVICE;
    return give(can, 0);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    NEEDS_DEVICE;
    snprintf(name, length, "Simulated GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    NEEDS_DEVICE;
    *uuid = {};
    uuid->bytes[15] = device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice device) {
    NEEDS_DEVICE;
    return snprintf(id, length, "0000:%02d:00.0", device + 1) < length ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Those of an A100. It has none of the optional features.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEEDS_DEVICE;
    switch (attribute) {
#define HAS(name, amount)            \
    case CU_DEVICE_ATTRIBUTE_##name: \
        return give(value, amount)
        HAS(COMPUTE_CAPABILITY_MAJOR, 8);
        HAS(MULTIPROCESSOR_COUNT, 108);
        HAS(WARP_SIZE, 32);
        HAS(CLOCK_RATE, 1410000);
        HAS(MEMORY_CLOCK_RATE, 1215000);
        HAS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
        HAS(MAX_THREADS_PER_BLOCK, 1024);
        HAS(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
        HAS(MAX_SHARED_MEMORY_PER_BLOCK, 49152);
        HAS(MAX_GRID_DIM_X, 2147483647);
        HAS(MAX_GRID_DIM_Y, 65535);
        HAS(MAX_GRID_DIM_Z, 65535);
        default:
            return give(value, 0);
    }
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    NEEDS_DEVICE;
    *flags = 0;
    return give(is_active, LOCKED(context_of(device)->references > 0));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_DEVICE;
    Locked locked(hardware_lock);
    power_on(context_of(device));
    if (!context_of(device)->references++) simulated_contexts_created++;
    return give(context, context_of(device));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    NEEDS_DEVICE;
    return LOCKED(context_of(device)->references--) > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned) {
    NEEDS_DEVICE;
    return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
    NEEDS_INIT;
    return give(context, current);
}
CUresult cuCtxGetDevice(CUdevice *device) {
    return current ? give(device, current->ordinal) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    NEEDS_INIT;
    if (context && (context < context_of(0) || context > context_of(device_count() - 1)))
        return CUDA_ERROR_INVALID_CONTEXT;
    return give(&current, context);
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) { return give(least, 0), give(greatest, -5); }

CUresult cuCtxSynchronize() {
    NEEDS_CONTEXT;
    CHECK(LOCKED(check_wait_for(current)));
    return wait_for_all_work();
}

// Memory.

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    NEEDS_CONTEXT;
    return give(free, kMemory), give(total, kMemory);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    NEEDS_CONTEXT;
    Locked locked(hardware_lock);
    CHECK(check_unsafe_call());
    void *memory = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    allocations[(CUdeviceptr)memory] = bytes + 1;
    return give(address, memory);
}

CUresult cuMemFree(CUdeviceptr address) {
    NEEDS_CONTEXT;
    if (!address) return CUDA_SUCCESS;
    CHECK(LOCKED(check_unsafe_call()));
    CHECK(wait_for_all_work());  // any queued work may still use it
    Locked locked(hardware_lock);
    munmap((void *)address, allocations[address]);
    allocations.erase(address);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) { return cuMemAlloc((CUdeviceptr *)address, bytes); }
CUresult cuMemFreeHost(void *address) { return cuMemFree((CUdeviceptr)address); }

static bool is_pageable(CUdeviceptr address) {
    Locked locked(hardware_lock);
    auto next = allocations.upper_bound(address);
    return next == allocations.begin() || address >= std::prev(next)->first + std::prev(next)->second;
}

// A copy from pageable memory is staged at once. One into it returns only when it is done.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT;
    auto *source = (const char *)from;
    auto staged = is_pageable(from) ? std::make_shared<std::vector<char>>(source, source + bytes) : nullptr;
    CHECK(
        launch(resolve(stream), {[=] { return memmove((void *)to, staged ? staged->data() : source, bytes), true; }}));
    return is_pageable(to) ? cuStreamSynchronize(stream) : CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return cuMemcpyAsync(to, (CUdeviceptr)from, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyAsync((CUdeviceptr)to, from, bytes, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}

template <class T>
static CUresult fill(CUdeviceptr address, T value, size_t count, CUstream stream) {
    NEEDS_CONTEXT;
    return launch(resolve(stream), {[=] { return std::fill_n((T *)address, count, value), true; }});
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream on) {
    return fill(to, value, count, on);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream on) {
    return fill(to, value, count, on);
}
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) { return fill(to, value, count, nullptr); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) { return fill(to, value, count, nullptr); }

// Kernels that are loaded through the driver do nothing.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEEDS_CONTEXT;
    return give(module, image);
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *) { return give(function, module); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void **, void **) {
    return launch_task(stream, {});
}

CUresult simulator::launch_task(CUstream stream, Task task) {
    CHECK(enter("cuLaunchKernel"));
    if (!current->compute_stream && task.load != Load::kSpins) current->compute_stream = resolve(stream);
    return launch(resolve(stream), task);
}

// Streams.

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT;
    return give(stream, LOCKED(add_stream(current, !(flags & CU_STREAM_NON_BLOCKING))));
}
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }  // its work goes on

CUresult cuStreamQuery(CUstream stream) {
    NEEDS_CONTEXT;
    Locked locked(hardware_lock);
    CHECK(check_wait_for(resolve(stream)));
    return are_reached(end_of(resolve(stream))) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT;
    CHECK(LOCKED(check_wait_for(resolve(stream))));
    Positions end = LOCKED(end_of(resolve(stream)));
    return wait_for(resolve(stream)->context, end);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    NEEDS_CONTEXT;
    Positions positions = LOCKED(event->positions);
    if (Locked locked(hardware_lock); event->capture && !event->capture->has_ended) {
        resolve(stream)->capture = event->capture;
        return CUDA_SUCCESS;
    }
    return launch(resolve(stream), {}, positions);
}

// Events.

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT;
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS))
        return CUDA_ERROR_INVALID_VALUE;
    return give(event, new CUevent_st{current});
}

CUresult cuEventDestroy(CUevent event) {
    block_if_broken(__func__);
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    NEEDS_CONTEXT;
    CUstream stream = resolve(handle);
    if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
    auto reached_at = std::make_shared<double>(0);
    CHECK(launch(stream, {[=] { return *reached_at = now(), true; }}));
    Locked locked(hardware_lock);
    *event = {stream->context, {{stream, stream->queued}}, reached_at, stream->capture};
    return CUDA_SUCCESS;
}

#ifndef OLD_DRIVER
extern "C" CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    NEEDS_CONTEXT;
    Locked locked(hardware_lock);
    if (event->context != context) return CUDA_ERROR_INVALID_HANDLE;
    CHECK(check_wait_for(context));
    *event = {context, end_of(context)};
    return CUDA_SUCCESS;
}
#endif

static CUresult check_wait_for(CUevent event) {
    Locked locked(hardware_lock);
    CHECK(event->context->error.load());
    if (!event->capture) return check_unsafe_call();
    event->capture->is_invalidated = true;
    return CUDA_ERROR_CAPTURED_EVENT;
}

// These two need no current context.
CUresult cuEventQuery(CUevent event) {
    block_if_broken(__func__);
    CHECK(check_wait_for(event));
    return LOCKED(are_reached(event->positions)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    block_if_broken(__func__);
    CHECK(check_wait_for(event));
    Positions positions = LOCKED(event->positions);
    return wait_for(event->context, positions);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent first, CUevent last) {
    Locked locked(hardware_lock);
    if (!*first->reached_at || !*last->reached_at) return CUDA_ERROR_NOT_READY;
    return give(milliseconds, 1000 * (*last->reached_at - *first->reached_at));
}

// Graphs. A replay runs the captured work of all streams on one, in the order of capture.

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    if (*mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    NEEDS_CONTEXT;
    static unsigned long long count;
    Locked locked(hardware_lock);
    if (resolve(stream) != stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = std::make_shared<Capture>(Capture{++count, stream, mode, std::this_thread::get_id()});
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    NEEDS_CONTEXT;
    Locked locked(hardware_lock);
    auto capture = resolve(stream)->capture;
    if (!capture || capture->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
    for (CUstream joined : stream->context->streams)
        if (joined->capture == capture) joined->capture = nullptr;
    capture->has_ended = true;
    *graph = capture->is_invalidated ? nullptr : new CUgraph_st{capture->tasks};
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult simulator::capture_of(CUstream stream, CUstreamCaptureStatus *status, unsigned long long *id) {
    CHECK(enter("cuStreamGetCaptureInfo"));
    auto capture = LOCKED(resolve(stream)->capture);
    if (!capture) return give(status, CU_STREAM_CAPTURE_STATUS_NONE);
    give(id, capture->id);
    return give(status,
                capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return capture_of(stream, status, nullptr);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    for (const Task &task : ((CUgraph)graph)->tasks) CHECK(launch_task(stream, task));
    return CUDA_SUCCESS;
}
