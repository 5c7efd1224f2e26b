// The arithmetic of the stand-in cuBLASLt.
#pragma once

#include <cstddef>
#include <cstdint>

enum cudaDataType { CUDA_R_32F = 0, CUDA_R_16BF = 14, CUDA_R_8F_E4M3 = 28 };

// A matrix that is stored by columns.
struct Layout {
    cudaDataType type;
    uint64_t rows, columns;
    int64_t leading_dimension;

    bool operator==(const Layout &) const = default;
    size_t value_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1; }
    size_t bytes() const { return ((columns - 1) * leading_dimension + rows) * value_bytes(); }
};

struct Matrix {
    Layout layout;
    void *values;
};

// The sizes of `D = alpha · op(A) · op(B) + beta · C`, where `D` is `m × n` and the sums have `k` terms.
struct Problem {
    uint64_t m, n, k;
    uint64_t transposes_a, transposes_b;
    uint64_t is_fp8;

    bool operator==(const Problem &) const = default;
};

// Computes D with sums in `f32`. With a beta of zero, C is not read, and may hold anything.
void multiply(const Problem &problem, float alpha, Matrix a, Matrix b, float beta, Matrix c, Matrix d);
