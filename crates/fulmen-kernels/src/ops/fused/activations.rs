//! The values that pass between fused ops.

use std::ops::BitOr;
#[cfg(feature = "cuda")]
use std::sync::OnceLock;

use burn::tensor::Tensor;

#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaBuffer, CudaInput, CudaMatrix, CudaQueue};
use crate::ops::Ops;

/// A matrix with a row for each token. Clones share the memory.
#[derive(Clone, Debug)]
pub struct Activations(Location);

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation in every op"
)]
enum Location {
    Tensor(Tensor<2>),
    #[cfg(feature = "cuda")]
    Queue(CudaMatrix),
}

impl From<Tensor<2>> for Activations {
    fn from(tensor: Tensor<2>) -> Self {
        Self(Location::Tensor(tensor))
    }
}

#[cfg(feature = "cuda")]
impl From<CudaMatrix> for Activations {
    fn from(matrix: CudaMatrix) -> Self {
        Self(Location::Queue(matrix))
    }
}

impl Activations {
    /// `[tokens, width]`
    pub fn dims(&self) -> [usize; 2] {
        match &self.0 {
            Location::Tensor(tensor) => tensor.dims(),
            #[cfg(feature = "cuda")]
            Location::Queue(matrix) => matrix.dims(),
        }
    }

    /// The size of the values.
    pub(super) fn byte_len(&self) -> usize {
        match &self.0 {
            Location::Tensor(tensor) => tensor.shape().num_elements() * size_of::<f32>(),
            #[cfg(feature = "cuda")]
            Location::Queue(matrix) => matrix.byte_len(),
        }
    }

    /// The values in `f32`. Those of a fused kernel are copied.
    pub fn into_tensor(self) -> Tensor<2> {
        match self.0 {
            Location::Tensor(tensor) => tensor,
            #[cfg(feature = "cuda")]
            Location::Queue(matrix) => matrix.to_tensor(),
        }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on(self, queue: &'static CudaQueue) -> CudaMatrix {
        match self.0 {
            Location::Tensor(tensor) => CudaMatrix::from_tensor(queue, &tensor),
            Location::Queue(matrix) => matrix,
        }
    }
}

/// Some of a pass's rows, such as those whose results the last layer computes.
#[derive(Debug)]
pub struct RowSelection<'a> {
    rows: &'a [usize],
    #[cfg(feature = "cuda")]
    uploaded: OnceLock<CudaBuffer>,
}

impl<'a> RowSelection<'a> {
    /// A selection for the ops of one device.
    pub fn new(rows: &'a [usize]) -> Self {
        Self {
            rows,
            #[cfg(feature = "cuda")]
            uploaded: OnceLock::new(),
        }
    }

    /// The indices of the selected rows.
    pub fn rows(&self) -> &'a [usize] {
        self.rows
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on(&self, queue: &'static CudaQueue) -> CudaBuffer {
        let upload = || queue.upload_indices(self.rows.iter().copied());
        self.uploaded.get_or_init(upload).clone()
    }
}

impl Ops {
    /// The selected rows of `input`, or all of them for `None`.
    pub fn select_rows(&self, input: Activations, selection: Option<&RowSelection>) -> Activations {
        let Some(selection) = selection else {
            return input;
        };
        let [tokens, _] = input.dims();
        assert!(selection.rows.iter().all(|&row| row < tokens));
        match input.0 {
            Location::Tensor(tensor) => self.select(tensor, selection.rows).into(),
            #[cfg(feature = "cuda")]
            Location::Queue(matrix) => {
                let indices = selection.on(matrix.queue());
                matrix.select_rows(indices, selection.rows.len()).into()
            }
        }
    }
}

/// The formats in which some linear layers read their input. A fused kernel rounds its result to
/// them as it writes it. The formats of several layers are combined with `|`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct InputFormat {
    pub(crate) bf16: bool,
    pub(crate) fp8: bool,
}

impl InputFormat {
    /// The format that [`LinearInput::to_tensor`] needs.
    pub const VALUES: Self = Self {
        bf16: true,
        fp8: false,
    };
}

impl BitOr for InputFormat {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            bf16: self.bf16 || other.bf16,
            fp8: self.fp8 || other.fp8,
        }
    }
}

/// The input of linear layers, `[tokens, in_features]`.
#[derive(Debug)]
pub struct LinearInput(pub(super) InputLocation);

#[derive(Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation in every op"
)]
pub(super) enum InputLocation {
    Tensor(Tensor<2>),
    #[cfg(feature = "cuda")]
    Queue(CudaInput),
}

impl From<Tensor<2>> for LinearInput {
    fn from(tensor: Tensor<2>) -> Self {
        Self(InputLocation::Tensor(tensor))
    }
}

#[cfg(feature = "cuda")]
impl From<CudaInput> for LinearInput {
    fn from(input: CudaInput) -> Self {
        Self(InputLocation::Queue(input))
    }
}

impl LinearInput {
    /// The values in `f32`. The input's format must include [`InputFormat::VALUES`].
    pub fn to_tensor(&self) -> Tensor<2> {
        match &self.0 {
            InputLocation::Tensor(tensor) => tensor.clone(),
            #[cfg(feature = "cuda")]
            InputLocation::Queue(input) => input.values().to_tensor(),
        }
    }
}
