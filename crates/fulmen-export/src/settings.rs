//! The `[export]` table of a recipe.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fulmen_formats::manifest::Limits;
use serde::{Deserialize, Serialize};

use crate::{ExportError, Target, gate};

const DEFAULT_GATE: &str = "default";

/// What a release holds, and what its artifacts must meet.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The artifacts.
    pub to: Vec<Target>,
    /// The GGUF files that also get a copy without decision keys.
    pub stock: Vec<Target>,
    /// The model's name, instead of its own.
    pub name: Option<String>,
    /// The weights' licence, instead of the one that the source names.
    pub license: Option<String>,
    /// An importance matrix, instead of one collected from the rows.
    pub imatrix: Option<PathBuf>,
    /// A model card template, instead of the built-in one.
    pub card: Option<PathBuf>,
    /// Whether each artifact gets temperatures fitted on its own reads.
    pub refit: bool,
    /// Whether each artifact is run once, to record its self-check.
    pub self_check: bool,
    /// The limits by format, or under `default`.
    pub gates: BTreeMap<String, Limits>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            to: vec![Target::Q8_0],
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

impl Settings {
    /// Fails on a setting that no model could meet.
    pub fn validate(&self) -> Result<(), ExportError> {
        let invalid = |reason| Err(ExportError::Settings(reason));
        if self.to.is_empty() {
            return Err(ExportError::NoTargets);
        }
        if let Some(folder) = self.stock.iter().find(|target| !target.is_gguf()) {
            return invalid(format!(
                "export.stock names {folder}; only GGUF files have stock copies"
            ));
        }
        if self
            .name
            .as_ref()
            .is_some_and(|name| name.trim().is_empty() || name.len() > 128)
        {
            return invalid("export.name must have from 1 to 128 bytes".into());
        }
        for (key, limits) in &self.gates {
            let named = if key == DEFAULT_GATE {
                Ok(())
            } else {
                key.parse::<Target>().map(drop)
            };
            named
                .and_then(|()| gate::validate(limits))
                .or_else(|reason| invalid(format!("export.gates.{key}: {reason}")))?;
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

    /// The targets, each once.
    pub(crate) fn targets(&self) -> impl Iterator<Item = &Target> {
        self.to
            .iter()
            .enumerate()
            .filter(|(at, target)| !self.to[..*at].contains(target))
            .map(|(_, target)| target)
    }

    /// A target's own limits, and the default ones where it sets none.
    pub(crate) fn limits(&self, target: &Target) -> Limits {
        let own = self
            .gates
            .iter()
            .find(|(key, _)| key.parse().as_ref() == Ok(target))
            .map(|(_, limits)| limits);
        let [own, usual] =
            [own, self.gates.get(DEFAULT_GATE)].map(|limits| limits.cloned().unwrap_or_default());
        Limits {
            min_same_answers: own.min_same_answers.or(usual.min_same_answers),
            max_mean_change: own.max_mean_change.or(usual.max_mean_change),
            max_p95_change: own.max_p95_change.or(usual.max_p95_change),
            max_accuracy_drop: own.max_accuracy_drop.or(usual.max_accuracy_drop),
            max_ece_increase: own.max_ece_increase.or(usual.max_ece_increase),
            within_noise: own.within_noise.or(usual.within_noise),
        }
    }
}
