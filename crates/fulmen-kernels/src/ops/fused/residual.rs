//! The residual stream, whose additions are fused with the norm that follows them.

use burn::tensor::Tensor;

use super::activations::{Activations, InputFormat, LinearInput};
use super::resident::Norm;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaQueue, launchers::CudaResidual};
use crate::ops::Ops;

/// The residual stream, `(stream + branch_norm(branch)) · scale`, before that has been computed. A
/// layer returns its output so, and the next layer's first norm computes it.
#[derive(Debug)]
pub struct Residual {
    stream: Activations,
    branch: Option<Activations>,
    branch_norm: Option<Norm>,
    scale: Option<f32>,
}

impl From<Tensor<2>> for Residual {
    fn from(stream: Tensor<2>) -> Self {
        Self {
            stream: stream.into(),
            branch: None,
            branch_norm: None,
            scale: None,
        }
    }
}

impl Residual {
    /// `stream + branch`, which both are `[tokens, hidden]`.
    pub fn new(stream: Activations, branch: Activations) -> Self {
        Self {
            stream,
            branch: Some(branch),
            branch_norm: None,
            scale: None,
        }
    }

    /// Normalizes the branch before it is added.
    pub fn with_branch_norm(self, norm: Norm) -> Self {
        Self {
            branch_norm: Some(norm),
            ..self
        }
    }

    /// Multiplies the sum by `scale`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self {
            scale: Some(scale),
            ..self
        }
    }

    fn plain_sum(self, ops: &Ops) -> Tensor<2> {
        let mut sum = self.stream.into_tensor();
        if let Some(branch) = self.branch {
            let branch = Norm::apply_any(&self.branch_norm, branch.into_tensor(), ops);
            sum = ops.add(branch, sum);
        }
        match self.scale {
            Some(scale) => ops.scale(sum, scale),
            None => sum,
        }
    }

    #[cfg(feature = "cuda")]
    fn width(&self) -> usize {
        self.stream.dims()[1]
    }

    #[cfg(feature = "cuda")]
    fn on(self, queue: &'static CudaQueue) -> CudaResidual {
        let width = self.width();
        CudaResidual {
            stream: self.stream.on(queue),
            branch: self.branch.map(|branch| branch.on(queue)),
            branch_norm: self.branch_norm.map(|norm| norm.on(queue, width)),
            scale: self.scale.unwrap_or(1.0),
        }
    }
}

impl Ops {
    /// Computes `residual`. Returns it in `f32`, and its `norm` for the layers that read `format`.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn add_and_norm(
        &self,
        residual: Residual,
        norm: &Norm,
        format: InputFormat,
    ) -> (Activations, LinearInput) {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.fused_queue_for(residual.width()) {
            let norm = norm.on(queue, residual.width());
            let (sum, normed) = residual.on(queue).add_and_norm(&norm, format);
            return (sum.into(), normed.into());
        }
        let sum = residual.plain_sum(self);
        let normed = norm.apply(sum.clone(), self);
        (sum.into(), normed.into())
    }

    /// Computes `residual`, where no further layer on this device follows.
    pub fn sum_residual(&self, residual: Residual) -> Tensor<2> {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.fused_queue_for(residual.width())
            && residual.branch.is_some()
        {
            return residual.on(queue).into_tensor();
        }
        residual.plain_sum(self)
    }
}
