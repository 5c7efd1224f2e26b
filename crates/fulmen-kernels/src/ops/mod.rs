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

use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor, TensorData};
use fulmen_formats::Encoding;

pub use attention::Mask;
pub(crate) use attention::QueryBlock;
pub use delta_rule::DeltaInputs;
pub use gated::Activation;
pub use linear::{LowRank, Weight};
pub use rotary::Rotation;

use crate::Isa;
use crate::timings::{Op, Timer, Timings};

/// A device, and which version of the ops runs on it.
#[derive(Clone, Debug)]
pub struct Ops {
    device: Device,
    tuned: Option<Isa>,
    rounds: bool,
    timings: Option<Arc<Timings>>,
}

impl Ops {
    /// The plain Burn ops on any device.
    pub fn plain(device: Device) -> Self {
        Self { device, tuned: None, rounds: false, timings: None }
    }

    /// The tuned CPU kernels, in `f32` throughout.
    pub fn tuned(isa: Isa) -> Self {
        Self { tuned: Some(isa), ..Self::plain(Device::flex()) }
    }

    /// The tuned CPU kernels, with products by quantized weights in 16-bit integers.
    pub fn rounding(isa: Isa) -> Self {
        Self { rounds: true, ..Self::tuned(isa) }
    }

    /// Whether products by weights of this type are in 16-bit integers.
    pub fn rounds(&self, encoding: Encoding) -> bool {
        self.rounds && encoding.block_values() > 1
    }

    /// Starts to time the ops, for the models that are loaded from now on. A GPU's calls return before its work ends.
    pub fn start_timing(&mut self) -> Option<(Isa, Arc<Timings>)> {
        Some((self.tuned?, self.timings.insert(Arc::default()).clone()))
    }

    fn time(&self, op: Op) -> Option<Timer<'_>> {
        self.timings.as_ref().map(|timings| timings.start(op))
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

    /// The same ops without rounding, as training needs them.
    pub fn exact(&self) -> Self {
        Self { rounds: false, ..self.clone() }
    }
}

/// A tensor's values in row-major order, read back from its device.
pub fn to_vec<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}
