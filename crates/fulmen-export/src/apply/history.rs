//! The history of a model's refits: when each was applied, on what evidence, and what it replaced.
//!
//! A refit enters the history before its files change, and leaves it after they are restored. A
//! kill in between therefore leaves an entry whose files are all as they were before it. Such an
//! entry is *void*, and counts for nothing. The history is kept out of the files' own commit
//! because swapping in two files links every other file of their folder, and that disturbs any
//! command that is reading the weights.

use std::fs;
use std::path::{Path, PathBuf};

use fulmen_formats::stored::Stored;
use fulmen_formats::time::Timestamp;
use fulmen_formats::{FormatError, IoContext, calibration_history};
use fulmen_loader::ModelSource;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ChangedValue;
use super::edited_file::{EditedFile, FileState};

/// One use of `calibrate --apply` that changed a model.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Refit {
    /// When it was applied.
    pub time: Timestamp,
    /// The artifact's path, if it was applied to only one artifact of a release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<String>,
    /// The values that changed. Their files are named relative to the model or release.
    pub changes: Vec<ChangedValue>,
    /// The calibration file that was applied, with the evidence in its `made_from` and `fits`.
    pub applied: Value,
    /// The calibration file that the model's earlier values would make.
    pub replaced: Value,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct HistoryEntry {
    #[serde(flatten)]
    pub refit: Refit,
    pub files: Vec<EditedFile>,
}

#[derive(Default, Deserialize, Serialize)]
struct HistoryFile {
    /// The oldest comes first.
    refits: Vec<HistoryEntry>,
}

impl Stored for HistoryFile {
    const FORMAT: &str = calibration_history::FORMAT;
    const VERSION: u64 = 1;
}

/// The refits of a release, or of a model that is in no release.
pub struct CalibrationHistory {
    /// The canonical path of that release or model.
    owner: PathBuf,
    file: HistoryFile,
}

impl CalibrationHistory {
    /// The refits that were applied to the GGUF file or folder `model`, or to any part of its
    /// release, and were not undone. The oldest comes first.
    pub fn refits_of(model: &Path) -> Result<Vec<Refit>, FormatError> {
        let model = model.canonicalize().reading(model)?;
        let owner = ModelSource::release_of(&model)?.map_or(model, |release| release.folder);
        let mut history = Self::open(&owner)?;
        history.drop_void_entry()?;
        let entries = history.file.refits.into_iter();
        Ok(entries.map(|entry| entry.refit).collect())
    }

    pub(super) fn open(owner: &Path) -> Result<Self, FormatError> {
        let path = calibration_history::path_for(owner);
        let file = if path.exists() {
            HistoryFile::load(&path)?
        } else {
            HistoryFile::default()
        };
        Ok(Self {
            owner: owner.into(),
            file,
        })
    }

    pub(super) fn path(&self) -> PathBuf {
        calibration_history::path_for(&self.owner)
    }

    /// Adds the refit that is about to be committed, and saves the history.
    pub(super) fn record(mut self, entry: HistoryEntry) -> Result<(), FormatError> {
        self.drop_void_entry()?;
        self.file.refits.push(entry);
        self.save()
    }

    /// Takes the latest entry out, even if it is void. The file changes only at the next save.
    pub(super) fn take_latest(&mut self) -> Option<HistoryEntry> {
        self.file.refits.pop()
    }

    /// Writes the history. An empty one has no file, so undoing every refit leaves no trace.
    pub(super) fn save(&self) -> Result<(), FormatError> {
        let path = self.path();
        if self.file.refits.is_empty() {
            return fs::remove_file(&path).writing(&path);
        }
        self.file.save(&path)
    }

    fn drop_void_entry(&mut self) -> Result<(), FormatError> {
        let Some(latest) = self.file.refits.last() else {
            return Ok(());
        };
        for file in latest.files.iter().filter(|file| file.role.is_essential()) {
            if !matches!(file.state(&self.owner)?, FileState::AsBefore) {
                return Ok(());
            }
        }
        self.file.refits.pop();
        Ok(())
    }
}
