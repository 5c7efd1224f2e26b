use burn::tensor::Tensor;

use crate::Ops;

impl Ops {
    /// The sum of one tensor from each of several devices, on the first one's. NVIDIA's GPUs use NCCL if it is installed.
    pub fn sum_across(parts: Vec<Tensor<1>>) -> Tensor<1> {
        let devices = Vec::from_iter(parts.iter().map(Tensor::device));
        #[cfg(feature = "cuda")]
        if crate::gpu::cuda::can_reduce(&devices) {
            use burn::tensor::distributed::{ReduceOperation, all_reduce};

            let started = Vec::from_iter(
                parts.into_iter().map(|part| all_reduce(part, ReduceOperation::Sum, devices.clone())),
            );
            return Vec::from_iter(started.into_iter().map(|sum| sum.resolve())).swap_remove(0);
        }
        parts.into_iter().reduce(|sum, part| sum + part.to_device(&devices[0])).expect("there is a part")
    }
}
