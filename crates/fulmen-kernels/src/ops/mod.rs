//! Each op's signature, its plain Burn version, and the choice between that and the tuned one.

mod attention;
mod convolution;
mod delta_rule;
mod gated;
mod linear;
mod norm;
mod rotary;
#[cfg(test)]
mod tests;

use burn::tensor::{Device, Int, Tensor, TensorData};

pub use attention::Mask;
pub(crate) use attention::QueryBlock;
pub use delta_rule::DeltaInputs;
pub use gated::Activation;
pub use linear::{LowRank, Weight};
pub use rotary::Rotation;

use crate::Isa;

/// A device, and which version of the ops runs on it.
#[derive(Clone, Debug)]
pub struct Ops {
    device: Device,
    tuned: Option<Isa>,
}

impl Ops {
    /// The plain Burn ops on any device.
    pub fn plain(device: Device) -> Self {
        Self { device, tuned: None }
    }

    /// The tuned CPU kernels.
    pub fn tuned(isa: Isa) -> Self {
        Self { device: Device::flex(), tuned: Some(isa) }
    }

    /// Whether these are the tuned CPU kernels.
    pub fn is_tuned(&self) -> bool {
        self.tuned.is_some()
    }

    /// The name of the kernels in use.
    pub fn kernels(&self) -> &'static str {
        self.tuned.map_or("plain", Isa::name)
    }

    /// A tensor on this device, from values in row-major order.
    pub fn tensor<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values, shape), &self.device)
    }

    /// The given indices of the outermost dimension.
    pub fn select<const D: usize>(&self, tensor: Tensor<D>, indices: &[usize]) -> Tensor<D> {
        let indices: Vec<i32> = indices.iter().map(|&index| index as i32).collect();
        let shape = [indices.len()];
        tensor.select(0, Tensor::<1, Int>::from_data(TensorData::new(indices, shape), &self.device))
    }

    /// The instruction set for an op whose tuned version has no backward pass.
    fn tuned_without_gradient(&self, inputs: &[&Tensor<2>]) -> Option<Isa> {
        self.tuned.filter(|_| !inputs.iter().any(|input| input.is_autodiff()))
    }
}

/// A tensor's values in row-major order, read back from its device.
pub fn to_vec<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}
