//! Choosing where the ops run.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

use crate::{Isa, Ops};

/// The most values in one tensor on a GPU. The kernels' indices have 32 bits, and a grid may have spare threads.
pub const MAX_GPU_VALUES: usize = (1 << 32) - (1 << 24);

/// A value of `--device`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DeviceName {
    /// The CPU, with the tuned kernels.
    Cpu,
    /// The same, but nothing is rounded to 16 bits.
    CpuExact,
    /// The CPU, with the plain Burn ops.
    CpuPlain,
    /// An NVIDIA GPU, by index. Its linear layers are multiplied in `bf16` if it has that.
    Cuda(usize),
    /// The same in `f32` throughout.
    CudaExact(usize),
    /// The default WebGPU adapter, in `f32`.
    Wgpu,
}

/// Something that a kind of device needs.
#[derive(Clone, Debug)]
pub struct Requirement {
    /// What is needed.
    pub name: &'static str,
    /// What was found, or else the problem and its fix.
    pub outcome: Result<String, String>,
}

/// Why a device cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DeviceError {
    #[error("this build has no {0} support; build it with `--features {0}`, or pass --device cpu")]
    NotBuilt(&'static str),
    #[error(
        "device {name} was not found (this machine has {found} of that kind); check the driver, or pass --device cpu"
    )]
    NotFound { name: DeviceName, found: usize },
    #[error("CUDA cannot be used: {0}")]
    Unusable(String),
    #[error("the GPU ran out of memory; shorten the input, or lower --context or --pass-tokens")]
    OutOfMemory,
    #[error("the GPU failed ({0}); run `fulmen doctor`")]
    Failed(String),
    #[error(
        "GPU {index} has had a fault ({cause}) and cannot be used again by this process; start it again, and if that \
         recurs, check `nvidia-smi` and run `fulmen doctor`"
    )]
    Lost { index: usize, cause: String },
    #[error("the file that FULMEN_KERNEL_TIMES names cannot be written: {0}")]
    KernelTimes(std::io::Error),
}

impl DeviceError {
    /// The fault that has made this device unusable until the process ends, if there is one. It waits for the device.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(crate) fn permanent(device: &Device) -> Option<Self> {
        #[cfg(feature = "cuda")]
        if let Some(index) = crate::gpu::cuda::index_of(device) {
            return crate::gpu::cuda::permanent_fault(index)
                .map(|cause| Self::Lost { index, cause });
        }
        None
    }

    /// CubeCL gives only text, which may hold a chain of causes and backtraces.
    pub(crate) fn of_failure(report: &str) -> Self {
        let text = report.to_lowercase();
        if ["out of memory", "out of device memory", "can't allocate"]
            .iter()
            .any(|sign| text.contains(sign))
        {
            return Self::OutOfMemory;
        }
        // The cause comes after a line for each kernel that it kept from running.
        let causes = report
            .lines()
            .filter(|line| !line.trim_start().starts_with("skipped `"));
        Self::Failed(Vec::from_iter(causes.flat_map(str::split_whitespace).take(100)).join(" "))
    }
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (kind, index) = name
            .split_once(':')
            .map_or((name, Ok(0)), |(kind, index)| (kind, index.parse()));
        match (name, kind, index) {
            ("cpu", ..) => Ok(Self::Cpu),
            ("cpu-exact", ..) => Ok(Self::CpuExact),
            ("cpu-plain", ..) => Ok(Self::CpuPlain),
            ("wgpu", ..) => Ok(Self::Wgpu),
            (_, "cuda", Ok(index)) => Ok(Self::Cuda(index)),
            (_, "cuda-exact", Ok(index)) => Ok(Self::CudaExact(index)),
            _ => {
                let meant = fulmen_formats::did_you_mean(
                    name,
                    [
                        "cpu",
                        "cpu-exact",
                        "cpu-plain",
                        "cuda",
                        "cuda-exact",
                        "wgpu",
                    ],
                );
                Err(format!(
                    "no such device{meant}; use cpu, cpu-exact, cpu-plain, cuda[:N], cuda-exact[:N] or wgpu"
                ))
            }
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::CpuExact => formatter.write_str("cpu-exact"),
            Self::CpuPlain => formatter.write_str("cpu-plain"),
            Self::Cuda(index) => write!(formatter, "cuda:{index}"),
            Self::CudaExact(index) => write!(formatter, "cuda-exact:{index}"),
            Self::Wgpu => formatter.write_str("wgpu"),
        }
    }
}

impl DeviceName {
    /// The first NVIDIA GPU if this build can use one. Otherwise the CPU, and in a build for CUDA the reason.
    pub fn best() -> (Self, Option<DeviceError>) {
        match Self::Cuda(0).open() {
            Ok(_) => (Self::Cuda(0), None),
            Err(error) => (Self::Cpu, Some(error).filter(|_| cfg!(feature = "cuda"))),
        }
    }

    /// The index of an NVIDIA GPU.
    pub fn cuda_index(self) -> Option<usize> {
        match self {
            Self::Cuda(index) | Self::CudaExact(index) => Some(index),
            _ => None,
        }
    }

    /// What CUDA needs of this machine. It is empty in a build without CUDA.
    pub fn cuda_requirements() -> Vec<Requirement> {
        #[cfg(feature = "cuda")]
        return crate::gpu::cuda::requirements::list();
        #[cfg(not(feature = "cuda"))]
        Vec::new()
    }

    /// The memory that is free on an NVIDIA GPU that has been opened.
    pub fn free_bytes(self) -> Option<u64> {
        #[cfg(feature = "cuda")]
        return crate::gpu::cuda::memory::free_bytes(self.cuda_index()?);
        #[cfg(not(feature = "cuda"))]
        None
    }

    /// The ops on this device.
    pub fn open(self) -> Result<Ops, DeviceError> {
        match self {
            Self::Cpu if Isa::best().gains_by_rounding() => Ok(Ops::rounding(Isa::best())),
            Self::Cpu | Self::CpuExact => Ok(Ops::tuned(Isa::best())),
            Self::CpuPlain => Ok(Ops::plain(Device::flex())),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) | Self::CudaExact(index) => self.open_cuda(index),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) | Self::CudaExact(_) => Err(DeviceError::NotBuilt("cuda")),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(Ops::gpu(
                self.find(burn::tensor::DeviceType::Wgpu, 0)?,
                burn::tensor::DType::F32,
            )),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(DeviceError::NotBuilt("wgpu")),
        }
    }

    #[cfg(feature = "cuda")]
    fn open_cuda(self, index: usize) -> Result<Ops, DeviceError> {
        use burn::tensor::{DType, DeviceType};

        use crate::gpu::cuda::{cublaslt, memory, requirements};
        use crate::gpu::runtime;

        let unusable = |unmet: requirements::Unmet| DeviceError::Unusable(unmet.to_string());
        requirements::check().map_err(unusable)?;
        let device = self.find(DeviceType::Cuda, index)?;
        let uses_bf16 = runtime::multiplies_bf16(&device) && matches!(self, Self::Cuda(_));
        // A GPU without a pool works all the same, only more slowly on long prompts.
        _ = memory::keep_freed_memory(index);
        if !uses_bf16 {
            return Ok(Ops::gpu(device, DType::F32));
        }
        requirements::cublaslt().map_err(unusable)?;
        cublaslt::open(index).map_err(|error| {
            DeviceError::Unusable(format!(
                "cuBLASLt does not start ({error}); check the GPU's free memory in `nvidia-smi`"
            ))
        })?;
        Ok(Ops::gpu(device, DType::BF16))
    }

    // Naming a device that is absent succeeds, and the first op on it panics. Listing them is safe.
    #[cfg(feature = "gpu")]
    fn find(self, kind: burn::tensor::DeviceType, index: usize) -> Result<Device, DeviceError> {
        crate::gpu::runtime::configure()?;
        let devices = Device::enumerate(kind).into_vec();
        devices.get(index).cloned().ok_or(DeviceError::NotFound {
            name: self,
            found: devices.len(),
        })
    }
}
