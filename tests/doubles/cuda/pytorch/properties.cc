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
}
