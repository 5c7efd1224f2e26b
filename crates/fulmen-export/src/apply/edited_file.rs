//! What a model's history keeps about one file that a refit changed.
//!
//! Files are named relative to the history's *owner*, which is a release or a model, so the history
//! holds no path of this machine and stays true when its owner is moved.

use std::fs;
use std::path::{Component, Path, PathBuf};

use fulmen_formats::reversal::Reversal;
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, IoContext, Manifest, SharedBytes, home, sha256};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::refusal::ApplyRefusal;
use crate::card::CARD_FILES;

/// The folder under the machine's data folder that holds each [`PrivateReversal`].
const PRIVATE_FOLDER: &str = "replaced";

/// Why a refit changes a file.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FileRole {
    Calibration,
    Manifest,
    H2oManifest,
    ModelCard,
}

impl FileRole {
    /// The role of a file that changes only because it describes one with a calibration.
    pub fn of_description(path: &Path) -> Self {
        if path.ends_with(Manifest::FILE) {
            Self::Manifest
        } else if CARD_FILES.iter().any(|card| path.ends_with(card)) {
            Self::ModelCard
        } else {
            Self::H2oManifest
        }
    }

    /// Whether a refit can be undone only while the file is as the refit left it. H2O's manifest
    /// also lists other models, and a model card is there to be edited.
    pub fn is_essential(self) -> bool {
        matches!(self, Self::Calibration | Self::Manifest)
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct EditedFile {
    /// The path relative to the owner. It is `.` if the owner is this GGUF file.
    pub file: String,
    pub role: FileRole,
    /// Whether the splices are kept on the machine, and are missing here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_private: bool,
    #[serde(flatten)]
    pub reversal: Reversal,
}

/// How a file compares with its versions before and after a refit.
pub(super) enum FileState {
    AsBefore,
    /// With the file's content.
    AsApplied(SharedBytes),
    /// It has been changed or deleted since.
    Other,
}

/// A reversal whose bytes name a server or a path, and so must not be shared with the model.
#[derive(Deserialize, Serialize)]
struct PrivateReversal {
    reversal: Reversal,
}

impl Stored for PrivateReversal {
    const FORMAT: &str = "fulmen-replaced-bytes";
    const VERSION: u64 = 1;
}

impl EditedFile {
    pub fn new(owner: &Path, path: &Path, role: FileRole, reversal: Reversal) -> Self {
        Self {
            file: relative_name(owner, path),
            role,
            is_private: false,
            reversal,
        }
    }

    /// The file's path. The name may come from anyone's history, so check the path before writing.
    pub fn path(&self, owner: &Path) -> PathBuf {
        path_of(owner, &self.file)
    }

    pub fn state(&self, owner: &Path) -> Result<FileState, FormatError> {
        let path = self.path(owner);
        let before = self.reversal.before.as_ref();
        if !path.is_file() {
            return Ok(before.map_or(FileState::AsBefore, |_| FileState::Other));
        }
        let content = SharedBytes::map(&path)?;
        if before.is_some_and(|before| before.matches(&content)) {
            Ok(FileState::AsBefore)
        } else if self.reversal.after.matches(&content) {
            Ok(FileState::AsApplied(content))
        } else {
            Ok(FileState::Other)
        }
    }

    /// Moves the replaced bytes to the machine's data folder.
    pub fn make_private(&mut self, owner: &Path) -> Result<(), FormatError> {
        let folder = private_folder(owner)?;
        fs::create_dir_all(&folder).writing(&folder)?;
        let reversal = self.reversal.clone();
        PrivateReversal { reversal }.save(&folder.join(self.private_name()))?;
        self.reversal.splices.clear();
        self.is_private = true;
        Ok(())
    }

    /// The reversal with its splices, wherever those are kept.
    pub fn whole_reversal(&self, owner: &Path) -> Result<Reversal, FormatError> {
        if !self.is_private {
            return Ok(self.reversal.clone());
        }
        let path = private_folder(owner)?.join(self.private_name());
        if !path.exists() {
            let refusal = ApplyRefusal::ReplacedElsewhere;
            return Err(FormatError::invalid(&self.path(owner), refusal));
        }
        Ok(PrivateReversal::load(&path)?.reversal)
    }

    fn private_name(&self) -> String {
        let versions = json!([self.reversal.before, self.reversal.after]);
        format!("{}.json", sha256(versions.to_string()))
    }
}

fn private_folder(owner: &Path) -> Result<PathBuf, FormatError> {
    let folder = home::data_folder().map(|data| data.join(PRIVATE_FOLDER));
    folder.ok_or_else(|| FormatError::invalid(owner, ApplyRefusal::NoDataFolder))
}

/// The name of `path` relative to `owner`. Both are canonical.
pub(super) fn relative_name(owner: &Path, path: &Path) -> String {
    let mut name = PathBuf::new();
    for ancestor in owner.ancestors() {
        if let Ok(rest) = path.strip_prefix(ancestor) {
            name.extend(rest);
            break;
        }
        name.push(Component::ParentDir);
    }
    if name.as_os_str().is_empty() {
        name.push(Component::CurDir);
    }
    name.display().to_string()
}

/// The inverse of [`relative_name`]. The file system would refuse `..` after a GGUF file's name.
pub(super) fn path_of(owner: &Path, name: &str) -> PathBuf {
    let mut path = owner.to_owned();
    for component in Path::new(name).components() {
        match component {
            Component::ParentDir => _ = path.pop(),
            Component::Normal(part) => path.push(part),
            _ => {}
        }
    }
    path
}
