//! [`ModelIdentity`], and how a provenance (`made_from`) records it.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::former_hashes::base_identity_of;
use super::lineage::Lineage;
use crate::hash::sha256;
use crate::stored::MadeFrom;

/// The keys of a provenance that name the model for people.
const NAME_KEYS: [&str; 2] = ["base_model", "base_revision"];

/// What is known of which model something was made from. Each field is a key of `made_from`.
///
/// The first three fields are the identity proper. The other three are plain hashes of files, which
/// miss the config and the tokenizer. They are compared only if one side has nothing else, as in
/// the files that Fulmen 0.1.0 stored.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ModelIdentity {
    /// The digest of the base model's tensors, config and tokenizer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_identity: Option<String>,
    /// The digest of the adapter's tensors and scale, if there is an adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_identity: Option<String>,
    /// The digest of the contract without its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contract_identity: Option<String>,
    /// The hash of the base model's weight files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights_sha256: Option<String>,
    /// The hash of the adapter's weight file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_sha256: Option<String>,
    /// The hash of the contract with its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contract_sha256: Option<String>,
}

/// The part in which two models differ.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(missing_docs)]
pub enum ModelPart {
    Base,
    Adapter,
    Contract,
}

impl fmt::Display for ModelPart {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Base => "weights, config or tokenizer",
            Self::Adapter => "adapter",
            Self::Contract => "contract",
        })
    }
}

impl ModelIdentity {
    /// The HTTP header in which a server gives the [`digest`](Self::digest) of the model that
    /// answered.
    pub const HEADER: &str = "x-model-identity";

    /// The identity that `made_from` records. Every field is `None` if it names no model.
    pub fn recorded_in(made_from: &MadeFrom) -> Self {
        serde_json::from_value(json!(made_from)).expect("every field is an optional string")
    }

    /// Adds the fields that are known to `made_from`.
    pub fn record_in(&self, made_from: &mut MadeFrom) {
        made_from.extend(self.to_made_from());
    }

    fn to_made_from(&self) -> MadeFrom {
        serde_json::from_value(json!(self)).expect("every field is a string")
    }

    /// Whether this says anything about the model's weights.
    pub fn names_a_model(&self) -> bool {
        self.has_digests() || self.weights_sha256.is_some()
    }

    /// Whether this has the identity proper, and not only the hashes of files.
    pub fn has_digests(&self) -> bool {
        self.base_identity.is_some()
    }

    /// The identity proper, without the hashes of files.
    pub fn digests(&self) -> Self {
        Self {
            weights_sha256: None,
            adapter_sha256: None,
            contract_sha256: None,
            ..self.clone()
        }
    }

    /// One digest of the base model, the adapter and the contract.
    pub fn digest(&self) -> String {
        let parts = [
            &self.base_identity,
            &self.adapter_identity,
            &self.contract_identity,
        ];
        sha256(json!(parts).to_string())
    }

    /// The first part in which the two models differ, or `None` if they are the same model.
    pub fn difference(&self, other: &Self) -> Option<ModelPart> {
        self.differences(other).first().copied()
    }

    /// Every part in which the two models differ.
    pub(super) fn differences(&self, other: &Self) -> Vec<ModelPart> {
        let parts = [
            (ModelPart::Base, self.has_same_base(other)),
            (ModelPart::Adapter, self.has_same_adapter(other)),
            (ModelPart::Contract, self.has_same_contract(other)),
        ];
        parts
            .into_iter()
            .filter_map(|(part, is_same)| (!is_same).then_some(part))
            .collect()
    }

    /// This model with its adapter merged into its base, in no particular format. All artifacts of
    /// a fine-tune's releases have that base in common. `None` if there is no adapter's digest.
    pub(super) fn merged(&self) -> Option<Self> {
        let parts = [
            self.base_identity.as_ref()?,
            self.adapter_identity.as_ref()?,
        ];
        Some(Self {
            base_identity: Some(sha256(json!(parts).to_string())),
            contract_identity: self.contract_identity.clone(),
            ..Default::default()
        })
    }

    pub(super) fn has_same_base(&self, other: &Self) -> bool {
        match (&self.base_identity, &other.base_identity) {
            (Some(own), Some(others)) => own == others,
            _ if self.weights_sha256 == other.weights_sha256 => true,
            (Some(own), None) => other.is_former_hash_of(own),
            (None, Some(others)) => self.is_former_hash_of(others),
            (None, None) => false,
        }
    }

    /// Whether these weights' file was given other temperatures, and now has `base_identity`.
    fn is_former_hash_of(&self, base_identity: &str) -> bool {
        let remembered = self.weights_sha256.as_deref().and_then(base_identity_of);
        remembered.is_some_and(|remembered| remembered == base_identity)
    }

    pub(super) fn has_same_adapter(&self, other: &Self) -> bool {
        if self.has_digests() && other.has_digests() {
            self.adapter_identity == other.adapter_identity
        } else {
            self.adapter_sha256 == other.adapter_sha256
        }
    }

    fn has_same_contract(&self, other: &Self) -> bool {
        if self.has_digests() && other.has_digests() {
            self.contract_identity == other.contract_identity
        } else {
            self.contract_sha256 == other.contract_sha256
        }
    }
}

/// All of `made_from` but the model's names, which say where one machine keeps the model.
pub fn without_names(made_from: &MadeFrom) -> MadeFrom {
    let mut inputs = made_from.clone();
    inputs.retain(|key, _| !NAME_KEYS.contains(&key.as_str()));
    inputs
}

/// The inputs in `made_from` other than the model, such as the rows and the settings.
pub fn without_model(made_from: &MadeFrom) -> MadeFrom {
    let identity = ModelIdentity::recorded_in(made_from).to_made_from();
    let mut inputs = made_from.clone();
    inputs.retain(|key, _| {
        !identity.contains_key(key)
            && !NAME_KEYS.contains(&key.as_str())
            && !Lineage::KEYS.contains(&key.as_str())
    });
    inputs
}
