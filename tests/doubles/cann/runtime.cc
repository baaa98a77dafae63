// A CANN double: enough of ACL and the runtime for the real torch_npu to run with no device. Memory is host
// memory and operators compute nothing. Every other function that torch_npu names is generated, and returns 0.
//
// Each launch and collective is a line of $WORKLOAD_DIR/cann.jsonl, which is the answer key.
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_set>

#include "double.h"
#include "msprof.h"

namespace {

constexpr int kNoContext = 107002;
thread_local int current_device = -1;
thread_local const char* current_operator = "";
std::atomic<bool> is_stalled;
std::atomic<int> launch_micros;

int make(void** handle) { return *handle = new char[64](), 0; }

}  // namespace

// While this is set, a launch blocks, as it does on a device whose queue is stuck.
API void doubleStall(int stalled) { is_stalled = stalled; }

// From now on, a launch takes this long.
API void doubleSlowLaunches(int micros) { launch_micros = micros; }

// For workloads/ascend.py, which cannot call C++.
API void doubleClearNames(std::unordered_set<std::string>* names) { names->clear(); }

API const char* aclrtGetSocName() { return "Ascend910B1"; }
API size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
API int aclGetCompileopt(int, char* value, size_t) { return strcpy(value, "disable"), 0; }
API int aclrtGetDeviceCount(uint32_t* count) { return *count = 4, 0; }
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
