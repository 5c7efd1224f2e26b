//! The `[export]` table of a recipe.
//!
//! The *calibration data* are the labelled rows that an export is tuned on, and not a set of
//! temperatures. An *importance matrix* is llama.cpp's statistics of each layer's inputs, which
//! tell a quantizer where errors matter most. A *stock copy* is a GGUF artifact without the
//! *decision keys* (the prompt template, label tokens and temperatures in its metadata), so it
//! loads as an ordinary language model.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fulmen_formats::manifest::GateLimits;
use serde::{Deserialize, Serialize};

use crate::error::{ExportError, ExportSettingsError, MAX_NAME_BYTES};
use crate::gate;
use crate::target::ExportTarget;

/// The key in `gates` whose limits apply to every format.
const DEFAULT_GATE: &str = "default";

/// What a release contains, and what its artifacts must meet.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExportSettings {
    /// The formats to write.
    pub to: Vec<ExportTarget>,
    /// The GGUF formats that also get a stock copy, which has no decision keys.
    pub stock: Vec<ExportTarget>,
    /// The model's name, instead of its own.
    pub name: Option<String>,
    /// The weights' licence, instead of the one that the source names.
    pub license: Option<String>,
    /// An importance matrix, instead of one collected from the calibration data.
    pub imatrix: Option<PathBuf>,
    /// A model card template, instead of the built-in one.
    pub card: Option<PathBuf>,
    /// Whether each artifact gets temperatures that are fitted to its own logits.
    pub refit: bool,
    /// Whether each artifact is run once, to create its self-check: a request with its answers,
    /// which a server asks again when it starts.
    pub self_check: bool,
    /// How far an artifact's answers may differ from the source's, by format or under `default`.
    pub gates: BTreeMap<String, GateLimits>,
}

impl Default for ExportSettings {
    fn default() -> Self {
        Self {
            to: vec![ExportTarget::Q8_0],
            stock: Vec::new(),
            name: None,
            license: None,
            imatrix: None,
            card: None,
            refit: false,
            self_check: true,
            gates: BTreeMap::new(),
        }
    }
}

impl ExportSettings {
    /// Fails on a setting that is invalid whatever the model.
    pub fn validate(&self) -> Result<(), ExportError> {
        if self.to.is_empty() {
            return Err(ExportSettingsError::NoTargets.into());
        }
        if let Some(target) = self.stock.iter().find(|target| !target.is_gguf()) {
            return Err(ExportSettingsError::StockCopyOfFolder(target.clone()).into());
        }
        if let Some(name) = &self.name
            && (name.trim().is_empty() || name.len() > MAX_NAME_BYTES)
        {
            return Err(ExportSettingsError::NameLength.into());
        }
        for (name, limits) in &self.gates {
            if name != DEFAULT_GATE
                && let Err(cause) = name.parse::<ExportTarget>()
            {
                return Err(ExportSettingsError::UnknownGate {
                    gate: name.clone(),
                    cause,
                }
                .into());
            }
            gate::validate(name, limits)?;
        }
        Ok(())
    }

    /// Asks for a stock copy of every GGUF file.
    pub fn stock_all(&mut self) {
        self.stock = self
            .to
            .iter()
            .filter(|target| target.is_gguf())
            .cloned()
            .collect();
    }

    /// The targets in order, without repeats.
    pub(crate) fn targets(&self) -> Vec<&ExportTarget> {
        let mut targets = Vec::new();
        for target in &self.to {
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        targets
    }

    pub(crate) fn has_gguf_target(&self) -> bool {
        self.to.iter().any(ExportTarget::is_gguf)
    }

    /// Whether the calibration data is used to fit temperatures or to choose tensor types.
    pub(crate) fn tunes_on_data(&self) -> bool {
        self.refit
            || self
                .to
                .iter()
                .any(|target| matches!(target, ExportTarget::Auto(_)))
    }

    /// A target's own gate limits, completed by the default ones.
    pub(crate) fn limits(&self, target: &ExportTarget) -> GateLimits {
        let own = self
            .gates
            .iter()
            .find(|(name, _)| {
                name.parse::<ExportTarget>()
                    .is_ok_and(|named| named == *target)
            })
            .map(|(_, limits)| limits.clone())
            .unwrap_or_default();
        let default = self.gates.get(DEFAULT_GATE).cloned().unwrap_or_default();
        GateLimits {
            min_same_answers: own.min_same_answers.or(default.min_same_answers),
            max_mean_change: own.max_mean_change.or(default.max_mean_change),
            max_p95_change: own.max_p95_change.or(default.max_p95_change),
            max_accuracy_drop: own.max_accuracy_drop.or(default.max_accuracy_drop),
            max_ece_increase: own.max_ece_increase.or(default.max_ece_increase),
            within_noise: own.within_noise.or(default.within_noise),
        }
    }
}
