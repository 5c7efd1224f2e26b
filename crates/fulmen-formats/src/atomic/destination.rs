//! Finds where a path really leads: through links, and to a file, a pipe or a device.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::FormatError;

/// Linux's own limit on a chain of links.
const MAX_LINKS: usize = 40;

/// What writing to a path means.
pub(super) enum Destination {
    /// A file or folder, which need not exist. The path is absolute, and is not a link.
    Replaceable(PathBuf),
    /// Whatever this process's standard output goes to.
    StandardOutput,
    /// A pipe, a device, or a file that is named by one of this process's descriptors.
    Stream,
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Self> {
        if let Ok(metadata) = fs::metadata(path) {
            if is_standard_output(&metadata) {
                return Ok(Self::StandardOutput);
            }
            if !metadata.is_file() && !metadata.is_dir() {
                return Ok(Self::Stream);
            }
        }
        let mut path = std::path::absolute(path)?;
        for _ in 0..MAX_LINKS {
            path = with_canonical_parent(&path);
            let (Some(folder), Ok(next)) = (path.parent(), fs::read_link(&path)) else {
                return Ok(Self::Replaceable(path));
            };
            // The shell opened such a file, perhaps for appending, and keeps writing to it.
            if folder.starts_with("/proc") && folder.ends_with("fd") {
                return Ok(Self::Stream);
            }
            path = folder.join(next);
        }
        Err(rustix::io::Errno::LOOP.into())
    }

    /// The absolute path of the folder that `path` leads to, which need not exist.
    pub fn folder(path: &Path) -> io::Result<PathBuf> {
        match Self::of(path)? {
            Self::Replaceable(folder) if !folder.is_file() => Ok(folder),
            _ => Err(ErrorKind::NotADirectory.into()),
        }
    }
}

/// Gives every spelling of a path the same form, without following a link at its end.
fn with_canonical_parent(path: &Path) -> PathBuf {
    let canonical = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => parent.canonicalize().map(|parent| parent.join(name)),
        _ => path.canonicalize(),
    };
    // Collecting the components drops a trailing slash.
    canonical.unwrap_or_else(|_| path.components().collect())
}

fn is_standard_output(metadata: &Metadata) -> bool {
    io::stdout()
        .as_fd()
        .try_clone_to_owned()
        .and_then(|descriptor| File::from(descriptor).metadata())
        .is_ok_and(|output| is_same_file(&output, metadata))
}

pub(super) fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    first.dev() == second.dev() && first.ino() == second.ino()
}

/// Fails if `output`, a file that a command would replace or delete, is one of its `inputs`.
pub fn check_not_input(output: &Path, inputs: &[impl AsRef<Path>]) -> Result<(), FormatError> {
    let Ok(resolved) = output.canonicalize() else {
        return Ok(());
    };
    let is_input = inputs
        .iter()
        .filter_map(|input| input.as_ref().canonicalize().ok())
        .any(|input| input == resolved);
    if is_input && resolved.is_file() {
        return Err(FormatError::ReplacesInput {
            path: output.into(),
        });
    }
    Ok(())
}
