//! Atomic output: a file or folder is *staged* (written under a temporary name beside its target)
//! and then *committed* (renamed into place), so it appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use tempfile::{Builder, NamedTempFile, TempDir};

use crate::{FormatError, IoContext};

/// How often a file is flushed to the disk while it is being written.
const SYNC_INTERVAL: Duration = Duration::from_millis(100);
/// The prefix of the name of every file or folder that is still being written.
pub const STAGING_PREFIX: &str = ".fulmen-staging-";
/// The subfolder of a staging folder into which a commit moves the entries that it replaces.
const REPLACED_FOLDER: &str = ".replaced";

/// The paths that this process is staging. A commit holds this lock too, so that
/// [`abandon_staging`] cannot run in the middle of it.
static STAGED_PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_staged_paths() -> MutexGuard<'static, Vec<PathBuf>> {
    STAGED_PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Creates a staging file or folder with `make`, and registers its path for cleanup.
fn stage<T: AsRef<Path>>(make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut staged = lock_staged_paths();
    staged.retain(|path| path.exists());
    make().inspect(|made| staged.push(made.as_ref().into()))
}

/// Cleans up in a process that is about to exit on a signal: waits for any commit, deletes the
/// unfinished output, and blocks all further output.
pub fn abandon_staging() {
    let staged = lock_staged_paths();
    for path in staged.iter() {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
    // The lock is never released, so no other thread can stage or commit anything.
    std::mem::forget(staged);
}

/// The nearest folder above `path` that exists. Staging there needs no new folders, which a
/// failure would leave behind.
fn nearest_existing_parent(path: &Path) -> &Path {
    path.ancestors()
        .skip(1)
        .find(|folder| folder.exists())
        .unwrap_or(Path::new("."))
}

fn rename_into_place(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::rename(from, to)
}

/// Whether the file at `path` names `format`, in quotes, near its start.
pub fn has_format(path: &Path, format: &str) -> bool {
    const SEARCHED_BYTES: u64 = 256;

    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(SEARCHED_BYTES).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains(&format!("\"{format}\""))
}

/// Checks that a file of `format` can be written at `path`, so that long work is not lost at its
/// end. Only an empty file or a file of the same format may be replaced.
pub fn check_writable(path: &Path, format: &str) -> Result<(), FormatError> {
    if path.exists() {
        let is_replaceable = path.is_file()
            && (path.metadata().reading(path)?.len() == 0 || has_format(path, format));
        if !is_replaceable {
            return Err(FormatError::NotReplaceable {
                path: path.into(),
                format: format.into(),
            });
        }
    }
    tempfile::tempfile_in(nearest_existing_parent(path))
        .map(drop)
        .writing(path)
}

/// Replaces the file at `path` with what `write` produces, or leaves it untouched on an error.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), FormatError> {
    StagedFile::new(path, write)?.commit()
}

/// A file that has been written under a temporary name. Dropping it without
/// [`commit`](Self::commit) removes it.
pub struct StagedFile {
    staging: NamedTempFile,
    target: PathBuf,
}

impl StagedFile {
    /// Writes a file for `target`, with the permissions of the file that it will replace.
    pub fn new(
        target: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self, FormatError> {
        let attempt = || {
            // `File::create_new` gives the usual permissions; a temporary file's own are private.
            let staging = stage(|| {
                Builder::new()
                    .prefix(STAGING_PREFIX)
                    .make_in(nearest_existing_parent(target), |at| File::create_new(at))
            })?;
            // A failure is ignored: the target may not exist, and some file systems have no
            // permissions.
            let _ = fs::metadata(target)
                .and_then(|old| staging.as_file().set_permissions(old.permissions()));
            write_and_sync(staging.as_file(), write)?;
            Ok(Self {
                staging,
                target: target.into(),
            })
        };
        attempt().writing(target)
    }

    /// The temporary path at which the file is now.
    pub fn path(&self) -> &Path {
        self.staging.path()
    }

    /// The path at which the file will be after the commit.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Renames the file to its target.
    pub fn commit(self) -> Result<(), FormatError> {
        Self::commit_all([self])
    }

    /// Renames each file to its target. The cleanup on a signal waits until all are in place.
    pub fn commit_all(files: impl IntoIterator<Item = Self>) -> Result<(), FormatError> {
        let _uninterrupted = lock_staged_paths();
        files
            .into_iter()
            .try_for_each(|file| rename_into_place(file.path(), &file.target).writing(&file.target))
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

/// A folder that is being filled under a temporary name. Dropping it without
/// [`commit`](Self::commit) removes it.
pub struct StagedFolder {
    staging: TempDir,
    target: PathBuf,
    /// A lock that tells other processes that the folder is in use. The operating system releases
    /// it if this process is killed.
    _lock: Option<File>,
}

impl StagedFolder {
    /// Starts a folder for `target`, which must be absent or empty unless `overwrite` is set.
    pub fn new(target: &Path, overwrite: bool) -> Result<Self, FormatError> {
        let exists = target.exists();
        if exists {
            let mut entries = fs::read_dir(target).writing(target)?;
            let is_empty = entries.all(|entry| entry.is_ok_and(|entry| is_staging_entry(&entry)));
            if !is_empty && !overwrite {
                return Err(FormatError::Occupied {
                    path: target.into(),
                });
            }
        }
        // An existing folder may be a mount point, which nothing can be renamed into from outside.
        let staging_parent = if exists {
            target
        } else {
            nearest_existing_parent(target)
        };
        let staging_parent = if staging_parent.as_os_str().is_empty() {
            Path::new(".")
        } else {
            staging_parent
        };
        remove_abandoned(staging_parent);
        let staging = stage(|| {
            Builder::new()
                .prefix(STAGING_PREFIX)
                .tempdir_in(staging_parent)
        })
        .writing(target)?;
        Ok(Self {
            _lock: try_lock_folder(staging.path()),
            staging,
            target: target.into(),
        })
    }

    /// Where to write the folder's files.
    pub fn path(&self) -> &Path {
        self.staging.path()
    }

    /// Changes the folder to which the files will be committed.
    pub fn redirect(&mut self, target: PathBuf) {
        self.target = target;
    }

    /// Moves the files into place. In an existing folder, entries of the same name are replaced,
    /// others are kept, and `index` (the file that describes the rest) arrives last.
    pub fn commit(self, index: &str) -> Result<(), FormatError> {
        let _uninterrupted = lock_staged_paths();
        if self.target.exists() {
            self.replace_entries(index).writing(&self.target)
        } else {
            rename_into_place(self.path(), &self.target).writing(&self.target)
        }
    }

    fn replace_entries(&self, index: &str) -> io::Result<()> {
        let mut names: Vec<_> = fs::read_dir(self.path())?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<_>>()?;
        names.sort_by_key(|name| name == index);
        let replaced = self.path().join(REPLACED_FOLDER);
        fs::create_dir(&replaced)?;
        // The old entries are first moved aside, starting with the index. They are deleted only
        // with the staging folder, as freeing gigabytes takes time.
        let mut moves = Vec::new();
        for name in names.iter().rev() {
            let old_entry = self.target.join(name);
            if old_entry.symlink_metadata().is_ok() {
                moves.push((old_entry, replaced.join(name)));
            }
        }
        for name in &names {
            moves.push((self.path().join(name), self.target.join(name)));
        }
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(error) = fs::rename(from, to) {
                // Undo the moves so far, which leaves the target as it was.
                moves[..done]
                    .iter()
                    .rev()
                    .try_for_each(|(from, to)| fs::rename(to, from))?;
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Takes the advisory lock on a folder, unless another process has it.
fn try_lock_folder(folder: &Path) -> Option<File> {
    File::open(folder)
        .ok()
        .filter(|handle| handle.try_lock().is_ok())
}

/// Deletes the staging folders that killed processes left in `parent`. A folder whose process was
/// killed during a commit is kept, as it may hold the only copy of the replaced files.
fn remove_abandoned(parent: &Path) {
    let Ok(entries) = fs::read_dir(parent) else {
        return;
    };
    for entry in entries.flatten().filter(is_staging_entry) {
        let folder = entry.path();
        // An empty folder may be so new that its process has not locked it yet.
        let is_filled = fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some());
        if is_filled && !folder.join(REPLACED_FOLDER).exists() && try_lock_folder(&folder).is_some()
        {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

/// Whether `entry` is staged output, which does not count as one of the user's files.
fn is_staging_entry(entry: &fs::DirEntry) -> bool {
    entry
        .file_name()
        .to_string_lossy()
        .starts_with(STAGING_PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "old").unwrap();
        let failed = write_atomically(&path, |out| {
            out.write_all(b"new").and(Err(io::Error::other("full")))
        });
        assert!(failed.unwrap_err().to_string().contains("full"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_abandoned_folder_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let staged = StagedFolder::new(&folder.path().join("a/b"), false).unwrap();
        fs::write(staged.path().join("file"), "half").unwrap();
        drop(staged);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    #[cfg(unix)]
    fn a_killed_runs_folder_is_swept_and_a_live_runs_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let start = || StagedFolder::new(&folder.path().join("out"), false).unwrap();
        let live = start();
        // A killed process leaves a staging folder that nobody has locked.
        let killed = folder.path().join(".fulmen-staging-killed");
        fs::create_dir(&killed).unwrap();
        fs::write(live.path().join("file"), "half").unwrap();
        fs::write(killed.join("file"), "half").unwrap();
        // Starting another folder deletes the abandoned ones beside it.
        start();
        assert!(live.path().join("file").exists());
        assert!(!killed.exists());
    }

    #[test]
    fn overwriting_is_asked_for_and_keeps_other_files() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("notes"), "mine").unwrap();
        fs::write(folder.path().join("index"), "old").unwrap();
        assert!(matches!(
            StagedFolder::new(folder.path(), false),
            Err(FormatError::Occupied { .. })
        ));
        let staged = StagedFolder::new(folder.path(), true).unwrap();
        fs::write(staged.path().join("index"), "new").unwrap();
        staged.commit("index").unwrap();
        assert_eq!(fs::read(folder.path().join("index")).unwrap(), b"new");
        assert_eq!(fs::read(folder.path().join("notes")).unwrap(), b"mine");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
