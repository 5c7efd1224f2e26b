//! What this machine remembers of a training, and what must not be shared with its result: the
//! fingerprints of the training questions, and the path of a local base model. It also keeps the
//! training's warnings, for later reports.
//!
//! The trained model carries only the record's id, in its provenance (`made_from`).

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use fulmen_formats::home::data_folder;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, sha256};
use serde::{Deserialize, Serialize};

use crate::reads::TrainedOn;

const RECORDS_FOLDER: &str = "training";
const BASES_FILE: &str = "bases.json";
const WARNINGS_FILE: &str = "warnings.json";
const LOCK_FILE: &str = "lock";

/// Why a training cannot be recorded.
#[derive(Debug, thiserror::Error)]
#[error(
    "the list of training questions cannot be kept on this machine ({0}); set FULMEN_HOME to a \
     folder that you can write to"
)]
struct Unwritable(io::Error);

/// The absolute paths of the base model. The same training may have run on several copies of it.
#[derive(Default, Deserialize, Serialize)]
struct BasePaths {
    paths: Vec<PathBuf>,
}

impl Stored for BasePaths {
    const FORMAT: &str = "fulmen-training-bases";
    const VERSION: u64 = 1;
}

/// What a finished training warned of.
#[derive(Deserialize, Serialize)]
struct TrainingWarnings {
    warnings: Vec<String>,
}

impl Stored for TrainingWarnings {
    const FORMAT: &str = "fulmen-training-warnings";
    const VERSION: u64 = 1;
}

/// The folder of one training's record. It need not exist.
pub struct TrainingRecord {
    folder: PathBuf,
}

impl TrainingRecord {
    /// The provenance key of a record's id.
    pub const KEY: &str = "training_id";

    /// The id of the training whose inputs are `made_from`. It is a hash of what the trained model
    /// shows anyway, so it reveals nothing, and the same inputs still give the same bytes.
    pub fn id_of(made_from: &MadeFrom) -> String {
        sha256(serde_json::json!(made_from).to_string())
    }

    /// The record with this id. Returns `None` for a user without a home, or for a malformed id.
    pub fn find(id: &str) -> Option<Self> {
        // The id comes from a model's files, and must not lead out of the folder of records.
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        let folder = data_folder()?.join(RECORDS_FOLDER).join(id);
        Some(Self { folder })
    }

    /// The training questions, if they were recorded on this machine.
    pub fn trained_on(&self) -> Result<Option<TrainedOn>, FormatError> {
        TrainedOn::in_folder(&self.folder)
    }

    /// The paths that the base model had, from the oldest to the latest.
    pub fn base_paths(&self) -> Result<Vec<PathBuf>, FormatError> {
        let file = self.folder.join(BASES_FILE);
        if !file.exists() {
            return Ok(Vec::new());
        }
        Ok(BasePaths::load(&file)?.paths)
    }

    /// What the training warned of, if it ran on this machine.
    pub fn warnings(&self) -> Result<Vec<String>, FormatError> {
        let file = self.folder.join(WARNINGS_FILE);
        if !file.exists() {
            return Ok(Vec::new());
        }
        Ok(TrainingWarnings::load(&file)?.warnings)
    }

    /// Replaces the warnings in a record that [`add`](Self::add) has created.
    pub fn set_warnings(&self, warnings: &[String]) -> Result<(), FormatError> {
        if self.warnings().is_ok_and(|recorded| recorded == warnings) {
            return Ok(());
        }
        let _lock = self
            .create_and_lock()
            .map_err(|cause| FormatError::invalid(&self.folder, Unwritable(cause)))?;
        let warnings = warnings.to_vec();
        TrainingWarnings { warnings }.save(&self.folder.join(WARNINGS_FILE))
    }

    /// Adds questions and a base model's path to the record with this id, which is created if
    /// necessary.
    pub fn add(id: &str, questions: &TrainedOn, base: Option<&Path>) -> Result<(), FormatError> {
        let Some(record) = Self::find(id) else {
            let cause = io::Error::other("there is no home folder");
            return Err(FormatError::invalid(Path::new(id), Unwritable(cause)));
        };
        let _lock = record
            .create_and_lock()
            .map_err(|cause| FormatError::invalid(&record.folder, Unwritable(cause)))?;

        let mut recorded = record.trained_on()?.unwrap_or_default();
        if recorded.extend(questions) {
            recorded.save(&record.folder.join(TrainedOn::FILE))?;
        }
        let mut paths = record.base_paths()?;
        if let Some(base) = base
            && !paths.iter().any(|path| path == base)
        {
            paths.push(base.into());
            BasePaths { paths }.save(&record.folder.join(BASES_FILE))?;
        }
        Ok(())
    }

    /// Creates the folder for its owner alone, and keeps other writers out until the result is
    /// dropped.
    fn create_and_lock(&self) -> io::Result<File> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;

        let file = File::create(self.folder.join(LOCK_FILE))?;
        match file.lock() {
            // Some clusters' file systems have no locks, which must not prevent training there.
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            _ => Ok(file),
        }
    }
}
