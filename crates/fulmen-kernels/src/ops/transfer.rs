//! Values that leave their device: for the host, or for another device.

use std::sync::MutexGuard;

use burn::tensor::Tensor;

use crate::{DeviceError, Ops};

impl Ops {
    /// The tensor on this device, which costs nothing if it is there. No gradient follows a move.
    pub fn hold<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        if tensor.device().without_autodiff() == self.device {
            return tensor;
        }
        // Through the host: in NCCL, a side that has run out of memory leaves the other waiting for ever.
        let shape = tensor.dims();
        let values = values_of(tensor).unwrap_or_else(|error| {
            self.failed_move().get_or_insert(error);
            vec![f32::NAN; shape.iter().product()]
        });
        self.tensor(values, shape)
    }

    /// A tensor's values in row-major order. A GPU reports only now what failed on the way to them.
    pub fn read_back<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
        let failure = self.failed_move().take();
        failure.map_or_else(|| values_of(tensor), Err)
    }

    fn failed_move(&self) -> MutexGuard<'_, Option<DeviceError>> {
        self.failed_move.lock().expect("nothing panics under this lock")
    }

    /// The sum of one tensor from each of several devices, on this one, which has the first. NVIDIA's GPUs use NCCL if it is installed.
    pub fn sum_across(&self, parts: Vec<Tensor<1>>) -> Result<Tensor<1>, DeviceError> {
        #[cfg(feature = "cuda")]
        {
            use burn::tensor::distributed::{ReduceOperation, all_reduce};

            let devices = Vec::from_iter(parts.iter().map(Tensor::device));
            if crate::gpu::cuda::can_reduce(&devices) {
                // The others would wait for ever for a part that failed.
                parts.iter().try_for_each(|part| values_of(part.clone().narrow(0, 0, 1)).map(drop))?;
                let started = Vec::from_iter(
                    parts.into_iter().map(|part| all_reduce(part, ReduceOperation::Sum, devices.clone())),
                );
                return Ok(Vec::from_iter(started.into_iter().map(|sum| sum.resolve())).swap_remove(0));
            }
        }
        Ok(parts.into_iter().reduce(|sum, part| sum + self.hold(part)).expect("there is a part"))
    }
}

fn values_of<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
    let data = tensor.try_into_data().map_err(|error| DeviceError::of_failure(&error.to_string()))?;
    Ok(data.iter::<f32>().collect())
}

/// As [`Ops::read_back`], for a tensor that is known to be there.
pub fn to_vec<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    values_of(tensor).expect("its values were computed")
}
