//! Small tensors that many launches read: the gains of norms, and a pass's angles for RoPE.

use std::sync::Arc;
#[cfg(feature = "cuda")]
use std::sync::OnceLock;

use burn::tensor::Tensor;

#[cfg(feature = "cuda")]
use crate::gpu::GpuBuffer;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaBuffer, CudaNorm, CudaQueue};
use crate::op_inputs::RotaryAngles;
use crate::ops::Ops;

/// A tensor whose address the fused kernels look up only once, for all of its clones. A lookup is a
/// round trip to another thread, so a model keeps its frozen gains in this form.
#[derive(Clone, Debug)]
pub struct ResidentTensor<const D: usize> {
    tensor: Arc<Tensor<D>>,
    #[cfg(feature = "cuda")]
    borrowed: Arc<OnceLock<CudaBuffer>>,
}

impl<const D: usize> From<Tensor<D>> for ResidentTensor<D> {
    fn from(tensor: Tensor<D>) -> Self {
        Self {
            tensor: Arc::new(tensor),
            #[cfg(feature = "cuda")]
            borrowed: Arc::default(),
        }
    }
}

impl<const D: usize> ResidentTensor<D> {
    /// The tensor itself.
    pub fn tensor(&self) -> &Tensor<D> {
        &self.tensor
    }

    #[cfg(feature = "cuda")]
    pub(super) fn on(&self, queue: &'static CudaQueue) -> CudaBuffer {
        let borrow = || {
            assert!(
                !self.tensor.is_autodiff(),
                "the fused kernels have no backward pass"
            );
            queue.borrow(&GpuBuffer::from_tensor(self.tensor()))
        };
        self.borrowed.get_or_init(borrow).clone()
    }
}

/// An RMS norm, over each run of values that is as long as `gain`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// `[group_size]`
    pub gain: ResidentTensor<1>,
    /// What is added to the mean square.
    pub epsilon: f32,
}

impl Norm {
    /// Takes and returns `[tokens, groups × group_size]`.
    pub fn apply(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        ops.rms_norm(input, self.gain.tensor(), self.epsilon)
    }

    /// [`apply`](Self::apply), if there is a norm.
    pub(super) fn apply_any(norm: &Option<Self>, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        match norm {
            Some(norm) => norm.apply(input, ops),
            None => input,
        }
    }

    /// The norm as a kernel that normalizes runs of `group_size` values takes it.
    #[cfg(feature = "cuda")]
    pub(super) fn on(&self, queue: &'static CudaQueue, group_size: usize) -> CudaNorm {
        assert_eq!(self.gain.tensor().dims(), [group_size]);
        CudaNorm {
            gain: self.gain.on(queue),
            epsilon: self.epsilon,
        }
    }
}

/// The [`RotaryAngles`] of all tokens of a pass, which the layers share.
#[derive(Clone, Debug)]
pub struct ResidentAngles {
    pub(super) cos: ResidentTensor<2>,
    pub(super) sin: ResidentTensor<2>,
    pub(super) partner_offset: usize,
}

impl From<RotaryAngles> for ResidentAngles {
    fn from(angles: RotaryAngles) -> Self {
        Self {
            cos: angles.cos.into(),
            sin: angles.sin.into(),
            partner_offset: angles.partner_offset,
        }
    }
}

impl ResidentAngles {
    /// The angles of the tokens at `rows`, or of all tokens for `None`.
    pub(super) fn of_rows(&self, rows: Option<&[usize]>, ops: &Ops) -> RotaryAngles {
        let select = |table: &ResidentTensor<2>| match rows {
            Some(rows) => ops.select(table.tensor().clone(), rows),
            None => table.tensor().clone(),
        };
        RotaryAngles {
            cos: select(&self.cos),
            sin: select(&self.sin),
            partner_offset: self.partner_offset,
        }
    }
}
