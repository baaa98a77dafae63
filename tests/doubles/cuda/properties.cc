// What the runtime and the driver say about the machine: eight A100s, under the CUDA that the build names.
#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "device.h"

namespace {

constexpr int kVersion = CUDA_DOUBLE_VERSION;
constexpr int kNotSupported = 801;

int unsupported() { return kNotSupported; }

int attribute(int which) {
    switch (which) {
        case 1: return 1024;      // threads of a block
        case 5: return INT_MAX;   // blocks of a grid, along x
        case 8: return 49152;     // shared memory of a block
        case 10: return 32;       // warp size
        case 12: return 65536;    // registers of a block
        case 16: return 108;      // multiprocessors
        case 75: return 8;        // compute capability, major
        case 81: return 167936;   // shared memory of a multiprocessor
        case 97: return 166912;   // shared memory of a block, on request
        default: return 0;
    }
}

struct DeviceProperties {
    char name[256];
    char unused[104];
    int major, minor;
    char alignments[20];
    int multiprocessors;
};

}  // namespace

extern "C" {

// $CUDA_VISIBLE_DEVICES may list the first few devices.
int double_cudaGetDeviceCount(int* count) {
    note_first_use();
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = visible ? 1 + std::count(visible, visible + strlen(visible), ',') : kDevices;
    return 0;
}

int double_cudaDriverGetVersion(int* version) { return *version = kVersion, 0; }
int double_cudaRuntimeGetVersion(int* version) { return *version = kVersion, 0; }
int double_cudaDeviceGetAttribute(int* value, int which, int) { return *value = attribute(which), 0; }
int double_cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, 0; }
int double_cudaGetFuncBySymbol(const void** function, const void* symbol) { return *function = symbol, 0; }
const char* double_cudaGetErrorString(int) { return "error in the CUDA double"; }

int double_cudaGetDeviceProperties_v2(DeviceProperties* properties, int) {
    *properties = {"CUDA double", {}, attribute(75), 0, {}, attribute(16)};
    return 0;
}

// CUDA 13 has another layout under this name.
#if CUDA_DOUBLE_VERSION < 13000
int double_cudaGetDeviceProperties(DeviceProperties* properties, int device) {
    return double_cudaGetDeviceProperties_v2(properties, device);
}
#endif

// Device n is on bus n + 1, as in topology.xml.
int double_cudaDeviceGetPCIBusId(char* id, int size, int device) { return snprintf(id, size, "0000:%02x:00.0", device + 1), 0; }
int double_cudaDeviceGetByPCIBusId(int* device, const char* id) {
    unsigned bus = 1;
    sscanf(id, "%*x:%x", &bus);
    return *device = bus - 1, 0;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = kVersion, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetUuid(char* uuid, int device) { return snprintf(uuid, 16, "double-%08d", device), 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = attribute(which), 0; }
int cuGetErrorString(int error, const char** text) { return *text = double_cudaGetErrorString(error), 0; }
int cuCtxGetCurrent(const void** context) { return *context = &kVersion, 0; }
int cuCtxSetCurrent(void*) { return 0; }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, 0; }

int cuGetProcAddress(const char* name, void** function, int, uint64_t) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void*>(unsupported);
    return 0;
}

int double_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, uint64_t flags, int* status) {
    if (status) *status = 0;
    return cuGetProcAddress(name, function, version, flags);
}

int double_cudaGetDriverEntryPoint(const char* name, void** function, uint64_t flags, int* status) {
    return double_cudaGetDriverEntryPointByVersion(name, function, kVersion, flags, status);
}
}
