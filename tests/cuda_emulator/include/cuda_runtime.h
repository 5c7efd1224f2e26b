// CUDA C++'s built-in names, for kernels that are compiled for the host. It has those that the kernels of
// Fulmen and Burn use. Any other is a compile error, and never a guess.
#pragma once

#include "kernel_interface.h"

typedef __SIZE_TYPE__ size_t;

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A barrier is a call to the driver, and the compiler must assume that other threads wrote memory during it.
#define __restrict__

namespace emulator {

static ThreadView view;

template <typename To, typename From> inline To same_bits(From value) {
    To result{};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

// Waits for the other lanes, and stops the kernel if `mask` names one that did not come.
template <typename T> inline const WarpExchange *exchange(unsigned mask, T value, int line) {
    const WarpExchange *all = view.exchange(line, same_bits<unsigned long long>(value));
    if (mask & ~all->active) __builtin_trap();
    return all;
}

// The value that lane `source` brought. CUDA leaves an absent lane's undefined, so that is poison.
template <typename T> inline T shuffle(unsigned mask, T value, unsigned source, int line) {
    const WarpExchange *all = exchange(mask, value, line);
    if (source >= WARP_SIZE) return value;
    return same_bits<T>(mask >> source & 1 ? all->values[source] : ~0ull);
}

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

#define threadIdx (emulator::view.thread_index)
#define blockIdx (emulator::view.block_index)
#define blockDim (emulator::view.block_size)
#define gridDim (emulator::view.grid_size)
constexpr int warpSize = emulator::WARP_SIZE;

// Synchronization and warp-level operations.

inline void __syncthreads(int line = __builtin_LINE()) { emulator::view.barrier(line); }
inline void __syncwarp(int line = __builtin_LINE()) { emulator::exchange(0, 0, line); }
inline unsigned __activemask(int line = __builtin_LINE()) { return emulator::exchange(0, 0, line)->active; }
// Only one thread runs at a time, so memory is always in order.
inline void __threadfence() {}

template <typename T>
inline T __shfl_sync(unsigned mask, T value, unsigned lane, int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, lane % warpSize, line);
}
template <typename T>
inline T __shfl_xor_sync(unsigned mask, T value, unsigned bits, int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, emulator::view.lane ^ bits, line);
}
template <typename T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned by, int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, emulator::view.lane - by, line);
}
template <typename T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned by, int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, emulator::view.lane + by, line);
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
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline float __uint_as_float(unsigned bits) { return emulator::same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::same_bits<unsigned>(value); }
