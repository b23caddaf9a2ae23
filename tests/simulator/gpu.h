// The GPUs of this process. Whatever is declared here may be used only under `hardware_lock`, unless it is atomic.
#pragma once
#include <cuda.h>
#include <sched.h>

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "activity.h"

namespace simulator {

enum class Load { kNone, kSpins, kWorks };  // a kernel that spins keeps the GPU busy, and leaves its memory alone

struct Task {
    // Called again and again while the task is first in its stream, until it returns true.
    std::function<bool()> advance = [] { return true; };
    Load load = Load::kNone;
};

struct Position {
    CUstream stream;
    long count;
};
using Positions = std::vector<Position>;

struct Capture {
    unsigned long long id;
    CUstream origin;
    CUstreamCaptureMode mode;
    std::thread::id thread;
    std::vector<Task> tasks;
    bool is_invalidated = false, has_ended = false;
};

}  // namespace simulator

struct CUstream_st {
    struct Entry {
        simulator::Task task;
        simulator::Positions after;
    };
    CUcontext context;
    bool is_blocking;  // it takes turns with the default stream
    std::deque<Entry> queue;
    std::atomic<long> queued{0}, finished{0};
    std::shared_ptr<simulator::Capture> capture;
};

struct CUctx_st {
    int ordinal = 0, references = 0;
    std::atomic<CUresult> error{CUDA_SUCCESS};
    std::vector<CUstream> streams;  // the first is the default stream
    std::atomic<CUstream> compute_stream{nullptr};
    simulator::Activity *activity = nullptr;
};

struct CUevent_st {
    CUcontext context;
    simulator::Positions positions;
    std::shared_ptr<double> reached_at = std::make_shared<double>(0);
    std::shared_ptr<simulator::Capture> capture;
};

struct CUgraph_st {
    std::vector<simulator::Task> tasks;
};

namespace simulator {

using Locked = std::lock_guard<std::recursive_mutex>;
extern std::recursive_mutex &hardware_lock;

CUcontext context_of(int ordinal);
void power_on(CUcontext context);
CUstream add_stream(CUcontext context, bool is_blocking);
Task kernel(double seconds, Load load);
Positions end_of(CUstream stream);
Positions end_of(CUcontext context);
bool are_reached(const Positions &positions);

// These two take the lock themselves, and spin without it. `launch` does while the stream's queue is full.
CUresult launch(CUstream stream, Task task, Positions after = {});
CUresult wait_for(CUcontext context, const Positions &positions);

// The rules of graph capture. Each invalidates the captures that the call conflicts with, and returns its error.
extern thread_local CUstreamCaptureMode capture_mode;
CUresult check_unsafe_call();
CUresult check_wait_for(CUstream stream);
CUresult check_wait_for(CUcontext context);

// In driver.cc, for the libraries above it. These check the thread's context first.
CUresult launch_task(CUstream stream, Task task);
CUresult capture_of(CUstream stream, CUstreamCaptureStatus *status, unsigned long long *id);

// In faults.cc and core_dumps.cc.
void block_if_broken(const char *call);
void fail(CUcontext context, CUresult error);
void arm_core_dumps();
void dump_core_on_exception();
extern std::atomic<int> network;
enum { kNetworkWorks, kNetworkIsSilent, kNetworkFails };

}  // namespace simulator
