// The device: a bounded queue for each stream, which a thread of its own works through.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda.h"

// Of CLOCK_MONOTONIC.
using Nanos = int64_t;

// Hidden, since a workload may have functions of these names.
[[gnu::visibility("hidden")]] Nanos now();
[[gnu::visibility("hidden")]] void sleep_until(Nanos end);

// Does a piece of work that starts at the given time, and returns when it ends. Work starts when it was enqueued or
// when the work before it ended, whichever is later, so the device's time does not drift when its thread runs late.
using Work = std::function<Nanos(Nanos start)>;

// A place in a queue, as an event records it.
struct Mark {
    std::atomic<uint32_t> is_reached{0};
    Nanos time = 0;

    void wait_on_host() const;
    void wait_on_device() const;
};

class Queue {
  public:
    // Blocks while the queue is full.
    void push(Work work);
    // For work that takes no time and waits for nothing. An idle device does it before this returns.
    void push_instant(std::function<void()> action);
    // The place after all the work so far.
    std::shared_ptr<Mark> mark();
    void wait_until_idle();
    bool is_idle() const { return finished_ == pushed_; }

  private:
    struct Entry {
        Nanos enqueued;
        Work work;
    };

    [[noreturn]] void drain();
    void wait_until_finished(uint32_t count);

    std::mutex mutex_;
    std::deque<Entry> entries_;
    std::atomic<uint32_t> pushed_{0}, finished_{0}, sleeping_hosts_{0};
    bool has_thread_ = false;
};

void wait_for_all_queues();
// Work that keeps a healthy device busy for this long.
Work compute(Nanos duration);
// Work that ends when all these meetings have.
Work communicate(std::vector<Meeting> meetings);

// Work that takes the device's part in a ring on the connections of this communicator.
Work play(Ring ring, void* device_comm, const volatile uint32_t* abort_flag);

// What the files of the double tell each other.
int launch(Stream* stream, Work work);
int submit(Stream* stream, std::function<void(Queue&)> enqueue);
std::vector<Meeting> meetings_of_launch(void** extra);
void note_first_use();
void note_launch();
void note_collective();
void note_host_allocation(void* pointer, size_t size);
