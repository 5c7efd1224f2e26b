// Copies from global to shared memory that run while the thread goes on. They need sm_80.

// A place in shared memory, in the form that PTX instructions take.
DEVICE unsigned shared_address(const void *pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes. Without `is_present`, it writes zeros and does not read `source`.
DEVICE void copy_async(unsigned target, const void *source, bool is_present = true) {
    const unsigned source_bytes = is_present ? 16 : 0;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(source), "r"(source_bytes)
                 : "memory");
}

// Waits for this thread's copies. Other threads may read them only after a barrier.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
