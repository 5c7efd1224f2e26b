//! What a machine needs to run CUDA kernels. CubeCL panics if any of it is missing, so Fulmen
//! checks for it first.
//!
//! NVRTC is NVIDIA's library that compiles kernels at run time.

use std::fmt;
use std::sync::OnceLock;

use cudarc::driver::CudaContext;
use cudarc::{cublaslt, driver, nvrtc};

use super::installation::{self, HEADER, MAJOR_VERSIONS};
use super::nccl;
use crate::DeviceRequirement;

const OLDEST_DRIVER: CudaVersion = CudaVersion {
    major: 12,
    minor: 0,
};

/// A version of CUDA.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct CudaVersion {
    pub major: i32,
    pub minor: i32,
}

impl CudaVersion {
    /// NVIDIA counts 1000 for a major version, and 10 for a minor one.
    pub fn from_number(number: i32) -> Self {
        Self {
            major: number / 1000,
            minor: number % 1000 / 10,
        }
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// A requirement that is not met, with its fix.
#[derive(Clone, Debug, thiserror::Error)]
pub enum UnmetRequirement {
    #[error(
        "libcuda.so was not found; install NVIDIA's driver, or start the container with --gpus all"
    )]
    NoDriver,
    #[error("the driver is for CUDA {0}; install one for CUDA 12 or 13")]
    OldDriver(CudaVersion),
    #[error("the driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoGpu,
    #[error("the driver does not start ({0:?}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    DriverFails(driver::sys::CUresult),
    #[error("lib{0}.so of CUDA 12 or 13 was not found; {fix}", fix = how_to_install())]
    NoLibrary(&'static str),
    #[error(
        "a driver for CUDA {driver} cannot load what NVRTC {nvrtc} compiles; \
         update the driver, or {}",
        how_to_install()
    )]
    NewerNvrtc {
        driver: CudaVersion,
        nvrtc: CudaVersion,
    },
    /// CubeCL would compile with `loaded` instead of `wanted`, whose file is `path`.
    #[error(
        "NVRTC {loaded}, on the library path or already loaded, hides NVRTC {wanted}; set \
         CUDA_PATH to the toolkit of NVRTC {loaded}, or link {path} as libnvrtc.so into a folder \
         that is first in LD_LIBRARY_PATH"
    )]
    HiddenNvrtc {
        loaded: CudaVersion,
        wanted: CudaVersion,
        path: String,
    },
    #[error(
        "NVRTC {nvrtc} cannot compile for this GPU (sm_{architecture}), which needs {needed} or \
         later; {}",
        how_to_install()
    )]
    OldNvrtc {
        nvrtc: CudaVersion,
        needed: CudaVersion,
        architecture: i32,
    },
    #[error("no CUDA headers were found; {}", how_to_install())]
    NoHeaders,
    #[error("{HEADER} is not in {0}; {fix}", fix = how_to_install())]
    MissingHeader(String),
    #[error(
        "the headers in {folder} are of CUDA {headers}, but NVRTC is {nvrtc}; {}",
        how_to_install()
    )]
    MixedVersions {
        folder: String,
        headers: CudaVersion,
        nvrtc: CudaVersion,
    },
}

/// NVRTC may be no newer than the driver, so the advice names the driver's version.
fn how_to_install() -> String {
    // Without a usable driver there is no version to match, and the advice names CUDA 12.8.
    let version = driver_version().unwrap_or(CudaVersion {
        major: 12,
        minor: 8,
    });
    format!(
        "install NVIDIA's wheels with \
         `pip install 'cuda-toolkit[cublas,cudart,nvrtc]<={version}.99'` and leave CUDA_PATH \
         unset, or install a CUDA toolkit no newer than {version} and set CUDA_PATH to its folder"
    )
}

/// The newest version of CUDA that the driver supports.
pub fn driver_version() -> Result<CudaVersion, UnmetRequirement> {
    // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(UnmetRequirement::NoDriver);
    }
    let mut number = 0;
    // SAFETY: the library is present, and the pointer is to a live integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut number) };
    let version = CudaVersion::from_number(number);
    if version < OLDEST_DRIVER {
        Err(UnmetRequirement::OldDriver(version))
    } else {
        Ok(version)
    }
}

fn gpu_count() -> Result<i32, UnmetRequirement> {
    driver_version()?;
    match CudaContext::device_count() {
        Ok(0) => Err(UnmetRequirement::NoGpu),
        Ok(count) => Ok(count),
        Err(error) => Err(UnmetRequirement::DriverFails(error.0)),
    }
}

/// The version of the NVRTC that CubeCL will compile with.
pub fn nvrtc_version() -> Result<CudaVersion, UnmetRequirement> {
    static OUTCOME: OnceLock<Result<CudaVersion, UnmetRequirement>> = OnceLock::new();
    let load = || {
        let (library, wanted) = installation::chosen()
            .nvrtc()
            .ok_or(UnmetRequirement::NoLibrary("nvrtc"))?;
        let path = library.path.display().to_string();
        // NVRTC loads its builtins library by name when it first compiles, and some versions do not
        // look in their own folder.
        library.keep_neighbour(&format!("libnvrtc-builtins.so.{wanted}"));
        library.keep();
        // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
        if !unsafe { nvrtc::sys::is_culib_present() } {
            return Err(UnmetRequirement::NoLibrary("nvrtc"));
        }
        // cudarc tries the name without a version first, so it may have loaded another copy.
        let mut loaded = CudaVersion::default();
        // SAFETY: the library is present, and the pointers are to live integers.
        unsafe { nvrtc::sys::nvrtcVersion(&mut loaded.major, &mut loaded.minor) };
        match driver_version() {
            Ok(driver) if wanted > driver => Err(UnmetRequirement::NewerNvrtc {
                driver,
                nvrtc: wanted,
            }),
            _ if loaded != wanted => Err(UnmetRequirement::HiddenNvrtc {
                loaded,
                wanted,
                path,
            }),
            _ => Ok(loaded),
        }
    };
    OUTCOME.get_or_init(load).clone()
}

/// Checks that NVRTC has the instructions that the fused kernels use on `sm_{architecture}`.
pub fn nvrtc_suits(architecture: i32) -> Result<(), UnmetRequirement> {
    let minor = match architecture {
        // FP8 came to sm_89 in the course of CUDA 12.1, for the compiler and for cuBLASLt.
        89 => 2,
        100.. => 8,
        _ => 0,
    };
    let needed = CudaVersion { major: 12, minor };
    let nvrtc = nvrtc_version()?;
    if nvrtc < needed {
        return Err(UnmetRequirement::OldNvrtc {
            nvrtc,
            needed,
            architecture,
        });
    }
    Ok(())
}

/// The folder of the headers that CubeCL will include.
fn headers() -> Result<String, UnmetRequirement> {
    static OUTCOME: OnceLock<Result<String, UnmetRequirement>> = OnceLock::new();
    let find = || {
        let installation = installation::chosen();
        let folder = installation
            .header_folder()
            .ok_or(UnmetRequirement::NoHeaders)?
            .display()
            .to_string();
        if !installation.has_headers() {
            return Err(UnmetRequirement::MissingHeader(folder));
        }
        if let Some(headers) = installation.header_version()
            && let Ok(nvrtc) = nvrtc_version()
            && headers != nvrtc
        {
            return Err(UnmetRequirement::MixedVersions {
                folder,
                headers,
                nvrtc,
            });
        }
        // Without a driver nothing is compiled, so the environment can stay as it is.
        if driver_version().is_ok() {
            installation.point_cubecl_at_headers();
        }
        Ok(folder)
    };
    OUTCOME.get_or_init(find).clone()
}

/// The version of cuBLASLt, which only matmuls in `bf16` need.
pub fn cublaslt() -> Result<String, UnmetRequirement> {
    static OUTCOME: OnceLock<Result<String, UnmetRequirement>> = OnceLock::new();
    let load = || {
        // A library of CUDA 13 does not start on a driver for CUDA 12.
        let newest = driver_version().map_or(u32::MAX, |driver| driver.major as u32);
        let majors: Vec<u32> = MAJOR_VERSIONS
            .into_iter()
            .filter(|&major| major <= newest)
            .collect();
        installation::chosen()
            .open_library("cublasLt", &majors)
            .ok_or(UnmetRequirement::NoLibrary("cublasLt"))?
            .keep();
        // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
        if !unsafe { cublaslt::sys::is_culib_present() } {
            return Err(UnmetRequirement::NoLibrary("cublasLt"));
        }
        // SAFETY: the library is present, and the function takes nothing.
        let number = unsafe { cublaslt::sys::cublasLtGetVersion() };
        // NVIDIA counts 10,000 for a major version, and 100 for a minor one.
        Ok(format!(
            "{}.{}.{}",
            number / 10_000,
            number / 100 % 100,
            number % 100
        ))
    };
    OUTCOME.get_or_init(load).clone()
}

/// Loads what every use of a GPU needs, or returns the first problem to fix.
pub fn check() -> Result<(), UnmetRequirement> {
    driver_version()?;
    // Finding the headers may change the environment, so it comes before the driver starts its
    // threads.
    let headers = headers();
    gpu_count()?;
    nvrtc_version()?;
    headers.map(drop)
}

/// Each requirement with what was found, in the order in which to fix them.
pub fn list() -> Vec<DeviceRequirement> {
    let requirement = |name, outcome: Result<String, UnmetRequirement>| DeviceRequirement {
        name,
        outcome: outcome.map_err(|unmet| unmet.to_string()),
    };
    let headers = headers();
    let mut all = vec![requirement(
        "driver",
        driver_version().map(|version| format!("for CUDA {version}")),
    )];
    if driver_version().is_ok() {
        all.push(requirement(
            "GPUs",
            gpu_count().map(|count| count.to_string()),
        ));
    }
    all.push(requirement(
        "NVRTC",
        nvrtc_version().map(|version| version.to_string()),
    ));
    all.push(requirement("headers", headers));
    all.push(requirement("cuBLASLt", cublaslt()));
    if gpu_count().is_ok_and(|count| count > 1) {
        // Nothing depends on NCCL, so its absence is no problem.
        let found = if nccl::is_installed() {
            "found"
        } else {
            "no libnccl.so.2, so gradients are summed through the host"
        };
        all.push(requirement("NCCL", Ok(found.into())));
    }
    all
}
