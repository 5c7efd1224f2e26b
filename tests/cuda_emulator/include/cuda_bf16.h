// The type `__nv_bfloat16`. Kernels only store it, so it has conversions and no arithmetic of its own.
#pragma once

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;

    // It rounds to the nearest value, and a tie to the even one.
    __nv_bfloat16(float value) {
        unsigned wide = __builtin_bit_cast(unsigned, value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }

    operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};
