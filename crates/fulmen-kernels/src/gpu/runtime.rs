//! Configures CubeCL, and queries a device's properties through it.

use burn::tensor::Device;
use cubecl::config::streaming::StreamPolicy;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use super::buffer::GpuBuffer;
use super::kernel_times;
use crate::DeviceError;

/// Sets CubeCL's global configuration. This must be called before any device is used.
pub fn configure() -> Result<(), DeviceError> {
    let mut config = CubeClRuntimeConfig::default().override_from_env();
    // Forward passes run on whichever thread is free. With a stream for each thread, each would
    // also have its own memory pool.
    config.streaming.policy = StreamPolicy::Single;
    #[cfg(feature = "cuda")]
    {
        // A synchronous free waits for all work on the device, and a long prompt frees large
        // buffers in every layer.
        config.memory.cuda.allocator = cubecl::config::memory::CudaAllocator::Async;
        config.compilation.cache = true;
        config.environment.path = kernel_cache();
        config.environment.name = cache_name();
    }
    CubeClRuntimeConfig::try_set(config);
    kernel_times::start().map_err(DeviceError::KernelTimes)
}

/// The name of this process's part of the cache of kernels. Machines with different drivers may
/// share a cache, and an older driver cannot load a newer NVRTC's code, so each version of NVRTC
/// has its own part.
#[cfg(feature = "cuda")]
pub fn cache_name() -> String {
    let nvrtc = super::cuda::requirements::nvrtc_version().unwrap_or_default();
    format!("fulmen-nvrtc-{}-{}", nvrtc.major, nvrtc.minor)
}

/// Where compiled kernels are cached on disk.
#[cfg(feature = "cuda")]
pub fn kernel_cache() -> cubecl::config::cache::CacheConfig {
    use cubecl::config::cache::CacheConfig;

    match std::env::var_os("FULMEN_KERNEL_CACHE") {
        Some(folder) if !folder.is_empty() => CacheConfig::Directory(folder.into()),
        _ => CacheConfig::Global,
    }
}

/// Whether the device has tensor cores that multiply `bf16`.
#[cfg(feature = "cuda")]
pub fn has_bf16_tensor_cores(device: &Device) -> bool {
    let bf16 = burn::backend::cubecl::dtype_to_storage_type(burn::tensor::DType::BF16);
    // CMMA, cooperative matrix multiply-accumulate, is CubeCL's name for tensor-core instructions.
    minimal_buffer(device)
        .client()
        .features()
        .matmul
        .cmma
        .iter()
        .any(|shape| shape.a_type == bf16)
}

/// The vendor's name for the device.
pub fn model_name(device: &Device) -> String {
    minimal_buffer(device)
        .client()
        .properties()
        .identity
        .name
        .clone()
}

/// A minimal buffer, which serves only to reach CubeCL's client for the device.
fn minimal_buffer(device: &Device) -> GpuBuffer {
    GpuBuffer::from_words([], device)
}
