//! The models that the server answers with: a base model, and any adapters on its weights.
//!
//! A read is one prompt's label logits. With `--log-reads`, each model appends its reads to a file,
//! from which temperatures can be fitted later.
//!
//! A self-check is a request whose right answer is stored with the model. The server runs those
//! requests at start-up, to detect a damaged file or a device that computes wrongly.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use fulmen_data::ReadLog;
use fulmen_engine::{Decider, EngineError};
use fulmen_formats::MappedFiles;
use fulmen_formats::identity::Lineage;
use fulmen_loader::ErrorFormatter;

use crate::api_error::{ApiError, MAX_QUOTED_NAME_CHARS, first_chars};
use crate::error::{DeviceFault, ServerError};
use crate::options::ServerOptions;

/// The model names that clients send when their user names no model. `jev-latest` is the default of
/// TypeSafe's SDK, and benchmark programs also send `default`.
const PLACEHOLDER_NAMES: [&str; 2] = ["jev-latest", "default"];

/// The result of a start-up after which the server keeps running.
pub enum StartupOutcome {
    Ready(ServedModels),
    /// A model failed a self-check. Every request gets this error.
    SelfCheckFailed(Arc<EngineError>),
}

/// A model that is warmed up and ready for requests.
pub struct ServedModel {
    /// The loaded model, with its tokenizer, calibration and serving settings.
    pub decider: Decider,
    /// The model's identity, and the models that it was exported from.
    pub lineage: Lineage,
    pub self_checks_passed: usize,
    read_log: Option<Mutex<ReadLog>>,
}

impl ServedModel {
    pub fn name(&self) -> &str {
        &self.decider.policy.model_name
    }

    /// The files that the model's weights are read from, which are the same for every replica.
    pub fn mapped_files(&self) -> &MappedFiles {
        self.decider.engines[0].mapped_files()
    }

    /// Locks the model's log of reads, if the server keeps one.
    pub fn lock_read_log(&self) -> Option<MutexGuard<'_, ReadLog>> {
        let read_log = self.read_log.as_ref()?;
        Some(read_log.lock().expect("nothing panics under this lock"))
    }
}

/// All the served models. The first is the default model, and the others are adapters.
pub struct ServedModels(Vec<Arc<ServedModel>>);

impl ServedModels {
    /// Warms up each model and runs its self-checks.
    ///
    /// A failed self-check is not an `Err`, because the server stays up to report it.
    pub fn warm_up(
        deciders: Vec<Decider>,
        options: &ServerOptions,
    ) -> Result<StartupOutcome, ServerError> {
        let startup_error = |error: EngineError| ServerError::Startup(Box::new(error));
        let cache_bytes_per_model = options.cache_bytes / deciders.len();
        let mut models = Vec::new();
        for (index, mut decider) in deciders.into_iter().enumerate() {
            let is_adapter = index > 0;
            let lineage = decider.files.lineage().cloned();
            let lineage = lineage.map_err(|error| startup_error(error.into()))?;
            decider.engines[0].mapped_files().record_checksums();
            let read_log = open_read_log(&decider, options, is_adapter).map_err(startup_error)?;
            decider.warm_up().map_err(startup_error)?;

            let self_check = if options.self_check {
                decider.run_self_checks()
            } else {
                Ok(0)
            };
            let self_checks_passed = match self_check {
                Ok(count) => count,
                Err(error) => {
                    // A restart may cure a device fault, so the process exits after one. A restart
                    // would not cure a wrong answer.
                    return match find_device_fault(&decider) {
                        Some(fault) => Err(ServerError::Device(fault)),
                        None => Ok(StartupOutcome::SelfCheckFailed(Arc::new(error))),
                    };
                }
            };

            for engine in &mut decider.engines {
                engine.cache_records(cache_bytes_per_model);
            }
            models.push(Arc::new(ServedModel {
                decider,
                lineage,
                self_checks_passed,
                read_log,
            }));
        }
        Ok(StartupOutcome::Ready(Self(models)))
    }

    pub fn all(&self) -> &[Arc<ServedModel>] {
        &self.0
    }

    pub fn default_model(&self) -> &Arc<ServedModel> {
        &self.0[0]
    }

    pub fn adapters(&self) -> &[Arc<ServedModel>] {
        &self.0[1..]
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|model| model.name()).collect()
    }

    /// Finds a model by its full name, or else by its name without the `owner/` prefix.
    pub fn find(&self, name: &str) -> Result<&Arc<ServedModel>, ApiError> {
        if let Some(model) = self.0.iter().find(|model| model.name() == name) {
            return Ok(model);
        }
        for model in &self.0 {
            if let Some((_owner, short_name)) = model.name().split_once('/')
                && short_name == name
            {
                return Ok(model);
            }
        }
        Err(ApiError::UnknownModel {
            name: first_chars(name, MAX_QUOTED_NAME_CHARS),
            served: self.names().into_iter().map(String::from).collect(),
        })
    }

    /// Like [`find`](Self::find), but returns the default model if the name is missing or is a
    /// placeholder. A server with only one model accepts any name, as H2O's server does.
    pub fn find_or_default(&self, name: Option<&str>) -> Result<&Arc<ServedModel>, ApiError> {
        let Some(name) = name else {
            return Ok(self.default_model());
        };
        match self.find(name) {
            Err(_) if self.0.len() == 1 || PLACEHOLDER_NAMES.contains(&name) => {
                Ok(self.default_model())
            }
            found => found,
        }
    }

    /// Reads every model's calibration from its file again. If any file cannot be read, or is
    /// another model's, no model's calibration changes.
    pub fn reload_calibrations(&self, describe_error: ErrorFormatter) -> Result<(), ApiError> {
        let calibrations = self
            .0
            .iter()
            .map(|model| model.decider.files.reread_calibration())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| {
                ApiError::ReloadFailed(Box::new(error)).described_by(describe_error)
            })?;
        for (model, calibration) in self.0.iter().zip(calibrations) {
            // The lock keeps two reloads in the same order in the log and in the model.
            let mut read_log = model.lock_read_log();
            if let Some(read_log) = &mut read_log
                && let Err(error) = read_log.note_reload(calibration.as_ref())
            {
                tracing::warn!("{}", describe_error(&error));
            }
            model.decider.set_calibration(calibration);
        }
        Ok(())
    }
}

/// Returns the permanent fault of the first of the model's devices that has one.
fn find_device_fault(decider: &Decider) -> Option<DeviceFault> {
    decider
        .engines
        .iter()
        .find_map(|engine| engine.ops().permanent_fault())
        .map(DeviceFault::new)
}

/// Opens a model's log of reads, if the options ask for one.
fn open_read_log(
    decider: &Decider,
    options: &ServerOptions,
    is_adapter: bool,
) -> Result<Option<Mutex<ReadLog>>, EngineError> {
    let Some(default_path) = &options.read_log else {
        return Ok(None);
    };
    let path = if is_adapter {
        adapter_log_path(default_path, &decider.policy.model_name)
    } else {
        default_path.clone()
    };
    let read_log = ReadLog::open(&path, decider.reads_header()?)?;
    Ok(Some(Mutex::new(read_log)))
}

/// Puts an adapter's name before the extension: `reads.jsonl` becomes `reads.NAME.jsonl`.
fn adapter_log_path(default_path: &Path, adapter_name: &str) -> PathBuf {
    let extension = default_path
        .extension()
        .map_or("jsonl".into(), |extension| extension.to_string_lossy());
    let safe_name = adapter_name.replace(['/', '\\'], "-");
    default_path.with_extension(format!("{safe_name}.{extension}"))
}
