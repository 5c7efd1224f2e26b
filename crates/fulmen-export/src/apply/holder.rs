//! The three places that hold temperatures: GGUF keys, `decision.json`, and H2O's configs.

use std::path::{Path, PathBuf};

use fulmen_decision::{Calibration, DecisionFile, ServeConfig};
use fulmen_engine::{Package, gguf_keys};
use fulmen_formats::gguf::KeyEditor;
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, JsonText};

use super::{Edit, serve_config};
use crate::ExportError;

pub(super) struct Holder {
    pub path: PathBuf,
    pub name: String,
    pub calibration: Option<Calibration>,
    kind: Kind,
}

enum Kind {
    /// With the start of its decision keys.
    Gguf(KeyEditor, String),
    Decision(Box<DecisionFile>),
    ServeConfig,
}

impl Holder {
    /// Those of a model, starting with the one that Fulmen reads. A folder without any gets a `decision.json`.
    pub fn all_in(model: &Path) -> Result<Vec<Self>, ExportError> {
        if model.is_file() {
            return Ok(vec![Self::gguf(model)?]);
        }
        let [ours, theirs] = [DecisionFile::FILE, ServeConfig::FILE].map(|file| model.join(file));
        let needs_weights = |error| {
            FormatError::invalid(
                model,
                format!(
                    "it has no decision.json, and making one needs the whole model ({error}); or write --out, and pass that as --calibration"
                ),
            )
        };
        let mut holders = Vec::new();
        if ours.exists() || !theirs.exists() {
            let decision = if ours.exists() {
                DecisionFile::open(&ours)?
            } else {
                Package::open_path(model).map_err(needs_weights)?.decision
            };
            holders.push(Self {
                path: ours,
                name: decision.name.clone(),
                calibration: decision.calibration.clone(),
                kind: Kind::Decision(decision.into()),
            });
        }
        if theirs.exists() {
            let (one_way, two_way) = serve_config::open(&theirs)?;
            let name = one_way.get(&["model"]).as_str().unwrap_or_default().into();
            holders.push(Self {
                path: theirs,
                name,
                calibration: Some(serve_config::calibration(&one_way, two_way.as_ref())?),
                kind: Kind::ServeConfig,
            });
        }
        Ok(holders)
    }

    fn gguf(path: &Path) -> Result<Self, FormatError> {
        let (editor, invalid) = (KeyEditor::open(path)?, |reason: String| {
            FormatError::invalid(path, reason)
        });
        let prefix = gguf_keys::decision_prefix(
            &editor
                .metadata
                .get::<String>("general.architecture")
                .map_err(invalid)?,
        );
        if !editor.metadata.0.contains_key(&format!("{prefix}.type")) {
            return Err(invalid("it has no decision keys, so no server would read its temperatures; add them with `fulmen export`".into()));
        }
        let calibration =
            gguf_keys::read_temperatures(&editor.metadata, &prefix).map_err(invalid)?;
        calibration
            .iter()
            .try_for_each(|calibration| calibration.validate(path))?;
        Ok(Self {
            path: path.into(),
            name: editor.metadata.get("general.name").unwrap_or_default(),
            calibration,
            kind: Kind::Gguf(editor, prefix),
        })
    }

    /// The files that would change, and the calibration that they would then hold.
    pub fn edits(
        &self,
        calibration: &Calibration,
    ) -> Result<(Vec<Edit<'_>>, Calibration), FormatError> {
        let (path, invalid) = (self.path.clone(), |reason: String| {
            FormatError::invalid(&self.path, reason)
        });
        match &self.kind {
            Kind::Gguf(editor, prefix) => {
                let mut keys = editor.metadata.clone();
                gguf_keys::write_temperatures(&mut keys, prefix, &calibration.causal)
                    .map_err(invalid)?;
                let after = gguf_keys::read_temperatures(&keys, prefix)
                    .map_err(invalid)?
                    .unwrap_or_default();
                Ok((vec![Edit::Gguf(&self.path, editor, keys)], after))
            }
            Kind::Decision(decision) => {
                let fresh = || JsonText {
                    path: path.clone(),
                    text: format!("{:#}\n", decision.to_stored()),
                };
                let mut file = if path.exists() {
                    JsonText::open(&path)?
                } else {
                    fresh()
                };
                file.set(&["calibration"], serde_json::json!(calibration));
                Ok((vec![Edit::Text(path, file.text)], calibration.clone()))
            }
            Kind::ServeConfig => serve_config::edits(&path, calibration),
        }
    }
}
