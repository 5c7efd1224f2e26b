// The self-test of the stand-in cuBLASLt.

#include <bit>
#include <cstdlib>

#include "self_test.h"

namespace {

enum Type { CUDA_R_32F = 0, CUDA_R_16BF = 14, CUDA_R_8F_E4M3 = 28 };

// `D = 2 · op(A) · op(B) + beta · D`. As it is, this keeps to the rules of FP8.
struct Product {
    Type operands = CUDA_R_16BF;
    Type result = CUDA_R_16BF;
    int m = 40;
    int n = 7;
    int k = 48;
    int transposes_a = 1;
    int transposes_b = 0;
    float beta = 0;
    // What each leading dimension has over its matrix's rows.
    int padding = 16;
    // Mistakes.
    int extra_b_rows = 0;
    int d_offset = 0;
};

// Small whole numbers, so that every sum is exact. They are stored by columns.
struct Matrix {
    int rows;
    int columns;
    int leading_dimension;

    int at(int row, int column) const { return (row * row + 3 * column + row * column + rows) % 5 - 2; }

    Handle layout(Type type) const {
        Handle handle;
        cublasLtMatrixLayoutCreate(&handle, type, rows, columns, leading_dimension);
        return handle;
    }

    float *upload(Queue &queue, Type type) const {
        constexpr uint8_t E4M3_FROM_MINUS_TWO[] = {0xc0, 0xb8, 0x00, 0x38, 0x40};
        Floats floats;
        std::vector<uint16_t> halves;
        std::vector<uint8_t> bytes;
        for (int index = 0; index < columns * leading_dimension; index++) {
            int value = at(index % leading_dimension, index / leading_dimension);
            floats.push_back(value);
            halves.push_back(std::bit_cast<uint32_t>(float(value)) >> 16);
            bytes.push_back(E4M3_FROM_MINUS_TWO[value + 2]);
        }
        if (type == CUDA_R_32F) return queue.buffer(floats);
        return type == CUDA_R_16BF ? queue.buffer(halves) : queue.buffer(bytes);
    }
};

enum class Outcome { REFUSED, RIGHT, WRONG };

Outcome outcome_of(const Product &product) {
    constexpr int CUBLAS_COMPUTE_32F = 68;
    constexpr int CUBLASLT_MATMUL_DESC_TRANSA = 3;
    constexpr int CUBLASLT_MATMUL_DESC_TRANSB = 4;
    constexpr float ALPHA = 2;
    auto matrix = [&](int rows, int columns, bool is_transposed) {
        if (is_transposed) std::swap(rows, columns);
        return Matrix{rows, columns, rows + product.padding};
    };
    Matrix a = matrix(product.m, product.k, product.transposes_a);
    Matrix b = matrix(product.k + product.extra_b_rows, product.n, product.transposes_b);
    Matrix d = matrix(product.m, product.n, false);
    Queue queue(0);
    float *a_values = a.upload(queue, product.operands);
    float *b_values = b.upload(queue, product.operands);
    float *d_values = d.upload(queue, product.result) + product.d_offset;
    Handle a_layout = a.layout(product.operands);
    Handle b_layout = b.layout(product.operands);
    Handle d_layout = d.layout(product.result);

    Handle handle;
    Handle description;
    Handle preference;
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_TRANSA, &product.transposes_a,
                                   sizeof(int));
    cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_TRANSB, &product.transposes_b,
                                   sizeof(int));
    cublasLtMatmulPreferenceCreate(&preference);
    uint64_t algorithm[12];
    int found;
    bool is_refused =
        cublasLtMatmulAlgoGetHeuristic(handle, description, a_layout, b_layout, d_layout, d_layout,
                                       preference, 1, algorithm, &found) ||
        cublasLtMatmul(handle, description, &ALPHA, a_values, a_layout, b_values, b_layout, &product.beta,
                       d_values, d_layout, d_values, d_layout, algorithm, nullptr, 0, queue.stream);
    if (is_refused) return Outcome::REFUSED;

    size_t count = d.columns * d.leading_dimension;
    Floats values;
    if (product.result == CUDA_R_32F) {
        values = queue.read(d_values, count);
    } else {
        for (uint32_t bits : queue.read<uint16_t>(d_values, count)) {
            values.push_back(std::bit_cast<float>(bits << 16));
        }
    }
    for (size_t index = 0; index < count; index++) {
        int row = index % d.leading_dimension;
        int column = index / d.leading_dimension;
        float sum = product.beta * d.at(row, column);
        for (int depth = 0; depth < product.k; depth++) {
            sum += ALPHA * (product.transposes_a ? a.at(depth, row) : a.at(row, depth)) *
                   (product.transposes_b ? b.at(column, depth) : b.at(depth, column));
        }
        // The padding must be left as it was.
        if (values[index] != (row < d.rows ? sum : d.at(row, column))) return Outcome::WRONG;
    }
    return Outcome::RIGHT;
}

bool is_right(const Product &product) { return outcome_of(product) == Outcome::RIGHT; }
bool is_refused(const Product &product) { return outcome_of(product) == Outcome::REFUSED; }

} // namespace

void test_cublaslt() {
    expect(is_right({}), "cuBLASLt multiplies matrices that are stored by columns");
    expect(is_refused({.extra_b_rows = 1}), "it refuses sizes that do not fit");
    expect(is_refused({.padding = -1}), "it refuses a leading dimension under the rows");
    expect(is_refused({.d_offset = 1}), "it refuses a misaligned pointer");
}

void test_products() {
    bool are_right = true;
    for (Type result : {CUDA_R_32F, CUDA_R_16BF}) {
        for (int form = 0; form < 4; form++) {
            for (int size : {1, 3, 8, 31, 33}) {
                are_right &= is_right({.result = result,
                                       .m = 2 * size - 1,
                                       .n = size + form,
                                       .k = size,
                                       .transposes_a = form / 2,
                                       .transposes_b = form % 2,
                                       .beta = float(size % 3)});
            }
        }
    }
    expect(are_right,
           "every transposition and type of result agrees with plain loops, around a tile's edges");
}

void test_fp8_rules() {
    constexpr Type FP8 = CUDA_R_8F_E4M3;
    bool needs_sm_89 = holds_apart([] {
        setenv("CUDA_EMULATOR_SM", "86", true);
        return is_right({}) && is_refused({.operands = FP8});
    });
    expect(needs_sm_89, "FP8 needs sm_89");
    expect(is_right({.operands = FP8}), "an FP8 product agrees with plain loops");
    expect(is_refused({.operands = FP8, .m = 48, .transposes_a = 0}), "FP8 needs A transposed");
    expect(is_refused({.operands = FP8, .n = 16, .transposes_b = 1}), "FP8 needs B as it is");
    expect(is_refused({.operands = FP8, .k = 40, .padding = 8}), "FP8 needs an aligned depth");
    expect(is_refused({.operands = FP8, .m = 36}), "FP8 needs aligned columns of D");
    expect(is_refused({.operands = FP8, .padding = 8}), "FP8 needs aligned leading dimensions");
}
