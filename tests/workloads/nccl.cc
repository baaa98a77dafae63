// One rank of a job on the real libnccl and the CUDA double. See script.h for the common verbs.
//
//   load path=LIBRARY                       dlopen NCCL; later communicators use this copy
//   init [comm=world] [form=config|scalable]
//   init_all devices=N                      make the communicators d0, d1 and so on, each with a stream of its name
//   split comm=NEW color=N [key=N] [from=world]
//   shrink comm=NEW exclude=RANK [from=world]
//   finalize, destroy, abort [comm=]
//   allreduce, allgather, reduce_scatter, broadcast, bcast, reduce, alltoall, gather, scatter, send, recv
//       [comm=world] [count=1024] [dtype=Float] [op=sum] [root=0] [peer=0] [stream=main] [config] [fails]
//   group_start, group_end
//   sync, capture_begin, capture_end, replay, graph_destroy [stream=main]
//   jam [frees]                             make the next kernel, or freeing memory, never end
//   pump bytes=N                            finish the steps of network connections
//   ring [comm=world] [loops=1] [slice_us=1000] [slice_bytes=16384]
//                                           an allreduce that the device plays on NCCL's connections, and logs as `kernel`
//   device [late_ms=N] [stop] [stop_after=SLICES]
//   link [drop] [bytes_a_second=N]          lose all that comes over the rings' sockets, or pace what goes out
//   cut                                     shut this process's TCP connections down, as a dead link would
//   await_error [comm=]                     poll for an asynchronous error, as a watchdog does
//   profile [path=FILE]                     start or end a Kineto trace of the launches
//
// A call that fails ends the process, unless it has the word `fails`.
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/tcp.h>
#include <netinet/in.h>

#include "../doubles/cuda/cuda.h"
#include "script.h"

extern "C" {
int cudaSetDevice(int device);
int cudaMalloc(void** pointer, size_t size);
int cudaStreamCreateWithFlags(Stream** stream, unsigned flags);
int cudaStreamSynchronize(Stream* stream);
int cudaStreamBeginCapture(Stream* stream, int mode);
int cudaStreamEndCapture(Stream* stream, Graph** graph);
int cudaGraphLaunch(Graph* graph, Stream* stream);
int cudaGraphDestroy(Graph* graph);
}

namespace {

const int world_rank = std::stoi(env("RANK", "0"));
const int world_size = std::stoi(env("WORLD_SIZE", "1"));

struct Comm {
    void* library = nullptr;
    void* handle = nullptr;
    string label;
    int rank = 0, size = 0;
    std::map<string, long> calls;
    // Never freed, since a kernel may read it after the communicator has gone.
    uint32_t* abort_flag = new uint32_t(0);

    uint64_t key(const string& channel = "") const { return std::hash<string>()(label + channel); }
};

struct Lane {
    Stream* stream = nullptr;
    Graph* graph = nullptr;
    bool capturing = false;
};

struct UniqueId {
    char bytes[128];
};

// NCCL takes the fields that a configuration's version knows, and fills in the rest. This is the form of 2.17.
struct Config {
    size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef, version = 21700;
    int blocking = 1, cluster_size = INT32_MIN, min_ctas = INT32_MIN, max_ctas = INT32_MIN;
    const char* net_name = nullptr;
};

void* newest_library;
void* buffer;
int group_depth;
std::map<string, Comm> comms;
std::map<string, Lane> lanes;

template <class... Arguments>
auto function(void* library, const string& name) {
    void* address = library ? dlsym(library, name.c_str()) : nullptr;
    if (!address) fail(name + " is not loaded");
    return reinterpret_cast<int (*)(Arguments...)>(address);
}

template <class... Arguments>
void call(void* library, const string& name, Arguments... arguments) {
    if (int result = function<Arguments...>(library, name)(arguments...)) fail(name + " returned " + to_string(result));
}

template <class... Arguments>
void logged_call(const Comm& comm, const string& name, Arguments... arguments) {
    int64_t start = now();
    call(comm.library, name, arguments...);
    script.log(name, start, comm.label, Fields().add("result", 0));
}

Comm& comm_of(const Words& words, const char* key = "comm") { return comms[words.text(key, "world")]; }

Lane& lane_of(const Words& words) {
    Lane& lane = lanes[words.text("stream", "main")];
    if (!lane.stream) cudaStreamCreateWithFlags(&lane.stream, 0);
    return lane;
}

void ask_identity(Comm& comm) {
    if (!comm.handle) return;
    call(comm.library, "ncclCommUserRank", comm.handle, &comm.rank);
    call(comm.library, "ncclCommCount", comm.handle, &comm.size);
}

// Each creation gets a label of its own, also when a name is used again.
string new_label(const Words& words) {
    static std::map<string, int> uses;
    string name = words.text("comm", "world");
    return uses[name]++ ? name + "#" + to_string(uses[name]) : name;
}

void init(const Words& words) {
    Comm& comm = comm_of(words) = Comm{newest_library, nullptr, new_label(words)};
    UniqueId id;
    if (world_rank == 0) {
        call(comm.library, "ncclGetUniqueId", &id);
        publish("id-" + comm.label, &id, sizeof id);
    }
    collect("id-" + comm.label, &id, sizeof id);
    Config config;
    if (words.text("form") == "config") {
        logged_call(comm, "ncclCommInitRankConfig", &comm.handle, world_size, id, world_rank, &config);
    } else if (words.text("form") == "scalable") {
        logged_call(comm, "ncclCommInitRankScalable", &comm.handle, world_size, world_rank, 1, &id, &config);
    } else {
        logged_call(comm, "ncclCommInitRank", &comm.handle, world_size, id, world_rank);
    }
    ask_identity(comm);
}

void init_all(const Words& words) {
    std::vector<void*> handles(words.number("devices"));
    call(newest_library, "ncclCommInitAll", handles.data(), int(handles.size()), nullptr);
    for (size_t device = 0; device < handles.size(); device++) {
        string name = "d" + to_string(device);
        ask_identity(comms[name] = Comm{newest_library, handles[device], "all"});
        cudaStreamCreateWithFlags(&lanes[name].stream, 0);
    }
}

void cut_connections() {
    for (int fd = 0; fd < 1024; fd++) {
        sockaddr peer;
        socklen_t size = sizeof peer;
        if (getpeername(fd, &peer, &size) == 0 && peer.sa_family == AF_INET) shutdown(fd, SHUT_RDWR);
    }
}

// The sockets of a ring that has run are those that have carried far more than any message of NCCL's own.
void impair_links(const Words& words) {
    constexpr uint64_t kMuch = 64 << 10;
    sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    sock_fprog filter{1, &drop};
    unsigned rate = words.number("bytes_a_second");
    int impaired = 0;
    for (int fd = 0; fd < 1024; fd++) {
        tcp_info info;
        socklen_t size = sizeof info;
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) continue;
        if (words.has("drop") && info.tcpi_bytes_received > kMuch) {
            impaired += setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) == 0;
        }
        if (rate && info.tcpi_bytes_acked > kMuch) {
            impaired += setsockopt(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate) == 0;
        }
    }
    if (impaired == 0) fail("no ring has used a socket");
}

void impair_device(const Words& words) {
    doubleStartRingsLate(words.number("late_ms") * 1'000'000);
    if (words.has("stop")) doubleStopDevice();
    if (words.has("stop_after")) doubleStopInRing(words.number("stop_after"));
}

void await_error(const Comm& comm) {
    for (int error = 0; !error; usleep(1000)) call(comm.library, "ncclCommGetAsyncError", comm.handle, &error);
}

void split_comm(const Words& words) {
    Comm& parent = comm_of(words, "from");
    int color = words.number("color"), key = words.number("key", parent.rank);
    Comm& comm = comm_of(words) = Comm{parent.library, nullptr, parent.label + "/" + new_label(words) + to_string(color)};
    logged_call(comm, "ncclCommSplit", parent.handle, color, key, &comm.handle, nullptr);
    ask_identity(comm);
}

void shrink(const Words& words) {
    Comm& parent = comm_of(words, "from");
    int excluded = words.number("exclude");
    Comm& comm = comm_of(words) = Comm{parent.library, nullptr, parent.label + "/" + new_label(words)};
    logged_call(comm, "ncclCommShrink", parent.handle, &excluded, 1, &comm.handle, nullptr, 0);
    ask_identity(comm);
}

// How many times `count` a rank gives or gets.
enum Share { kNothing, kOne, kAll, kAllAtRoot };
enum Trait { kReduces = 1, kRooted = 2, kPeer = 4, kOneBuffer = 8, kCounted = 16 };

struct Collective {
    const char *symbol, *type;
    Share in, out;
    int traits;
};

const std::map<string, Collective> kCollectives = {
    {"allreduce", {"ncclAllReduce", "allreduce", kOne, kOne, kReduces | kCounted}},
    {"allgather", {"ncclAllGather", "allgather", kOne, kAll, kCounted}},
    {"reduce_scatter", {"ncclReduceScatter", "reduce_scatter", kAll, kOne, kReduces | kCounted}},
    {"broadcast", {"ncclBroadcast", "broadcast", kOne, kOne, kRooted | kCounted}},
    {"bcast", {"ncclBcast", "broadcast", kOne, kOne, kRooted | kCounted | kOneBuffer}},
    {"reduce", {"ncclReduce", "reduce", kOne, kOne, kReduces | kRooted | kCounted}},
    {"alltoall", {"ncclAlltoAll", "alltoall", kAll, kAll, 0}},
    {"gather", {"ncclGather", "gather", kOne, kAllAtRoot, kRooted}},
    {"scatter", {"ncclScatter", "scatter", kAllAtRoot, kOne, kRooted}},
    {"send", {"ncclSend", "send", kOne, kNothing, kPeer | kOneBuffer}},
    {"recv", {"ncclRecv", "recv", kNothing, kOne, kPeer | kOneBuffer}},
};
const std::map<string, int> kTypes = {{"Char", 0}, {"Byte", 1},  {"Int", 2},    {"Long", 4},
                                      {"Half", 6}, {"Float", 7}, {"Double", 8}, {"BFloat16", 9}};
const std::map<string, int> kOps = {{"sum", 0}, {"prod", 1}, {"max", 2}, {"min", 3}, {"avg", 4}};

Meeting meeting_of(const Collective& kind, const Comm& comm, int peer) {
    if (!(kind.traits & kPeer)) return {comm.key(), comm.rank, (1u << comm.size) - 1, comm.abort_flag};
    int from = kind.in == kOne ? comm.rank : peer, to = comm.rank + peer - from;
    return {comm.key(to_string(from) + ">" + to_string(to)), comm.rank, 1u << from | 1u << to, comm.abort_flag};
}

Fields describe(const Collective& kind, const Comm& comm, const Words& words) {
    long count = words.number("count", 1024), root = words.number("root");
    Fields args;
    args.add("Collective name", kind.type).add("dtype", words.text("dtype", "Float"));
    args.add("Rank", comm.rank).add("Group size", comm.size);
    for (auto [key, share] : {std::pair{"In msg nelems", kind.in}, {"Out msg nelems", kind.out}}) {
        if (share == kOne) args.add(key, count);
        if (share == kAll || (share == kAllAtRoot && comm.rank == root)) args.add(key, count * comm.size);
    }
    if (kind.traits & kReduces) args.add("Reduce op", words.text("op", "sum"));
    if (kind.traits & kRooted) args.add("Root", root);
    if (kind.traits & kPeer) args.add(kind.in == kOne ? "Dst Rank" : "Src Rank", words.number("peer"));
    return args;
}

Action collective(const Collective& kind, const Words& words, Ring ring = {}) {
    Comm& comm = comm_of(words);
    Lane& lane = lane_of(words);
    string symbol = string(kind.symbol) + (words.has("config") ? "Config" : "");
    long count = words.number("count", 1024), peer = words.number("peer");
    bool fails = words.has("fails");

    // Every parameter is an integer or a pointer, so one signature serves; the zero after the stream is a null config.
    std::vector<long> arguments(kind.traits & kOneBuffer ? 1 : 2, reinterpret_cast<long>(buffer));
    arguments.insert(arguments.end(), {count, words.choice("dtype", "Float", kTypes)});
    if (kind.traits & kReduces) arguments.push_back(words.choice("op", "sum", kOps));
    if (kind.traits & (kRooted | kPeer)) arguments.push_back(kind.traits & kPeer ? peer : words.number("root"));
    size_t comm_at = arguments.size();
    arguments.insert(arguments.end(), {0, reinterpret_cast<long>(lane.stream)});
    arguments.resize(9);

    int (*entry)(long, long, long, long, long, long, long, long, long) = nullptr;
    return [=, &kind, &comm, &lane, &calls = comm.calls, a = arguments]() mutable {
        if (!entry) entry = function<long, long, long, long, long, long, long, long, long>(comm.library, symbol);
        bool launches = comm.size > 1 && count > 0 && !fails;
        Meeting meeting = launches ? meeting_of(kind, comm, peer) : Meeting{};
        meeting.ring = ring;
        if (launches) doubleExpect(meeting);
        a[comm_at] = reinterpret_cast<long>(comm.handle);
        int64_t start = script.logging ? now() : 0;
        int result = entry(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
        if ((result != 0) != fails) fail(symbol + " returned " + to_string(result));
        if (launches && group_depth == 0) doubleForget();
        long seq = launches && kind.traits & kCounted && !lane.capturing ? calls[kind.type]++ : -1;
        if (!script.logging) return;

        Fields args = describe(kind, comm, words);
        args.add("Stream handle", reinterpret_cast<long>(lane.stream)).add("result", result);
        if (seq >= 0) args.add("Seq", seq);
        script.log(symbol == "ncclBcast" ? "ncclBroadcast" : symbol, start, comm.label, args);
    };
}

Action ring_allreduce(Words words) {
    Comm& comm = comm_of(words);
    // As NCCL cuts it up, with two channels and a buffer of 1 MiB.
    constexpr int kChannels = 2, kSliceSteps = 2, kChunkSteps = 4, kChunkBytes = 512 << 10;
    long loops = words.number("loops", 1), loop_steps = 2 * (comm.size - 1) * kChunkSteps;
    Ring ring{{}, {}, words.number("slice_bytes", 16384), int(words.number("slice_us", 1000))};
    for (int channel = 0; channel < kChannels; channel++) {
        ring.passes.push_back({channel, true, true, loops * loop_steps, kSliceSteps, kChunkSteps, loop_steps});
    }
    int version = 0;
    call(comm.library, "ncclGetVersion", &version);
    ring.layout = version >= 23200 ? RingLayout{400, 32, 16} : RingLayout{368, 24, 8};
    ring.finished = [](int64_t nanos) { script.log("kernel", now() - nanos, "", Fields()); };
    words.values["count"] = to_string(loops * comm.size * kChannels * kChunkBytes / sizeof(float));
    return collective(kCollectives.at("allreduce"), words, ring);
}

}  // namespace

int main() {
    cudaSetDevice(world_rank % kDevices);
    cudaMalloc(&buffer, 1 << 30);
    for (auto& [verb, kind] : kCollectives) {
        script.verbs[verb] = [&kind = kind](const Words& words) { return collective(kind, words); };
    }
    script.verbs["ring"] = ring_allreduce;
    script.on("device", impair_device);
    script.on("link", impair_links);
    script.on("load", [](const Words& words) {
        newest_library = dlopen(words.text("path").c_str(), RTLD_NOW | RTLD_LOCAL);
        if (!newest_library) fail(dlerror());
        doubleRedirectRuntime(newest_library);
    });
    script.on("init", init);
    script.on("init_all", init_all);
    script.on("cut", [](const Words&) { cut_connections(); });
    script.on("await_error", [](const Words& words) { await_error(comm_of(words)); });
    script.on("split", split_comm);
    script.on("shrink", shrink);
    script.on("finalize", [](auto& words) { logged_call(comm_of(words), "ncclCommFinalize", comm_of(words).handle); });
    script.on("destroy", [](auto& words) { logged_call(comm_of(words), "ncclCommDestroy", comm_of(words).handle); });
    script.on("abort", [](const Words& words) {
        *comm_of(words).abort_flag = 1;
        logged_call(comm_of(words), "ncclCommAbort", comm_of(words).handle);
    });
    script.on("group_start", [](const Words&) {
        group_depth++;
        logged_call(Comm{newest_library}, "ncclGroupStart");
    });
    script.on("group_end", [](const Words&) {
        logged_call(Comm{newest_library}, "ncclGroupEnd");
        if (--group_depth == 0) doubleForget();
    });
    script.on("sync", [](const Words& words) { cudaStreamSynchronize(lane_of(words).stream); });
    script.on("capture_begin", [](const Words& words) {
        lane_of(words).capturing = true;
        cudaStreamBeginCapture(lane_of(words).stream, 0);
    });
    script.on("capture_end", [](const Words& words) {
        lane_of(words).capturing = false;
        cudaStreamEndCapture(lane_of(words).stream, &lane_of(words).graph);
    });
    script.on("replay", [](const Words& words) { cudaGraphLaunch(lane_of(words).graph, lane_of(words).stream); });
    script.on("graph_destroy", [](const Words& words) { cudaGraphDestroy(lane_of(words).graph); });
    script.on("jam", [](const Words& words) {
        // No other rank ever comes to this meeting.
        words.has("frees") ? doubleJamFrees() : doubleExpect({uint64_t(world_rank) + 1, 0, 3, comm_of(words).abort_flag});
    });
    script.on("pump", [](const Words& words) { doublePump(words.number("bytes")); });
    script.on("profile", [](const Words& words) { doubleProfile(words.text("path").c_str()); });
    script.run(world_rank);
    // NCCL's threads are still running, and would trip over static destructors.
    _exit(0);
}
