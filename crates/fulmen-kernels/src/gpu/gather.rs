//! Copies of some of a tensor's rows or columns, for inference.
//!
//! Burn compiles its `select`, its `narrow` and its copy of a strided view for a block size, a
//! vector width and a layout, which it chooses from the tensor's sizes. So a request of a new size
//! could need a variant that no warm-up had compiled. The kernels here have one variant for each
//! dtype.
//!
//! Each kernel reads its input and fills a new buffer in one launch, so a failed input marks the
//! output as failed.

use std::ops::Range;

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid};

/// Each thread copies one of the `count` values of `output`.
#[cube(launch)]
fn gather_rows_kernel<E: Numeric>(
    input: &[E],
    rows: &[u32],
    output: &mut [E],
    count: usize,
    width: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < count {
        let row = rows[ABSOLUTE_POS / width] as usize;
        output[ABSOLUTE_POS] = input[row * width + ABSOLUTE_POS % width];
    }
}

/// Copies the slices of `input` at `indices` along its first dimension. The result has the dtype of
/// `input`.
pub fn gather_rows<const D: usize>(input: &Tensor<D>, indices: &[usize]) -> Tensor<D> {
    let mut shape = input.dims();
    let rows = shape[0];
    assert!(
        indices.iter().all(|&index| index < rows),
        "an index is past the tensor's {rows} rows"
    );
    shape[0] = indices.len();
    let width: usize = shape[1..].iter().product();

    let source = GpuBuffer::from_tensor(input);
    let output = source.new_empty_with_dtype(shape, input.dtype());
    if output.num_elements() == 0 {
        return output.to_tensor();
    }
    let indices = GpuBuffer::from_indices(indices.iter().copied(), &input.device());
    gather_rows_kernel::launch(
        source.client(),
        elementwise_grid(output.num_elements()),
        block_dim(),
        source.as_arg(),
        indices.as_arg(),
        output.as_arg(),
        output.num_elements(),
        width,
        source.elem_type(),
    );
    output.to_tensor()
}

/// Each thread copies one of the `count` values of `output`.
#[cube(launch)]
fn gather_columns_kernel<E: Numeric>(
    input: &[E],
    output: &mut [E],
    count: usize,
    input_width: usize,
    output_width: usize,
    first_column: usize,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < count {
        let row = ABSOLUTE_POS / output_width;
        let column = first_column + ABSOLUTE_POS % output_width;
        output[ABSOLUTE_POS] = input[row * input_width + column];
    }
}

/// Copies a range of a matrix's columns, which must not be empty. The result has the dtype of
/// `input`.
pub fn gather_columns(input: &Tensor<2>, columns: Range<usize>) -> Tensor<2> {
    let [rows, width] = input.dims();
    assert!(
        columns.start < columns.end && columns.end <= width,
        "{columns:?} is not a range of the matrix's {width} columns"
    );
    let source = GpuBuffer::from_tensor(input);
    let output = source.new_empty_with_dtype([rows, columns.len()], input.dtype());
    gather_columns_kernel::launch(
        source.client(),
        elementwise_grid(output.num_elements()),
        block_dim(),
        source.as_arg(),
        output.as_arg(),
        output.num_elements(),
        width,
        columns.len(),
        columns.start,
        source.elem_type(),
    );
    output.to_tensor()
}
