// What a workload that calls NCCL itself says of its launches.
#include <utility>

#include "device.h"

namespace {

std::mutex mutex;
std::vector<Meeting> expected;

}  // namespace

void note_first_use() {}

std::vector<Meeting> meetings_of_launch(void**) {
    std::lock_guard lock(mutex);
    return std::exchange(expected, {});
}

void doubleExpect(Meeting meeting) {
    std::lock_guard lock(mutex);
    expected.push_back(meeting);
}

void doubleForget() { meetings_of_launch(nullptr); }
