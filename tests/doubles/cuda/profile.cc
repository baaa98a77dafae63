// Writes the double's launches as Kineto would. The n-th kernel takes 100 + n microseconds, which tells them apart.
#include <unistd.h>

#include <cstdio>
#include <ctime>
#include <string>

#include "device.h"

namespace {

FILE* file;
int launches;
constexpr int64_t kBase = 1'700'000'000'000'000'000;

}  // namespace

void note_launch() {
    if (!file) return;
    timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    long ns = time.tv_sec * 1'000'000'000LL + time.tv_nsec - kBase;
    fprintf(file, R"({"ph": "X", "cat": "cuda_driver", "name": "cuLaunchKernelEx", "pid": %d, "tid": %d, "ts": %ld.%03ld, "dur": 0.1, )"
                  R"("args": {"correlation": %d}},)" "\n", getpid(), gettid(), ns / 1000, ns % 1000, launches);
    fprintf(file, R"({"ph": "X", "cat": "kernel", "name": "ncclDevKernel_Generic", "pid": 0, "tid": 7, "ts": %ld, "dur": %d, )"
                  R"("args": {"stream": 7, "correlation": %d}},)" "\n", ns / 1000 + 1000 * launches, 100 + launches, launches);
    launches++;
}

void doubleProfile(const char* path) {
    if (file) {
        fprintf(file, R"({"ph": "M", "name": "process_labels", "pid": 0, "tid": 0, "args": {"labels": "GPU 0"}}], )"
                      R"("baseTimeNanoseconds": %ld})", kBase);
        fclose(file);
    }
    file = fopen(path, "w");
    if (file) fputs(R"({"schemaVersion": 1, "traceEvents": [)", file);
}
