// What PyTorch asks about the device and its kernels, in the layouts of CUDA's own headers.
#include <cuda_runtime_api.h>

#include <cstring>

extern "C" {

int double_cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "CUDA double");
    properties->major = 8;
    properties->totalGlobalMem = size_t(40) << 30;
    properties->multiProcessorCount = 108;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->maxBlocksPerMultiProcessor = 32;
    properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
    properties->sharedMemPerBlock = 49152;
    properties->sharedMemPerBlockOptin = 166912;
    for (int axis = 0; axis < 3; axis++) {
        properties->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
        properties->maxGridSize[axis] = axis < 1 ? INT_MAX : 65535;
    }
    return 0;
}

int double_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    attributes->sharedSizeBytes = attributes->localSizeBytes = 0;
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = 80;
    return 0;
}

int double_cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 4, 0; }
int double___cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, 0; }
const char* double_cudaGetErrorName(int) { return "cudaErrorInTheDouble"; }

// Triton and Inductor load the kernels that they compile through the driver, and launch them as any other.
int cuModuleLoad(void** module, const char*) { return *module = new char, 0; }
int cuModuleLoadData(void** module, const void*) { return *module = new char, 0; }
int cuModuleGetFunction(void** function, void* module, const char*) { return *function = module, 0; }
int cuModuleUnload(void*) { return 0; }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuFuncSetCacheConfig(void*, int) { return 0; }

int cuFuncGetAttribute(int* value, int which, void*) {
    enum { kThreadsOfABlock = 0, kRegisters = 4 };
    return *value = which == kThreadsOfABlock ? 1024 : which == kRegisters ? 32 : 0, 0;
}

// They ask only for a pointer's address on the device.
int cuPointerGetAttribute(void** answer, int, void* pointer) { return *answer = pointer, 0; }

// Triton links to these, and needs none of them for an A100.
int cuCtxGetLimit() { return cudaErrorNotSupported; }
int cuCtxSetLimit() { return cudaErrorNotSupported; }
int cuDevicePrimaryCtxRetain() { return cudaErrorNotSupported; }
int cuStreamIsCapturing() { return cudaErrorNotSupported; }
}
