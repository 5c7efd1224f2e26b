// `scale · left · rightᵀ` without tensor cores, for a matmul that cuBLASLt has declined.
//
// A block computes TILE × TILE values of the output, and each thread one of them.

// A `[rows, depth]` operand, with the distances between its elements.
struct Operand {
    const void *values;
    unsigned rows;
    unsigned row_stride;
    unsigned depth_stride;
};

struct Arguments {
    Operand left;
    Operand right;
    void *output;
    unsigned depth;
    float scale;
    // Otherwise the product replaces the output. It needs `writes_f32`.
    bool adds_to_output;
    // Otherwise the operands are bf16.
    bool reads_fp8;
    // Otherwise the output is bf16.
    bool writes_f32;
};

DEVICE float from_fp8(unsigned code) {
    constexpr unsigned NAN_CODE = 0x7f;
    const unsigned bits = code & 0x7f;
    // The codes below 8 are subnormal. The others have an exponent whose bias is 7, and not 127.
    float magnitude = bits < 8 ? bits / 512.0f : __uint_as_float((bits + ((127 - 7) << 3)) << 20);
    if (bits == NAN_CODE) magnitude = __uint_as_float(0x7fc00000);
    return code & 0x80 ? -magnitude : magnitude;
}

DEVICE float load_or_zero(const Arguments &arguments, const Operand &operand, unsigned row,
                          unsigned k) {
    if (row >= operand.rows || k >= arguments.depth) return 0.0f;
    const size_t at = size_t(row) * operand.row_stride + size_t(k) * operand.depth_stride;
    return arguments.reads_fp8 ? from_fp8(static_cast<const fp8 *>(operand.values)[at])
                               : low_bf16(static_cast<const bf16 *>(operand.values)[at]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) tiled_matmul(const Arguments arguments) {
    // Both tiles are `[TILE, TILE + 1]`. The odd width spreads a column over the memory's banks.
    constexpr unsigned STRIDE = TILE + 1;
    extern __shared__ __align__(16) char shared_memory[];
    float *left_tile = reinterpret_cast<float *>(shared_memory);
    float *right_tile = left_tile + TILE * STRIDE;

    const unsigned tiles_across = (arguments.right.rows + TILE - 1) / TILE;
    const unsigned first_row = blockIdx.x / tiles_across * TILE;
    const unsigned first_column = blockIdx.x % tiles_across * TILE;
    const unsigned y = threadIdx.x / TILE;
    const unsigned x = threadIdx.x % TILE;

    float sum = 0;
    for (unsigned k = x; k - x < arguments.depth; k += TILE) {
        left_tile[y * STRIDE + x] = load_or_zero(arguments, arguments.left, first_row + y, k);
        right_tile[y * STRIDE + x] = load_or_zero(arguments, arguments.right, first_column + y, k);
        __syncthreads();
        UNROLLED_FOR(i, TILE) { sum += left_tile[y * STRIDE + i] * right_tile[x * STRIDE + i]; }
        __syncthreads();
    }

    if (first_row + y >= arguments.left.rows || first_column + x >= arguments.right.rows) return;
    const size_t at = size_t(first_row + y) * arguments.right.rows + first_column + x;
    sum *= arguments.scale;
    if (arguments.adds_to_output) {
        static_cast<float *>(arguments.output)[at] += sum;
    } else if (arguments.writes_f32) {
        static_cast<float *>(arguments.output)[at] = sum;
    } else {
        static_cast<bf16 *>(arguments.output)[at] = bf16(to_bf16_pair(sum, 0.0f));
    }
}
