//! The check at start-up: a small problem goes through every routine of an instruction set, and the
//! results are compared with those of the portable implementation.
//!
//! This is unrelated to a model's self-checks, which compare its answers.

use std::array::from_fn;

use super::Isa;
use crate::delta_rule::{DeltaStep, StripRow};
use crate::operands::{Int16Pair, Int16Scales, LhsRows, PANEL_WIDTH, PanelRow, TILE_ROWS};
use crate::quantize::quantize_i16;

/// The dimension that is summed over. It is no multiple of 8, so that the transposition has a
/// remainder after its 8×8 blocks.
const DEPTH: usize = 36;
const PAIRS: usize = DEPTH / 2;
/// The output has a tile of the widest kind, a narrow tile, and a partial tile at its edge.
const WIDTH: usize = 4 * PANEL_WIDTH + 5;
/// Instruction sets round differently, whereas a wrong instruction would be off by far more.
const TOLERANCE: f32 = 1e-3;

pub fn matches_portable(isa: Isa) -> bool {
    let found = results(isa);
    let expected = results(Isa::PORTABLE);
    found
        .iter()
        .zip(expected)
        .all(|(found, expected)| (found - expected).abs() < TOLERANCE)
}

fn results(isa: Isa) -> Vec<f32> {
    let mut results = sum_of_both_gemms(isa);
    results.extend(delta_step_output(isa).0);
    results
}

/// Fixed values between -1 and 1 that look random.
fn sample_row(seed: usize) -> [f32; DEPTH] {
    from_fn(|k| ((seed * DEPTH + k).pow(2) as f32).sin())
}

/// Returns the quantized rows, and the scale of each.
fn quantize_rows<const ROWS: usize>(
    isa: Isa,
    rows: &[[f32; DEPTH]; ROWS],
) -> ([[Int16Pair; PAIRS]; ROWS], [f32; ROWS]) {
    let mut pairs = [[[0; 2]; PAIRS]; ROWS];
    let scales = from_fn(|row| {
        isa.vectorize(
            #[inline(always)]
            || quantize_i16(&rows[row], &mut pairs[row]),
        )
    });
    (pairs, scales)
}

/// Adds the same product to one output twice, through the `f32` GEMM and through the int16 GEMM.
fn sum_of_both_gemms(isa: Isa) -> Vec<f32> {
    let mut f32_panels: Vec<PanelRow<f32>> = Vec::new();
    let mut int16_panels: Vec<PanelRow<Int16Pair>> = Vec::new();
    let mut column_scales = Vec::new();
    // Counting from 1 gives the columns other seeds than the rows of `lhs`, which start at 0.
    for panel in 1..=WIDTH.div_ceil(PANEL_WIDTH) {
        let columns: [_; PANEL_WIDTH] = from_fn(|column| sample_row(panel * PANEL_WIDTH + column));
        let mut f32_panel = [PanelRow::default(); DEPTH];
        isa.transpose(&columns, &mut f32_panel);
        f32_panels.extend(f32_panel);

        let (pairs, scales) = quantize_rows(isa, &columns);
        let mut int16_panel = [PanelRow::default(); PAIRS];
        isa.transpose(&pairs, &mut int16_panel);
        int16_panels.extend(int16_panel);
        column_scales.push(PanelRow(scales));
    }

    let mut output = vec![0.0f32; TILE_ROWS * WIDTH];
    let mut output_rows: Vec<&mut [f32]> = output.chunks_mut(WIDTH).collect();

    let lhs: [_; TILE_ROWS] = from_fn(sample_row);
    let f32_lhs = LhsRows {
        values: lhs.as_flattened(),
        depth: DEPTH,
        strides: [DEPTH, 1],
    };
    isa.gemm_f32(f32_lhs, &f32_panels, &mut output_rows);

    let (lhs_pairs, row_scales) = quantize_rows(isa, &lhs);
    let int16_lhs = LhsRows {
        values: lhs_pairs.as_flattened(),
        depth: PAIRS,
        strides: [PAIRS, 1],
    };
    let scales = Int16Scales {
        rows: &row_scales,
        columns: &column_scales,
    };
    isa.gemm_i16(int16_lhs, &int16_panels, scales, &mut output_rows);
    output
}

fn delta_step_output(isa: Isa) -> StripRow {
    let sample_strip_row = |seed: usize| {
        let values = sample_row(seed);
        StripRow(from_fn(|column| values[column]))
    };
    let query = sample_row(1);
    let key = sample_row(2);
    let step = DeltaStep {
        query: &query,
        key: &key,
        value: sample_strip_row(3),
        decay: 0.9,
        beta: 0.1,
    };
    // The state has three rows, so only the first three values of the query and the key are used.
    let mut state = [4, 5, 6].map(sample_strip_row);
    isa.delta_step(&step, &mut state)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_passes_the_start_up_check() {
        for isa in Isa::supported() {
            assert!(matches_portable(isa), "{}", isa.name());
        }
    }
}
