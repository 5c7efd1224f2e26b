//! Deletes unfinished output: this process's on a signal, and that of processes that were killed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{claim, is_staging};

/// Each path that this process is staging, with the folders that were created above it.
static STAGED_PATHS: Mutex<BTreeMap<PathBuf, Vec<PathBuf>>> = Mutex::new(BTreeMap::new());
/// Held during a commit, so that [`abandon_staging`] cannot run in the middle of one.
static COMMIT_LOCK: Mutex<()> = Mutex::new(());

pub(super) fn lock_staged_paths() -> MutexGuard<'static, BTreeMap<PathBuf, Vec<PathBuf>>> {
    STAGED_PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn lock_commits() -> MutexGuard<'static, ()> {
    COMMIT_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cleans up in a process that is about to exit on a signal: waits for any commit, deletes the
/// unfinished output, and blocks all further output.
pub fn abandon_staging() {
    let commits = lock_commits();
    let staged = lock_staged_paths();
    for path in staged.keys() {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
    for created_parents in staged.values() {
        remove_empty_folders(created_parents);
    }
    // The locks are never released, so no other thread can stage or commit anything.
    std::mem::forget(commits);
    std::mem::forget(staged);
}

pub(super) fn remove_empty_folders(folders: &[PathBuf]) {
    for folder in folders {
        let _ = fs::remove_dir(folder);
    }
}

/// Deletes what killed processes were staging in `folder`. A live process holds a lock on what it
/// stages, so nothing is deleted where the file system has no locks.
pub fn remove_abandoned(folder: &Path) {
    let Ok(entries) = fs::read_dir(folder) else {
        return;
    };
    for entry in entries.flatten() {
        if !is_staging(&entry.file_name()) {
            continue;
        }
        let path = entry.path();
        // What cannot be deleted belongs to another user, and is in nobody's way.
        let _ = match entry.file_type() {
            Ok(kind) if kind.is_dir() => claim::remove_if_abandoned(&path),
            Ok(kind) if kind.is_file() => remove_if_unlocked(&path),
            _ => Ok(()),
        };
    }
}

fn remove_if_unlocked(path: &Path) -> std::io::Result<()> {
    // NFS grants an exclusive lock only on a file that is open for writing.
    let file = File::options().write(true).open(path)?;
    file.try_lock()?;
    fs::remove_file(path)
}
