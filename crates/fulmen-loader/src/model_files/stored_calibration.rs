//! A calibration that is stored in a model belongs to that model as it is stored, even if it names
//! no model, as that of a GGUF file never does. This finds out what has been put on top since.

use std::path::Path;

use fulmen_decision::{Calibration, Contract, DecisionFile, ServeConfig};
use fulmen_formats::identity::ModelPart;

use super::identity::contract_identity;

/// A model as it is opened, beside the contract and calibration that are stored in it.
pub(super) struct OpenedModel<'a> {
    pub base: &'a Path,
    pub adapter: Option<&'a Path>,
    /// The contract that the user gave instead of the stored one.
    pub user_contract: Option<&'a Contract>,
    /// The architecture's contract, which completes any other.
    pub built_in: &'a Contract,
}

impl OpenedModel<'_> {
    /// The part in which this differs from the model that `stored` was read from, if `stored` has
    /// a calibration.
    pub fn change_from(&self, stored: &DecisionFile) -> Option<ModelPart> {
        let calibration = stored.calibration.as_ref()?;
        let has_own_files = |folder: &&Path| {
            folder.join(DecisionFile::FILE).exists() || folder.join(ServeConfig::FILE).exists()
        };
        let owner = self.adapter.filter(has_own_files).unwrap_or(self.base);
        // H2O's config holds no contract, and also serves the adapter that is published with it.
        if has_own_files(&owner) && !owner.join(DecisionFile::FILE).exists() {
            return None;
        }
        if let Some(adapter) = self.adapter
            && adapter != owner
            && !self.is_published_with(adapter, calibration)
        {
            return Some(ModelPart::Adapter);
        }
        let is_same =
            self.prompt_digest(self.user_contract?) == self.prompt_digest(&stored.contract);
        (!is_same).then_some(ModelPart::Contract)
    }

    /// Whether `adapter` is in a subfolder of one of H2O's models, which has these temperatures.
    fn is_published_with(&self, adapter: &Path, calibration: &Calibration) -> bool {
        // A GGUF file stores its temperatures in `f32`.
        let rounded = |calibration: &Calibration| -> Vec<f32> {
            let temperatures = calibration.causal.by_type().into_values();
            temperatures.map(|value| value as f32).collect()
        };
        ServeConfig::open(&adapter.join(".."), self.built_in.clone())
            .ok()
            .and_then(|published| published.calibration)
            .is_some_and(|published| rounded(&published) == rounded(calibration))
    }

    /// The digest of `contract` without the size of images, which an export writes into it.
    fn prompt_digest(&self, contract: &Contract) -> String {
        let mut contract = contract.clone();
        contract.complete_from(self.built_in);
        if let Some(rules) = &mut contract.images {
            rules.tokens = 0;
        }
        contract_identity(&contract)
    }
}
