// The driver's core dumps. Their content is that of the file SIMULATED_DUMP, and SIMULATED_DUMP_IS says what goes
// wrong.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "gpu.h"

// The driver reads its variables only as it starts.
static std::string dump_file, dump_flags;
static bool dumps_on_exception;

static std::string variable(const char *name) { return getenv(name) ? getenv(name) : ""; }

static std::string expanded(const char *name) {
    char host[256] = {};
    gethostname(host, sizeof host - 1);
    std::string path, pattern = variable(name);
    for (size_t at = 0; at < pattern.size(); at++) {
        if (pattern[at] != '%')
            path += pattern[at];
        else if (pattern[++at] == 'h')
            path += host;
        else
            path += std::to_string(pattern[at] == 'p' ? getpid() : time(nullptr));
    }
    return path;
}

static void write_dump() {
    char block[4096] = {};
    std::string trouble = variable("SIMULATED_DUMP_IS");
    fprintf(stderr, "simulated dump with %s\n", dump_flags.c_str());
    while (trouble == "late") sleep(1);
    int from = open(variable("SIMULATED_DUMP").c_str(), O_RDONLY);
    int to = open(dump_file.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0644);
    while (trouble == "endless" && write(to, block, sizeof block) > 0) usleep(1000);
    for (ssize_t size; (size = read(from, block, sizeof block)) > 0 && write(to, block, size) > 0;) usleep(20000);
    close(to);
    if (dump_flags.find("skip_abort") == std::string::npos) abort();
}

static void await_trigger(int pipe) {
    char block[4096];
    prctl(PR_SET_NAME, "cuda-coredump");
    long missing = variable("SIMULATED_DUMP_IS") == "hard to trigger" ? 100000 : 1;
    while (missing > 0) missing -= read(pipe, block, sizeof block);
    write_dump();
}

void simulator::arm_core_dumps() {
    dump_file = expanded("CUDA_COREDUMP_FILE");
    dump_flags = variable("CUDA_COREDUMP_GENERATION_FLAGS");
    dumps_on_exception = variable("CUDA_ENABLE_COREDUMP_ON_EXCEPTION") == "1";
    std::string pipe = expanded("CUDA_COREDUMP_PIPE");
    if (variable("CUDA_ENABLE_USER_TRIGGERED_COREDUMP") == "1" && mkfifo(pipe.c_str(), 0600) == 0)
        std::thread(await_trigger, open(pipe.c_str(), O_RDWR)).detach();
}

void simulator::dump_core_on_exception() {
    if (dumps_on_exception) write_dump();
}
