//! How CubeCL is set up, and what it says of a device.

use burn::tensor::{DType, Device};
use cubecl::config::streaming::StreamPolicy;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use super::Buffer;

/// Call it before a device is touched.
pub fn configure() {
    let mut config = CubeClRuntimeConfig::default().override_from_env();
    // Each stream has a pool of memory, and passes run on whichever thread is free.
    config.streaming.policy = StreamPolicy::Single;
    #[cfg(feature = "cuda")]
    {
        use cubecl::config::cache::CacheConfig;

        let folder = std::env::var_os("FULMEN_KERNEL_CACHE").filter(|folder| !folder.is_empty());
        config.environment.path =
            folder.map_or(CacheConfig::Global, |folder| CacheConfig::Directory(folder.into()));
        (config.environment.name, config.compilation.cache) = ("fulmen".into(), true);
    }
    CubeClRuntimeConfig::try_set(config);
}

/// Whether its tensor cores multiply `bf16`.
pub fn multiplies_bf16(device: &Device) -> bool {
    let bf16 = burn::backend::cubecl::dtype_to_storage_type(DType::BF16);
    Buffer::of_words([], device).client().features().matmul.cmma.iter().any(|shape| shape.a_type == bf16)
}

/// The maker's name for it.
pub fn model_name(device: &Device) -> String {
    Buffer::of_words([], device).client().properties().identity.name.clone()
}
