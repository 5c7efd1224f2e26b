//! Products of 16-bit floats with sums in `f32`, by whichever of CubeCL's routines is fastest for the shape.

use std::sync::{Mutex, MutexGuard};

use burn::tensor::{DType, Device};
use burn_cubecl::{CubeDevice, CubeTuneId};
use cubecl::prelude::*;
use cubecl::tune::{LocalTuner, Tunable, TunableSet, local_tuner};
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::multi_level::Strategy;
use cubek::matmul::multi_level::components::tile::TileMatmulKind;
use cubek::matmul::multi_level::routines::batch::ordered_double_buffering::OrderedSelectionArgs;
use cubek::matmul::multi_level::routines::batch::simple::SimpleArgs;
use cubek::matmul::routine::BlueprintStrategy::Inferred;
use cubek::std::InputBinding;

use super::buffer::{Buffer, cubes_over, units};
use crate::buckets::{BUCKETS, LARGEST_BUCKET, bucket};

/// The tensor cores' tiles, and their copy engine, need widths that are multiples of this.
pub const ALIGNMENT: usize = 16;

/// Anything wider is a band of the head, which only ever meets one token.
const MAX_TUNED_COLUMNS: usize = 1 << 15;

#[cube(launch)]
fn round_kernel<F: Float>(
    input: &[f32],
    output: &mut [F],
    count: usize,
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
    padded_columns: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let (row, column) = (ABSOLUTE_POS / padded_columns, ABSOLUTE_POS % padded_columns);
        let mut value = 0.0f32;
        if row < rows && column < columns {
            value = input[row * row_stride + column * column_stride];
        }
        output[ABSOLUTE_POS] = F::cast_from(value);
    }
}

/// A matrix in 16 bits. If one of its axes counts tokens, zeros fill that to a bucket.
pub fn rounded(matrix: &Buffer, token_axis: Option<usize>, half: DType) -> Buffer {
    let ([rows, columns], [row_stride, column_stride], mut padded) =
        (matrix.dims(), matrix.strides(), matrix.dims());
    token_axis.into_iter().for_each(|axis| padded[axis] = bucket(padded[axis]));
    let output = matrix.blank_of(padded, half);
    round_kernel::launch(
        matrix.client(),
        cubes_over(output.count()),
        units(),
        matrix.argument(),
        output.argument(),
        output.count(),
        rows,
        columns,
        row_stride,
        column_stride,
        padded[1],
        output.element(),
    );
    output
}

/// Those that the device cannot run decline.
fn routines(has_tensor_cores: bool) -> Vec<Strategy> {
    if !has_tensor_cores {
        return vec![Strategy::Naive];
    }
    let simple = |multi_rows, tile_matmul| SimpleArgs { multi_rows, tile_matmul };
    let ordered = OrderedSelectionArgs {
        partition_k: Some(2),
        row_count: Some(4),
        rows_per_plane: Some(2),
        tile_matmul: TileMatmulKind::Mma,
    };
    vec![
        Strategy::SimpleCyclicCmma(Inferred(simple(false, TileMatmulKind::Cmma))),
        Strategy::OrderedDoubleMma(Inferred(ordered)),
        Strategy::SimpleTmaMma(Inferred(simple(true, TileMatmulKind::Mma))),
        Strategy::SpecializedTmaMma(Inferred(().into())),
    ]
}

type Operands = (Buffer, Buffer, Buffer);

fn launch(routine: &Strategy, (left, right, output): Operands) -> Result<(), String> {
    let globals = MatmulGlobalElems { lhs: left.element(), rhs: right.element(), out: output.element() };
    let [left, right] =
        [left, right].map(|operand| InputBinding::new(operand.0.clone().binding(), operand.element()));
    let (routine, mut elements) = (routine.clone().into(), MatmulElems::from_globals(&globals));
    cubek::matmul::launch::launch_ref(
        &routine,
        output.client(),
        left,
        right,
        output.0.clone().binding(),
        &mut elements,
    )
    .map_err(|error| format!("{error:?}"))
}

/// What is tuned once. All token counts past the largest bucket count as one.
fn shape_key((left, right, _): &Operands) -> String {
    let (rows, is_transposed) = (left.dims()[0].min(LARGEST_BUCKET), right.strides()[0] == 1);
    format!("{:?} {rows} {:?} {is_transposed}", left.0.dtype, right.dims())
}

/// The first `rows` rows of `left · rightᵀ`, for operands in 16 bits.
pub fn product(left: &Buffer, right: &Buffer, rows: usize) -> Buffer {
    static TUNER: LocalTuner<String, CubeTuneId> = local_tuner!();

    let (client, columns) = (left.client(), right.dims()[0]);
    let (id, has_tensor_cores) =
        (CubeTuneId::new(client, &left.0.device), !client.features().matmul.cmma.is_empty());
    let tunables = TUNER.init(&id, move || {
        routines(has_tensor_cores).into_iter().fold(
            TunableSet::<String, Operands, ()>::new_cloning_inputs(shape_key),
            |set, routine| {
                set.with(Tunable::new(&routine.to_string(), move |operands: Operands| {
                    launch(&routine, operands)
                }))
            },
        )
    });
    let (output, shape) =
        (left.blank([left.dims()[0], columns]), (left.0.device.clone(), right.0.dtype, right.dims()));
    if columns <= MAX_TUNED_COLUMNS && !shapes().contains(&shape) {
        shapes().push(shape);
    }
    TUNER.execute(&id, client, tunables, (left.clone(), right.transposed(), output.clone()));
    output.viewed([rows, columns], DType::F32)
}

/// Of the matrices that have been multiplied by.
fn shapes() -> MutexGuard<'static, Vec<(CubeDevice, DType, [usize; 2])>> {
    static SHAPES: Mutex<Vec<(CubeDevice, DType, [usize; 2])>> = Mutex::new(Vec::new());
    SHAPES.lock().expect("nothing panics under this lock")
}

/// Runs each of those that this device has met on each bucket, and on one length past them.
pub fn tune_all(device: &Device) {
    let (here, known) = (Buffer::of_words([], device), shapes().clone());
    for (_, half, [columns, depth]) in known.into_iter().filter(|shape| shape.0 == here.0.device) {
        for rows in BUCKETS.into_iter().chain([bucket(LARGEST_BUCKET + 1)]) {
            // Only the time counts, so the operands need no values.
            product(&here.blank_of([rows, depth], half), &here.blank_of([columns, depth], half), rows);
        }
    }
}
