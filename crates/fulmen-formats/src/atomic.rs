//! Output that appears whole or not at all: written beside its target, then renamed.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use tempfile::{Builder, NamedTempFile, TempDir};

use crate::{FormatError, IoContext};

const SYNC_INTERVAL: Duration = Duration::from_millis(100);
/// What the name of anything that is still being written starts with.
pub const STAGING_PREFIX: &str = ".fulmen-staging-";
/// Inside a staging folder: where a commit puts what it replaces.
const REPLACED: &str = ".replaced";

/// What this process is staging. Commits hold the lock too.
static STAGED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn staged() -> MutexGuard<'static, Vec<PathBuf>> {
    STAGED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a staging file or folder, and notes its path.
fn stage<T: AsRef<Path>>(make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut staged = staged();
    staged.retain(|path| path.exists());
    make().inspect(|made| staged.push(made.as_ref().into()))
}

/// For a process that is about to end: waits for any commit, deletes what is unfinished, and blocks all further output.
pub fn abandon_staging() {
    let staged = staged();
    staged
        .iter()
        .for_each(|path| _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)));
    std::mem::forget(staged);
}

/// The nearest folder above `path` that exists. Staging there creates nothing that a failure would leave.
fn existing_parent(path: &Path) -> &Path {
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
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(256).read_to_end(&mut start))
        .is_ok()
        && String::from_utf8_lossy(&start).contains(&format!("\"{format}\""))
}

/// Fails now if a file of `format` could not be written at `path`, so that long work is not lost at its
/// end, or if it would replace anything but an empty file or one of the same format.
pub fn check_writable(path: &Path, format: &str) -> Result<(), FormatError> {
    if path.exists()
        && !(path.is_file()
            && (path.metadata().reading(path)?.len() == 0 || has_format(path, format)))
    {
        let reason =
            format!("it exists and is not a {format} file, so it is not replaced; name another");
        return Err(FormatError::invalid(path, reason));
    }
    tempfile::tempfile_in(existing_parent(path))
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

/// A file that is written, and not yet in its place. Dropping it without [`commit`](Self::commit) removes it.
pub struct StagedFile {
    staging: NamedTempFile,
    target: PathBuf,
}

impl StagedFile {
    /// Writes a file for `target`. It has the permissions of the one that it will replace.
    pub fn new(
        target: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self, FormatError> {
        let attempt = || {
            // `File::create_new` gives the usual permissions; a temporary file's own are private.
            let staging = stage(|| {
                Builder::new()
                    .prefix(STAGING_PREFIX)
                    .make_in(existing_parent(target), |at| File::create_new(at))
            })?;
            // Some file systems have none.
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

    /// Where it is now.
    pub fn path(&self) -> &Path {
        self.staging.path()
    }

    /// Where it will be.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Moves it into place.
    pub fn commit(self) -> Result<(), FormatError> {
        Self::commit_all([self])
    }

    /// Moves each into place, and no signal comes between them.
    pub fn commit_all(files: impl IntoIterator<Item = Self>) -> Result<(), FormatError> {
        let _uninterrupted = staged();
        files
            .into_iter()
            .try_for_each(|file| rename_into_place(file.path(), &file.target).writing(&file.target))
    }
}

/// The disk takes a large file while the rest is still being made, so that little is left to wait for.
fn write_and_sync(
    file: &File,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    thread::scope(|scope| {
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

/// A folder that is filled out of sight. Dropping it without [`commit`](Self::commit) removes it.
pub struct StagedFolder {
    staging: TempDir,
    target: PathBuf,
    /// Tells other runs that the folder is in use. The system releases it if this one is killed.
    _lock: Option<File>,
}

impl StagedFolder {
    /// Starts a folder for `target`, which must be absent or empty unless `overwrite` is set.
    pub fn new(target: &Path, overwrite: bool) -> Result<Self, FormatError> {
        let exists = target.exists();
        if exists
            && fs::read_dir(target)
                .writing(target)?
                .any(|entry| !entry.is_ok_and(|entry| is_staging(&entry)))
            && !overwrite
        {
            return Err(FormatError::Occupied {
                path: target.into(),
            });
        }
        // An existing folder may be a mount point, which nothing can be renamed into from outside.
        let beside = if exists {
            target
        } else {
            existing_parent(target)
        };
        let beside = if beside.as_os_str().is_empty() {
            Path::new(".")
        } else {
            beside
        };
        remove_abandoned(beside);
        let staging =
            stage(|| Builder::new().prefix(STAGING_PREFIX).tempdir_in(beside)).writing(target)?;
        Ok(Self {
            _lock: lock(staging.path()),
            staging,
            target: target.into(),
        })
    }

    /// Where to write the folder's files.
    pub fn path(&self) -> &Path {
        self.staging.path()
    }

    /// Sends the files to another folder than the one that was named first.
    pub fn redirect(&mut self, target: PathBuf) {
        self.target = target;
    }

    /// Moves the files into place. In an existing folder, entries of the same name are replaced,
    /// others are kept, and `index` (the file that describes the rest) arrives last.
    pub fn commit(self, index: &str) -> Result<(), FormatError> {
        let _uninterrupted = staged();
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
        let replaced = self.path().join(REPLACED);
        fs::create_dir(&replaced)?;
        // Old entries step aside, index first, and are deleted only afterwards: freeing gigabytes takes time.
        let old = names
            .iter()
            .rev()
            .filter(|name| self.target.join(name).symlink_metadata().is_ok());
        let mut moves =
            Vec::from_iter(old.map(|name| (self.target.join(name), replaced.join(name))));
        moves.extend(
            names
                .iter()
                .map(|name| (self.path().join(name), self.target.join(name))),
        );
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(error) = fs::rename(from, to) {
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

fn lock(folder: &Path) -> Option<File> {
    File::open(folder)
        .ok()
        .filter(|handle| handle.try_lock().is_ok())
}

/// Deletes what killed runs left in `parent`, unless they were killed while replacing files.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent)
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_staging)
    {
        let folder = entry.path();
        // An empty one may be so new that it is not locked yet.
        let is_filled = fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some());
        if is_filled && !folder.join(REPLACED).exists() && lock(&folder).is_some() {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

/// What a killed run left behind does not count as the user's files.
fn is_staging(entry: &fs::DirEntry) -> bool {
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
        let (live, killed) = (start(), folder.path().join(".fulmen-staging-killed"));
        fs::create_dir(&killed).unwrap();
        [live.path(), &killed]
            .iter()
            .for_each(|staging| fs::write(staging.join("file"), "half").unwrap());
        start();
        assert!(live.path().join("file").exists() && !killed.exists());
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
