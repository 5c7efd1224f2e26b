//! A cache of the digests of large files, so that an unchanged file is hashed only once.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::{FormatError, IoContext};
use crate::hash::sha256;
use crate::{home, text};

const FOLDER: &str = "digests";
/// Smaller files are hashed in a few milliseconds, and get no entry.
const MIN_CACHED_BYTES: u64 = 4 << 20;
/// The coarsest clock of a common file system. A file that changed more recently than this could
/// change again and keep its stamp, so its digest is not cached yet.
const CLOCK_TICK: Duration = Duration::from_secs(2);

/// What the file system says about a file, which changes whenever the file's content does.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FileStamp {
    /// Which file this is: its device and inode, or else its path.
    file: String,
    bytes: u64,
    modified: Option<Duration>,
    /// The inode's change time, which unlike `modified` no program can set back.
    changed: Option<Duration>,
}

impl FileStamp {
    /// The stamp of the file that `path` leads to.
    pub fn of(path: &Path) -> Result<Self, FormatError> {
        let metadata = fs::metadata(path).reading(path)?;
        Ok(Self {
            file: file_id(path, &metadata),
            bytes: metadata.len(),
            modified: metadata.modified().ok().and_then(since_epoch),
            changed: change_time(&metadata),
        })
    }

    fn is_settled(&self, now: SystemTime) -> bool {
        match (self.changed, since_epoch(now)) {
            (Some(changed), Some(now)) => changed + CLOCK_TICK < now,
            _ => false,
        }
    }
}

fn since_epoch(time: SystemTime) -> Option<Duration> {
    time.duration_since(SystemTime::UNIX_EPOCH).ok()
}

#[cfg(unix)]
fn file_id(_path: &Path, metadata: &Metadata) -> String {
    use std::os::unix::fs::MetadataExt;
    format!("{}:{}", metadata.dev(), metadata.ino())
}

#[cfg(not(unix))]
fn file_id(path: &Path, _metadata: &Metadata) -> String {
    let resolved = path.canonicalize().unwrap_or_else(|_| path.into());
    resolved.display().to_string()
}

#[cfg(unix)]
fn change_time(metadata: &Metadata) -> Option<Duration> {
    use std::os::unix::fs::MetadataExt;
    let seconds = metadata.ctime().try_into().ok()?;
    let nanoseconds = metadata.ctime_nsec().try_into().ok()?;
    Some(Duration::new(seconds, nanoseconds))
}

#[cfg(not(unix))]
fn change_time(metadata: &Metadata) -> Option<Duration> {
    since_epoch(metadata.modified().ok()?.max(metadata.created().ok()?))
}

#[derive(Deserialize, Serialize)]
struct Entry<T> {
    stamps: Vec<FileStamp>,
    digest: T,
}

/// Returns what `compute` makes of the files at `paths`, from the cache if they are unchanged.
/// `kind` tells apart the different digests of one file.
///
/// A cache that cannot be read or written only costs time.
pub(super) fn cached<T: Serialize + DeserializeOwned>(
    kind: &str,
    paths: &[impl AsRef<Path>],
    compute: impl FnOnce() -> Result<T, FormatError>,
) -> Result<T, FormatError> {
    let started = SystemTime::now();
    let stamps = stamps_of(paths)?;
    let Some(entry_path) = entry_path(kind, &stamps) else {
        return compute();
    };
    if let Ok(entry) = text::read_json::<Entry<T>>(&entry_path)
        && entry.stamps == stamps
    {
        return Ok(entry.digest);
    }

    let digest = compute()?;
    let entry = Entry { stamps, digest };
    let are_settled = entry.stamps.iter().all(|stamp| stamp.is_settled(started));
    if are_settled
        && stamps_of(paths)? == entry.stamps
        && let Some(folder) = entry_path.parent()
        && fs::create_dir_all(folder).is_ok()
    {
        let _ = text::write_json(&entry_path, &entry);
    }
    Ok(entry.digest)
}

fn stamps_of(paths: &[impl AsRef<Path>]) -> Result<Vec<FileStamp>, FormatError> {
    paths
        .iter()
        .map(|path| FileStamp::of(path.as_ref()))
        .collect()
}

/// Where the entry of these files is, if they get one. A changed file's entry replaces its old one.
fn entry_path(kind: &str, stamps: &[FileStamp]) -> Option<PathBuf> {
    if stamps.iter().map(|stamp| stamp.bytes).sum::<u64>() < MIN_CACHED_BYTES {
        return None;
    }
    let files: Vec<&str> = stamps.iter().map(|stamp| stamp.file.as_str()).collect();
    let name = sha256(json!((kind, files)).to_string());
    Some(home::cache_folder()?.join(FOLDER).join(name))
}
