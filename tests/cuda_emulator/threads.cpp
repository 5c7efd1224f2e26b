// Runs the threads of a launch on one thread of the host.
//
// Blocks, warps and lanes go in a shuffled order, and each warp runs as far as it can before the next starts.
// So a kernel that lacks a barrier reads poison or stale values. A thread that waits for others is a fiber:
// it has a stack of its own, and switches back to the scheduler at each barrier or warp-level operation.

#include <algorithm>
#include <climits>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <numeric>
#include <random>
#include <sys/mman.h>

#include "emulator.h"

// Saves the registers that a call must preserve and the stack pointer, and takes up those of another stack.
// `swapcontext` would do, but it makes a system call each time, and a large launch switches millions of
// times.
extern "C" void switch_stacks(void **save_to, void *resume_from);
asm(R"(
    .pushsection .text
    .local switch_stacks
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

namespace emulator {
namespace {

constexpr size_t PAGE = 4096;
constexpr size_t STACK_BYTES = 64 << 10;
constexpr size_t MAX_THREADS = 1024;
constexpr size_t SAVED_REGISTERS = 6;
constexpr size_t SHARED_BYTES = 256 << 10;
constexpr size_t SHARED_GUARD_BYTES = size_t(16) << 30;
constexpr size_t SHARED_ALIGNMENT = 16;

enum class State { READY, AT_WARP_OPERATION, AT_BARRIER, DONE };

struct Thread {
    Dim3 index;
    unsigned lane;
    State state;
    void *stack_pointer;
    // Where it waits, and what it has brought to a warp-level operation.
    int line;
    unsigned long long value;
};

// The driver's mutex guards all of this.
const Launch *launch;
Thread threads[MAX_THREADS];
Thread *running;
void *scheduler_stack_pointer;
WarpExchange latest_exchange;
std::minstd_rand generator(setting("SEED", 1));
Fault fault;
sigjmp_buf after_fault;
struct sigaction earlier_handlers[NSIG];

// A signal on any other thread is the program's own.
thread_local bool is_in_kernel __attribute__((tls_model("initial-exec")));

[[noreturn]] void stop_launch(CUresult error, const char *cause) {
    fault = {error, cause};
    siglongjmp(after_fault, 1);
}

void on_signal(int signal, siginfo_t *, void *) {
    if (!is_in_kernel) {
        // The instruction runs again, and its signal then goes where it would have gone.
        sigaction(signal, &earlier_handlers[signal], nullptr);
        return;
    }
    switch (signal) {
    case SIGSEGV: stop_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "went outside an allocation or its shared memory");
    case SIGILL:
        stop_launch(CUDA_ERROR_ILLEGAL_INSTRUCTION, "used a misaligned address or a wrong mask of lanes");
    default: stop_launch(CUDA_ERROR_LAUNCH_FAILED, "divided an integer by zero");
    }
}

bool catch_signals() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGILL, SIGFPE}) {
        sigaction(signal, &action, &earlier_handlers[signal]);
    }
    return true;
}

char *reserve_addresses(size_t bytes) {
    return static_cast<char *>(
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

// A block's shared memory ends here, so that it cannot go past what it asked for.
char *shared_memory_end() {
    static char *end = [] {
        char *start = reserve_addresses(SHARED_BYTES + SHARED_GUARD_BYTES);
        mprotect(start, SHARED_BYTES, PROT_READ | PROT_WRITE);
        return start + SHARED_BYTES;
    }();
    return end;
}

void **stack_top(size_t thread) {
    constexpr size_t STRIDE = PAGE + STACK_BYTES;
    static char *stacks = [] {
        char *start = reserve_addresses(MAX_THREADS * STRIDE);
        for (size_t at = 0; at < MAX_THREADS; at++) {
            mprotect(start + at * STRIDE + PAGE, STACK_BYTES, PROT_READ | PROT_WRITE);
        }
        return start;
    }();
    // The tops differ within their pages, or they would all compete for the same lines of the cache.
    return reinterpret_cast<void **>(stacks + (thread + 1) * STRIDE - thread % 16 * 256);
}

void suspend(State state, int line) {
    running->state = state;
    running->line = line;
    switch_stacks(&running->stack_pointer, scheduler_stack_pointer);
}

void wait_at_barrier(int line) { suspend(State::AT_BARRIER, line); }

const WarpExchange *wait_for_warp(int line, unsigned long long value) {
    running->value = value;
    suspend(State::AT_WARP_OPERATION, line);
    return &latest_exchange;
}

void fiber_main() {
    launch->kernel->run_thread(launch->arguments);
    suspend(State::DONE, 0);
}

// Lays out a stack that `switch_stacks` leaves for `fiber_main`, aligned as after a call.
void *new_fiber(size_t thread) {
    void **top = stack_top(thread);
    top[-2] = reinterpret_cast<void *>(fiber_main);
    return top - 2 - SAVED_REGISTERS;
}

void resume(Thread &thread) {
    launch->kernel->view->thread_index = thread.index;
    launch->kernel->view->lane = thread.lane;
    if (launch->kernel->synchronizes) {
        running = &thread;
        switch_stacks(&scheduler_stack_pointer, thread.stack_pointer);
    } else {
        launch->kernel->run_thread(launch->arguments);
        thread.state = State::DONE;
    }
}

// Runs a warp until each of its lanes has ended or has reached a barrier.
void run_warp(Thread *lanes, unsigned count) {
    while (true) {
        unsigned flips = generator() % WARP_SIZE;
        int earliest_line = INT_MAX;
        for (unsigned turn = 0; turn < WARP_SIZE; turn++) {
            if ((turn ^ flips) >= count) continue;
            Thread &thread = lanes[turn ^ flips];
            if (thread.state == State::READY) resume(thread);
            if (thread.state == State::AT_WARP_OPERATION)
                earliest_line = std::min(earliest_line, thread.line);
        }
        if (earliest_line == INT_MAX) return;

        // Of lanes that have diverged, those furthest behind in the source go on, so that they can catch up.
        latest_exchange.active = 0;
        for (unsigned lane = 0; lane < count; lane++) {
            if (lanes[lane].state != State::AT_WARP_OPERATION || lanes[lane].line != earliest_line) continue;
            latest_exchange.active |= 1u << lane;
            latest_exchange.values[lane] = lanes[lane].value;
            lanes[lane].state = State::READY;
        }
    }
}

void run_block(unsigned thread_count) {
    memset(launch->kernel->view->shared_memory, POISON, launch->shared_bytes);
    for (unsigned at = 0; at < thread_count; at++) {
        threads[at].state = State::READY;
        if (launch->kernel->synchronizes) threads[at].stack_pointer = new_fiber(at);
    }
    unsigned warps[MAX_THREADS / WARP_SIZE];
    unsigned warp_count = (thread_count + WARP_SIZE - 1) / WARP_SIZE;
    std::iota(warps, warps + warp_count, 0);
    while (true) {
        std::shuffle(warps, warps + warp_count, generator);
        for (unsigned at = 0; at < warp_count; at++) {
            unsigned first = warps[at] * WARP_SIZE;
            run_warp(threads + first, std::min(WARP_SIZE, thread_count - first));
        }
        const Thread *waiting = nullptr;
        for (Thread *thread = threads; thread < threads + thread_count; thread++) {
            if (thread->state == State::DONE) continue;
            if (waiting && waiting->line != thread->line) {
                stop_launch(CUDA_ERROR_LAUNCH_FAILED, "has threads of one block at different barriers");
            }
            waiting = thread;
            thread->state = State::READY;
        }
        if (!waiting) return;
    }
}

Dim3 position(size_t index, Dim3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

void run_blocks() {
    ThreadView &view = *launch->kernel->view;
    view.block_size = launch->block_size;
    view.grid_size = launch->grid_size;
    view.barrier = wait_at_barrier;
    view.exchange = wait_for_warp;
    size_t shared_bytes = (launch->shared_bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
    view.shared_memory = shared_memory_end() - shared_bytes;

    unsigned thread_count = view.block_size.x * view.block_size.y * view.block_size.z;
    for (unsigned at = 0; at < thread_count; at++) {
        threads[at].index = position(at, view.block_size);
        threads[at].lane = at % WARP_SIZE;
    }
    // The blocks start anywhere and go either way. A full shuffle would only add misses of the host's cache.
    size_t block_count = size_t(view.grid_size.x) * view.grid_size.y * view.grid_size.z;
    size_t block = generator() % block_count;
    size_t step = generator() % 2 ? 1 : block_count - 1;
    for (size_t done = 0; done < block_count; done++) {
        view.block_index = position(block, view.grid_size);
        run_block(thread_count);
        block = (block + step) % block_count;
    }
}

} // namespace

Fault run_grid(const Launch &to_run) {
    [[maybe_unused]] static bool catches = catch_signals();
    launch = &to_run;
    fault = {};
    is_in_kernel = true;
    if (sigsetjmp(after_fault, true) == 0) run_blocks();
    is_in_kernel = false;
    return fault;
}

} // namespace emulator
