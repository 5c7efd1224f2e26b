// Joins the results of flash_attention.cu on several parts of the keys, as the input of the next
// matmul. Each part counts in proportion to its softmax's divisor. A block takes one query.

struct Arguments {
    // `[parts, queries, WIDTH]`
    const float *outputs;
    // `[parts, queries, heads]`. It is minus infinity for a part in which a query sees no key.
    const float *logsumexp;
    // If not null, the output is multiplied by the sigmoid of these: `[queries, WIDTH]`
    const bf16 *gates;
    LinearInput output;
    unsigned parts;
};

DEVICE Vector merge_vector(const Arguments &arguments, size_t start) {
    const size_t part_values = size_t(gridDim.x) * WIDTH;
    float largest = -1e30f;
    for (unsigned part = 0; part < arguments.parts; part++) {
        largest = fmaxf(largest, arguments.logsumexp[(part * part_values + start) / HEAD_DIM]);
    }
    Vector sum = {};
    float total = 0;
    for (unsigned part = 0; part < arguments.parts; part++) {
        const size_t at = part * part_values + start;
        const float weight = __expf(arguments.logsumexp[at / HEAD_DIM] - largest);
        const Vector output = load_vector(arguments.outputs + at);
        UNROLLED_FOR(i, VECTOR) { sum.at[i] += weight * output.at[i]; }
        total += weight;
    }
    UNROLLED_FOR(i, VECTOR) { sum.at[i] = __fdividef(sum.at[i], total); }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    merge_attention(const Arguments arguments) {
    uint4 row[ITEMS] = {};
    UNROLLED_FOR(item, ITEMS) {
        if (column_of(item) >= WIDTH) continue;
        const size_t start = size_t(blockIdx.x) * WIDTH + column_of(item);
        Vector x = merge_vector(arguments, start);
        if (arguments.gates) {
            const Vector gates = load_vector(arguments.gates + start);
            UNROLLED_FOR(i, VECTOR) { x.at[i] *= sigmoid(gates.at[i]); }
        }
        row[item] = to_bf16(x);
    }
    write_row(arguments.output, row);
}
