// CUDA C++'s built-in names, for kernels that are compiled for the host. It has those that the kernels of
// Fulmen and Burn use. Any other is a compile error, and never a guess.
#pragma once

#include "kernel_interface.h"
#include "vector_types.h"

typedef __SIZE_TYPE__ size_t;

// host_source.cpp deals with `__global__`, `__launch_bounds__` and `__shared__`.
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// A barrier is a call to the driver, and the compiler must assume that other threads wrote memory during it.
#define __restrict__

namespace emulator {

static ThreadView view;

template <typename To, typename From> __forceinline__ To same_bits(From value) {
    To result{};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

// Waits for the other lanes, and stops the kernel if `mask` names one that did not come.
template <typename T> __forceinline__ const WarpExchange *exchange(unsigned mask, T value, int line) {
    view.exchange(line, same_bits<unsigned long long>(value));
    if (mask & ~view.exchanged.active) __builtin_trap();
    return &view.exchanged;
}

// The value that lane `source` brought. CUDA leaves an absent lane's undefined, so that is poison.
template <typename T> __forceinline__ T shuffle(unsigned mask, T value, unsigned source, int line) {
    const WarpExchange *all = exchange(mask, value, line);
    return same_bits<T>(mask >> source & 1 ? all->values[source] : ~0ull);
}

// The first of a kernel's launch bounds. The others only guide NVIDIA's compiler.
constexpr unsigned max_threads(unsigned threads, unsigned = 0, unsigned = 0) { return threads; }

template <typename T> constexpr bool IS_POINTER = false;
template <typename T> constexpr bool IS_POINTER<T *> = true;

// Describes a kernel from its type, as the stand-in NVRTC asks after the kernel's source.
template <auto function> struct Describe;
template <typename... Types, void (*function)(Types...)> struct Describe<function> {
    static constexpr Parameter parameters[] = {{sizeof(Types), IS_POINTER<Types>}..., {}};

    template <unsigned... at> static void run_thread(void **arguments) {
        function(*static_cast<Types *>(arguments[at])...);
    }

    static constexpr Kernel kernel(unsigned max_threads, bool synchronizes) {
        constexpr unsigned count = sizeof...(Types);
        return {run_thread<__integer_pack(count)...>, parameters, count, max_threads, synchronizes, &view};
    }
};

} // namespace emulator

#include "ptx_instructions.h"

#define threadIdx (emulator::view.thread_index)
#define blockIdx (emulator::view.block_index)
#define blockDim (emulator::view.block_size)
#define gridDim (emulator::view.grid_size)
constexpr int warpSize = emulator::WARP_SIZE;

// Synchronization and warp-level operations.

__forceinline__ void __syncthreads(int line = __builtin_LINE()) { emulator::view.barrier(line, false); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
    emulator::view.barrier(line, vote != 0);
    return emulator::view.has_any_vote;
}
// Lanes that have ended need not come, so the mask is not checked.
__forceinline__ void __syncwarp(unsigned = ~0u, int line = __builtin_LINE()) {
    emulator::exchange(0, 0, line);
}
inline unsigned __activemask(int line = __builtin_LINE()) { return emulator::exchange(0, 0, line)->active; }
// Only one thread runs at a time, so memory is always in order.
inline void __threadfence() {}

// A shuffle works within groups of `width` lanes. A lane whose source is out of reach keeps its own value.
template <typename T>
__forceinline__ T __shfl_sync(unsigned mask, T value, unsigned lane, unsigned width = warpSize,
                              int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, emulator::view.lane / width * width + lane % width, line);
}
template <typename T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, unsigned bits, unsigned width = warpSize,
                                  int line = __builtin_LINE()) {
    unsigned lane = emulator::view.lane;
    return emulator::shuffle(mask, value, (lane ^ bits) / width <= lane / width ? lane ^ bits : lane, line);
}
template <typename T>
__forceinline__ T __shfl_up_sync(unsigned mask, T value, unsigned by, unsigned width = warpSize,
                                 int line = __builtin_LINE()) {
    unsigned lane = emulator::view.lane;
    return emulator::shuffle(mask, value, by <= lane % width ? lane - by : lane, line);
}
template <typename T>
__forceinline__ T __shfl_down_sync(unsigned mask, T value, unsigned by, unsigned width = warpSize,
                                   int line = __builtin_LINE()) {
    unsigned lane = emulator::view.lane;
    return emulator::shuffle(mask, value, by < width - lane % width ? lane + by : lane, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const emulator::WarpExchange *all = emulator::exchange(mask, vote, line);
    unsigned votes = 0;
    for (int lane = 0; lane < warpSize; lane++) {
        votes |= unsigned(all->values[lane] != 0) << lane;
    }
    return votes & mask;
}
inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    return __ballot_sync(mask, vote, line) != 0;
}
inline bool __all_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    return __ballot_sync(mask, vote, line) == mask;
}

[[noreturn]] inline void __trap() {
    emulator::view.trap();
    __builtin_unreachable();
}

// Memory.

inline size_t __cvta_generic_to_shared(const void *pointer) {
    return size_t(pointer) - size_t(emulator::view.shared_memory) + emulator::SHARED_ADDRESS;
}

// These only choose a card's caches.
template <typename T> inline T __ldg(const T *address) { return *address; }
template <typename T> inline T __ldcg(const T *address) { return *address; }

inline unsigned atomicInc(unsigned *counter, unsigned limit) {
    unsigned old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

// Arithmetic.

template <typename T> inline T min(T a, T b) { return b < a ? b : a; }
template <typename T> inline T max(T a, T b) { return a < b ? b : a; }
// As on a GPU, these return the other argument in place of NaN.
inline float fminf(float a, float b) { return b < a || a != a ? b : a; }
inline float fmaxf(float a, float b) { return a < b || a != a ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline int abs(int x) { return x < 0 ? -x : x; }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float exp(float x) { return __builtin_expf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float log1p(float x) { return __builtin_log1pf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float erf(float x) { return __builtin_erff(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }

inline float fabsf(float x) { return fabs(x); }
inline float expf(float x) { return exp(x); }
inline float __expf(float x) { return exp(x); }
inline float exp2f(float x) { return __builtin_exp2f(x); }
inline float logf(float x) { return log(x); }
inline float log2f(float x) { return __builtin_log2f(x); }
inline float log1pf(float x) { return log1p(x); }
inline float sqrtf(float x) { return sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline float tanhf(float x) { return tanh(x); }
inline float erff(float x) { return erf(x); }
inline float sinf(float x) { return sin(x); }
inline float cosf(float x) { return cos(x); }
inline float fmaf(float x, float y, float z) { return fma(x, y, z); }
// A card multiplies by the reciprocal, which it flushes to zero if that is subnormal.
inline float __fdividef(float x, float y) {
    return fabs(y) > 0x1p126f ? x * __builtin_copysignf(0, y) : x / y;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline float __uint_as_float(unsigned bits) { return emulator::same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::same_bits<unsigned>(value); }
inline float __int_as_float(int bits) { return emulator::same_bits<float>(bits); }
inline int __float_as_int(float value) { return emulator::same_bits<int>(value); }
