// Plays the device's part on NCCL's network connections, so that proxy steps finish: there is always a step to send,
// and always room to receive one. The layout is that of NCCL 2.27 and 2.28.
#include <unistd.h>

#include <mutex>
#include <thread>
#include <vector>

#include "device.h"

namespace {

struct Connection {
    alignas(4096) volatile uint64_t head;
    alignas(4096) volatile uint64_t tail;
    alignas(128) struct {
        int mode, offset;
        volatile ssize_t size;
        void* pointer;
    } steps[8];
};

std::mutex mutex;
std::vector<Connection*> connections;

}  // namespace

void note_host_allocation(void* pointer, size_t size) {
    // A connection's two pages come after its buffers. NCCL's other large allocations are powers of two.
    if (size < (1 << 20) || (size & (size - 1)) == 0) return;
    std::lock_guard lock(mutex);
    connections.push_back(reinterpret_cast<Connection*>(static_cast<char*>(pointer) + size) - 1);
}

void doublePump(size_t bytes) {
    std::thread([bytes] {
        while (usleep(200) == 0) {
            std::lock_guard lock(mutex);
            for (Connection* connection : connections) {
                connection->head = connection->tail = uint64_t(1) << 40;
                for (auto& step : connection->steps) step.size = step.size == -1 ? bytes : step.size;
            }
        }
    }).detach();
}
