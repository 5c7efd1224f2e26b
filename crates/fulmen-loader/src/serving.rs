//! A model's serving settings, which are settled once, when the model is opened.

use fulmen_decision::{
    AttentionMode, ByType, Rereader, ResolvedProfile, ScoreConfidence, ServingPolicy,
};

use crate::notice::ModelNotice;

/// The settings that come with a model, with the user's overrides applied.
#[derive(Clone, Debug)]
pub struct ServingConfig {
    /// The name under which the model is served.
    pub name: String,
    /// The value and the source of each setting in the profile.
    pub profile: ResolvedProfile,
    /// The most tokens in a prompt, if the model's devices have the memory for that many.
    pub context: usize,
    /// The formula for the confidence of an answer to a score question.
    pub score_confidence: ScoreConfidence,
    /// Whether the model comes with llama-server's formula for a score's confidence, and its way of
    /// shortening long records. A GGUF file with only llama-server's keys does.
    pub llama_server_defaults: bool,
    /// The attention mode for requests that do not name one.
    pub attention_mode: AttentionMode,
    /// Whether the architecture supports bidirectional attention.
    pub reads_two_way: bool,
    /// Renders the second prompt for an unsure answer, if the profile asks for second reads.
    pub rereader: Option<Rereader>,
}

impl ServingConfig {
    /// The subset of these settings that the code for answering a request needs.
    pub fn policy(&self) -> ServingPolicy {
        ServingPolicy {
            model_name: self.name.clone(),
            profile: self.profile.values.clone(),
            score_confidence: self.score_confidence,
            reads_two_way: self.reads_two_way,
            rereader: self.rereader.clone(),
        }
    }

    /// A warning if the profile asks for bidirectional attention and the architecture has none.
    pub fn attention_notice(&self) -> Option<ModelNotice> {
        let is_as_asked = self.attention_mode == self.profile.values.attention_mode;
        (!is_as_asked).then_some(ModelNotice::TwoWayUnsupported)
    }

    /// A warning if neither a calibration nor the profile gives the model any temperature.
    pub fn calibration_notice(&self, is_calibrated: bool) -> Option<ModelNotice> {
        let profile_sets_no_temperature =
            self.profile.values.calibration_overrides().temperatures == ByType::default();
        (!is_calibrated && profile_sets_no_temperature).then_some(ModelNotice::NotCalibrated)
    }
}
