// What a kernel that was compiled for the host and the stand-in driver know of each other.
// It includes nothing, because it is compiled with every kernel.
#pragma once

namespace emulator {

constexpr unsigned WARP_SIZE = 32;

// The 32-bit address of a block's shared memory. It is not 0, so that an offset is no valid address.
constexpr unsigned SHARED_ADDRESS = 1 << 20;

struct Dim3 {
    unsigned x, y, z;
};

// What the lanes of a warp brought to one warp-level operation.
struct WarpExchange {
    // A bit for each lane that took part.
    unsigned active;
    unsigned long long values[WARP_SIZE];
};

// The instructions in which all lanes of a warp must take part.
enum class WarpInstruction { MMA, LDMATRIX, LDMATRIX_TRANS };

// The operands of those instructions, for each lane.
//
// In PTX's layouts, lane `l` has columns `2 (l % 4)` and `2 (l % 4) + 1` of row `l / 4` of an 8 × 8 tile. So
// the lanes' values, one after another, are that tile by rows.
struct alignas(64) WarpRegisters {
    // A's tiles: upper left, lower left, upper right and lower right.
    unsigned a[4][WARP_SIZE];
    // B's upper and lower tile, both transposed.
    unsigned b[2][WARP_SIZE];
    // C's upper and lower tile, which become D's.
    float sums[2][WARP_SIZE][2];
    // Lane `l` gives `ldmatrix` the address of row `l % 8` of tile `l / 8`.
    unsigned row_addresses[WARP_SIZE];
    unsigned loaded[4][WARP_SIZE];
};

// The running thread's view of its launch. The driver fills it in before it runs or resumes a thread.
struct ThreadView {
    Dim3 thread_index, block_index, block_size, grid_size;
    unsigned lane;
    char *shared_memory;

    // These wait for other threads. `line` says where in the source the call is. Each leaves its result in
    // the field after it.
    void (*barrier)(int line, bool vote);
    bool has_any_vote;
    void (*exchange)(int line, unsigned long long value);
    WarpExchange exchanged;
    void (*run_with_warp)(int line, WarpInstruction instruction);
    WarpRegisters registers;

    void (*start_copy)(unsigned to, const char *from, unsigned source_bytes);
    void (*commit_copies)();
    void (*wait_for_copies)(unsigned groups_left);
    void (*trap)();
};

struct Parameter {
    unsigned long size;
    bool is_pointer;
};

// A compiled module exports one of these for each kernel, named `emulated_` and the kernel's name.
struct Kernel {
    void (*run_thread)(void **arguments);
    const Parameter *parameters;
    unsigned parameter_count;
    // From `__launch_bounds__`.
    unsigned max_threads;
    // Whether its threads wait for each other, and so need a stack each.
    bool synchronizes;
    ThreadView *view;
};

} // namespace emulator
