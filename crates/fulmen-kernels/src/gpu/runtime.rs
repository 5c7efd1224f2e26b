//! How CubeCL is set up, and what it says of a device.

use burn::tensor::{DType, Device};
use cubecl::config::streaming::StreamPolicy;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use super::{Buffer, kernel_times};
use crate::DeviceError;

/// Call it before a device is touched.
pub fn configure() -> Result<(), DeviceError> {
    let mut config = CubeClRuntimeConfig::default().override_from_env();
    // Each stream has a pool of memory, and passes run on whichever thread is free.
    config.streaming.policy = StreamPolicy::Single;
    #[cfg(feature = "cuda")]
    {
        // A synchronous release waits for all work on the device, and a long prompt releases large buffers in every layer.
        config.memory.cuda.allocator = cubecl::config::memory::CudaAllocator::Async;
        config.compilation.cache = true;
        config.environment.path = kernel_cache();
        // Machines with different drivers may share a cache, and an older driver cannot load a newer NVRTC's code.
        let nvrtc = super::cuda::requirements::nvrtc_version().unwrap_or_default();
        config.environment.name = format!("fulmen-nvrtc-{}-{}", nvrtc.major, nvrtc.minor);
    }
    CubeClRuntimeConfig::try_set(config);
    kernel_times::start().map_err(DeviceError::KernelTimes)
}

/// Where compiled kernels are kept.
#[cfg(feature = "cuda")]
fn kernel_cache() -> cubecl::config::cache::CacheConfig {
    use cubecl::config::cache::CacheConfig;

    match std::env::var_os("FULMEN_KERNEL_CACHE") {
        Some(folder) if !folder.is_empty() => CacheConfig::Directory(folder.into()),
        _ => CacheConfig::Global,
    }
}

/// Whether its tensor cores multiply `bf16`.
pub fn multiplies_bf16(device: &Device) -> bool {
    let bf16 = burn::backend::cubecl::dtype_to_storage_type(DType::BF16);
    Buffer::of_words([], device)
        .client()
        .features()
        .matmul
        .cmma
        .iter()
        .any(|shape| shape.a_type == bf16)
}

/// The maker's name for it.
pub fn model_name(device: &Device) -> String {
    Buffer::of_words([], device)
        .client()
        .properties()
        .identity
        .name
        .clone()
}
