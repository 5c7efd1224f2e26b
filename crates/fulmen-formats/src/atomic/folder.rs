//! Writes a folder: staged under a claim, and then swapped in whole.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::claim::Claim;
use super::cleanup::lock_commits;
use super::destination::Destination;
use super::file::StagedFile;
use super::pending::{self, NEW_FOLDER, PENDING_FOLDER, Plan};
use super::tree::{self, is_present};
use super::{is_work_in_progress, stand_in};
use crate::{FormatError, IoContext, sha256_files};

/// The subfolder of a claim's work folder in which the change is prepared.
const CHANGE_FOLDER: &str = "change";

/// Paths of files, relative to a folder.
pub type FileSet = BTreeSet<PathBuf>;

/// A folder that is being filled under a temporary name, while no other command may write to its
/// target. Dropping it without [`commit`](Self::commit) removes it.
pub struct StagedFolder {
    /// The target as the caller spelled it, for messages.
    given: PathBuf,
    target: PathBuf,
    overwrite: bool,
    /// The folder that holds [`Self::path`], and at the commit a plan.
    change: PathBuf,
    path: PathBuf,
    /// The claim within the target, if that exists. Files are then staged there, because a folder
    /// can be a mount point, or pass its group on to new files.
    inside: Option<Claim>,
    /// The claim above the target. An existing target can do without it.
    beside: Option<Claim>,
}

impl StagedFolder {
    /// Starts a folder for `target`, which must be absent or empty unless `overwrite` is set.
    pub fn new(target: &Path, overwrite: bool) -> Result<Self, FormatError> {
        let given = target;
        let target = Destination::folder(given).writing(given)?;
        // A kill must not leave the user's shell in a folder that was moved out of sight.
        let holds_current_folder = env::current_dir().is_ok_and(|path| path.starts_with(&target));
        let mut beside = None;
        if !holds_current_folder {
            match Claim::beside(&target) {
                Ok(claim) => beside = Some(claim),
                Err(FormatError::Io { .. }) if target.is_dir() => {}
                Err(error) => return Err(error),
            }
        }
        let mut inside = None;
        let change = match &beside {
            Some(claim) if !target.is_dir() => claim.work().join(CHANGE_FOLDER),
            _ => {
                let claim = inside.insert(Claim::inside(&target)?);
                pending::finish(&target)?;
                claim.work().join(CHANGE_FOLDER)
            }
        };
        let staged = Self {
            given: given.into(),
            target,
            overwrite,
            path: change.join(NEW_FOLDER),
            change,
            inside,
            beside,
        };
        staged.check_vacant()?;
        fs::create_dir_all(&staged.path).writing(given)?;
        Ok(staged)
    }

    /// Where to write the folder's files.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that have been written so far.
    pub fn files(&self) -> Result<FileSet, FormatError> {
        let files = tree::files_under(&self.path).reading(&self.path)?;
        Ok(files.into_iter().collect())
    }

    /// Moves the files that have been written to a staged folder for another target.
    pub fn redirect(self, target: &Path) -> Result<Self, FormatError> {
        self.check_held()?;
        let redirected = Self::new(target, true)?;
        fs::rename(&self.path, &redirected.path).writing(target)?;
        Ok(redirected)
    }

    /// Fails if the files so far would replace any in the target besides `own`, which are those of
    /// an earlier output. A file that already has the right content is no conflict.
    pub fn check_conflicts(&self, own: &FileSet) -> Result<(), FormatError> {
        self.redundant_files(own).map(drop)
    }

    /// Swaps the files in for `own`, which are those of an earlier output. Every other file of the
    /// target stays. `index` is the file that describes the rest, such as a manifest.
    pub fn commit(self, index: &str, own: &FileSet) -> Result<(), FormatError> {
        self.swap_in(Path::new(index), own)
    }

    /// Saves the output in `source` at `target`, in place of the one that was saved there before.
    /// `own_files` lists the files of the output in a folder. Links serve as copies if they can.
    pub fn save_copy(
        source: &Path,
        target: &Path,
        index: &str,
        own_files: impl Fn(&Path) -> FileSet,
    ) -> Result<(), FormatError> {
        let mut files = own_files(source);
        files.retain(|file| source.join(file).is_file());
        if files.is_empty() {
            return Ok(());
        }
        let staged = Self::new(target, true)?;
        for file in files {
            let from = source.join(&file);
            let to = staged.path.join(&file);
            if tree::link_to(&from, &to).is_err() {
                fs::copy(&from, &to).writing(target)?;
            }
        }
        staged.commit(index, &own_files(target))
    }

    /// Writes a new version of `file`, a path under the target, for [`Self::commit_edits`].
    pub fn stage_edit(
        &self,
        file: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<StagedFile, FormatError> {
        StagedFile::new_in(&self.change, file, write)
    }

    /// Swaps all the `edits` in together. The last one is the index.
    pub fn commit_edits(&self, edits: &[StagedFile]) -> Result<(), FormatError> {
        let mut edited = FileSet::new();
        let mut index = Path::new("");
        for edit in edits {
            let relative = edit.target().strip_prefix(&self.target);
            let relative = relative.map_err(io::Error::other).writing(edit.target())?;
            tree::move_to(edit.path(), &self.path.join(relative)).writing(edit.target())?;
            edited.insert(relative.into());
            index = relative;
        }
        self.swap_in(index, &edited)
    }

    /// Fails if a later writer has taken over, as it does on a file system without locks.
    pub fn check_held(&self) -> Result<(), FormatError> {
        for claim in [&self.inside, &self.beside].into_iter().flatten() {
            claim.check_held()?;
        }
        Ok(())
    }

    fn check_vacant(&self) -> Result<(), FormatError> {
        if self.overwrite || !self.target.exists() {
            return Ok(());
        }
        for entry in fs::read_dir(&self.target).writing(&self.given)? {
            if !is_work_in_progress(&entry.writing(&self.given)?.file_name()) {
                return Err(FormatError::Occupied {
                    path: self.given.clone(),
                });
            }
        }
        Ok(())
    }

    /// The staged files that the target already has, with the same content, besides `own`.
    fn redundant_files(&self, own: &FileSet) -> Result<Vec<PathBuf>, FormatError> {
        let mut redundant = Vec::new();
        for file in self.files()? {
            let existing = self.target.join(&file);
            let blocked_parent = tree::blocked_parent(&self.target, &file);
            let is_own = own.contains(&file) && !existing.is_dir();
            if blocked_parent.is_none() && (is_own || !is_present(&existing)) {
                continue;
            }
            let staged = self.path.join(&file);
            if !existing.is_file() || sha256_files(&[&existing])? != sha256_files(&[&staged])? {
                let path = blocked_parent.unwrap_or_else(|| self.given.join(&file));
                return Err(FormatError::ForeignFile { path });
            }
            redundant.push(staged);
        }
        Ok(redundant)
    }

    fn swap_in(&self, index: &Path, own: &FileSet) -> Result<(), FormatError> {
        let _uninterrupted = lock_commits();
        self.check_held()?;
        if !self.target.exists() {
            return fs::rename(&self.path, &self.target).writing(&self.given);
        }
        self.check_vacant()?;
        for file in self.redundant_files(own)? {
            fs::remove_file(&file).writing(&self.given)?;
        }
        let is_file_of_target = |file: &&PathBuf| {
            let metadata = self.target.join(file).symlink_metadata();
            tree::stays_inside(&self.target, file) && metadata.is_ok_and(|found| !found.is_dir())
        };
        let plan = Plan {
            index: index.into(),
            retired: own.iter().filter(is_file_of_target).cloned().collect(),
        };

        let files = self.files()?;
        if let Some(file) = files.first()
            && files.len() == 1
            && plan.retired.is_subset(&files)
        {
            let outcome = tree::move_to(&self.path.join(file), &self.target.join(file));
            return outcome.writing(&self.given);
        }
        self.change_target(&plan).writing(&self.given)?;
        pending::finish(&self.target)
    }

    /// Makes the change behind a stand-in if that is possible, and otherwise leaves it pending.
    fn change_target(&self, plan: &Plan) -> io::Result<()> {
        plan.store(&self.change)?;
        let hidden_target = self.beside.as_ref().and_then(|claim| {
            stand_in::put_in_place(&self.target, &self.path, &plan.retired, claim.work()).ok()
        });
        let Some(hidden_target) = hidden_target else {
            return fs::rename(&self.change, self.target.join(PENDING_FOLDER));
        };
        // What was staged within the target has moved with it.
        let change = match self.change.strip_prefix(&self.target) {
            Ok(relative) => hidden_target.join(relative),
            Err(_) => self.change.clone(),
        };
        fs::rename(change, hidden_target.join(PENDING_FOLDER))?;
        plan.move_files(&hidden_target)?;
        stand_in::exchange(&hidden_target, &self.target)
    }
}

/// Finishes a commit to `folder` that a kill interrupted, so that the folder can be read. There is
/// something to finish only where no stand-in was possible.
pub fn finish_interrupted_commit(folder: &Path) -> Result<(), FormatError> {
    if pending::is_pending(folder) {
        StagedFolder::new(folder, true)?;
    }
    Ok(())
}
