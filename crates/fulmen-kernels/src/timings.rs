//! Profiling for the CPU backend: the time that each op takes, and this CPU's peak GEMM speed.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fulmen_simd::{Int16Scales, Isa, LhsRows, PANEL_WIDTH, PanelRow, TILE_ROWS};

use crate::backend::GemmKind;

/// An op whose time is measured.
#[derive(Clone, Copy)]
pub(crate) enum TimedOp {
    Linear,
    Attention,
    DeltaRule,
    Convolution,
    Gated,
    Norm,
    Rotary,
}

/// The name of each [`TimedOp`], in the order of the variants.
const OP_NAMES: [&str; 7] = [
    "linear",
    "attention",
    "delta_rule",
    "convolution",
    "gated",
    "norm",
    "rotary",
];

/// A multiply-add counts as two operations.
const FLOPS_PER_MULTIPLY_ADD: usize = 2;

/// A number of arithmetic operations, or of operations per second, for each of the CPU's two GEMMs.
#[derive(Clone, Copy, Debug)]
pub struct GemmFlops {
    /// For the `f32` GEMM.
    pub float: f64,
    /// For the int16 GEMM.
    pub int16: f64,
}

/// Running totals of the time and the work of the CPU backend's ops.
#[derive(Debug, Default)]
pub struct OpTimings {
    /// Indexed by [`TimedOp`].
    nanoseconds: [AtomicU64; OP_NAMES.len()],
    /// The multiply-adds of linear layers that ran in `f32`.
    float_multiply_adds: AtomicU64,
    /// The multiply-adds of linear layers that ran in 16-bit integers.
    int16_multiply_adds: AtomicU64,
}

/// What [`OpTimings`] has added up since it was last read.
pub struct TimingTotals {
    /// Each op's name, and the time spent in that op.
    pub by_op: [(&'static str, Duration); OP_NAMES.len()],
    /// The arithmetic operations of the linear layers, two for each multiply-add.
    pub operations: GemmFlops,
}

/// A guard that adds its own lifetime to an op's total when it is dropped.
pub(crate) struct OpTimer<'a> {
    total_nanoseconds: &'a AtomicU64,
    started: Instant,
}

impl Drop for OpTimer<'_> {
    fn drop(&mut self) {
        let elapsed = self.started.elapsed().as_nanos() as u64;
        self.total_nanoseconds.fetch_add(elapsed, Ordering::Relaxed);
    }
}

impl OpTimings {
    pub(crate) fn start(&self, op: TimedOp) -> OpTimer<'_> {
        OpTimer {
            total_nanoseconds: &self.nanoseconds[op as usize],
            started: Instant::now(),
        }
    }

    pub(crate) fn count_multiply_adds(&self, count: usize, kind: GemmKind) {
        let total = match kind {
            GemmKind::Float => &self.float_multiply_adds,
            GemmKind::Int16 => &self.int16_multiply_adds,
        };
        total.fetch_add(count as u64, Ordering::Relaxed);
    }

    /// Returns the totals, and starts again from zero.
    pub fn take(&self) -> TimingTotals {
        let take = |total: &AtomicU64| total.swap(0, Ordering::Relaxed);
        let take_flops = |total: &AtomicU64| FLOPS_PER_MULTIPLY_ADD as f64 * take(total) as f64;
        TimingTotals {
            by_op: std::array::from_fn(|op| {
                let time = Duration::from_nanos(take(&self.nanoseconds[op]));
                (OP_NAMES[op], time)
            }),
            operations: GemmFlops {
                float: take_flops(&self.float_multiply_adds),
                int16: take_flops(&self.int16_multiply_adds),
            },
        }
    }
}

/// Measures the operations per second of all threads together, when each thread repeats one GEMM
/// tile whose operands never leave its cache. No real matmul can be faster.
pub fn measure_peak_flops(isa: Isa) -> GemmFlops {
    GemmFlops {
        float: peak_of_all_threads(isa, GemmKind::Float),
        int16: peak_of_all_threads(isa, GemmKind::Int16),
    }
}

fn peak_of_all_threads(isa: Isa, kind: GemmKind) -> f64 {
    // Each thread reports the best of many short trials, because a virtual core often shares its
    // hardware with other work.
    const TRIALS: usize = 100;

    let best_by_thread = rayon::broadcast(|_| {
        (0..TRIALS)
            .map(|_| measure_tile_flops(isa, kind))
            .fold(0.0, f64::max)
    });
    best_by_thread.iter().sum()
}

/// Repeats one GEMM tile on this thread for a few milliseconds, and returns operations per second.
fn measure_tile_flops(isa: Isa, kind: GemmKind) -> f64 {
    // The operands are small enough to stay in cache. Three panels (packed groups of columns) make
    // the widest tile of any instruction set.
    const DEPTH: usize = 128;
    const PANELS: usize = 3;
    const DURATION: Duration = Duration::from_millis(5);
    const TILES_BETWEEN_CLOCK_READS: usize = 64;

    let right_floats = [PanelRow([0.5; PANEL_WIDTH]); DEPTH * PANELS];
    let right_int16 = [PanelRow([[1; 2]; PANEL_WIDTH]); DEPTH * PANELS];
    let left_floats = [0.5; TILE_ROWS * DEPTH];
    let left_int16 = [[1; 2]; TILE_ROWS * DEPTH];
    let strides = [DEPTH, 1];
    let mut output = [[0.0; PANELS * PANEL_WIDTH]; TILE_ROWS];

    let started = Instant::now();
    let mut output_rows = output.each_mut().map(|row| &mut row[..]);
    let mut tiles: usize = 0;
    while !tiles.is_multiple_of(TILES_BETWEEN_CLOCK_READS) || started.elapsed() < DURATION {
        match kind {
            GemmKind::Float => {
                let left = LhsRows {
                    values: &left_floats,
                    depth: DEPTH,
                    strides,
                };
                isa.gemm_f32(left, &right_floats, black_box(&mut output_rows));
            }
            GemmKind::Int16 => {
                let left = LhsRows {
                    values: &left_int16,
                    depth: DEPTH,
                    strides,
                };
                // The values of the scales do not matter, so the float operands are reused as
                // scales.
                let scales = Int16Scales {
                    rows: &left_floats,
                    columns: &right_floats,
                };
                isa.gemm_i16(left, &right_int16, scales, black_box(&mut output_rows));
            }
        }
        tiles += 1;
    }

    // Each element of an int16 operand is a pair of integers.
    let inner_dim = match kind {
        GemmKind::Float => DEPTH,
        GemmKind::Int16 => 2 * DEPTH,
    };
    let flops_per_tile = FLOPS_PER_MULTIPLY_ADD * TILE_ROWS * inner_dim * PANELS * PANEL_WIDTH;
    (tiles * flops_per_tile) as f64 / started.elapsed().as_secs_f64()
}
