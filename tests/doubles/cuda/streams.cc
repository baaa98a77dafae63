// Streams, events, graphs and launches. As in CUDA, the runtime launches and waits through the driver's own functions.
#include "device.h"

struct Graph {
    bool capturing = true;
    unsigned long long id;
    std::vector<std::function<void(Queue&)>> nodes;
    std::vector<std::function<void()>> destructors;
};

// A stream or an event is part of a graph for as long as that is being captured.
struct Capturable {
    Graph* graph = nullptr;

    Graph* capture() const { return graph && graph->capturing ? graph : nullptr; }
};

struct Stream : Capturable {
    Queue queue;
};

struct Event : Capturable {
    std::shared_ptr<Mark> mark;
};

namespace {

constexpr int kNotReady = 600;
constexpr Nanos kSmallKernel = 5'000;

struct Dim3 {
    unsigned x, y, z;
};
// The runtime's and the driver's launch configurations both have the stream here.
struct LaunchConfig {
    char shape[32];
    Stream* stream;
};
using HostFunction = void (*)(void*);
struct HostNode {
    HostFunction function;
    void* data;
};

// What `<<<…>>>` hands to the launch that follows it.
struct CallConfiguration {
    Dim3 grid, block;
    size_t shared_bytes;
    Stream* stream;
};
thread_local CallConfiguration call_configuration;

// 0, 1 and 2 are the handles of the default streams.
Stream& resolve(Stream* stream) {
    static Stream& fallback = *new Stream;
    return reinterpret_cast<uintptr_t>(stream) > 2 ? *stream : fallback;
}

int launch_kernel(Stream* stream, void** arguments, void** extra) {
    note_launch();
    std::vector<Meeting> meetings = meetings_of_launch(extra);
    if (!meetings.empty() && !meetings[0].ring.passes.empty()) {
        // NCCL's arguments start with its communicator. From 2.22 they are one block, which `extra` points to.
        void* device_comm = *static_cast<void**>(extra ? extra[1] : arguments[0]);
        Work ring = play(meetings[0].ring, device_comm, meetings[0].abort_flag);
        // A ring carries no data, so the members of a collective that does meet afterwards.
        Work meeting = communicate(meetings);
        return launch(stream, meetings[0].sources ? [=](Nanos start) { return meeting(ring(start)); } : ring);
    }
    return launch(stream, meetings.empty() ? compute(kSmallKernel) : communicate(std::move(meetings)));
}

template <class T, class... Arguments>
int create(T** handle, Arguments... arguments) {
    *handle = new T{arguments...};
    return 0;
}

}  // namespace

int submit(Stream* stream, std::function<void(Queue&)> enqueue) {
    if (Graph* graph = resolve(stream).capture()) {
        graph->nodes.push_back(std::move(enqueue));
    } else {
        enqueue(resolve(stream).queue);
    }
    return 0;
}

int launch(Stream* stream, Work work) {
    return submit(stream, [work](Queue& queue) { queue.push(work); });
}

extern "C" {

int cuStreamSynchronize(Stream* stream) { return resolve(stream).queue.wait_until_idle(), 0; }
int cuCtxSynchronize() { return wait_for_all_queues(), 0; }

int cuEventSynchronize(Event* event) {
    if (std::shared_ptr<Mark> mark = event->mark) mark->wait_on_host();
    return 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, const void*, void** arguments, void** extra) {
    return launch_kernel(config->stream, arguments, extra);
}

int cuLaunchKernel(const void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream* stream,
                   void** arguments, void** extra) {
    return launch_kernel(stream, arguments, extra);
}

int double_cudaStreamCreate(Stream** stream) { return create(stream); }
int double_cudaStreamCreateWithFlags(Stream** stream, unsigned) { return create(stream); }
int double_cudaStreamCreateWithPriority(Stream** stream, unsigned, int) { return create(stream); }
int double_cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -3, 0; }
int double_cudaStreamGetId(Stream* stream, unsigned long long* id) { return *id = uintptr_t(stream), 0; }
int double_cudaStreamQuery(Stream* stream) { return resolve(stream).queue.is_idle() ? 0 : kNotReady; }
int double_cudaStreamSynchronize(Stream* stream) { return cuStreamSynchronize(stream); }
int double_cudaDeviceSynchronize() { return cuCtxSynchronize(); }

int double_cudaEventCreate(Event** event) { return create(event); }
int double_cudaEventCreateWithFlags(Event** event, unsigned) { return create(event); }
int double_cudaEventDestroy(Event* event) { return delete event, 0; }
int double_cudaEventQuery(Event* event) { return !event->mark || event->mark->is_reached ? 0 : kNotReady; }
int double_cudaEventSynchronize(Event* event) { return cuEventSynchronize(event); }

int double_cudaEventRecord(Event* event, Stream* handle) {
    Stream& stream = resolve(handle);
    event->graph = stream.capture();
    if (!event->graph) event->mark = stream.queue.mark();
    return 0;
}

int double_cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
    return double_cudaEventRecord(event, stream);
}

int double_cudaEventElapsedTime(float* milliseconds, Event* from, Event* to) {
    if (!from->mark->is_reached || !to->mark->is_reached) return kNotReady;
    *milliseconds = (to->mark->time - from->mark->time) / 1e6;
    return 0;
}

int double_cudaStreamWaitEvent(Stream* handle, Event* event, unsigned) {
    Stream& stream = resolve(handle);
    if (event->capture()) stream.graph = event->graph;
    // A graph's nodes are replayed on one stream, in the order of their capture.
    if (stream.capture()) return 0;
    // The event may be recorded again before the device gets here.
    std::shared_ptr<Mark> mark = event->mark;
    if (!mark || mark->is_reached) return 0;
    stream.queue.push([mark](Nanos start) {
        mark->wait_on_device();
        return std::max(start, mark->time);
    });
    return 0;
}

int double___cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, Stream* stream) {
    call_configuration = {grid, block, shared_bytes, stream};
    return 0;
}

int double___cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, Stream** stream) {
    *grid = call_configuration.grid;
    *block = call_configuration.block;
    *shared_bytes = call_configuration.shared_bytes;
    *stream = call_configuration.stream;
    return 0;
}

int double_cudaLaunchKernel(const void* kernel, Dim3, Dim3, void** arguments, size_t, Stream* stream) {
    return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
}

int double___cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments, size_t, Stream* stream) {
    return double_cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

int double_cudaLaunchKernelExC(const LaunchConfig* config, const void* kernel, void** arguments) {
    return cuLaunchKernelEx(config, kernel, arguments, nullptr);
}

int double_cudaLaunchHostFunc(Stream* stream, HostFunction function, void* data) {
    return submit(stream, [=](Queue& queue) { queue.push_instant([=] { function(data); }); });
}

int double_cudaStreamBeginCapture(Stream* stream, int) {
    static std::atomic<unsigned long long> captures;
    return create(&resolve(stream).graph, true, ++captures);
}

int double_cudaStreamEndCapture(Stream* stream, Graph** graph) {
    *graph = resolve(stream).graph;
    (*graph)->capturing = false;
    return 0;
}

int double_cudaStreamIsCapturing(Stream* stream, int* status) {
    return *status = resolve(stream).capture() != nullptr, 0;
}

int double_cudaStreamGetCaptureInfo_v3(Stream* stream, int* status, unsigned long long* id, Graph** graph,
                                       void* const** nodes, const void** edges, size_t* count) {
    static void* const last_node = new char;
    Graph* capture = resolve(stream).capture();
    *status = capture != nullptr;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture;
    if (nodes) *nodes = &last_node;
    if (edges) *edges = nullptr;
    if (count) *count = capture != nullptr;
    return 0;
}

int double_cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, unsigned long long* id, Graph** graph,
                                       void* const** nodes, size_t* count) {
    return double_cudaStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, nullptr, count);
}

#if CUDA_DOUBLE_VERSION >= 13000
int double_cudaStreamGetCaptureInfo(Stream* stream, int* status, unsigned long long* id, Graph** graph,
                                    void* const** nodes, const void** edges, size_t* count) {
    return double_cudaStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, edges, count);
}
#endif

int double_cudaGraphAddHostNode(void**, Graph* graph, const void*, size_t, const HostNode* node) {
    graph->nodes.push_back([node = *node](Queue& queue) { queue.push_instant([node] { node.function(node.data); }); });
    return 0;
}

int double_cudaUserObjectCreate(HostNode** object, void* data, HostFunction destroy, unsigned, unsigned) {
    return create(object, destroy, data);
}

int double_cudaGraphRetainUserObject(Graph* graph, HostNode* object, unsigned, unsigned) {
    graph->destructors.push_back([object] { object->function(object->data); });
    return 0;
}

// A graph is its own executable form.
int double_cudaGraphLaunch(Graph* graph, Stream* stream) {
    for (auto& node : graph->nodes) node(resolve(stream).queue);
    return 0;
}

// Streams may still point to the graph, so it is emptied rather than freed.
int double_cudaGraphDestroy(Graph* graph) {
    for (auto& destroy : graph->destructors) destroy();
    *graph = Graph{false, graph->id};
    return 0;
}
}
