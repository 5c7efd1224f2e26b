//! Changes a folder file by file, in a way that any process can finish after a kill.
//!
//! A *change* is a folder with the new files in `new`, and a plan that names the files to delete.
//! Renaming it to `.fulmen-pending` inside the target commits it. Every old file then leaves before
//! the first new one arrives, so the two outputs are never mixed.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::folder::FileSet;
use super::tree::{files_under, is_present, move_to, stays_inside};
use crate::stored::Stored;
use crate::{FormatError, IoContext};

pub(super) const PENDING_FOLDER: &str = ".fulmen-pending";
/// The subfolder of a change that holds the new files.
pub(super) const NEW_FOLDER: &str = "new";
/// The subfolder of a change to which the deleted files go first. Freeing gigabytes takes time.
const OLD_FOLDER: &str = "old";
const PLAN_FILE: &str = "plan.json";

/// What a change does besides adding its new files.
#[derive(Deserialize, Serialize)]
pub(super) struct Plan {
    /// The file that describes the rest, such as a manifest. It leaves first and arrives last.
    pub index: PathBuf,
    /// The files that are replaced or deleted.
    pub retired: FileSet,
}

impl Stored for Plan {
    const FORMAT: &str = "fulmen-pending";
    const VERSION: u64 = 1;
}

impl Plan {
    /// Writes the plan into the folder `change`.
    pub fn store(&self, change: &Path) -> io::Result<()> {
        let path = change.join(PLAN_FILE);
        fs::write(&path, self.to_stored().to_string())?;
        File::open(path)?.sync_all()
    }

    /// Makes those moves of the pending change in `folder` that have not been made yet, and then
    /// deletes the plan.
    pub fn move_files(&self, folder: &Path) -> io::Result<()> {
        let old = Path::new(PENDING_FOLDER).join(OLD_FOLDER);
        let new = Path::new(PENDING_FOLDER).join(NEW_FOLDER);

        let mut retired: Vec<&PathBuf> = self.retired.iter().collect();
        retired.sort_by_key(|file| (**file != self.index, file.components().count()));
        for file in retired {
            if is_present(&folder.join(file)) && !is_present(&folder.join(&old).join(file)) {
                move_within(folder, file, &old.join(file))?;
            }
        }

        // Files in subfolders, such as images, arrive before the files that refer to them.
        let mut added = files_under(&folder.join(&new))?;
        added.sort_by_key(|file| (*file == self.index, Reverse(file.components().count())));
        for file in &added {
            move_within(folder, &new.join(file), file)?;
        }

        for file in self
            .retired
            .iter()
            .filter(|file| stays_inside(folder, file))
        {
            let parents = file.ancestors().skip(1);
            for parent in parents.filter(|parent| !parent.as_os_str().is_empty()) {
                // This succeeds only for a folder that held nothing but deleted files.
                let _ = fs::remove_dir(folder.join(parent));
            }
        }
        // The plan goes before the old files. Without those, it would take the new ones for them.
        fs::remove_file(plan_path(folder))
    }
}

fn plan_path(folder: &Path) -> PathBuf {
    folder.join(PENDING_FOLDER).join(PLAN_FILE)
}

/// Moves a file to a free place. A plan may have come with a download, so its paths are checked.
fn move_within(folder: &Path, from: &Path, to: &Path) -> io::Result<()> {
    let is_inside = stays_inside(folder, from) && stays_inside(folder, to);
    if !is_inside || is_present(&folder.join(to)) {
        let message = format!("{} cannot be moved to {}", from.display(), to.display());
        return Err(io::Error::new(ErrorKind::AlreadyExists, message));
    }
    move_to(&folder.join(from), &folder.join(to))
}

/// Whether `folder` has a change with files that are yet to be moved.
pub(super) fn is_pending(folder: &Path) -> bool {
    plan_path(folder).exists()
}

/// Finishes the change that is pending in `folder`, if any, and deletes the files that it replaced.
pub(super) fn finish(folder: &Path) -> Result<(), FormatError> {
    let pending = folder.join(PENDING_FOLDER);
    if !pending.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    if is_pending(folder) {
        let plan = Plan::load(&plan_path(folder))?;
        plan.move_files(folder).writing(folder)?;
    }
    fs::remove_dir_all(&pending).writing(&pending)
}
