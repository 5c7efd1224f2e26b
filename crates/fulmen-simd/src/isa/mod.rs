//! Chooses an instruction set (ISA) at run time, and dispatches the micro-kernels to it.
//!
//! A *panel* is a group of adjacent columns of the right-hand matrix, packed together in memory.
//! The *depth* is the dimension that is summed over.

mod self_check;

use std::sync::LazyLock;

use crate::delta_rule::{DeltaStep, StripRow};
use crate::gemm::{MicroGemm, OutputSlot};
#[cfg(target_arch = "aarch64")]
use crate::neon::Neon;
use crate::operands::{FourByteElement, Int16Pair, Int16Scales, LhsRows, PANEL_WIDTH, PanelRow};
use crate::portable::Portable;
use crate::vectors::MultiplyAccumulate;
use crate::wide_rows::WideGemm;
#[cfg(target_arch = "x86_64")]
use crate::x86::{Avx2, Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(IsaKind);

#[derive(Clone, Copy, Debug)]
enum IsaKind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Plain Rust without intrinsics. The other instruction sets are compared with this one.
    pub const PORTABLE: Self = Self(IsaKind::Portable);

    /// Every instruction set that this CPU has, slowest first.
    pub fn supported() -> Vec<Self> {
        // The two calls of `Avx512::detect` differ in the inferred `VNNI` parameter.
        let kinds = [
            Some(IsaKind::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaKind::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(IsaKind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(IsaKind::Avx512Vnni),
            #[cfg(target_arch = "aarch64")]
            Some(IsaKind::Neon),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    /// The fastest instruction set that matches [`PORTABLE`](Self::PORTABLE) on a small problem.
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            Isa::supported()
                .into_iter()
                .rfind(|&isa| self_check::matches_portable(isa))
                .unwrap_or(Isa::PORTABLE)
        });
        *BEST
    }

    /// The instruction set's name in reports.
    pub fn name(self) -> &'static str {
        match self.0 {
            IsaKind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon => "neon",
        }
    }

    /// Whether `f32::mul_add` is one instruction under [`vectorize`](Self::vectorize), and not a
    /// slow library call.
    #[inline(always)]
    pub fn has_fma(self) -> bool {
        !matches!(self.0, IsaKind::Portable)
    }

    /// Whether [`gemm_i16`](Self::gemm_i16) is faster than [`gemm_f32`](Self::gemm_f32).
    pub fn has_fast_int16_gemm(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self.0, IsaKind::Portable)
    }

    /// A value that proves that the CPU has AVX2, if it does. A CPU with AVX-512 has AVX2 too.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn avx2(self) -> Option<Avx2> {
        match self.0 {
            IsaKind::Portable => None,
            IsaKind::Avx2(avx2) => Some(avx2),
            IsaKind::Avx512(avx512) => Some(avx512.avx2()),
            IsaKind::Avx512Vnni(avx512) => Some(avx512.avx2()),
        }
    }

    /// A value that proves that the CPU has AVX-512, if it does. Only the int16 GEMM needs VNNI.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn avx512(self) -> Option<Avx512<false>> {
        match self.0 {
            IsaKind::Portable | IsaKind::Avx2(_) => None,
            IsaKind::Avx512(avx512) => Some(avx512),
            IsaKind::Avx512Vnni(avx512) => Some(avx512.without_vnni()),
        }
    }

    /// Runs `work` compiled for this instruction set.
    ///
    /// Only inlined code is compiled that way, so mark the closure and the functions that it calls
    /// `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = self.avx512() {
            return avx512.vectorize(work);
        } else if let Some(avx2) = self.avx2() {
            return avx2.vectorize(work);
        }
        work()
    }

    /// `output += lhs · panels`.
    ///
    /// # Shapes
    /// - `output`: up to [`TILE_ROWS`](crate::TILE_ROWS) rows of equal length
    /// - `lhs`: as many rows, of `lhs.depth` elements each
    /// - `panels`: `lhs.depth` panel rows for each [`PANEL_WIDTH`] columns of the output, rounded
    ///   up
    pub fn gemm_f32(self, lhs: LhsRows<f32>, panels: &[PanelRow<f32>], output: &mut [&mut [f32]]) {
        let gemm = MicroGemm {
            lhs,
            panels,
            scales: None,
            output,
        };
        #[cfg(target_arch = "aarch64")]
        if let IsaKind::Neon = self.0 {
            return gemm.run::<_, 4, 4>(Neon);
        }
        self.dispatch(gemm);
    }

    /// Like [`gemm_f32`](Self::gemm_f32), for operands from [`quantize_i16`](crate::quantize_i16).
    /// It writes every [`OutputSlot`], so the output may be uninitialized.
    pub fn gemm_i16(
        self,
        lhs: LhsRows<Int16Pair>,
        panels: &[PanelRow<Int16Pair>],
        scales: Int16Scales,
        output: &mut [&mut [impl OutputSlot]],
    ) {
        self.dispatch(MicroGemm {
            lhs,
            panels,
            scales: Some(scales),
            output,
        });
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn dispatch<T: Copy>(self, gemm: MicroGemm<T, impl OutputSlot>)
    where
        Portable<4>: MultiplyAccumulate<T>,
    {
        gemm.run::<_, 4, 4>(Portable::<4>);
    }

    /// The two constants of each `run` are the widths of a wide and of a narrow tile, in vectors.
    #[cfg(target_arch = "x86_64")]
    fn dispatch<T: Copy>(self, gemm: MicroGemm<T, impl OutputSlot>)
    where
        Portable<4>: MultiplyAccumulate<T>,
        Avx2: MultiplyAccumulate<T>,
        Avx512<false>: MultiplyAccumulate<T>,
        Avx512<true>: MultiplyAccumulate<T>,
    {
        match self.0 {
            IsaKind::Portable => gemm.run::<_, 4, 4>(Portable::<4>),
            IsaKind::Avx2(simd) => simd.vectorize(
                #[inline(always)]
                || gemm.run::<_, 2, 2>(simd),
            ),
            IsaKind::Avx512(simd) => simd.vectorize(
                #[inline(always)]
                || gemm.run::<_, 3, 1>(simd),
            ),
            IsaKind::Avx512Vnni(simd) => simd.vectorize(
                #[inline(always)]
                || gemm.run::<_, 3, 1>(simd),
            ),
        }
    }

    /// Runs a GEMM on wide rows. The constants of each `run` are a tile's rows and vectors. A tile
    /// must leave one register spare, or the compiler keeps one of its sums in memory.
    pub fn gemm_wide(self, gemm: WideGemm) {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = self.avx512() {
            return avx512.vectorize(
                #[inline(always)]
                || gemm.run::<_, 8, 3>(avx512),
            );
        } else if let Some(avx2) = self.avx2() {
            return avx2.vectorize(
                #[inline(always)]
                || gemm.run::<_, 6, 2>(avx2),
            );
        }
        #[cfg(target_arch = "aarch64")]
        if let IsaKind::Neon = self.0 {
            return gemm.run::<_, 8, 3>(Neon);
        }
        gemm.run::<_, 4, 2>(Portable::<4>);
    }

    /// Advances a strip of the delta rule's state by one token, and returns the token's output. The
    /// constant of each `run` is the number of vectors in one row of a strip.
    pub fn delta_step(self, step: &DeltaStep, state: &mut [StripRow]) -> StripRow {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = self.avx2() {
            return avx2.vectorize(
                #[inline(always)]
                || step.run::<_, 4>(avx2, state),
            );
        }
        #[cfg(target_arch = "aarch64")]
        if let IsaKind::Neon = self.0 {
            return step.run::<_, 8>(Neon, state);
        }
        step.run::<_, 8>(Portable::<4>, state)
    }

    /// Packs `rows` into a panel: `panel[k][r] = rows[r][k]`. `N` must be at least the panel's
    /// length. Call it under [`vectorize`](Self::vectorize).
    #[inline(always)]
    pub fn transpose<T: FourByteElement, const N: usize>(
        self,
        rows: &[[T; N]; PANEL_WIDTH],
        panel: &mut [PanelRow<T>],
    ) {
        #[cfg(target_arch = "x86_64")]
        let filled = if let Some(avx2) = self.avx2() {
            avx2.transpose_whole_blocks(rows, panel)
        } else {
            0
        };
        #[cfg(not(target_arch = "x86_64"))]
        let filled = 0;
        for (k, panel_row) in panel.iter_mut().enumerate().skip(filled) {
            panel_row.0 = std::array::from_fn(|row| rows[row][k]);
        }
    }
}
