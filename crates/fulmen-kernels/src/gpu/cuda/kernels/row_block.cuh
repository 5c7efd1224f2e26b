// For kernels in which a block of THREADS threads takes one row of WIDTH values. The row stays in
// registers, so that it is read and written once although a norm or an FP8 scale needs all of it.

// Each thread holds this many vectors of the row, which are called its items.
constexpr unsigned ITEMS = (WIDTH / VECTOR + THREADS - 1) / THREADS;

// An item's first column. That of a thread's last item may lie past the end of the row.
DEVICE unsigned column_of(unsigned item) { return (item * THREADS + threadIdx.x) * VECTOR; }

// Takes a value from each warp, and gives lane `n` of every warp that of warp `n`, or else zero.
DEVICE float exchange_between_warps(float value) {
    extern __shared__ __align__(16) char shared_memory[];
    float *by_warp = reinterpret_cast<float *>(shared_memory);
    const unsigned lane = threadIdx.x % WARP;
    // An earlier exchange may still be reading.
    __syncthreads();
    if (lane == 0) by_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane < THREADS / WARP ? by_warp[lane] : 0.0f;
}

DEVICE float sum_over_block(float value) {
    return sum_over_lanes<WARP>(exchange_between_warps(sum_over_lanes<WARP>(value)));
}

// For values that are not negative.
DEVICE float max_over_block(float value) {
    return max_over_lanes<WARP>(exchange_between_warps(max_over_lanes<WARP>(value)));
}

// Writes the block's row, which is in bf16 and has zeros past its end, as the input of a matmul.
DEVICE void write_row(const LinearInput &output, const uint4 (&items)[ITEMS]) {
    const size_t start = size_t(blockIdx.x) * WIDTH;
    if (output.values) {
        UNROLLED_FOR(item, ITEMS) {
            if (column_of(item) >= WIDTH) continue;
            *reinterpret_cast<uint4 *>(output.values + start + column_of(item)) = items[item];
        }
    }
    if (!output.codes) return;

    float largest = 0;
    UNROLLED_FOR(item, ITEMS) {
        const Vector x = from_bf16(items[item]);
        UNROLLED_FOR(i, VECTOR) { largest = fmaxf(largest, fabsf(x.at[i])); }
    }
    const float scale = fp8_scale(max_over_block(largest));
    if (threadIdx.x == 0) output.scales[blockIdx.x] = scale;
    UNROLLED_FOR(item, ITEMS) {
        if (column_of(item) >= WIDTH) continue;
        *reinterpret_cast<uint2 *>(output.codes + start + column_of(item)) =
            to_fp8(from_bf16(items[item]), scale);
    }
}
