// Runs the threads of a launch on one thread of the host.
//
// Blocks, warps and lanes go in a shuffled order, and each warp runs as far as it can before the next starts.
// So a kernel that lacks a barrier reads poison or stale values. A thread that waits for others is a fiber:
// it has a stack of its own, and at each barrier or warp-level operation it switches to its warp's next lane.
// The last lane switches back to the scheduler.

#include <algorithm>
#include <climits>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <numeric>
#include <random>
#include <sys/mman.h>

#include "threads.h"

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

enum class State { READY, AT_WARP_OPERATION, AT_WARP_INSTRUCTION, AT_BARRIER, DONE };

struct Thread {
    Dim3 index;
    unsigned lane;
    State state;
    void *stack_pointer;
    // Where it waits, and what it has brought: a value, a vote or the instruction.
    int line;
    unsigned long long value;
    AsyncCopies copies;
};

// The driver's mutex guards all of this.
const Launch *launch;
ThreadView *view;
// They are never destroyed, as a launch may run on another thread while the process exits.
Thread *const threads = new Thread[MAX_THREADS];
Thread *running;
// The next of a warp's lanes to run, in a list that ends with null.
Thread **next_lane;
void *scheduler_stack_pointer;
std::minstd_rand generator(setting("SEED", 1));
Fault fault;
sigjmp_buf after_fault;
struct sigaction earlier_handlers[NSIG];

// A signal on any other thread is the program's own.
thread_local bool is_in_kernel __attribute__((tls_model("initial-exec")));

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

void enter(Thread *thread) {
    running = thread;
    view->thread_index = thread->index;
    view->lane = thread->lane;
}

// The switch comes last, here and in the callers, so that it jumps straight into the next lane's kernel. The
// host would mispredict a return after it.
void suspend(State state, int line, unsigned long long value) {
    Thread *thread = running;
    thread->state = state;
    thread->line = line;
    thread->value = value;
    Thread *next = *next_lane++;
    if (next) enter(next);
    switch_stacks(&thread->stack_pointer, next ? next->stack_pointer : scheduler_stack_pointer);
}

void connect_kernel() {
    view->barrier = [](int line, bool vote) { suspend(State::AT_BARRIER, line, vote); };
    view->exchange = [](int line, unsigned long long value) {
        suspend(State::AT_WARP_OPERATION, line, value);
    };
    view->run_with_warp = [](int line, WarpInstruction instruction) {
        suspend(State::AT_WARP_INSTRUCTION, line, unsigned(instruction));
    };
    view->start_copy = [](unsigned to, const char *from, unsigned bytes) {
        running->copies.start(to, from, bytes);
    };
    view->commit_copies = [] { running->copies.commit(); };
    view->wait_for_copies = [](unsigned groups_left) { running->copies.wait(groups_left); };
    view->trap = [] { stop_launch(CUDA_ERROR_LAUNCH_FAILED, "called __trap"); };
}

void fiber_main() {
    launch->kernel->run_thread(launch->arguments);
    suspend(State::DONE, 0, 0);
}

// Lays out a stack that `switch_stacks` leaves for `fiber_main`, aligned as after a call.
void *new_fiber(size_t thread) {
    void **top = stack_top(thread);
    top[-2] = reinterpret_cast<void *>(fiber_main);
    return top - 2 - SAVED_REGISTERS;
}

// Runs each lane that is ready, until it ends or waits.
void run_ready_lanes(Thread *lanes, unsigned count) {
    Thread *ready[WARP_SIZE + 1];
    unsigned ready_count = 0;
    unsigned flips = generator() % WARP_SIZE;
    for (unsigned turn = 0; turn < WARP_SIZE; turn++) {
        unsigned lane = turn ^ flips;
        if (lane < count && lanes[lane].state == State::READY) ready[ready_count++] = &lanes[lane];
    }
    ready[ready_count] = nullptr;
    if (!launch->kernel->synchronizes) {
        for (unsigned at = 0; at < ready_count; at++) {
            enter(ready[at]);
            launch->kernel->run_thread(launch->arguments);
            running->state = State::DONE;
        }
    } else if (ready_count > 0) {
        enter(ready[0]);
        next_lane = ready + 1;
        switch_stacks(&scheduler_stack_pointer, running->stack_pointer);
        next_lane = nullptr;
    }
}

// Runs the instruction that the whole warp waits at, if there is one.
bool finish_instruction(Thread *lanes, unsigned count) {
    if (count < WARP_SIZE) return false;
    for (Thread *lane = lanes; lane < lanes + WARP_SIZE; lane++) {
        if (lane->state != State::AT_WARP_INSTRUCTION) return false;
        if (lane->line != lanes->line || lane->value != lanes->value) return false;
    }
    run_instruction(WarpInstruction(lanes->value), view->registers);
    for (Thread *lane = lanes; lane < lanes + WARP_SIZE; lane++) {
        lane->state = State::READY;
    }
    return true;
}

// Lets some of the lanes at warp-level operations go on, if there are any.
bool finish_exchange(Thread *lanes, unsigned count) {
    // Of lanes that have diverged, those furthest behind in the source go on, so that they can catch up.
    int earliest_line = INT_MAX;
    for (Thread *lane = lanes; lane < lanes + count; lane++) {
        if (lane->state == State::AT_WARP_OPERATION) earliest_line = std::min(earliest_line, lane->line);
    }
    if (earliest_line == INT_MAX) return false;
    unsigned active = 0;
    for (unsigned lane = 0; lane < count; lane++) {
        if (lanes[lane].state != State::AT_WARP_OPERATION || lanes[lane].line != earliest_line) continue;
        active |= 1u << lane;
        view->exchanged.values[lane] = lanes[lane].value;
        lanes[lane].state = State::READY;
    }
    view->exchanged.active = active;
    return true;
}

// Runs a warp until each of its lanes has ended or has reached a barrier.
void run_warp(Thread *lanes, unsigned count) {
    do {
        run_ready_lanes(lanes, count);
    } while (finish_instruction(lanes, count) || finish_exchange(lanes, count));
    for (Thread *lane = lanes; lane < lanes + count; lane++) {
        if (lane->state == State::AT_WARP_INSTRUCTION) {
            stop_launch(CUDA_ERROR_ILLEGAL_INSTRUCTION, "has an mma or ldmatrix without all 32 lanes");
        }
    }
}

void run_block(unsigned thread_count) {
    memset(view->shared_memory, POISON, launch->shared_bytes);
    for (unsigned at = 0; at < thread_count; at++) {
        threads[at].state = State::READY;
        threads[at].copies.forget();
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
        view->has_any_vote = false;
        for (Thread *thread = threads; thread < threads + thread_count; thread++) {
            if (thread->state == State::DONE) continue;
            if (waiting && waiting->line != thread->line) {
                stop_launch(CUDA_ERROR_LAUNCH_FAILED, "has threads of one block at different barriers");
            }
            waiting = thread;
            view->has_any_vote |= thread->value != 0;
            thread->state = State::READY;
        }
        if (!waiting) return;
    }
}

Dim3 position(size_t index, Dim3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

void run_blocks() {
    view = launch->kernel->view;
    connect_kernel();
    view->block_size = launch->block_size;
    view->grid_size = launch->grid_size;
    size_t shared_bytes = (launch->shared_bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
    view->shared_memory = shared_memory_end() - shared_bytes;

    unsigned thread_count = view->block_size.x * view->block_size.y * view->block_size.z;
    for (unsigned at = 0; at < thread_count; at++) {
        threads[at].index = position(at, view->block_size);
        threads[at].lane = at % WARP_SIZE;
    }
    // The blocks start anywhere and go either way. A full shuffle would only add misses of the host's cache.
    size_t block_count = size_t(view->grid_size.x) * view->grid_size.y * view->grid_size.z;
    size_t block = generator() % block_count;
    size_t step = generator() % 2 ? 1 : block_count - 1;
    for (size_t done = 0; done < block_count; done++) {
        view->block_index = position(block, view->grid_size);
        run_block(thread_count);
        block = (block + step) % block_count;
    }
}

} // namespace

void stop_launch(CUresult error, const char *cause) {
    fault = {error, cause};
    siglongjmp(after_fault, 1);
}

char *shared_chunk(unsigned address) {
    size_t offset = address - SHARED_ADDRESS;
    if (offset + CHUNK_BYTES > launch->shared_bytes) {
        stop_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "gave ldmatrix or cp.async an address outside shared memory");
    }
    if (offset % CHUNK_BYTES) {
        stop_launch(CUDA_ERROR_MISALIGNED_ADDRESS, "gave ldmatrix or cp.async a misaligned shared address");
    }
    return view->shared_memory + offset;
}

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
