// Writes the double's launches as msprof exports them: in slices, with a clock reference of its own.
#include "msprof.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>
#include <thread>

using std::string;
using std::to_string;

namespace {

// Its wall clock is an hour off, so that only the reference can bring its times back.
constexpr int64_t kWallErrorNs = 3'600'000'000'000;

struct Export {
    std::mutex mutex;
    string folder, fault, events;
    int64_t wall_less_raw, tasks, slices;
};
Export& state = *new Export();

int64_t now(clockid_t clock) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

string micros(int64_t ns) { return "\"" + to_string(ns / 1000) + "." + to_string(1000 + ns % 1000).substr(1) + "\""; }
// The job's device 0 is the machine's device 4.
string row(int index, int device) { return to_string(int64_t(getpid()) << 10 | index << 5 | device); }

void publish(const string& path, const string& text) {
    std::filesystem::create_directories(std::filesystem::path(path).parent_path());
    std::ofstream(state.folder + "/.new") << text;
    std::filesystem::rename(state.folder + "/.new", path);
}

void write_slice() {
    std::lock_guard lock(state.mutex);
    if (state.folder.empty() || state.events.empty()) return;
    string labels;
    for (int device : {4, 5}) {
        labels += R"({"ph":"M","name":"process_name","tid":0,"args":{"name":"Ascend Hardware"},"pid":)" + row(13, device) + "},";
        labels += R"({"ph":"M","name":"process_labels","tid":0,"args":{"labels":"NPU )" + to_string(device) + R"("},"pid":)" + row(13, device) + "},";
    }
    labels += R"({"ph":"M","name":"process_name","tid":0,"args":{"name":"CANN"},"pid":)" + row(7, 31) + "}";
    string name = "/mindstudio_profiler_output/msprof_slice_" + to_string(state.slices++) + "_20260101000000.json";
    publish(state.folder + name, "[" + state.events + labels + (state.fault == "cut" ? "" : "]"));
    state.events.clear();
}

}  // namespace

void note_launch(const char* name, int device) {
    std::lock_guard lock(state.mutex);
    if (state.folder.empty()) return;
    int64_t launch = now(CLOCK_MONOTONIC_RAW) + state.wall_less_raw + (state.fault == "skew" ? 60'000'000'000 : 0);
    string number = to_string(++state.tasks), id = "\"" + number + "00000000000000000000\"";
    string host = R"("pid":)" + row(7, 31) + R"(,"tid":)" + to_string(state.fault == "thread" ? 1 : gettid()) + R"(,"ts":)" + micros(launch);
    string task = R"("pid":)" + row(13, 4 + device) + R"(,"tid":2,"ts":)" + micros(launch + 50'000);
    string args = R"("args":{"Task Type":"AI_CORE","Physic Stream Id":2,"connection_id":)" + number + "}},\n";
    if (state.fault != "tasks") state.events += R"({"ph":"X","dur":1.5,"name":")" + string(name) + "_kernel\"," + task + "," + args;
    if (state.fault == "flows") return;
    // Every third task is to be found by its connection id alone.
    if (state.tasks % 3 == 0) {
        state.events += R"({"ph":"X","dur":0.5,"name":"Node@launch",)" + host + "," + args;
    } else {
        state.events += R"({"ph":"s","cat":"HostToDevice","name":"HostToDevice","id":)" + id + "," + host + "},";
        state.events += R"({"ph":"f","bp":"e","cat":"HostToDevice","name":"HostToDevice","id":)" + id + "," + task + "},\n";
    }
}

// Ends the running export, and starts one in `folder` unless that is empty. `fault` names a way to spoil it.
extern "C" void doubleExport(const char* folder, const char* fault) {
    static std::once_flag started;
    std::call_once(started, [] { std::thread([] { while (usleep(100'000) == 0) write_slice(); }).detach(); });
    write_slice();
    std::lock_guard lock(state.mutex);
    int64_t raw = now(CLOCK_MONOTONIC_RAW), wall_us = (now(CLOCK_REALTIME) + kWallErrorNs) / 1000;
    state.folder = folder, state.fault = fault, state.wall_less_raw = wall_us * 1000 - raw;
    if (state.folder.empty() || state.fault == "clock") return;
    string reference = R"({"collectionTimeBegin": ")" + to_string(wall_us) + R"(", "clockMonotonicRaw": ")" + to_string(raw) + "\"}";
    publish(state.folder + "/host/start_info", reference);
}
