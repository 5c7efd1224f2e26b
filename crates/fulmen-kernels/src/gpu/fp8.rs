//! Rounds activations to FP8 in `f32` arithmetic, for a GPU that does not multiply in FP8.

use burn::tensor::Tensor;
use cubecl::prelude::*;
use fulmen_formats::Encoding;

use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid};

/// The smallest positive normal `f32`, which is the scale of a group of zeros.
const SMALLEST_SCALE: f32 = f32::MIN_POSITIVE;

/// The nearest FP8 E4M3 value, with ties to even, for an `x` within that format's range.
#[cube]
fn nearest_e4m3(x: f32) -> f32 {
    // With three mantissa bits, values are an eighth of their power of two apart. Below 2⁻⁶ they
    // are subnormal, and stay as far apart as they are there.
    let power_of_two = f32::reinterpret(u32::reinterpret(x) & 0x7f80_0000);
    let step = max(power_of_two, 0.015625f32) / 8.0;
    f32::round(x / step) * step
}

/// Each thread rounds one of the `group_count` groups.
#[cube(launch)]
fn round_to_fp8_kernel(
    input: &[f32],
    output: &mut [f32],
    group_count: usize,
    groups_per_token: usize,
    group_size: usize,
    width: usize,
    largest_code: f32,
) {
    if ABSOLUTE_POS < group_count {
        let token_start = ABSOLUTE_POS / groups_per_token * width;
        let start = token_start + ABSOLUTE_POS % groups_per_token * group_size;
        let end = min(start + group_size, token_start + width);
        let mut largest = 0.0f32;
        for i in start..end {
            largest = max(largest, f32::abs(input[i]));
        }
        let scale = max(largest / largest_code, SMALLEST_SCALE);
        for i in start..end {
            output[i] = nearest_e4m3(input[i] / scale) * scale;
        }
    }
}

/// See `Ops::round_to_fp8`.
pub fn round_to_fp8(input: &Tensor<2>, group_size: usize) -> Tensor<2> {
    let input = GpuBuffer::from_tensor(input);
    let [tokens, width] = input.dims();
    let groups_per_token = width.div_ceil(group_size);
    let group_count = tokens * groups_per_token;
    let output = input.new_empty([tokens, width]);
    round_to_fp8_kernel::launch(
        input.client(),
        elementwise_grid(group_count),
        block_dim(),
        input.as_arg(),
        output.as_arg(),
        group_count,
        groups_per_token,
        group_size,
        width,
        Encoding::F8_E4M3.limit(),
    );
    output.to_tensor()
}
