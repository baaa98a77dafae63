// Device memory, which is host memory that is not touched until it must be.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>

#include "device.h"

namespace {

// As cudaMemoryType has them.
enum Kind { kPageable, kPinned, kDevice };
enum Direction { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice, kInferred };

const size_t kPage = getpagesize();
// Tensors are larger than this, and what a program reads back from its device is smaller.
constexpr size_t kLarge = 256 << 10;
constexpr size_t kDeviceBytes = size_t(40) << 30;

struct Allocation {
    size_t size;
    Kind kind;
};

std::mutex& mutex = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;
volatile bool are_frees_jammed;
thread_local int current_device;
// Under NCCL_PROGRESS_COUNTERS=1, the block that NCCL keeps copying to the host.
constexpr size_t kProgressBytes = 768;
std::atomic<uint64_t*> progress_block;

void remember(const void* pointer, Allocation allocation) {
    std::lock_guard lock(mutex);
    allocations[static_cast<const char*>(pointer)] = allocation;
}

size_t forget(const void* pointer) {
    std::lock_guard lock(mutex);
    auto entry = allocations.extract(static_cast<const char*>(pointer));
    return entry ? entry.mapped().size : 0;
}

Kind kind_of(const void* pointer) {
    std::lock_guard lock(mutex);
    auto after = allocations.upper_bound(static_cast<const char*>(pointer));
    if (after == allocations.begin()) return kPageable;
    auto& [start, allocation] = *--after;
    return pointer < start + allocation.size ? allocation.kind : kPageable;
}

int allocate(void** pointer, size_t size, Kind kind) {
    constexpr int kOutOfMemory = 2;
    *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return kOutOfMemory;
    remember(*pointer, {size, kind});
    return 0;
}

// Work that is still queued may use the memory, so it stays mapped and only its pages go.
int release(void* pointer) {
    while (are_frees_jammed) pause();
    size_t size = forget(pointer);
    if (size >= kLarge) madvise(pointer, size, MADV_DONTNEED);
    return 0;
}

// NCCL clears half a gigabyte for each communicator, and the pages of a large fill are best left untouched.
void fill(void* pointer, int value, size_t size) {
    bool is_large = value == 0 && size >= kLarge && reinterpret_cast<uintptr_t>(pointer) % kPage == 0;
    size_t dropped = is_large ? size - size % kPage : 0;
    if (dropped && madvise(pointer, dropped, MADV_DONTNEED) != 0) dropped = 0;
    memset(static_cast<char*>(pointer) + dropped, value, size - dropped);
}

int enqueue(Stream* stream, std::function<void()> action) {
    return submit(stream, [action](Queue& queue) { queue.push_instant(action); });
}

struct PointerAttributes {
    int kind, device;
    const void *on_device, *on_host;
};

}  // namespace

void note_collective() {
    if (uint64_t* block = progress_block) ++*block;
}

extern "C" {

void doubleJamFrees() { are_frees_jammed = true; }

int cuCtxGetDevice(int* device) { return *device = current_device, 0; }

// A copy to pageable memory returns only when it is done, and so when all before it is.
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
    enqueue(stream, [=] { memmove(to, from, size); });
    if (kind_of(to) != kPageable) return 0;
    return submit(stream, [](Queue& queue) { queue.wait_until_idle(); });
}

int double_cudaSetDevice(int device) { return current_device = device, 0; }
int double_cudaGetDevice(int* device) { return *device = current_device, 0; }

int double_cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, kDevice); }
int double_cudaMallocAsync(void** pointer, size_t size, Stream*) { return allocate(pointer, size, kDevice); }
int double_cudaMallocFromPoolAsync(void** pointer, size_t size, void*, Stream*) { return allocate(pointer, size, kDevice); }
int double_cudaMallocHost(void** pointer, size_t size) { return allocate(pointer, size, kPinned); }
int double_cudaFree(void* pointer) { return release(pointer); }
int double_cudaFreeHost(void* pointer) { return release(pointer); }
int double_cudaFreeAsync(void* pointer, Stream*) { return release(pointer); }
int double_cudaMemPoolCreate(void** pool, const void*) { return *pool = new char, 0; }
int double_cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kDeviceBytes, 0; }

int double_cudaHostAlloc(void** pointer, size_t size, unsigned) {
    int result = allocate(pointer, size, kPinned);
    note_host_allocation(*pointer, size);
    return result;
}

int double_cudaHostRegister(void* pointer, size_t size, unsigned) { return remember(pointer, {size, kPinned}), 0; }
int double_cudaHostUnregister(void* pointer) { return forget(pointer), 0; }
int double_cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) { return *on_device = on_host, 0; }

int double_cudaMemcpyAsync(void* to, const void* from, size_t size, int direction, Stream* stream) {
    if (direction == kDeviceToHost && size == kProgressBytes && getenv("NCCL_PROGRESS_COUNTERS")) {
        progress_block = static_cast<uint64_t*>(const_cast<void*>(from));
    }
    if (kind_of(from) == kPageable) {
        // The caller may reuse its buffer at once.
        auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
        return enqueue(stream, [=] { memcpy(to, staged->data(), size); });
    }
    if (direction == kDeviceToHost || kind_of(to) == kPageable) return cuMemcpyDtoHAsync_v2(to, from, size, stream);
    if (size >= kLarge && kind_of(from) == kDevice) return launch(stream, compute(size / 1000));
    return enqueue(stream, [=] { memmove(to, from, size); });
}

int double_cudaMemcpy(void* to, const void* from, size_t size, int direction) {
    double_cudaMemcpyAsync(to, from, size, direction, nullptr);
    return submit(nullptr, [](Queue& queue) { queue.wait_until_idle(); });
}

int double_cudaMemsetAsync(void* pointer, int value, size_t size, Stream* stream) {
    return enqueue(stream, [=] { fill(pointer, value, size); });
}

int double_cudaMemset(void* pointer, int value, size_t size) { return fill(pointer, value, size), 0; }

int double_cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
    Kind kind = kind_of(pointer);
    *attributes = {kind, current_device, kind == kPageable ? nullptr : pointer, kind == kDevice ? nullptr : pointer};
    return 0;
}
}
