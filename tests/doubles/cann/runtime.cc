// A CANN double: enough of ACL, the runtime and HCCL for the real torch_npu to run with no device. Memory is host
// memory and operators compute nothing. Every other function that torch_npu names is generated, and returns 0.
//
// An allreduce blocks its caller until every rank has come. Each launch and collective is a line of $WORKLOAD_DIR/cann.jsonl, which is the answer key.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "msprof.h"

#define API extern "C" __attribute__((noipa))

namespace {

constexpr int kNoContext = 107002;
thread_local int current_device = -1;
thread_local const char* current_operator = "";
std::atomic<bool> is_stalled;
std::atomic<int> launch_micros;

template <class... Arguments>
void log(const char* format, Arguments... arguments) {
    static FILE* file = fopen((std::string(getenv("WORKLOAD_DIR")) + "/cann.jsonl").c_str(), "a");
    fprintf(file, format, arguments...);
    fflush(file);
}

int make(void** handle) { return *handle = new char[64](), 0; }

// Returns once every rank of the job has come here as often. Each adds a byte to the meeting's file.
void meet() {
    static std::atomic<int> meetings;
    std::string path = std::string(getenv("WORKLOAD_DIR")) + "/meeting-" + std::to_string(meetings++);
    int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (write(file, "x", 1) != 1) abort();
    while (lseek(file, 0, SEEK_END) < atoi(getenv("WORLD_SIZE"))) usleep(1000);
    close(file);
}

int collective(const char* name, uint64_t count, int type, int op, int root, void* stream) {
    log("{\"call\":\"%s\",\"count\":%lu,\"type\":%d,\"op\":%d,\"root\":%d,\"stream\":%lu}\n", name, count, type, op, root,
        reinterpret_cast<uintptr_t>(stream));
    return 0;
}

}  // namespace

// While this is set, a launch blocks, as it does on a device whose queue is stuck.
API void doubleStall(int stalled) { is_stalled = stalled; }

// From now on, a launch takes this long.
API void doubleSlowLaunches(int micros) { launch_micros = micros; }

API const char* aclrtGetSocName() { return "Ascend910B1"; }
API size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
API int aclGetCompileopt(int, char* value, size_t) { return strcpy(value, "disable"), 0; }
API int aclrtGetDeviceCount(uint32_t* count) { return *count = 2, 0; }
API int aclrtSetDevice(int device) { return current_device = device, 0; }
API int aclrtGetDevice(int* device) { return current_device < 0 ? kNoContext : (*device = current_device, 0); }
API int aclrtGetCurrentContext(intptr_t* context) { return *context = 0x100 + current_device, 0; }
API int aclrtSetCurrentContext(intptr_t context) { return current_device = context - 0x100, 0; }
API int aclrtCreateStream(void** stream) { return make(stream); }
API int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) { return make(stream); }
API int aclrtCreateEventWithFlag(void** event, uint32_t) { return make(event); }
API int aclrtCreateEventExWithFlag(void** event, uint32_t) { return make(event); }
API int aclrtQueryEventStatus(void*, int* status) { return *status = 1, 0; }
API int aclrtQueryEventWaitStatus(void*, int* status) { return *status = 0, 0; }
API int aclrtStreamQuery(void*, int* status) { return *status = 0, 0; }
API int aclmdlRICaptureGetInfo(void*, int* status, void**) { return *status = 0, 0; }
API int aclrtGetMemInfo(int, size_t* free, size_t* total) { return *free = *total = size_t(1) << 34, 0; }
API int aclrtMalloc(void** pointer, size_t size, int) { return *pointer = calloc(1, size), 0; }
API int aclrtMallocAlign32(void** pointer, size_t size, int) { return aclrtMalloc(pointer, size, 0); }
API int aclrtMallocHost(void** pointer, size_t size) { return aclrtMalloc(pointer, size, 0); }
API int aclrtMallocHostWithCfg(void** pointer, size_t size, void*) { return aclrtMalloc(pointer, size, 0); }
API int aclrtMemcpy(void* to, size_t, const void* from, size_t size, int) { return memmove(to, from, size), 0; }
API int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t size, int, void*) { return memmove(to, from, size), 0; }
API int aclrtMemcpyAsyncWithCondition(void* to, size_t, const void* from, size_t size, int, void*) { return memmove(to, from, size), 0; }

API int rtKernelLaunch(const void*, uint32_t blocks, void*, uint32_t, void*, void* stream) {
    while (is_stalled) usleep(1000);
    if (launch_micros) usleep(launch_micros);
    log("{\"call\":\"launch\",\"operator\":\"%s\",\"tid\":%d,\"blocks\":%u,\"stream\":%lu}\n", current_operator, gettid(), blocks,
        reinterpret_cast<uintptr_t>(stream));
    note_launch(current_operator, current_device);
    return 0;
}

API int aclrtLaunchKernel(void* function, uint32_t blocks, void* arguments, size_t size, void* stream) {
    int result = rtKernelLaunch(function, blocks, arguments, size, nullptr, stream);
    return current_operator = "", result;
}

// The first phase of each operator returns 0 and leaves the size of its workspace at 0.
#define OPERATOR(name) \
    API int name##GetWorkspaceSize() { return 0; } \
    API int name(void*, uint64_t, void*, void* stream) { \
        current_operator = #name; \
        return aclrtLaunchKernel(nullptr, 8, nullptr, 0, stream); \
    }
OPERATOR(aclnnAdd)
OPERATOR(aclnnAdds)
OPERATOR(aclnnMul)
OPERATOR(aclnnMm)
OPERATOR(aclnnMatmul)
OPERATOR(aclnnRelu)
OPERATOR(aclnnInplaceAdd)
OPERATOR(aclnnInplaceOne)
OPERATOR(aclnnInplaceZero)
OPERATOR(aclnnInplaceCopy)
OPERATOR(aclnnThresholdBackward)

#define CREATOR(name) API void* name() { return &is_stalled; }
CREATOR(aclCreateTensor)
CREATOR(aclCreateScalar)
CREATOR(aclCreateIntArray)
CREATOR(aclCreateTensorList)
CREATOR(aclCreateTensorDesc)
CREATOR(aclCreateDataBuffer)

// The graph that is being replayed has a collective in it.
API int aclmdlRICaptureTaskUpdateBegin(void*, void*) { return meet(), 0; }

API int HcclCommInitRootInfo(uint32_t, const void*, uint32_t, void** comm) { return make(comm); }
API int HcclCommInitRootInfoConfig(uint32_t, const void*, uint32_t, const void*, void** comm) { return make(comm); }
API int HcclAllReduce(void*, void*, uint64_t count, int type, int op, void*, void* stream) {
    meet();
    return collective("HcclAllReduce", count, type, op, -1, stream);
}
API int HcclBroadcast(void*, uint64_t count, int type, uint32_t root, void*, void* stream) {
    return collective("HcclBroadcast", count, type, -1, root, stream);
}
API int HcclAlltoAllV(void*, const uint64_t* counts, void*, int type, void*, void*, void*, int, void*, void* stream) {
    return collective("HcclAlltoAllV", counts[0], type, -1, -1, stream);
}
