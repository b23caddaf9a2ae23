// The hardware. One thread runs all streams of this process.
#include "gpu.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <string>

namespace simulator {

// These are never destroyed, since threads use them while the process exits.
std::recursive_mutex &hardware_lock = *new std::recursive_mutex;
static std::condition_variable_any &has_work = *new std::condition_variable_any;
static std::vector<CUctx_st> &contexts = *new std::vector<CUctx_st>(device_count());

static constexpr long kQueueDepth = 1024;
static double moved_at;

CUcontext context_of(int ordinal) { return &contexts[ordinal]; }

bool are_reached(const Positions &positions) {
    return std::all_of(positions.begin(), positions.end(), [](Position at) { return at.stream->finished >= at.count; });
}

// Finishes what can be finished. Returns whether anything is left.
static bool advance(CUctx_st &context) {
    bool has_moved = true, is_left = false;
    Load load = Load::kNone;
    while (has_moved && !context.error) {
        has_moved = is_left = false;
        load = Load::kNone;
        for (CUstream stream : context.streams) {
            if (stream->queue.empty()) continue;
            auto &[task, after] = stream->queue.front();
            bool has_begun = are_reached(after);
            if (has_begun && task.advance()) {
                stream->queue.pop_front();
                ++stream->finished;
                has_moved = true;
                moved_at = now();
            } else {
                is_left = true;
                load = has_begun ? std::max(load, task.load) : load;
            }
        }
    }
    if (context.activity) {
        context.activity->runs_a_kernel.note(load != Load::kNone);
        context.activity->uses_memory.note(load == Load::kWorks);
    }
    return is_left;
}

static void run() {
    pthread_setname_np(pthread_self(), "cuda-EvtHandlr");
    for (std::unique_lock lock(hardware_lock);;) {
        bool is_left = false;
        for (CUctx_st &context : contexts) is_left |= advance(context);
        // Other processes cannot wake this thread, so it polls, and ever more rarely while nothing moves.
        double pause = is_left ? std::clamp((now() - moved_at) / 10, 0.0002, 0.02) : 3600;
        has_work.wait_for(lock, std::chrono::duration<double>(pause));
    }
}

static Activity *publish_activity(int ordinal) {
    const char *folder = getenv("SIMULATED_GPU_DIR");
    if (!folder) return new Activity{};
    std::string path = std::string(folder) + "/gpu-" + std::to_string(ordinal) + "-" + std::to_string(getpid());
    int file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (file < 0 || ftruncate(file, sizeof(Activity))) abort();
    auto *activity = (Activity *)mmap(nullptr, sizeof(Activity), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    activity->pid = getpid();
    activity->device = ordinal;
    return activity;
}

void power_on(CUcontext context) {
    static std::once_flag started;
    std::call_once(started, [] { std::thread(run).detach(); });
    if (!context->streams.empty()) return;
    context->ordinal = context - contexts.data();
    context->activity = publish_activity(context->ordinal);
    add_stream(context, false);
}

CUstream add_stream(CUcontext context, bool is_blocking) {
    context->streams.push_back(new CUstream_st{context, is_blocking});
    return context->streams.back();
}

Task kernel(double seconds, Load load) {
    auto has_run = [seconds, ends_at = 0.0]() mutable {
        if (!ends_at) ends_at = now() + seconds;
        return now() >= ends_at;
    };
    return {has_run, load};
}

static bool is_default(CUstream stream) { return stream == stream->context->streams[0]; }

static bool take_turns(CUstream one, CUstream other) {
    return (is_default(one) && other->is_blocking) || (is_default(other) && one->is_blocking);
}

Positions end_of(CUstream stream) {
    Positions positions;
    for (CUstream other : stream->context->streams)
        if (other == stream || take_turns(stream, other)) positions.push_back({other, other->queued});
    return positions;
}

Positions end_of(CUcontext context) {
    Positions positions;
    for (CUstream stream : context->streams) positions.push_back({stream, stream->queued});
    return positions;
}

template <class Condition>
static CUresult spin_until(CUcontext context, Condition is_met) {
    for (long turn = 1; !context->error && !is_met(); turn++)
        if (turn % 1000 == 0) sched_yield();
    return context->error;
}

CUresult wait_for(CUcontext context, const Positions &positions) {
    return spin_until(context, [&] { return are_reached(positions); });
}

template <class Conflicts>
static CUresult invalidate(CUresult error, Conflicts conflicts) {
    CUresult result = CUDA_SUCCESS;
    for (CUctx_st &context : contexts)
        for (CUstream stream : context.streams)
            if (stream->capture && conflicts(stream)) stream->capture->is_invalidated = true, result = error;
    return result;
}

static CUresult check_use_of(CUstream used) {
    if (!is_default(used)) return CUDA_SUCCESS;
    return invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                      [&](CUstream stream) { return stream->context == used->context && stream->is_blocking; });
}

CUresult launch(CUstream stream, Task task, Positions after) {
    CUresult error = spin_until(stream->context, [&] { return stream->queued - stream->finished < kQueueDepth; });
    Locked locked(hardware_lock);
    if (error || (error = check_use_of(stream))) return error;
    if (stream->capture) {
        stream->capture->tasks.push_back(task);
        return stream->capture->is_invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    }
    for (Position position : end_of(stream)) after.push_back(position);
    bool was_idle = stream->queue.empty();
    stream->queue.push_back({task, after});
    ++stream->queued;
    if (was_idle && advance(*stream->context)) moved_at = now(), has_work.notify_one();
    return CUDA_SUCCESS;
}

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult check_unsafe_call() {
    if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
    return invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](CUstream stream) {
        const Capture &capture = *stream->capture;
        if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    });
}

CUresult check_wait_for(CUstream awaited) {
    auto is_awaited = [&](CUstream stream) { return stream == awaited; };
    CUresult error = invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, is_awaited);
    return error || (error = check_use_of(awaited)) ? error : check_unsafe_call();
}

CUresult check_wait_for(CUcontext context) {
    auto is_in_context = [&](CUstream stream) { return stream->context == context; };
    return invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, is_in_context);
}

}  // namespace simulator
