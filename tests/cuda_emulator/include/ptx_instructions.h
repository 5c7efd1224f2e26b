// The PTX instructions that a kernel may have in `asm` statements. inline_ptx.cpp turns each statement into a
// call of one of these, whose parameters are the instruction's operands in the order of its text.
//
// It is a part of cuda_runtime.h, and uses what that has defined.
#pragma once

#include "number_formats.h"

namespace emulator::ptx {

// The type of the register that each constraint names.
template <char constraint> struct Register;
template <> struct Register<'h'> {
    using Type = unsigned short;
};
template <> struct Register<'r'> {
    using Type = unsigned;
};
template <> struct Register<'l'> {
    using Type = unsigned long long;
};
template <> struct Register<'f'> {
    using Type = float;
};

// NVRTC converts no operand, so neither does this.
template <char constraint, typename T>
constexpr bool FITS = sizeof(T) == sizeof(typename Register<constraint>::Type) &&
                      __is_same(T, float) == (constraint == 'f') && !__is_class(T);

template <char constraint, typename T> __forceinline__ auto input(T value) {
    static_assert(FITS<constraint, T>, "an asm operand's type does not fit its constraint");
    return __builtin_bit_cast(typename Register<constraint>::Type, value);
}

template <char constraint, typename T> __forceinline__ auto &output(T &variable) {
    static_assert(FITS<constraint, T>, "an asm operand's type does not fit its constraint");
    return reinterpret_cast<typename Register<constraint>::Type &>(variable);
}

// As with NVIDIA's assembler, an instruction that the target lacks is an error only in code that is kept.
[[gnu::error("this instruction needs a later --gpu-architecture")]] void needs_later_architecture();

__forceinline__ void mma(float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned a2,
                         unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3,
                         int line = __builtin_LINE()) {
    WarpRegisters &registers = view.registers;
    unsigned lane = view.lane;
    registers.a[0][lane] = a0;
    registers.a[1][lane] = a1;
    registers.a[2][lane] = a2;
    registers.a[3][lane] = a3;
    registers.b[0][lane] = b0;
    registers.b[1][lane] = b1;
    registers.sums[0][lane][0] = c0;
    registers.sums[0][lane][1] = c1;
    registers.sums[1][lane][0] = c2;
    registers.sums[1][lane][1] = c3;
    view.run_with_warp(line, WarpInstruction::MMA);
    d0 = registers.sums[0][lane][0];
    d1 = registers.sums[0][lane][1];
    d2 = registers.sums[1][lane][0];
    d3 = registers.sums[1][lane][1];
}

template <bool transposes>
__forceinline__ void ldmatrix(unsigned &d0, unsigned &d1, unsigned &d2, unsigned &d3, unsigned row_address,
                              int line = __builtin_LINE()) {
    WarpRegisters &registers = view.registers;
    unsigned lane = view.lane;
    registers.row_addresses[lane] = row_address;
    view.run_with_warp(line, transposes ? WarpInstruction::LDMATRIX_TRANS : WarpInstruction::LDMATRIX);
    d0 = registers.loaded[0][lane];
    d1 = registers.loaded[1][lane];
    d2 = registers.loaded[2][lane];
    d3 = registers.loaded[3][lane];
}

__forceinline__ void cp_async(unsigned to, unsigned long long from, unsigned source_bytes = 16) {
    view.start_copy(to, reinterpret_cast<const char *>(from), source_bytes);
}
__forceinline__ void cp_async_commit_group() { view.commit_copies(); }
__forceinline__ void cp_async_wait_group(unsigned groups_left) { view.wait_for_copies(groups_left); }
__forceinline__ void cp_async_wait_all() {
    view.commit_copies();
    view.wait_for_copies(0);
}

inline void cvt_bf16x2(unsigned &pair, float upper, float lower) {
    pair = unsigned(to_bf16(upper)) << 16 | to_bf16(lower);
}

inline void cvt_e4m3x2(unsigned short &pair, float upper, float lower) {
    pair = to_e4m3(upper) << 8 | to_e4m3(lower);
}

inline void ex2_ftz(float &power, float exponent) { power = exponent < -126 ? 0 : __builtin_exp2f(exponent); }

inline void min_nan(float &result, float a, float b) { result = a < b || a != a ? a : b; }
inline void max_nan(float &result, float a, float b) { result = a > b || a != a ? a : b; }

} // namespace emulator::ptx
