//! Read-only bytes that many tensors share: a mapped file, or a buffer.

mod fault_guard;
mod file;
mod stamp;
#[cfg(all(test, unix))]
mod tests;

use std::fmt;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use file::MappedFile;
pub use file::MappedFiles;

use crate::FormatError;

/// A range of a shared buffer. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct SharedBytes {
    owner: Owner,
    range: Range<usize>,
}

#[derive(Clone)]
enum Owner {
    File(Arc<MappedFile>),
    Buffer(Arc<Vec<u8>>),
}

impl SharedBytes {
    /// Maps a whole file. Call [`check`](Self::check) before trusting what was read from it.
    pub fn map(path: &Path) -> Result<Self, FormatError> {
        let file = MappedFile::open(path)?;
        Ok(Self {
            range: 0..file.bytes().len(),
            owner: Owner::File(Arc::new(file)),
        })
    }

    /// Maps a whole file, and returns what `parse` makes of it unless the file changed meanwhile.
    pub(crate) fn map_and_parse<T>(
        path: &Path,
        parse: impl FnOnce(Self) -> Result<T, FormatError>,
    ) -> Result<T, FormatError> {
        let bytes = Self::map(path)?;
        let parsed = parse(bytes.clone());
        bytes.check()?;
        parsed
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

    /// Fails if these bytes are part of a file that has changed, as [`MappedFiles::check`] does.
    pub fn check(&self) -> Result<(), FormatError> {
        match &self.owner {
            Owner::File(file) => file.check(),
            Owner::Buffer(_) => Ok(()),
        }
    }
}

impl<'a> FromIterator<&'a SharedBytes> for MappedFiles {
    /// The distinct files that the bytes are parts of.
    fn from_iter<I: IntoIterator<Item = &'a SharedBytes>>(parts: I) -> Self {
        let mut files = Self::default();
        for bytes in parts {
            if let Owner::File(file) = &bytes.owner {
                files.insert(file);
            }
        }
        files
    }
}

impl From<Vec<u8>> for SharedBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            range: 0..bytes.len(),
            owner: Owner::Buffer(Arc::new(bytes)),
        }
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let whole = match &self.owner {
            Owner::File(file) => file.bytes(),
            Owner::Buffer(buffer) => buffer,
        };
        &whole[self.range.clone()]
    }
}

impl fmt::Debug for SharedBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.range.len())
    }
}
