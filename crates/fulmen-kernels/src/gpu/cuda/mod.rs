//! Direct calls into NVIDIA's libraries, and kernels in CUDA C++, beside those that CubeCL compiles
//! and launches.
//!
//! The kernels are in the folder `kernels`, and the functions that launch them in [`launchers`].
//! They and cuBLASLt run on a [`CudaQueue`], which is a second stream with memory of its own. A
//! fused forward pass stays on that queue from its embeddings to its last layer.
#![allow(
    unsafe_code,
    reason = "NVIDIA's libraries are loaded and called through their C interfaces"
)]

mod arena;
mod buffer;
mod compiler;
mod cublaslt;
mod installation;
mod launch;
pub mod launchers;
mod matrix;
pub mod memory;
pub mod nccl;
mod queue;
pub mod requirements;
mod stream;
mod weights;

use burn::tensor::{Device, DeviceType};
// The runtime's server type has no other public name. CubeCL's version is pinned.
use cubecl::__private::Runtime;
use cubecl::cuda::CudaRuntime;
use cubecl::server::ServerError;
use cudarc::driver::CudaContext;

use super::buffer::GpuBuffer;
pub use buffer::CudaBuffer;
pub use matrix::{CudaInput, CudaMatrix, CudaNorm, Element, VECTOR};
pub use queue::CudaQueue;
pub use weights::{CudaLora, CudaWeight, JoinedPart, load_joined};

/// The driver's index of a device, if it is an NVIDIA GPU.
pub fn index_of(device: &Device) -> Option<usize> {
    let device = device.clone().without_autodiff();
    Device::enumerate(DeviceType::Cuda)
        .into_vec()
        .iter()
        .position(|gpu| *gpu == device)
}

/// The UUID of the GPU with this index.
pub fn uuid(index: usize) -> Option<[u8; 16]> {
    let uuid = CudaContext::new(index).ok()?.uuid().ok()?;
    Some(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
}

/// The driver's name for the fault that has made this GPU unusable, if there is one.
///
/// After a fault such as an illegal address or an ECC error, every call fails until the process
/// ends. A lack of memory or a refused launch is reported once, and does not show here.
pub fn permanent_fault(index: usize) -> Option<String> {
    let outcome = CudaContext::new(index).and_then(|context| context.synchronize());
    outcome.err().map(|error| format!("{:?}", error.0))
}

/// A buffer's address on the device. CubeCL neither moves nor reuses that memory while this exists.
struct DevicePointer {
    address: u64,
    _binding: Box<dyn Send>,
}

// SAFETY: the binding is only ever dropped, so a shared reference reaches nothing but the address.
unsafe impl Sync for DevicePointer {}

impl DevicePointer {
    /// Waits until CubeCL has given the driver all work that was queued before this call. Fails if
    /// the buffer was never allocated, or if the work that should have filled it failed.
    fn of(buffer: &GpuBuffer) -> Result<Self, ServerError> {
        let handle = buffer.0.handle.clone();
        let binding = buffer
            .client()
            .get_resource::<<CudaRuntime as Runtime>::Server>(handle)?;
        Ok(Self {
            address: binding.resource().ptr,
            _binding: Box::new(binding),
        })
    }
}
