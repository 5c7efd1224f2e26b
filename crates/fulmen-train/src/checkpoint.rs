//! Checkpoints of an unfinished run, from which the same command resumes.
//!
//! A run that writes to `OUT` keeps its live metrics and its last checkpoint in `OUT.training`.
//! A checkpoint is two files: `step-N.safetensors` and `state.json`. The state is written after its
//! tensors, and the old tensors are deleted after that, so a kill at any time leaves a valid pair.
//!
//! "Checkpoint" here means this saved state of a run. Elsewhere, a `Checkpoint` is a model's
//! weights.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use fulmen_formats::identity::{ModelIdentity, without_model};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{
    Encoding, FormatError, IoContext, MappedFiles, Matrix, TensorHeader, has_format,
    remove_abandoned, safetensors, sha256_files,
};
use fulmen_kernels::{Ops, try_to_vec};
use fulmen_models::Parameters;
use serde::{Deserialize, Serialize};

use crate::earlier_output::is_metrics_file;
use crate::error::{ResumeError, TrainError};
use crate::history::{METRICS_FILE, TrainingEvent, TrainingHistory, write_events};
use crate::optimizer::OptimizerState;
use crate::tensorboard::{LiveEventFile, remove_event_files};

/// The key of `made_from` (a run's provenance) that holds the settings, as JSON.
pub const SETTINGS_KEY: &str = "train_settings";
/// The settings that may change when a run resumes. `pass_tokens` limits the tokens in a forward
/// pass, and `recompute` turns on gradient checkpointing. Both affect the result only through
/// rounding, and a run that ran out of memory needs other values.
const MEMORY_SETTINGS: [&str; 2] = ["pass_tokens", "recompute"];

const STATE_FILE: &str = "state.json";
const TENSORS_FILE_PREFIX: &str = "step-";

// A stored tensor is named `GROUP/PARAMETER`, with one of these groups. "first" and "second" are
// AdamW's two moments.
const PARAMETERS_GROUP: &str = "value";
const EXP_AVG_GROUP: &str = "first";
const EXP_AVG_SQ_GROUP: &str = "second";
const BEST_PARAMETERS_GROUP: &str = "best";

/// The content of [`STATE_FILE`].
#[derive(Deserialize, Serialize)]
struct CheckpointState {
    made_from: MadeFrom,
    tensors_sha256: String,
    history: TrainingHistory,
}

impl Stored for CheckpointState {
    const FORMAT: &str = "fulmen-training-state";
    const VERSION: u64 = 1;
}

/// A loaded checkpoint.
#[derive(Default)]
pub struct TrainingCheckpoint {
    pub history: TrainingHistory,
    pub parameters: Parameters,
    pub optimizer_state: OptimizerState,
    /// The parameters at the best validation, or empty if there has been none.
    pub best_parameters: Parameters,
}

/// The folder `OUT.training`. Dropping this value removes the folder unless it holds a checkpoint.
pub struct CheckpointFolder {
    path: PathBuf,
    /// How many levels of folders were created for `path`, and are removed with it; at least 1.
    created_levels: usize,
    metrics_file: File,
    /// It is started by [`Self::load`], so a run that is refused leaves the earlier one's in place.
    event_file: Option<LiveEventFile>,
}

/// The folder `OUT.training` of a run that writes to `output`.
fn folder_for(output: &Path) -> Result<PathBuf, FormatError> {
    let absolute_output = output
        .canonicalize()
        .or_else(|_| std::path::absolute(output))
        .writing(output)?;
    // Collecting the components drops a trailing slash.
    let normalized_output: PathBuf = absolute_output.components().collect();
    Ok(normalized_output.with_added_extension("training"))
}

/// The file in which an unfinished run that writes to `output` keeps its provenance.
pub fn training_state_file(output: &Path) -> Result<PathBuf, FormatError> {
    Ok(folder_for(output)?.join(STATE_FILE))
}

impl CheckpointFolder {
    /// Opens or creates the folder for a run that writes to `output`.
    ///
    /// Fails if the folder has files of the same names that no run wrote. If it cannot be created,
    /// this logs a notice and returns `None`, as training can go on without checkpoints.
    pub fn open(output: &Path) -> Result<Option<Self>, TrainError> {
        let path = folder_for(output)?;
        let created_levels = path
            .ancestors()
            .take_while(|folder| !folder.exists())
            .count()
            .max(1);
        check_not_foreign(&path)?;
        remove_abandoned(&path);

        let metrics_file = match open_metrics_file(&path).writing(&path) {
            Ok(file) => file,
            Err(error) => {
                tracing::warn!("no checkpoints are kept: {error}");
                return Ok(None);
            }
        };
        Ok(Some(Self {
            path,
            created_levels,
            metrics_file,
            event_file: None,
        }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether there is an intact checkpoint of the run that `made_from` describes.
    pub fn has_checkpoint_of(&self, made_from: &MadeFrom) -> bool {
        self.read_history(made_from).is_ok()
    }

    /// Loads the checkpoint of the run that `made_from` describes, if there is one, and resets
    /// the metrics file and TensorBoard's event file to the checkpoint's events.
    ///
    /// `model_parameters` gives the names and shapes to load. A checkpoint that is damaged or
    /// belongs to another run is an error, unless `overwrite` allows deleting it.
    pub fn load(
        &mut self,
        made_from: &MadeFrom,
        model_parameters: &Parameters,
        ops: &Ops,
        overwrite: bool,
    ) -> Result<Option<TrainingCheckpoint>, TrainError> {
        let mut checkpoint = None;
        if self.has_checkpoint() {
            match self.read_checkpoint(made_from, model_parameters, ops) {
                Ok(found) => checkpoint = Some(found),
                Err(_) if overwrite => {
                    tracing::warn!(
                        "the checkpoint in {} is damaged or of another run, and is dropped",
                        self.path.display()
                    );
                    self.delete_checkpoint()?;
                }
                Err(error) => return Err(error),
            }
        }

        let has_old_metrics = self.metrics_file.metadata().is_ok_and(|old| old.len() > 0);
        if checkpoint.is_none() && has_old_metrics {
            tracing::warn!(
                "an earlier run left nothing to go on from, so this one starts at the \
                 first step"
            );
        }
        self.metrics_file.set_len(0).writing(&self.path)?;
        self.event_file = Some(LiveEventFile::replace_in(&self.path)?);
        if let Some(checkpoint) = &checkpoint {
            self.append_events(&checkpoint.history.events)?;
        }
        Ok(checkpoint)
    }

    fn read_checkpoint(
        &self,
        made_from: &MadeFrom,
        model_parameters: &Parameters,
        ops: &Ops,
    ) -> Result<TrainingCheckpoint, TrainError> {
        let cannot_resume = |cause: ResumeError| TrainError::CannotResume {
            folder: self.path.clone(),
            cause,
        };
        let history = self.read_history(made_from).map_err(cannot_resume)?;
        let tensors = safetensors::open(&self.tensors_path(&history))?;

        let load_group = |group: &str| -> Result<Parameters, TrainError> {
            let mut loaded = Parameters::new();
            for (name, parameter) in model_parameters {
                let stored = tensors
                    .get(&format!("{group}/{name}"))
                    .filter(|stored| stored.shape() == parameter.dims());
                let Some(stored) = stored else {
                    let name = name.clone();
                    return Err(cannot_resume(ResumeError::MissingTensor { name }));
                };
                let values = Matrix::from(stored.clone()).to_f32();
                loaded.insert(name.clone(), ops.tensor(values, parameter.dims()));
            }
            Ok(loaded)
        };
        let parameters = load_group(PARAMETERS_GROUP)?;
        let optimizer_state = OptimizerState {
            exp_avg: load_group(EXP_AVG_GROUP)?,
            exp_avg_sq: load_group(EXP_AVG_SQ_GROUP)?,
        };
        let best_parameters = match history.best_validation() {
            Some(_) => load_group(BEST_PARAMETERS_GROUP)?,
            None => Parameters::new(),
        };
        MappedFiles::from_iter(tensors.values().map(|tensor| tensor.bytes())).check()?;
        Ok(TrainingCheckpoint {
            history,
            parameters,
            optimizer_state,
            best_parameters,
        })
    }

    /// Reads the state file, and checks that the checkpoint is intact and belongs to this run.
    fn read_history(&self, made_from: &MadeFrom) -> Result<TrainingHistory, ResumeError> {
        let state = CheckpointState::load(&self.path.join(STATE_FILE))
            .map_err(|error| ResumeError::UnreadableState(Box::new(error)))?;

        let saved_model = ModelIdentity::recorded_in(&state.made_from);
        if let Some(part) = saved_model.difference(&ModelIdentity::recorded_in(made_from)) {
            return Err(ResumeError::DifferentModel { part });
        }
        let current_run = run_identity(made_from);
        let saved_run = run_identity(&state.made_from);
        for key in current_run.keys().chain(saved_run.keys()) {
            if current_run.get(key) != saved_run.get(key) {
                return Err(ResumeError::DifferentRun {
                    key: key.clone(),
                    saved_value: saved_run.get(key).cloned(),
                });
            }
        }

        let history = state.history;
        let tensors_are_intact = sha256_files(&[self.tensors_path(&history)])
            .is_ok_and(|sha256| sha256 == state.tensors_sha256);
        let steps_are_consecutive = history
            .steps()
            .map(|metrics| metrics.step)
            .eq(1..=history.completed_steps());
        if !tensors_are_intact || !steps_are_consecutive {
            return Err(ResumeError::Damaged);
        }
        Ok(history)
    }

    /// Adds events to TensorBoard's event file, and to the metrics file.
    pub fn append_events(&mut self, events: &[TrainingEvent]) -> Result<(), FormatError> {
        if let Some(event_file) = &mut self.event_file {
            event_file.append(events)?;
        }
        write_events(&mut self.metrics_file, events).writing(&self.path.join(METRICS_FILE))
    }

    /// Saves a checkpoint, and then deletes the previous one.
    pub fn save(
        &self,
        made_from: &MadeFrom,
        history: &TrainingHistory,
        parameters: &Parameters,
        optimizer_state: &OptimizerState,
        best_parameters: &Parameters,
    ) -> Result<(), FormatError> {
        let mut headers = Vec::new();
        let mut tensors = Vec::new();
        for (group, group_tensors) in [
            (PARAMETERS_GROUP, parameters),
            (EXP_AVG_GROUP, &optimizer_state.exp_avg),
            (EXP_AVG_SQ_GROUP, &optimizer_state.exp_avg_sq),
            (BEST_PARAMETERS_GROUP, best_parameters),
        ] {
            for (name, tensor) in group_tensors {
                headers.push(TensorHeader {
                    name: format!("{group}/{name}"),
                    encoding: Encoding::F32,
                    shape: tensor.dims().into(),
                });
                tensors.push(tensor);
            }
        }
        let tensors_path = self.tensors_path(history);
        safetensors::write(&tensors_path, &headers, |index, out| {
            let values = try_to_vec(tensors[index].clone()).map_err(io::Error::other)?;
            out.write_all(&Encoding::F32.encode(&values))
        })?;

        let state = CheckpointState {
            made_from: made_from.clone(),
            tensors_sha256: sha256_files(&[&tensors_path])?,
            history: history.clone(),
        };
        state.save(&self.path.join(STATE_FILE))?;
        self.remove_checkpoint_files(|file| file != tensors_path && !file.ends_with(STATE_FILE))
    }

    /// Deletes the checkpoint. The state file goes first, so that a kill never leaves a state file
    /// without its tensors.
    pub fn delete_checkpoint(&self) -> Result<(), FormatError> {
        self.remove_checkpoint_files(|file| file.ends_with(STATE_FILE))?;
        self.remove_checkpoint_files(|_| true)
    }

    /// Removes the files that `should_remove` selects. `should_remove` is asked only about
    /// checkpoint files, so other files are never touched.
    fn remove_checkpoint_files(
        &self,
        should_remove: impl Fn(&Path) -> bool,
    ) -> Result<(), FormatError> {
        for entry in fs::read_dir(&self.path).reading(&self.path)?.flatten() {
            let path = entry.path();
            if is_checkpoint_file(&path) && should_remove(&path) {
                fs::remove_file(&path).writing(&path)?;
            }
        }
        Ok(())
    }

    fn has_checkpoint(&self) -> bool {
        self.path.join(STATE_FILE).exists()
    }

    fn tensors_path(&self, history: &TrainingHistory) -> PathBuf {
        let step = history.completed_steps();
        self.path
            .join(format!("{TENSORS_FILE_PREFIX}{step}.safetensors"))
    }
}

impl Drop for CheckpointFolder {
    fn drop(&mut self) {
        // NFS keeps a deleted file in its folder for as long as it is open.
        self.event_file = None;
        if self.has_checkpoint()
            || remove_event_files(&self.path).is_err()
            || fs::remove_file(self.path.join(METRICS_FILE)).is_err()
        {
            return;
        }
        for folder in self.path.ancestors().take(self.created_levels) {
            // `remove_dir` fails on a folder that holds anything else, and that folder stays.
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
    }
}

fn is_checkpoint_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let step = name
        .strip_prefix(TENSORS_FILE_PREFIX)
        .and_then(|rest| rest.strip_suffix(".safetensors"));
    name == STATE_FILE || step.is_some_and(|step| step.parse::<usize>().is_ok())
}

/// Fails if `folder` is not a run's, and has a file that a run would replace or delete.
fn check_not_foreign(folder: &Path) -> Result<(), FormatError> {
    // A run creates its metrics first, and deletes them last.
    let is_of_a_run = is_metrics_file(&folder.join(METRICS_FILE))
        || has_format(&folder.join(STATE_FILE), CheckpointState::FORMAT);
    if is_of_a_run {
        return Ok(());
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.ends_with(METRICS_FILE) || is_checkpoint_file(&path) {
            return Err(FormatError::ForeignFile { path });
        }
    }
    Ok(())
}

fn open_metrics_file(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    File::options()
        .create(true)
        .append(true)
        .open(folder.join(METRICS_FILE))
}

/// What must be equal for a run to resume, besides the model: its rows' hashes, and its settings.
/// Each setting gets a key of its own, so that an error can name the one that differs.
pub fn run_identity(made_from: &MadeFrom) -> MadeFrom {
    let mut identity = without_model(made_from);
    let settings: serde_json::Map<String, serde_json::Value> = identity
        .remove(SETTINGS_KEY)
        .and_then(|settings| serde_json::from_str(&settings).ok())
        .unwrap_or_default();
    for (key, value) in settings {
        if !value.is_null() && !MEMORY_SETTINGS.contains(&key.as_str()) {
            identity.insert(key, value.to_string());
        }
    }
    identity
}
