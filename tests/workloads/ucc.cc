// One rank of a job that calls the real libucc directly. See script.h for the common verbs.
//
//   init                                    make the context and the team `world`
//   team name=NEW members=0,2 [id=N]        make a team of these world ranks; teams may share an id
//   allreduce, allgatherv, fanin and the other 13 types, as UCC spells them; send, recv
//       [team=world] [count=1024] [dtype=Float] [op=sum] [root=0] [peer=0]
//       [inplace] [wide] [persistent] [triggered] [timeout_ms=N] [fails]
//       [req=NAME [idle]]                   post, or with `idle` only initialise, and do not wait
//   post, wait, free req=NAME
//
// A collective is logged when it is seen to complete. One that fails ends the process, unless it has the word `fails`.
#include <sched.h>
#include <ucc/api/ucc.h>

#include <cstring>
#include <memory>

#include "ucc_shape.h"

namespace {

const int world_rank = std::stoi(env("RANK", "0"));
const int world_size = std::stoi(env("WORLD_SIZE", "1"));

struct Team {
    string label;
    int rank, size;
    int exchanges = 0;
    long initialised = 0;
    ucc_team_h handle = nullptr;
    ucc_ee_h engine = nullptr;
};

ucc_context_h context;
std::map<string, Team> teams;

void check(ucc_status_t status, const string& what) {
    if (status != UCC_OK) fail(what + ": " + ucc_status_string(status));
}

// Ranks outnumber cores, so a rank that waits gives way.
template <class Poll>
ucc_status_t progress_until(Poll poll) {
    ucc_status_t status;
    for (int polls = 0; (status = poll()) > UCC_OK; polls++) {
        ucc_context_progress(context);
        polls < 100 ? sched_yield() : usleep(200);
    }
    return status;
}

// UCC's out-of-band allgather, through files.
ucc_oob_coll_t out_of_band(Team& team) {
    auto allgather = [](void* mine, void* all, size_t size, void* info, void** request) {
        Team& team = *static_cast<Team*>(info);
        string name = "oob-" + team.label + "-" + to_string(team.exchanges++) + "-";
        publish(name + to_string(team.rank), mine, size);
        for (int rank = 0; rank < team.size; rank++) {
            while (context && access(job_file(name + to_string(rank)).c_str(), F_OK) != 0) {
                ucc_context_progress(context);
                usleep(200);
            }
            collect(name + to_string(rank), static_cast<char*>(all) + rank * size, size);
        }
        *request = info;
        return UCC_OK;
    };
    auto done = [](void*) { return UCC_OK; };
    return {allgather, done, done, &team, uint32_t(team.size), uint32_t(team.rank)};
}

void create_team(Team& team, const Words& words) {
    ucc_team_params_t params{UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB};
    params.ep = team.rank;
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.oob = out_of_band(team);
    if (words.has("id")) params.mask |= UCC_TEAM_PARAM_FIELD_ID;
    params.id = words.number("id");
    check(ucc_team_create_post(&context, 1, &params, &team.handle), "team");
    check(progress_until([&] { return ucc_team_create_test(team.handle); }), "team");
    ucc_ee_params_t engine{UCC_EE_CPU_THREAD};
    check(ucc_ee_create(team.handle, &engine, &team.engine), "engine");
}

void init(const Words& words) {
    Team& world = teams["world"] = Team{"world", world_rank, world_size};
    ucc_lib_config_h lib_config;
    ucc_lib_params_t lib_params{UCC_LIB_PARAM_FIELD_THREAD_MODE, UCC_THREAD_SINGLE};
    ucc_lib_h lib;
    check(ucc_lib_config_read(nullptr, nullptr, &lib_config), "configuration");
    check(ucc_init(&lib_params, lib_config, &lib), "library");
    ucc_context_config_h config;
    ucc_context_params_t params{UCC_CONTEXT_PARAM_FIELD_OOB};
    params.oob = out_of_band(world);
    check(ucc_context_config_read(lib, nullptr, &config), "configuration");
    ucc_context_h created;
    check(ucc_context_create(lib, &params, config, &created), "context");
    context = created;
    create_team(world, words);
}

void add_team(const Words& words) {
    std::vector<string> members = split(words.text("members"), ',');
    int rank = std::find(members.begin(), members.end(), to_string(world_rank)) - members.begin();
    Team team{words.text("name") + ":" + words.text("members"), rank, int(members.size())};
    create_team(teams[words.text("name")] = team, words);
}

// In the order of their bits in ucc_coll_type_t.
const std::vector<string> kTypes = {"allgather", "allgatherv", "allreduce",      "alltoall",        "alltoallv", "barrier",
                                    "bcast",     "fanin",      "fanout",         "gather",          "gatherv",   "reduce",
                                    "reduce_scatter", "reduce_scatterv", "scatter", "scatterv"};
const std::map<string, ucc_datatype_t> kDataTypes = {
    {"Char", UCC_DT_INT8},    {"Byte", UCC_DT_UINT8},    {"Short", UCC_DT_INT16},    {"Int", UCC_DT_INT32},
    {"Long", UCC_DT_INT64},   {"Half", UCC_DT_FLOAT16},  {"Float", UCC_DT_FLOAT32},  {"Double", UCC_DT_FLOAT64},
    {"BFloat16", UCC_DT_BFLOAT16}};
const std::map<string, ucc_reduction_op_t> kOps = {{"sum", UCC_OP_SUM}, {"prod", UCC_OP_PROD}, {"max", UCC_OP_MAX},
                                                   {"min", UCC_OP_MIN}, {"avg", UCC_OP_AVG},   {"band", UCC_OP_BAND}};

struct Buffer {
    std::vector<char> bytes;
    Layout<uint32_t> narrow;
    Layout<uint64_t> wide;

    Buffer(const Shape& shape, const std::vector<long>& split) : bytes(buffer_for(shape)), narrow(split), wide(split) {}

    template <class Side>
    void fill(Side& side, long count, ucc_datatype_t type, bool is_wide) {
        if (wide.counts.empty()) {
            side.info = {bytes.data(), uint64_t(count), type, UCC_MEMORY_TYPE_HOST};
        } else if (is_wide) {
            side.info_v = {bytes.data(), wide.counts.data(), wide.displacements.data(), type, UCC_MEMORY_TYPE_HOST};
        } else {
            side.info_v = {bytes.data(), reinterpret_cast<ucc_count_t*>(narrow.counts.data()),
                           reinterpret_cast<ucc_aint_t*>(narrow.displacements.data()), type, UCC_MEMORY_TYPE_HOST};
        }
    }
};

struct Request {
    string verb;
    Words words;
    Team& team;
    bool is_transfer;
    Shape shape;
    Buffer source, destination;
    ucc_coll_req_h handle = nullptr;
    long seq = -1, posts = 0;
    int64_t posted_at = 0;

    Request(const string& verb, const Words& words)
        : verb(verb), words(words), team(teams.at(words.text("team", "world"))),
          is_transfer(verb == "send" || verb == "recv"), shape(is_transfer ? "bcast" : verb, words, team.rank, team.size),
          source(shape, shape.in_split), destination(shape, shape.out_split) {
        ucc_coll_args_t args = arguments();
        check(ucc_collective_init(&args, &handle, team.handle), "init of " + verb);
        if (shape.count > 0) seq = team.initialised++;
    }
    ~Request() { ucc_collective_finalize(handle); }

    ucc_coll_args_t arguments() {
        // PyTorch leaves the fields that a collective does not use uninitialised, so they hold rubbish here too.
        ucc_coll_args_t args;
        memset(&args, 0x5a, sizeof args);
        args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
        args.coll_type = ucc_coll_type_t(1 << (std::find(kTypes.begin(), kTypes.end(), shape.type) - kTypes.begin()));
        args.flags = 0;
        if (words.has("wide")) args.flags |= UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
        if (words.has("persistent")) args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
        if (words.has("timeout_ms")) {
            args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
            args.timeout = words.number("timeout_ms") / 1e3;
        }
        if (shape.reduces()) args.op = words.choice("op", "sum", kOps);
        if (shape.is_rooted()) args.root = shape.root;
        if (is_transfer) {
            long peer = words.number("peer"), from = verb == "send" ? team.rank : peer, to = team.rank + peer - from;
            args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
            args.active_set = {uint64_t(from), to - from, 2};
            args.root = from;
            args.tag = 7;
        }

        bool in_place = words.has("inplace") && (!shape.is_rooted() || shape.is_root());
        if (in_place) args.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE;
        bool scatters = shape.is({"scatter", "scatterv"});
        bool has_source = shape.in() >= 0 && (!in_place || scatters);
        bool has_destination = shape.out() >= 0 && !(in_place && scatters) && !shape.is({"bcast"}) &&
                               (!shape.is({"reduce"}) || shape.is_root());
        // In place, the one buffer of a reduce-scatter holds the whole input.
        long out = in_place && shape.is({"reduce_scatter"}) ? shape.in() : shape.out();
        ucc_datatype_t type = words.choice("dtype", "Float", kDataTypes);
        if (has_source) source.fill(args.src, shape.in(), type, words.has("wide"));
        if (has_destination) destination.fill(args.dst, out, type, words.has("wide"));
        return args;
    }

    void post() {
        posted_at = now();
        posts++;
        if (!words.has("triggered")) return check(ucc_collective_post(handle), "post of " + verb);
        ucc_ev_t event{UCC_EVENT_COMPUTE_COMPLETE, nullptr, 0, handle};
        check(ucc_collective_triggered_post(team.engine, &event), "triggered post of " + verb);
        check(ucc_ee_set_event(team.engine, &event), "trigger");
    }

    void wait() {
        ucc_status_t status = progress_until([&] { return ucc_collective_test(handle); });
        if ((status != UCC_OK) != words.has("fails")) fail(verb + ": " + ucc_status_string(status));
        if (!script.logging) return;
        Fields args = is_transfer ? describe_transfer() : shape.describe();
        if (seq >= 0 && posts == 1 && !is_transfer) args.add("Seq", seq);
        script.log("ucc_" + (is_transfer ? verb : shape.type), posted_at, team.label, args.add("result", status));
    }

    Fields describe_transfer() const {
        Fields args;
        args.add("Collective name", verb).add("dtype", shape.dtype).add("Rank", team.rank).add("Group size", team.size);
        args.add(verb == "send" ? "In msg nelems" : "Out msg nelems", shape.count);
        return args.add(verb == "send" ? "Dst Rank" : "Src Rank", words.number("peer"));
    }
};

std::map<string, std::unique_ptr<Request>> requests;

void collective(const string& verb, const Words& words) {
    auto request = std::make_unique<Request>(verb, words);
    if (!words.has("idle")) request->post();
    if (words.has("req")) {
        requests[words.text("req")] = std::move(request);
    } else {
        request->wait();
    }
}

}  // namespace

int main() {
    std::vector<string> verbs = kTypes;
    verbs.insert(verbs.end(), {"send", "recv"});
    for (const string& verb : verbs) script.on(verb, [verb](const Words& words) { collective(verb, words); });
    script.on("init", init);
    script.on("team", add_team);
    script.on("post", [](const Words& words) { requests.at(words.text("req"))->post(); });
    script.on("wait", [](const Words& words) { requests.at(words.text("req"))->wait(); });
    script.on("free", [](const Words& words) { requests.erase(words.text("req")); });
    script.run(world_rank);
    // Taking a context down needs every rank, and the others may be gone.
    _exit(0);
}
