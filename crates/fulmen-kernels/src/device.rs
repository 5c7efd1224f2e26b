//! The names of devices, as `--device` takes them, and what devices require and allow.

use std::fmt;
use std::str::FromStr;

use fulmen_formats::did_you_mean;

/// The most elements that one tensor on a GPU may have. Kernels index with 32 bits, and the margin
/// below 2³² is for the spare threads at the end of a launch grid.
pub const MAX_GPU_VALUES: usize = (1 << 32) - (1 << 24);

/// The device names without an index, from which a misspelled name gets a suggestion.
const KNOWN_NAMES: [&str; 6] = [
    "cpu",
    "cpu-exact",
    "cpu-plain",
    "cuda",
    "cuda-exact",
    "wgpu",
];

/// A value of `--device`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DeviceName {
    /// The CPU backend, with the int16 GEMM for quantized weights where that is faster.
    Cpu,
    /// The CPU backend, in `f32` throughout.
    CpuExact,
    /// The reference backend, on the CPU.
    CpuPlain,
    /// An NVIDIA GPU, by index. Linear layers run in `bf16` if its tensor cores support that.
    Cuda(usize),
    /// An NVIDIA GPU, by index, in `f32` throughout.
    CudaExact(usize),
    /// The default WebGPU adapter, in `f32`.
    Wgpu,
}

impl DeviceName {
    /// The index of the GPU, if this names an NVIDIA GPU.
    pub fn cuda_index(self) -> Option<usize> {
        match self {
            Self::Cuda(index) | Self::CudaExact(index) => Some(index),
            _ => None,
        }
    }

    /// The name without a GPU's index, such as `cuda`.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::CpuExact => "cpu-exact",
            Self::CpuPlain => "cpu-plain",
            Self::Cuda(_) => "cuda",
            Self::CudaExact(_) => "cuda-exact",
            Self::Wgpu => "wgpu",
        }
    }

    /// The same kind of device on the NVIDIA GPU with this index. Other devices stay as they are.
    pub fn with_cuda_index(self, index: usize) -> Self {
        match self {
            Self::Cuda(_) => Self::Cuda(index),
            Self::CudaExact(_) => Self::CudaExact(index),
            other => other,
        }
    }
}

/// A text that names no device.
#[derive(Debug, thiserror::Error)]
#[error(
    "no such device{}; use cpu, cpu-exact, cpu-plain, cuda[:N], cuda-exact[:N] or wgpu",
    did_you_mean(&self.name, KNOWN_NAMES)
)]
pub struct ParseDeviceError {
    name: String,
}

impl FromStr for DeviceName {
    type Err = ParseDeviceError;

    fn from_str(name: &str) -> Result<Self, ParseDeviceError> {
        let unknown = || ParseDeviceError {
            name: name.to_owned(),
        };
        if let Some((kind, index)) = name.split_once(':') {
            return match (kind, index.parse::<usize>()) {
                ("cuda", Ok(index)) => Ok(Self::Cuda(index)),
                ("cuda-exact", Ok(index)) => Ok(Self::CudaExact(index)),
                _ => Err(unknown()),
            };
        }
        match name {
            "cpu" => Ok(Self::Cpu),
            "cpu-exact" => Ok(Self::CpuExact),
            "cpu-plain" => Ok(Self::CpuPlain),
            "cuda" => Ok(Self::Cuda(0)),
            "cuda-exact" => Ok(Self::CudaExact(0)),
            "wgpu" => Ok(Self::Wgpu),
            _ => Err(unknown()),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cuda_index() {
            Some(index) => write!(formatter, "{}:{index}", self.kind()),
            None => formatter.write_str(self.kind()),
        }
    }
}

/// One line of `doctor`'s report: something that a kind of device needs, such as a driver.
#[derive(Clone, Debug)]
pub struct DeviceRequirement {
    /// What is needed.
    pub name: &'static str,
    /// The text to show: what was found, or else the problem and its fix.
    pub outcome: Result<String, String>,
}
