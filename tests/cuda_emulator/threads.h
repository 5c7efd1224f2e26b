// What the scheduler of threads shares with the instructions that it runs for them.
#pragma once

#include "emulator.h"

namespace emulator {

// What `cp.async` copies, and the size of a row of `ldmatrix`.
constexpr size_t CHUNK_BYTES = 16;

// threads.cpp

// Ends the running launch with a fault.
[[noreturn]] void stop_launch(CUresult error, const char *cause);
// The 16 bytes at a 32-bit shared address. The launch has a fault unless they are aligned and the block's.
char *shared_chunk(unsigned address);

// tensor_cores.cpp

void run_instruction(WarpInstruction instruction, WarpRegisters &registers);

// async_copies.cpp

// The copies that one thread has started and has not waited for.
class AsyncCopies {
  public:
    // Copies `source_bytes` to a shared address, and zeros up to 16 bytes.
    void start(unsigned to, const char *from, unsigned source_bytes);
    void commit() { committed_groups++; }
    // Finishes all committed groups but the latest `groups_left`.
    void wait(unsigned groups_left);
    void forget() { pending.clear(); }

  private:
    struct Copy {
        char *to;
        size_t group;
        char bytes[CHUNK_BYTES];
    };

    std::vector<Copy> pending;
    size_t committed_groups = 0;
};

} // namespace emulator
