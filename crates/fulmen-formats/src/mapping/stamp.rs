//! What a file's size and times say about changes to it.

use std::fs::{File, Metadata};
use std::io;
use std::time::SystemTime;

/// A file's size and times at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct MappingStamp {
    pub len: u64,
    modified: SystemTime,
    accessed: SystemTime,
    /// Unix's `ctime`, which any change moves and no program can set.
    status_changed: Option<StatusTime>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(unix), allow(dead_code))]
struct StatusTime {
    seconds: i64,
    nanoseconds: i64,
}

impl MappingStamp {
    /// The stamp of the open file itself, whatever has become of its path.
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            len: metadata.len(),
            modified: metadata.modified()?,
            accessed: metadata.accessed()?,
            status_changed: status_time(&metadata),
        })
    }

    /// Whether nothing but reading has happened to the file between the two stamps.
    pub fn is_same_version(self, earlier: Self) -> bool {
        self.len == earlier.len
            && self.modified == earlier.modified
            && self.status_changed == earlier.status_changed
    }

    /// Whether the times are those that a write leaves. A write moves the time of modification
    /// alone, whereas `touch` gives the time of access the same new value.
    pub fn shows_write_since(self, earlier: Self) -> bool {
        self.modified != earlier.modified && self.modified != self.accessed
    }
}

#[cfg(unix)]
fn status_time(metadata: &Metadata) -> Option<StatusTime> {
    use std::os::unix::fs::MetadataExt;

    Some(StatusTime {
        seconds: metadata.ctime(),
        nanoseconds: metadata.ctime_nsec(),
    })
}

#[cfg(not(unix))]
fn status_time(_: &Metadata) -> Option<StatusTime> {
    None
}
