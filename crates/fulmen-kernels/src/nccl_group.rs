//! NCCL between processes, for callers that are built both with and without CUDA.

use burn::tensor::Tensor;

use crate::error::DeviceError;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::nccl;
use crate::ops::Ops;

type AllReduce = dyn Fn(&[Tensor<1>]) -> Result<Vec<Tensor<1>>, DeviceError> + Send;

/// This process's place in a group of processes that have one NVIDIA GPU each.
pub struct NcclGroup {
    all_reduce: Box<AllReduce>,
}

#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
impl NcclGroup {
    /// Whether `ops` run on an NVIDIA GPU, and NCCL is installed.
    pub fn is_available(ops: &Ops) -> bool {
        #[cfg(feature = "cuda")]
        return ops.cuda_index().is_some() && nccl::is_installed();
        #[cfg(not(feature = "cuda"))]
        false
    }

    /// Returns the id of a new group, which one process makes and passes to the others. NCCL must
    /// be [available](Self::is_available).
    pub fn new_id() -> Result<Vec<u8>, DeviceError> {
        #[cfg(feature = "cuda")]
        return nccl::new_group_id();
        #[cfg(not(feature = "cuda"))]
        Err(DeviceError::NotBuilt("cuda"))
    }

    /// Joins the group as number `rank` of `count`, and waits for the other processes.
    pub fn join(ops: &Ops, id: &[u8], rank: usize, count: usize) -> Result<Self, DeviceError> {
        #[cfg(feature = "cuda")]
        {
            let index = ops.cuda_index().expect("NCCL is available on these ops");
            let rank = nccl::NcclRank::join(index, id, rank, count)?;
            Ok(Self {
                all_reduce: Box::new(move |tensors| rank.all_reduce(tensors)),
            })
        }
        #[cfg(not(feature = "cuda"))]
        Err(DeviceError::NotBuilt("cuda"))
    }

    /// Sums each tensor over all processes. The tensors must be on the GPU that joined.
    pub fn all_reduce(&self, tensors: &[Tensor<1>]) -> Result<Vec<Tensor<1>>, DeviceError> {
        (self.all_reduce)(tensors)
    }
}
