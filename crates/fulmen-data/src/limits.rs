//! The limits on rows and reads, each of which can be kept in 4 GiB of memory.
//!
//! A command that streams keeps a few numbers for each row or read, so their count is limited. A
//! command that holds them is limited by the memory that they take.

use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_formats::FormatError;

use crate::error::DataError;

/// The most rows in a file.
pub(crate) const MAX_ROWS: usize = 5_000_000;
/// The most labelled questions in a file of rows, and the most reads in a set.
pub(crate) const MAX_READS: usize = 10_000_000;
/// The most memory that the rows of one file, or one set of reads, may take while they are held.
const MAX_HELD_BYTES: usize = 1 << 30;

/// The limit that a file is past. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LimitError {
    #[error("it has more than the limit of {MAX_ROWS} rows; divide it into several files")]
    Rows,
    #[error(
        "it has more than the limit of {MAX_READS} labelled questions; divide it into several files"
    )]
    Questions,
    #[error("there are more than the limit of {MAX_READS} reads; take fewer at a time")]
    Reads,
    #[error(
        "its {what} must be held in memory, and only the first {count} fit in the limit of {} GiB; \
         take fewer",
        MAX_HELD_BYTES >> 30
    )]
    Held { what: &'static str, count: usize },
}

impl LimitError {
    pub fn in_file(self, path: &Path) -> DataError {
        FormatError::invalid(path, self).into()
    }
}

/// Counts the memory of the rows or reads that are held.
pub(crate) struct HeldMemory {
    /// What is held, in the plural.
    what: &'static str,
    count: usize,
    bytes: usize,
}

impl HeldMemory {
    pub fn new(what: &'static str) -> Self {
        Self {
            what,
            count: 0,
            bytes: 0,
        }
    }

    /// The most values of the type `T` that can be held.
    pub fn capacity<T>() -> usize {
        MAX_HELD_BYTES / size_of::<T>()
    }

    /// Counts one more row or read, which takes `bytes`.
    pub fn add(&mut self, bytes: usize) -> Result<(), LimitError> {
        self.bytes += bytes;
        if self.bytes > MAX_HELD_BYTES {
            return Err(LimitError::Held {
                what: self.what,
                count: self.count,
            });
        }
        self.count += 1;
        Ok(())
    }
}

/// The memory of an allocation that holds `values`.
pub(crate) fn heap_bytes<T>(values: &[T]) -> usize {
    const ALLOCATION_STEP: usize = 16;

    size_of_val(values).next_multiple_of(ALLOCATION_STEP)
}

/// The memory of a text that may be absent.
pub(crate) fn text_bytes<'a>(text: impl Into<Option<&'a String>>) -> usize {
    text.into().map_or(0, |text| heap_bytes(text.as_bytes()))
}

/// About the memory that a JSON value points to.
pub(crate) fn json_bytes(value: &Json) -> usize {
    match value {
        Json::Null | Json::Bool(_) | Json::Float(_) => 0,
        Json::Integer(text) | Json::String(text) => text_bytes(text),
        Json::Array(items) => heap_bytes(items) + items.iter().map(json_bytes).sum::<usize>(),
        Json::Object(entries) => object_bytes(entries),
    }
}

/// About the memory that a JSON object points to.
pub(crate) fn object_bytes(entries: &Object) -> usize {
    /// An entry also has a hash, and a slot in the object's index.
    const ENTRY_BYTES: usize = size_of::<(String, Json)>() + 3 * size_of::<usize>();

    let mut bytes = entries.capacity() * ENTRY_BYTES;
    for (key, value) in entries {
        bytes += text_bytes(key) + json_bytes(value);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_memory_is_refused_just_past_its_limit_with_the_count_that_fits() {
        let mut memory = HeldMemory::new("rows");
        memory.add((1 << 30) - 1).unwrap();
        memory.add(1).unwrap();
        let message = memory.add(1).unwrap_err().to_string();
        assert!(message.contains("the first 2 fit in the limit of 1 GiB"));
    }
}
