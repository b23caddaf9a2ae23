// Every kernel here ends by itself.
#include <cuda_runtime.h>

__global__ void spin(unsigned long long nanoseconds) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - began < nanoseconds);
}

__global__ void write_to(int *address) { *address = 1; }

static cudaStream_t side;

extern "C" int start() {
    spin<<<1, 1>>>(0);  // loads the module, which would otherwise synchronise later
    return cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking) | cudaDeviceSynchronize();
}
extern "C" int launch(int milliseconds, int non_blocking) {
    spin<<<1, 1, 0, non_blocking ? side : 0>>>(milliseconds * 1000000ULL);
    return cudaGetLastError();
}
extern "C" int launch_illegal_address() {
    write_to<<<1, 1>>>(reinterpret_cast<int *>(8));
    return cudaGetLastError();
}
extern "C" int begin_capture(int mode) { return cudaStreamBeginCapture(side, static_cast<cudaStreamCaptureMode>(mode)); }
extern "C" int end_capture() {
    cudaGraph_t graph;
    return cudaStreamEndCapture(side, &graph);
}
