// Number formats, and arithmetic within a warp. Every kernel starts with this file.
//
// Every kernel tells `__launch_bounds__` that one block on a multiprocessor will do. Left to
// choose, the assembler would spill registers to make room for one more.

#define DEVICE __device__ __forceinline__

// The bits of a bfloat16, and those of an FP8 E4M3 code.
typedef unsigned short bf16;
typedef unsigned char fp8;

constexpr unsigned WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LARGEST_FP8 = 448.0f;
constexpr float SMALLEST_NORMAL_F32 = 1.17549435e-38f;

// A thread works on this many adjacent values, which in bf16 are one load of 16 bytes.
constexpr unsigned VECTOR = 8;

struct Vector {
    float at[VECTOR];
};

// Loops over `index` from 0 to `count`, unrolled, so that arrays with that index stay in registers.
#define UNROLLED_FOR(index, count)                                                                 \
    _Pragma("unroll") for (unsigned index = 0; index < (count); index++)

// Two bf16 values share a word, with the one at the lower address in the low half.
DEVICE float low_bf16(unsigned pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }

DEVICE unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE uint4 to_bf16(const Vector &x) {
    return make_uint4(to_bf16_pair(x.at[0], x.at[1]), to_bf16_pair(x.at[2], x.at[3]),
                      to_bf16_pair(x.at[4], x.at[5]), to_bf16_pair(x.at[6], x.at[7]));
}

DEVICE Vector from_bf16(uint4 packed) {
    return {{low_bf16(packed.x), high_bf16(packed.x), low_bf16(packed.y), high_bf16(packed.y),
             low_bf16(packed.z), high_bf16(packed.z), low_bf16(packed.w), high_bf16(packed.w)}};
}

DEVICE unsigned to_fp8_pair(float low, float high) {
    unsigned short pair = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
    // The host asks for FP8 only on a GPU that can multiply it.
    __trap();
#endif
    return pair;
}

// The scale that gives a token's largest magnitude the largest code. A token of zeros still needs a
// scale that can be divided by.
DEVICE float fp8_scale(float largest) { return fmaxf(largest / LARGEST_FP8, SMALLEST_NORMAL_F32); }

// One step of Newton's method turns a product with the reciprocal into the rounded quotient, at a
// third of a division's cost. It matters because a bf16 value often lies midway between two codes.
DEVICE uint2 to_fp8(Vector x, float scale) {
    const float reciprocal = 1.0f / scale;
    UNROLLED_FOR(i, VECTOR) {
        const float estimate = x.at[i] * reciprocal;
        x.at[i] = fmaf(fmaf(-estimate, scale, x.at[i]), reciprocal, estimate);
    }
    return make_uint2(to_fp8_pair(x.at[0], x.at[1]) | to_fp8_pair(x.at[2], x.at[3]) << 16,
                      to_fp8_pair(x.at[4], x.at[5]) | to_fp8_pair(x.at[6], x.at[7]) << 16);
}

// The address of each load and store must be a multiple of 16 bytes.
DEVICE Vector load_vector(const bf16 *values) {
    return from_bf16(*reinterpret_cast<const uint4 *>(values));
}

DEVICE Vector load_vector(const float *values) {
    const float4 low = reinterpret_cast<const float4 *>(values)[0];
    const float4 high = reinterpret_cast<const float4 *>(values)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE void store_vector(bf16 *values, const Vector &x) {
    *reinterpret_cast<uint4 *>(values) = to_bf16(x);
}

DEVICE void store_vector(float *values, const Vector &x) {
    reinterpret_cast<float4 *>(values)[0] = make_float4(x.at[0], x.at[1], x.at[2], x.at[3]);
    reinterpret_cast<float4 *>(values)[1] = make_float4(x.at[4], x.at[5], x.at[6], x.at[7]);
}

DEVICE float sum_of_squares(const Vector &x) {
    float sum = 0;
    UNROLLED_FOR(i, VECTOR) { sum += x.at[i] * x.at[i]; }
    return sum;
}

// The factor of an RMS norm over `count` values, whose squares add up to `squares`.
DEVICE float inverse_rms(float squares, unsigned count, float epsilon) {
    return rsqrtf(squares * (1.0f / count) + epsilon);
}

DEVICE Vector normalized(Vector x, float inverse_rms, const float *gain) {
    const Vector gains = load_vector(gain);
    UNROLLED_FOR(i, VECTOR) { x.at[i] *= inverse_rms * gains.at[i]; }
    return x;
}

// The function is flat below -60, and the argument is clamped there so that the exponential stays
// within the range of the fast division.
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(x < -60.0f ? 60.0f : -x)); }

// The sum over each run of `LANES` lanes, where `LANES` is a power of two. The whole warp must call
// it, and each lane gets its run's sum.
template <unsigned LANES> DEVICE float sum_over_lanes(float value) {
#pragma unroll
    for (unsigned distance = LANES / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

template <unsigned LANES> DEVICE float max_over_lanes(float value) {
#pragma unroll
    for (unsigned distance = LANES / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}
