#include "device.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace {

// What the devices of one job share, through the file $CUDA_DOUBLE_FABRIC.
struct Fabric {
    static constexpr size_t kSlots = 4096;
    struct Slot {
        std::atomic<uint64_t> key;
        std::atomic<uint64_t> arrivals[kDevices];
    };
    std::atomic<uint32_t> changes;
    Slot slots[kSlots];

    Slot& slot(uint64_t key) {
        for (size_t i = key;; i++) {
            Slot& slot = slots[i % kSlots];
            uint64_t found = 0;
            if (slot.key.compare_exchange_strong(found, key) || found == key) return slot;
        }
    }
    void notify() {
        changes++;
        syscall(SYS_futex, &changes, FUTEX_WAKE, INT_MAX);
    }
    template <class Condition>
    void wait(Condition holds) {
        for (uint32_t seen = changes; !holds(); seen = changes) syscall(SYS_futex, &changes, FUTEX_WAIT, seen, nullptr);
    }
};

Fabric& fabric() {
    static Fabric* shared = [] {
        const char* path = getenv("CUDA_DOUBLE_FABRIC");
        int fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
        if (fd < 0 || ftruncate(fd, sizeof(Fabric)) != 0) {
            perror("cannot open $CUDA_DOUBLE_FABRIC");
            abort();
        }
        return static_cast<Fabric*>(mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    }();
    return *shared;
}

struct Device {
    std::mutex mutex;
    std::condition_variable has_work, progressed;
    Kernel expected;
    std::deque<Kernel> queue;
    Ticket launched = 0, finished = 0;
    std::set<uint64_t> aborted;
};
// Never destroyed: its thread outlives main.
Device& device = *new Device;

bool is_aborted(const Meeting& meeting) {
    std::lock_guard lock(device.mutex);
    return device.aborted.count(meeting.communicator);
}

void execute(const Kernel& kernel) {
    // The calls of a group proceed together, so the kernel arrives everywhere before it waits anywhere.
    std::vector<uint64_t> turns;
    for (const Meeting& meeting : kernel) turns.push_back(++fabric().slot(meeting.key).arrivals[meeting.member]);
    fabric().notify();
    for (size_t i = 0; i < kernel.size(); i++) {
        Fabric::Slot& slot = fabric().slot(kernel[i].key);
        for (int party = 0; party < kDevices; party++) {
            if (!(kernel[i].parties >> party & 1)) continue;
            fabric().wait([&] { return slot.arrivals[party] >= turns[i] || is_aborted(kernel[i]); });
        }
    }
}

[[noreturn]] void run_device() {
    pthread_setname_np(pthread_self(), "cuda-device");
    std::unique_lock lock(device.mutex);
    while (true) {
        device.has_work.wait(lock, [] { return !device.queue.empty(); });
        Kernel kernel = std::move(device.queue.front());
        device.queue.pop_front();
        lock.unlock();
        execute(kernel);
        lock.lock();
        device.finished++;
        device.progressed.notify_all();
    }
}

}  // namespace

Kernel take_expected() {
    std::lock_guard lock(device.mutex);
    return std::exchange(device.expected, {});
}

Ticket device_launch(const Kernel& kernel) {
    std::lock_guard lock(device.mutex);
    if (device.launched == 0) std::thread(run_device).detach();
    device.queue.push_back(kernel);
    device.has_work.notify_one();
    return ++device.launched;
}

bool device_has_finished(Ticket ticket) {
    std::lock_guard lock(device.mutex);
    return device.finished >= ticket;
}

void device_wait(Ticket ticket) {
    std::unique_lock lock(device.mutex);
    device.progressed.wait(lock, [&] { return device.finished >= ticket; });
}

Ticket device_last_ticket() {
    std::lock_guard lock(device.mutex);
    return device.launched;
}

void doubleExpect(Meeting meeting) {
    std::lock_guard lock(device.mutex);
    device.expected.push_back(meeting);
}

void doubleForget() { take_expected(); }

void doubleAbort(uint64_t communicator) {
    {
        std::lock_guard lock(device.mutex);
        device.aborted.insert(communicator);
    }
    fabric().notify();
}
