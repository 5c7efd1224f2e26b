// `cp.async`. A copy poisons its destination when it starts, and fills it only when its thread waits for it.
// So a kernel that reads the destination too early, or starts a copy over what others still read, gets
// poison.

#include <cstring>

#include "threads.h"

namespace emulator {

void AsyncCopies::start(unsigned to, const char *from, unsigned source_bytes) {
    if (source_bytes > CHUNK_BYTES) {
        stop_launch(CUDA_ERROR_ILLEGAL_INSTRUCTION, "gave cp.async a source of more than 16 bytes");
    }
    if (reinterpret_cast<uintptr_t>(from) % CHUNK_BYTES) {
        stop_launch(CUDA_ERROR_MISALIGNED_ADDRESS, "gave cp.async a source that is not aligned to 16 bytes");
    }
    Copy copy{shared_chunk(to), committed_groups, {}};
    // The source is read at once, so that a bad address is a fault even if nothing waits for the copy.
    if (source_bytes) memcpy(copy.bytes, from, source_bytes);
    memset(copy.to, POISON, CHUNK_BYTES);
    pending.push_back(copy);
}

void AsyncCopies::wait(unsigned groups_left) {
    auto copy = pending.begin();
    for (; copy != pending.end() && copy->group + groups_left < committed_groups; ++copy) {
        memcpy(copy->to, copy->bytes, CHUNK_BYTES);
    }
    pending.erase(pending.begin(), copy);
}

} // namespace emulator
