//! What a machine needs to run CUDA kernels. CubeCL panics where any of it is missing, so it is looked for first.
#![allow(unsafe_code, reason = "NVIDIA's libraries are loaded and asked through their C interface")]

use burn::tensor::{Device, DeviceType};
use cudarc::driver::{self, CudaContext};
use cudarc::nvrtc;

use super::Buffer;
use crate::Requirement;

/// The headers that CubeCL's kernels include, directly or not.
const HEADERS: [&str; 4] = ["cuda_runtime.h", "cuda_bf16.h", "crt/mma.h", "cuda/barrier"];
/// As NVIDIA counts: 1000 for a major version, and 10 for a minor one.
const OLDEST_DRIVER: i32 = 12_000;

fn spelled(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn driver_version() -> Result<i32, String> {
    // SAFETY: this only loads the library, whose initializers ask nothing of the caller.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(
            "libcuda.so was not found; install NVIDIA's driver, or start the container with --gpus all"
                .into(),
        );
    }
    let mut version = 0;
    // SAFETY: the library is present, and the pointer is to a live integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut version) };
    match version {
        OLDEST_DRIVER.. => Ok(version),
        _ => Err(format!("the driver is for CUDA {}; install one for 12.8 or later", spelled(version))),
    }
}

fn nvrtc_version(driver: Option<i32>) -> Result<i32, String> {
    // SAFETY: as for the driver.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err("libnvrtc.so was not found; install the CUDA toolkit, and add its lib64 folder to LD_LIBRARY_PATH".into());
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is present, and the pointers are to live integers.
    unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    let version = major * 1000 + minor * 10;
    match driver.filter(|&driver| driver < version) {
        Some(driver) => Err(format!(
            "a driver for CUDA {} cannot load what NVRTC {} compiles; update the driver, or use an older toolkit",
            spelled(driver),
            spelled(version)
        )),
        None => Ok(version),
    }
}

fn headers() -> Result<String, String> {
    const FIX: &str = "install the CUDA toolkit, and set CUDA_PATH to its folder";
    let folder = cubecl::cuda::install::cuda_path()
        .ok_or(format!("no CUDA headers were found; {FIX}"))?
        .join("include");
    let is_absent = |name: &&str| !folder.join(name).exists() && !folder.join("cccl").join(name).exists();
    match HEADERS.into_iter().find(is_absent) {
        Some(name) => Err(format!("{name} is not in {}; {FIX}", folder.display())),
        None => Ok(folder.display().to_string()),
    }
}

fn gpus() -> Result<String, String> {
    const FIX: &str = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES";
    match CudaContext::device_count() {
        Ok(0) => Err(format!("the driver sees no GPU; {FIX}")),
        Ok(count) => Ok(count.to_string()),
        Err(error) => Err(format!("the driver does not start ({:?}); {FIX}", error.0)),
    }
}

/// Nothing depends on it. It is looked for under the name that only the development package has.
fn nccl() -> &'static str {
    // SAFETY: as for the driver.
    match unsafe { cudarc::nccl::sys::is_culib_present() } {
        true => "found",
        false => "no libnccl.so, so gradients are summed through the host; install libnccl-dev",
    }
}

/// In the order in which to put them right.
pub fn requirements() -> Vec<Requirement> {
    let driver = driver_version();
    let is_several = driver.is_ok() && CudaContext::device_count().is_ok_and(|count| count > 1);
    let outcomes = [
        ("driver", Some(driver.clone().map(|version| format!("for CUDA {}", spelled(version))))),
        ("GPUs", driver.is_ok().then(gpus)),
        ("NVRTC", Some(nvrtc_version(driver.ok()).map(spelled))),
        ("headers", Some(headers())),
        ("NCCL", is_several.then(|| Ok(nccl().into()))),
    ];
    outcomes.into_iter().filter_map(|(name, outcome)| Some(Requirement { name, outcome: outcome? })).collect()
}

/// What is not in use on that GPU, once this process has started on it.
pub fn free_bytes(index: usize) -> Option<u64> {
    Some(CudaContext::new(index).ok()?.mem_get_info().ok()?.0 as u64)
}

/// Whether these are several different GPUs that NCCL joins.
pub fn can_reduce(devices: &[Device]) -> bool {
    let all = Device::enumerate(DeviceType::Cuda).into_vec();
    let count = all.iter().filter(|gpu| devices.contains(gpu)).count();
    count > 1 && count == devices.len() && Buffer::of_words([], &devices[0]).client().has_device_transport()
}
