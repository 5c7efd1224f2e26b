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
pub(super) struct Operand {
    pub buffer: CudaBuffer,
    pub dims: [usize; 2],
    element: Element,
    is_transposed: bool,
}

impl Operand {
    fn new(buffer: CudaBuffer, dims: [usize; 2], element: Element) -> Self {
        Self {
            buffer,
            dims,
            element,
            is_transposed: false,
        }
    }

    pub fn bf16(buffer: CudaBuffer, dims: [usize; 2]) -> Self {
        Self::new(buffer, dims, Element::Bf16)
    }

    /// An uninitialized matrix, for a launch to fill.
    pub fn empty_bf16(queue: &'static CudaQueue, dims: [usize; 2]) -> Self {
        let [rows, columns] = dims;
        Self::bf16(queue.allocate(rows * columns * Element::Bf16.bytes()), dims)
    }

    pub fn transposed(&self) -> Self {
        let [rows, depth] = self.dims;
        Self {
            buffer: self.buffer.clone(),
            dims: [depth, rows],
            element: self.element,
            is_transposed: !self.is_transposed,
        }
    }

    fn as_argument<'a>(&'a self, launch: &mut Launch<'a>) -> OperandArgument {
        let [rows, depth] = self.dims.map(|size| size as u32);
        OperandArgument {
            values: launch.read(&self.buffer),
            rows,
            row_stride: if self.is_transposed { 1 } else { depth },
            depth_stride: if self.is_transposed { rows } else { 1 },
        }
    }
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
        let right = Operand::new(weight.values.on(queue).clone(), weight.dims, element);
        for start in (0..rows).step_by(MAX_TOKENS_PER_CALL) {
            let left = Operand::new(
                values.skip(start * in_features * element.bytes()),
                [MAX_TOKENS_PER_CALL.min(rows - start), in_features],
                element,
            );
            let output = result.skip(start * result_row_bytes);
            Product::new(&left, &right).write(&output, Element::Bf16);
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
    let [left_values, right_values, result] = queue.borrow_all([left, right, &output]);
    let operand = |buffer, matrix: &GpuBuffer| Operand {
        is_transposed: matrix.is_transposed(),
        ..Operand::bf16(buffer, matrix.dims())
    };
    let left = operand(left_values, left);
    let right = operand(right_values, right);
    Product::new(&left, &right).write(&result, Element::F32);
    queue.finish(output, &result)
}

/// `scale · left · rightᵀ`, which has not been computed yet.
pub(super) struct Product<'a> {
    left: &'a Operand,
    right: &'a Operand,
    scale: f32,
}

/// Where a product goes. The buffer must have room for it.
struct Output<'a> {
    buffer: &'a CudaBuffer,
    element: Element,
    /// Otherwise the product replaces the buffer's values.
    accumulates: bool,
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
    scale: f32,
    adds_to_output: bool,
    reads_fp8: bool,
    writes_f32: bool,
}

impl<'a> Product<'a> {
    pub fn new(left: &'a Operand, right: &'a Operand) -> Self {
        assert_eq!(left.dims[1], right.dims[1], "the operands share a depth");
        assert_eq!(left.element, right.element);
        Self {
            left,
            right,
            scale: 1.0,
        }
    }

    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Computes the product into memory of its own.
    pub fn to_bf16(&self) -> Operand {
        let dims = [self.left.dims[0], self.right.dims[0]];
        let result = Operand::empty_bf16(self.left.buffer.queue(), dims);
        self.write(&result.buffer, Element::Bf16);
        result
    }

    /// Computes the product into `buffer`, as values of `element`.
    pub fn write(&self, buffer: &CudaBuffer, element: Element) {
        self.compute(&Output {
            buffer,
            element,
            accumulates: false,
        });
    }

    /// Adds the product to the `f32` values in `buffer`.
    pub fn add_to(&self, buffer: &CudaBuffer) {
        self.compute(&Output {
            buffer,
            element: Element::F32,
            accumulates: true,
        });
    }

    fn compute(&self, output: &Output) {
        static NOTICE: Once = Once::new();

        let [rows, depth] = self.left.dims;
        let [columns, _] = self.right.dims;
        let element = self.left.element;
        // cuBLAS stores matrices by columns, so it sees each of ours as its transpose. It therefore
        // computes `outputᵀ = right · leftᵀ`, with `right` as `A` and `left` as `B`.
        let shape = GemmShape {
            m: columns,
            n: rows,
            k: depth,
            transposes_a: !self.right.is_transposed,
            transposes_b: self.left.is_transposed,
            operands: element,
            result: output.element,
        };
        let mut launch = Launch::new(output.buffer.queue());
        let addresses = GemmAddresses {
            a: launch.read(&self.right.buffer),
            b: launch.read(&self.left.buffer),
            d: launch.write(output.buffer),
        };
        let alpha = self.scale;
        let beta = f32::from(output.accumulates);
        let name = || format!("cuBLASLt {rows}x{columns}x{depth} {element:?}");
        let mut refusal = None;
        launch.submit(name, |state, stream| {
            // SAFETY: each operand's buffer has that operand's size, and the output the result's.
            refusal = unsafe { state.cublaslt.matmul(shape, addresses, alpha, beta, stream) }.err();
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
            self.compute_in_tiles(output);
        }
    }

    fn compute_in_tiles(&self, output: &Output) {
        let [rows, depth] = self.left.dims;
        let [columns, _] = self.right.dims;
        let mut launch = Launch::new(output.buffer.queue());
        let arguments = TiledMatmulArguments {
            left: self.left.as_argument(&mut launch),
            right: self.right.as_argument(&mut launch),
            output: launch.write(output.buffer),
            depth: depth as u32,
            scale: self.scale,
            adds_to_output: output.accumulates,
            reads_fp8: self.left.element == Element::Fp8,
            writes_f32: output.element == Element::F32,
        };
        let kernel = Kernel {
            source: &TILED_MATMUL,
            threads: TILE * TILE,
            constants: &[("TILE", TILE)],
            shared_bytes: 2 * TILE * (TILE + 1) * size_of::<f32>(),
        };
        let blocks = rows.div_ceil(TILE) * columns.div_ceil(TILE);
        // SAFETY: each operand's buffer has that operand's size, and the output the result's.
        unsafe { launch.run(&kernel, blocks, arguments) };
    }
}
