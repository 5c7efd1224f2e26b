//! [`Ops`], the handle through which models compute.
//!
//! Each op has a file here, with its signature, its `match` on the [`Backend`], and its reference
//! implementation in Burn's built-in operations.

mod adam_w;
mod attention;
mod attention_mask;
mod convolution;
mod delta_rule;
mod device_map;
mod fp8;
mod fused;
mod gated;
mod kv_cache;
mod linear;
mod norm;
mod rotary;
mod small_ops;
mod transfer;
mod weights;

use std::sync::Arc;

use burn::tensor::{Device, Tensor, TensorData};
use fulmen_formats::Encoding;
use fulmen_simd::Isa;

pub use adam_w::{AdamWMoments, AdamWStep};
pub use attention_mask::AttentionMask;
pub use fp8::{ActivationFormat, fp8_scaling};
pub use fused::{
    Activations, DeltaNetProjections, DeltaNetState, DeltaNetWeights, InputFormat, KvCache,
    LinearInput, Norm, Projection, ProjectionWeight, ResidentAngles, ResidentTensor, Residual,
    RowSelection, SelfAttention, TreeTables,
};
pub use linear::LoraMatrices;
pub use transfer::{to_vec, try_to_vec};
pub use weights::{LinearWeight, LoraWeights};

#[cfg(feature = "gpu")]
use crate::backend::GpuBackend;
use crate::backend::{Backend, CpuBackend};
#[cfg(feature = "cuda")]
use crate::gpu::cuda::CudaQueue;
use crate::timings::{OpTimer, OpTimings, TimedOp};
use device_map::DeviceMap;
use transfer::DeferredError;

/// A device, and the backend that runs ops on it. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Ops {
    device: Device,
    backend: Backend,
    activations: ActivationFormat,
    /// The stream for the work on tensor cores, if the backend uses them.
    #[cfg(feature = "cuda")]
    queue: Option<&'static CudaQueue>,
    /// The device of each layer, if the model is split over several devices.
    device_map: Option<DeviceMap>,
    /// The failure of a transfer during a pass, which the next read-back reports.
    deferred_error: DeferredError,
    /// Where the ops add up their time, once [`start_timing`](Self::start_timing) has been called.
    timings: Option<Arc<OpTimings>>,
}

impl Ops {
    fn new(device: Device, backend: Backend) -> Self {
        Self {
            device,
            backend,
            activations: ActivationFormat::Auto,
            #[cfg(feature = "cuda")]
            queue: None,
            device_map: None,
            deferred_error: DeferredError::default(),
            timings: None,
        }
    }

    /// The reference backend, on any device.
    pub fn reference(device: Device) -> Self {
        Self::new(device, Backend::Reference)
    }

    /// The CPU backend, in `f32` throughout.
    pub fn cpu(isa: Isa) -> Self {
        let settings = CpuBackend {
            isa,
            int16_gemm: false,
        };
        // Flex is Burn's CPU backend.
        Self::new(Device::flex(), Backend::Cpu(settings))
    }

    /// The CPU backend, with the int16 GEMM for block-quantized weights.
    pub fn cpu_int16(isa: Isa) -> Self {
        let settings = CpuBackend {
            isa,
            int16_gemm: true,
        };
        Self::new(Device::flex(), Backend::Cpu(settings))
    }

    /// The GPU backend.
    #[cfg(feature = "gpu")]
    pub(crate) fn gpu(device: Device, settings: GpuBackend) -> Self {
        Self::new(device, Backend::Gpu(settings))
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn with_queue(self, queue: &'static CudaQueue) -> Self {
        Self {
            queue: Some(queue),
            ..self
        }
    }

    /// A copy to which `change` has been applied, for every layer too.
    fn with_settings(&self, change: &dyn Fn(&mut Self)) -> Self {
        let mut ops = self.clone();
        change(&mut ops);
        if let Some(device_map) = &self.device_map {
            ops.device_map = Some(device_map.map(|layer| layer.with_settings(change)));
        }
        ops
    }

    /// A copy without the arithmetic that only inference has: the int16 GEMM, FP8 activations and
    /// the fused kernels. A forward pass then computes the function that the backward pass
    /// differentiates.
    pub fn for_training(&self) -> Self {
        self.with_settings(&|ops| {
            ops.activations = ActivationFormat::Bf16;
            match &mut ops.backend {
                Backend::Reference => {}
                Backend::Cpu(settings) => settings.int16_gemm = false,
                #[cfg(feature = "gpu")]
                Backend::Gpu(settings) => settings.fuses_ops = false,
            }
        })
    }

    /// A copy that unpacks each weight to `bf16` once, as it is loaded, unless tensor cores
    /// multiply by that weight as it is stored. Only a backend that uses tensor cores does so.
    pub fn unpacking_at_load(&self) -> Self {
        self.with_settings(&|ops| match &mut ops.backend {
            Backend::Reference | Backend::Cpu(_) => {}
            #[cfg(feature = "gpu")]
            Backend::Gpu(settings) => {
                settings.unpacks_at_load = settings.matmul_dtype == crate::MatmulDType::Bf16;
            }
        })
    }

    /// Whether the fused ops run as kernels of their own, which keep the results of matmuls and the
    /// KV cache in `bf16`.
    pub fn runs_fused_kernels(&self) -> bool {
        match self.backend {
            Backend::Reference | Backend::Cpu(_) => false,
            #[cfg(feature = "gpu")]
            Backend::Gpu(settings) => settings.fuses_ops,
        }
    }

    /// The backend that runs these ops, with its settings.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The name that reports show for the kernels in use.
    pub fn backend_name(&self) -> &'static str {
        self.backend.name()
    }

    /// Whether the backend is [`Backend::Cpu`].
    ///
    /// This is not the opposite of [`is_gpu`](Self::is_gpu): both are false for the reference
    /// backend.
    pub fn uses_cpu_kernels(&self) -> bool {
        matches!(self.backend, Backend::Cpu(_))
    }

    /// Whether these ops run on a GPU.
    pub fn is_gpu(&self) -> bool {
        self.backend.is_gpu()
    }

    /// Whether linear layers run on a GPU's tensor cores, in `bf16`.
    pub fn uses_tensor_cores(&self) -> bool {
        self.backend.uses_tensor_cores()
    }

    /// Whether matmuls with weights of this encoding run in 16-bit integers.
    pub fn uses_int16_gemm(&self, encoding: Encoding) -> bool {
        match self.backend {
            Backend::Cpu(settings) => settings.uses_int16_gemm(encoding),
            _ => false,
        }
    }

    /// The GPU's model name as its driver reports it, or `None` on the CPU.
    pub fn gpu_name(&self) -> Option<String> {
        match self.backend {
            Backend::Reference | Backend::Cpu(_) => None,
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => Some(crate::gpu::runtime::model_name(&self.device)),
        }
    }

    /// Starts to time the ops of the models that are loaded from now on, and returns the
    /// instruction set in use and the running totals.
    ///
    /// Only the CPU backend is timed, and any other gives `None`. A call to a GPU returns before
    /// its work has ended, so its time would mean nothing.
    pub fn start_timing(&mut self) -> Option<(Isa, Arc<OpTimings>)> {
        let Backend::Cpu(settings) = self.backend else {
            return None;
        };
        let timings = Arc::new(OpTimings::default());
        self.timings = Some(Arc::clone(&timings));
        Some((settings.isa, timings))
    }

    /// If timing is on, returns a guard that counts the time towards `op` until it is dropped.
    fn start_timer(&self, op: TimedOp) -> Option<OpTimer<'_>> {
        self.timings.as_ref().map(|timings| timings.start(op))
    }

    /// An `f32` tensor on this device, from values in row-major order.
    pub fn tensor<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        upload(values, shape, &self.device)
    }

    /// The index of the NVIDIA GPU that these ops run on, if they do.
    #[cfg(feature = "cuda")]
    pub(crate) fn cuda_index(&self) -> Option<usize> {
        crate::gpu::cuda::index_of(&self.device)
    }
}

/// Whether none of `inputs` is under autodiff, so that a kernel without a backward pass may run.
#[cfg(feature = "gpu")]
fn is_inference<'a, const D: usize>(inputs: impl IntoIterator<Item = &'a Tensor<D>>) -> bool {
    !inputs.into_iter().any(Tensor::is_autodiff)
}

/// CUDA would pad the rows of a matrix, which every kernel of ours would first have to undo. So the
/// values go up as a vector.
fn upload<const D: usize>(values: Vec<f32>, shape: [usize; D], device: &Device) -> Tensor<D> {
    let count = values.len();
    Tensor::<1>::from_data(TensorData::new(values, [count]), device).reshape(shape)
}
