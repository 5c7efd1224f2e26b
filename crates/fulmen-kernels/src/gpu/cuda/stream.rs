//! A second CUDA stream, for a queue or for NCCL, whose work is kept in order with CubeCL's stream.
//!
//! CubeCL's stream is private, so no event can be recorded on it or given to it. But both streams
//! belong to one context, and the driver can record an event on a whole context and make a whole
//! context wait for one.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};

use super::requirements::{CudaVersion, driver_version};

/// The first driver with `cuCtxRecordEvent` and `cuCtxWaitEvent`.
const CONTEXT_EVENTS: CudaVersion = CudaVersion {
    major: 12,
    minor: 5,
};

/// A stream beside CubeCL's, on the same GPU.
pub struct SideStream {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    /// A wait refers to the event's latest recording, so one event serves every handover between
    /// the streams. It is `None` on older drivers, where the host waits instead.
    event: Option<CudaEvent>,
}

impl SideStream {
    /// Creates a stream on the GPU with this index, and makes that GPU's context current on this
    /// thread.
    pub fn new(index: usize) -> Result<Self, DriverError> {
        let context = CudaContext::new(index)?;
        let stream = context.new_stream()?;
        let has_context_events = driver_version().is_ok_and(|version| version >= CONTEXT_EVENTS);
        let event = if has_context_events {
            Some(context.new_event(None)?)
        } else {
            None
        };
        Ok(Self {
            context,
            stream,
            event,
        })
    }

    pub fn context(&self) -> &CudaContext {
        &self.context
    }

    /// An event that takes the time at which the stream gets to this point.
    pub fn record_time(&self) -> Result<CudaEvent, DriverError> {
        self.stream
            .record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
    }

    pub fn raw(&self) -> CUstream {
        self.stream.cu_stream()
    }

    /// Makes this stream's later work wait for all that CubeCL has given the driver so far.
    pub fn wait_for_cubecl(&self) -> Result<(), DriverError> {
        let Some(event) = &self.event else {
            return self.context.synchronize();
        };
        // SAFETY: the event belongs to the context, and `self` keeps both alive.
        unsafe { sys::cuCtxRecordEvent(self.context.cu_ctx(), event.cu_event()) }.result()?;
        self.stream.wait(event)
    }

    /// Makes CubeCL's later work wait for all that is on this stream. Call it before the buffers of
    /// that work are dropped, since CubeCL hands their memory out again in the order of its own
    /// stream.
    pub fn hand_back_to_cubecl(&self) -> Result<(), DriverError> {
        let Some(event) = &self.event else {
            return self.synchronize();
        };
        event.record(&self.stream)?;
        // SAFETY: the event belongs to the context, and `self` keeps both alive.
        unsafe { sys::cuCtxWaitEvent(self.context.cu_ctx(), event.cu_event()) }.result()
    }

    /// Blocks until this stream's work has ended.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        self.stream.synchronize()
    }
}
