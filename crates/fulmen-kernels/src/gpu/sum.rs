//! The sum of all of a tensor's values.
//!
//! Burn's `sum` adds atomically. Its result then depends on the order in which the blocks happen to run, and CubeCL
//! does not see that it writes, so the sum of a buffer whose work has failed would pass for zero.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::bridge::record;
use super::buffer::{Buffer, UNITS, cubes, units};
use super::rows::cube_sum;

/// The values that one cube adds up.
const RUN: usize = 32 * UNITS;

#[cube(launch)]
fn sum_kernel(input: &[f32], sums: &mut [f32], count: usize, runs: usize) {
    let mut by_unit = Shared::<[f32]>::new_slice(UNITS);
    // A spare cube repeats the last run, since every unit must reach each barrier.
    let run = min(CUBE_POS, runs - 1);
    let mut own = 0.0f32;
    for at in range_stepped(
        run * RUN + UNIT_POS as usize,
        min((run + 1) * RUN, count),
        UNITS,
    ) {
        own += input[at];
    }
    let total = cube_sum(own, &mut by_unit);
    if UNIT_POS == 0 {
        sums[run] = total;
    }
}

/// Returns `[1, 1]`.
pub fn sum(input: Tensor<2>) -> Tensor<2> {
    let shape = input.dims();
    let mut values = Buffer::of(&input);
    loop {
        let runs = values.count().div_ceil(RUN);
        let sums = values.blank([runs, 1]);
        sum_kernel::launch(
            values.client(),
            cubes(runs),
            units(),
            values.argument(),
            sums.argument(),
            values.count(),
            runs,
        );
        if runs == 1 {
            return record([input], sums, move |grad_sum| {
                [Buffer::of(&grad_sum.tensor::<2>().expand::<2, _>(shape))]
            });
        }
        values = sums;
    }
}
