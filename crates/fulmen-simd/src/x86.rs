//! AVX2, and AVX-512 with or without VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::tile::{Products, Vectors};
use crate::{Line, PANEL, Pair};

/// Proof that the CPU has AVX2, FMA and F16C: [`detect`](Self::detect) is the only way to get one.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

/// Proof of [`Avx2`], and of AVX-512 F, BW, DQ and VL. With `VNNI`, of that too.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool>(Avx2);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }

    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: holding `self` proves the features.
        unsafe { with_features(work) }
    }

    /// Transposes whole groups of eight columns, and returns how many lines of `panel` that filled.
    #[inline(always)]
    pub fn transpose_eights<T: crate::isa::Word, const N: usize>(
        self,
        rows: &[[T; N]; PANEL],
        panel: &mut [Line<T>],
    ) -> usize {
        let groups = panel.as_chunks_mut::<8>().0;
        for (group, lines) in groups.iter_mut().enumerate() {
            for first_row in [0, 8] {
                // SAFETY: holding `self` proves the features. The slicing checks that eight words are there,
                // and a word is any four bytes.
                unsafe {
                    let mut columns = [_mm256_setzero_ps(); 8];
                    for (column, row) in columns.iter_mut().zip(&rows[first_row..]) {
                        *column = _mm256_loadu_ps(row[group * 8..][..8].as_ptr().cast());
                    }
                    for (line, column) in lines.iter_mut().zip(transpose(columns)) {
                        _mm256_storeu_ps(line.0[first_row..][..8].as_mut_ptr().cast(), column);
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

    pub fn detect() -> Option<Self> {
        let has_basics =
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        let has_all = has_basics
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect()
            .filter(|_| has_all && (!VNNI || is_x86_feature_detected!("avx512vnni")))
            .map(Self)
    }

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

#[inline]
#[target_feature(enable = "avx2")]
fn transpose([a, b, c, d, e, f, g, h]: [__m256; 8]) -> [__m256; 8] {
    let (top, bottom) = (
        transpose_halves([a, b, c, d]),
        transpose_halves([e, f, g, h]),
    );
    let mut columns = [a; 8];
    for at in 0..4 {
        columns[at] = _mm256_permute2f128_ps::<0x20>(top[at], bottom[at]);
        columns[at + 4] = _mm256_permute2f128_ps::<0x31>(top[at], bottom[at]);
    }
    columns
}

/// Transposes the 4×4 block in the low halves of four vectors, and the one in their high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_halves([a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
    let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    [
        _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
        _mm256_shuffle_ps::<0xEE>(ab_low, cd_low),
        _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
        _mm256_shuffle_ps::<0xEE>(ab_high, cd_high),
    ]
}

/// A pair as the bits of one lane.
#[inline(always)]
fn bits(pair: Pair) -> i32 {
    // SAFETY: both are four bytes, of which any are valid.
    unsafe { std::mem::transmute(pair) }
}

methods! {
    impl[] Vectors for Avx2 {
        const LANES: usize = 8;
        type Floats = __m256;
    } with {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn load(values: &[f32]) -> __m256 = _mm256_loadu_ps(values[..8].as_ptr());
        fn store(vector: __m256, values: &mut [f32]) -> () = _mm256_storeu_ps(values[..8].as_mut_ptr(), vector);
        fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
    }

    impl[] Products<Pair> for Avx2 {
        type Factors = __m256i;
        type Sums = __m256i;
    } with {
        fn zero() -> __m256i = _mm256_setzero_si256();
        fn spread(value: Pair) -> __m256i = _mm256_set1_epi32(bits(value));
        fn factors(values: &[Pair]) -> __m256i = _mm256_loadu_si256(values[..8].as_ptr().cast());
        fn add_product(sums: __m256i, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
        fn to_floats(sums: __m256i) -> __m256 = _mm256_cvtepi32_ps(sums);
        // Zen 3 runs the loop 8% faster if it starts in the second half of a cache line, where this padding puts it.
        fn place_loop() -> () = asm!(".p2align 6", ".nops 40", options(nomem, nostack, preserves_flags));
    }

    impl[const VNNI: bool] Vectors for Avx512<VNNI> {
        const LANES: usize = 16;
        type Floats = __m512;
    } with {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(values: &[f32]) -> __m512 = _mm512_loadu_ps(values[..16].as_ptr());
        fn store(vector: __m512, values: &mut [f32]) -> () = _mm512_storeu_ps(values[..16].as_mut_ptr(), vector);
        fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
    }

    impl[const VNNI: bool] Products<Pair> for Avx512<VNNI> {
        type Factors = __m512i;
        type Sums = __m512i;
    } with {
        fn zero() -> __m512i = _mm512_setzero_si512();
        fn spread(value: Pair) -> __m512i = _mm512_set1_epi32(bits(value));
        fn factors(values: &[Pair]) -> __m512i = _mm512_loadu_si512(values[..16].as_ptr().cast());
        fn add_product(sums: __m512i, a: __m512i, b: __m512i) -> __m512i =
            if VNNI { _mm512_dpwssd_epi32(sums, a, b) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) };
        fn to_floats(sums: __m512i) -> __m512 = _mm512_cvtepi32_ps(sums);
    }
}
