//! A stream beside CubeCL's, with its own memory, its compiled kernels and cuBLASLt.
//!
//! Work crosses between the two streams only where a tensor does. Borrowing one of CubeCL's buffers
//! makes the queue's next launch wait for CubeCL's stream. Returning such a buffer, or a result,
//! makes CubeCL's stream wait for the queue. Neither makes the host wait for the GPU. In PyTorch's
//! terms, each is a `wait_stream`, and the second also does the job of `record_stream`.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use burn::tensor::Device;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};

use super::arena::Arena;
use super::buffer::{CudaBuffer, Failure, Owner};
use super::compiler::{Kernel, KernelCache};
use super::cublaslt::{CublasLt, CublasLtError};
use super::stream::SideStream;
use super::{DevicePointer, memory};
use crate::DeviceError;
use crate::gpu::buffer::GpuBuffer;
use crate::gpu::kernel_times;

/// The first architecture whose tensor cores multiply FP8, as the 89 of `sm_89`.
const FIRST_FP8_ARCHITECTURE: i32 = 89;

/// The queue of each GPU that has been opened, by the GPU's index.
static OPENED: Mutex<BTreeMap<usize, &'static CudaQueue>> = Mutex::new(BTreeMap::new());

/// One GPU's queue. It lasts as long as the process.
pub struct CudaQueue {
    /// The same GPU, as Burn knows it.
    device: Device,
    /// Any of CubeCL's buffers on this GPU, through which others are allocated.
    cubecl: GpuBuffer,
    stream: SideStream,
    architecture: i32,
    max_shared_bytes: usize,
    multiprocessors: usize,
    /// Nothing calls CubeCL or drops a buffer under this lock, as either may need the lock too.
    state: Mutex<QueueState>,
}

pub(super) struct QueueState {
    pub kernels: KernelCache,
    pub cublaslt: CublasLt,
    arena: Arena,
    /// Whether a buffer has been borrowed since the queue last waited for CubeCL's stream.
    is_behind_cubecl: bool,
    /// Whether work has been queued since CubeCL's stream last waited for the queue.
    is_ahead_of_cubecl: bool,
    /// The cause of the first unreported failure that was passed on to one of CubeCL's buffers.
    handed_back_failure: Option<Failure>,
}

impl CudaQueue {
    /// Opens the queue of the GPU with this index, unless it is open already. cuBLASLt must have
    /// been [found](super::requirements::cublaslt).
    pub fn open(index: usize, device: &Device) -> Result<&'static Self, CublasLtError> {
        let cubecl = GpuBuffer::from_words([], device);
        let mut opened = OPENED.lock().expect("nothing panics under this lock");
        if let Some(queue) = opened.get(&index) {
            return Ok(queue);
        }
        let stream = SideStream::new(index)?;
        let context = stream.context();
        let (major, minor) = context.compute_capability()?;
        let architecture = 10 * major + minor;
        let max_shared_bytes =
            context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let state = QueueState {
            kernels: KernelCache::new(architecture),
            cublaslt: CublasLt::new()?,
            arena: Arena::new(stream.raw(), memory::default_pool(context).is_ok()),
            is_behind_cubecl: false,
            is_ahead_of_cubecl: false,
            handed_back_failure: None,
        };
        let queue = Box::leak(Box::new(Self {
            device: device.clone(),
            cubecl,
            stream,
            architecture,
            max_shared_bytes: max_shared_bytes as usize,
            multiprocessors: multiprocessors as usize,
            state: Mutex::new(state),
        }));
        opened.insert(index, queue);
        Ok(queue)
    }

    /// The queue of the GPU with this index, if it has been opened.
    pub fn of_index(index: usize) -> Option<&'static Self> {
        let opened = OPENED.lock().expect("nothing panics under this lock");
        opened.get(&index).copied()
    }

    /// The queue of the GPU that holds `buffer`, if that is an NVIDIA GPU with an open queue.
    pub fn of_buffer(buffer: &GpuBuffer) -> Option<&'static Self> {
        match &buffer.0.device {
            burn_cubecl::CubeDevice::Cuda(device) => Self::of_index(device.index),
            _ => None,
        }
    }

    pub fn has_fp8_tensor_cores(&self) -> bool {
        self.architecture >= FIRST_FP8_ARCHITECTURE
    }

    /// The most shared memory that one thread block can have.
    pub(super) fn max_shared_bytes(&self) -> usize {
        self.max_shared_bytes
    }

    pub(super) fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// The 90 of `sm_90`.
    pub fn architecture(&self) -> i32 {
        self.architecture
    }

    /// Compiles and loads a kernel ahead of its first launch, which would report any failure.
    pub(super) fn load_kernel(&self, kernel: &Kernel, argument_bytes: usize) {
        if let Ok(mut state) = self.enter() {
            _ = state.kernels.function(kernel, argument_bytes);
        }
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// One of CubeCL's buffers on this GPU, from which new ones can be allocated.
    pub(super) fn cubecl(&self) -> &GpuBuffer {
        &self.cubecl
    }

    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Locks the state, and makes the GPU's context current on this thread.
    fn enter(&self) -> Result<MutexGuard<'_, QueueState>, DriverError> {
        self.stream.context().bind_to_thread()?;
        Ok(self.lock())
    }

    /// Uninitialized memory, for a kernel to fill.
    pub(super) fn allocate(&'static self, bytes: usize) -> CudaBuffer {
        let range = self
            .enter()
            .and_then(|mut state| state.arena.allocate(bytes as u64));
        CudaBuffer::new(self, range.map(Owner::Arena).map_err(Failure::from))
    }

    pub(super) fn free(&self, range: Range<u64>) {
        if let Ok(mut state) = self.enter() {
            state.arena.free(range);
        }
    }

    /// See `Ops::reserve_memory`.
    pub fn reserve_memory(&self, bytes: u64) -> Result<(), DriverError> {
        self.enter()?.arena.reserve(bytes)
    }

    /// Gives the driver back the memory that is neither in use nor reserved, and forgets any
    /// failure that has not been reported.
    pub(super) fn release_memory(&self) -> Result<(), DriverError> {
        let mut state = self.enter()?;
        state.arena.release_empty_segments();
        state.handed_back_failure = None;
        Ok(())
    }

    /// One of CubeCL's buffers, for the queue's work to read or to fill. This is a round trip to
    /// CubeCL's thread and a crossing between the streams, so what every pass reads is borrowed
    /// once and kept.
    pub fn borrow(&'static self, buffer: &GpuBuffer) -> CudaBuffer {
        let pointer = DevicePointer::of(buffer);
        self.lock().is_behind_cubecl = true;
        CudaBuffer::new(self, pointer.map(Owner::CubeCl).map_err(Failure::of))
    }

    /// [Borrows](Self::borrow) several buffers in one round trip.
    pub fn borrow_all<const N: usize>(&'static self, buffers: [&GpuBuffer; N]) -> [CudaBuffer; N] {
        let task = || buffers.map(|buffer| self.borrow(buffer));
        let on_cubecls_thread = self.cubecl.client().exclusive(task);
        on_cubecls_thread.unwrap_or_else(|error| {
            buffers.map(|_| CudaBuffer::new(self, Err(Failure::of(&error))))
        })
    }

    /// Uploads indices, which a kernel reads as `unsigned`.
    pub fn upload_indices(&'static self, indices: impl IntoIterator<Item = usize>) -> CudaBuffer {
        self.borrow(&GpuBuffer::from_indices(indices, &self.device))
    }

    /// Makes CubeCL's later work wait for all that is on the queue.
    pub(super) fn hand_back(&self) -> Result<(), DriverError> {
        let mut state = self.enter()?;
        if state.is_ahead_of_cubecl {
            self.stream.hand_back_to_cubecl()?;
            state.is_ahead_of_cubecl = false;
        }
        Ok(())
    }

    /// Gives CubeCL the `result` that the queue has filled through `borrowed`. If that work failed,
    /// the returned buffer is one that CubeCL knows to be invalid.
    pub(super) fn finish(&self, result: GpuBuffer, borrowed: &CudaBuffer) -> GpuBuffer {
        if let Err(error) = self.hand_back() {
            borrowed.fail(&error.into());
        }
        let Some(failure) = borrowed.failure() else {
            return result;
        };
        // Later failures may only be that of reading the buffer that is returned here.
        self.lock()
            .handed_back_failure
            .get_or_insert_with(|| failure.clone());
        result.new_invalid()
    }

    /// Why a buffer from [`finish`](Self::finish) was invalid, which CubeCL cannot be told.
    pub fn take_failure(&self) -> Option<DeviceError> {
        self.lock().handed_back_failure.take().map(Into::into)
    }

    /// Has `work` put one kernel or matmul on the stream, after CubeCL's work on what was borrowed.
    /// `name` is for the log of kernel times.
    pub(super) fn submit(
        &self,
        name: impl FnOnce() -> String,
        work: impl FnOnce(&mut QueueState, &SideStream) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut state = self.enter()?;
        if state.is_behind_cubecl {
            self.stream.wait_for_cubecl()?;
            state.is_behind_cubecl = false;
        }
        state.is_ahead_of_cubecl = true;
        if !kernel_times::is_on() {
            return work(&mut state, &self.stream);
        }
        let start = self.stream.record_time()?;
        work(&mut state, &self.stream)?;
        let milliseconds = start.elapsed_ms(&self.stream.record_time()?)?;
        kernel_times::log_time(&name(), 1e3 * f64::from(milliseconds));
        Ok(())
    }
}

impl fmt::Debug for CudaQueue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "CudaQueue({:?})", self.device)
    }
}
