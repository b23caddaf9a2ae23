// What tests call, through ctypes, to give a GPU work or to break it.
#include <unistd.h>

#include <cstring>

#include "gpu.h"

using namespace simulator;

std::atomic<int> simulator::network{kNetworkWorks};
static std::atomic<const char *> broken_calls{nullptr};

void simulator::block_if_broken(const char *call) {
    while (broken_calls && !strncmp(call, broken_calls, strlen(broken_calls))) pause();
}

void simulator::fail(CUcontext context, CUresult error) {
    if (error == CUDA_ERROR_ILLEGAL_ADDRESS) dump_core_on_exception();
    context->error = error;
}

extern "C" {

void simulate_kernel(int device, int on_default_stream, int milliseconds) {
    CUcontext context = context_of(device);
    hardware_lock.lock();
    CUstream stream = on_default_stream ? context->streams[0] : add_stream(context, false);
    hardware_lock.unlock();
    launch(stream, kernel(milliseconds / 1000.0, Load::kSpins));
}

// These two go to the stream on which the framework launched its first kernel.
void simulate_hung_compute_stream(int device) {
    launch(context_of(device)->compute_stream, kernel(3600, Load::kSpins));
}

void simulate_work(int device, int milliseconds) {
    launch(context_of(device)->compute_stream, kernel(milliseconds / 1000.0, Load::kWorks));
}

// What a framework does with a kernel that does not end: launch it, and wait for an event behind it.
void simulate_wait_for_hung_kernel(int device) {
    CUevent event;
    cuCtxSetCurrent(context_of(device));
    simulate_kernel(device, true, 600000);
    cuEventCreate(&event, 0);
    cuEventRecord(event, nullptr);
    cuEventSynchronize(event);
    cuEventDestroy(event);
}

// All later calls on that device return it.
void simulate_error(int device, CUresult error) { fail(context_of(device), error); }

void simulate_lost_gpu(int device) {
    context_of(device)->activity->is_lost = true;
    fail(context_of(device), CUDA_ERROR_UNKNOWN);
}

// The calls for the GPU whose names begin like this no longer return.
void simulate_blocking(const char *prefix) { broken_calls = strdup(prefix); }

void simulate_silent_network() { network = kNetworkIsSilent; }
void simulate_network_error() { network = kNetworkFails; }

int simulated_references(int device) { return context_of(device)->references; }
}
