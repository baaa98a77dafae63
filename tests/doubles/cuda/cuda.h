// A CUDA double: enough of the runtime, the driver and NVML for the real libnccl to run on a machine with no GPU.
//
// Memory is host memory and kernels compute nothing. They do run in order and wait for their peers, so a stream
// synchronise blocks until every rank has launched its side, as it does on a device.
#pragma once

#include <cstddef>
#include <cstdint>

struct Stream;
struct Graph;

// The n-th kernel that names `key` ends once each of `parties` (one bit a member) has started its own n-th.
struct Meeting {
    uint64_t communicator;
    uint64_t key;
    int member;
    uint32_t parties;
};

constexpr int kDevices = 8;

extern "C" {
// libnccl links the CUDA runtime statically. This overwrites the start of each of those functions, in this process's
// memory alone, with a jump to the double's. NCCL's own code and the file stay as they are.
void doubleRedirectRuntime(void* library);
// The double cannot read a kernel's arguments, so the caller says whom the next launch will wait for.
void doubleExpect(Meeting meeting);
// Drops expectations that no launch took up.
void doubleForget();
// Lets this communicator's kernels end without their peers, as NCCL's abort flag does.
void doubleAbort(uint64_t communicator);
// From now on, freeing memory never returns, as when the device is stuck.
void doubleJamFrees();
// From now on, every network connection always has a step of this size to send.
void doublePump(size_t bytes);
// Ends the running Kineto trace, and starts one at this path unless it is empty.
void doubleProfile(const char* path);

int cudaSetDevice(int device);
int cudaMalloc(void** pointer, size_t size);
int cudaStreamCreateWithFlags(Stream** stream, unsigned flags);
int cudaStreamSynchronize(Stream* stream);
int cudaDeviceSynchronize();
int cudaStreamBeginCapture(Stream* stream, int mode);
int cudaStreamEndCapture(Stream* stream, Graph** graph);
int cudaGraphLaunch(Graph* graph, Stream* stream);
int cudaGraphDestroy(Graph* graph);
}
