//! Concatenation that propagates the failure of any of its parts.
//!
//! CubeCL marks a buffer whose work failed, such as for lack of memory, and the mark passes to
//! everything that is computed from that buffer. But a kernel that only writes a buffer clears the
//! buffer's mark. Burn's `cat` writes one part after another, so a valid last part would hide a
//! failed first part, and garbage would be returned as a result.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid};

/// Each thread copies one of the `count` values of `part`.
#[cube(launch)]
fn place_kernel(
    part: &[f32],
    whole: &mut [f32],
    count: usize,
    part_width: usize,
    whole_width: usize,
    start: usize,
) {
    if ABSOLUTE_POS < count {
        let target = start + ABSOLUTE_POS / part_width * whole_width + ABSOLUTE_POS % part_width;
        let mut value = part[ABSOLUTE_POS];
        // This branch is never taken. It makes CubeCL count `whole` as read, and so keep its mark.
        if whole_width == 0 {
            value = whole[start];
        }
        whole[target] = value;
    }
}

/// Copies the matrix `part` into the matrix `whole`, with its first value at the flat index
/// `start`.
pub fn copy_into(part: &GpuBuffer, whole: &GpuBuffer, start: usize) {
    if part.num_elements() == 0 {
        return;
    }
    place_kernel::launch(
        part.client(),
        elementwise_grid(part.num_elements()),
        block_dim(),
        part.as_arg(),
        whole.as_arg(),
        part.num_elements(),
        part.dims()[1],
        whole.dims()[1],
        start,
    );
}

fn cat_without_autodiff(parts: &[Tensor<2>], axis: usize) -> GpuBuffer {
    let parts: Vec<GpuBuffer> = parts.iter().map(GpuBuffer::from_tensor).collect();
    let mut shape = parts[0].dims();
    shape[axis] = parts.iter().map(|part| part.dims()[axis]).sum();
    let whole = parts[0].new_empty(shape);
    let mut start = 0;
    for part in &parts {
        copy_into(part, &whole, start);
        start += part.dims()[axis] * whole.strides()[axis];
    }
    whole
}

/// Concatenates one or more matrices along `axis`.
pub fn cat(parts: &[Tensor<2>], axis: usize) -> Tensor<2> {
    if let [only] = parts {
        return only.clone();
    }
    if !parts.iter().any(Tensor::is_autodiff) {
        return cat_without_autodiff(parts, axis).to_tensor();
    }
    // An op in Burn's autodiff has a fixed number of inputs, so the list is halved recursively.
    let (first, second) = parts.split_at(parts.len() / 2);
    let halves = [cat(first, axis), cat(second, axis)];
    let first_len = halves[0].dims()[axis];
    let second_len = halves[1].dims()[axis];
    let whole = cat_without_autodiff(&halves, axis);
    with_backward(halves, whole, move |grad_output| {
        let grad_part = |start, len| {
            GpuBuffer::from_tensor(&grad_output.to_tensor::<2>().narrow(axis, start, len))
        };
        [grad_part(0, first_len), grad_part(first_len, second_len)]
    })
}
