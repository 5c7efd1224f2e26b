//! The file or folder that `calibrate --apply` changes, claimed from before it is read until the
//! change is committed.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fulmen_formats::manifest::FileListing;
use fulmen_formats::{FileClaim, FormatError, StagedFile, StagedFolder};

pub(super) enum ApplyOutput {
    /// A GGUF file that no manifest lists.
    File(FileClaim),
    /// A folder that holds the model and every manifest that may list its files.
    Folder(Box<StagedFolder>),
}

impl ApplyOutput {
    /// Claims the outermost of `model`, its `release`, and any folder with a manifest of H2O's that
    /// may list one of the `stores`.
    pub fn claim(
        model: &Path,
        release: Option<&Path>,
        stores: &[PathBuf],
    ) -> Result<Self, FormatError> {
        let h2o_folders = stores
            .iter()
            .flat_map(|store| store.ancestors().skip(1).take(2))
            .filter(|folder| FileListing::find_h2o(folder).is_some());
        let outermost = h2o_folders
            .chain(release)
            .chain([model])
            .min_by_key(|path| path.components().count())
            .unwrap_or(model);
        if outermost.is_dir() {
            Ok(Self::Folder(Box::new(StagedFolder::new(outermost, true)?)))
        } else {
            Ok(Self::File(FileClaim::new(outermost)?))
        }
    }

    /// Writes a new version of `file`, without replacing the file yet.
    pub fn stage(
        &self,
        file: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<StagedFile, FormatError> {
        match self {
            Self::File(_) => StagedFile::new(file, write),
            Self::Folder(folder) => folder.stage_edit(file, write),
        }
    }

    /// Fails if a later writer has taken over, as it does on a file system without locks.
    pub fn check_held(&self) -> Result<(), FormatError> {
        match self {
            Self::File(claim) => claim.check_held(),
            Self::Folder(folder) => folder.check_held(),
        }
    }

    /// Replaces all the files together.
    pub fn commit(&self, staged: Vec<StagedFile>) -> Result<(), FormatError> {
        match self {
            Self::File(claim) => {
                claim.check_held()?;
                staged.into_iter().try_for_each(StagedFile::commit)
            }
            Self::Folder(folder) => folder.commit_edits(&staged),
        }
    }
}
