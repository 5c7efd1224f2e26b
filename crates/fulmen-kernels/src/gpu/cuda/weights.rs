//! Weights in the form that cuBLASLt multiplies by, with those that share an input joined into one
//! matrix.

use std::sync::Arc;

use fulmen_formats::{Encoding, Matrix, StoredTensor};
use ndarray::{Array2, ArrayView2, s};

use super::matrix::Element;
use super::queue::CudaQueue;
use crate::gpu::buffer::{GpuBuffer, ResidentBuffer};
use crate::gpu::linear::PackedWeight;

/// Each part of a joined matrix is padded with zeros to a multiple of this many rows. Every part
/// then starts at an address that suits cuBLASLt, in the weights and in the result.
const ROW_MULTIPLE: usize = 16;
/// How many values are unpacked to `f32` at once, on their way to `bf16`.
const UNPACKED_VALUES: usize = 1 << 24;

/// An `[out_features, in_features]` matrix in `bf16`, or in FP8 with a scale for each row.
#[derive(Debug)]
pub struct CudaWeight {
    pub(super) dims: [usize; 2],
    pub(super) element: Element,
    pub(super) values: ResidentBuffer,
    pub(super) scales: Option<ResidentBuffer>,
}

impl CudaWeight {
    /// A matrix that one of CubeCL's kernels has unpacked to `bf16`.
    pub fn from_unpacked(values: GpuBuffer) -> Self {
        Self {
            dims: values.dims(),
            element: Element::Bf16,
            values: values.into(),
            scales: None,
        }
    }

    pub fn is_fp8(&self) -> bool {
        self.element == Element::Fp8
    }

    /// Uploads a matrix as `bf16`, with zeros added to reach `dims`.
    fn from_array(queue: &CudaQueue, values: ArrayView2<f32>, dims: [usize; 2]) -> Self {
        let mut padded = Array2::zeros(dims);
        padded
            .slice_mut(s![..values.nrows(), ..values.ncols()])
            .assign(&values);
        let bytes = Encoding::BF16.encode(padded.as_slice().expect("a new array is contiguous"));
        Self {
            dims,
            element: Element::Bf16,
            values: queue.cubecl().upload_dedicated(bytes).into(),
            scales: None,
        }
    }
}

/// Where a weight is within a joined matrix.
#[derive(Clone, Debug)]
pub struct JoinedPart {
    pub whole: Arc<CudaWeight>,
    pub first_row: usize,
}

/// Uploads matrices that have as many columns as one matrix of `element`, and returns a view of
/// each. For `bf16`, any matrix is unpacked. For FP8, each must be FP8 with one scale along a row.
pub fn load_joined(queue: &CudaQueue, matrices: &[Matrix], element: Element) -> Vec<PackedWeight> {
    let [_, columns] = matrices[0].dims();
    let row_bytes = columns * element.bytes();
    let padded_rows = |matrix: &Matrix| matrix.dims()[0].next_multiple_of(ROW_MULTIPLE);
    let total_rows: usize = matrices.iter().map(padded_rows).sum();

    let mut bytes = Vec::with_capacity(total_rows * row_bytes);
    let mut scales = Vec::new();
    for matrix in matrices {
        let end_row = bytes.len() / row_bytes + padded_rows(matrix);
        if element == Element::Fp8 {
            bytes.extend_from_slice(matrix.stored().bytes());
            scales.extend(row_scales(matrix));
            scales.resize(end_row, 0.0);
        } else {
            append_bf16(matrix, &mut bytes);
        }
        bytes.resize(end_row * row_bytes, 0);
    }

    let words = queue.cubecl().upload_dedicated(bytes);
    let scale_words = scales.iter().map(|scale| scale.to_bits());
    let whole = Arc::new(CudaWeight {
        dims: [total_rows, columns],
        element,
        values: words.clone().into(),
        scales: (element == Element::Fp8)
            .then(|| GpuBuffer::from_words(scale_words, queue.device()).into()),
    });

    let mut parts = Vec::new();
    let mut first_row = 0;
    for matrix in matrices {
        let part = JoinedPart {
            whole: Arc::clone(&whole),
            first_row,
        };
        let part_words = words.word_range(first_row * row_bytes, matrix.dims()[0] * row_bytes);
        parts.push(PackedWeight::joined(
            matrix,
            part_words,
            part,
            queue.device(),
        ));
        first_row += padded_rows(matrix);
    }
    parts
}

fn row_scales(matrix: &Matrix) -> impl Iterator<Item = f32> {
    let [rows, _] = matrix.dims();
    let (scales, [tile_rows, _]) = matrix.scales().unwrap_or((&[1.0], matrix.dims()));
    (0..rows).map(move |row| scales[row / tile_rows])
}

fn append_bf16(matrix: &Matrix, bytes: &mut Vec<u8>) {
    let stored: &StoredTensor = matrix.stored();
    if stored.encoding() == Encoding::BF16 && matrix.is_stored_in(None, None) {
        return bytes.extend_from_slice(stored.bytes());
    }
    let [rows, columns] = matrix.dims();
    let band_rows = UNPACKED_VALUES.div_ceil(columns);
    for start in (0..rows).step_by(band_rows) {
        let values = matrix.gather(start..rows.min(start + band_rows));
        bytes.extend(Encoding::BF16.encode(&values));
    }
}

/// A frozen LoRA branch in `bf16`, with its rank and its outputs padded to suit cuBLASLt.
#[derive(Debug)]
pub struct CudaLora {
    pub(super) down: CudaWeight,
    /// With the branch's scale multiplied in.
    pub(super) up: CudaWeight,
}

impl CudaLora {
    /// `down` is `[rank, in_features]`, and `up` is `[out_features, rank]`.
    pub fn new(queue: &CudaQueue, down: &Array2<f32>, up: &Array2<f32>, scale: f32) -> Self {
        let rank = down.nrows().next_multiple_of(ROW_MULTIPLE);
        let out_features = up.nrows().next_multiple_of(ROW_MULTIPLE);
        Self {
            down: CudaWeight::from_array(queue, down.view(), [rank, down.ncols()]),
            up: CudaWeight::from_array(queue, (up * scale).view(), [out_features, rank]),
        }
    }
}
