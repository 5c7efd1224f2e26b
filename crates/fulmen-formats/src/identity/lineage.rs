//! A model together with the models that it was exported from, and what may be paired with it.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::model::{ModelIdentity, ModelPart};
use crate::stored::MadeFrom;

/// A calibration names a model that is neither this one nor one of its sources.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the calibration was fitted on another model, which differs from this one in its {part}; \
     calibrate this model"
)]
pub struct CalibrationMismatch {
    /// The first part that differs from the nearest of the model and its sources.
    pub part: ModelPart,
}

/// A model's identity, and those of its sources.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Lineage {
    /// The model itself.
    #[serde(flatten)]
    pub model: ModelIdentity,
    /// The models that it is an export of, directly or through other exports.
    #[serde(default)]
    pub sources: Vec<ModelIdentity>,
}

impl Lineage {
    /// The key of a provenance that holds the sources, as JSON.
    pub const SOURCES_KEY: &str = "sources";
    /// The key of an exported folder's provenance that holds the folder's own `base_identity`. The
    /// sources hold only for as long as the folder still has that identity.
    pub const ARTIFACT_KEY: &str = "artifact_identity";
    pub(super) const KEYS: [&str; 2] = [Self::SOURCES_KEY, Self::ARTIFACT_KEY];

    /// The lineage that `made_from` records.
    pub fn recorded_in(made_from: &MadeFrom) -> Self {
        let sources = made_from.get(Self::SOURCES_KEY);
        Self {
            model: ModelIdentity::recorded_in(made_from),
            sources: sources.map_or_else(Vec::new, |text| Self::parse_sources(text)),
        }
    }

    /// Parses the text of [`as_sources`](Self::as_sources). A damaged text names no source, so it
    /// can only lead to a refusal.
    pub fn parse_sources(text: &str) -> Vec<ModelIdentity> {
        let mut sources: Vec<ModelIdentity> = serde_json::from_str(text).unwrap_or_default();
        sources.retain(ModelIdentity::names_a_model);
        sources
    }

    /// Adds the model and its sources to `made_from`.
    pub fn record_in(&self, made_from: &mut MadeFrom) {
        self.model.record_in(made_from);
        if !self.sources.is_empty() {
            made_from.insert(Self::SOURCES_KEY.into(), json!(self.sources).to_string());
        }
    }

    /// Removes from `made_from` all that says which model it is, except for the hashes of files.
    pub fn remove_digests_from(made_from: &mut MadeFrom) {
        let mut digests = MadeFrom::new();
        let identity = ModelIdentity::recorded_in(made_from);
        identity.digests().record_in(&mut digests);
        made_from
            .retain(|key, _| !digests.contains_key(key) && !Self::KEYS.contains(&key.as_str()));
    }

    /// The sources of an export of this model, as JSON.
    pub fn as_sources(&self) -> String {
        let mut sources = vec![self.model.digests()];
        sources.extend(self.sources.iter().cloned());
        json!(sources).to_string()
    }

    /// Fails if a calibration with the provenance `made_from` names a model that is neither this
    /// one, nor one of its sources, nor the same adapter on another format of its base.
    pub fn check_calibration(&self, made_from: &MadeFrom) -> Result<(), CalibrationMismatch> {
        let fitted_on = Self::recorded_in(made_from);
        let is_fitted_on = |own: &ModelIdentity| own.difference(&fitted_on.model).is_none();
        if !fitted_on.model.names_a_model()
            || self.identities().any(is_fitted_on)
            || self.is_same_adapter_as(&fitted_on)
        {
            return Ok(());
        }
        let part = self.nearest_difference(&fitted_on.model);
        Err(CalibrationMismatch { part })
    }

    /// Whether both are one adapter under one contract, on bases that the adapter may exchange.
    fn is_same_adapter_as(&self, other: &Self) -> bool {
        self.model.adapter_identity.is_some()
            && self.model.differences(&other.model) == [ModelPart::Base]
            && self.shares_base_with(other)
    }

    /// The first part in which `other` differs from the nearest of this model and its sources.
    fn nearest_difference(&self, other: &ModelIdentity) -> ModelPart {
        let mut candidates = Vec::new();
        for own in self.identities() {
            candidates.push(own.differences(other));
            // This model may be another adapter on a release of `other`.
            candidates.extend(other.merged().map(|merged| own.differences(&merged)));
        }
        let nearest = candidates.iter().min_by_key(|parts| parts.len());
        let first = nearest.and_then(|parts| parts.first());
        first.copied().unwrap_or(ModelPart::Base)
    }

    /// Whether the two are one model, or exports of one model, under whichever contracts.
    pub fn shares_source_with(&self, other: &Self) -> bool {
        self.identities().any(|own| {
            other
                .identities()
                .any(|others| own.has_same_base(others) && own.has_same_adapter(others))
        })
    }

    /// Whether the two have the same base model, or bases that are exports of the same model.
    pub fn shares_base_with(&self, other: &Self) -> bool {
        let other_bases: Vec<ModelIdentity> = other.bases().collect();
        self.bases()
            .any(|own| other_bases.iter().any(|others| own.has_same_base(others)))
    }

    /// The sources, each with the base that this model's base was converted from. A source with
    /// another adapter was merged with that adapter, so the two together are that base.
    pub fn sources_of_base(&self) -> impl Iterator<Item = ModelIdentity> {
        self.sources.iter().filter_map(|source| {
            if source.has_same_adapter(&self.model) {
                Some(source.clone())
            } else {
                source.merged()
            }
        })
    }

    /// Whether an adapter was merged into this model's weights.
    pub fn has_merged_source(&self) -> bool {
        let is_merged = |source: &ModelIdentity| !source.has_same_adapter(&self.model);
        self.sources.iter().any(is_merged)
    }

    fn bases(&self) -> impl Iterator<Item = ModelIdentity> {
        std::iter::once(self.model.clone()).chain(self.sources_of_base())
    }

    fn identities(&self) -> impl Iterator<Item = &ModelIdentity> {
        std::iter::once(&self.model).chain(&self.sources)
    }
}
