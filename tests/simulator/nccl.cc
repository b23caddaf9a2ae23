// NCCL, against NVIDIA's nccl.h. The ranks of a communicator share a file in SIMULATED_GPU_DIR.
//
// Each call queues a kernel that spins until it has exchanged a message with each of its peers. Calls that differ in
// kind or in bytes therefore hang, which is one of the outcomes that NCCL allows. A reduction gives each rank its own
// input back.
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <map>
#include <set>
#include <string>

#include "runtime.h"

using namespace simulator;

extern "C" {
long simulated_nccl_kernels;
}

namespace {

constexpr int kMostRanks = 8;
constexpr size_t kCarried = 1 << 14;  // bytes of a message; the rest is not copied
enum Kind { kPeerToPeer, kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kAllToAll };

struct Mailbox {
    std::atomic<long> posted, taken;
    Kind kind;
    size_t bytes;
    char data[kCarried];
};

struct Member {
    std::atomic<int> pid, has_left, splits;
    int color[2], key[2];  // of its last two splits
};

struct Shared {
    Member members[kMostRanks];
    Mailbox mailboxes[2][kMostRanks][kMostRanks];  // collectives and transfers between peers do not mix
};

// One direction of an exchange with one peer.
struct Transfer {
    Mailbox *mailbox;
    Kind kind;
    size_t bytes;
    bool sends;
    void *buffer;  // null where the content does not matter
    long number = 0;
    bool is_done = false;

    void advance() {
        bool is_full = mailbox->posted > mailbox->taken;
        if (sends && !number && !is_full) {
            mailbox->kind = kind;
            mailbox->bytes = bytes;
            if (buffer) memcpy(mailbox->data, buffer, std::min(bytes, kCarried));
            number = ++mailbox->posted;
        } else if (!sends && is_full && mailbox->kind == kind && mailbox->bytes == bytes) {
            if (buffer) memcpy(buffer, mailbox->data, std::min(bytes, kCarried));
            number = ++mailbox->taken;
        }
        is_done = number && mailbox->taken >= number;
    }
};

}  // namespace

struct ncclComm {
    std::string name;
    Shared *shared;
    int rank, size;
    void *buffer = nullptr;
    cudaEvent_t last_launch = nullptr;
    std::atomic<bool> is_aborted{false};
    std::atomic<ncclResult_t> error{ncclSuccess};
    std::atomic<int> unfinished{0};
    std::mutex lock;
    std::condition_variable has_launched;
};

namespace {

// NCCL's proxy thread spins for as long as a kernel may need the network. It has no name unless the user asks for one.
void run_proxy(ncclComm_t comm) {
    if (setting("NCCL_SET_THREAD_NAME")) pthread_setname_np(pthread_self(), "NCCL Progress");
    while (!comm->is_aborted) {
        std::unique_lock lock(comm->lock);
        comm->has_launched.wait(lock, [=] { return comm->unfinished > 0 || comm->is_aborted; });
        lock.unlock();
        while (comm->unfinished > 0 && !comm->is_aborted) sched_yield();
    }
}

bool advance(ncclComm_t comm, std::vector<Transfer> &transfers) {
    if (network == kNetworkFails) comm->error = ncclRemoteError;
    if (network != kNetworkWorks || comm->is_aborted) return comm->is_aborted;
    std::set<std::pair<Mailbox *, bool>> unfinished;  // messages to one peer keep their order
    for (Transfer &transfer : transfers) {
        if (!transfer.is_done && !unfinished.count({transfer.mailbox, transfer.sends})) transfer.advance();
        if (!transfer.is_done) unfinished.insert({transfer.mailbox, transfer.sends});
    }
    return unfinished.empty();
}

ncclResult_t launch_kernel(ncclComm_t comm, cudaStream_t stream, std::vector<Transfer> transfers) {
    cudaStreamCaptureStatus capture;
    if (comm->is_aborted) return ncclInvalidUsage;
    if (cudaStreamIsCapturing(stream, &capture)) return ncclUnhandledCudaError;
    int counted = capture == cudaStreamCaptureStatusNone;
    if (counted) cudaStreamWaitEvent(stream, comm->last_launch, 0);  // a communicator's kernels run one after another
    if (std::lock_guard guard(comm->lock); (comm->unfinished += counted)) comm->has_launched.notify_one();
    auto exchange = [=]() mutable { return advance(comm, transfers) && (comm->unfinished -= counted, true); };
    if (launch_task(stream, {exchange, Load::kSpins})) return ncclUnhandledCudaError;
    simulated_nccl_kernels++;
    if (counted) cudaEventRecord(comm->last_launch, stream);
    return ncclSuccess;
}

// The calls of a group become one kernel for each communicator.
thread_local int group_depth;
thread_local std::map<std::pair<ncclComm_t, cudaStream_t>, std::vector<Transfer>> grouped;

void add_send(ncclComm_t comm, cudaStream_t stream, Kind kind, int peer, const void *from, size_t bytes) {
    Mailbox *mailbox = &comm->shared->mailboxes[kind == kPeerToPeer][comm->rank][peer];
    grouped[{comm, stream}].push_back({mailbox, kind, bytes, true, (void *)from});
}

void add_receive(ncclComm_t comm, cudaStream_t stream, Kind kind, int peer, void *to, size_t bytes) {
    Mailbox *mailbox = &comm->shared->mailboxes[kind == kPeerToPeer][peer][comm->rank];
    grouped[{comm, stream}].push_back({mailbox, kind, bytes, false, to});
}

// `from` and `to` give the buffers for each peer.
template <class From, class To>
ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, Kind kind, size_t bytes, From from, To to) {
    ncclGroupStart();
    for (int peer = 0; peer < comm->size; peer++) add_send(comm, stream, kind, peer, from(peer), bytes);
    for (int peer = 0; peer < comm->size; peer++) add_receive(comm, stream, kind, peer, to(peer), bytes);
    return ncclGroupEnd();
}

auto for_all(const void *buffer) {
    return [=](int) { return buffer; };
}
auto only_for(int rank, const void *buffer) {
    return [=](int peer) { return peer == rank ? (void *)buffer : nullptr; };
}
auto in_parts(const void *buffer, size_t bytes) {
    return [=](int peer) { return (char *)buffer + peer * bytes; };
}

size_t size_of(ncclDataType_t type) {
    if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8;
    if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
    return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

// The bootstrap blocks the host until all members have come.
template <class Condition>
void await_members(ncclComm_t comm, Condition has_come) {
    for (int rank = 0; rank < comm->size; rank++)
        while (!has_come(comm->shared->members[rank])) usleep(5000);
}

ncclResult_t join(ncclComm_t *out, std::string name, int size, int rank) {
    int file = open((getenv("SIMULATED_GPU_DIR") + ("/" + name)).c_str(), O_RDWR | O_CREAT, 0600);
    if (size > kMostRanks || file < 0 || ftruncate(file, sizeof(Shared))) return ncclSystemError;
    auto *shared = (Shared *)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    ncclComm_t comm = new ncclComm{name, shared, rank, size};
    if (cudaMalloc(&comm->buffer, 1) || cudaEventCreate(&comm->last_launch)) return ncclUnhandledCudaError;
    shared->members[rank].pid = getpid();
    await_members(comm, [](Member &member) { return member.pid > 0; });
    std::thread(run_proxy, comm).detach();
    *out = comm;
    return ncclSuccess;
}

}  // namespace

extern "C" {

// Communicators. All of them block, whatever their configuration says.

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "nccl-%d-%.9f", getpid(), now());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *) {
    return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *) {
    Member &own = comm->shared->members[comm->rank];
    int split = own.splits, place = split % 2, size = 0, rank = 0;
    own.color[place] = color;
    own.key[place] = key;
    ++own.splits;
    await_members(comm, [=](Member &member) { return member.splits > split; });
    for (int other = 0; other < comm->size; other++) {
        Member &member = comm->shared->members[other];
        size += member.color[place] == color;
        rank += member.color[place] == color && std::pair(member.key[place], other) < std::pair(key, comm->rank);
    }
    *part = nullptr;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    return join(part, comm->name + "-" + std::to_string(split) + "." + std::to_string(color), size, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    return cudaEventSynchronize(comm->last_launch) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    if (std::lock_guard guard(comm->lock); comm->is_aborted.exchange(true)) return ncclSuccess;
    comm->has_launched.notify_one();
    cudaFree(comm->buffer);
    comm->shared->members[comm->rank].has_left = true;
    return ncclSuccess;
}

// All ranks of a host must call it, or it may hang.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ncclResult_t result = ncclCommFinalize(comm);
    ncclCommAbort(comm);
    await_members(comm, [](Member &member) { return member.has_left || kill(member.pid, 0); });
    return result;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = comm->error, ncclSuccess; }
ncclResult_t ncclCommRegister(const ncclComm_t, void *buffer, size_t, void **handle) {
    return *handle = buffer, ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void *) { return ncclSuccess; }
const char *ncclGetLastError(ncclComm_t) { return ""; }

// Groups.

ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    ncclResult_t result = ncclSuccess;
    if (--group_depth) return result;
    for (auto &[place, transfers] : grouped)
        result = result ? result : launch_kernel(place.first, place.second, transfers);
    grouped.clear();
    return result;
}

// Collectives.

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
                           cudaStream_t stream) {
    return collective(comm, stream, kAllReduce, count * size_of(type), for_all(in), only_for(comm->rank, out));
}

ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return collective(comm, stream, kReduce, count * size_of(type), only_for(root, in),
                      only_for(root, comm->rank == root ? out : nullptr));
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * size_of(type);
    return collective(comm, stream, kReduceScatter, bytes, in_parts(in, bytes), only_for(comm->rank, out));
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return collective(comm, stream, kBroadcast, count * size_of(type), for_all(comm->rank == root ? in : nullptr),
                      only_for(root, out));
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    size_t bytes = count * size_of(type);
    return collective(comm, stream, kAllGather, bytes, for_all(in), in_parts(out, bytes));
}

ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    size_t bytes = count * size_of(type);
    return collective(comm, stream, kAllToAll, bytes, in_parts(in, bytes), in_parts(out, bytes));
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    ncclGroupStart();
    add_send(comm, stream, kPeerToPeer, peer, from, count * size_of(type));
    return ncclGroupEnd();
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    ncclGroupStart();
    add_receive(comm, stream, kPeerToPeer, peer, to, count * size_of(type));
    return ncclGroupEnd();
}
}
