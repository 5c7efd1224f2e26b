//! The memory of a [`CudaQueue`](super::CudaQueue), like PyTorch's caching allocator: buffers are
//! cut out of large segments, which are kept for the next pass.
//!
//! All work on this memory is on one stream. So a range can be handed out again as soon as it is
//! freed, although the kernels that used it have not run yet.

use std::ops::Range;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{DriverError, result as driver};
use range_alloc::RangeAllocator;

/// cuBLASLt expects its matrices to start at multiples of this.
const ALIGNMENT: u64 = 256;
const MIN_SEGMENT_BYTES: u64 = 2 << 20;
/// A larger buffer gets a segment of its own size. A long prompt's KV cache is many buffers of one
/// size, which could otherwise leave half of each segment empty.
const MAX_SMALL_BYTES: u64 = 32 << 20;
/// Segments double in size up to this limit. A larger buffer that does not fit the reserve comes
/// from the driver's pool. That takes microseconds, which is nothing beside the kernels that fill
/// such a buffer, and the driver can join scattered free memory where segments could not.
const MAX_SEGMENT_BYTES: u64 = 256 << 20;

struct Segment {
    addresses: RangeAllocator<u64>,
    /// Whether the segment stays even while it is empty and memory is short.
    is_reserved: bool,
}

impl Segment {
    fn range(&self) -> &Range<u64> {
        self.addresses.initial_range()
    }

    fn bytes(&self) -> u64 {
        self.range().end - self.range().start
    }
}

/// Every method needs the GPU's context to be current.
pub struct Arena {
    stream: CUstream,
    /// Whether the driver allocates and frees in stream order, without stopping the GPU.
    has_pool: bool,
    /// Without caching, each buffer is an allocation of its own, whose bounds a sanitizer knows.
    is_caching: bool,
    segments: Vec<Segment>,
}

// SAFETY: a stream is tied to no thread.
unsafe impl Send for Arena {}

impl Arena {
    pub fn new(stream: CUstream, has_pool: bool) -> Self {
        Self {
            stream,
            has_pool,
            is_caching: std::env::var_os("FULMEN_NO_MEMORY_CACHING").is_none_or(|on| on.is_empty()),
            segments: Vec::new(),
        }
    }

    /// Returns the addresses of at least `bytes` bytes.
    pub fn allocate(&mut self, bytes: u64) -> Result<Range<u64>, DriverError> {
        if !self.is_caching {
            return self.take_from_driver(bytes.max(1));
        }
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        for segment in &mut self.segments {
            if let Ok(range) = segment.addresses.allocate_range(bytes) {
                return Ok(range);
            }
        }
        let is_large = bytes > MAX_SMALL_BYTES;
        if is_large {
            // They are all too small, and a long prompt may need all the memory that there is.
            self.release_empty_segments();
        }
        if bytes > MAX_SEGMENT_BYTES {
            return self.take_from_driver(bytes);
        }
        let doubled = self
            .bytes(false)
            .clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        let segment_bytes = if is_large { bytes } else { doubled.max(bytes) };
        let addresses = self.take_from_driver(segment_bytes).or_else(|_| {
            self.release_empty_segments();
            self.take_from_driver(bytes)
        })?;
        let mut addresses = RangeAllocator::new(addresses);
        let range = addresses.allocate_range(bytes);
        self.segments.push(Segment {
            addresses,
            is_reserved: false,
        });
        Ok(range.expect("the segment was made large enough"))
    }

    pub fn free(&mut self, range: Range<u64>) {
        let holds_range = |segment: &&mut Segment| segment.range().contains(&range.start);
        let Some(segment) = self.segments.iter_mut().find(holds_range) else {
            return self.return_to_driver(range.start);
        };
        segment.addresses.free_range(range);

        // A model keeps the cache of its system prompt here. With no buffer left, it has most
        // likely been unloaded, and training may want the memory next.
        let is_unused = self.segments.iter().all(|other| other.addresses.is_empty());
        if is_unused && self.bytes(false) > MAX_SEGMENT_BYTES {
            self.release_empty_segments();
        }
    }

    /// Raises the memory that is kept for good to at least `bytes`.
    pub fn reserve(&mut self, bytes: u64) -> Result<(), DriverError> {
        let missing = bytes.saturating_sub(self.bytes(true));
        if missing == 0 || !self.is_caching {
            return Ok(());
        }
        self.release_empty_segments();
        let addresses = self.take_from_driver(missing.next_multiple_of(ALIGNMENT))?;
        let segment = Segment {
            addresses: RangeAllocator::new(addresses),
            is_reserved: true,
        };
        // The first segments are tried first, which lets the others become empty.
        self.segments.insert(0, segment);
        Ok(())
    }

    /// Gives the driver back each segment that is neither in use nor reserved.
    pub fn release_empty_segments(&mut self) {
        let is_spare = |segment: &mut Segment| !segment.is_reserved && segment.addresses.is_empty();
        let spare: Vec<Segment> = self.segments.extract_if(.., is_spare).collect();
        for segment in spare {
            self.return_to_driver(segment.range().start);
        }
    }

    /// The size of the segments that are reserved, or of those that are not.
    fn bytes(&self, is_reserved: bool) -> u64 {
        self.segments
            .iter()
            .filter(|segment| segment.is_reserved == is_reserved)
            .map(Segment::bytes)
            .sum()
    }

    fn take_from_driver(&self, bytes: u64) -> Result<Range<u64>, DriverError> {
        // SAFETY: the stream lasts as long as the process, and nothing reads the memory before a
        // kernel has written it.
        let start = unsafe {
            if self.has_pool {
                driver::malloc_async(self.stream, bytes as usize)
            } else {
                driver::malloc_sync(bytes as usize)
            }
        }?;
        Ok(start..start + bytes)
    }

    /// Freeing fails only after a permanent fault, which the next read of a result reports.
    fn return_to_driver(&self, address: u64) {
        // SAFETY: the driver gave this address, no buffer refers to it any more, and both calls let
        // the work that is already on the stream finish first.
        _ = unsafe {
            if self.has_pool {
                driver::free_async(address, self.stream)
            } else {
                driver::free_sync(address)
            }
        };
    }
}
