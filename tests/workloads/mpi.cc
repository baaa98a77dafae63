// One rank of an Open MPI job whose collectives go through UCC. See script.h for the common verbs.
//
//   split comm=NEW color=N
//   allreduce, allgather, allgatherv, alltoall, alltoallv, barrier, bcast, reduce, reduce_scatter,
//   gather, gatherv, scatter, scatterv
//       [comm=world] [count=1024] [dtype=Float] [op=sum] [root=0]
//       [req=NAME]                          use the non-blocking form, and do not wait
//   wait req=NAME
//
// Each call is logged as the UCC collective that it becomes.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <memory>

#include "ucc_shape.h"

namespace {

struct Comm {
    MPI_Comm handle;
    string label;
    int rank, size;

    Comm(MPI_Comm handle, const string& label) : handle(handle), label(label) {
        MPI_Comm_rank(handle, &rank);
        MPI_Comm_size(handle, &size);
    }
};

std::map<string, Comm> comms;

const std::map<string, MPI_Datatype> kTypes = {
    {"Byte", MPI_UINT8_T}, {"Int", MPI_INT32_T}, {"Long", MPI_INT64_T}, {"Float", MPI_FLOAT}, {"Double", MPI_DOUBLE}};
const std::map<string, MPI_Op> kOps = {{"sum", MPI_SUM}, {"prod", MPI_PROD}, {"max", MPI_MAX}, {"min", MPI_MIN}};

struct Call {
    const Comm& comm;
    Shape shape;
    std::vector<char> source, destination;
    Layout<int> gives, gets;
    MPI_Request request = MPI_REQUEST_NULL;
    int64_t start = now();

    Call(const string& type, const Words& words)
        : comm(comms.at(words.text("comm", "world"))), shape(type, words, comm.rank, comm.size),
          source(buffer_for(shape)), destination(buffer_for(shape)), gives(shape.in_split), gets(shape.out_split) {
        void *in = source.data(), *out = destination.data();
        int *in_counts = gives.counts.data(), *in_at = gives.displacements.data();
        int *out_counts = gets.counts.data(), *out_at = gets.displacements.data();
        int count = shape.count, root = shape.root;
        MPI_Datatype t = words.choice("dtype", "Float", kTypes);
        MPI_Op op = words.choice("op", "sum", kOps);
        auto issue = [&](const char* name, auto blocking, auto nonblocking, auto... arguments) {
            if (type != name) return;
            words.has("req") ? nonblocking(arguments..., comm.handle, &request) : blocking(arguments..., comm.handle);
        };
        issue("allreduce", MPI_Allreduce, MPI_Iallreduce, in, out, count, t, op);
        issue("allgather", MPI_Allgather, MPI_Iallgather, in, count, t, out, count, t);
        issue("allgatherv", MPI_Allgatherv, MPI_Iallgatherv, in, shape.in(), t, out, out_counts, out_at, t);
        issue("alltoall", MPI_Alltoall, MPI_Ialltoall, in, count, t, out, count, t);
        issue("alltoallv", MPI_Alltoallv, MPI_Ialltoallv, in, in_counts, in_at, t, out, out_counts, out_at, t);
        issue("barrier", MPI_Barrier, MPI_Ibarrier);
        issue("bcast", MPI_Bcast, MPI_Ibcast, in, count, t, root);
        issue("reduce", MPI_Reduce, MPI_Ireduce, in, out, count, t, op, root);
        issue("reduce_scatter", MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, in, out, count, t, op);
        issue("gather", MPI_Gather, MPI_Igather, in, count, t, out, count, t, root);
        issue("gatherv", MPI_Gatherv, MPI_Igatherv, in, shape.in(), t, out, out_counts, out_at, t, root);
        issue("scatter", MPI_Scatter, MPI_Iscatter, in, count, t, out, count, t, root);
        issue("scatterv", MPI_Scatterv, MPI_Iscatterv, in, in_counts, in_at, t, out, shape.out(), t, root);
    }

    void wait() {
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        script.log("ucc_" + shape.type, start, comm.label, shape.describe().add("result", 0));
    }
};

std::map<string, std::unique_ptr<Call>> pending;

}  // namespace

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    comms.try_emplace("world", MPI_COMM_WORLD, "world");
    for (string type : {"allreduce", "allgather", "allgatherv", "alltoall", "alltoallv", "barrier", "bcast", "reduce",
                        "reduce_scatter", "gather", "gatherv", "scatter", "scatterv"}) {
        script.on(type, [type](const Words& words) {
            auto call = std::make_unique<Call>(type, words);
            if (!words.has("req")) return call->wait();
            pending[words.text("req")] = std::move(call);
        });
    }
    script.on("wait", [](const Words& words) { pending.at(words.text("req"))->wait(); });
    script.on("split", [](const Words& words) {
        MPI_Comm half;
        MPI_Comm_split(MPI_COMM_WORLD, words.number("color"), 0, &half);
        comms.insert_or_assign(words.text("comm"), Comm(half, words.text("comm") + words.text("color")));
    });
    script.run(comms.at("world").rank);
    MPI_Finalize();
}
