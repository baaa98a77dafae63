// NVML for the same eight devices, with no links between them. A device's handle is its bus number.
#include <stdint.h>
#include <stdio.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, DEVICES = 8 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char* nvmlErrorString(int error) { return "error in the NVML double"; }

int nvmlDeviceGetCount(unsigned* count) { return *count = DEVICES, SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = DEVICES, SUCCESS; }
int nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t* device) { return *device = index + 1, SUCCESS; }
int nvmlDeviceGetIndex(uintptr_t device, unsigned* index) { return *index = device - 1, SUCCESS; }
int nvmlDeviceGetName(uintptr_t device, char* name, unsigned size) { return snprintf(name, size, "double"), SUCCESS; }

int nvmlDeviceGetHandleByPciBusId(const char* id, uintptr_t* device) {
    unsigned bus = 1;
    sscanf(id, "%*x:%x", &bus);
    return *device = bus, SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int* major, int* minor) {
    return *major = 8, *minor = 0, SUCCESS;
}

int nvmlDeviceGetP2PStatus(uintptr_t from, uintptr_t to, int capability, int* status) {
    enum { STATUS_NOT_SUPPORTED = 5 };
    return *status = STATUS_NOT_SUPPORTED, SUCCESS;
}

int nvmlDeviceGetFieldValues(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkCapability(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkState(void) { return NOT_SUPPORTED; }
