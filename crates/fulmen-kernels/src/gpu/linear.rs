//! Linear layers. Frozen weights stay packed on the device, and each product unpacks them, forwards and backwards.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};
use cubecl::prelude::*;
use fulmen_formats::{Encoding, Matrix};

use super::blocks::decode;
use super::bridge::record;
use super::buffer::{Buffer, cubes_over, units};
use super::join::join;
use super::matmul::{BF16_ALIGNMENT, cast, matmul};

/// The most values that are unpacked at once to `f32`. WebGPU allows a buffer 128 MiB.
const F32_BAND_VALUES: usize = 1 << 25;
/// The same for `bf16`. Each of the 31B's layers' matrices is then one band.
const BF16_BAND_VALUES: usize = 1 << 27;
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
    /// What it is multiplied in.
    dtype: DType,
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
        let bytes = comptime!(
            encoding
                .byte_len(encoding.block_values())
                .unwrap_or_default()
        );
        let lanes = N::value();
        let mut unpacked = Vector::<F, N>::empty();
        let at = ABSOLUTE_POS * lanes;
        let (row, first) = (
            sources[first_row + at / columns] as usize,
            sources[rows + at % columns] as usize,
        );
        let scale = numbers[table_len
            + row / tile_rows * ((columns + tile_columns - 1) / tile_columns)
            + first / tile_columns];
        #[unroll]
        for lane in 0..lanes {
            let block = (row * (columns / values) + (first + lane) / values) * bytes;
            unpacked.insert(
                lane,
                F::cast_from(
                    decode(words, numbers, block, (first + lane) % values, encoding) * scale,
                ),
            );
        }
        output[ABSOLUTE_POS] = unpacked;
    }
}

/// What a weight with these sides is multiplied in. Without aligned rows, `bf16` would lose digits and gain no speed.
fn operand_type(wanted: DType, dims: [usize; 2]) -> DType {
    if dims.iter().all(|size| size % BF16_ALIGNMENT == 0) {
        wanted
    } else {
        DType::F32
    }
}

impl PackedWeight {
    /// The kernel's offsets have 32 bits.
    pub(crate) fn can_hold(matrix: &Matrix) -> bool {
        u32::try_from(matrix.stored().bytes().len()).is_ok()
    }

    pub(crate) fn new(matrix: &Matrix, dtype: DType, device: &Device) -> Self {
        let (stored, dims, sources) = (matrix.stored(), matrix.dims(), matrix.sources());
        let encoding = stored.encoding();
        let dtype = operand_type(dtype, dims);
        let (table, (scales, tile)) = (encoding.table(), matrix.scales().unwrap_or((&[1.0], dims)));
        let is_whole =
            |run: &[usize]| run[0] % LANES == 0 && run.iter().copied().eq(run[0]..run[0] + LANES);
        let numbers = Buffer::of_words(
            table.iter().chain(scales).map(|number| number.to_bits()),
            device,
        );
        Self {
            words: numbers.lasting(stored.bytes()),
            lanes: if tile[1] % LANES == 0 && sources[1].chunks(LANES).all(is_whole) {
                LANES
            } else {
                1
            },
            is_ready: matrix.is_stored_in(None, None)
                && encoding == Encoding::BF16
                && dtype == DType::BF16,
            sources: Buffer::of_indices(sources.concat(), device),
            table_len: table.len(),
            numbers,
            encoding,
            dims,
            tile,
            dtype,
        }
    }

    /// Each band's rows, and their values.
    fn bands(&self) -> impl Iterator<Item = (Range<usize>, Buffer)> {
        let [rows, columns] = self.dims;
        let dtype = self.dtype;
        let band_values = if dtype == DType::BF16 {
            BF16_BAND_VALUES
        } else {
            F32_BAND_VALUES
        };
        let count = if self.is_ready {
            1
        } else {
            (rows * columns).div_ceil(band_values)
        };
        let height = rows.div_ceil(count).next_multiple_of(BF16_ALIGNMENT);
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

    /// `input · weightᵀ`. Under autodiff, nothing that is unpacked is kept.
    pub(crate) fn multiply(&self, input: Tensor<2>) -> Tensor<2> {
        let operand = cast(&Buffer::of(&input), self.dtype);
        let parts = Vec::from_iter(
            self.bands()
                .map(|(_, band)| matmul(&operand, &band).tensor()),
        );
        let output = Buffer::of(&join(&parts, 1));
        let weight = self.clone();
        record([input], output, move |grad_output| {
            let parts = weight.bands().map(|(rows, band)| {
                let grad_part =
                    Buffer::of(&grad_output.tensor::<2>().narrow(1, rows.start, rows.len()));
                matmul(&cast(&grad_part, weight.dtype), &band.transposed()).tensor::<2>()
            });
            [Buffer::of(
                &parts
                    .reduce(|sum, part| sum + part)
                    .expect("a matrix has rows"),
            )]
        })
    }
}

/// `input · weightᵀ` with operands in `dtype`, where either may need a gradient.
pub fn trained_linear(input: Tensor<2>, weight: Tensor<2>, dtype: DType) -> Tensor<2> {
    let dtype = operand_type(dtype, weight.dims());
    let inputs = Buffer::of(&input);
    let weights = Buffer::of(&weight);
    let output = matmul(&cast(&inputs, dtype), &cast(&weights, dtype));
    // The operands are cast again on the way back. Several layers share an input, and each would keep its own copy.
    record([input, weight], output, move |grad_output| {
        let grad_output = cast(&grad_output, dtype);
        let grad_input = matmul(&grad_output, &cast(&weights, dtype).transposed());
        let grad_weight = matmul(
            &grad_output.transposed(),
            &cast(&inputs, dtype).transposed(),
        );
        [grad_input, grad_weight]
    })
}
