//! A small product through every routine of an instruction set, to compare at start-up.

use crate::{DeltaStep, Isa, Left, Line, PANEL, Scales, StripRow, TILE_ROWS, round};

const DEPTH: usize = 36;
/// A tile of the widest kind, a narrow one, and a ragged edge.
const WIDTH: usize = 4 * PANEL + 5;

pub fn agrees(isa: Isa) -> bool {
    let (found, wanted) = (products(isa), products(Isa::PORTABLE));
    found
        .iter()
        .zip(wanted)
        .all(|(found, wanted)| (found - wanted).abs() < 1e-3)
}

/// The sum of one product in floats and in rounded values, then a step of the delta rule.
fn products(isa: Isa) -> Vec<f32> {
    let row = |seed: usize| {
        std::array::from_fn::<_, DEPTH, _>(|at| ((seed * DEPTH + at).pow(2) as f32).sin())
    };
    let rounded = |values: &[f32; DEPTH]| {
        let mut pairs = [[0; 2]; DEPTH / 2];
        (
            isa.vectorize(
                #[inline(always)]
                || round(values, &mut pairs),
            ),
            pairs,
        )
    };
    let (mut floats, mut pairs, mut column_scales) = (Vec::new(), Vec::new(), Vec::new());
    for panel in 1..=WIDTH.div_ceil(PANEL) {
        let rows: [_; PANEL] = std::array::from_fn(|at| row(panel * PANEL + at));
        let (runs, mut float_lines, mut pair_lines) = (
            rows.each_ref().map(rounded),
            [Line::default(); DEPTH],
            [Line::default(); DEPTH / 2],
        );
        isa.transpose(&rows, &mut float_lines);
        isa.transpose(&runs.map(|(_, pairs)| pairs), &mut pair_lines);
        floats.extend(float_lines);
        pairs.extend(pair_lines);
        column_scales.push(Line(runs.map(|(scale, _)| scale)));
    }

    let left: [_; TILE_ROWS] = std::array::from_fn(row);
    let (runs, mut output) = (left.each_ref().map(rounded), vec![0.0; TILE_ROWS * WIDTH]);
    let mut rows = Vec::from_iter(output.chunks_mut(WIDTH));
    isa.add_floats(
        Left {
            values: left.as_flattened(),
            depth: DEPTH,
            strides: [DEPTH, 1],
        },
        &floats,
        &mut rows,
    );
    let (values, scales) = (
        runs.map(|(_, pairs)| pairs),
        Scales {
            rows: &runs.map(|(scale, _)| scale),
            columns: &column_scales,
        },
    );
    isa.add_rounded(
        Left {
            values: values.as_flattened(),
            depth: DEPTH / 2,
            strides: [DEPTH / 2, 1],
        },
        &pairs,
        scales,
        &mut rows,
    );
    let strip = |seed: usize| StripRow(std::array::from_fn(|at| row(seed)[at]));
    let step = DeltaStep {
        query: &left[1],
        key: &left[2],
        value: strip(3),
        decay: 0.9,
        beta: 0.1,
    };
    output.extend(isa.delta_step(&step, &mut [4, 5, 6].map(strip)).0);
    output
}
