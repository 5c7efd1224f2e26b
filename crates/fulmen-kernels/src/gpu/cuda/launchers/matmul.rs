//! Matmuls on a queue. cuBLASLt computes them, and a slow kernel of ours any that it declines.

use std::sync::Once;

use burn::tensor::DType;

use crate::gpu::buffer::GpuBuffer;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::cublaslt::{GemmAddresses, GemmShape};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::{CudaInput, CudaMatrix, Element, PendingScales, padded_tokens};
use crate::gpu::cuda::queue::CudaQueue;
use crate::gpu::cuda::weights::{CudaLora, CudaWeight};

const TILED_MATMUL: KernelSource = KernelSource {
    name: "tiled_matmul",
    parts: &[include_str!("../kernels/tiled_matmul.cu")],
};
/// The rows and the columns that a block of `tiled_matmul` computes.
const TILE: usize = 16;
/// A longer input is multiplied in several calls. That keeps each of the 31B's results under 2³¹
/// values, and is still enough to fill any GPU.
const MAX_TOKENS_PER_CALL: usize = 16_384;

/// A contiguous `[rows, depth]` matrix, or the transposed view of one.
struct Operand<'a> {
    buffer: &'a CudaBuffer,
    dims: [usize; 2],
    is_transposed: bool,
}

impl CudaInput {
    /// `self · weightᵀ`, in `bf16`. The scales of an FP8 product are left to the result's reader,
    /// since cuBLASLt can apply a scale for each row and each column only on some GPUs.
    pub fn times(&self, weight: &CudaWeight) -> CudaMatrix {
        const MISSING: &str = "the input has the format of its weights";

        let [tokens, in_features] = self.dims;
        let [out_features, _] = weight.dims;
        let element = weight.element;
        let values = match element {
            Element::Fp8 => &self.fp8.as_ref().expect(MISSING).codes,
            _ => self.bf16.as_ref().expect(MISSING),
        };
        let queue = values.queue();
        let rows = padded_tokens(tokens);
        let result_row_bytes = out_features * Element::Bf16.bytes();
        let result = queue.allocate(rows * result_row_bytes);
        let right = Operand {
            buffer: weight.values.on(queue),
            dims: weight.dims,
            is_transposed: false,
        };
        for start in (0..rows).step_by(MAX_TOKENS_PER_CALL) {
            let left = Operand {
                buffer: &values.skip(start * in_features * element.bytes()),
                dims: [MAX_TOKENS_PER_CALL.min(rows - start), in_features],
                is_transposed: false,
            };
            let output = result.skip(start * result_row_bytes);
            multiply(&left, &right, element, &output, Element::Bf16);
        }

        let scales = weight.scales.as_ref().map(|by_column| PendingScales {
            by_row: self.fp8.as_ref().expect(MISSING).scales.clone(),
            by_column: by_column.on(queue).clone(),
        });
        CudaMatrix::new(result, [tokens, out_features], Element::Bf16).with_scales(scales)
    }

    /// What a LoRA branch adds to a layer's output, perhaps with surplus columns.
    pub fn through_lora(&self, lora: &CudaLora) -> CudaMatrix {
        let low_rank = self.times(&lora.down);
        // A result has room for as many rows as an input has.
        let low_rank = Self {
            dims: low_rank.dims(),
            bf16: Some(low_rank.buffer().clone()),
            fp8: None,
        };
        low_rank.times(&lora.up)
    }
}

/// `left · rightᵀ` in `f32`, for two of CubeCL's buffers in `bf16`. Either may be a transposed
/// view.
///
/// # Shapes
/// - `left`: `[rows, depth]`
/// - `right`: `[columns, depth]`
/// - returns `[rows, columns]`
pub fn tensor_matmul(left: &GpuBuffer, right: &GpuBuffer) -> GpuBuffer {
    assert!(left.0.dtype == DType::BF16 && right.0.dtype == DType::BF16);
    let queue = CudaQueue::of_buffer(left).expect("only a GPU with a queue multiplies in bf16");
    let output = left.new_empty([left.dims()[0], right.dims()[0]]);
    // On CubeCL's own thread, the three addresses take no round trip each.
    let task = || {
        let [left_values, right_values, result] = [left, right, &output].map(|b| queue.borrow(b));
        let operand = |buffer, matrix: &GpuBuffer| Operand {
            buffer,
            dims: matrix.dims(),
            is_transposed: matrix.is_transposed(),
        };
        let left = operand(&left_values, left);
        let right = operand(&right_values, right);
        multiply(&left, &right, Element::Bf16, &result, Element::F32);
        queue.finish(output.clone(), &result)
    };
    let outcome = left.client().exclusive(task);
    outcome.unwrap_or_else(|_| output.new_invalid())
}

/// Queues `output = left · rightᵀ`, where both operands hold values of `element`.
fn multiply(
    left: &Operand,
    right: &Operand,
    element: Element,
    output: &CudaBuffer,
    result: Element,
) {
    static NOTICE: Once = Once::new();

    let [rows, depth] = left.dims;
    let [columns, right_depth] = right.dims;
    assert_eq!(depth, right_depth, "the operands share their depth");
    // cuBLAS stores matrices by columns, so it sees each of ours as its transpose. It therefore
    // computes `outputᵀ = right · leftᵀ`, with `right` as `A` and `left` as `B`.
    let shape = GemmShape {
        m: columns,
        n: rows,
        k: depth,
        transposes_a: !right.is_transposed,
        transposes_b: left.is_transposed,
        operands: element,
        result,
    };
    let mut launch = Launch::new(output.queue());
    let addresses = GemmAddresses {
        a: launch.read(right.buffer),
        b: launch.read(left.buffer),
        d: launch.write(output),
    };
    let name = || format!("cuBLASLt {rows}x{columns}x{depth} {element:?}");
    let mut refusal = None;
    launch.submit(name, |state, stream| {
        // SAFETY: each operand's buffer has that operand's size, and `output` that of the result.
        refusal = unsafe { state.cublaslt.matmul(shape, addresses, stream) }.err();
        Ok(())
    });
    if let Some(error) = refusal {
        NOTICE.call_once(|| {
            let status = error.0;
            tracing::warn!(
                "{} was declined ({status:?}); such products use a much slower kernel",
                name()
            );
        });
        multiply_in_tiles(left, right, element, output, result);
    }
}

#[repr(C)]
struct OperandArgument {
    values: Address,
    rows: u32,
    row_stride: u32,
    depth_stride: u32,
}

#[repr(C)]
struct TiledMatmulArguments {
    left: OperandArgument,
    right: OperandArgument,
    output: Address,
    depth: u32,
    reads_fp8: bool,
    writes_f32: bool,
}

impl<'a> Operand<'a> {
    fn as_argument(&self, launch: &mut Launch<'a>) -> OperandArgument {
        let [rows, depth] = self.dims.map(|size| size as u32);
        OperandArgument {
            values: launch.read(self.buffer),
            rows,
            row_stride: if self.is_transposed { 1 } else { depth },
            depth_stride: if self.is_transposed { rows } else { 1 },
        }
    }
}

fn multiply_in_tiles(
    left: &Operand,
    right: &Operand,
    element: Element,
    output: &CudaBuffer,
    result: Element,
) {
    let [rows, depth] = left.dims;
    let [columns, _] = right.dims;
    let mut launch = Launch::new(output.queue());
    let arguments = TiledMatmulArguments {
        left: left.as_argument(&mut launch),
        right: right.as_argument(&mut launch),
        output: launch.write(output),
        depth: depth as u32,
        reads_fp8: element == Element::Fp8,
        writes_f32: result == Element::F32,
    };
    let kernel = Kernel {
        source: &TILED_MATMUL,
        threads: TILE * TILE,
        constants: &[("TILE", TILE)],
        shared_bytes: 2 * TILE * (TILE + 1) * size_of::<f32>(),
    };
    let blocks = rows.div_ceil(TILE) * columns.div_ceil(TILE);
    // SAFETY: each operand's buffer has that operand's size, and `output` that of the result.
    unsafe { launch.run(&kernel, blocks, arguments) };
}
