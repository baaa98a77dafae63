// The arguments of a UCC collective, and how they should read in a trace. Shared by the UCC and MPI workloads.
#pragma once

#include <algorithm>
#include <numeric>

#include "script.h"

struct Shape {
    string type, dtype, op;
    int rank, size, root;
    long count;
    // For the v-collectives: the elements that go to, and come from, each member. No two are equal.
    std::vector<long> in_split, out_split;

    Shape(const string& type, const Words& words, int rank, int size)
        : type(type), dtype(words.text("dtype", "Float")), op(words.text("op", "sum")), rank(rank), size(size),
          root(words.number("root")), count(words.number("count", 1024)) {
        for (int peer = 0; peer < size; peer++) {
            if (is({"allgatherv", "reduce_scatterv"}) || (is({"gatherv"}) && is_root())) out_split.push_back(count + peer);
            if (is({"scatterv"}) && is_root()) in_split.push_back(count + peer);
            if (is({"alltoallv"})) {
                in_split.push_back(count + rank * size + peer);
                out_split.push_back(count + peer * size + rank);
            }
        }
    }

    bool is(std::initializer_list<const char*> types) const {
        for (const char* candidate : types) {
            if (type == candidate) return true;
        }
        return false;
    }
    bool is_root() const { return rank == root; }
    bool has_data() const { return !is({"barrier", "fanin", "fanout"}); }
    bool reduces() const { return is({"allreduce", "reduce", "reduce_scatter", "reduce_scatterv"}); }
    bool is_rooted() const { return is({"bcast", "reduce", "gather", "gatherv", "scatter", "scatterv", "fanin", "fanout"}); }

    // The elements that this rank gives, or -1 where it has no such buffer.
    long in() const {
        if (!has_data() || (is({"scatter", "scatterv"}) && !is_root())) return -1;
        if (is({"alltoallv", "scatterv"})) return sum(in_split);
        if (is({"reduce_scatterv"})) return sum(out_split);
        if (is({"allgatherv", "gatherv"})) return count + rank;
        return is({"alltoall", "scatter", "reduce_scatter"}) ? count * size : count;
    }

    // The elements that this rank gets, or -1.
    long out() const {
        if (!has_data() || (is({"gather", "gatherv"}) && !is_root())) return -1;
        if (is({"alltoallv", "allgatherv", "gatherv"})) return sum(out_split);
        if (is({"scatterv", "reduce_scatterv"})) return count + rank;
        return is({"alltoall", "allgather", "gather"}) ? count * size : count;
    }

    Fields describe() const {
        Fields args;
        args.add("Collective name", type == "bcast" ? "broadcast" : type).add("Rank", rank).add("Group size", size);
        if (has_data()) args.add("dtype", dtype);
        if (in() >= 0) args.add("In msg nelems", in());
        if (out() >= 0) args.add("Out msg nelems", out());
        if (!in_split.empty()) args.add("In split size", list(in_split));
        if (!out_split.empty()) args.add("Out split size", list(out_split));
        if (reduces()) args.add("Reduce op", op);
        if (is_rooted()) args.add("Root", root);
        return args;
    }

    static long sum(const std::vector<long>& counts) { return std::accumulate(counts.begin(), counts.end(), 0L); }

    static string list(const std::vector<long>& counts) {
        string text;
        for (long count : counts) text += (text.empty() ? "" : ", ") + to_string(count);
        return "[" + text + "]";
    }
};

// Counts and displacements, as integers of the width that a call takes.
template <class T>
struct Layout {
    std::vector<T> counts, displacements;

    explicit Layout(const std::vector<long>& split) : counts(split.begin(), split.end()), displacements(split.size()) {
        std::exclusive_scan(counts.begin(), counts.end(), displacements.begin(), T(0));
    }
};

// Room for the elements of any type.
inline std::vector<char> buffer_for(const Shape& shape) {
    return std::vector<char>(8 * std::max({shape.in(), shape.out(), 1L}));
}
