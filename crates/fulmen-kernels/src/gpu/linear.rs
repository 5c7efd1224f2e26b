//! Linear layers.
//!
//! Unless it was unpacked when it was loaded, a frozen weight stays on the device in the encoding
//! of its file, which may be quantized. It is then unpacked (dequantized) to the compute dtype for
//! each matmul, in the forward and backward pass.
//!
//! A large weight is unpacked one *band* at a time. A band here is a range of consecutive rows of
//! the weight.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};
use cubecl::prelude::*;
use fulmen_formats::{Encoding, Matrix};

use super::autodiff::with_backward;
use super::blocks::decode;
use super::buffer::GpuBuffer;
use super::cat::cat;
#[cfg(feature = "cuda")]
use super::cuda::JoinedPart;
use super::launch::{block_dim, elementwise_grid};
use super::matmul::{BF16_ALIGNMENT, cast, matmul};

/// The most values that are unpacked to `f32` at once. WebGPU limits a buffer to 128 MiB.
const F32_BAND_VALUES: usize = 1 << 25;
/// The same limit for `bf16`. This value lets each weight in the layers of Gemma 4 31B be unpacked
/// whole.
const BF16_BAND_VALUES: usize = 1 << 27;
/// How many values one thread unpacks, if they are stored side by side and share a scale.
const VECTOR_WIDTH: usize = 4;

/// A frozen `[outputs, inputs]` weight on a GPU, in the encoding of its file.
#[derive(Debug)]
pub struct PackedWeight {
    /// The file's bytes, as 32-bit words.
    words: GpuBuffer,
    /// The encoding's lookup table of `table_len` floats, and then the scales. A weight without
    /// scales has the single scale 1.
    table_and_scales: GpuBuffer,
    /// The stored row of each row, and then the stored column of each column. A file may store them
    /// in another order than the model uses.
    stored_indices: GpuBuffer,
    encoding: Encoding,
    dims: [usize; 2],
    table_len: usize,
    /// The rows and columns of a tile of values that share a scale.
    scale_tile: [usize; 2],
    /// [`VECTOR_WIDTH`] if the weight's layout allows that, and otherwise 1.
    values_per_thread: usize,
    /// The dtype of the matmul's operands.
    compute_dtype: DType,
    /// Whether the weight has no scales, and is stored in the order in which the model uses it.
    is_plain: bool,
    /// Whether `words` can be multiplied as it is: in the compute dtype, unscaled and in order.
    is_stored_unpacked: bool,
    /// Set if `words` are some rows of a matrix that the fused kernels multiply by as it is.
    #[cfg(feature = "cuda")]
    pub(crate) joined: Option<JoinedPart>,
}

/// How a weight's bytes stand for its values.
struct WeightLayout<'a> {
    encoding: Encoding,
    /// The scales, and the rows and columns of a tile of values that share one.
    scales: Option<(&'a [f32], [usize; 2])>,
    /// The stored index of each row, and that of each column.
    sources: [Vec<usize>; 2],
}

impl<'a> WeightLayout<'a> {
    fn of(matrix: &'a Matrix) -> Self {
        Self {
            encoding: matrix.stored().encoding(),
            scales: matrix.scales(),
            sources: matrix.sources(),
        }
    }
}

/// Unpacks consecutive rows of a `[rows, columns]` weight, from `first_row` on. Each thread writes
/// one of the `vector_count` vectors of `N` values. `PackedWeight` describes the other arguments.
#[cube(launch)]
fn unpack_kernel<F: Float, N: Size>(
    words: &[u32],
    table_and_scales: &[f32],
    stored_indices: &[u32],
    output: &mut [Vector<F, N>],
    vector_count: usize,
    first_row: usize,
    rows: usize,
    columns: usize,
    table_len: usize,
    tile_rows: usize,
    tile_columns: usize,
    #[comptime] encoding: Encoding,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < vector_count {
        // The size of one quantization block.
        let block_values = comptime!(encoding.block_values());
        let block_bytes = comptime!(
            encoding
                .byte_len(encoding.block_values())
                .unwrap_or_default()
        );
        let lanes = N::value();
        let mut unpacked = Vector::<F, N>::empty();
        let first_value = ABSOLUTE_POS * lanes;
        let stored_row = stored_indices[first_row + first_value / columns] as usize;
        let stored_column = stored_indices[rows + first_value % columns] as usize;
        // The scales are a row-major matrix with one entry for each tile.
        let scale = table_and_scales[table_len
            + stored_row / tile_rows * ((columns + tile_columns - 1) / tile_columns)
            + stored_column / tile_columns];
        #[unroll]
        for lane in 0..lanes {
            let block_start = (stored_row * (columns / block_values)
                + (stored_column + lane) / block_values)
                * block_bytes;
            unpacked.insert(
                lane,
                F::cast_from(
                    decode(
                        words,
                        table_and_scales,
                        block_start,
                        (stored_column + lane) % block_values,
                        encoding,
                    ) * scale,
                ),
            );
        }
        output[ABSOLUTE_POS] = unpacked;
    }
}

/// Decodes the `rows` of a weight without scales that is stored in order. Each thread writes one of
/// the `count` values.
#[cube(launch)]
fn look_up_kernel(
    words: &[u32],
    table: &[f32],
    rows: &[u32],
    output: &mut [f32],
    count: usize,
    columns: usize,
    #[comptime] encoding: Encoding,
) {
    if ABSOLUTE_POS < count {
        let block_values = comptime!(encoding.block_values());
        let block_bytes = comptime!(encoding.byte_len(block_values).unwrap_or_default());
        let row = rows[ABSOLUTE_POS / columns] as usize;
        let column = ABSOLUTE_POS % columns;
        let block = row * (columns / block_values) + column / block_values;
        output[ABSOLUTE_POS] = decode(
            words,
            table,
            block * block_bytes,
            column % block_values,
            encoding,
        );
    }
}

/// The dtype in which to multiply by a weight of these dimensions. Unless both are multiples of
/// [`BF16_ALIGNMENT`], `bf16` would lose precision and gain no speed.
fn compute_dtype_for(requested: DType, dims: [usize; 2]) -> DType {
    if dims.iter().all(|size| size % BF16_ALIGNMENT == 0) {
        requested
    } else {
        DType::F32
    }
}

/// Whether these stored columns are [`VECTOR_WIDTH`] consecutive ones that start at a multiple of
/// it.
fn is_aligned_vector(stored_columns: &[usize]) -> bool {
    let first = stored_columns[0];
    first % VECTOR_WIDTH == 0
        && stored_columns
            .iter()
            .copied()
            .eq(first..first + VECTOR_WIDTH)
}

impl PackedWeight {
    /// Whether the kernel's 32-bit offsets can address all bytes of the matrix.
    pub(crate) fn is_addressable(matrix: &Matrix) -> bool {
        u32::try_from(matrix.stored().bytes().len()).is_ok()
    }

    /// Uploads the matrix. It is multiplied in `dtype` if its dimensions allow, and else in `f32`.
    pub(crate) fn new(matrix: &Matrix, dtype: DType, device: &Device) -> Self {
        let bytes = matrix.stored().bytes().to_vec();
        let words = GpuBuffer::from_words([], device).upload_dedicated(bytes);
        Self::with_words(words, WeightLayout::of(matrix), dtype, device)
    }

    /// A part of a joined matrix. `words` hold `matrix` as it is stored if that whole is in FP8,
    /// and otherwise in `bf16`.
    #[cfg(feature = "cuda")]
    pub(crate) fn joined(
        matrix: &Matrix,
        words: GpuBuffer,
        part: JoinedPart,
        device: &Device,
    ) -> Self {
        let layout = if part.whole.is_fp8() {
            WeightLayout::of(matrix)
        } else {
            WeightLayout {
                encoding: Encoding::BF16,
                scales: None,
                sources: matrix.dims().map(|count| (0..count).collect()),
            }
        };
        Self {
            joined: Some(part),
            ..Self::with_words(words, layout, DType::BF16, device)
        }
    }

    fn with_words(words: GpuBuffer, layout: WeightLayout, dtype: DType, device: &Device) -> Self {
        let encoding = layout.encoding;
        let dims = layout.sources.each_ref().map(Vec::len);
        let compute_dtype = compute_dtype_for(dtype, dims);

        let table = encoding.table();
        let (scales, scale_tile) = layout.scales.unwrap_or((&[1.0], dims));
        let table_and_scales = GpuBuffer::from_words(
            table.iter().chain(scales).map(|number| number.to_bits()),
            device,
        );

        let [_, stored_columns] = &layout.sources;
        let can_vectorize = scale_tile[1] % VECTOR_WIDTH == 0
            && stored_columns.chunks(VECTOR_WIDTH).all(is_aligned_vector);
        // A permutation that is sorted leaves everything in its place.
        let is_plain =
            layout.sources.iter().all(|sources| sources.is_sorted()) && layout.scales.is_none();
        let is_stored_unpacked =
            is_plain && encoding == Encoding::BF16 && compute_dtype == DType::BF16;
        Self {
            words,
            stored_indices: GpuBuffer::from_indices(layout.sources.concat(), device),
            table_and_scales,
            encoding,
            dims,
            table_len: table.len(),
            scale_tile,
            values_per_thread: if can_vectorize { VECTOR_WIDTH } else { 1 },
            compute_dtype,
            is_plain,
            is_stored_unpacked,
            #[cfg(feature = "cuda")]
            joined: None,
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// Whether the weight is small enough to unpack at once, and its dimensions suit tensor cores.
    #[cfg(feature = "cuda")]
    pub(crate) fn unpacks_whole_to_bf16(&self) -> bool {
        self.compute_dtype == DType::BF16 && self.bands().count() == 1
    }

    /// The whole weight in `bf16`, if it [unpacks so](Self::unpacks_whole_to_bf16).
    #[cfg(feature = "cuda")]
    pub(crate) fn unpack_whole(&self) -> Option<GpuBuffer> {
        let [rows, _] = self.dims;
        self.unpacks_whole_to_bf16()
            .then(|| self.unpack(&(0..rows)))
    }

    /// See `Ops::look_up_rows`.
    pub(crate) fn look_up(&self, rows: &[usize], device: &Device) -> Option<Tensor<2>> {
        if !self.is_plain {
            return None;
        }
        let [row_count, columns] = self.dims;
        assert!(rows.iter().all(|&row| row < row_count));
        let output = self.words.new_empty([rows.len(), columns]);
        look_up_kernel::launch(
            output.client(),
            elementwise_grid(output.num_elements()),
            block_dim(),
            self.words.as_arg(),
            self.table_and_scales.as_arg(),
            GpuBuffer::from_indices(rows.iter().copied(), device).as_arg(),
            output.as_arg(),
            output.num_elements(),
            columns,
            self.encoding,
        );
        Some(output.to_tensor())
    }

    /// Divides the rows into bands, each of which is small enough to unpack at once.
    fn bands(&self) -> impl Iterator<Item = Range<usize>> {
        let [rows, columns] = self.dims;
        let max_band_values = if self.compute_dtype == DType::BF16 {
            BF16_BAND_VALUES
        } else {
            F32_BAND_VALUES
        };
        let band_count = if self.is_stored_unpacked {
            1
        } else {
            (rows * columns).div_ceil(max_band_values)
        };
        let band_rows = rows.div_ceil(band_count).next_multiple_of(BF16_ALIGNMENT);
        (0..rows)
            .step_by(band_rows)
            .map(move |start| start..rows.min(start + band_rows))
    }

    /// One of the [`bands`](Self::bands) in the compute dtype: `[band.len(), inputs]`.
    fn unpack(&self, band: &Range<usize>) -> GpuBuffer {
        if self.is_stored_unpacked {
            return self.words.view(self.dims, self.compute_dtype);
        }
        let [rows, columns] = self.dims;
        let [tile_rows, tile_columns] = self.scale_tile;
        let output = self
            .words
            .new_empty_with_dtype([band.len(), columns], self.compute_dtype);
        let vector_count = output.num_elements() / self.values_per_thread;
        unpack_kernel::launch(
            output.client(),
            elementwise_grid(vector_count),
            block_dim(),
            self.values_per_thread,
            self.words.as_arg(),
            self.table_and_scales.as_arg(),
            self.stored_indices.as_arg(),
            output.as_arg(),
            vector_count,
            band.start,
            rows,
            columns,
            self.table_len,
            tile_rows,
            tile_columns,
            self.encoding,
            output.elem_type(),
        );
        output
    }

    /// `input · weightᵀ`. The unpacked weight is not saved for the backward pass.
    ///
    /// # Shapes
    /// - `input`: `[tokens, inputs]`; returns `[tokens, outputs]`
    pub(crate) fn forward(self: &Arc<Self>, input: Tensor<2>) -> Tensor<2> {
        let operand = cast(&GpuBuffer::from_tensor(&input), self.compute_dtype);
        let parts: Vec<Tensor<2>> = self
            .bands()
            .map(|band| matmul(&operand, &self.unpack(&band)).to_tensor())
            .collect();
        let output = GpuBuffer::from_tensor(&cat(&parts, 1));
        let weight = Arc::clone(self);
        with_backward([input], output, move |grad_output| {
            [weight.grad_input(&grad_output)]
        })
    }

    /// `grad_output · weight`, as a sum over the bands.
    fn grad_input(&self, grad_output: &GpuBuffer) -> GpuBuffer {
        let parts = self.bands().map(|band| {
            let unpacked = self.unpack(&band);
            let grad_band = GpuBuffer::from_tensor(&grad_output.to_tensor::<2>().narrow(
                1,
                band.start,
                band.len(),
            ));
            matmul(
                &cast(&grad_band, self.compute_dtype),
                &unpacked.transposed(),
            )
            .to_tensor::<2>()
        });
        let grad_input = parts.reduce(|sum, part| sum + part);
        GpuBuffer::from_tensor(&grad_input.expect("a matrix has rows"))
    }
}

/// `input · weightᵀ` with the operands cast to `dtype`, where either may need a gradient.
///
/// # Shapes
/// - `input`: `[tokens, inputs]`
/// - `weight`: `[outputs, inputs]`
/// - returns `[tokens, outputs]`
pub fn trained_linear(input: Tensor<2>, weight: Tensor<2>, dtype: DType) -> Tensor<2> {
    let dtype = compute_dtype_for(dtype, weight.dims());
    let saved_input = GpuBuffer::from_tensor(&input);
    let saved_weight = GpuBuffer::from_tensor(&weight);
    let output = matmul(&cast(&saved_input, dtype), &cast(&saved_weight, dtype));
    // The backward pass casts the operands again instead of saving the casts. Several layers share
    // one input, and each would otherwise keep its own copy of it.
    with_backward([input, weight], output, move |grad_output| {
        let grad_output = cast(&grad_output, dtype);
        let grad_input = matmul(&grad_output, &cast(&saved_weight, dtype).transposed());
        let grad_weight = matmul(
            &grad_output.transposed(),
            &cast(&saved_input, dtype).transposed(),
        );
        [grad_input, grad_weight]
    })
}
