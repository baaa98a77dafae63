// A CUDA double: enough of the runtime, the driver and NVML for the real libnccl and PyTorch to run with no GPU.
//
// Memory is host memory and kernels compute nothing, but the timing is a device's. The host runs ahead until a stream's
// queue is full, and a collective's kernel ends only when every member has reached it.
//
// libcuda.so.1 holds all of it. It has the runtime's `cudaX` under the name `double_cudaX`, and a generated libcudart
// forwards to those. So NCCL's private copy of the runtime reaches the device without passing a probe on libcudart.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

struct Stream;
struct Graph;

// One channel's part of a collective that is played on NCCL's own connections.
struct RingPass {
    int channel;
    bool receives, sends;
    // On each connection.
    long steps;
    int slice_steps, chunk_steps;
    // Each loop of so many steps starts with a chunk that is only sent, and ends with one that is only received. A chain
    // has no loops, and passes on what it gets.
    long loop_steps;
};

// The bytes of an ncclDevChannel and of an ncclConnFifo, and the place of the size in the latter.
struct RingLayout {
    size_t channel, slot, size_in_slot;
};

struct Ring {
    std::vector<RingPass> passes;
    RingLayout layout = {};
    // What really crosses a socket of each slice, and how long the device takes over one.
    int64_t slice_bytes = 0;
    int slice_micros = 0;
    // It is told how long the kernel took from its first step.
    void (*finished)(int64_t nanos) = [](int64_t) {};
};

// The n-th kernel that names `key` ends once each of `parties` (one bit a member) has started its own n-th.
struct Meeting {
    uint64_t key;
    int member;
    uint32_t parties;
    // Once this is nonzero, the kernel ends without its peers.
    const volatile uint32_t* abort_flag;
    // Members that differ in this wait for good.
    uint64_t signature = 0;
    size_t bytes = 0;
    // Small messages arrive: each member of `sources` gives `bytes`, which `output` gets in the order of the members.
    uint32_t sources = 0;
    const void* input = nullptr;
    void* output = nullptr;
    // If it has any pass, the kernel plays that first.
    Ring ring = {};
};

constexpr int kDevices = 8;

extern "C" {
// libnccl links the CUDA runtime statically. This overwrites the start of each of those functions, in this process's
// memory alone, with a jump to the double's. NCCL's own code and the file stay as they are.
void doubleRedirectRuntime(void* library);
// Says whom this thread's next launch will wait for. PyTorch cannot say so, and there the double reads NCCL's plan instead.
void doubleExpect(Meeting meeting);
// The same for a job that has one communicator, and no C++ to make a meeting with.
void doubleExpectWorld(int member, uint32_t parties);
// Drops expectations that no launch took up.
void doubleForget();
// Whether a host that waits for the device spins, as a real one does by default, or sleeps.
void doubleSpin(int spins);
// How long this process's threads have waited for the device, in all.
int64_t doubleWaitedNanos();
// From now on, this process's kernels take this many times as long.
void doubleSlowDevice(int times);
// From now on, this process's device starts nothing.
void doubleStopDevice();
// From now on, each ring starts this long after the work before it has ended.
void doubleStartRingsLate(int64_t nanos);
// This process's device stops for good, after so many more slices of rings.
void doubleStopInRing(long slices);
// From now on, freeing memory never returns, as when the device is stuck.
void doubleJamFrees();
// From now on, every network connection always has a step of this size to send.
void doublePump(size_t bytes);
// Ends the running Kineto trace, and starts one at this path unless it is empty.
void doubleProfile(const char* path);
}
