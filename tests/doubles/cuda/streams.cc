// Streams, events, graphs and launches.
#include <algorithm>
#include <atomic>
#include <functional>

#include "device.h"

struct Graph {
    bool capturing = true;
    unsigned long long id;
    std::vector<std::function<void(Stream*)>> nodes;
    std::vector<std::function<void()>> destructors;
};

// A stream, like an event, is a point in the device's launch order, or in a capture.
struct Stream {
    Ticket ticket = 0;
    Graph* graph = nullptr;

    Graph* capture() const { return graph && graph->capturing ? graph : nullptr; }
};
using Event = Stream;

namespace {

constexpr int kNotReady = 600;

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

// 0, 1 and 2 are the handles of the default streams.
Stream& resolve(Stream* stream) {
    static Stream fallback;
    return reinterpret_cast<uintptr_t>(stream) > 2 ? *stream : fallback;
}

int submit(Stream* stream, std::function<void(Stream*)> work) {
    if (Graph* graph = resolve(stream).capture()) {
        graph->nodes.push_back(std::move(work));
    } else {
        work(stream);
    }
    return 0;
}

int launch(Stream* stream) {
    note_launch();
    return submit(stream, [kernel = take_expected()](Stream* on) { resolve(on).ticket = device_launch(kernel); });
}

template <class T, class... Arguments>
int create(T** handle, Arguments... arguments) {
    *handle = new T{arguments...};
    return 0;
}

}  // namespace

extern "C" {

int cudaStreamCreateWithFlags(Stream** stream, unsigned) { return create(stream); }
int cudaStreamCreateWithPriority(Stream** stream, unsigned, int) { return create(stream); }
int cudaStreamGetId(Stream* stream, unsigned long long* id) { return *id = reinterpret_cast<uintptr_t>(stream), 0; }
int cudaStreamQuery(Stream* stream) { return device_has_finished(resolve(stream).ticket) ? 0 : kNotReady; }
int cudaStreamSynchronize(Stream* stream) { return device_wait(resolve(stream).ticket), 0; }
int cudaDeviceSynchronize() { return device_wait(device_last_ticket()), 0; }

int cudaEventCreate(Event** event) { return create(event); }
int cudaEventCreateWithFlags(Event** event, unsigned) { return create(event); }
int cudaEventDestroy(Event* event) { return delete event, 0; }
int cudaEventRecord(Event* event, Stream* stream) { return *event = resolve(stream), 0; }
int cudaEventQuery(Event* event) { return device_has_finished(event->ticket) ? 0 : kNotReady; }
int cudaEventSynchronize(Event* event) { return device_wait(event->ticket), 0; }

int cudaStreamWaitEvent(Stream* handle, Event* event, unsigned) {
    Stream& stream = resolve(handle);
    stream.ticket = std::max(stream.ticket, event->ticket);
    if (event->capture()) stream.graph = event->graph;
    return 0;
}

int cudaLaunchKernel(const void*, Dim3, Dim3, void**, size_t, Stream* stream) { return launch(stream); }
int cudaLaunchKernelExC(const LaunchConfig* config, const void*, void**) { return launch(config->stream); }
int cuLaunchKernelEx(const LaunchConfig* config, void*, void**, void**) { return launch(config->stream); }
int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream* stream) {
    return launch(stream);
}
int cudaLaunchHostFunc(Stream* stream, HostFunction function, void* data) {
    return submit(stream, [=](Stream*) { function(data); });
}

int cudaStreamBeginCapture(Stream* stream, int) {
    static std::atomic<unsigned long long> captures;
    return create(&resolve(stream).graph, true, ++captures);
}

int cudaStreamEndCapture(Stream* stream, Graph** graph) {
    *graph = resolve(stream).graph;
    (*graph)->capturing = false;
    return 0;
}

int cudaStreamIsCapturing(Stream* stream, int* status) { return *status = resolve(stream).capture() != nullptr, 0; }

int cudaStreamGetCaptureInfo_v3(Stream* stream, int* status, unsigned long long* id, Graph** graph, void* const** nodes,
                                const void** edges, size_t* count) {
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

int cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, unsigned long long* id, Graph** graph, void* const** nodes,
                                size_t* count) {
    return cudaStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, nullptr, count);
}

int cudaGraphAddHostNode(void**, Graph* graph, const void*, size_t, const HostNode* node) {
    graph->nodes.push_back([node = *node](Stream*) { node.function(node.data); });
    return 0;
}

int cudaUserObjectCreate(HostNode** object, void* data, HostFunction destroy, unsigned, unsigned) {
    return create(object, destroy, data);
}

int cudaGraphRetainUserObject(Graph* graph, HostNode* object, unsigned, unsigned) {
    graph->destructors.push_back([object] { object->function(object->data); });
    return 0;
}

// A graph is its own executable form.
int cudaGraphLaunch(Graph* graph, Stream* stream) {
    for (auto& node : graph->nodes) node(stream);
    return 0;
}

// Streams may still point to the graph, so it is emptied rather than freed.
int cudaGraphDestroy(Graph* graph) {
    for (auto& destroy : graph->destructors) destroy();
    *graph = Graph{false, graph->id};
    return 0;
}
}
