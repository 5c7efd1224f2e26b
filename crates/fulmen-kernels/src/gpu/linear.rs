//! Linear layers. Frozen weights stay packed on the device, and each product unpacks them, forwards and backwards.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};
use cubecl::prelude::*;
use fulmen_formats::{Encoding, Matrix};

use super::blocks::decode;
use super::bridge::record;
use super::buffer::{Buffer, cubes_over, units};
use super::glue::join;
use super::product::exact;
use super::tensor_cores::{ALIGNMENT, product, rounded};

/// The most values that are unpacked at once, in `f32` and in 16 bits. WebGPU allows a buffer 128 MiB.
const BAND_VALUES: [usize; 2] = [1 << 25, 1 << 27];
/// The values that a unit unpacks, if they lie side by side and share a scale.
const LANES: usize = 4;

/// A frozen `[outputs, inputs]` matrix, as its file holds it.
#[derive(Clone, Debug)]
pub struct PackedWeight {
    words: Buffer,
    /// The encoding's table, and then any scales.
    numbers: Buffer,
    /// Where each row is stored, and then each column.
    sources: Buffer,
    encoding: Encoding,
    dims: [usize; 2],
    table_len: usize,
    /// The rows and columns that share a scale.
    tile: [usize; 2],
    lanes: usize,
    /// What it is multiplied in, if not `f32`.
    half: Option<DType>,
    /// Whether `words` holds it in that type already.
    is_ready: bool,
}

#[cube(launch)]
fn unpack_kernel<F: Float, N: Size>(
    words: &[u32],
    numbers: &[f32],
    sources: &[u32],
    output: &mut [Vector<F, N>],
    vectors: usize,
    first_row: usize,
    rows: usize,
    columns: usize,
    table_len: usize,
    tile_rows: usize,
    tile_columns: usize,
    #[comptime] encoding: Encoding,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < vectors {
        let values = comptime!(encoding.block_values());
        let bytes = comptime!(encoding.byte_len(encoding.block_values()).unwrap_or_default());
        let lanes = N::value();
        let mut unpacked = Vector::<F, N>::empty();
        let at = ABSOLUTE_POS * lanes;
        let (row, first) =
            (sources[first_row + at / columns] as usize, sources[rows + at % columns] as usize);
        let scale = numbers[table_len
            + row / tile_rows * ((columns + tile_columns - 1) / tile_columns)
            + first / tile_columns];
        #[unroll]
        for lane in 0..lanes {
            let block = (row * (columns / values) + (first + lane) / values) * bytes;
            unpacked.insert(
                lane,
                F::cast_from(decode(words, numbers, block, (first + lane) % values, encoding) * scale),
            );
        }
        output[ABSOLUTE_POS] = unpacked;
    }
}

fn aligned(half: Option<DType>, dims: [usize; 2]) -> Option<DType> {
    half.filter(|_| dims.iter().all(|size| size % ALIGNMENT == 0))
}

impl PackedWeight {
    /// The kernel's offsets have 32 bits.
    pub(crate) fn can_hold(matrix: &Matrix) -> bool {
        u32::try_from(matrix.stored().bytes().len()).is_ok()
    }

    pub(crate) fn new(matrix: &Matrix, half: Option<DType>, device: &Device) -> Self {
        let (stored, dims, sources) = (matrix.stored(), matrix.dims(), matrix.sources());
        let (encoding, half) = (stored.encoding(), aligned(half, dims));
        let (table, (scales, tile)) = (encoding.table(), matrix.scales().unwrap_or((&[1.0], dims)));
        let is_whole = |run: &[usize]| run[0] % LANES == 0 && run.iter().copied().eq(run[0]..run[0] + LANES);
        let numbers = Buffer::of_words(table.iter().chain(scales).map(|number| number.to_bits()), device);
        Self {
            words: numbers.lasting(stored.bytes()),
            lanes: if tile[1] % LANES == 0 && sources[1].chunks(LANES).all(is_whole) { LANES } else { 1 },
            is_ready: matrix.is_stored_in(None, None)
                && matches!(
                    (encoding, half),
                    (Encoding::BF16, Some(DType::BF16)) | (Encoding::F16, Some(DType::F16))
                ),
            sources: Buffer::of_indices(sources.concat(), device),
            table_len: table.len(),
            numbers,
            encoding,
            dims,
            tile,
            half,
        }
    }

    /// Each band's rows, and their values.
    fn bands(&self) -> impl Iterator<Item = (Range<usize>, Buffer)> {
        let ([rows, columns], dtype) = (self.dims, self.half.unwrap_or(DType::F32));
        let count = if self.is_ready {
            1
        } else {
            (rows * columns).div_ceil(BAND_VALUES[usize::from(self.half.is_some())])
        };
        let height = rows.div_ceil(count).next_multiple_of(ALIGNMENT);
        (0..rows).step_by(height).map(move |start| {
            let band = start..rows.min(start + height);
            if self.is_ready {
                return (band, self.words.viewed(self.dims, dtype));
            }
            let output = self.words.blank_of([band.len(), columns], dtype);
            unpack_kernel::launch(
                output.client(),
                cubes_over(output.count() / self.lanes),
                units(),
                self.lanes,
                self.words.argument(),
                self.numbers.argument(),
                self.sources.argument(),
                output.argument(),
                output.count() / self.lanes,
                start,
                rows,
                columns,
                self.table_len,
                self.tile[0],
                self.tile[1],
                self.encoding,
                output.element(),
            );
            (band, output)
        })
    }

    /// `by_token · bandᵀ`.
    fn times(&self, by_token: &Tensor<2>, band: &Buffer) -> Tensor<2> {
        let left = Buffer::of(by_token);
        self.half
            .map_or_else(
                || exact(&left, band),
                |half| product(&rounded(&left, Some(0), half), band, left.dims()[0]),
            )
            .tensor()
    }

    /// `input · weightᵀ`. Under autodiff, nothing that is unpacked is kept.
    pub(crate) fn multiply(&self, input: Tensor<2>) -> Tensor<2> {
        let mut parts = Vec::from_iter(self.bands().map(|(_, band)| self.times(&input, &band)));
        let output = if parts.len() == 1 { parts.remove(0) } else { join(&parts, 1) };
        let weight = self.clone();
        record([input], Buffer::of(&output), move |upstream| {
            let parts = weight.bands().map(|(rows, band)| {
                weight.times(&upstream.tensor().narrow(1, rows.start, rows.len()), &band.transposed())
            });
            [Buffer::of(&parts.reduce(|sum, part| sum + part).expect("a matrix has rows"))]
        })
    }
}

/// `input · weightᵀ`, where either may need a gradient.
pub fn trained_linear(input: Tensor<2>, weight: Tensor<2>, half: Option<DType>) -> Tensor<2> {
    let half = aligned(half, weight.dims());
    let multiply = move |left: &Buffer, right: &Buffer, token_axis: usize| match half {
        None => exact(left, right),
        Some(half) => {
            let shared_axis = Some(token_axis).filter(|&axis| axis == 1);
            product(
                &rounded(left, Some(token_axis), half),
                &rounded(right, shared_axis, half),
                left.dims()[0],
            )
        }
    };
    let [inputs, weights] = [&input, &weight].map(Buffer::of);
    record([input, weight], multiply(&inputs, &weights, 0), move |upstream| {
        [
            multiply(&upstream, &weights.transposed(), 0),
            multiply(&upstream.transposed(), &inputs.transposed(), 1),
        ]
    })
}
