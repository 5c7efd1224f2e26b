//! Choosing where the ops run.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

use crate::{Isa, Ops};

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
}

impl DeviceError {
    /// CubeCL gives only text, which may hold a chain of causes and backtraces.
    pub(crate) fn of_failure(report: &str) -> Self {
        let text = report.to_lowercase();
        if ["out of memory", "out of device memory", "can't allocate"].iter().any(|sign| text.contains(sign))
        {
            return Self::OutOfMemory;
        }
        // The cause comes after a line for each kernel that it kept from running.
        let causes = report.lines().filter(|line| !line.trim_start().starts_with("skipped `"));
        Self::Failed(Vec::from_iter(causes.flat_map(str::split_whitespace).take(100)).join(" "))
    }
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (kind, index) = name.split_once(':').map_or((name, Ok(0)), |(kind, index)| (kind, index.parse()));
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
                    ["cpu", "cpu-exact", "cpu-plain", "cuda", "cuda-exact", "wgpu"],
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
        return crate::gpu::cuda::requirements();
        #[cfg(not(feature = "cuda"))]
        Vec::new()
    }

    /// The memory that is free on an NVIDIA GPU that has been opened.
    pub fn free_bytes(self) -> Option<u64> {
        #[cfg(feature = "cuda")]
        return crate::gpu::cuda::free_bytes(self.cuda_index()?);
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
            Self::Cuda(index) | Self::CudaExact(index) => {
                Self::cuda_requirements()
                    .into_iter()
                    .try_for_each(|needed| needed.outcome.map(drop))
                    .map_err(DeviceError::Unusable)?;
                self.gpu(burn::tensor::DeviceType::Cuda, index)
            }
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) | Self::CudaExact(_) => Err(DeviceError::NotBuilt("cuda")),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => self.gpu(burn::tensor::DeviceType::Wgpu, 0),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(DeviceError::NotBuilt("wgpu")),
        }
    }

    // Naming a device that is absent succeeds, and the first op on it panics. Listing them is safe.
    #[cfg(feature = "gpu")]
    fn gpu(self, kind: burn::tensor::DeviceType, index: usize) -> Result<Ops, DeviceError> {
        use crate::gpu::runtime;

        runtime::configure();
        let devices = Device::enumerate(kind).into_vec();
        let device = devices.get(index).ok_or(DeviceError::NotFound { name: self, found: devices.len() })?;
        let rounds = runtime::multiplies_bf16(device) && matches!(self, Self::Cuda(_));
        Ok(Ops::gpu(device.clone(), rounds.then_some(burn::tensor::DType::BF16)))
    }
}
