// What a workload that calls NCCL itself says of its launches.
#include <utility>

#include "device.h"

namespace {

thread_local std::vector<Meeting> expected;

}  // namespace

void note_first_use() {}

std::vector<Meeting> meetings_of_launch(void**) { return std::exchange(expected, {}); }

void doubleExpect(Meeting meeting) { expected.push_back(meeting); }

void doubleExpectWorld(int member, uint32_t parties) {
    static const uint32_t never_aborted = 0;
    doubleExpect({1, member, parties, &never_aborted});
}

void doubleForget() { expected.clear(); }
