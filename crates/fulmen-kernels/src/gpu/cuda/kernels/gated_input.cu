// `activation(gate) · value`, as the input of the next matmul. A block takes one token.
//
// With `u = linear·x + cubic·x³`, SiLU and the tanh GELU are both `x·sigmoid(u)`.

struct Arguments {
    Matrix gate;
    Matrix value;
    LinearInput output;
    float linear;
    float cubic;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_input(const Arguments arguments) {
    uint4 row[ITEMS] = {};
    UNROLLED_FOR(item, ITEMS) {
        if (column_of(item) >= WIDTH) continue;
        const Vector gate = load_vector(arguments.gate, blockIdx.x, column_of(item));
        Vector value = load_vector(arguments.value, blockIdx.x, column_of(item));
        UNROLLED_FOR(i, VECTOR) {
            const float x = gate.at[i];
            value.at[i] *= x * sigmoid(x * (x * x * arguments.cubic + arguments.linear));
        }
        row[item] = to_bf16(value);
    }
    write_row(arguments.output, row);
}
