//! The unit of training data: one question, tokenized, with its target.

use std::sync::Arc;

use fulmen_decision::{AttentionMode, Prompt};

/// One question to train on or to validate with.
#[derive(Clone, Debug)]
pub struct TrainingSample {
    /// The prompt, exactly as it is served.
    pub prompt: Prompt,
    /// The target probability of each option.
    pub target: Vec<f64>,
    /// The weight of this sample's cross-entropy in the loss.
    pub weight: f64,
    /// Whether the prompt is run with causal or bidirectional attention.
    pub mode: AttentionMode,
    /// The index of the data row. Questions about the same record have the same row.
    pub row: usize,
    /// The cached final hidden state, when only the output head is trained.
    pub hidden: Option<Arc<[f32]>>,
}

impl TrainingSample {
    /// Whether both samples use causal attention, which lets a common prefix be computed once.
    pub(crate) fn can_share_prefix_with(&self, other: &Self) -> bool {
        self.mode == AttentionMode::Causal && other.mode == AttentionMode::Causal
    }
}
