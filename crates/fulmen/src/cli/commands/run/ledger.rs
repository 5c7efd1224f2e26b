//! The ledger of a run, `run.json`, which lets a repeated run skip the stages that are finished.
//!
//! As in a build system, each stage is recorded with a hash of its inputs and a hash of its output.
//! A stage runs again if either hash has changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_calibrate::report;
use fulmen_data::ReadsHeader;
use fulmen_decision::{Calibration, DecisionFile};
use fulmen_formats::manifest::FileStatus;
use fulmen_formats::stored::Stored;
use fulmen_formats::{
    FileClaim, FormatError, Manifest, check_not_input, check_writable, finish_interrupted_commit,
    is_work_in_progress, sha256, sha256_files, sha256_files_and_bytes,
};
use fulmen_models::{Adapter, AdapterConfig, Checkpoint};
use serde::{Deserialize, Serialize};

use super::applied;
use super::stages::{CALIBRATION_READS, RELEASE_READS};

const LEDGER_FILE: &str = "run.json";
/// The single files that the stages write, each with its format.
const STAGE_FILES: [(&str, &str); 5] = [
    (CALIBRATION_READS, ReadsHeader::FORMAT),
    ("calibration.json", Calibration::FORMAT),
    ("calibration.html", report::FORMAT),
    ("test-reads-before.jsonl", ReadsHeader::FORMAT),
    (RELEASE_READS, ReadsHeader::FORMAT),
];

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

/// The folder that a stage is about to replace.
pub struct EarlierOutput {
    path: PathBuf,
    /// The folder `NAME.previous`.
    previous_path: PathBuf,
    recorded_sha256: Option<String>,
}

impl EarlierOutput {
    /// Where to keep the folder. A run that was killed before it could record a new output has kept
    /// the recorded one already, and that one stays.
    pub fn place_to_keep(&self) -> Option<&Path> {
        let is_recorded =
            |path: &Path| content_hash(path).is_ok_and(|hash| Some(hash) == self.recorded_sha256);
        let is_kept = is_recorded(&self.previous_path) && !is_recorded(&self.path);
        (!is_kept).then_some(self.previous_path.as_path())
    }
}

/// The folder of a run, and the stages that are finished in it.
pub struct RunLedger {
    folder: PathBuf,
    finished: FinishedStages,
    /// Keeps a second run out of the folder.
    claim: FileClaim,
}

impl RunLedger {
    /// Opens the ledger in `folder`, or starts a new one. Stages overwrite their outputs, so the
    /// folder must be absent, be empty, or belong to an earlier run.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let path = folder.join(LEDGER_FILE);
        let claim = FileClaim::new(&path)?;
        let finished = if path.exists() {
            FinishedStages::load(&path)?
        } else {
            check_usable_for_new_run(folder)?;
            FinishedStages::default()
        };
        Ok(Self {
            folder: folder.into(),
            finished,
            claim,
        })
    }

    /// Fails if a stage would replace a file of the user's, or one of the run's `inputs`.
    pub fn check_files_replaceable(&self, inputs: &[PathBuf]) -> Result<(), FormatError> {
        for (name, format) in STAGE_FILES {
            let path = self.folder.join(name);
            check_writable(&path, format)?;
            check_not_input(&path, inputs)?;
        }
        Ok(())
    }

    /// For each stage that a run may start with, the file that says which model the stage used.
    pub fn first_outputs(&self) -> Result<Vec<PathBuf>, FormatError> {
        let adapter = self.folder.join("adapter");
        Ok(vec![
            fulmen_train::training_state_file(&adapter)?,
            adapter.join(DecisionFile::FILE),
            self.folder.join(CALIBRATION_READS),
            self.folder.join("release").join(Manifest::FILE),
        ])
    }

    pub fn earlier_output(&self, output_name: &str) -> EarlierOutput {
        let path = self.folder.join(output_name);
        let recorded = self.finished.stages.get(output_name);
        EarlierOutput {
            previous_path: path.with_added_extension("previous"),
            path,
            recorded_sha256: recorded.map(|stage| stage.output_sha256.clone()),
        }
    }

    /// Makes a stage run again, whatever its inputs.
    pub fn mark_outdated(&mut self, output_name: &str) {
        if let Some(recorded) = self.finished.stages.get_mut(output_name) {
            recorded.inputs_sha256.clear();
        }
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

    /// Whether the output is still as its stage wrote it.
    pub fn is_intact(&self, output_name: &str) -> bool {
        let hash = content_hash(&self.folder.join(output_name));
        let recorded = self.finished.stages.get(output_name);
        recorded.is_some_and(|stage| hash.is_ok_and(|hash| hash == stage.output_sha256))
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
        finish_interrupted_commit(&path)?;
        let recorded = self.finished.stages.get(output_name);
        let has_same_inputs = recorded.is_some_and(|stage| stage.inputs_sha256 == inputs_sha256);
        if let Some(recorded) = recorded
            && has_same_inputs
            && let Ok(hash) = content_hash(&path)
        {
            if hash == recorded.output_sha256 {
                tracing::info!("{} is up to date", path.display());
                return Ok(StageOutput { path, sha256: hash });
            }
            // Version 0.1.0 left no mark in a release to which it applied temperatures.
            ensure!(
                !Manifest::is_in(&path),
                "{} was changed by another command, and exporting it again would undo that; move \
                 it away",
                path.display()
            );
        }

        // The ledger is saved first too. After a kill, the stage's new output could otherwise pass
        // for the user's files, or for another command's change.
        let ledger_path = self.folder.join(LEDGER_FILE);
        if has_same_inputs {
            self.mark_outdated(output_name);
        }
        self.finished.save(&ledger_path)?;
        write_output(&path)?;
        self.claim.check_held()?;
        let output_sha256 = content_hash(&path)?;
        let hashes = StageHashes {
            inputs_sha256,
            output_sha256: output_sha256.clone(),
        };
        self.finished.stages.insert(output_name.into(), hashes);
        self.finished.save(&ledger_path)?;
        Ok(StageOutput {
            path,
            sha256: output_sha256,
        })
    }
}

/// Fails if `folder` holds files that a run did not put there.
fn check_usable_for_new_run(folder: &Path) -> Result<(), FormatError> {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        // A run that was stopped during training has no ledger yet, only this folder.
        let name = entry.file_name();
        if name != "adapter.training" && !is_work_in_progress(&name) {
            return Err(FormatError::invalid(
                folder,
                "it holds files that are not from a run; choose another --out",
            ));
        }
    }
    Ok(())
}

/// Hashes a stage's output, which is a release, a checkpoint, an adapter or a single file.
/// Temperatures that were applied to a model do not change its hash.
fn content_hash(path: &Path) -> Result<String, FormatError> {
    if path.join(Manifest::FILE).exists() {
        release_hash(path)
    } else if Checkpoint::has_weights(path) {
        let checkpoint =
            Checkpoint::open_folder(path).map_err(|error| FormatError::invalid(path, error))?;
        let decision = applied::decision_as_trained(path)?;
        sha256_files_and_bytes(&checkpoint.files(), decision.as_bytes())
    } else if path.is_dir() {
        let files = [path.join(Adapter::WEIGHTS), path.join(AdapterConfig::FILE)];
        let decision = applied::decision_as_trained(path)?;
        sha256_files_and_bytes(&files, decision.as_bytes())
    } else {
        sha256_files(&[path])
    }
}

/// Hashes a release's manifest, after checking that the release's files still match the manifest.
fn release_hash(folder: &Path) -> Result<String, FormatError> {
    let manifest = Manifest::open(folder)?;
    let checks = manifest.verify(folder)?;
    if checks.iter().any(|check| check.status != FileStatus::Ok) {
        return Err(FormatError::invalid(
            folder,
            "the release differs from its manifest",
        ));
    }
    match applied::hash_before_apply(&manifest) {
        Some(hash) => Ok(hash.clone()),
        None => sha256_files(&[folder.join(Manifest::FILE)]),
    }
}
