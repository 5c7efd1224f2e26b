// `mma` and `ldmatrix`, each done once for a whole warp. `WarpRegisters` describes their layouts.

#include <cstring>

#include "threads.h"

namespace emulator {
namespace {

constexpr int SIDE = 8;

using Row = uint16_t __attribute__((vector_size(SIDE * sizeof(uint16_t))));
using WideRow = uint32_t __attribute__((vector_size(SIDE * sizeof(uint32_t))));
using FloatRow = float __attribute__((vector_size(SIDE * sizeof(float))));

// What one register holds over the lanes of a warp.
struct Tile {
    Row rows[SIDE];
};

Tile tile_in(const unsigned (&lanes)[WARP_SIZE]) { return __builtin_bit_cast(Tile, lanes); }

// Interleaving the upper rows with the lower ones rotates the six bits of each value's index by one. Three
// such rounds thus swap its row with its column.
Tile transposed(Tile tile) {
    for (int round = 0; round < 3; round++) {
        Tile mixed;
        for (int row = 0; row < SIDE / 2; row++) {
            Row upper = tile.rows[row];
            Row lower = tile.rows[row + SIDE / 2];
            mixed.rows[2 * row] = __builtin_shuffle(upper, lower, Row{0, 8, 1, 9, 2, 10, 3, 11});
            mixed.rows[2 * row + 1] = __builtin_shuffle(upper, lower, Row{4, 12, 5, 13, 6, 14, 7, 15});
        }
        tile = mixed;
    }
    return tile;
}

void widen(const Tile &tile, FloatRow (&rows)[SIDE]) {
    for (int row = 0; row < SIDE; row++) {
        rows[row] = FloatRow(__builtin_convertvector(tile.rows[row], WideRow) << 16);
    }
}

void multiply(WarpRegisters &registers) {
    FloatRow a[4][SIDE];
    FloatRow b[2][SIDE];
    for (int at = 0; at < 4; at++) {
        widen(tile_in(registers.a[at]), a[at]);
    }
    for (int at = 0; at < 2; at++) {
        widen(transposed(tile_in(registers.b[at])), b[at]);
    }
    for (int half = 0; half < 2; half++) {
        FloatRow sums[SIDE];
        memcpy(sums, registers.sums[half], sizeof sums);
        for (int depth_half = 0; depth_half < 2; depth_half++) {
            // As floats in memory, A's values are broadcast by loads, which is quicker than by shuffles.
            auto left = reinterpret_cast<const float *>(a[half + 2 * depth_half]);
#pragma GCC unroll 1
            for (int depth = 0; depth < SIDE; depth++) {
                for (int row = 0; row < SIDE; row++) {
                    sums[row] += left[row * SIDE + depth] * b[depth_half][depth];
                }
            }
        }
        memcpy(registers.sums[half], sums, sizeof sums);
    }
}

void load_matrices(WarpRegisters &registers, bool transposes) {
    for (int matrix = 0; matrix < 4; matrix++) {
        Tile tile;
        for (int row = 0; row < SIDE; row++) {
            memcpy(&tile.rows[row], shared_chunk(registers.row_addresses[matrix * SIDE + row]), sizeof(Row));
        }
        if (transposes) tile = transposed(tile);
        memcpy(registers.loaded[matrix], &tile, sizeof tile);
    }
}

} // namespace

void run_instruction(WarpInstruction instruction, WarpRegisters &registers) {
    switch (instruction) {
    case WarpInstruction::MMA: return multiply(registers);
    case WarpInstruction::LDMATRIX: return load_matrices(registers, false);
    case WarpInstruction::LDMATRIX_TRANS: return load_matrices(registers, true);
    }
}

} // namespace emulator
