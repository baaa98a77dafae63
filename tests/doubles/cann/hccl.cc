// HCCL for the CANN double. The ranks of a communicator wait for each other, and move no data.
//
// A meeting is a file, to which each rank adds a byte as it comes. Its name has the call's number and arguments, so
// ranks that disagree never meet.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "double.h"

using std::string, std::to_string;

namespace {

struct Comm {
    // The same on all its ranks.
    string name;
    uint32_t rank, size;
    // By who takes part: all, or a sender and its receiver.
    std::map<string, int> meetings;
};

struct Meeting {
    string path;
    uint32_t size;
};

std::atomic<bool> is_asynchronous;
std::mutex device_lock;
// What the device has yet to finish, oldest first.
std::deque<Meeting> device_queue;

void attend(const Meeting& meeting) {
    int file = open(meeting.path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (write(file, "x", 1) != 1) abort();
    while (lseek(file, 0, SEEK_END) < meeting.size) usleep(1000);
    close(file);
}

bool is_device_idle() {
    std::lock_guard held(device_lock);
    return device_queue.empty();
}

Meeting oldest_meeting() {
    std::lock_guard held(device_lock);
    return device_queue.front();
}

void run_device() {
    for (;;) {
        while (is_device_idle()) usleep(1000);
        attend(oldest_meeting());
        std::lock_guard held(device_lock);
        device_queue.pop_front();
    }
}

int wait_for_device() {
    while (!is_device_idle()) usleep(1000);
    return 0;
}

void meet(Comm& comm, const string& who, uint32_t size, const string& what) {
    Meeting meeting{in_job_folder("meeting-" + comm.name + who + "-" + to_string(comm.meetings[who]++) + what), size};
    if (!is_asynchronous) return attend(meeting);
    std::lock_guard held(device_lock);
    device_queue.push_back(meeting);
}

int answer(const char* name, uint64_t count, int type, int op, int root, void* stream) {
    log("{\"call\":\"%s\",\"count\":%lu,\"type\":%d,\"op\":%d,\"root\":%d,\"stream\":%lu}\n", name, count, type, op, root,
        reinterpret_cast<uintptr_t>(stream));
    return 0;
}

int collective(const char* name, Comm* comm, uint64_t count, int type, int op, int root, void* stream) {
    meet(*comm, "", comm->size, name + to_string(count));
    return answer(name, count, type, op, root, stream);
}

int transfer(const char* name, Comm* comm, uint32_t from, uint32_t to, uint64_t count, int type, void* stream) {
    meet(*comm, "-" + to_string(from) + "to" + to_string(to), 2, "");
    return answer(name, count, type, -1, -1, stream);
}

uint32_t world_size() { return atoi(getenv("WORLD_SIZE")); }

}  // namespace

// From now on a collective returns at once, as on a device, and the host waits when it synchronizes. Until then it
// blocks its caller, as it does when the device's queue is full.
API void doubleAsynchronous() {
    if (!is_asynchronous.exchange(true)) std::thread(run_device).detach();
}

API int aclrtSynchronizeDevice() { return wait_for_device(); }
API int aclrtSynchronizeDeviceWithTimeout() { return wait_for_device(); }
API int aclrtSynchronizeStream() { return wait_for_device(); }
API int aclrtSynchronizeStreamWithTimeout() { return wait_for_device(); }

// The graph that is being replayed has a collective in it.
API int aclmdlRICaptureTaskUpdateBegin(void*, void*) {
    static Comm graph{"graph", 0, world_size(), {}};
    return meet(graph, "", graph.size, ""), 0;
}

API int HcclGetRootInfo(char* info) {
    static std::atomic<int> count;
    return strcpy(info, (to_string(getpid()) + "." + to_string(count++)).c_str()), 0;
}
API int HcclCommInitRootInfo(uint32_t size, const char* info, uint32_t rank, Comm** comm) {
    return *comm = new Comm{info, rank, size, {}}, 0;
}
API int HcclCommInitRootInfoConfig(uint32_t size, const char* info, uint32_t rank, const void*, Comm** comm) {
    return *comm = new Comm{info, rank, size, {}}, 0;
}
API int HcclCommInitClusterInfoConfig(const char*, uint32_t rank, const void*, Comm** comm) {
    log("{\"call\":\"HcclCommInitClusterInfoConfig\"}\n");
    return *comm = new Comm{"table", rank, world_size(), {}}, 0;
}
API int HcclCreateSubCommConfig(Comm**, uint32_t size, const uint32_t* ranks, uint64_t id, uint32_t rank, const void*, Comm** comm) {
    string name = to_string(id);
    for (uint32_t index = 0; index < size; index++) name += "." + to_string(ranks[index]);
    log("{\"call\":\"HcclCreateSubCommConfig\"}\n");
    return *comm = new Comm{name, rank, size, {}}, 0;
}

API int HcclAllReduce(void*, void*, uint64_t count, int type, int op, Comm* comm, void* stream) {
    return collective("HcclAllReduce", comm, count, type, op, -1, stream);
}
API int HcclBroadcast(void*, uint64_t count, int type, uint32_t root, Comm* comm, void* stream) {
    return collective("HcclBroadcast", comm, count, type, -1, root, stream);
}
API int HcclAllGather(void*, void*, uint64_t count, int type, Comm* comm, void* stream) {
    return collective("HcclAllGather", comm, count, type, -1, -1, stream);
}
API int HcclSend(void*, uint64_t count, int type, uint32_t peer, Comm* comm, void* stream) {
    return transfer("HcclSend", comm, comm->rank, peer, count, type, stream);
}
API int HcclRecv(void*, uint64_t count, int type, uint32_t peer, Comm* comm, void* stream) {
    return transfer("HcclRecv", comm, peer, comm->rank, count, type, stream);
}
// It waits for no one, so that one process can stand for any rank.
API int HcclAlltoAllV(void*, const uint64_t* counts, void*, int type, void*, void*, void*, int, void*, void* stream) {
    return answer("HcclAlltoAllV", counts[0], type, -1, -1, stream);
}
