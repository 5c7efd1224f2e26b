//! The choices that a user can make when opening a model.

use std::path::PathBuf;

use fulmen_decision::{ProfileChoice, ScoreConfidence};
use fulmen_formats::stored::MadeFrom;

use crate::error::ErrorFormatter;
use crate::hub::FetchScope;

/// What to use instead of what comes with the model.
#[derive(Clone, Debug, Default)]
pub struct ModelOverrides {
    /// The base model of an adapter.
    pub base: Option<String>,
    /// A built-in contract's name, or a contract file.
    pub contract: Option<String>,
    /// A calibration file.
    pub calibration: Option<PathBuf>,
    /// Whether to accept an adapter or a calibration that was made for another model.
    pub allows_other_model: bool,
    /// The provenances (`made_from`) of the stored work that the model is to continue, such as an
    /// interrupted run. A model without a contract keeps the tokens that this work was made with.
    pub earlier_work: Vec<MadeFrom>,
    /// The names of unknown config keys and GGUF keys that do not keep the model from opening.
    pub ignored_keys: Vec<String>,
    /// The profile and individual serving settings, including the context length.
    pub profile: ProfileChoice,
    /// A vision tower's file, instead of the one that comes with the model.
    pub mmproj: Option<PathBuf>,
    /// Whether to open the model without its vision tower.
    pub text_only: bool,
    /// The formula for the confidence of an answer to a score question.
    pub score_confidence: Option<ScoreConfidence>,
    /// Whether to read a GGUF file by llama-server's keys alone, and not by Fulmen's own.
    pub as_llama_server: bool,
    /// The name under which the model is served.
    pub served_name: Option<String>,
    /// Describes the [`NoTowerReason`](crate::NoTowerReason) with which a model that has no vision
    /// tower refuses images. The default is the reason's own text.
    pub describe_no_tower: Option<ErrorFormatter>,
}

impl ModelOverrides {
    /// Which files to download if the model is on the hub.
    pub(crate) fn fetch_scope(&self) -> FetchScope {
        if self.text_only || self.mmproj.is_some() {
            FetchScope::TextModel
        } else {
            FetchScope::Everything
        }
    }
}
