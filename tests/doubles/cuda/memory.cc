// Device memory, which is host memory.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "device.h"

namespace {

const size_t kPage = getpagesize();
volatile bool are_frees_jammed;
thread_local int current_device;

// NCCL clears half a gigabyte for each communicator, and the pages of a large fill are best left untouched.
int fill(void* pointer, int value, size_t size) {
    bool large = value == 0 && size >= 64 * kPage && reinterpret_cast<uintptr_t>(pointer) % kPage == 0;
    size_t dropped = large ? size - size % kPage : 0;
    if (dropped && madvise(pointer, dropped, MADV_DONTNEED) != 0) dropped = 0;
    memset(static_cast<char*>(pointer) + dropped, value, size - dropped);
    return 0;
}

struct PointerAttributes {
    int type, device;
    const void *on_device, *on_host;
};

}  // namespace

extern "C" {

int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }

// A page before the allocation holds its size.
int cudaMalloc(void** pointer, size_t size) {
    constexpr int kOutOfMemory = 2;
    void* base = mmap(nullptr, kPage + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return kOutOfMemory;
    *static_cast<size_t*>(base) = kPage + size;
    *pointer = static_cast<char*>(base) + kPage;
    return 0;
}

void doubleJamFrees() { are_frees_jammed = true; }

int cudaFree(void* pointer) {
    while (are_frees_jammed) pause();
    if (!pointer) return 0;
    void* base = static_cast<char*>(pointer) - kPage;
    return munmap(base, *static_cast<size_t*>(base));
}

int cudaHostAlloc(void** pointer, size_t size, unsigned) {
    int result = cudaMalloc(pointer, size);
    note_host_allocation(*pointer, size);
    return result;
}
int cudaMallocHost(void** pointer, size_t size) { return cudaMalloc(pointer, size); }
int cudaMallocAsync(void** pointer, size_t size, Stream*) { return cudaMalloc(pointer, size); }
int cudaMallocFromPoolAsync(void** pointer, size_t size, void*, Stream*) { return cudaMalloc(pointer, size); }
int cudaFreeHost(void* pointer) { return cudaFree(pointer); }
int cudaFreeAsync(void* pointer, Stream*) { return cudaFree(pointer); }
int cudaMemPoolCreate(void** pool, const void*) { return *pool = new char, 0; }
int cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) { return *on_device = on_host, 0; }

int cudaMemcpy(void* to, const void* from, size_t size, int) { return memmove(to, from, size), 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size, int, Stream*) { return memmove(to, from, size), 0; }
int cudaMemset(void* pointer, int value, size_t size) { return fill(pointer, value, size); }
int cudaMemsetAsync(void* pointer, int value, size_t size, Stream*) { return fill(pointer, value, size); }

int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
    constexpr int kDeviceMemory = 2;
    *attributes = {kDeviceMemory, current_device, pointer, nullptr};
    return 0;
}
}
