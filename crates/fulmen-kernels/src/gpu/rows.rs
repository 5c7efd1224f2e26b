//! The ops that take each token by itself, each in one launch forwards and one backwards.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::bridge::record;
use super::buffer::{Buffer, UNITS, cubes, cubes_over, units};
use crate::{Activation, Rotation};

#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + f32::exp(-clamp(x, -60.0f32, 60.0f32)))
}

/// The activation at `x`, or its slope.
#[cube]
fn activated(x: f32, #[comptime] activation: Activation, #[comptime] is_slope: bool) -> f32 {
    let linear = comptime!(if activation == Activation::GeluTanh {
        Activation::GELU_LINEAR
    } else {
        1.0
    });
    let cubic = comptime!(if activation == Activation::GeluTanh {
        Activation::GELU_CUBIC
    } else {
        0.0
    });
    let inner = x * (x * x * cubic + linear);
    let open = sigmoid(inner);
    let opening = open * sigmoid(-inner) * (3.0 * x * x * cubic + linear);
    if comptime!(activation == Activation::Sigmoid) {
        if is_slope { opening } else { open }
    } else if is_slope {
        open + x * opening
    } else {
        x * open
    }
}

#[cube(launch)]
fn gated_kernel(
    gate: &[f32],
    first: &[f32],
    second: &[f32],
    output: &mut [f32],
    count: usize,
    #[comptime] activation: Activation,
    #[comptime] is_slope: bool,
    #[comptime] factors: usize,
) {
    if ABSOLUTE_POS < count {
        let mut result = activated(gate[ABSOLUTE_POS], activation, is_slope);
        if comptime!(factors > 0) {
            result *= first[ABSOLUTE_POS];
        }
        if comptime!(factors > 1) {
            result *= second[ABSOLUTE_POS];
        }
        output[ABSOLUTE_POS] = result;
    }
}

/// The activation of `gate`, or its slope, times up to two factors.
fn gate_times(
    activation: Activation,
    is_slope: bool,
    gate: &Buffer,
    factors: &[&Buffer],
) -> Buffer {
    let (output, factor) = (gate.blank(gate.dims()), |at: usize| {
        factors.get(at).unwrap_or(&gate).argument()
    });
    gated_kernel::launch(
        gate.client(),
        cubes_over(gate.count()),
        units(),
        gate.argument(),
        factor(0),
        factor(1),
        output.argument(),
        output.count(),
        activation,
        is_slope,
        factors.len(),
    );
    output
}

pub fn gated(activation: Activation, gate: Tensor<2>, value: Option<Tensor<2>>) -> Tensor<2> {
    let gates = Buffer::of(&gate);
    let Some(value) = value else {
        let output = gate_times(activation, false, &gates, &[]);
        return record([gate], output, move |upstream| {
            [gate_times(activation, true, &gates, &[&upstream])]
        });
    };
    let values = Buffer::of(&value);
    record(
        [gate, value],
        gate_times(activation, false, &gates, &[&values]),
        move |upstream| {
            [
                gate_times(activation, true, &gates, &[&upstream, &values]),
                gate_times(activation, false, &gates, &[&upstream]),
            ]
        },
    )
}

/// The sum of every unit's `own`. All units of the cube must call it.
#[cube]
pub fn cube_sum(own: f32, sums: &mut [f32]) -> f32 {
    let unit = UNIT_POS as usize;
    sums[unit] = own;
    sync_cube();
    #[unroll]
    for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
        let half = UNITS >> level;
        if unit < half {
            let other = sums[unit + half];
            sums[unit] += other;
        }
        sync_cube();
    }
    let total = sums[0];
    sync_cube();
    total
}

/// One cube for each of the `runs`, which have `run` values each.
#[cube(launch)]
fn norm_kernel(
    input: &[f32],
    gain: &[f32],
    upstream: &[f32],
    output: &mut [f32],
    runs: usize,
    run: usize,
    epsilon: f32,
    #[comptime] is_backward: bool,
) {
    let mut sums = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    // A spare cube repeats the last run, since every unit must reach each barrier.
    let start = min(CUBE_POS, runs - 1) * run;
    let mut squares = 0.0f32;
    let mut pull = 0.0f32;
    for at in range_stepped(unit, run, UNITS) {
        squares += input[start + at] * input[start + at];
        if is_backward {
            pull += input[start + at] * gain[at] * upstream[start + at];
        }
    }
    let scale = 1.0 / f32::sqrt(cube_sum(squares, &mut sums) / run as f32 + epsilon);
    if is_backward {
        pull = cube_sum(pull, &mut sums) / run as f32 * scale * scale;
    }
    for at in range_stepped(unit, run, UNITS) {
        if is_backward {
            output[start + at] =
                scale * (gain[at] * upstream[start + at] - input[start + at] * pull);
        } else {
            output[start + at] = input[start + at] * scale * gain[at];
        }
    }
}

/// The gain gets no gradient.
pub fn rms_norm(input: Tensor<2>, gain: &Tensor<1>, epsilon: f32) -> Tensor<2> {
    let (inputs, gain) = (Buffer::of(&input), Buffer::of(gain));
    let launch = move |upstream: Option<Buffer>| {
        let output = inputs.blank(inputs.dims());
        let runs = inputs.count() / gain.count();
        norm_kernel::launch(
            inputs.client(),
            cubes(runs),
            units(),
            inputs.argument(),
            gain.argument(),
            upstream.as_ref().unwrap_or(&inputs).argument(),
            output.argument(),
            runs,
            gain.count(),
            epsilon,
            upstream.is_some(),
        );
        output
    };
    record([input], launch(None), move |upstream| {
        [launch(Some(upstream))]
    })
}

#[cube(launch)]
fn rotary_kernel(
    input: &[f32],
    cos: &[f32],
    sin: &[f32],
    output: &mut [f32],
    count: usize,
    width: usize,
    head_dim: usize,
    pairs: usize,
    partner_offset: usize,
    direction: f32,
) {
    let at = ABSOLUTE_POS;
    if at < count {
        let (dim, angles) = (at % head_dim, at / width * pairs);
        let mut value = input[at];
        if dim < pairs {
            value = value * cos[angles + dim]
                - direction * input[at + partner_offset] * sin[angles + dim];
        } else if dim >= partner_offset && dim < partner_offset + pairs {
            let angle = angles + dim - partner_offset;
            value = value * cos[angle] + direction * input[at - partner_offset] * sin[angle];
        }
        output[at] = value;
    }
}

pub fn rotary(input: Tensor<2>, head_dim: usize, rotation: &Rotation) -> Tensor<2> {
    let ([cos, sin], partner_offset) = (
        [&rotation.cos, &rotation.sin].map(Buffer::of),
        rotation.partner_offset,
    );
    let turn = move |heads: Buffer, direction: f32| {
        let output = heads.blank(heads.dims());
        rotary_kernel::launch(
            heads.client(),
            cubes_over(heads.count()),
            units(),
            heads.argument(),
            cos.argument(),
            sin.argument(),
            output.argument(),
            output.count(),
            heads.dims()[1],
            head_dim,
            cos.dims()[1],
            partner_offset,
            direction,
        );
        output
    };
    let output = turn(Buffer::of(&input), 1.0);
    record([input], output, move |upstream| [turn(upstream, -1.0)])
}
