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
    /// The CPU, with the plain Burn ops that GPUs run.
    CpuPlain,
    /// An NVIDIA GPU, by index.
    Cuda(usize),
    /// The default WebGPU adapter.
    Wgpu,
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
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "cpu" => Ok(Self::Cpu),
            "cpu-exact" => Ok(Self::CpuExact),
            "cpu-plain" => Ok(Self::CpuPlain),
            "cuda" => Ok(Self::Cuda(0)),
            "wgpu" => Ok(Self::Wgpu),
            _ => (name.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| "use cpu, cpu-exact, cpu-plain, cuda, cuda:N or wgpu".into()),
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
            Self::Wgpu => formatter.write_str("wgpu"),
        }
    }
}

impl DeviceName {
    /// The first NVIDIA GPU if this build can use one, and otherwise the CPU.
    pub fn best() -> Self {
        if Self::Cuda(0).open().is_ok() { Self::Cuda(0) } else { Self::Cpu }
    }

    /// The ops on this device.
    pub fn open(self) -> Result<Ops, DeviceError> {
        match self {
            Self::Cpu if Isa::best().gains_by_rounding() => Ok(Ops::rounding(Isa::best())),
            Self::Cpu | Self::CpuExact => Ok(Ops::tuned(Isa::best())),
            Self::CpuPlain => Ok(Ops::plain(Device::flex())),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => self.gpu(burn::tensor::DeviceType::Cuda, index),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => Err(DeviceError::NotBuilt("cuda")),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => self.gpu(burn::tensor::DeviceType::Wgpu, 0),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(DeviceError::NotBuilt("wgpu")),
        }
    }

    // Naming a device that is absent succeeds, and the first op on it panics. Listing them is safe.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    fn gpu(self, kind: burn::tensor::DeviceType, index: usize) -> Result<Ops, DeviceError> {
        let devices = Device::enumerate(kind).into_vec();
        let missing = DeviceError::NotFound { name: self, found: devices.len() };
        devices.into_iter().nth(index).map(Ops::plain).ok_or(missing)
    }
}
