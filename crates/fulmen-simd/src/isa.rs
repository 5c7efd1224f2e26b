//! Choosing an instruction set at run time.

use std::sync::LazyLock;

#[cfg(target_arch = "aarch64")]
use crate::neon::Neon;
use crate::portable::Portable;
use crate::tile::{Job, Products, Slot};
#[cfg(target_arch = "x86_64")]
use crate::x86::{Avx2, Avx512};
use crate::{DeltaStep, Left, Line, PANEL, Pair, Scales, StripRow, check};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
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

/// Four bytes, of which any are valid. Nothing outside this crate can name it.
pub trait Word: Copy {}
impl Word for f32 {}
impl Word for Pair {}

impl Isa {
    /// The plain one, which the others are compared with.
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// Every instruction set that this CPU has, slowest first.
    pub fn supported() -> Vec<Self> {
        let kinds = [
            Some(Kind::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Kind::Avx512Vnni),
            #[cfg(target_arch = "aarch64")]
            Some(Kind::Neon),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    /// The fastest one that gives the portable one's results on a small product.
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            Isa::supported()
                .into_iter()
                .rfind(|&isa| check::agrees(isa))
                .unwrap_or(Isa::PORTABLE)
        });
        *BEST
    }

    /// For reports.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "neon",
        }
    }

    /// Whether `f32::mul_add` is one instruction under [`vectorize`](Self::vectorize), and not a slow call.
    #[inline(always)]
    pub fn fuses(self) -> bool {
        !matches!(self.0, Kind::Portable)
    }

    /// Whether it multiplies 16-bit integers faster than floats.
    pub fn gains_by_rounding(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self.0, Kind::Portable)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn avx2(self) -> Option<Avx2> {
        match self.0 {
            Kind::Portable => None,
            Kind::Avx2(avx2) => Some(avx2),
            Kind::Avx512(wide) => Some(wide.avx2()),
            Kind::Avx512Vnni(wide) => Some(wide.avx2()),
        }
    }

    /// Runs `work` compiled for this instruction set, or for AVX2 if that has wider vectors. That holds only for
    /// what gets inlined, so mark the closure and the functions that it calls `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = self.avx2() {
            return avx2.vectorize(work);
        }
        work()
    }

    /// `output += left · panels`, for up to [`TILE_ROWS`](crate::TILE_ROWS) rows of equal length.
    pub fn add_floats(self, left: Left<f32>, panels: &[Line<f32>], output: &mut [&mut [f32]]) {
        let job = Job {
            left,
            panels,
            scales: None,
            output,
        };
        #[cfg(target_arch = "aarch64")]
        if let Kind::Neon = self.0 {
            return job.run::<_, 4, 4>(Neon);
        }
        self.run(job);
    }

    /// As [`add_floats`](Self::add_floats), for runs that [`round`](crate::round) made. It fills every [`Slot`].
    pub fn add_rounded(
        self,
        left: Left<Pair>,
        panels: &[Line<Pair>],
        scales: Scales,
        output: &mut [&mut [impl Slot]],
    ) {
        self.run(Job {
            left,
            panels,
            scales: Some(scales),
            output,
        });
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn run<T: Copy>(self, job: Job<T, impl Slot>)
    where
        Portable<4>: Products<T>,
    {
        job.run::<_, 4, 4>(Portable::<4>);
    }

    #[cfg(target_arch = "x86_64")]
    fn run<T: Copy>(self, job: Job<T, impl Slot>)
    where
        Portable<4>: Products<T>,
        Avx2: Products<T>,
        Avx512<false>: Products<T>,
        Avx512<true>: Products<T>,
    {
        match self.0 {
            Kind::Portable => job.run::<_, 4, 4>(Portable::<4>),
            Kind::Avx2(vectors) => vectors.vectorize(
                #[inline(always)]
                || job.run::<_, 2, 2>(vectors),
            ),
            Kind::Avx512(vectors) => vectors.vectorize(
                #[inline(always)]
                || job.run::<_, 3, 1>(vectors),
            ),
            Kind::Avx512Vnni(vectors) => vectors.vectorize(
                #[inline(always)]
                || job.run::<_, 3, 1>(vectors),
            ),
        }
    }

    /// Takes a strip of a state through one token, and returns what the token reads.
    pub fn delta_step(self, step: &DeltaStep, state: &mut [StripRow]) -> StripRow {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = self.avx2() {
            return avx2.vectorize(
                #[inline(always)]
                || step.run::<_, 4>(avx2, state),
            );
        }
        #[cfg(target_arch = "aarch64")]
        if let Kind::Neon = self.0 {
            return step.run::<_, 8>(Neon, state);
        }
        step.run::<_, 8>(Portable::<4>, state)
    }

    /// `panel[k][r] = rows[r][k]`, where `N` is at least the panel's length. Call it under [`vectorize`](Self::vectorize).
    #[inline(always)]
    pub fn transpose<T: Word, const N: usize>(self, rows: &[[T; N]; PANEL], panel: &mut [Line<T>]) {
        #[cfg(target_arch = "x86_64")]
        let done = if let Some(avx2) = self.avx2() {
            avx2.transpose_eights(rows, panel)
        } else {
            0
        };
        #[cfg(not(target_arch = "x86_64"))]
        let done = 0;
        for (index, line) in panel.iter_mut().enumerate().skip(done) {
            line.0 = std::array::from_fn(|row| rows[row][index]);
        }
    }
}
