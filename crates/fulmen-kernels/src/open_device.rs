//! Opening a device by its name, which also chooses the backend and its settings.

use burn::tensor::Device;
#[cfg(feature = "gpu")]
use burn::tensor::DeviceType;
use fulmen_simd::Isa;

#[cfg(feature = "gpu")]
use crate::backend::GpuBackend;
use crate::device::{DeviceName, DeviceRequirement};
use crate::error::DeviceError;
use crate::ops::Ops;

impl DeviceName {
    /// The first NVIDIA GPU if it can be opened, and otherwise the CPU.
    ///
    /// When a build with CUDA support falls back to the CPU, the error says why.
    pub fn best() -> (Self, Option<DeviceError>) {
        match Self::Cuda(0).open() {
            Ok(_) => (Self::Cuda(0), None),
            Err(error) if cfg!(feature = "cuda") => (Self::Cpu, Some(error)),
            Err(_) => (Self::Cpu, None),
        }
    }

    /// What CUDA needs of this machine. The list is empty in a build without CUDA.
    pub fn cuda_requirements() -> Vec<DeviceRequirement> {
        #[cfg(feature = "cuda")]
        return crate::gpu::cuda::requirements::list();
        #[cfg(not(feature = "cuda"))]
        Vec::new()
    }

    /// The number of NVIDIA GPUs that this process can use. Counting them opens none.
    pub fn cuda_count() -> usize {
        #[cfg(feature = "cuda")]
        if crate::gpu::cuda::requirements::check().is_ok()
            && crate::gpu::runtime::configure().is_ok()
        {
            return Device::enumerate(DeviceType::Cuda).into_vec().len();
        }
        0
    }

    /// The UUID of an NVIDIA GPU that has been opened, or `None` for any other device. Unlike the
    /// index, it is the same in every process.
    pub fn uuid(self) -> Option<[u8; 16]> {
        #[cfg(feature = "cuda")]
        return crate::gpu::cuda::uuid(self.cuda_index()?);
        #[cfg(not(feature = "cuda"))]
        None
    }

    /// The free memory of an NVIDIA GPU that has been opened, or `None` for any other device.
    pub fn free_bytes(self) -> Option<u64> {
        #[cfg(feature = "cuda")]
        return crate::gpu::cuda::memory::free_bytes(self.cuda_index()?);
        #[cfg(not(feature = "cuda"))]
        None
    }

    /// Opens this device, and returns the handle that runs ops on it.
    pub fn open(self) -> Result<Ops, DeviceError> {
        match self {
            Self::Cpu if Isa::best().has_fast_int16_gemm() => Ok(Ops::cpu_int16(Isa::best())),
            Self::Cpu | Self::CpuExact => Ok(Ops::cpu(Isa::best())),
            Self::CpuPlain => Ok(Ops::reference(Device::flex())),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) | Self::CudaExact(index) => self.open_cuda(index),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) | Self::CudaExact(_) => Err(DeviceError::NotBuilt("cuda")),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => {
                let device = self.find_gpu(DeviceType::Wgpu, 0)?;
                Ok(Ops::gpu(device, GpuBackend::EXACT))
            }
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(DeviceError::NotBuilt("wgpu")),
        }
    }

    #[cfg(feature = "cuda")]
    fn open_cuda(self, index: usize) -> Result<Ops, DeviceError> {
        use crate::gpu::cuda::{CudaQueue, memory, requirements};
        use crate::gpu::runtime;

        requirements::check().map_err(|unmet| DeviceError::CudaRequirementUnmet(unmet.into()))?;
        let device = self.find_gpu(DeviceType::Cuda, index)?;
        let uses_bf16 = runtime::has_bf16_tensor_cores(&device) && matches!(self, Self::Cuda(_));
        // A GPU whose driver has no memory pool still works, only more slowly on long prompts.
        _ = memory::keep_freed_memory(index);
        if !uses_bf16 {
            return Ok(Ops::gpu(device, GpuBackend::EXACT));
        }
        requirements::cublaslt()
            .map_err(|unmet| DeviceError::CudaRequirementUnmet(unmet.into()))?;
        let queue = CudaQueue::open(index, &device)
            .map_err(|error| DeviceError::CublasLtStart(error.into()))?;
        requirements::nvrtc_suits(queue.architecture())
            .map_err(|unmet| DeviceError::CudaRequirementUnmet(unmet.into()))?;
        let settings = GpuBackend {
            matmul_dtype: crate::MatmulDType::Bf16,
            has_fp8_tensor_cores: queue.has_fp8_tensor_cores(),
            fuses_ops: true,
            unpacks_at_load: false,
        };
        Ok(Ops::gpu(device, settings).with_queue(queue))
    }

    /// Looks a GPU up in the list of those that exist. Constructing a Burn device by its index
    /// would succeed even if the GPU is absent, and the first op would then panic.
    #[cfg(feature = "gpu")]
    fn find_gpu(self, kind: DeviceType, index: usize) -> Result<Device, DeviceError> {
        crate::gpu::runtime::configure()?;
        let devices = Device::enumerate(kind).into_vec();
        devices.get(index).cloned().ok_or(DeviceError::NotFound {
            name: self,
            found: devices.len(),
        })
    }
}
