//! The forms in which activations pass between the kernels of a queue. `kernels/matrix.cuh` has the
//! structs that the kernels see.

use std::ops::Range;

use burn::tensor::Tensor;

use super::buffer::CudaBuffer;
use super::launch::{Address, Launch};
use super::queue::CudaQueue;
use crate::InputFormat;
use crate::gpu::buffer::GpuBuffer;

/// A thread works on this many adjacent values, so most kernels need widths that it divides.
pub const VECTOR: usize = 8;
/// A matmul has a multiple of this many tokens, so that few shapes need a plan from cuBLASLt. The
/// surplus rows are never written or read by anything else, and no other row depends on them.
const TOKEN_MULTIPLE: usize = 16;

/// The type of the values in a buffer.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Element {
    F32,
    Bf16,
    Fp8,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }
}

/// Rows of values in a buffer, `stride` elements apart.
#[derive(Clone, Debug)]
struct StridedRows {
    buffer: CudaBuffer,
    stride: usize,
}

/// The scales that an FP8 matmul has left out of its result.
#[derive(Clone, Debug)]
pub(super) struct PendingScales {
    pub by_row: CudaBuffer,
    pub by_column: CudaBuffer,
}

/// A matrix of `f32` or `bf16` with a row for each token. Taking some of its rows or columns,
/// scaling it and adding a LoRA branch launch nothing: the kernel that reads the matrix does them.
#[derive(Clone, Debug)]
pub struct CudaMatrix {
    dims: [usize; 2],
    element: Element,
    values: StridedRows,
    scales: Option<PendingScales>,
    /// In `bf16`.
    addend: Option<StridedRows>,
    /// For each row, its index in the buffers.
    rows: Option<CudaBuffer>,
}

impl CudaMatrix {
    /// Contiguous rows at the start of `buffer`.
    pub(super) fn new(buffer: CudaBuffer, dims: [usize; 2], element: Element) -> Self {
        let [_, stride] = dims;
        Self {
            dims,
            element,
            values: StridedRows { buffer, stride },
            scales: None,
            addend: None,
            rows: None,
        }
    }

    /// An uninitialized matrix, for a kernel to fill through [`buffer`](Self::buffer).
    pub(super) fn empty(queue: &'static CudaQueue, dims: [usize; 2], element: Element) -> Self {
        let [rows, columns] = dims;
        Self::new(
            queue.allocate(rows * columns * element.bytes()),
            dims,
            element,
        )
    }

    /// A view of an `f32` tensor.
    pub fn from_tensor(queue: &'static CudaQueue, tensor: &Tensor<2>) -> Self {
        assert!(
            !tensor.is_autodiff(),
            "the fused kernels have no backward pass"
        );
        let buffer = queue.borrow(&GpuBuffer::from_tensor(tensor));
        Self::new(buffer, tensor.dims(), Element::F32)
    }

    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    pub fn byte_len(&self) -> usize {
        let [rows, columns] = self.dims;
        rows * columns * self.element.bytes()
    }

    pub fn queue(&self) -> &'static CudaQueue {
        self.values.buffer.queue()
    }

    pub(super) fn buffer(&self) -> &CudaBuffer {
        &self.values.buffer
    }

    /// Whether the buffer holds exactly this matrix, contiguously and in `element`.
    pub(super) fn is_plain(&self, element: Element) -> bool {
        let [_, columns] = self.dims;
        self.element == element
            && self.values.stride == columns
            && self.scales.is_none()
            && self.addend.is_none()
            && self.rows.is_none()
    }

    pub(super) fn with_scales(self, scales: Option<PendingScales>) -> Self {
        Self { scales, ..self }
    }

    /// The sum with a `bf16` matrix of at least as many columns. This must be the last change to
    /// the matrix's columns.
    pub fn plus(self, addend: Self) -> Self {
        assert!(addend.is_plain(Element::Bf16) && self.addend.is_none() && self.rows.is_none());
        Self {
            addend: Some(addend.values),
            ..self
        }
    }

    /// Some columns, of which the first must be a multiple of [`VECTOR`].
    pub fn columns(&self, columns: Range<usize>) -> Self {
        let [rows, width] = self.dims;
        assert!(columns.start.is_multiple_of(VECTOR) && columns.end <= width);
        assert!(self.addend.is_none());
        let mut view = self.clone();
        view.dims = [rows, columns.len()];
        view.values.buffer = self.buffer().skip(columns.start * self.element.bytes());
        if let Some(scales) = &mut view.scales {
            scales.by_column = scales.by_column.skip(columns.start * size_of::<f32>());
        }
        view
    }

    /// The rows whose `count` indices are in `indices`.
    pub fn select_rows(self, indices: CudaBuffer, count: usize) -> Self {
        let [_, columns] = self.dims;
        let source = match self.rows {
            Some(_) => self.copied(),
            None => self,
        };
        Self {
            dims: [count, columns],
            rows: Some(indices),
            ..source
        }
    }
}

/// The input of a matmul, `[tokens, width]`, in the formats that its weights need.
#[derive(Clone, Debug)]
pub struct CudaInput {
    pub(super) dims: [usize; 2],
    pub(super) bf16: Option<CudaBuffer>,
    pub(super) fp8: Option<Fp8Rows>,
}

/// FP8 codes, with an `f32` scale for each token.
#[derive(Clone, Debug)]
pub(super) struct Fp8Rows {
    pub codes: CudaBuffer,
    pub scales: CudaBuffer,
}

impl CudaInput {
    /// An uninitialized input, for a kernel to fill.
    pub(super) fn empty(queue: &'static CudaQueue, dims: [usize; 2], format: InputFormat) -> Self {
        let [tokens, width] = dims;
        let values = padded_tokens(tokens) * width;
        let fp8_rows = || Fp8Rows {
            codes: queue.allocate(values * Element::Fp8.bytes()),
            scales: queue.allocate(tokens * size_of::<f32>()),
        };
        Self {
            dims,
            bf16: format
                .bf16
                .then(|| queue.allocate(values * Element::Bf16.bytes())),
            fp8: format.fp8.then(fp8_rows),
        }
    }

    /// The `bf16` values, which the input's format must have asked for.
    pub fn values(&self) -> CudaMatrix {
        let buffer = self.bf16.clone().expect("the input's format has bf16");
        CudaMatrix::new(buffer, self.dims, Element::Bf16)
    }
}

/// The rows that a matmul's input and result have room for.
pub(super) fn padded_tokens(tokens: usize) -> usize {
    tokens.next_multiple_of(TOKEN_MULTIPLE)
}

/// An RMS norm.
#[derive(Clone, Debug)]
pub struct CudaNorm {
    pub gain: CudaBuffer,
    pub epsilon: f32,
}

/// `Matrix` in `matrix.cuh`. The default is an absent matrix.
#[derive(Default)]
#[repr(C)]
pub(super) struct MatrixArgument {
    values: Address,
    row_scales: Address,
    column_scales: Address,
    addend: Address,
    rows: Address,
    stride: u32,
    addend_stride: u32,
    /// A `bool` would be followed by padding, whose stale bytes can look like a stray pointer.
    is_f32: u64,
}

/// `Norm` in `matrix.cuh`.
#[repr(C)]
pub(super) struct NormArgument {
    gain: Address,
    epsilon: f32,
}

/// `LinearInput` in `matrix.cuh`.
#[repr(C)]
pub(super) struct InputArgument {
    values: Address,
    codes: Address,
    scales: Address,
}

impl<'a> Launch<'a> {
    pub(super) fn read_matrix(
        &mut self,
        matrix: impl Into<Option<&'a CudaMatrix>>,
    ) -> MatrixArgument {
        let Some(matrix) = matrix.into() else {
            return MatrixArgument::default();
        };
        let scales = matrix.scales.as_ref();
        let addend = matrix.addend.as_ref();
        MatrixArgument {
            values: self.read(matrix.buffer()),
            row_scales: self.read(scales.map(|scales| &scales.by_row)),
            column_scales: self.read(scales.map(|scales| &scales.by_column)),
            addend: self.read(addend.map(|addend| &addend.buffer)),
            rows: self.read(&matrix.rows),
            stride: matrix.values.stride as u32,
            addend_stride: addend.map_or(0, |addend| addend.stride as u32),
            is_f32: u64::from(matrix.element == Element::F32),
        }
    }

    pub(super) fn read_norm(&mut self, norm: impl Into<Option<&'a CudaNorm>>) -> NormArgument {
        let norm = norm.into();
        NormArgument {
            gain: self.read(norm.map(|norm| &norm.gain)),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }

    pub(super) fn write_input(&mut self, input: impl Into<Option<&'a CudaInput>>) -> InputArgument {
        let input = input.into();
        let fp8 = input.and_then(|input| input.fp8.as_ref());
        InputArgument {
            values: self.write(input.and_then(|input| input.bf16.as_ref())),
            codes: self.write(fp8.map(|fp8| &fp8.codes)),
            scales: self.write(fp8.map(|fp8| &fp8.scales)),
        }
    }
}
