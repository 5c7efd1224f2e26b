//! Each op's signature, its plain Burn version, and the choice between that and the tuned one.

mod attention;
mod convolution;
mod delta_rule;
mod gated;
mod glue;
mod kv_cache;
mod linear;
mod norm;
mod rotary;
mod transfer;

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use fulmen_formats::Encoding;

pub use attention::Mask;
pub(crate) use attention::QueryBlock;
pub use delta_rule::DeltaInputs;
pub use gated::Activation;
pub use kv_cache::KvRows;
pub use linear::{LowRank, Weight};
pub use rotary::Rotation;
pub use transfer::{to_vec, try_to_vec};

use crate::timings::{Op, Timer, Timings};
use crate::{DeviceError, Isa};

/// A device, and which version of the ops runs on it.
#[derive(Clone, Debug)]
pub struct Ops {
    device: Device,
    tuned: Option<Isa>,
    rounds: bool,
    is_gpu: bool,
    /// The type of the operands of a GPU's linear layers.
    matmul_type: DType,
    /// The ops of each layer, if a model is spread over devices.
    layers: Option<Arc<[Ops]>>,
    /// Why a tensor did not arrive from another device. The next read-back reports it.
    failed_move: Arc<Mutex<Option<DeviceError>>>,
    timings: Option<Arc<Timings>>,
}

impl Ops {
    /// The plain Burn ops on any device.
    pub fn plain(device: Device) -> Self {
        Self {
            device,
            tuned: None,
            rounds: false,
            is_gpu: false,
            matmul_type: DType::F32,
            layers: None,
            failed_move: Arc::default(),
            timings: None,
        }
    }

    /// The CubeCL kernels on a GPU, whose linear layers are multiplied in `matmul_type`.
    #[cfg(feature = "gpu")]
    pub(crate) fn gpu(device: Device, matmul_type: DType) -> Self {
        Self {
            is_gpu: true,
            matmul_type,
            ..Self::plain(device)
        }
    }

    /// These ops for a model's embedding and head, and `layers[n]` for its layer `n`.
    pub fn spread(&self, layers: impl IntoIterator<Item = Self>) -> Self {
        let joined = |layer| Self {
            failed_move: self.failed_move.clone(),
            ..layer
        };
        Self {
            layers: Some(layers.into_iter().map(joined).collect()),
            ..self.clone()
        }
    }

    /// Whether a model's layers are on several devices.
    pub fn is_spread(&self) -> bool {
        self.layers.is_some()
    }

    /// The ops of one layer.
    pub fn of_layer(&self, index: usize) -> &Self {
        self.layers.as_ref().map_or(self, |layers| &layers[index])
    }

    /// The ops of the device that a tensor of this model is on.
    pub fn for_tensor<const D: usize>(&self, tensor: &Tensor<D>) -> &Self {
        let device = tensor.device().without_autodiff();
        let mut layers = self.layers.iter().flat_map(|layers| layers.iter());
        layers.find(|layer| layer.device == device).unwrap_or(self)
    }

    /// Whether tensors pass between these ops and those as they are.
    pub fn shares_device(&self, other: &Self) -> bool {
        self.device == other.device
    }

    /// Whether the linear layers are multiplied in `bf16`.
    pub fn uses_tensor_cores(&self) -> bool {
        self.matmul_type == DType::BF16
    }

    /// Gives the memory that no tensor holds back to a GPU's driver, and forgets the failures that have not been read.
    pub fn release_memory(&self) {
        for device in self.gpus() {
            _ = device.sync();
            device.memory_cleanup();
            #[cfg(feature = "cuda")]
            if let Some(index) = crate::gpu::cuda::index_of(device) {
                _ = crate::gpu::cuda::memory::release_freed_memory(index);
            }
        }
    }

    /// The fault that has made one of these devices unusable until the process ends, if there is one.
    pub fn permanent_fault(&self) -> Option<DeviceError> {
        self.gpus().into_iter().find_map(DeviceError::permanent)
    }

    /// Whether these ops run on a GPU.
    pub fn is_gpu(&self) -> bool {
        self.is_gpu
    }

    fn gpus(&self) -> Vec<&Device> {
        let all = [self]
            .into_iter()
            .chain(self.layers.iter().flat_map(|layers| layers.iter()));
        let mut devices = Vec::from_iter(all.filter(|ops| ops.is_gpu).map(|ops| &ops.device));
        devices.dedup();
        devices
    }

    /// The tuned CPU kernels, in `f32` throughout.
    pub fn tuned(isa: Isa) -> Self {
        Self {
            tuned: Some(isa),
            ..Self::plain(Device::flex())
        }
    }

    /// The tuned CPU kernels, with products by quantized weights in 16-bit integers.
    pub fn rounding(isa: Isa) -> Self {
        Self {
            rounds: true,
            ..Self::tuned(isa)
        }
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

    /// Whether a kernel that has no backward pass can take these inputs.
    #[cfg(feature = "gpu")]
    fn infers_on_gpu<'a, const D: usize>(
        &self,
        inputs: impl IntoIterator<Item = &'a Tensor<D>>,
    ) -> bool {
        self.is_gpu && !inputs.into_iter().any(Tensor::is_autodiff)
    }

    /// Whether these are the tuned CPU kernels.
    pub fn is_tuned(&self) -> bool {
        self.tuned.is_some()
    }

    /// The name of the kernels in use.
    pub fn kernels(&self) -> &'static str {
        let on_gpu = if self.uses_tensor_cores() {
            "cubecl-bf16"
        } else {
            "cubecl"
        };
        self.tuned
            .map_or(if self.is_gpu { on_gpu } else { "plain" }, Isa::name)
    }

    /// The maker's name for a GPU.
    pub fn gpu_name(&self) -> Option<String> {
        #[cfg(feature = "gpu")]
        return self
            .is_gpu
            .then(|| crate::gpu::runtime::model_name(&self.device));
        #[cfg(not(feature = "gpu"))]
        None
    }

    /// A tensor on this device, from values in row-major order.
    pub fn tensor<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values, shape), &self.device)
    }

    /// The given indices of the outermost dimension.
    pub fn select<const D: usize>(&self, tensor: Tensor<D>, indices: &[usize]) -> Tensor<D> {
        let indices: Vec<i32> = indices.iter().map(|&index| index as i32).collect();
        let shape = [indices.len()];
        tensor.select(
            0,
            Tensor::<1, Int>::from_data(TensorData::new(indices, shape), &self.device),
        )
    }

    /// The same ops without rounding to integers, as training needs them.
    pub fn exact(&self) -> Self {
        let layers = self
            .layers
            .as_ref()
            .map(|layers| layers.iter().map(Self::exact).collect());
        Self {
            rounds: false,
            layers,
            ..self.clone()
        }
    }
}
