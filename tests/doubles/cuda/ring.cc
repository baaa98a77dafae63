// Plays rings of the Simple protocol on NCCL's real connections, over sockets and shared memory.
//
// The kernel finds them as a real one does, from the communicator in its arguments. It moves the counters of each
// connection, and leaves the data as it is.
#include <unistd.h>

#include <cstring>

#include "device.h"

namespace {

constexpr int kWindow = 8;
constexpr useconds_t kBetweenLooks = 200;

std::atomic<Nanos> lateness;
std::atomic<long> slices_left{-1};

// As ncclConnInfo has been since 2.20.
struct Connection {
    char* buffers[6];
    volatile uint64_t *tail, *head;
    char flags[32];
    char* slots;
    uint64_t step;
    char rest[40];
};

// The second connection of each side is for sends and receives.
struct Peer {
    Connection send[2], receive[2];
};

struct Channel {
    Peer** peers;
    int previous, next;
};

// The channels come just after the communicator, which points to them.
char* channels_of(char* comm) {
    for (char** field = reinterpret_cast<char**>(comm);; field++) {
        if (*field > comm && *field < comm + 512) return *field;
    }
}

class Pass {
  public:
    Pass(const Ring& ring, const RingPass& plan, Channel* channel)
        : ring_(ring), plan_(plan), in_(channel->peers[channel->previous]->receive[0]), out_(channel->peers[channel->next]->send[0]) {
        // A collective starts at a whole chunk, and the steps that this skips count as read.
        if (plan.receives) *in_.head = in_.step = rounded_up(in_.step);
        if (plan.sends) out_.step = rounded_up(out_.step);
    }

    bool is_over() const { return !receives() && !sends(); }

    bool can_move() const {
        bool has_data = !receives() || *in_.tail >= in_.step + plan_.slice_steps;
        bool has_room = !sends() || *out_.head + kWindow >= out_.step + plan_.slice_steps;
        return !is_over() && has_data && has_room;
    }

    void move() {
        bool takes = receives(), gives = sends();
        if (gives) {
            const RingLayout& sizes = ring_.layout;
            // Shared memory has no slots, since no proxy needs the size.
            if (out_.slots) memcpy(out_.slots + out_.step % kWindow * sizes.slot + sizes.size_in_slot, &ring_.slice_bytes, 8);
            std::atomic_thread_fence(std::memory_order_release);
            *out_.tail = out_.step += plan_.slice_steps;
            sent_ += plan_.slice_steps;
        }
        if (takes) {
            *in_.head = in_.step += plan_.slice_steps;
            received_ += plan_.slice_steps;
        }
    }

  private:
    uint64_t rounded_up(uint64_t step) const { return (step + plan_.chunk_steps - 1) / plan_.chunk_steps * plan_.chunk_steps; }
    long loop_start() const { return received_ / plan_.loop_steps * plan_.loop_steps; }

    bool receives() const {
        return plan_.receives && received_ < plan_.steps && (!plan_.loop_steps || sent_ >= loop_start() + plan_.chunk_steps);
    }

    bool sends() const {
        return plan_.sends && sent_ < plan_.steps && (!plan_.loop_steps || sent_ < loop_start() + plan_.loop_steps);
    }

    const Ring& ring_;
    const RingPass& plan_;
    Connection &in_, &out_;
    long sent_ = 0, received_ = 0;
};

}  // namespace

Work play(Ring ring, void* device_comm, const volatile uint32_t* abort_flag) {
    return [=](Nanos start) {
        sleep_until(start + lateness);
        char* channels = channels_of(static_cast<char*>(device_comm));
        std::vector<Pass> passes;
        for (const RingPass& plan : ring.passes) {
            passes.emplace_back(ring, plan, reinterpret_cast<Channel*>(channels + plan.channel * ring.layout.channel));
        }
        Nanos first_move = 0;
        for (int unfinished = passes.size(); unfinished > 0 && !*abort_flag;) {
            while (slices_left == 0) pause();
            bool has_moved = false;
            Nanos time = now();
            for (Pass& pass : passes) {
                if (!pass.can_move()) continue;
                pass.move();
                has_moved = true;
                unfinished -= pass.is_over();
            }
            if (has_moved && !first_move) first_move = time;
            if (has_moved && slices_left > 0) slices_left--;
            if (unfinished > 0) usleep(has_moved ? ring.slice_micros : kBetweenLooks);
        }
        ring.finished(now() - first_move);
        return now();
    };
}

void doubleStartRingsLate(int64_t nanos) { lateness = nanos; }
void doubleStopInRing(long slices) { slices_left = slices; }
