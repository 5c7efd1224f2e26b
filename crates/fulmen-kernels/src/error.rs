//! The ways in which a device can be unavailable, or fail while it runs.

use std::error::Error;

use crate::device::DeviceName;

/// The phrases, in lower case, by which CubeCL and the drivers report a failed allocation.
const OUT_OF_MEMORY_PHRASES: [&str; 3] =
    ["out of memory", "out of device memory", "can't allocate"];
/// How many words of CubeCL's report an error message quotes.
const MAX_REPORT_WORDS: usize = 100;

/// Why a device cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum DeviceError {
    /// The binary was built without this Cargo feature.
    #[error("this build has no {0} support; build it with `--features {0}`")]
    NotBuilt(&'static str),
    #[error(
        "device {name} was not found (this machine has {found} of that kind); check the driver"
    )]
    NotFound { name: DeviceName, found: usize },
    /// The driver, a library or the headers of CUDA are missing or unsuitable.
    #[error("CUDA cannot be used: {0}")]
    CudaRequirementUnmet(Box<dyn Error + Send + Sync>),
    #[error(
        "CUDA cannot be used: cuBLASLt does not start ({0}); check the GPU's free memory in \
         `nvidia-smi`"
    )]
    CublasLtStart(Box<dyn Error + Send + Sync>),
    #[error("the GPU ran out of memory; shorten the input")]
    OutOfMemory,
    /// Work on the GPU failed, with this report from CubeCL or from one of NVIDIA's libraries.
    #[error("the GPU failed ({0}); run `fulmen doctor`")]
    Failed(String),
    /// The GPU had a fault from which a process cannot recover.
    #[error(
        "GPU {index} has had a fault ({cause}) and cannot be used again by this process; start it \
         again, and if that recurs, check `nvidia-smi` and run `fulmen doctor`"
    )]
    Lost { index: usize, cause: String },
    #[error("the file that FULMEN_KERNEL_TIMES names cannot be written: {0}")]
    KernelTimes(std::io::Error),
}

impl DeviceError {
    /// Classifies a failure that CubeCL reported. CubeCL gives only text, which may hold a chain of
    /// causes and backtraces.
    pub(crate) fn from_report(report: &str) -> Self {
        let lowercase = report.to_lowercase();
        if OUT_OF_MEMORY_PHRASES
            .iter()
            .any(|phrase| lowercase.contains(phrase))
        {
            return Self::OutOfMemory;
        }
        // The report lists every kernel that was skipped because of the failure, and only then
        // gives the cause.
        let words: Vec<&str> = report
            .lines()
            .filter(|line| !line.trim_start().starts_with("skipped `"))
            .flat_map(str::split_whitespace)
            .take(MAX_REPORT_WORDS)
            .collect();
        Self::Failed(words.join(" "))
    }
}
