//! Where the time of forward passes goes, and how fast this CPU could be.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fulmen_simd::{Isa, Left, Line, PANEL, Scales, TILE_ROWS};

/// The ops that are timed.
#[derive(Clone, Copy)]
pub(crate) enum Op {
    Linear,
    Attention,
    DeltaRule,
    Convolution,
    Gated,
    Norm,
    Rotary,
}

const NAMES: [&str; 7] = [
    "linear",
    "attention",
    "delta_rule",
    "convolution",
    "gated",
    "norm",
    "rotary",
];

/// Running totals for the ops on the CPU.
#[derive(Debug, Default)]
pub struct Timings {
    nanoseconds: [AtomicU64; NAMES.len()],
    /// In linear layers: in floats, and rounded.
    multiplications: [AtomicU64; 2],
}

/// What was added since the totals were last taken.
#[allow(missing_docs)]
pub struct Totals {
    pub by_op: [(&'static str, Duration); NAMES.len()],
    /// Two for each multiplication of a linear layer: in floats, and rounded.
    pub operations: [f64; 2],
}

/// Adds the time until it is dropped.
pub(crate) struct Timer<'a>(&'a AtomicU64, Instant);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0
            .fetch_add(self.1.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }
}

impl Timings {
    pub(crate) fn start(&self, op: Op) -> Timer<'_> {
        Timer(&self.nanoseconds[op as usize], Instant::now())
    }

    pub(crate) fn count(&self, multiplications: usize, is_rounded: bool) {
        self.multiplications[usize::from(is_rounded)]
            .fetch_add(multiplications as u64, Ordering::Relaxed);
    }

    /// Returns the totals, and starts again from zero.
    pub fn take(&self) -> Totals {
        let take = |total: &AtomicU64| total.swap(0, Ordering::Relaxed);
        Totals {
            by_op: std::array::from_fn(|at| {
                (NAMES[at], Duration::from_nanos(take(&self.nanoseconds[at])))
            }),
            operations: self
                .multiplications
                .each_ref()
                .map(|total| 2.0 * take(total) as f64),
        }
    }
}

/// Operations a second when every thread runs one tile that never leaves its cache: in floats, and rounded.
pub fn measure_peaks(isa: Isa) -> [f64; 2] {
    const DEPTH: usize = 128;
    const PANELS: usize = 3;
    // The best of many short spans, since a virtual core often shares its hardware.
    const SPAN: Duration = Duration::from_millis(5);
    const SPANS: usize = 100;

    let rate = |is_rounded: bool| {
        let (floats, pairs) = (
            [Line([0.5; PANEL]); DEPTH * PANELS],
            [Line([[1; 2]; PANEL]); DEPTH * PANELS],
        );
        let (left_floats, left_pairs, strides) = (
            [0.5; TILE_ROWS * DEPTH],
            [[1; 2]; TILE_ROWS * DEPTH],
            [DEPTH, 1],
        );
        let (mut output, started, mut tiles) =
            ([[0.0; PANELS * PANEL]; TILE_ROWS], Instant::now(), 0);
        let mut rows = output.each_mut().map(|row| &mut row[..]);
        while tiles % 64 > 0 || started.elapsed() < SPAN {
            let scales = Scales {
                rows: &left_floats,
                columns: &floats,
            };
            match is_rounded {
                true => isa.add_rounded(
                    Left {
                        values: &left_pairs,
                        depth: DEPTH,
                        strides,
                    },
                    &pairs,
                    scales,
                    black_box(&mut rows),
                ),
                false => isa.add_floats(
                    Left {
                        values: &left_floats,
                        depth: DEPTH,
                        strides,
                    },
                    &floats,
                    black_box(&mut rows),
                ),
            }
            tiles += 1;
        }
        let per_tile = TILE_ROWS * DEPTH * PANELS * PANEL * if is_rounded { 4 } else { 2 };
        (tiles * per_tile) as f64 / started.elapsed().as_secs_f64()
    };
    [false, true].map(|is_rounded| {
        rayon::broadcast(|_| (0..SPANS).map(|_| rate(is_rounded)).fold(0.0, f64::max))
            .iter()
            .sum()
    })
}
