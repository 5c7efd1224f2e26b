//! The ledger of a run, `run.json`, which lets a repeated run skip the stages that are finished.
//!
//! As in a build system, each stage is recorded with a hash of its inputs and a hash of its output.
//! A stage runs again if either hash has changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_decision::DecisionFile;
use fulmen_formats::manifest::FileStatus;
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, Manifest, StagedFolder, sha256, sha256_files};
use fulmen_models::{Adapter, AdapterConfig, Checkpoint};
use serde::{Deserialize, Serialize};

const LEDGER_FILE: &str = "run.json";

/// The content of `run.json`.
#[derive(Default, Deserialize, Serialize)]
struct FinishedStages {
    /// The digest of the identity of the model that the stages started from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model_identity: Option<String>,
    /// Each finished stage, by the name of the file or folder that it wrote.
    stages: BTreeMap<String, StageHashes>,
}

#[derive(Deserialize, Serialize)]
struct StageHashes {
    inputs_sha256: String,
    output_sha256: String,
}

impl Stored for FinishedStages {
    const FORMAT: &str = "fulmen-run";
    const VERSION: u64 = 1;
}

/// The file or folder that a stage wrote.
pub struct StageOutput {
    pub path: PathBuf,
    /// The hash of the content, which later stages count among their inputs.
    pub sha256: String,
}

/// The folder of a run, and the stages that are finished in it.
pub struct RunLedger {
    folder: PathBuf,
    finished: FinishedStages,
}

impl RunLedger {
    /// Opens the ledger in `folder`, or starts a new one. Stages overwrite their outputs, so the
    /// folder must be absent, be empty, or belong to an earlier run.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let path = folder.join(LEDGER_FILE);
        let finished = if path.exists() {
            FinishedStages::load(&path)?
        } else {
            check_usable_for_new_run(folder)?;
            FinishedStages::default()
        };
        Ok(Self {
            folder: folder.into(),
            finished,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Notes the identity of the run's model, which is an input of every stage. A ledger that names
    /// no model keeps its stages, and is taken to be of this model from now on.
    pub fn set_model(&mut self, identity: String) -> Result<(), FormatError> {
        let finished = &mut self.finished;
        match finished.model_identity.replace(identity.clone()) {
            Some(earlier) if earlier != identity => {
                for stage in finished.stages.values_mut() {
                    stage.inputs_sha256.clear();
                }
            }
            None if !finished.stages.is_empty() => finished.save(&self.folder.join(LEDGER_FILE))?,
            _ => {}
        }
        Ok(())
    }

    /// Calls `write_output` with the path of `output_name` in the run's folder. The call is skipped
    /// if that output is intact and was made from the same `inputs`.
    pub fn run_stage(
        &mut self,
        output_name: &str,
        inputs: impl Serialize,
        write_output: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<StageOutput> {
        let path = self.folder.join(output_name);
        let inputs_sha256 = sha256(serde_json::to_vec(&inputs)?);
        if let Some(recorded) = self.finished.stages.get(output_name)
            && recorded.inputs_sha256 == inputs_sha256
            && content_hash(&path).is_ok_and(|hash| hash == recorded.output_sha256)
        {
            tracing::info!("{} is up to date", path.display());
            return Ok(StageOutput {
                path,
                sha256: recorded.output_sha256.clone(),
            });
        }

        write_output(&path)?;
        let output_sha256 = content_hash(&path)?;
        let hashes = StageHashes {
            inputs_sha256,
            output_sha256: output_sha256.clone(),
        };
        self.finished.stages.insert(output_name.into(), hashes);
        self.finished.save(&self.folder.join(LEDGER_FILE))?;
        Ok(StageOutput {
            path,
            sha256: output_sha256,
        })
    }
}

/// Fails if `folder` cannot be written to, or holds files that a run did not put there.
fn check_usable_for_new_run(folder: &Path) -> Result<(), FormatError> {
    // A run that was stopped during training has no ledger yet, only an `adapter.training` folder.
    let is_training_checkpoint = |entry: std::fs::DirEntry| {
        entry
            .path()
            .extension()
            .is_some_and(|extension| extension == "training")
    };
    let has_only_checkpoints = folder
        .read_dir()
        .is_ok_and(|entries| entries.flatten().all(is_training_checkpoint));
    // `StagedFolder::new` checks that the folder can be written to. The temporary folder that it
    // creates is deleted again at once. The second argument says whether `folder` may already
    // hold files.
    match StagedFolder::new(folder, has_only_checkpoints) {
        Ok(_) => Ok(()),
        Err(FormatError::Occupied { .. }) => Err(FormatError::invalid(
            folder,
            "it holds files that are not from a run; choose another --out",
        )),
        Err(error) => Err(error),
    }
}

/// Hashes a stage's output, which is a release, a checkpoint, an adapter or a single file.
fn content_hash(path: &Path) -> Result<String, FormatError> {
    if path.join(Manifest::FILE).exists() {
        release_hash(path)
    } else if Checkpoint::has_weights(path) {
        let checkpoint =
            Checkpoint::open_folder(path).map_err(|error| FormatError::invalid(path, error))?;
        let mut files = checkpoint.files();
        files.push(path.join(DecisionFile::FILE));
        sha256_files(&files)
    } else if path.is_dir() {
        sha256_files(&[
            path.join(Adapter::WEIGHTS),
            path.join(AdapterConfig::FILE),
            path.join(DecisionFile::FILE),
        ])
    } else {
        sha256_files(&[path])
    }
}

/// Hashes a release's manifest, after checking that the release's files still match the manifest.
fn release_hash(folder: &Path) -> Result<String, FormatError> {
    let checks = Manifest::open(folder)?.verify(folder)?;
    if checks.iter().any(|check| check.status != FileStatus::Ok) {
        return Err(FormatError::invalid(
            folder,
            "the release differs from its manifest",
        ));
    }
    sha256_files(&[folder.join(Manifest::FILE)])
}
