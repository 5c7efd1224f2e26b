//! Values that leave their device: for the host, or for another device.

use std::sync::MutexGuard;

use burn::tensor::{Device, Tensor, TensorData};

use crate::{DeviceError, Ops};

impl Ops {
    /// The tensor on this device, which costs nothing if it is there. No gradient follows a move.
    pub fn hold<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        self.move_to(tensor, &self.device)
    }

    /// As [`hold`](Self::hold), for any device of a model that runs on these ops.
    ///
    /// It goes through the host. Burn's `to_device` would use NCCL, where a side that has run out of memory leaves the
    /// other waiting for ever.
    pub fn move_to<const D: usize>(&self, tensor: Tensor<D>, device: &Device) -> Tensor<D> {
        let device = device.clone().without_autodiff();
        if tensor.device().without_autodiff() == device {
            return tensor;
        }
        let shape = tensor.dims();
        Tensor::from_data(
            TensorData::new(self.read_within_pass(tensor), shape),
            &device,
        )
    }

    /// A tensor's values, for code within a pass, which cannot return an error. If the device has failed they are
    /// NaN, and the [`read_back`](Self::read_back) that ends the pass reports why.
    pub fn read_within_pass<const D: usize>(&self, tensor: Tensor<D>) -> Vec<f32> {
        let count = tensor.shape().num_elements();
        try_to_vec(tensor).unwrap_or_else(|error| {
            self.failed_move().get_or_insert(error);
            vec![f32::NAN; count]
        })
    }

    /// A tensor's values in row-major order. A GPU reports only now what failed on the way to them.
    pub fn read_back<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
        let failure = self.failed_move().take();
        failure.map_or_else(|| try_to_vec(tensor), Err)
    }

    fn failed_move(&self) -> MutexGuard<'_, Option<DeviceError>> {
        self.failed_move
            .lock()
            .expect("nothing panics under this lock")
    }

    /// Sums tensors over several devices, onto this one, which is the first. `by_device[d][t]` is tensor `t` on
    /// device `d`. NVIDIA's GPUs use NCCL if it is installed, and otherwise the parts go through the host.
    pub fn sum_across(
        &self,
        by_device: Vec<Vec<Tensor<1>>>,
    ) -> Result<Vec<Tensor<1>>, DeviceError> {
        #[cfg(feature = "cuda")]
        {
            use crate::gpu::cuda::{index_of, nccl};

            let gpus: Option<Vec<usize>> = by_device
                .iter()
                .map(|own| index_of(&own.first()?.device()))
                .collect();
            if let Some(gpus) = gpus
                && nccl::is_installed()
            {
                return nccl::sum(&gpus, &by_device);
            }
        }
        let mut by_device = by_device.into_iter();
        let mut sums = by_device.next().expect("there is a device");
        for parts in by_device {
            sums = sums
                .into_iter()
                .zip(parts)
                .map(|(sum, part)| sum + self.hold(part))
                .collect();
        }
        Ok(sums)
    }
}

/// A tensor's values in row-major order, or why its device could not compute them.
pub fn try_to_vec<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
    let device = tensor.device();
    let failure = |report: String| {
        DeviceError::permanent(&device).unwrap_or_else(|| DeviceError::of_failure(&report))
    };
    let data = tensor
        .try_into_data()
        .map_err(|error| failure(error.to_string()))?;
    // Burn copies from a GPU only now, so this is where a fault in a kernel shows.
    data.try_to_vec()
        .map_err(|error| failure(error.to_string()))
}

/// As [`try_to_vec`], for a tensor that is known to be there.
pub fn to_vec<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    try_to_vec(tensor).expect("its values were computed")
}
