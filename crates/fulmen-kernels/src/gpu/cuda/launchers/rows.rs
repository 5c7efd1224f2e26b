//! The kernels in which a thread block takes one token's row. Except for a plain copy, they need a
//! width that [`VECTOR`] divides.

use burn::tensor::Tensor;

use super::WARP;
use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::compiler::{Kernel, KernelSource};
use crate::gpu::cuda::launch::{Address, Launch};
use crate::gpu::cuda::matrix::{
    CudaInput, CudaMatrix, CudaNorm, Element, InputArgument, MatrixArgument, NormArgument, VECTOR,
};
use crate::{Activation, InputFormat};

pub(super) const ROW_BLOCK: &str = include_str!("../kernels/row_block.cuh");
const ADD_AND_NORM: KernelSource = KernelSource {
    name: "add_and_norm",
    parts: &[ROW_BLOCK, include_str!("../kernels/add_and_norm.cu")],
};
const GATED_INPUT: KernelSource = KernelSource {
    name: "gated_input",
    parts: &[ROW_BLOCK, include_str!("../kernels/gated_input.cu")],
};
const GATED_NORM: KernelSource = KernelSource {
    name: "gated_norm",
    parts: &[ROW_BLOCK, include_str!("../kernels/gated_norm.cu")],
};
const COPY_ROWS: KernelSource = KernelSource {
    name: "copy_rows",
    parts: &[include_str!("../kernels/copy_rows.cu")],
};

/// With two vectors, a thread has several loads under way and still needs few registers.
const VECTORS_PER_THREAD: usize = 2;
/// CUDA's limit for a block.
const MAX_THREADS: usize = 1024;

/// A kernel of `row_block.cuh`, whose first constant is `WIDTH`.
pub(super) fn row_kernel<'a>(
    source: &'a KernelSource,
    constants: &'a [(&'static str, usize)],
) -> Kernel<'a> {
    let (_, width) = constants[0];
    assert!(width.is_multiple_of(VECTOR));
    let threads = (width / VECTOR).div_ceil(VECTORS_PER_THREAD);
    Kernel {
        source,
        threads: threads.next_multiple_of(WARP).min(MAX_THREADS),
        constants,
        shared_bytes: MAX_THREADS / WARP * size_of::<f32>(),
    }
}

/// `(stream + branch_norm(branch)) · scale`, which has not been computed yet.
pub struct CudaResidual {
    pub stream: CudaMatrix,
    pub branch: Option<CudaMatrix>,
    pub branch_norm: Option<CudaNorm>,
    pub scale: f32,
}

#[repr(C)]
struct AddAndNormArguments {
    residual: MatrixArgument,
    branch: MatrixArgument,
    branch_norm: NormArgument,
    norm: NormArgument,
    sum: Address,
    normed: InputArgument,
    scale: f32,
}

impl CudaResidual {
    /// Returns the sum in `f32`, and its norm as the input of a matmul.
    pub fn add_and_norm(self, norm: &CudaNorm, format: InputFormat) -> (CudaMatrix, CudaInput) {
        let queue = self.stream.queue();
        let dims = self.stream.dims();
        let sum = CudaMatrix::empty(queue, dims, Element::F32);
        let normed = CudaInput::empty(queue, dims, format);
        self.launch(Some(sum.buffer()), Some(norm), Some(&normed));
        (sum, normed)
    }

    /// Returns the sum as a tensor.
    pub fn into_tensor(self) -> Tensor<2> {
        let queue = self.stream.queue();
        let sum = queue.cubecl().new_empty(self.stream.dims());
        let borrowed = queue.borrow(&sum);
        self.launch(Some(&borrowed), None, None);
        queue.finish(sum, &borrowed).to_tensor()
    }

    fn launch(
        &self,
        sum: Option<&CudaBuffer>,
        norm: Option<&CudaNorm>,
        normed: Option<&CudaInput>,
    ) {
        let [tokens, width] = self.stream.dims();
        assert!(
            self.branch
                .iter()
                .all(|branch| branch.dims() == [tokens, width])
        );
        let mut launch = Launch::new(self.stream.queue());
        let arguments = AddAndNormArguments {
            residual: launch.read_matrix(&self.stream),
            branch: launch.read_matrix(&self.branch),
            branch_norm: launch.read_norm(&self.branch_norm),
            norm: launch.read_norm(norm),
            sum: launch.write(sum),
            normed: launch.write_input(normed),
            scale: self.scale,
        };
        // SAFETY: every matrix is `[tokens, width]`, and a checkpoint's gains have that width.
        unsafe {
            launch.run(
                &row_kernel(&ADD_AND_NORM, &[("WIDTH", width)]),
                tokens,
                arguments,
            )
        };
    }
}

#[repr(C)]
struct GatedInputArguments {
    gate: MatrixArgument,
    value: MatrixArgument,
    output: InputArgument,
    linear: f32,
    cubic: f32,
}

/// `activation(gate) · value`, for SiLU or the tanh GELU.
pub fn gated_input(
    activation: Activation,
    gate: &CudaMatrix,
    value: &CudaMatrix,
    format: InputFormat,
) -> CudaInput {
    let [tokens, width] = gate.dims();
    assert_eq!(gate.dims(), value.dims());
    let (linear, cubic) = match activation {
        Activation::Silu => (1.0, 0.0),
        Activation::GeluTanh => (Activation::GELU_LINEAR, Activation::GELU_CUBIC),
        _ => unreachable!("no MLP is gated by {activation:?}"),
    };
    let output = CudaInput::empty(gate.queue(), gate.dims(), format);
    let mut launch = Launch::new(gate.queue());
    let arguments = GatedInputArguments {
        gate: launch.read_matrix(gate),
        value: launch.read_matrix(value),
        output: launch.write_input(&output),
        linear,
        cubic,
    };
    // SAFETY: every matrix is `[tokens, width]`.
    unsafe {
        launch.run(
            &row_kernel(&GATED_INPUT, &[("WIDTH", width)]),
            tokens,
            arguments,
        )
    };
    output
}

#[repr(C)]
struct GatedNormArguments {
    gate: MatrixArgument,
    heads: MatrixArgument,
    norm: NormArgument,
    output: InputArgument,
}

/// `silu(gate) · norm(heads)`, where the norm is over each head of `head_dim` values.
pub fn gated_norm(
    gate: &CudaMatrix,
    heads: &CudaMatrix,
    norm: &CudaNorm,
    head_dim: usize,
    format: InputFormat,
) -> CudaInput {
    let [tokens, width] = gate.dims();
    assert_eq!(gate.dims(), heads.dims());
    let output = CudaInput::empty(gate.queue(), gate.dims(), format);
    let mut launch = Launch::new(gate.queue());
    let arguments = GatedNormArguments {
        gate: launch.read_matrix(gate),
        heads: launch.read_matrix(heads),
        norm: launch.read_norm(norm),
        output: launch.write_input(&output),
    };
    let constants = [("WIDTH", width), ("HEAD_DIM", head_dim)];
    // SAFETY: every matrix is `[tokens, width]`, and the gain has `head_dim` values.
    unsafe { launch.run(&row_kernel(&GATED_NORM, &constants), tokens, arguments) };
    output
}

#[repr(C)]
struct CopyRowsArguments {
    input: MatrixArgument,
    output: Address,
    width: u32,
}

impl CudaMatrix {
    /// The matrix as the input of a matmul.
    pub fn to_input(&self, format: InputFormat) -> CudaInput {
        let input = CudaInput::empty(self.queue(), self.dims(), format);
        let unchanged = CudaResidual {
            stream: self.clone(),
            branch: None,
            branch_norm: None,
            scale: 1.0,
        };
        unchanged.launch(None, None, Some(&input));
        input
    }

    /// The matrix's values as an `f32` tensor.
    pub fn to_tensor(&self) -> Tensor<2> {
        let queue = self.queue();
        let tensor = queue.cubecl().new_empty(self.dims());
        let borrowed = queue.borrow(&tensor);
        self.copy_to(&borrowed);
        queue.finish(tensor, &borrowed).to_tensor()
    }

    /// The matrix's values in memory of their own, contiguously and in `f32`.
    pub(in crate::gpu::cuda) fn copied(&self) -> Self {
        let copy = Self::empty(self.queue(), self.dims(), Element::F32);
        self.copy_to(copy.buffer());
        copy
    }

    fn copy_to(&self, output: &CudaBuffer) {
        let [rows, width] = self.dims();
        let mut launch = Launch::new(self.queue());
        let arguments = CopyRowsArguments {
            input: launch.read_matrix(self),
            output: launch.write(output),
            width: width as u32,
        };
        let kernel = Kernel {
            source: &COPY_ROWS,
            threads: 128,
            constants: &[],
            shared_bytes: 0,
        };
        // SAFETY: both callers have allocated `[rows, width]` values in `f32`.
        unsafe { launch.run(&kernel, rows, arguments) };
    }
}
