// Conversions between `float` and the bits of the narrower formats, for kernels and for the libraries.
#pragma once

namespace emulator {

// It rounds to the nearest value, and a tie to the even one.
inline unsigned short to_bf16(float value) {
    unsigned wide = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
}

inline float from_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }

// E4M3 has a sign, four bits of exponent with a bias of 7, and three of mantissa. It has no infinity.
constexpr unsigned E4M3_NAN = 0x7f;
constexpr unsigned E4M3_LARGEST = 0x7e;
constexpr unsigned E4M3_SMALLEST_NORMAL = 0x08;
constexpr float E4M3_SUBNORMAL_STEP = 0x1p-9f;
// A float has 20 more bits of mantissa, and its exponent's bias is 120 more.
constexpr unsigned E4M3_DROPPED_BITS = 20;
constexpr unsigned E4M3_BIAS_DIFFERENCE = 120 << 3;

inline float from_e4m3(unsigned char bits) {
    int code = bits & 0x7f;
    float normal = __builtin_bit_cast(float, (code + E4M3_BIAS_DIFFERENCE) << E4M3_DROPPED_BITS);
    float finite = code < int(E4M3_SMALLEST_NORMAL) ? code * E4M3_SUBNORMAL_STEP : normal;
    float magnitude = code == E4M3_NAN ? __builtin_nanf("") : finite;
    return bits & 0x80 ? -magnitude : magnitude;
}

// It rounds to the nearest value, and a tie to the even one. Anything past ±448 becomes ±448.
inline unsigned char to_e4m3(float value) {
    if (value != value) return E4M3_NAN;
    unsigned sign = __builtin_bit_cast(unsigned, value) >> 31 << 7;
    float magnitude = __builtin_fabsf(value);
    if (magnitude >= from_e4m3(E4M3_LARGEST)) return sign | E4M3_LARGEST;
    if (magnitude < from_e4m3(E4M3_SMALLEST_NORMAL)) {
        return sign | unsigned(__builtin_rintf(magnitude / E4M3_SUBNORMAL_STEP));
    }
    unsigned wide = __builtin_bit_cast(unsigned, magnitude);
    unsigned just_under_half = (1 << (E4M3_DROPPED_BITS - 1)) - 1;
    unsigned is_odd = wide >> E4M3_DROPPED_BITS & 1;
    return sign | (((wide + just_under_half + is_odd) >> E4M3_DROPPED_BITS) - E4M3_BIAS_DIFFERENCE);
}

} // namespace emulator
