// `silu(gate) · norm(heads)`, which ends Gated DeltaNet, as the input of the next matmul. The norm
// is over each head of HEAD_DIM values. A block takes one token.

struct Arguments {
    Matrix gate;
    Matrix heads;
    Norm norm;
    LinearInput output;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_norm(const Arguments arguments) {
    uint4 row[ITEMS] = {};
    UNROLLED_FOR(item, ITEMS) {
        const unsigned column = column_of(item);
        // A head lies in adjacent lanes of one warp, and every lane must take part in their sum.
        Vector x = column < WIDTH ? load_vector(arguments.heads, blockIdx.x, column) : Vector{};
        const float squares = sum_over_lanes<HEAD_DIM / VECTOR>(sum_of_squares(x));
        if (column >= WIDTH) continue;

        const float factor = inverse_rms(squares, HEAD_DIM, arguments.norm.epsilon);
        x = normalized(x, factor, arguments.norm.gain + column % HEAD_DIM);
        const Vector gate = load_vector(arguments.gate, blockIdx.x, column);
        UNROLLED_FOR(i, VECTOR) { x.at[i] *= gate.at[i] * sigmoid(gate.at[i]); }
        row[item] = to_bf16(x);
    }
    write_row(arguments.output, row);
}
