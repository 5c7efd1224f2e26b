// The product behind the stand-in cuBLASLt.
//
// Each value of D is the dot product of a vector of A with one of B. The real library picks its algorithm by
// the product's size, so a token's rounding depends on its batch. Here, the order of the sums depends on `n`.

#include <algorithm>
#include <cstring>
#include <vector>

#include "include/number_formats.h"
#include "matmul.h"

using namespace emulator;

namespace {

constexpr size_t WIDTH = 8;
// A tile's sums and operands fill the 16 registers of AVX2.
constexpr size_t TILE_ROWS = 4;
constexpr size_t TILE_COLUMNS = 3;
// So many vectors are converted at a time, and stay in the host's cache while they are used.
constexpr size_t BLOCK = 32;

using Floats = float __attribute__((vector_size(WIDTH * sizeof(float))));

size_t round_up(size_t count, size_t multiple) { return (count + multiple - 1) / multiple * multiple; }

// Rows of op(A) or columns of op(B), as floats with zeros after each one's end.
class Vectors {
  public:
    Vectors(size_t count, size_t depth)
        : depth(depth), stride(round_up(depth, WIDTH) / WIDTH), groups(count * stride) {}

    size_t group_count() const { return stride; }
    const Floats *vector(size_t index) const { return &groups[index * stride]; }

    // Converts `count` of a matrix's vectors, from `first` on.
    void fill(const Matrix &matrix, bool are_columns, size_t first, size_t count) {
        if (matrix.layout.type == CUDA_R_8F_E4M3) {
            convert<uint8_t, from_e4m3>(matrix, are_columns, first, count);
        } else {
            convert<uint16_t, from_bf16>(matrix, are_columns, first, count);
        }
    }

  private:
    size_t depth;
    size_t stride;
    std::vector<Floats> groups;

    template <typename Bits, float (*to_float)(Bits)>
    void convert(const Matrix &matrix, bool are_columns, size_t first, size_t count) {
        const Bits *from = static_cast<const Bits *>(matrix.values);
        float *__restrict__ to = reinterpret_cast<float *>(groups.data());
        size_t pitch = matrix.layout.leading_dimension;
        if (are_columns) {
            for (size_t index = 0; index < count; index++) {
                for (size_t at = 0; at < depth; at++) {
                    to[index * stride * WIDTH + at] = to_float(from[(first + index) * pitch + at]);
                }
            }
            return;
        }
        for (size_t block = 0; block < count; block += BLOCK) {
            for (size_t at = 0; at < depth; at++) {
                for (size_t index = block; index < std::min(block + BLOCK, count); index++) {
                    to[index * stride * WIDTH + at] = to_float(from[at * pitch + first + index]);
                }
            }
        }
    }
};

using Quad = float __attribute__((vector_size(TILE_ROWS * sizeof(float))));

// The totals of four registers, which are summed together because that takes fewer shuffles.
Quad totals(const Floats (&sums)[TILE_ROWS]) {
    auto add_neighbours = [](const Floats &a, const Floats &b, Floats &pairs) {
        pairs = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
                __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
    };
    Floats first;
    Floats second;
    Floats all;
    add_neighbours(sums[0], sums[1], first);
    add_neighbours(sums[2], sums[3], second);
    add_neighbours(first, second, all);
    return Quad{all[0], all[1], all[2], all[3]} + Quad{all[4], all[5], all[6], all[7]};
}

using Products = float[TILE_COLUMNS][BLOCK];

void multiply_tile(const Vectors &rows, size_t first_row, const Vectors &columns, size_t first_column,
                   size_t first_group, Products &products) {
    Floats sums[TILE_COLUMNS][TILE_ROWS] = {};
    for (size_t done = 0, at = first_group; done < rows.group_count(); done++, at++) {
        if (at == rows.group_count()) at = 0;
        for (size_t row = 0; row < TILE_ROWS; row++) {
            for (size_t column = 0; column < TILE_COLUMNS; column++) {
                sums[column][row] +=
                    rows.vector(first_row + row)[at] * columns.vector(first_column + column)[at];
            }
        }
    }
    for (size_t column = 0; column < TILE_COLUMNS; column++) {
        Quad values = totals(sums[column]);
        memcpy(&products[column][first_row], &values, sizeof values);
    }
}

// Writes `count` values of one column of D, from `row` down.
void store(const float *products, size_t count, size_t row, size_t column, float alpha, float beta,
           const Matrix &c, const Matrix &d) {
    size_t c_start = column * c.layout.leading_dimension + row;
    size_t d_start = column * d.layout.leading_dimension + row;
    for (size_t at = 0; at < count; at++) {
        float value = alpha * products[at];
        if (d.layout.type == CUDA_R_32F) {
            if (beta != 0) value += beta * static_cast<float *>(c.values)[c_start + at];
            static_cast<float *>(d.values)[d_start + at] = value;
        } else {
            if (beta != 0) value += beta * from_bf16(static_cast<uint16_t *>(c.values)[c_start + at]);
            static_cast<uint16_t *>(d.values)[d_start + at] = to_bf16(value);
        }
    }
}

} // namespace

void multiply(const Problem &problem, float alpha, Matrix a, Matrix b, float beta, Matrix c, Matrix d) {
    // A tile at an edge also multiplies vectors past the matrix's, and those products are not stored.
    Vectors columns(round_up(problem.n, TILE_COLUMNS), problem.k);
    Vectors rows(BLOCK, problem.k);
    size_t first_group = problem.n / 16 % rows.group_count();
    columns.fill(b, !problem.transposes_b, 0, problem.n);
    for (size_t first_row = 0; first_row < problem.m; first_row += BLOCK) {
        size_t row_count = std::min(BLOCK, problem.m - first_row);
        rows.fill(a, problem.transposes_a, first_row, row_count);
        for (size_t first_column = 0; first_column < problem.n; first_column += TILE_COLUMNS) {
            Products products;
            for (size_t row = 0; row < row_count; row += TILE_ROWS) {
                multiply_tile(rows, row, columns, first_column, first_group, products);
            }
            for (size_t column = 0; column < std::min(TILE_COLUMNS, problem.n - first_column); column++) {
                store(products[column], row_count, first_row, first_column + column, alpha, beta, c, d);
            }
        }
    }
}
