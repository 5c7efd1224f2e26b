//! The folder beside a run's output that holds its live metrics and its last checkpoint.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fulmen_engine::log;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{
    Encoding, FormatError, IoContext, Matrix, TensorHeader, safetensors, sha256_files,
};
use fulmen_kernels::{Ops, try_to_vec};
use fulmen_models::Parameters;
use serde::{Deserialize, Serialize};

use crate::history::{Event, History};

pub const METRICS: &str = "metrics.jsonl";
/// The key of `made_from` that holds the settings, as JSON.
pub const SETTINGS: &str = "train_settings";
/// These change the result only by rounding, and a run that ran out of memory needs other values.
const MEMORY_SETTINGS: [&str; 2] = ["pass_tokens", "recompute"];
const STATE: &str = "state.json";
const TENSORS_PREFIX: &str = "step-";
/// The parameters, AdamW's two moments, and the parameters at the best validation, if there was one.
const GROUPS: [&str; 4] = ["value", "first", "second", "best"];

/// It is written after its tensors, and theirs are deleted after it is replaced, so a kill leaves a whole pair.
#[derive(Deserialize, Serialize)]
struct State {
    made_from: MadeFrom,
    tensors_sha256: String,
    history: History,
}

impl Stored for State {
    const FORMAT: &str = "fulmen-training-state";
    const VERSION: u64 = 1;
}

/// Dropping it removes the folder, unless that holds a checkpoint.
pub struct Workspace {
    pub folder: PathBuf,
    /// How many folders were made for it, itself included.
    made: usize,
    /// Its lock keeps a second run out.
    metrics: File,
}

pub fn write_events<'a>(
    out: &mut dyn Write,
    events: impl IntoIterator<Item = &'a Event>,
) -> io::Result<()> {
    events
        .into_iter()
        .try_for_each(|event| out.write_all(format!("{}\n", serde_json::json!(event)).as_bytes()))
}

/// What must be the same for a run to go on: its inputs, and each setting by its own name.
fn identity(made_from: &MadeFrom) -> MadeFrom {
    let mut identity = made_from.clone();
    let settings: serde_json::Map<_, _> = identity
        .remove(SETTINGS)
        .and_then(|settings| serde_json::from_str(&settings).ok())
        .unwrap_or_default();
    let binding = settings
        .into_iter()
        .filter(|(key, value)| !value.is_null() && !MEMORY_SETTINGS.contains(&key.as_str()));
    identity.extend(binding.map(|(key, value)| (key, value.to_string())));
    identity
}

impl Workspace {
    /// Fails if another run holds it. The inner error says why there can be none.
    pub fn open(out: &Path) -> Result<Result<Self, FormatError>, FormatError> {
        let whole = out
            .canonicalize()
            .or_else(|_| std::path::absolute(out))
            .writing(out)?;
        let folder = PathBuf::from_iter(whole.components()).with_added_extension("training");
        let made = folder
            .ancestors()
            .take_while(|folder| !folder.exists())
            .count()
            .max(1);
        let open = || {
            fs::create_dir_all(&folder).and_then(|()| {
                File::options()
                    .create(true)
                    .append(true)
                    .open(folder.join(METRICS))
            })
        };
        match open().writing(&folder) {
            Ok(metrics) if matches!(metrics.try_lock(), Err(fs::TryLockError::WouldBlock)) => {
                Err(FormatError::invalid(
                    out,
                    "another run is training into it; wait for that, or choose another --out",
                ))
            }
            opened => Ok(opened.map(|metrics| Self {
                folder,
                made,
                metrics,
            })),
        }
    }

    fn tensors_path(&self, history: &History) -> PathBuf {
        self.folder
            .join(format!("{TENSORS_PREFIX}{}.safetensors", history.done()))
    }

    /// The checkpoint of this very run, if there is one. Any other is an error, or with `overwrite` is dropped.
    pub fn load(
        &mut self,
        made_from: &MadeFrom,
        like: &Parameters,
        ops: &Ops,
        overwrite: bool,
    ) -> Result<Option<(History, [Parameters; 4])>, FormatError> {
        let found = match self
            .folder
            .join(STATE)
            .exists()
            .then(|| self.read(made_from, like, ops))
            .transpose()
        {
            Err(_) if overwrite => {
                log(format_args!(
                    "notice: the checkpoint in {} is damaged or of another run, and is dropped",
                    self.folder.display()
                ));
                self.discard().map(|()| None)
            }
            found => found,
        }?;
        if found.is_none() && self.metrics.metadata().is_ok_and(|log| log.len() > 0) {
            log(format_args!(
                "notice: an earlier run left nothing to go on from, so this one starts at the first step"
            ));
        }
        self.metrics.set_len(0).writing(&self.folder)?;
        self.log(found.iter().flat_map(|(history, _)| &history.events))?;
        Ok(found)
    }

    fn read(
        &self,
        made_from: &MadeFrom,
        like: &Parameters,
        ops: &Ops,
    ) -> Result<(History, [Parameters; 4]), FormatError> {
        let refusal = |reason: &str| {
            FormatError::invalid(
                &self.folder,
                format!("{reason}; pass --overwrite to start again"),
            )
        };
        let state =
            State::load(&self.folder.join(STATE)).map_err(|error| refusal(&error.to_string()))?;
        let [now, then] = [made_from, &state.made_from].map(identity);
        if let Some(key) = now
            .keys()
            .chain(then.keys())
            .find(|key| now.get(*key) != then.get(*key))
        {
            let then = then.get(key).map_or("not set", String::as_str);
            return Err(refusal(&format!(
                "it holds an unfinished run whose {key} was {then}. Repeat that run's command"
            )));
        }
        let path = self.tensors_path(&state.history);
        if sha256_files(&[&path]).ok() != Some(state.tensors_sha256)
            || !state
                .history
                .steps()
                .map(|step| step.step)
                .eq(1..=state.history.done())
        {
            return Err(refusal("its checkpoint is damaged"));
        }
        let (stored, mut groups) = (safetensors::open(&path)?, <[Parameters; 4]>::default());
        for (group, prefix) in groups
            .iter_mut()
            .zip(GROUPS)
            .take(3 + usize::from(state.history.best().is_some()))
        {
            for (name, like) in like {
                let tensor = stored
                    .get(&format!("{prefix}/{name}"))
                    .filter(|tensor| tensor.shape() == like.dims());
                let tensor =
                    tensor.ok_or_else(|| refusal(&format!("its checkpoint lacks {name}")))?;
                group.insert(
                    name.clone(),
                    ops.tensor(Matrix::from(tensor.clone()).to_f32(), like.dims()),
                );
            }
        }
        Ok((state.history, groups))
    }

    pub fn log<'a>(
        &mut self,
        events: impl IntoIterator<Item = &'a Event>,
    ) -> Result<(), FormatError> {
        write_events(&mut self.metrics, events).writing(&self.folder.join(METRICS))
    }

    pub fn save(
        &self,
        made_from: &MadeFrom,
        history: &History,
        groups: [&Parameters; 4],
    ) -> Result<(), FormatError> {
        let named = groups.into_iter().zip(GROUPS).flat_map(|(group, prefix)| {
            group.iter().map(move |(name, tensor)| {
                (
                    TensorHeader {
                        name: format!("{prefix}/{name}"),
                        encoding: Encoding::F32,
                        shape: tensor.dims().into(),
                    },
                    tensor,
                )
            })
        });
        let ((headers, tensors), path): ((Vec<_>, Vec<_>), _) =
            (named.unzip(), self.tensors_path(history));
        safetensors::write(&path, &headers, |at, out| {
            let values = try_to_vec(tensors[at].clone()).map_err(std::io::Error::other)?;
            out.write_all(&Encoding::F32.encode(&values))
        })?;
        State {
            made_from: made_from.clone(),
            tensors_sha256: sha256_files(&[&path])?,
            history: history.clone(),
        }
        .save(&self.folder.join(STATE))?;
        self.remove_files(|file| file != path && !file.ends_with(STATE))
    }

    /// Deletes the checkpoint.
    pub fn discard(&self) -> Result<(), FormatError> {
        self.remove_files(|file| file.ends_with(STATE))?;
        self.remove_files(|_| true)
    }

    /// Only checkpoints' files are offered, and what a killed write left.
    fn remove_files(&self, is_stale: impl Fn(&Path) -> bool) -> Result<(), FormatError> {
        for entry in fs::read_dir(&self.folder).reading(&self.folder)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_ours = name == STATE
                || (name.starts_with(TENSORS_PREFIX) && name.ends_with(".safetensors"))
                || name.starts_with(fulmen_formats::STAGING_PREFIX);
            if is_ours && is_stale(&entry.path()) {
                fs::remove_file(entry.path()).writing(&entry.path())?;
            }
        }
        Ok(())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if !self.folder.join(STATE).exists() {
            // A folder that holds anything else stays.
            let _ = fs::remove_file(self.folder.join(METRICS)).and_then(|()| {
                self.folder
                    .ancestors()
                    .take(self.made)
                    .try_for_each(fs::remove_dir)
            });
        }
    }
}
