// The forms in which activations pass between kernels. matrix.rs has the same structs.

// A matrix with a row for each token, most often some columns of a matmul's result. Work that would
// need a launch of its own is left to the kernel that reads it:
//
//     matrix[r, c] = values[s, c] · row_scales[s] · column_scales[c] + addend[s, c],  s = rows[r]
//
// All pointers but `values` may be null.
struct Matrix {
    const void *values;
    // An FP8 matmul leaves out the scale of each token, and that of each output feature.
    const float *row_scales;
    const float *column_scales;
    // The result of a LoRA branch.
    const bf16 *addend;
    const unsigned *rows;
    // The distances between the rows of `values` and of `addend`, in elements.
    unsigned stride;
    unsigned addend_stride;
    // Otherwise `values` are bf16.
    size_t is_f32;
};

// An RMS norm. A null `gain` stands for no norm at all.
struct Norm {
    const float *gain;
    float epsilon;
};

// Where a kernel writes the input of a matmul: as bf16 `values`, as FP8 `codes` with a scale for
// each token, or both. What is not wanted is null.
struct LinearInput {
    bf16 *values;
    fp8 *codes;
    float *scales;
};

// `VECTOR` values of one row, from `column` on.
DEVICE Vector load_vector(const Matrix &matrix, unsigned row, unsigned column) {
    const size_t source = matrix.rows ? matrix.rows[row] : row;
    const size_t start = source * matrix.stride + column;
    Vector x = matrix.is_f32 ? load_vector(static_cast<const float *>(matrix.values) + start)
                             : load_vector(static_cast<const bf16 *>(matrix.values) + start);
    if (matrix.row_scales) {
        const float row_scale = matrix.row_scales[source];
        const Vector column_scales = load_vector(matrix.column_scales + column);
        UNROLLED_FOR(i, VECTOR) { x.at[i] *= row_scale * column_scales.at[i]; }
    }
    if (matrix.addend) {
        const Vector addend = load_vector(matrix.addend + source * matrix.addend_stride + column);
        UNROLLED_FOR(i, VECTOR) { x.at[i] += addend.at[i]; }
    }
    return x;
}

// One value, for a matrix whose width need not be a multiple of `VECTOR`.
DEVICE float load_value(const Matrix &matrix, unsigned row, unsigned column) {
    const size_t source = matrix.rows ? matrix.rows[row] : row;
    const size_t at = source * matrix.stride + column;
    float x = matrix.is_f32 ? static_cast<const float *>(matrix.values)[at]
                            : low_bf16(static_cast<const bf16 *>(matrix.values)[at]);
    if (matrix.row_scales) x *= matrix.row_scales[source] * matrix.column_scales[column];
    if (matrix.addend) x += low_bf16(matrix.addend[source * matrix.addend_stride + column]);
    return x;
}
