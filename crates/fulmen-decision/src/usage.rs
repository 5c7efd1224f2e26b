//! The token counts of a response.

use serde::Serialize;
use utoipa::ToSchema;

use crate::attention::AttentionMode;
use crate::prompt::common_prefix_len;

/// Token counts as H2O's server reports them.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Usage {
    /// The tokens of the first prompts with the record uncut. Their common prefix counts once.
    pub input_tokens: usize,
    /// The tokens of every read. Two-way prompts share no prefix, so each counts in full.
    pub processed_input_tokens: usize,
    /// One token for each question, plus the tokens of any analyses.
    pub output_tokens: usize,
    /// The tokens of the analyses, if the request asked for reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<usize>,
    /// How many images the request had, if it had any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<usize>,
    /// The time from the request's arrival to its answer.
    pub latency_ms: f64,
}

impl Usage {
    /// Counts the tokens of some prompts, with their common prefix counted once.
    pub fn sharing_a_prefix<'a>(prompts: impl Iterator<Item = &'a [u32]> + Clone) -> usize {
        let prefix_len = common_prefix_len(prompts.clone());
        let suffix_tokens: usize = prompts.map(|tokens| tokens.len() - prefix_len).sum();
        prefix_len + suffix_tokens
    }

    /// Counts the tokens that the model processes when it reads some prompts together in `mode`.
    pub fn processed<'a>(
        mode: AttentionMode,
        prompts: impl Iterator<Item = &'a [u32]> + Clone,
    ) -> usize {
        match mode {
            AttentionMode::Causal => Self::sharing_a_prefix(prompts),
            AttentionMode::Bidirectional => prompts.map(|tokens| tokens.len()).sum(),
        }
    }
}
