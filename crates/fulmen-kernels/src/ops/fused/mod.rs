//! The fused ops, in which a decoder layer is written.
//!
//! Each has a plain sequence of simple ops, which is its definition, and which the CPU and training
//! run. For inference on tensor cores, each instead launches one to three kernels on a CUDA queue,
//! if the layer's sizes suit them. The values between fused ops are opaque, so that they can stay
//! on that queue in `bf16` or FP8. Any of them converts to a tensor and back, so the two ways mix.

mod activations;
mod attention;
mod delta_net;
mod kv_cache;
mod linears;
mod resident;
mod residual;

pub use activations::{Activations, InputFormat, LinearInput, RowSelection};
pub use attention::SelfAttention;
pub use delta_net::{DeltaNetProjections, DeltaNetState, DeltaNetWeights, TreeTables};
pub use kv_cache::KvCache;
pub use linears::{Projection, ProjectionWeight};
pub use resident::{Norm, ResidentAngles, ResidentTensor};
pub use residual::Residual;

#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaQueue, VECTOR};

#[cfg(feature = "cuda")]
impl super::Ops {
    /// The queue of the fused kernels, if these ops run them.
    pub(super) fn fused_queue(&self) -> Option<&'static CudaQueue> {
        self.queue.filter(|_| self.runs_fused_kernels())
    }

    /// The same, but only if the kernels can read rows of this width.
    fn fused_queue_for(&self, width: usize) -> Option<&'static CudaQueue> {
        self.fused_queue().filter(|_| width.is_multiple_of(VECTOR))
    }
}
