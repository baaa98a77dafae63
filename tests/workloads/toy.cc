// A whole communication library, for `tracer/src/libraries/toy/`, and a job that uses it.
//
//   allreduce   wait until every rank has called this as often
#include <atomic>

#include "script.h"

struct ToyComm {
    uint32_t rank, size, count;
    // Shared by all ranks.
    std::atomic<uint32_t>* arrivals;
};

ToyComm toyWorld;

extern "C" __attribute__((noipa)) int toyAllReduce(ToyComm* comm) {
    comm->count++;
    comm->arrivals->fetch_add(1);
    while (comm->arrivals->load() < comm->count * comm->size) usleep(200);
    return 0;
}

int main() {
    int file = open(job_file("arrivals").c_str(), O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, 4096) != 0) fail("cannot make the shared page");
    void* page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    toyWorld.arrivals = static_cast<std::atomic<uint32_t>*>(page);
    toyWorld.rank = std::stoi(env("RANK", "0"));
    toyWorld.size = std::stoi(env("WORLD_SIZE", "1"));
    script.on("allreduce", [](const Words&) { toyAllReduce(&toyWorld); });
    script.run(toyWorld.rank);
}
