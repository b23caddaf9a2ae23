// What one process does on one GPU. It is a file in SIMULATED_GPU_DIR, so that NVML can read it from another process.
#pragma once
#include <time.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace simulator {

inline double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

inline int setting(const char *name, int otherwise = 0) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

inline int device_count() { return setting("SIMULATED_GPUS", 2); }

// The latest spells in which something was the case.
struct Spells {
    static constexpr int kKept = 256;
    struct {
        double begin, end;
    } spells[kKept];
    unsigned latest;

    void note(bool is_the_case) {
        bool was_the_case = std::isinf(spells[latest].end);
        if (was_the_case && !is_the_case) spells[latest].end = now();
        if (is_the_case && !was_the_case) spells[latest = (latest + 1) % kKept] = {now(), INFINITY};
    }

    // NVML's figures are for the last second at most.
    unsigned percent() const {
        double end = now(), seconds = 0;
        for (auto spell : spells) seconds += std::max(std::min(spell.end, end) - std::max(spell.begin, end - 1), 0.0);
        return std::lround(100 * seconds);
    }
};

struct Activity {
    int pid, device;
    bool is_lost;
    Spells runs_a_kernel, uses_memory;
};

}  // namespace simulator
