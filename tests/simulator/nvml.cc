// NVML, against NVIDIA's nvml.h. It shows what the simulated GPUs do, as the files in SIMULATED_GPU_DIR have it.
// Without that folder, one GPU is always busy, and a stranger and the process SIMULATED_RANK are on it.
// Other SIMULATED_* variables play what no process causes, such as heat.
#include <fcntl.h>
#include <glob.h>
#include <nvml.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "activity.h"

using namespace simulator;

// NVML counts in the opposite order to CUDA here, as it may with CUDA_VISIBLE_DEVICES.
struct nvmlDevice_st {
    int ordinal;
    unsigned index() const { return device_count() - 1 - ordinal; }
};

struct nvmlEventSet_st {
    unsigned long long types;
    char *xids;
};

static bool is_initialised;

// Through a memory map, since the real library reads no files, and a tracker that polls it must not seem to.
static Activity load(const char *path) {
    Activity activity = {};
    int file = open(path, O_RDONLY);
    if (lseek(file, 0, SEEK_END) == sizeof activity) {
        void *mapped = mmap(nullptr, sizeof activity, PROT_READ, MAP_SHARED, file, 0);
        memcpy(&activity, mapped, sizeof activity);
        munmap(mapped, sizeof activity);
    }
    close(file);
    return activity;
}

static std::vector<Activity> activities(nvmlDevice_t device) {
    std::vector<Activity> found;
    if (!getenv("SIMULATED_GPU_DIR")) return found;
    glob_t files;
    glob((getenv("SIMULATED_GPU_DIR") + std::string("/gpu-*")).c_str(), 0, nullptr, &files);
    for (size_t file = 0; file < files.gl_pathc; file++) {
        Activity activity = load(files.gl_pathv[file]);
        bool is_current = activity.is_lost || (activity.pid && kill(activity.pid, 0) == 0);
        if (activity.device == device->ordinal && is_current) found.push_back(activity);
    }
    globfree(&files);
    return found;
}

static bool is_lost(nvmlDevice_t device) {
    auto all = activities(device);
    return setting("SIMULATED_LOST") || std::any_of(all.begin(), all.end(), [](auto &one) { return one.is_lost; });
}

#define NEEDS_INIT \
    if (!is_initialised) return NVML_ERROR_UNINITIALIZED
#define NEEDS_GPU \
    NEEDS_INIT;   \
    if (is_lost(device)) return NVML_ERROR_GPU_IS_LOST
#define UNDER_MIG(error) \
    if (setting("SIMULATED_MIG")) return error

nvmlReturn_t nvmlInitWithFlags(unsigned) { return is_initialised = true, NVML_SUCCESS; }
nvmlReturn_t nvmlInit() { return nvmlInitWithFlags(0); }
extern "C" nvmlReturn_t first_init() __asm__("nvmlInit");
nvmlReturn_t first_init() { return nvmlInit(); }
const char *nvmlErrorString(nvmlReturn_t) { return "simulated error"; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
    NEEDS_INIT;
    return *count = device_count(), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    NEEDS_INIT;
    if (index >= (unsigned)device_count()) return NVML_ERROR_INVALID_ARGUMENT;
    return *device = new nvmlDevice_st{device_count() - 1 - (int)index}, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *id, nvmlDevice_t *device) {
    NEEDS_INIT;
    int bus = 0;
    sscanf(id, "%*x:%d:00.0", &bus);
    if (bus < 1 || bus > device_count()) return NVML_ERROR_NOT_FOUND;
    return *device = new nvmlDevice_st{bus - 1}, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    NEEDS_GPU;
    return *index = device->index(), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    NEEDS_GPU;
    return snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012x", device->ordinal), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    NEEDS_GPU;
    return snprintf(name, length, "Simulated GPU"), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *use) {
    NEEDS_GPU;
    while (setting("SIMULATED_NVML_HANGS")) pause();
    UNDER_MIG(NVML_ERROR_NOT_SUPPORTED);
    *use = {getenv("SIMULATED_GPU_DIR") ? 0U : setting("SIMULATED_USE", 100), 0};
    for (Activity &activity : activities(device)) {
        use->gpu = std::min(use->gpu + activity.runs_a_kernel.percent(), 100U);
        use->memory = std::min(use->memory + activity.uses_memory.percent(), 100U);
    }
    return NVML_SUCCESS;
}

// It lists only the processes that have run a kernel lately.
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long) {
    NEEDS_GPU;
    UNDER_MIG(NVML_ERROR_NOT_SUPPORTED);
    std::vector<nvmlProcessUtilizationSample_t> found;
    for (Activity &one : activities(device))
        if (unsigned use = one.runs_a_kernel.percent())
            found.push_back({(unsigned)one.pid, time(nullptr) * 1000000ULL, use, one.uses_memory.percent()});
    if (!samples) return *count = device_count() + found.size(), NVML_ERROR_INSUFFICIENT_SIZE;
    *count = std::min<size_t>(*count, found.size());
    std::copy_n(found.begin(), *count, samples);
    return *count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    NEEDS_GPU;
    UNDER_MIG(NVML_ERROR_NO_PERMISSION);
    *memory = {.total = 16384ULL << 20, .free = 384ULL << 20, .used = 16000ULL << 20};
    return NVML_SUCCESS;
}

// Drivers differ in which version of this call they have.
#if PROCESSES_VERSION == 1
using Process = nvmlProcessInfo_v1_t;
#define PROCESSES_CALL "nvmlDeviceGetComputeRunningProcesses"
#elif PROCESSES_VERSION == 2
using Process = nvmlProcessInfo_v2_t;
#define PROCESSES_CALL "nvmlDeviceGetComputeRunningProcesses_v2"
#else
using Process = nvmlProcessInfo_t;
#define PROCESSES_CALL "nvmlDeviceGetComputeRunningProcesses_v3"
#endif
extern "C" nvmlReturn_t list_processes(nvmlDevice_t, unsigned *, Process *) __asm__(PROCESSES_CALL);

nvmlReturn_t list_processes(nvmlDevice_t device, unsigned *count, Process *processes) {
    NEEDS_GPU;
    UNDER_MIG(NVML_ERROR_NO_PERMISSION);
    std::vector<Process> found;
    unsigned rank = setting("SIMULATED_RANK"), outside = setting("SIMULATED_HOST_PIDS") ? 5000000 : 0;
    if (!getenv("SIMULATED_GPU_DIR") && device->index() == 0) {
        if (!setting("SIMULATED_ALONE")) found.push_back({4242424, 9000ULL << 20});
        if (rank && kill(rank, 0) == 0) found.push_back({rank + outside, 7000ULL << 20});
    }
    for (Activity &activity : activities(device)) found.push_back({activity.pid + outside, 7000ULL << 20});
    bool fits = found.size() <= *count;
    *count = found.size();
    return fits ? (std::copy(found.begin(), found.end(), processes), NVML_SUCCESS) : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *count) {
    NEEDS_GPU;
    *count = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC ? setting("SIMULATED_ECC") : 99;
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
extern "C" nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *reasons) {
    NEEDS_GPU;
    constexpr unsigned long long idle = 0x1, thermal_slowdown = 0x20;  // NVML 12 and 13 name them differently
    return *reasons = setting("SIMULATED_HOT") ? thermal_slowdown : idle, NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    NEEDS_INIT;
    return *set = new nvmlEventSet_st{}, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    NEEDS_GPU;
    UNDER_MIG(NVML_ERROR_NO_PERMISSION);
    set->types |= types;
    set->xids = getenv("SIMULATED_XID");  // numbers, with spaces between them
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait(nvmlEventSet_t set, nvmlEventData_t *data, unsigned) {
    NEEDS_INIT;
    if (!(set->types & nvmlEventTypeXidCriticalError) || !set->xids || !*set->xids) return NVML_ERROR_TIMEOUT;
    data->eventType = nvmlEventTypeXidCriticalError;
    data->eventData = strtol(set->xids, &set->xids, 10);
    return NVML_SUCCESS;
}
