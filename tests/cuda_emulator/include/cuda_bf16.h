// The type `__nv_bfloat16`. Kernels only store it, so it has conversions and no arithmetic of its own.
#pragma once

#include "number_formats.h"

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;
    __nv_bfloat16(float value) : bits(emulator::to_bf16(value)) {}

    operator float() const { return emulator::from_bf16(bits); }
};
