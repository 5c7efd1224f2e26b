//! Lets a name such as `<data>` stand in for the temporary file that holds a host's rows.
//!
//! Everything but the opening of the file sees only the name. Messages and outputs therefore never
//! show a temporary path, and the paths in the rows are relative to the current folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static FILES_BY_NAME: Mutex<BTreeMap<PathBuf, PathBuf>> = Mutex::new(BTreeMap::new());

fn lock_files() -> MutexGuard<'static, BTreeMap<PathBuf, PathBuf>> {
    FILES_BY_NAME.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Replaces the names that stand in for files of rows or of questions.
pub fn set_stand_ins(files_by_name: BTreeMap<PathBuf, PathBuf>) {
    *lock_files() = files_by_name;
}

/// The file that `path` stands in for, or else `path` itself.
pub(crate) fn file_behind(path: &Path) -> PathBuf {
    let file = lock_files().get(path).cloned();
    file.unwrap_or_else(|| path.to_owned())
}
