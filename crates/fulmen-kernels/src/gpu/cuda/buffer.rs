//! Memory that the work on a [`CudaQueue`] reads and writes.
//!
//! A forward pass cannot return an error, so a failure is kept with the memory that it left
//! unwritten, as CubeCL does. It passes to all that is computed from that memory, and is reported
//! when a result is read.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use super::DevicePointer;
use super::queue::CudaQueue;
use crate::DeviceError;

/// Why a buffer holds no valid values.
#[derive(Clone, Debug)]
pub(super) enum Failure {
    OutOfMemory,
    /// The report of the driver, of NVRTC or of CubeCL.
    Report(Arc<str>),
}

impl Failure {
    pub fn of(report: impl fmt::Display) -> Self {
        Self::Report(report.to_string().into())
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory,
            other => Self::of(format_args!("{other:?}")),
        }
    }
}

impl From<Failure> for DeviceError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::OutOfMemory => Self::OutOfMemory,
            Failure::Report(report) => Self::from_report(&report),
        }
    }
}

/// Who gets the memory back.
pub(super) enum Owner {
    Arena(Range<u64>),
    CubeCl(DevicePointer),
}

struct Memory {
    queue: &'static CudaQueue,
    /// `None` if the memory could not be had.
    owner: Option<Owner>,
    failure: OnceLock<Failure>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        match &self.owner {
            Some(Owner::Arena(range)) => self.queue.free(range.clone()),
            // CubeCL reuses the memory in the order of its own stream, which must therefore wait
            // for ours. That fails only after a permanent fault, when nothing runs any more.
            Some(Owner::CubeCl(_)) => _ = self.queue.hand_back(),
            None => {}
        }
    }
}

/// Untyped memory on a GPU, from some offset to its end. Clones share the memory.
#[derive(Clone)]
pub struct CudaBuffer {
    memory: Arc<Memory>,
    offset: u64,
}

impl CudaBuffer {
    pub(super) fn new(queue: &'static CudaQueue, owner: Result<Owner, Failure>) -> Self {
        let (owner, failure) = match owner {
            Ok(owner) => (Some(owner), OnceLock::new()),
            Err(failure) => (None, OnceLock::from(failure)),
        };
        let memory = Memory {
            queue,
            owner,
            failure,
        };
        Self {
            memory: Arc::new(memory),
            offset: 0,
        }
    }

    pub fn queue(&self) -> &'static CudaQueue {
        self.memory.queue
    }

    /// The same memory, without its first `bytes`.
    pub(super) fn skip(&self, bytes: usize) -> Self {
        Self {
            memory: Arc::clone(&self.memory),
            offset: self.offset + bytes as u64,
        }
    }

    /// The address means nothing if the buffer has a [`failure`](Self::failure).
    pub(super) fn address(&self) -> u64 {
        let start = match &self.memory.owner {
            Some(Owner::Arena(range)) => range.start,
            Some(Owner::CubeCl(pointer)) => pointer.address,
            None => 0,
        };
        start + self.offset
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.memory.failure.get()
    }

    /// Marks the whole memory as invalid. The first cause is kept.
    pub(super) fn fail(&self, failure: &Failure) {
        self.memory.failure.get_or_init(|| failure.clone());
    }
}

impl fmt::Debug for CudaBuffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "CudaBuffer({:#x})", self.address())
    }
}
