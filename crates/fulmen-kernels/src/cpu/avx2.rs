//! The routines that are written with AVX2 and FMA intrinsics.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use ndarray::ArrayView2;

use super::isa::{Line, PANEL};

/// Proof that the CPU has AVX2 and FMA: [`detect`](Self::detect) is the only way to get one.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }

    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: holding `self` proves the features.
        unsafe { with_features(work) }
    }

    #[inline(always)]
    pub fn add_tile(self, left: &ArrayView2<f32>, panel: &[Line], tile: &mut [&mut [f32; PANEL]]) {
        // SAFETY: holding `self` proves the features.
        unsafe {
            match tile.len() {
                1 => add_tile::<1>(left, panel, tile),
                2 => add_tile::<2>(left, panel, tile),
                3 => add_tile::<3>(left, panel, tile),
                4 => add_tile::<4>(left, panel, tile),
                5 => add_tile::<5>(left, panel, tile),
                _ => add_tile::<6>(left, panel, tile),
            }
        }
    }

    /// Transposes whole groups of eight columns, and returns how many lines of `panel` that filled.
    #[inline(always)]
    pub fn transpose_eights<const N: usize>(self, rows: &[[f32; N]; PANEL], panel: &mut [Line]) -> usize {
        // SAFETY: holding `self` proves the features.
        unsafe { transpose_eights(rows, panel) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(values: &[f32]) -> __m256 {
    // SAFETY: the slicing checks that eight values are there.
    unsafe { _mm256_loadu_ps(values[..8].as_ptr()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(values: &mut [f32], vector: __m256) {
    // SAFETY: the slicing checks that eight values are there.
    unsafe { _mm256_storeu_ps(values[..8].as_mut_ptr(), vector) }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma")]
fn add_tile<const ROWS: usize>(left: &ArrayView2<f32>, panel: &[Line], tile: &mut [&mut [f32; PANEL]]) {
    assert!(left.dim() == (ROWS, panel.len()) && tile.len() == ROWS);
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    for (index, line) in panel.iter().enumerate() {
        let (low, high) = (load(&line.0), load(&line.0[8..]));
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the assertion above puts `row` and `index` inside `left`.
            let factor = _mm256_set1_ps(unsafe { *left.uget((row, index)) });
            *sums = [_mm256_fmadd_ps(factor, low, sums[0]), _mm256_fmadd_ps(factor, high, sums[1])];
        }
    }
    for (row, [low, high]) in tile.iter_mut().zip(sums) {
        let (low, high) = (_mm256_add_ps(load(&row[..]), low), _mm256_add_ps(load(&row[8..]), high));
        store(&mut row[..], low);
        store(&mut row[8..], high);
    }
}

#[target_feature(enable = "avx2")]
fn transpose_eights<const N: usize>(rows: &[[f32; N]; PANEL], panel: &mut [Line]) -> usize {
    let groups = panel.as_chunks_mut::<8>().0;
    for (group, lines) in groups.iter_mut().enumerate() {
        for first_row in [0, 8] {
            let row = |index: usize| load(&rows[first_row + index][group * 8..]);
            let top = transpose_halves([row(0), row(1), row(2), row(3)]);
            let bottom = transpose_halves([row(4), row(5), row(6), row(7)]);
            for index in 0..4 {
                store(
                    &mut lines[index].0[first_row..],
                    _mm256_permute2f128_ps::<0x20>(top[index], bottom[index]),
                );
                store(
                    &mut lines[index + 4].0[first_row..],
                    _mm256_permute2f128_ps::<0x31>(top[index], bottom[index]),
                );
            }
        }
    }
    groups.len() * 8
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
