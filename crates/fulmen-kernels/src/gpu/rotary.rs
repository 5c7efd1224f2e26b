//! Rotary position embeddings (RoPE). The backward pass is the rotation by the opposite angles.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid};
use crate::RotaryAngles;

/// Each thread computes one of the `count` values. Within a head, each dimension `dim < pairs` is
/// rotated together with `dim + partner_offset`, and all other dimensions are copied. `sin_sign` is
/// 1 for the rotation and -1 for its inverse.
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
    sin_sign: f32,
) {
    let i = ABSOLUTE_POS;
    if i < count {
        let dim = i % head_dim;
        // Where this token's row of `cos` and `sin` starts.
        let angle_base = i / width * pairs;
        let mut value = input[i];
        if dim < pairs {
            value = value * cos[angle_base + dim]
                - sin_sign * input[i + partner_offset] * sin[angle_base + dim];
        } else if dim >= partner_offset && dim < partner_offset + pairs {
            let angle = angle_base + dim - partner_offset;
            value = value * cos[angle] + sin_sign * input[i - partner_offset] * sin[angle];
        }
        output[i] = value;
    }
}

/// Rotates each head by its token's angles.
///
/// # Shapes
/// - `input`: `[tokens, heads × head_dim]`; returns the same shape
pub fn rotary(input: Tensor<2>, head_dim: usize, rotation: &RotaryAngles) -> Tensor<2> {
    let cos = GpuBuffer::from_tensor(&rotation.cos);
    let sin = GpuBuffer::from_tensor(&rotation.sin);
    let partner_offset = rotation.partner_offset;
    let rotate = move |values: GpuBuffer, sin_sign: f32| {
        let [tokens, width] = values.dims();
        let [_, pairs] = cos.dims();
        let output = values.new_empty([tokens, width]);
        rotary_kernel::launch(
            values.client(),
            elementwise_grid(values.num_elements()),
            block_dim(),
            values.as_arg(),
            cos.as_arg(),
            sin.as_arg(),
            output.as_arg(),
            output.num_elements(),
            width,
            head_dim,
            pairs,
            partner_offset,
            sin_sign,
        );
        output
    };
    let output = rotate(GpuBuffer::from_tensor(&input), 1.0);
    with_backward([input], output, move |grad_output| {
        [rotate(grad_output, -1.0)]
    })
}
