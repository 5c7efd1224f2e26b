//! What a machine needs to run CUDA kernels. CubeCL panics where any of it is missing, so it is looked for first.

use std::fmt;
use std::sync::OnceLock;

use cudarc::driver::CudaContext;
use cudarc::{cublaslt, driver, nvrtc};

use super::installation::{self, HEADER, MAJOR_VERSIONS};
use super::nccl;
use crate::Requirement;

const OLDEST_DRIVER: Version = Version {
    major: 12,
    minor: 0,
};

/// A version of CUDA.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Version {
    pub major: i32,
    pub minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// A requirement that is not met, with its fix.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unmet {
    #[error(
        "libcuda.so was not found; install NVIDIA's driver, or start the container with --gpus all"
    )]
    NoDriver,
    #[error("the driver is for CUDA {0}; install one for CUDA 12 or 13")]
    OldDriver(Version),
    #[error("the driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoGpu,
    #[error("the driver does not start ({0:?}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    DriverFails(driver::sys::CUresult),
    #[error("lib{0}.so of CUDA 12 or 13 was not found; {fix}", fix = how_to_install())]
    NoLibrary(&'static str),
    #[error(
        "a driver for CUDA {driver} cannot load what NVRTC {nvrtc} compiles; update the driver, or {}",
        how_to_install()
    )]
    NewerNvrtc { driver: Version, nvrtc: Version },
    #[error(
        "NVRTC {loaded} on the system's library path hides NVRTC {wanted}; put the folder of {path} first in LD_LIBRARY_PATH"
    )]
    HiddenNvrtc {
        loaded: Version,
        wanted: Version,
        path: String,
    },
    #[error("no CUDA headers were found; {}", how_to_install())]
    NoHeaders,
    #[error("{HEADER} is not in {0}; {fix}", fix = how_to_install())]
    MissingHeader(String),
}

/// NVRTC may be no newer than the driver, so the advice names the driver's version.
fn how_to_install() -> String {
    let version = driver_version().unwrap_or(Version {
        major: 12,
        minor: 8,
    });
    format!(
        "install NVIDIA's wheels with `pip install 'cuda-toolkit[cublas,cudart,nvrtc]<={version}.99'`, or install a CUDA toolkit \
         no newer than {version} and set CUDA_PATH to its folder"
    )
}

/// The newest version of CUDA that the driver supports.
pub fn driver_version() -> Result<Version, Unmet> {
    // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(Unmet::NoDriver);
    }
    let mut number = 0;
    // SAFETY: the library is present, and the pointer is to a live integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut number) };
    // NVIDIA counts 1000 for a major version, and 10 for a minor one.
    let version = Version {
        major: number / 1000,
        minor: number % 1000 / 10,
    };
    if version < OLDEST_DRIVER {
        Err(Unmet::OldDriver(version))
    } else {
        Ok(version)
    }
}

fn gpu_count() -> Result<i32, Unmet> {
    driver_version()?;
    match CudaContext::device_count() {
        Ok(0) => Err(Unmet::NoGpu),
        Ok(count) => Ok(count),
        Err(error) => Err(Unmet::DriverFails(error.0)),
    }
}

/// The version of the NVRTC that CubeCL will compile with.
pub fn nvrtc_version() -> Result<Version, Unmet> {
    static OUTCOME: OnceLock<Result<Version, Unmet>> = OnceLock::new();
    let load = || {
        let (library, wanted) = installation::chosen()
            .nvrtc()
            .ok_or(Unmet::NoLibrary("nvrtc"))?;
        let path = library.path.display().to_string();
        // NVRTC asks for this by name when it first compiles, and some versions do not look in their own folder.
        library.keep_neighbour(&format!("libnvrtc-builtins.so.{wanted}"));
        library.keep();
        // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
        if !unsafe { nvrtc::sys::is_culib_present() } {
            return Err(Unmet::NoLibrary("nvrtc"));
        }
        // cudarc tries the name without a version first, so it may have loaded another copy.
        let mut loaded = Version::default();
        // SAFETY: the library is present, and the pointers are to live integers.
        unsafe { nvrtc::sys::nvrtcVersion(&mut loaded.major, &mut loaded.minor) };
        match driver_version() {
            Ok(driver) if wanted > driver => Err(Unmet::NewerNvrtc {
                driver,
                nvrtc: wanted,
            }),
            Ok(driver) if loaded > driver || loaded.major != wanted.major => {
                Err(Unmet::HiddenNvrtc {
                    loaded,
                    wanted,
                    path,
                })
            }
            _ => Ok(loaded),
        }
    };
    OUTCOME.get_or_init(load).clone()
}

/// The folder of the headers that CubeCL will include.
fn headers() -> Result<String, Unmet> {
    static OUTCOME: OnceLock<Result<String, Unmet>> = OnceLock::new();
    let find = || {
        let installation = installation::chosen();
        let folder = installation
            .header_folder()
            .ok_or(Unmet::NoHeaders)?
            .display()
            .to_string();
        if !installation.has_headers() {
            return Err(Unmet::MissingHeader(folder));
        }
        installation.show_headers_to_cubecl();
        Ok(folder)
    };
    OUTCOME.get_or_init(find).clone()
}

/// The version of cuBLASLt, which only products in `bf16` need.
pub fn cublaslt() -> Result<String, Unmet> {
    static OUTCOME: OnceLock<Result<String, Unmet>> = OnceLock::new();
    let load = || {
        // A library of CUDA 13 does not start on a driver for CUDA 12.
        let newest = driver_version().map_or(u32::MAX, |driver| driver.major as u32);
        let majors = Vec::from_iter(MAJOR_VERSIONS.into_iter().filter(|&major| major <= newest));
        installation::chosen()
            .open_library("cublasLt", &majors)
            .ok_or(Unmet::NoLibrary("cublasLt"))?
            .keep();
        // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
        if !unsafe { cublaslt::sys::is_culib_present() } {
            return Err(Unmet::NoLibrary("cublasLt"));
        }
        // SAFETY: the library is present, and the function takes nothing.
        let number = unsafe { cublaslt::sys::cublasLtGetVersion() };
        Ok(format!(
            "{}.{}.{}",
            number / 10_000,
            number / 100 % 100,
            number % 100
        ))
    };
    OUTCOME.get_or_init(load).clone()
}

/// Loads what every use of a GPU needs, or gives the first problem to put right.
pub fn check() -> Result<(), Unmet> {
    driver_version()?;
    // The headers may change the environment, so they come before the driver starts its threads.
    let headers = headers();
    gpu_count()?;
    nvrtc_version()?;
    headers.map(drop)
}

/// Each requirement with what was found, in the order in which to put them right.
pub fn list() -> Vec<Requirement> {
    let requirement = |name, outcome: Result<String, Unmet>| Requirement {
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
        let found = match nccl::is_installed() {
            true => "found",
            false => "no libnccl.so.2, so gradients are summed through the host",
        };
        all.push(requirement("NCCL", Ok(found.into())));
    }
    all
}
