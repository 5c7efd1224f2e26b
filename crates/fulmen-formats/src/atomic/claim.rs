//! A claim: one process's right to write a target, and a private folder to work in.
//!
//! A claim is a hidden folder whose name follows from the target's. It holds a lock file, and the
//! owner's work folder. The operating system releases the lock if the owner is killed, and the next
//! writer then takes the claim over. Without locks, as on some network file systems, a live owner
//! cannot be told from a dead one. The later writer then always takes over, and the earlier one
//! fails when it finds its work folder gone.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::fs::OFlags;

use super::cleanup::{lock_staged_paths, remove_abandoned, remove_empty_folders};
use super::destination::is_same_file;
use super::{STAGING_PREFIX, stand_in};
use crate::{FormatError, IoContext, sha256};

/// This file has one byte while a writer holds its lock, and is empty while a cleaner does.
const LOCK_FILE: &str = "lock";
/// A file in the work folder that disappears if the claim is taken over.
const OWNER_FILE: &str = "owner";
/// Version 0.1.0 moved replaced files into this subfolder, where a kill could leave the only copy.
const REPLACED_FOLDER: &str = ".replaced";
/// How long a writer waits before it looks again at a lock that is taken.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How often a claim's folder is created before an error that it is missing counts as final.
const CREATE_ATTEMPTS: usize = 8;
/// How many hex digits of the hash of a target's name are in the name of its claim.
const NAME_DIGITS: usize = 16;

/// Dropping a claim releases it, and deletes its work folder.
pub(super) struct Claim {
    target: PathBuf,
    folder: PathBuf,
    work: PathBuf,
    lock: Option<File>,
}

impl Claim {
    /// Claims `target` in the folder above it, which is created if necessary.
    pub fn beside(target: &Path) -> Result<Self, FormatError> {
        let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else {
            return Err(io::Error::from(ErrorKind::InvalidFilename)).writing(target);
        };
        // A hash always fits in a file name, which the prefix and a long name would not.
        let hash = sha256(name.as_encoded_bytes());
        Self::take(target, parent, &hash[..NAME_DIGITS])
    }

    /// Claims the existing folder `target` from within.
    pub fn inside(target: &Path) -> Result<Self, FormatError> {
        Self::take(target, target, "contents")
    }

    fn take(target: &Path, parent: &Path, name: &str) -> Result<Self, FormatError> {
        remove_abandoned(parent);
        let folder = parent.join(format!("{STAGING_PREFIX}{name}"));
        let created_parents: Vec<PathBuf> = parent
            .ancestors()
            .take_while(|ancestor| !ancestor.exists())
            .map(Path::to_owned)
            .collect();

        let mut staged_paths = lock_staged_paths();
        let Some(lock) = lock_for_writing(&folder).writing(target)? else {
            return Err(FormatError::InUse {
                path: target.into(),
            });
        };
        remove_work_folders(&folder).writing(target)?;
        let work = create_work_folder(&folder).writing(target)?;
        staged_paths.insert(folder.clone(), created_parents);
        Ok(Self {
            target: target.into(),
            folder,
            work,
            lock: Some(lock),
        })
    }

    /// A folder that no other process writes to.
    pub fn work(&self) -> &Path {
        &self.work
    }

    /// Fails if another writer has taken the claim over.
    pub fn check_held(&self) -> Result<(), FormatError> {
        if self.work.join(OWNER_FILE).exists() {
            return Ok(());
        }
        Err(FormatError::InUse {
            path: self.target.clone(),
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut staged_paths = lock_staged_paths();
        let created_parents = staged_paths.remove(&self.folder).unwrap_or_default();
        let is_held = self.check_held().is_ok();
        // The next writer deletes whatever a failure leaves here.
        if remove_work_folder(&self.folder, &self.work).is_ok()
            && is_held
            && let Some(lock) = self.lock.take()
        {
            let _ = release(&self.folder, lock);
        }
        remove_empty_folders(&created_parents);
    }
}

/// Deletes the claim at `folder` if no process holds it.
pub(super) fn remove_if_abandoned(folder: &Path) -> io::Result<()> {
    if folder.join(REPLACED_FOLDER).exists() {
        return Ok(());
    }
    let lock = open_lock(folder)?;
    lock.try_lock()?;
    if !is_current(&lock, folder) {
        return Ok(());
    }
    lock.set_len(0)?;
    remove_work_folders(folder)?;
    release(folder, lock)
}

/// Creates and locks the claim at `folder`. Returns `None` if another writer holds it.
fn lock_for_writing(folder: &Path) -> io::Result<Option<File>> {
    loop {
        let lock = create_lock(folder)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            thread::sleep(RETRY_INTERVAL);
            if lock.metadata()?.len() > 0 {
                return Ok(None);
            }
        } else if is_current(&lock, folder) {
            lock.set_len(1)?;
            return Ok(Some(lock));
        }
    }
}

fn create_lock(folder: &Path) -> io::Result<File> {
    let create = || {
        fs::create_dir_all(folder)?;
        // The claim's contents get deleted, so a link to another folder must not pass for one.
        if fs::symlink_metadata(folder)?.is_symlink() {
            return Err(ErrorKind::NotADirectory.into());
        }
        open_lock(folder)
    };
    // A process that releases the claim may delete the folder between two of those steps.
    for _ in 1..CREATE_ATTEMPTS {
        if let Ok(lock) = create() {
            return Ok(lock);
        }
    }
    create()
}

fn open_lock(folder: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(OFlags::NOFOLLOW.bits().cast_signed())
        .open(folder.join(LOCK_FILE))
}

/// Whether `lock` is still the claim's lock file. Its last owner may have deleted it.
fn is_current(lock: &File, folder: &Path) -> bool {
    match (lock.metadata(), fs::metadata(folder.join(LOCK_FILE))) {
        (Ok(opened), Ok(named)) => is_same_file(&opened, &named),
        _ => false,
    }
}

fn release(folder: &Path, lock: File) -> io::Result<()> {
    fs::remove_file(folder.join(LOCK_FILE))?;
    // NFS keeps a deleted file in its folder for as long as it is open.
    drop(lock);
    fs::remove_dir(folder)
}

fn create_work_folder(folder: &Path) -> io::Result<PathBuf> {
    let work = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(folder)?
        .keep();
    File::create_new(work.join(OWNER_FILE))?;
    Ok(work)
}

/// Deletes what earlier owners left in the claim at `folder`.
fn remove_work_folders(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_work_folder(folder, &entry.path())?;
        } else if entry.file_name() != LOCK_FILE {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn remove_work_folder(folder: &Path, work: &Path) -> io::Result<()> {
    // The owner's file goes first, so that a live owner cannot commit half of its work.
    let _ = fs::remove_file(work.join(OWNER_FILE));
    stand_in::discard_spare(work, folder.parent().unwrap_or(folder))?;
    fs::remove_dir_all(work)
}
