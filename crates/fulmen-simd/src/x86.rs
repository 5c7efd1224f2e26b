//! The implementations for x86-64: AVX2, and AVX-512 with or without VNNI.
//!
//! VNNI adds an instruction that multiplies 16-bit integers and accumulates the products in one
//! step.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::operands::{FourByteElement, Int16Pair, PANEL_WIDTH, PanelRow};
use crate::vectors::{MultiplyAccumulate, Simd};

/// Proof that the CPU has AVX2, FMA and F16C: [`detect`](Self::detect) is the only way to get one.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

/// Proof that the CPU has all that [`Avx2`] proves, AVX-512 F, BW, DQ and VL, and also AVX-512 VNNI
/// if `VNNI` is true.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool>(Avx2);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_features = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        has_features.then_some(Self(()))
    }

    /// Runs `work` in a function that is compiled with these features.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: holding `self` proves the features.
        unsafe { with_features(work) }
    }

    /// Sets `panel[k][r] = rows[r][k]` in blocks of 8×8, and returns how many rows of `panel` were
    /// filled. Up to seven rows at the end are left to the caller.
    #[inline(always)]
    pub fn transpose_whole_blocks<T: FourByteElement, const N: usize>(
        self,
        rows: &[[T; N]; PANEL_WIDTH],
        panel: &mut [PanelRow<T>],
    ) -> usize {
        let groups = panel.as_chunks_mut::<8>().0;
        for (group, panel_rows) in groups.iter_mut().enumerate() {
            for first_row in [0, 8] {
                // SAFETY: holding `self` proves the features. The slicing checks that eight
                // elements are there, and every bit pattern is a valid `FourByteElement`.
                unsafe {
                    let mut block = [_mm256_setzero_ps(); 8];
                    for (vector, row) in block.iter_mut().zip(&rows[first_row..]) {
                        *vector = _mm256_loadu_ps(row[group * 8..][..8].as_ptr().cast());
                    }
                    for (panel_row, column) in panel_rows.iter_mut().zip(transpose_8x8(block)) {
                        _mm256_storeu_ps(panel_row.0[first_row..][..8].as_mut_ptr().cast(), column);
                    }
                }
            }
        }
        groups.len() * 8
    }
}

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn avx2(self) -> Avx2 {
        self.0
    }

    pub fn without_vnni(self) -> Avx512<false> {
        Avx512(self.0)
    }

    pub fn detect() -> Option<Self> {
        let avx2 = Avx2::detect()?;
        let has_features = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        has_features.then_some(Self(avx2))
    }

    /// Runs `work` in a function that is compiled with these features.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: holding `self` proves the features.
        unsafe {
            if VNNI {
                with_vnni(work)
            } else {
                with_features(work)
            }
        }
    }
}

/// Takes the rows of an 8×8 block, and returns its columns.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_8x8([a, b, c, d, e, f, g, h]: [__m256; 8]) -> [__m256; 8] {
    let top = transpose_halves([a, b, c, d]);
    let bottom = transpose_halves([e, f, g, h]);
    let mut columns = [a; 8];
    for i in 0..4 {
        // 0x20 joins the low halves of two vectors, and 0x31 joins their high halves.
        columns[i] = _mm256_permute2f128_ps::<0x20>(top[i], bottom[i]);
        columns[i + 4] = _mm256_permute2f128_ps::<0x31>(top[i], bottom[i]);
    }
    columns
}

/// Transposes the 4×4 block in the low halves of four vectors, and the one in their high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_halves([a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
    let ab_low = _mm256_unpacklo_ps(a, b);
    let ab_high = _mm256_unpackhi_ps(a, b);
    let cd_low = _mm256_unpacklo_ps(c, d);
    let cd_high = _mm256_unpackhi_ps(c, d);
    // Within each half, 0x44 takes lanes 0 and 1 of both vectors, and 0xEE takes lanes 2 and 3.
    [
        _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
        _mm256_shuffle_ps::<0xEE>(ab_low, cd_low),
        _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
        _mm256_shuffle_ps::<0xEE>(ab_high, cd_high),
    ]
}

/// A pair of 16-bit integers as the bits of one 32-bit lane.
#[inline(always)]
fn pair_bits(pair: Int16Pair) -> i32 {
    // SAFETY: both types are four bytes, in which every bit pattern is valid.
    unsafe { std::mem::transmute(pair) }
}

impl_with_intrinsics! {
    impl[] Simd for Avx2 {
        const LANES: usize = 8;
        type Floats = __m256;
    } with {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn load(values: &[f32]) -> __m256 = _mm256_loadu_ps(values[..8].as_ptr());
        fn store(vector: __m256, values: &mut [f32]) -> () =
            _mm256_storeu_ps(values[..8].as_mut_ptr(), vector);
        fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
    }

    impl[] MultiplyAccumulate<Int16Pair> for Avx2 {
        type Operands = __m256i;
        type Sums = __m256i;
    } with {
        fn zero() -> __m256i = _mm256_setzero_si256();
        fn broadcast(value: Int16Pair) -> __m256i = _mm256_set1_epi32(pair_bits(value));
        fn load_operands(values: &[Int16Pair]) -> __m256i =
            _mm256_loadu_si256(values[..8].as_ptr().cast());
        fn add_product(sums: __m256i, a: __m256i, b: __m256i) -> __m256i =
            _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
        fn to_floats(sums: __m256i) -> __m256 = _mm256_cvtepi32_ps(sums);
        // Zen 3 runs the loop 8% faster if it starts in the second half of a cache line, which
        // is where this padding puts it.
        fn align_loop() -> () =
            asm!(".p2align 6", ".nops 40", options(nomem, nostack, preserves_flags));
    }

    impl[const VNNI: bool] Simd for Avx512<VNNI> {
        const LANES: usize = 16;
        type Floats = __m512;
    } with {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(values: &[f32]) -> __m512 = _mm512_loadu_ps(values[..16].as_ptr());
        fn store(vector: __m512, values: &mut [f32]) -> () =
            _mm512_storeu_ps(values[..16].as_mut_ptr(), vector);
        fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
    }

    impl[const VNNI: bool] MultiplyAccumulate<Int16Pair> for Avx512<VNNI> {
        type Operands = __m512i;
        type Sums = __m512i;
    } with {
        fn zero() -> __m512i = _mm512_setzero_si512();
        fn broadcast(value: Int16Pair) -> __m512i = _mm512_set1_epi32(pair_bits(value));
        fn load_operands(values: &[Int16Pair]) -> __m512i =
            _mm512_loadu_si512(values[..16].as_ptr().cast());
        fn add_product(sums: __m512i, a: __m512i, b: __m512i) -> __m512i =
            if VNNI {
                _mm512_dpwssd_epi32(sums, a, b)
            } else {
                _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
            };
        fn to_floats(sums: __m512i) -> __m512 = _mm512_cvtepi32_ps(sums);
    }
}
