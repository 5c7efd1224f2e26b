// What a kernel that was compiled for the host and the stand-in driver know of each other.
// It includes nothing, because it is compiled with every kernel.
#pragma once

namespace emulator {

constexpr unsigned WARP_SIZE = 32;

struct Dim3 {
    unsigned x, y, z;
};

// What the lanes of a warp brought to one warp-level operation.
struct WarpExchange {
    // A bit for each lane that took part.
    unsigned active;
    unsigned long long values[WARP_SIZE];
};

// The running thread's view of its launch. The driver fills it in before it runs or resumes a thread.
struct ThreadView {
    Dim3 thread_index, block_index, block_size, grid_size;
    unsigned lane;
    char *shared_memory;
    // Both wait for other threads. `line` says where in the source the call is.
    void (*barrier)(int line);
    const WarpExchange *(*exchange)(int line, unsigned long long value);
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
