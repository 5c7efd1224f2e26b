//! Direct calls into NVIDIA's libraries, beside the kernels that CubeCL compiles and launches.
#![allow(
    unsafe_code,
    reason = "NVIDIA's libraries are loaded and called through their C interfaces"
)]

pub mod cublaslt;
mod installation;
pub mod memory;
pub mod nccl;
pub mod requirements;
mod stream;

use burn::tensor::{Device, DeviceType};
// The runtime's server type has no other public name. CubeCL's version is pinned.
use cubecl::__private::Runtime;
use cubecl::cuda::CudaRuntime;
use cubecl::server::ServerError;
use cudarc::driver::CudaContext;

use super::buffer::GpuBuffer;

/// The driver's index of a device, if it is an NVIDIA GPU.
pub fn index_of(device: &Device) -> Option<usize> {
    let device = device.clone().without_autodiff();
    Device::enumerate(DeviceType::Cuda)
        .into_vec()
        .iter()
        .position(|gpu| *gpu == device)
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

impl DevicePointer {
    /// Fails if the buffer was never allocated, or if the work that should have filled it failed.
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
