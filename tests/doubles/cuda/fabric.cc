// Where the devices of one job meet: the file $CUDA_DOUBLE_FABRIC.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "device.h"
#include "futex.h"

namespace {

constexpr size_t kLargestMessage = 2048;
constexpr int kBytesPerNano = 20;

struct Arrival {
    Nanos time;
    uint64_t signature;
    char message[kLargestMessage];
};

struct Slot {
    // A member is ahead of another by no more than the meetings that one kernel has in this slot.
    static constexpr size_t kRemembered = 8;
    std::atomic<uint32_t> turns[kDevices];
    Arrival arrivals[kRemembered][kDevices];

    Arrival& arrival(uint32_t turn, int member) { return arrivals[turn % kRemembered][member]; }
};

struct Fabric {
    static constexpr size_t kSlots = 4096;
    std::atomic<uint64_t> keys[kSlots];
    Slot slots[kSlots];

    Slot& slot(uint64_t key) {
        for (size_t at = key % kSlots;; at = (at + 1) % kSlots) {
            uint64_t found = 0;
            if (keys[at].compare_exchange_strong(found, key) || found == key) return slots[at];
        }
    }
};

Fabric& fabric() {
    static Fabric* shared = [] {
        const char* path = getenv("CUDA_DOUBLE_FABRIC");
        int fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
        if (fd < 0 || ftruncate(fd, sizeof(Fabric)) != 0) {
            perror("cannot open $CUDA_DOUBLE_FABRIC");
            abort();
        }
        void* file = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        // The file is nearly all holes, which are not worth reading ahead.
        madvise(file, sizeof(Fabric), MADV_RANDOM);
        return static_cast<Fabric*>(file);
    }();
    return *shared;
}

bool has_member(uint32_t members, int member) { return members >> member & 1; }

bool carries_message_of(const Meeting& meeting, int member) {
    return has_member(meeting.sources, member) && meeting.bytes <= kLargestMessage;
}

// Returns which of the slot's meetings this is.
uint32_t arrive(const Meeting& meeting, Nanos time) {
    Slot& slot = fabric().slot(meeting.key);
    std::atomic<uint32_t>& turns = slot.turns[meeting.member];
    uint32_t turn = turns + 1;
    Arrival& arrival = slot.arrival(turn, meeting.member);
    arrival.time = time;
    arrival.signature = meeting.signature;
    if (carries_message_of(meeting, meeting.member)) memcpy(arrival.message, meeting.input, meeting.bytes);
    turns = turn;
    futex_wake(turns);
    return turn;
}

// Null if the meeting was aborted first.
const Arrival* wait_for(const Meeting& meeting, uint32_t turn, int party) {
    constexpr timespec kBetweenLooksAtTheFlag{0, 20'000'000};
    Slot& slot = fabric().slot(meeting.key);
    while (!*meeting.abort_flag) {
        uint32_t seen = slot.turns[party];
        const Arrival& arrival = slot.arrival(turn, party);
        if (seen >= turn && arrival.signature == meeting.signature) return &arrival;
        futex_wait(slot.turns[party], seen, &kBetweenLooksAtTheFlag);
    }
    return nullptr;
}

// Returns when the last party came, or `start` if that is later.
Nanos attend(const Meeting& meeting, uint32_t turn, Nanos start) {
    char* output = static_cast<char*>(meeting.output);
    for (int party = 0; party < kDevices; party++) {
        if (!has_member(meeting.parties, party)) continue;
        const Arrival* arrival = wait_for(meeting, turn, party);
        if (!arrival) break;
        start = std::max(start, arrival->time);
        if (carries_message_of(meeting, party)) {
            memcpy(output, arrival->message, meeting.bytes);
            output += meeting.bytes;
        }
    }
    return start;
}

}  // namespace

Work communicate(std::vector<Meeting> meetings) {
    return [meetings](Nanos start) {
        // The calls of a group proceed together, so the kernel arrives everywhere before it waits anywhere.
        std::vector<uint32_t> turns;
        for (const Meeting& meeting : meetings) turns.push_back(arrive(meeting, start));
        size_t bytes = 0;
        for (size_t i = 0; i < meetings.size(); i++) {
            start = attend(meetings[i], turns[i], start);
            bytes += meetings[i].bytes;
        }
        note_collective();
        return start + static_cast<Nanos>(bytes / kBytesPerNano);
    };
}
