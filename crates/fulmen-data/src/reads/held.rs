//! Gathers reads in memory, within the limit on what may be held.

use std::path::Path;

use super::option_list::OptionPool;
use super::read::Read;
use crate::error::DataError;
use crate::limits::{HeldMemory, heap_bytes, text_bytes};

/// Makes reads share their options, and counts the memory that they then take.
pub(super) struct HeldReads {
    pool: OptionPool,
    memory: HeldMemory,
}

impl HeldReads {
    pub fn new() -> Self {
        Self {
            pool: OptionPool::default(),
            memory: HeldMemory::new("reads"),
        }
    }

    /// Counts a read of the file at `path` that the caller keeps. Fails if there is no room for it.
    pub fn admit(&mut self, path: &Path, read: &mut Read) -> Result<(), DataError> {
        // A list that was parsed has room for up to twice its numbers.
        read.logits.shrink_to_fit();
        let mut bytes = size_of::<Read>() + heap_bytes(&read.logits);
        for numbers in [&mut read.reversed, &mut read.target].into_iter().flatten() {
            numbers.shrink_to_fit();
            bytes += heap_bytes(numbers);
        }
        bytes += text_bytes(&read.id) + text_bytes(&read.question);
        for text in [
            &read.group,
            &read.family,
            &read.fingerprint,
            &read.normal_fingerprint,
        ] {
            bytes += text_bytes(text);
        }
        bytes += self.pool.share(&mut read.options);
        self.memory.add(bytes).map_err(|error| error.in_file(path))
    }
}
