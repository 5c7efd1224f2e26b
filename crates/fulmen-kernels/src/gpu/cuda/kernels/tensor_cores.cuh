// Products of 16 × 16 pieces of bf16 matrices on tensor cores, for the attention kernels.
//
// A piece is spread over the registers of a warp, in the layout that the PTX manual gives for
// `mma.m16n8k16`. The operands come from tiles in shared memory, which are stored row by row.

constexpr unsigned PIECE = 16;

// A tile of heads has a row of PADDED_DIM values for each, which are zero from HEAD_DIM on. Rows
// are 16 bytes further apart than that, so that eight of them start in eight different banks.
constexpr unsigned HEAD_BYTES = PADDED_DIM * sizeof(bf16) + 16;

// A piece in bf16, as the four 8 × 8 matrices that `ldmatrix` loads.
struct Piece {
    unsigned at[4];
};

// A piece in f32. A lane holds two of its rows and four of its columns.
struct Sums {
    float at[8];

    // Which of the lane's two rows a cell is in.
    static DEVICE unsigned side(unsigned cell) { return cell / 2 % 2; }
    // Four adjacent lanes hold the same two rows.
    static DEVICE unsigned row(unsigned side) { return threadIdx.x % WARP / 4 + 8 * side; }
    // An even cell and the next one are neighbours in a row.
    static DEVICE unsigned column(unsigned cell) {
        return cell / 4 * 8 + threadIdx.x % 4 * 2 + cell % 2;
    }
};

constexpr unsigned CELLS = 8;
constexpr unsigned LANES_PER_ROW = 4;

DEVICE Piece load_matrices(unsigned address) {
    Piece piece;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(piece.at[0]), "=r"(piece.at[1]), "=r"(piece.at[2]), "=r"(piece.at[3])
                 : "r"(address)
                 : "memory");
    return piece;
}

// In the three loads below, `corner` is the address of the piece's first value, and each lane gives
// the address of one row of one 8 × 8 matrix.

// The piece as the `A` of `A · B`.
DEVICE Piece load_left(unsigned corner, unsigned row_bytes) {
    const unsigned lane = threadIdx.x % WARP;
    return load_matrices(corner + lane % 16 * row_bytes + lane / 16 * 16);
}

// The piece's transpose as the `B` of `A · B`, as the keys are in `Q · Kᵀ`.
DEVICE Piece load_right_transposed(unsigned corner, unsigned row_bytes) {
    const unsigned lane = threadIdx.x % WARP;
    return load_matrices(corner + (lane / 16 * 8 + lane % 8) * row_bytes + lane / 8 % 2 * 16);
}

// The piece as the `B` of `A · B`, as the values are in `P · V`.
DEVICE Piece load_right(unsigned corner, unsigned row_bytes) {
    const unsigned lane = threadIdx.x % WARP;
    const unsigned address = corner + lane % 16 * row_bytes + lane / 16 * 16;
    Piece piece;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(piece.at[0]), "=r"(piece.at[1]), "=r"(piece.at[2]), "=r"(piece.at[3])
                 : "r"(address)
                 : "memory");
    return piece;
}

// Sums are laid out as the `A` of a product is, so they need only be rounded to become one.
DEVICE Piece to_left(const Sums &sums) {
    return {{to_bf16_pair(sums.at[0], sums.at[1]), to_bf16_pair(sums.at[2], sums.at[3]),
             to_bf16_pair(sums.at[4], sums.at[5]), to_bf16_pair(sums.at[6], sums.at[7])}};
}

// `sums += a · b`. The instruction computes eight columns at a time.
DEVICE void multiply_add(Sums &sums, const Piece &a, const Piece &b) {
    UNROLLED_FOR(half, 2) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                     : "+f"(sums.at[4 * half]), "+f"(sums.at[4 * half + 1]),
                       "+f"(sums.at[4 * half + 2]), "+f"(sums.at[4 * half + 3])
                     : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[2 * half]),
                       "r"(b.at[2 * half + 1]));
    }
}

// The address of a piece within a tile of heads, counted in pieces.
DEVICE unsigned piece_at(unsigned tile, unsigned down, unsigned across) {
    return tile + down * PIECE * HEAD_BYTES + across * PIECE * sizeof(bf16);
}

// Starts to copy a head to a row of a tile. `COPIERS` adjacent threads share the work.
template <unsigned COPIERS> DEVICE void copy_head(unsigned tile, unsigned row, const bf16 *head) {
    UNROLLED_FOR(turn, (PADDED_DIM / VECTOR + COPIERS - 1) / COPIERS) {
        const unsigned dimension = (turn * COPIERS + threadIdx.x % COPIERS) * VECTOR;
        if (dimension >= PADDED_DIM) continue;
        const bool is_present = dimension < HEAD_DIM;
        copy_async(tile + row * HEAD_BYTES + dimension * sizeof(bf16),
                   is_present ? head + dimension : head, is_present);
    }
}

// Both attention kernels compute `eˣ` as `2^(x · LOG2_E)`, which is a single instruction.
constexpr float LOG2_E = 1.44269504f;

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// The mask's tables, which gpu/attention/tiles.rs describes.
struct Range {
    unsigned start;
    unsigned end;

    DEVICE bool contains(unsigned index) const { return index >= start && index < end; }
};

struct MaskTile {
    Range rows;
    Range segments;
};
