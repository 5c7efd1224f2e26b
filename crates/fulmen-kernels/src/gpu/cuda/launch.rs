//! Launching one kernel or matmul on a queue.

use std::ffi::c_void;

use cudarc::driver::result::launch_kernel;

use super::buffer::{CudaBuffer, Failure};
use super::compiler::Kernel;
use super::queue::{CudaQueue, QueueState};
use super::stream::SideStream;

/// A pointer in a kernel's arguments.
pub type Address = u64;
/// The pointer for an argument that is absent.
pub const NULL: Address = 0;

/// A launch whose arguments are being collected.
///
/// The only way to an [`Address`] is through [`read`](Self::read) and [`write`](Self::write). So
/// the launch knows its buffers: it is skipped if one of them has failed, and if it is skipped or
/// refused, it marks all that it should have written.
pub struct Launch<'a> {
    queue: &'a CudaQueue,
    outputs: Vec<&'a CudaBuffer>,
    failure: Option<&'a Failure>,
}

impl<'a> Launch<'a> {
    pub fn new(queue: &'a CudaQueue) -> Self {
        Self {
            queue,
            outputs: Vec::new(),
            failure: None,
        }
    }

    /// The address of an input, or [`NULL`] for `None`.
    pub fn read(&mut self, buffer: impl Into<Option<&'a CudaBuffer>>) -> Address {
        let Some(buffer) = buffer.into() else {
            return NULL;
        };
        self.failure = self.failure.or(buffer.failure());
        buffer.address()
    }

    /// The address of an output, or [`NULL`] for `None`.
    pub fn write(&mut self, buffer: impl Into<Option<&'a CudaBuffer>>) -> Address {
        let buffer = buffer.into();
        self.outputs.extend(buffer);
        self.read(buffer)
    }

    /// Queues `blocks` thread blocks of `kernel`.
    ///
    /// # Safety
    /// `A` must be `repr(C)`, with the fields of the kernel's `Arguments`. The buffers must have
    /// the sizes that the kernel's source gives them, and every index in them must be in range.
    pub unsafe fn run<A>(self, kernel: &Kernel, blocks: usize, mut arguments: A) {
        let name = || kernel.source.name.to_owned();
        self.submit(name, |state, stream| {
            let function = state.kernels.function(kernel, size_of::<A>())?;
            let grid = (u32::try_from(blocks).map_err(Failure::of)?, 1, 1);
            let block = (kernel.threads as u32, 1, 1);
            let shared_bytes = kernel.shared_bytes as u32;
            let mut parameters = [(&raw mut arguments).cast::<c_void>()];
            // SAFETY: the caller vouches for the arguments, which the driver copies during the
            // call.
            unsafe {
                launch_kernel(
                    function,
                    grid,
                    block,
                    shared_bytes,
                    stream.raw(),
                    &mut parameters,
                )
            }?;
            Ok(())
        });
    }

    /// Has `work` put the launch on the stream. `name` is for the log of kernel times.
    pub fn submit(
        self,
        name: impl FnOnce() -> String,
        work: impl FnOnce(&mut QueueState, &SideStream) -> Result<(), Failure>,
    ) {
        let outcome = match self.failure {
            Some(failure) => Err(failure.clone()),
            None => self.queue.submit(name, work),
        };
        if let Err(failure) = outcome {
            for output in self.outputs {
                output.fail(&failure);
            }
        }
    }
}
