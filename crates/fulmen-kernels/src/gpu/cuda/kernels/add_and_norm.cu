// Adds a branch to the residual stream, and normalizes the sum for the next matmul:
//
//     sum    = (residual + branch_norm(branch)) · scale
//     normed = norm(sum)
//
// The branch, each norm and each result may be absent. A block takes one token.

struct Arguments {
    Matrix residual;
    Matrix branch;
    Norm branch_norm;
    Norm norm;
    float *sum;
    LinearInput normed;
    float scale;
};

// Past the row's end, the items are zero.
DEVICE void load_row(const Matrix &matrix, Vector (&row)[ITEMS]) {
    UNROLLED_FOR(item, ITEMS) {
        const bool is_present = matrix.values && column_of(item) < WIDTH;
        row[item] = is_present ? load_vector(matrix, blockIdx.x, column_of(item)) : Vector{};
    }
}

DEVICE void normalize_row(const Norm &norm, Vector (&row)[ITEMS]) {
    if (!norm.gain) return;
    float squares = 0;
    UNROLLED_FOR(item, ITEMS) { squares += sum_of_squares(row[item]); }
    const float factor = inverse_rms(sum_over_block(squares), WIDTH, norm.epsilon);
    UNROLLED_FOR(item, ITEMS) {
        if (column_of(item) >= WIDTH) continue;
        row[item] = normalized(row[item], factor, norm.gain + column_of(item));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) add_and_norm(const Arguments arguments) {
    Vector row[ITEMS];
    load_row(arguments.branch, row);
    normalize_row(arguments.branch_norm, row);

    UNROLLED_FOR(item, ITEMS) {
        const unsigned column = column_of(item);
        if (column >= WIDTH) continue;
        const Vector residual = load_vector(arguments.residual, blockIdx.x, column);
        UNROLLED_FOR(i, VECTOR) {
            row[item].at[i] = (residual.at[i] + row[item].at[i]) * arguments.scale;
        }
        if (arguments.sum) {
            store_vector(arguments.sum + size_t(blockIdx.x) * WIDTH + column, row[item]);
        }
    }

    normalize_row(arguments.norm, row);
    uint4 rounded[ITEMS];
    UNROLLED_FOR(item, ITEMS) { rounded[item] = to_bf16(row[item]); }
    write_row(arguments.normed, rounded);
}
