//! Read-only bytes that many tensors share: a mapped file, or a buffer.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::{FormatError, IoContext};

/// A range of a shared buffer. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct SharedBytes {
    owner: Arc<dyn Deref<Target = [u8]> + Send + Sync>,
    range: Range<usize>,
}

impl SharedBytes {
    /// Maps a whole file.
    #[allow(unsafe_code)]
    pub fn map(path: &Path) -> Result<Self, FormatError> {
        if path.is_dir() {
            return Err(io::Error::from(io::ErrorKind::IsADirectory)).reading(path);
        }
        let file = File::open(path).reading(path)?;
        // SAFETY: the mapping is read-only, and sound while nobody rewrites the file in place.
        // Fulmen replaces files by renaming, which leaves a mapped file's pages intact.
        let mapping = unsafe { Mmap::map(&file) }.reading(path)?;
        Ok(Self {
            range: 0..mapping.len(),
            owner: Arc::new(mapping),
        })
    }

    /// The part at `range`, which must lie inside these bytes.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.range.len());
        let start = self.range.start;
        Self {
            owner: self.owner.clone(),
            range: start + range.start..start + range.end,
        }
    }
}

impl From<Vec<u8>> for SharedBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            range: 0..bytes.len(),
            owner: Arc::new(bytes),
        }
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.owner[self.range.clone()]
    }
}

impl fmt::Debug for SharedBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.range.len())
    }
}
