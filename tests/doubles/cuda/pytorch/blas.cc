// cuBLAS and cuBLASLt: a product of matrices is one kernel, as long as it would be on an A100.
#include "../device.h"

namespace {

constexpr double kOperationsPerNano = 19'500;

struct Handle {
    Stream* stream;
};

struct MatrixLayout {
    uint64_t rows, columns;
};

Work product(double m, double n, double k) { return compute(2 * m * n * k / kOperationsPerNano); }

}  // namespace

extern "C" {

int double_cublasCreate_v2(Handle** handle) { return *handle = new Handle{}, 0; }
int double_cublasLtCreate(Handle** handle) { return *handle = new Handle{}, 0; }
int double_cublasSetStream_v2(Handle* handle, Stream* stream) { return handle->stream = stream, 0; }
int double_cublasSgemm_v2(Handle* handle, int, int, int m, int n, int k) { return launch(handle->stream, product(m, n, k)); }
int double_cublasGemmEx(Handle* handle, int, int, int m, int n, int k) { return launch(handle->stream, product(m, n, k)); }

int double_cublasLtMatrixLayoutCreate(MatrixLayout** layout, int, uint64_t rows, uint64_t columns) {
    return *layout = new MatrixLayout{rows, columns}, 0;
}

int double_cublasLtMatrixLayoutDestroy(MatrixLayout* layout) { return delete layout, 0; }

int double_cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    return *found = 1, 0;
}

int double_cublasLtMatmul(void*, void*, void*, void*, MatrixLayout* first, void*, void*, void*, void*, void*, void*,
                          MatrixLayout* result, void*, void*, size_t, Stream* stream) {
    // The first factor has as many elements, transposed or not.
    double inner = first->rows * first->columns / result->rows;
    return launch(stream, product(result->rows, result->columns, inner));
}
}
