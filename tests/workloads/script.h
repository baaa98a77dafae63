// What every workload shares: it obeys lines from the test, and logs each library call as the answer key.
//
// A line is commands joined by `;`. A command is a verb, then `key=value` words. Every workload has these verbs:
//
//   sleep ms=N, spin ms=N   be late, asleep or busy
//   backward ms=N           sleep inside a function of that name
//   open path=FILE          open and close a file, which blocks on a FIFO
//   map path=FILE           map a file, and leave its pages alone
//   fault, remap            read that file's first page; or replace its mapping, which writes a `dirty` one back
//   repeat [times=N]        run the rest of the line N times, or else until the next line arrives
//   thread                  run the rest of the line on a new thread, and join it
//   spawn                   the same, but leave it running
//   log on=0                stop logging, for speed
//   ack                     answer with the iterations and time of the last `repeat`
//   exit [status=N]
//
// Lines come from the socket $WORKLOAD_DIR/control, or from stdin if there is none. The log is
// $WORKLOAD_DIR/rank<N>.jsonl: one call a line, with its arguments under the keys of the Chrome trace.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

using std::string;
using std::to_string;

[[noreturn]] inline void fail(const string& message) {
    fprintf(stderr, "workload %d: %s\n", getpid(), message.c_str());
    _exit(1);
}

inline string env(const char* name, const char* fallback) { return getenv(name) ?: fallback; }
inline string job_file(const string& name) { return env("WORKLOAD_DIR", ".") + "/" + name; }

inline int64_t now(clockid_t clock = CLOCK_REALTIME) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

inline std::vector<string> split(const string& text, char separator) {
    std::vector<string> parts;
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find(separator, start), text.size());
        if (end > start) parts.push_back(text.substr(start, end - start));
    }
    return parts;
}

// Ranks meet through files. A file appears whole, by a rename.
inline void publish(const string& name, const void* data, size_t size) {
    FILE* file = fopen(job_file(name + ".new").c_str(), "w");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0) fail("cannot write " + name);
    rename(job_file(name + ".new").c_str(), job_file(name).c_str());
}

inline void collect(const string& name, void* data, size_t size) {
    FILE* file;
    while (!(file = fopen(job_file(name).c_str(), "r"))) usleep(1000);
    if (fread(data, 1, size, file) != size) fail("cannot read " + name);
    fclose(file);
}

struct Words {
    std::map<string, string> values;

    bool has(const string& key) const { return values.count(key); }
    string text(const string& key, const string& fallback = "") const { return has(key) ? values.at(key) : fallback; }
    long number(const string& key, long fallback = 0) const { return has(key) ? std::stol(values.at(key)) : fallback; }

    // The entry of `table` that the word names.
    template <class T>
    T choice(const string& key, const string& fallback, const std::map<string, T>& table) const {
        if (!table.count(text(key, fallback))) fail("unknown " + key + " " + text(key));
        return table.at(text(key, fallback));
    }
};

// A JSON object under construction.
struct Fields {
    string json;

    Fields& raw(const string& key, const string& value) {
        json += (json.empty() ? "\"" : ",\"") + key + "\":" + value;
        return *this;
    }
    Fields& add(const string& key, const string& value) { return raw(key, '"' + value + '"'); }
    Fields& add(const string& key, int64_t value) { return raw(key, to_string(value)); }
    string object() const { return "{" + json + "}"; }
};

// A sleep under a name that the demo's verdict can give. The barrier keeps its frame on the stack.
[[gnu::noinline]] inline void backward_pass(int64_t ms) {
    usleep(ms * 1000);
    asm volatile("" ::: "memory");
}

// A verb reads its words once and returns what to do, so that a `repeat` spends its time in the library.
using Action = std::function<void()>;
using Verb = std::function<Action(const Words&)>;

struct Script {
    std::map<string, Verb> verbs;
    bool logging = true;

    // Adds a verb that is too rare for its speed to matter.
    void on(const string& name, std::function<void(const Words&)> run) {
        verbs[name] = [run](const Words& words) { return [run, words] { run(words); }; };
    }

    // Logs a call that began at `start` and has just ended. `group` names its communicator, alike on all members.
    void log(const string& name, int64_t start, const string& group, const Fields& args) {
        if (!logging) return;
        Fields call;
        call.add("name", name).add("start_ns", start).add("end_ns", now()).add("tid", gettid());
        dprintf(log_, "%s\n", call.add("group", group).raw("args", args.object()).object().c_str());
    }

    // Obeys lines until they end.
    void run(int rank) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        log_ = open(job_file("rank" + to_string(rank) + ".jsonl").c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0644);
        connect_control(rank);
        on("sleep", [](const Words& words) { usleep(words.number("ms") * 1000); });
        on("backward", [](const Words& words) { backward_pass(words.number("ms")); });
        on("spin", [](const Words& words) { for (int64_t end = now() + words.number("ms") * 1'000'000; now() < end;); });
        on("open", [](const Words& words) { close(open(words.text("path").c_str(), O_RDONLY)); });
        on("map", [this](const Words& words) { map_file(words.text("path"), words.has("dirty")); });
        on("fault", [this](const Words&) { [[maybe_unused]] char byte = *static_cast<volatile char*>(mapped_); });
        // FUSE writes a dirty page back as its mapping is replaced, and the memory lock is held meanwhile.
        on("remap", [this](const Words&) { mmap(mapped_, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0); });
        on("log", [this](const Words& words) { logging = words.number("on"); });
        on("ack", [this](const Words&) { dprintf(output_, "%s\n", timing_.object().c_str()); });
        on("exit", [](const Words& words) { _exit(words.number("status")); });
        for (string line; read_line(line);) parse(split(line, ';'), 0)();
    }

  private:
    int input_ = STDIN_FILENO, output_ = STDOUT_FILENO, log_ = -1;
    Fields timing_;
    char* mapped_ = nullptr;

    void map_file(const string& path, bool is_dirty) {
        int file = open(path.c_str(), O_RDWR);
        mapped_ = static_cast<char*>(mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
        if (mapped_ == MAP_FAILED) fail("cannot map " + path);
        close(file);
        if (is_dirty) *mapped_ = 2;
    }

    void connect_control(int rank) {
        sockaddr_un address{AF_UNIX};
        job_file("control").copy(address.sun_path, sizeof address.sun_path - 1);
        if (access(address.sun_path, F_OK) != 0) return;
        input_ = output_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(input_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) fail("cannot connect");
        dprintf(output_, "%d\n", rank);
    }

    // Unbuffered, so that `has_input` sees every line that is waiting.
    bool read_line(string& line) {
        line.clear();
        for (char c; read(input_, &c, 1) == 1; line += c) {
            if (c == '\n') return true;
        }
        return !line.empty();
    }

    bool has_input() {
        pollfd input{input_, POLLIN};
        return poll(&input, 1, 0) > 0;
    }

    void repeat(long times, const Action& body) {
        int64_t wall = now(CLOCK_MONOTONIC), cpu = now(CLOCK_THREAD_CPUTIME_ID), next_look = 0;
        long done = 0;
        for (; done != times; done++) {
            // A system call in each iteration would slow a loop that is meant to run flat out.
            if (times < 0 && now(CLOCK_MONOTONIC_COARSE) > next_look) {
                if (has_input()) break;
                next_look = now(CLOCK_MONOTONIC_COARSE);
            }
            body();
        }
        timing_ = Fields().add("iterations", done).add("wall_ns", now(CLOCK_MONOTONIC) - wall);
        timing_.add("cpu_ns", now(CLOCK_THREAD_CPUTIME_ID) - cpu);
    }

    Action parse(const std::vector<string>& commands, size_t at) {
        std::vector<Action> actions;
        for (; at < commands.size(); at++) {
            std::vector<string> parts = split(commands[at], ' ');
            if (parts.empty()) continue;
            Words words;
            for (size_t i = 1; i < parts.size(); i++) {
                size_t equals = parts[i].find('=');
                words.values[parts[i].substr(0, equals)] = equals == string::npos ? "1" : parts[i].substr(equals + 1);
            }
            if (parts[0] == "repeat") {
                actions.push_back([this, words, rest = parse(commands, at + 1)] { repeat(words.number("times", -1), rest); });
                break;
            }
            if (parts[0] == "thread") {
                actions.push_back([rest = parse(commands, at + 1)] { std::thread(rest).join(); });
                break;
            }
            if (parts[0] == "spawn") {
                actions.push_back([rest = parse(commands, at + 1)] { std::thread(rest).detach(); });
                break;
            }
            if (!verbs.count(parts[0])) fail("unknown verb " + parts[0]);
            actions.push_back(verbs[parts[0]](words));
        }
        return [actions] {
            for (const Action& action : actions) action();
        };
    }
};

inline Script script;
