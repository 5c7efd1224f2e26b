//! The instruction sets, and the few routines that are written for each.

use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;

/// The width of a panel of the right-hand matrix.
pub const PANEL: usize = 16;
/// The most rows of the left-hand matrix in one tile. With [`PANEL`], this fills AVX2's registers.
pub const TILE_ROWS: usize = 6;

/// One row of a panel or a tile: a cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Line(pub [f32; PANEL]);

/// Below this many values, handing work to another thread costs more than it saves.
const VALUES_PER_TASK: usize = 16_384;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
}

impl Isa {
    /// Every instruction set that this CPU has, slowest first.
    pub fn supported() -> Vec<Self> {
        let kinds = [
            Some(Kind::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::Avx2),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    /// The fastest one.
    pub fn best() -> Self {
        Self::supported().pop().expect("the portable kernels run anywhere")
    }

    /// For reports.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
        }
    }

    /// Runs `work` compiled for this instruction set. That holds only for what gets inlined, so mark the
    /// closure and the functions that it calls `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            Kind::Portable => work(),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(avx2) => avx2.vectorize(work),
        }
    }

    /// A new matrix, filled a row at a time on all threads under [`vectorize`](Self::vectorize).
    #[inline(always)]
    pub(super) fn map_rows(
        self,
        shape: (usize, usize),
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Array2<f32> {
        let mut output = Array2::zeros(shape);
        let rows = output.as_slice_mut().expect("a new array is contiguous").par_chunks_mut(shape.1);
        rows.enumerate().with_min_len(1 + VALUES_PER_TASK / shape.1).for_each(|(index, row)| {
            self.vectorize(
                #[inline(always)]
                || fill(index, row),
            )
        });
        output
    }

    /// `tile[r] += Σₖ left[r, k] · panel[k]`, for up to [`TILE_ROWS`] rows.
    #[inline(always)]
    pub(super) fn add_tile(self, left: &ArrayView2<f32>, panel: &[Line], tile: &mut [&mut [f32; PANEL]]) {
        match self.0 {
            Kind::Portable => {
                for (factors, row) in left.rows().into_iter().zip(tile) {
                    let mut sums = **row;
                    for (factor, line) in factors.iter().zip(panel) {
                        sums.iter_mut().zip(line.0).for_each(|(sum, value)| *sum += factor * value);
                    }
                    **row = sums;
                }
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(avx2) => avx2.add_tile(left, panel, tile),
        }
    }

    /// `panel[k][r] = rows[r][k]`, where `N` is at least the panel's length.
    #[inline(always)]
    pub(super) fn transpose<const N: usize>(self, rows: &[[f32; N]; PANEL], panel: &mut [Line]) {
        let done = match self.0 {
            Kind::Portable => 0,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(avx2) => avx2.transpose_eights(rows, panel),
        };
        for (index, line) in panel.iter_mut().enumerate().skip(done) {
            line.0 = std::array::from_fn(|row| rows[row][index]);
        }
    }
}
