//! Copying tensors to the host or to another device.
//!
//! A GPU runs asynchronously, so a failed kernel or allocation shows only when a result is copied.

use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::{Device, Tensor};

use super::{Ops, upload};
use crate::error::DeviceError;

/// The first failure of a transfer within a pass, kept until the pass ends. Clones share it.
#[derive(Clone, Debug, Default)]
pub(super) struct DeferredError(Arc<Mutex<Option<DeviceError>>>);

impl DeferredError {
    /// Keeps `error`, unless an earlier error is still waiting to be reported.
    fn keep_first(&self, error: DeviceError) {
        self.lock().get_or_insert(error);
    }

    fn take(&self) -> Option<DeviceError> {
        self.lock().take()
    }

    fn lock(&self) -> MutexGuard<'_, Option<DeviceError>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

impl Ops {
    /// Moves `tensor` to the device of these ops, which costs nothing if the tensor is there
    /// already. No gradient flows through a move.
    pub fn to_device<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        self.move_to(tensor, &self.device)
    }

    /// As [`to_device`](Self::to_device), but to any device of a model that runs on these ops.
    ///
    /// The values go through the host. Burn's `Tensor::to_device` would use NCCL, where a GPU that
    /// has run out of memory leaves the other GPU waiting for ever.
    pub fn move_to<const D: usize>(&self, tensor: Tensor<D>, device: &Device) -> Tensor<D> {
        let device = device.clone().without_autodiff();
        if tensor.device().without_autodiff() == device {
            return tensor;
        }
        let shape = tensor.dims();
        let values = self.read_within_pass(tensor);
        upload(values, shape, &device)
    }

    /// Copies a tensor to the host from within a forward or backward pass, which cannot return an
    /// error.
    ///
    /// If the device has failed, the values are NaN, and the [`read_back`](Self::read_back) that
    /// ends the pass reports the failure.
    pub fn read_within_pass<const D: usize>(&self, tensor: Tensor<D>) -> Vec<f32> {
        let count = tensor.shape().num_elements();
        match try_to_vec(tensor) {
            Ok(values) => values,
            Err(error) => {
                self.deferred_error.keep_first(error);
                vec![f32::NAN; count]
            }
        }
    }

    /// Copies the result of a pass to the host, in row-major order. Any failure during the pass is
    /// reported here.
    pub fn read_back<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
        match self.deferred_error.take() {
            Some(error) => Err(error),
            None => try_to_vec(tensor),
        }
    }

    /// Sums tensors over several devices. `by_device[d][t]` is tensor `t` on device `d`. The sums
    /// end up on device 0, which must be the device of these ops.
    ///
    /// NVIDIA GPUs use NCCL if it is installed. Otherwise the tensors go through the host.
    pub fn sum_across_devices(
        &self,
        by_device: Vec<Vec<Tensor<1>>>,
    ) -> Result<Vec<Tensor<1>>, DeviceError> {
        #[cfg(feature = "cuda")]
        {
            use crate::gpu::cuda::{index_of, nccl};

            let gpu_indices: Option<Vec<usize>> = by_device
                .iter()
                .map(|tensors| index_of(&tensors.first()?.device()))
                .collect();
            if let Some(gpu_indices) = gpu_indices
                && nccl::is_installed()
            {
                return nccl::sum(&gpu_indices, &by_device).map_err(|error| {
                    let mut devices = by_device.iter().map(|tensors| tensors[0].device());
                    devices
                        .find_map(|device| queue_failure(&device))
                        .unwrap_or(error)
                });
            }
        }
        let mut by_device = by_device.into_iter();
        let mut sums = by_device.next().expect("there is a device");
        for tensors in by_device {
            sums = sums
                .into_iter()
                .zip(tensors)
                .map(|(sum, tensor)| sum + self.to_device(tensor))
                .collect();
        }
        Ok(sums)
    }
}

/// Copies a tensor to the host in row-major order, or says why its device could not compute it.
pub fn try_to_vec<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
    let device = tensor.device();
    let classify = |report: String| {
        permanent_fault(&device)
            .or_else(|| queue_failure(&device))
            .unwrap_or_else(|| DeviceError::from_report(&report))
    };
    let data = tensor
        .try_into_data()
        .map_err(|error| classify(error.to_string()))?;
    // Burn copies from a GPU only now, so this is where a fault in a kernel shows.
    data.try_to_vec()
        .map_err(|error| classify(error.to_string()))
}

/// As [`try_to_vec`], for a tensor that is known to have been computed. Panics on a failure.
pub fn to_vec<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    try_to_vec(tensor).expect("its values were computed")
}

/// Waits for `device`, and returns the fault, if any, that has made the device unusable until the
/// process ends.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub(super) fn permanent_fault(device: &Device) -> Option<DeviceError> {
    #[cfg(feature = "cuda")]
    if let Some(index) = crate::gpu::cuda::index_of(device) {
        let cause = crate::gpu::cuda::permanent_fault(index)?;
        return Some(DeviceError::Lost { index, cause });
    }
    None
}

/// The cause of a failure on the device's CUDA queue, which CubeCL knows only as an invalid buffer.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
fn queue_failure(device: &Device) -> Option<DeviceError> {
    #[cfg(feature = "cuda")]
    if let Some(index) = crate::gpu::cuda::index_of(device) {
        return crate::gpu::cuda::CudaQueue::of_index(index)?.take_failure();
    }
    None
}
