//! Writes one file: staged beside its target, and then renamed.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::STAGING_PREFIX;
use super::claim::Claim;
use super::cleanup::{lock_commits, lock_staged_paths};
use super::destination::{Destination, check_not_input};
use crate::{FormatError, IoContext};

/// How often a file is flushed to the disk while it is being written.
const SYNC_INTERVAL: Duration = Duration::from_millis(100);

/// Whether the file at `path` names `format`, in quotes, near its start.
pub fn has_format(path: &Path, format: &str) -> bool {
    const SEARCHED_BYTES: u64 = 256;

    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(SEARCHED_BYTES).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains(&format!("\"{format}\""))
}

/// Fails if writing `path` would replace anything but an empty file or a file of `format`.
pub fn check_writable(path: &Path, format: &str) -> Result<(), FormatError> {
    let Destination::Replaceable(file) = Destination::of(path).writing(path)? else {
        return Ok(());
    };
    let Ok(metadata) = file.metadata() else {
        return Ok(());
    };
    if metadata.is_file() && (metadata.len() == 0 || has_format(&file, format)) {
        return Ok(());
    }
    Err(FormatError::NotReplaceable {
        path: path.into(),
        format: format.into(),
    })
}

/// A command's sole right to write one file. It is taken before any long work, so that such work is
/// not lost at its end.
pub struct FileClaim {
    destination: Destination,
    /// A stream is never replaced, and has no claim.
    claim: Option<Claim>,
}

impl FileClaim {
    /// Claims `path`, whatever is there now.
    pub fn new(path: &Path) -> Result<Self, FormatError> {
        let destination = Destination::of(path).writing(path)?;
        let claim = match &destination {
            Destination::Replaceable(file) => Some(Claim::beside(file)?),
            Destination::StandardOutput | Destination::Stream => None,
        };
        Ok(Self { destination, claim })
    }

    /// Claims `path` for a file of `format`. Fails if it holds anything else, or is one of the
    /// command's `inputs`.
    pub fn for_format(
        path: &Path,
        format: &str,
        inputs: &[impl AsRef<Path>],
    ) -> Result<Self, FormatError> {
        let claim = Self::new(path)?;
        check_writable(path, format)?;
        check_not_input(path, inputs)?;
        Ok(claim)
    }

    /// Whether the output goes to a pipe, a device or an open descriptor.
    pub fn is_stream(&self) -> bool {
        self.claim.is_none()
    }

    /// Whether the output goes where this process's standard output does.
    pub fn is_standard_output(&self) -> bool {
        matches!(self.destination, Destination::StandardOutput)
    }

    /// Fails if a later writer has taken over, as it does on a file system without locks. Call this
    /// before writing the file.
    pub fn check_held(&self) -> Result<(), FormatError> {
        self.claim.as_ref().map_or(Ok(()), Claim::check_held)
    }
}

/// Replaces the file that `path` leads to with what `write` produces, or leaves it untouched on an
/// error. A link stays a link, and a pipe or a device is written to directly.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), FormatError> {
    match Destination::of(path).writing(path)? {
        Destination::Replaceable(file) => StagedFile::new(&file, write)?.commit(),
        Destination::StandardOutput => write_stream(io::stdout().lock(), write).writing(path),
        Destination::Stream => File::options()
            .append(true)
            .open(path)
            .and_then(|stream| write_stream(stream, write))
            .writing(path),
    }
}

fn write_stream(
    stream: impl Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut writer = BufWriter::new(stream);
    match write(&mut writer).and_then(|()| writer.flush()) {
        // The reader has all that it wants, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// A file that has been written under a temporary name. Dropping it without
/// [`commit`](Self::commit) removes it.
pub struct StagedFile {
    path: PathBuf,
    target: PathBuf,
    /// The open file's lock tells other processes that it is not abandoned.
    file: File,
}

impl StagedFile {
    /// Writes a file for `target`, with the permissions of the file that it will replace.
    pub fn new(
        target: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self, FormatError> {
        // Staging in a folder that exists needs no new folders, which a failure would leave behind.
        let mut parents = target.ancestors().skip(1);
        let folder = parents.find(|folder| folder.exists());
        Self::new_in(folder.unwrap_or(Path::new(".")), target, write)
    }

    pub(super) fn new_in(
        folder: &Path,
        target: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self, FormatError> {
        let staged = Self::create(folder, target).writing(target)?;
        // A failure is ignored: the target may not exist, and some file systems have no
        // permissions.
        let _ = fs::metadata(target).and_then(|old| staged.file.set_permissions(old.permissions()));
        write_and_sync(&staged.file, write).writing(target)?;
        Ok(staged)
    }

    fn create(folder: &Path, target: &Path) -> io::Result<Self> {
        let mut staged_paths = lock_staged_paths();
        loop {
            // `File::create_new` gives the usual permissions; a temporary file's own are private.
            let (file, path) = tempfile::Builder::new()
                .prefix(STAGING_PREFIX)
                .make_in(folder, |path| File::create_new(path))?
                .keep()?;
            // Where this fails for want of locks, no other process deletes the file either.
            let _ = file.lock();
            // Before the lock, another process may have taken the file for an abandoned one.
            if path.exists() {
                staged_paths.insert(path.clone(), Vec::new());
                return Ok(Self {
                    path,
                    target: target.into(),
                    file,
                });
            }
        }
    }

    /// The temporary path at which the file is now.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path at which the file will be after the commit.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Renames the file to its target.
    pub fn commit(self) -> Result<(), FormatError> {
        let _uninterrupted = lock_commits();
        super::tree::move_to(&self.path, &self.target).writing(&self.target)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        let mut staged_paths = lock_staged_paths();
        staged_paths.remove(&self.path);
        // After a commit, there is nothing to remove.
        let _ = fs::remove_file(&self.path);
    }
}

/// Runs `write` while another thread flushes the file to the disk at intervals, so that the final
/// `sync_all` of a large file has little left to do.
fn write_and_sync(
    file: &File,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    thread::scope(|scope| {
        // Nothing is sent. Dropping the sender tells the syncing thread to stop.
        let (writing, finished) = mpsc::channel::<()>();
        let syncer = scope.spawn(move || {
            while finished.recv_timeout(SYNC_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                file.sync_data()?;
            }
            Ok::<_, io::Error>(())
        });
        let mut writer = BufWriter::new(file);
        write(&mut writer).and_then(|()| writer.flush())?;
        drop(writing);
        syncer.join().expect("syncing does not panic")?;
        file.sync_all()
    })
}
