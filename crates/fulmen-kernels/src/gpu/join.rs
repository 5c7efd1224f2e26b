//! Concatenation that keeps its parts' failures.
//!
//! CubeCL marks a buffer whose work failed, such as for lack of memory, and the mark passes to all that is computed
//! from it. But a kernel that only writes a buffer clears that buffer's mark. Burn's `cat` writes one part after
//! another, so a sound last part would hide a failed first one, and garbage would pass for a result.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::bridge::record;
use super::buffer::{Buffer, cubes_over, units};

#[cube(launch)]
fn place_kernel(
    part: &[f32],
    whole: &mut [f32],
    count: usize,
    width: usize,
    stride: usize,
    start: usize,
) {
    if ABSOLUTE_POS < count {
        let at = start + ABSOLUTE_POS / width * stride + ABSOLUTE_POS % width;
        let mut value = part[ABSOLUTE_POS];
        // No launch has a stride of zero. With this branch, CubeCL counts `whole` as read and keeps its mark.
        if stride == 0 {
            value = whole[start];
        }
        whole[at] = value;
    }
}

/// Copies a matrix into `whole`, with its first value at the flat index `start`.
pub fn place(part: &Buffer, whole: &Buffer, start: usize) {
    if part.count() == 0 {
        return;
    }
    place_kernel::launch(
        part.client(),
        cubes_over(part.count()),
        units(),
        part.argument(),
        whole.argument(),
        part.count(),
        part.dims()[1],
        whole.dims()[1],
        start,
    );
}

fn join_values(parts: &[Tensor<2>], axis: usize) -> Buffer {
    let parts = Vec::from_iter(parts.iter().map(Buffer::of));
    let mut shape = parts[0].dims();
    shape[axis] = parts.iter().map(|part| part.dims()[axis]).sum();
    let whole = parts[0].blank(shape);
    let mut start = 0;
    for part in &parts {
        place(part, &whole, start);
        start += part.dims()[axis] * whole.strides()[axis];
    }
    whole
}

/// One or more matrices, one after another along `axis`.
pub fn join(parts: &[Tensor<2>], axis: usize) -> Tensor<2> {
    if let [only] = parts {
        return only.clone();
    }
    if !parts.iter().any(Tensor::is_autodiff) {
        return join_values(parts, axis).tensor();
    }
    // A step of Burn's autodiff has a fixed number of inputs, so the parts are joined by halves.
    let (first, second) = parts.split_at(parts.len() / 2);
    let halves = [join(first, axis), join(second, axis)];
    let [first_len, second_len] = halves.each_ref().map(|half| half.dims()[axis]);
    let whole = join_values(&halves, axis);
    record(halves, whole, move |upstream| {
        let part = |start, len| Buffer::of(&upstream.tensor::<2>().narrow(axis, start, len));
        [part(0, first_len), part(first_len, second_len)]
    })
}
