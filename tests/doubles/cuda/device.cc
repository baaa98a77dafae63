#include "device.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <thread>

#include "futex.h"

namespace {

constexpr uint32_t kQueueDepth = 1024;

std::atomic<bool> do_waits_spin, is_stopped;
std::atomic<int> slowness{1};
std::atomic<Nanos> waited;

// The queues that have had work. They are never destroyed, since their threads outlive main.
std::mutex& queues_mutex = *new std::mutex;
std::vector<Queue*>& queues = *new std::vector<Queue*>;

// One turn of a host's wait for `word` to change.
void wait_on_host(const std::atomic<uint32_t>& word, uint32_t seen) {
    Nanos start = now();
    if (do_waits_spin) {
        for (int turn = 0; turn < 20'000 && word == seen; turn++) {}
        sched_yield();
    } else {
        futex_wait(word, seen);
    }
    waited += now() - start;
}

}  // namespace

Nanos now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

void sleep_until(Nanos end) {
    timespec time{end / 1'000'000'000, end % 1'000'000'000};
    while (now() < end) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr);
}

void Mark::wait_on_host() const {
    while (!is_reached) ::wait_on_host(is_reached, 0);
}

void Mark::wait_on_device() const {
    while (!is_reached) futex_wait(is_reached, 0);
}

void Queue::push(Work work) {
    wait_until_finished(pushed_ + 1 - kQueueDepth);
    std::lock_guard lock(mutex_);
    if (!has_thread_) {
        has_thread_ = true;
        std::lock_guard all(queues_mutex);
        queues.push_back(this);
        std::thread(&Queue::drain, this).detach();
    }
    bool was_idle = entries_.empty();
    entries_.push_back({now(), std::move(work)});
    pushed_++;
    if (was_idle) futex_wake(pushed_);
}

void Queue::push_instant(std::function<void()> action) {
    if (is_idle() && !is_stopped) return action();
    push([action](Nanos start) { return action(), start; });
}

std::shared_ptr<Mark> Queue::mark() {
    auto mark = std::make_shared<Mark>();
    Work reach = [mark](Nanos start) {
        mark->time = start;
        mark->is_reached = 1;
        futex_wake(mark->is_reached);
        return start;
    };
    if (is_idle() && !is_stopped) {
        mark->time = now();
        mark->is_reached = 1;
    } else {
        push(reach);
    }
    return mark;
}

void Queue::wait_until_idle() { wait_until_finished(pushed_); }

void Queue::wait_until_finished(uint32_t count) {
    // The counts wrap around.
    auto is_behind = [count](uint32_t finished) { return static_cast<int32_t>(finished - count) < 0; };
    if (!is_behind(finished_)) return;
    sleeping_hosts_++;
    for (uint32_t seen = finished_; is_behind(seen); seen = finished_) wait_on_host(finished_, seen);
    sleeping_hosts_--;
}

void Queue::drain() {
    pthread_setname_np(pthread_self(), "cuda-stream");
    Nanos clock = 0;
    while (true) {
        while (is_idle()) futex_wait(pushed_, finished_);
        while (is_stopped) pause();
        std::unique_lock lock(mutex_);
        Entry entry = std::move(entries_.front());
        entries_.pop_front();
        lock.unlock();
        clock = entry.work(std::max(clock, entry.enqueued));
        sleep_until(clock);
        finished_++;
        if (sleeping_hosts_ > 0) futex_wake(finished_);
    }
}

void wait_for_all_queues() {
    std::unique_lock lock(queues_mutex);
    std::vector<Queue*> all = queues;
    lock.unlock();
    for (Queue* queue : all) queue->wait_until_idle();
}

Work compute(Nanos duration) {
    return [duration](Nanos start) { return start + duration * slowness; };
}

void doubleSpin(int spins) { do_waits_spin = spins; }
void doubleSlowDevice(int times) { slowness = times; }
void doubleStopDevice() { is_stopped = true; }
int64_t doubleWaitedNanos() { return waited; }
