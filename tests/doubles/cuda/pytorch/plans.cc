// Tells which collective a kernel is, from the plan that NCCL launches it with.
#include <dlfcn.h>

#include <cstdlib>

#include "../device.h"
// Generated from the library's DWARF.
#include "nccl_layout.h"

namespace {

// As ncclFunc_t has them.
enum Function { kBroadcast = 0, kAllGather = 2, kSend = 6 };

template <class T>
T field(const char* object, size_t offset) {
    return *reinterpret_cast<const T*>(object + offset);
}

const char* pointer(const char* object, size_t offset) { return field<const char*>(object, offset); }

size_t element_bytes(int type) {
    constexpr size_t kBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return kBytes[type];
}

Meeting on_communicator(const char* comm) {
    uint32_t everyone = (1u << field<int>(comm, ncclComm_nRanks)) - 1;
    auto* abort_flag = field<const volatile uint32_t*>(comm, ncclComm_abortFlagDev);
    return {field<uint64_t>(comm, ncclComm_commHash), field<int>(comm, ncclComm_rank), everyone, abort_flag};
}

Meeting collective(const char* comm, const char* task) {
    Meeting meeting = on_communicator(comm);
    int function = field<int>(task, ncclTaskColl_func);
    meeting.bytes = field<size_t>(task, ncclTaskColl_count) * element_bytes(field<int>(task, ncclTaskColl_datatype));
    // On a real device such a mismatch hangs, or else corrupts the data.
    meeting.signature = meeting.bytes << 8 | function;
    meeting.input = pointer(task, ncclTaskColl_sendbuff);
    meeting.output = field<void*>(task, ncclTaskColl_recvbuff);
    if (function == kBroadcast) meeting.sources = 1u << field<int>(task, ncclTaskColl_root);
    if (function == kAllGather) meeting.sources = meeting.parties;
    return meeting;
}

#ifdef ncclKernelPlan_bcastTaskQueue
// Newer releases keep broadcasts in a queue of their own, and count them in bytes.
Meeting broadcast(const char* comm, const char* task) {
    Meeting meeting = on_communicator(comm);
    meeting.bytes = field<size_t>(task, ncclTaskBcast_count);
    meeting.signature = meeting.bytes << 8 | kBroadcast;
    meeting.input = pointer(task, ncclTaskBcast_sendbuff);
    meeting.output = field<void*>(task, ncclTaskBcast_recvbuff);
    meeting.sources = 1u << field<int>(task, ncclTaskBcast_root);
    return meeting;
}
#endif

Meeting transfer(const char* comm, const char* task) {
    Meeting meeting = on_communicator(comm);
    int peer = field<int>(task, ncclTaskP2p_root);
    bool is_send = field<int>(task, ncclTaskP2p_func) == kSend;
    int from = is_send ? meeting.member : peer;
    int to = is_send ? peer : meeting.member;
    meeting.key += 1 + from * kDevices + to;
    meeting.parties = 1u << from | 1u << to;
    meeting.bytes = field<size_t>(task, ncclTaskP2p_bytes);
    return meeting;
}

// A job that is held to rings, with each rank on a host of its own, has them played.
bool plays_rings() { return getenv("NCCL_ALGO") && getenv("NCCL_HOSTID"); }

// From what NCCL is about to hand its proxy.
Ring ring_of(const char* comm, const char* plan) {
    // As ncclPattern_t has them.
    enum Pattern { kRing, kRingTwice, kChainFromRoot };
    int rank = field<int>(comm, ncclComm_rank), ranks = field<int>(comm, ncclComm_nRanks);
    Ring ring{{}, {sizeof_ncclDevChannel, sizeof_ncclConnFifo, ncclConnFifo_size}, 1, 100};
    for (const char* op = pointer(plan, ncclKernelPlan_proxyOpQueue); op; op = pointer(op, ncclProxyOp_enqNext)) {
        int pattern = field<uint8_t>(op, ncclProxyOp_pattern), root = field<int>(op, ncclProxyOp_root);
        RingPass pass{field<uint8_t>(op, ncclProxyOp_channelId), true, true, field<int>(op, ncclProxyOp_nsteps)};
        pass.slice_steps = field<uint8_t>(op, ncclProxyOp_sliceSteps);
        pass.chunk_steps = field<uint8_t>(op, ncclProxyOp_chunkSteps);
        if (pattern == kChainFromRoot) {
            pass.receives = rank != root;
            pass.sends = (rank + 1) % ranks != root;
        } else {
            pass.loop_steps = (pattern == kRingTwice ? 2 : 1) * (ranks - 1) * pass.chunk_steps;
        }
        ring.passes.push_back(pass);
    }
    return ring;
}

}  // namespace

// PyTorch has loaded NCCL by the time that it first asks about devices, and has not called it.
void note_first_use() {
    static std::once_flag once;
    std::call_once(once, [] {
        doubleRedirectRuntime(dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD));
        const char* bytes = getenv("CUDA_DOUBLE_PUMP");
        if (bytes && !getenv("NCCL_ALGO")) doublePump(atol(bytes));
    });
}

// Only NCCL passes `extra`, and its fourth entry points into the plan.
std::vector<Meeting> meetings_of_launch(void** extra) {
    std::vector<Meeting> meetings;
    if (!extra) return meetings;
    const char* plan = static_cast<const char*>(extra[3]) - ncclKernelPlan_kernelArgsSize;
    const char* comm = pointer(plan, ncclKernelPlan_comm);
    for (const char* task = pointer(plan, ncclKernelPlan_collTaskQueue); task; task = pointer(task, ncclTaskColl_next)) {
        meetings.push_back(collective(comm, task));
    }
#ifdef ncclKernelPlan_bcastTaskQueue
    for (const char* task = pointer(plan, ncclKernelPlan_bcastTaskQueue); task; task = pointer(task, ncclTaskBcast_next)) {
        meetings.push_back(broadcast(comm, task));
    }
#endif
    if (plays_rings() && !meetings.empty()) meetings[0].ring = ring_of(comm, plan);
    for (const char* task = pointer(plan, ncclKernelPlan_p2pTaskQueue); task; task = pointer(task, ncclTaskP2p_next)) {
        meetings.push_back(transfer(comm, task));
    }
    return meetings;
}
