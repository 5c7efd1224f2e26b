//! The driver's own pool of memory, from which CubeCL and the queue take their pages and the
//! buffers that are too large for those.

use cudarc::driver::sys::{self, CUmemPool_attribute, CUmemoryPool};
use cudarc::driver::{CudaContext, DriverError};

use super::queue::CudaQueue;

/// The driver's pool for this GPU. Fails on the few virtual GPUs that have no pool. CubeCL then
/// allocates synchronously.
pub(super) fn default_pool(context: &CudaContext) -> Result<CUmemoryPool, DriverError> {
    let mut pool = std::ptr::null_mut();
    // SAFETY: the device is the context's, and the pointer is to a live handle.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()) }.result()?;
    Ok(pool)
}

/// Makes the pool keep freed memory for the next allocation, as PyTorch's allocator does. By
/// default the pool would release that memory whenever a result is read, and a long prompt would
/// have its large buffers mapped again in every pass.
pub fn keep_freed_memory(index: usize) -> Result<(), DriverError> {
    let context = CudaContext::new(index)?;
    let pool = default_pool(&context)?;
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut threshold = u64::MAX;
    // SAFETY: the pool is the driver's, and this attribute is a `u64`.
    unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()) }.result()
}

/// Gives the memory that the queue and the pool have kept back to the GPU.
pub fn release_freed_memory(index: usize) -> Result<(), DriverError> {
    let context = CudaContext::new(index)?;
    if let Some(queue) = CudaQueue::of_index(index) {
        queue.release_memory()?;
    }
    // Memory counts as freed only once the work before its release has ended.
    context.synchronize()?;
    let pool = default_pool(&context)?;
    // SAFETY: the pool is the driver's, and trimming leaves live allocations alone.
    unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result()
}

/// The free memory of the GPU with this index, after this process has created its context there.
pub fn free_bytes(index: usize) -> Option<u64> {
    // The driver counts what its pool has kept as used. Without a pool there is nothing to release.
    _ = release_freed_memory(index);
    let (free, _total) = CudaContext::new(index).ok()?.mem_get_info().ok()?;
    Some(free as u64)
}
