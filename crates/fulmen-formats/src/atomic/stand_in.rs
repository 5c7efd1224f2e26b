//! Makes the change of a folder appear in one step.
//!
//! A *stand-in* is a folder of hard links that looks as the target will after the change. The two
//! are exchanged, the real folder is changed out of sight, and they are exchanged again. Simply
//! keeping the stand-in would strand any shell or container that has the real folder open.
//!
//! The *spare* is whichever of the two is out of sight. After a kill, the other one is whole.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::folder::FileSet;
use super::tree::{files_under, link_to, move_to, walk};

const SPARE_FOLDER: &str = "spare";
const RECORD_FILE: &str = "spare.json";
/// A folder with more of the user's entries than this is a place of work, and is left where it is.
const MAX_KEPT_ENTRIES: usize = 10_000;
const OWNER_ACCESS: u32 = 0o700;

/// What is needed to delete a spare.
#[derive(Deserialize, Serialize)]
struct SpareRecord {
    target_name: OsString,
    /// The files of the spare that also have a name in the target, or that the change deletes.
    inodes: BTreeSet<u64>,
}

/// Puts a stand-in at `target`, which has the files under `new` in place of the `retired` ones.
/// Returns where the real folder is now, which is in `work`.
///
/// This fails, with the target as it was, on a mount point or without hard links or exchanges.
pub(super) fn put_in_place(
    target: &Path,
    new: &Path,
    retired: &FileSet,
    work: &Path,
) -> io::Result<PathBuf> {
    let retired_folders: BTreeSet<&Path> =
        retired.iter().flat_map(|file| file.ancestors()).collect();
    let mut inodes = BTreeSet::new();
    let mut kept_files = Vec::new();
    let mut folders = Vec::new();
    for found in walk(target) {
        let (relative, entry) = found?;
        if entry.file_type().is_dir() {
            folders.push(relative);
        } else {
            inodes.insert(entry.metadata()?.ino());
            if !retired.contains(&relative) {
                kept_files.push(relative);
            }
        }
        if kept_files.len() + folders.len() > MAX_KEPT_ENTRIES {
            return Err(ErrorKind::TooManyLinks.into());
        }
    }
    let new_files = files_under(new)?;
    for file in &new_files {
        inodes.insert(new.join(file).symlink_metadata()?.ino());
    }
    let record = SpareRecord {
        target_name: target.file_name().unwrap_or_default().into(),
        inodes,
    };
    let record_path = work.join(RECORD_FILE);
    fs::write(&record_path, serde_json::to_vec(&record)?)?;
    File::open(record_path)?.sync_all()?;

    let spare = work.join(SPARE_FOLDER);
    fs::create_dir(&spare)?;
    copy_permissions(target, &spare)?;
    for file in &kept_files {
        link_to(&target.join(file), &spare.join(file))?;
    }
    for file in &new_files {
        link_to(&new.join(file), &spare.join(file))?;
    }
    for folder in &folders {
        let copy = spare.join(folder);
        if copy.is_dir() || !retired_folders.contains(folder.as_path()) {
            fs::create_dir_all(&copy)?;
            copy_permissions(&target.join(folder), &copy)?;
        }
    }
    exchange(&spare, target)?;
    Ok(spare)
}

fn copy_permissions(from: &Path, to: &Path) -> io::Result<()> {
    let mode = from.metadata()?.mode();
    fs::set_permissions(to, Permissions::from_mode(mode | OWNER_ACCESS))
}

/// Gives each of two folders the other's path, in one step.
#[cfg(any(target_os = "linux", target_os = "macos"))]
pub(super) fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};

    Ok(renameat_with(
        CWD,
        first,
        CWD,
        second,
        RenameFlags::EXCHANGE,
    )?)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub(super) fn exchange(_first: &Path, _second: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// Deletes the spare in `work`, if there is one. Its target is in the folder `parent`. A file that
/// another program saved during the change may be in the spare alone, and moves to the target.
pub(super) fn discard_spare(work: &Path, parent: &Path) -> io::Result<()> {
    let spare = work.join(SPARE_FOLDER);
    if !spare.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    let record: SpareRecord = serde_json::from_slice(&fs::read(work.join(RECORD_FILE))?)?;
    let name = Path::new(&record.target_name).file_name();
    let target = parent.join(name.ok_or(ErrorKind::InvalidData)?);
    let is_recorded = |path: &Path| {
        let metadata = path.symlink_metadata();
        metadata.map(|metadata| record.inodes.contains(&metadata.ino()))
    };
    for found in walk(&spare) {
        let (relative, entry) = found?;
        if entry.file_type().is_dir() {
            // A read-only folder could not be emptied.
            let _ = copy_permissions(entry.path(), entry.path());
        } else if !is_recorded(entry.path())? {
            let destination = target.join(relative);
            if is_recorded(&destination).is_ok_and(|is_recorded| !is_recorded) {
                let message = format!("{} was saved twice", entry.path().display());
                return Err(io::Error::new(ErrorKind::AlreadyExists, message));
            }
            move_to(entry.path(), &destination)?;
        }
    }
    fs::remove_dir_all(spare)
}
