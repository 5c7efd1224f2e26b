//! The three kinds of file that store a calibration: a GGUF file, `decision.json`, and H2O's
//! `serve_config.json`.
//!
//! *Decision keys* are the GGUF metadata (prompt template, label tokens and temperatures) from
//! which llama-server answers `/v1/systemone`.

use std::path::{Path, PathBuf};

use fulmen_decision::{Calibration, DecisionFile, ServeConfig};
use fulmen_formats::gguf::{KeyEditor, require_first_part};
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, JsonText};
use fulmen_loader::{ModelOverrides, gguf_keys};
use serde_json::json;

use super::edit::{CalibrationUpdate, FileEdit};
use super::pairing::{open_as_user, tied_to_folder};
use super::refusal::ApplyRefusal;
use super::serve_config::ServeConfigFiles;
use super::thresholds::ThresholdUse;
use crate::error::ExportError;

/// A file that stores a model's calibration.
pub(super) struct CalibrationStore {
    pub path: PathBuf,
    pub model_name: String,
    /// The calibration that the file has now.
    pub calibration: Option<Calibration>,
    pub threshold_use: ThresholdUse,
    format: StoreFormat,
}

enum StoreFormat {
    Gguf {
        editor: KeyEditor,
        /// What the file's decision keys start with.
        key_prefix: String,
    },
    /// If the file is not on disk yet, it is made by opening the model with these overrides.
    DecisionJson(Box<ModelOverrides>),
    ServeConfig,
}

impl CalibrationStore {
    /// The stores of the GGUF file or folder `model`, starting with the one that Fulmen reads. For
    /// a folder without any, this returns a `decision.json` that is not on disk yet.
    pub fn all_in(model: &Path, overrides: &ModelOverrides) -> Result<Vec<Self>, ExportError> {
        if model.is_file() {
            return Ok(vec![Self::open_gguf(model)?]);
        }
        let decision_path = model.join(DecisionFile::FILE);
        let serve_config_path = model.join(ServeConfig::FILE);
        let mut stores = Vec::new();
        if decision_path.exists() {
            let decision = DecisionFile::open(&decision_path)?;
            stores.push(Self::of_decision(decision_path, decision, overrides));
        } else if !serve_config_path.exists() {
            let decision = default_decision(model, overrides, None)?;
            stores.push(Self::of_decision(decision_path, decision, overrides));
        }
        if serve_config_path.exists() {
            let files = ServeConfigFiles::open(&serve_config_path)?;
            stores.push(Self {
                path: serve_config_path,
                model_name: files.model_name(),
                calibration: Some(files.calibration()?),
                threshold_use: ThresholdUse::default(),
                format: StoreFormat::ServeConfig,
            });
        }
        Ok(stores)
    }

    /// The GGUF file or the folder of the model that this store belongs to.
    pub fn model(&self) -> &Path {
        match self.format {
            StoreFormat::Gguf { .. } => &self.path,
            _ => self.path.parent().expect("the store is in a folder"),
        }
    }

    fn of_decision(path: PathBuf, decision: DecisionFile, overrides: &ModelOverrides) -> Self {
        Self {
            path,
            model_name: decision.name,
            calibration: decision.calibration,
            threshold_use: ThresholdUse::default(),
            format: StoreFormat::DecisionJson(Box::new(overrides.clone())),
        }
    }

    fn open_gguf(path: &Path) -> Result<Self, FormatError> {
        let editor = KeyEditor::open(path)?;
        let metadata = &editor.metadata;
        require_first_part(path, metadata)?;
        let architecture: String = metadata
            .get("general.architecture")
            .map_err(|error| FormatError::invalid(path, error))?;
        let key_prefix = gguf_keys::decision_prefix(&architecture);
        if !metadata.0.contains_key(&format!("{key_prefix}.type")) {
            return Err(FormatError::invalid(path, ApplyRefusal::NoDecisionKeys));
        }
        let calibration = gguf_keys::read_calibration(metadata, &key_prefix)
            .map_err(|error| FormatError::invalid(path, error))?;
        if let Some(calibration) = &calibration {
            calibration.validate(path)?;
        }
        Ok(Self {
            path: path.into(),
            model_name: metadata.get("general.name").unwrap_or_default(),
            calibration,
            threshold_use: ThresholdUse::default(),
            format: StoreFormat::Gguf { editor, key_prefix },
        })
    }

    /// Whether this is a GGUF file, which llama-server may read too.
    pub fn is_gguf(&self) -> bool {
        matches!(self.format, StoreFormat::Gguf { .. })
    }

    /// Works out the edits that write `calibration` into this store. No file is changed yet.
    pub fn update(&self, calibration: &Calibration) -> Result<CalibrationUpdate<'_>, FormatError> {
        let path = self.path.as_path();
        match &self.format {
            StoreFormat::Gguf { editor, key_prefix } => {
                let mut metadata = editor.metadata.clone();
                gguf_keys::write_calibration(&mut metadata, key_prefix, calibration)
                    .map_err(|error| FormatError::invalid(path, error))?;
                let stored = gguf_keys::read_calibration(&metadata, key_prefix)
                    .map_err(|error| FormatError::invalid(path, error))?
                    .unwrap_or_default();
                Ok(CalibrationUpdate {
                    edits: vec![FileEdit::Gguf {
                        path,
                        editor,
                        metadata,
                    }],
                    stored,
                })
            }
            StoreFormat::DecisionJson(overrides) => {
                let mut file = if path.exists() {
                    JsonText::open(path)?
                } else {
                    let decision = default_decision(self.model(), overrides, Some(calibration))?;
                    JsonText {
                        path: path.into(),
                        text: format!("{:#}\n", decision.to_stored()),
                    }
                };
                let stored = tied_to_folder(calibration, self.model(), overrides);
                file.set(&["calibration"], json!(stored));
                Ok(CalibrationUpdate {
                    edits: vec![FileEdit::Text {
                        path: path.into(),
                        text: file.text,
                    }],
                    stored,
                })
            }
            StoreFormat::ServeConfig => ServeConfigFiles::open(path)?.update(calibration),
        }
    }
}

/// The content of a `decision.json` for a model folder that has none.
fn default_decision(
    model: &Path,
    overrides: &ModelOverrides,
    calibration: Option<&Calibration>,
) -> Result<DecisionFile, FormatError> {
    let model_files = open_as_user(model, overrides, calibration).map_err(|error| {
        let load_error = Box::new(error);
        FormatError::invalid(model, ApplyRefusal::NoDecisionFile { load_error })
    })?;
    let mut decision = model_files.decision;
    if model_files.adapter.is_some() {
        // That provenance is the base model's own, and says nothing about the adapter's training.
        decision.made_from.clear();
    }
    Ok(decision)
}
