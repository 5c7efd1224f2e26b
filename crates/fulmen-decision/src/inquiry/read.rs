//! One read of a question: a prompt, and the logits of its label tokens once the model has run.
//!
//! An *inquiry* is one request with all its reads. A question is *unsure* if its first read gave no
//! option a high enough probability.

use crate::prompt::{Prompt, ReadState};

/// Why a prompt is read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ReadKind {
    /// The read that every question gets.
    First,
    /// A choice with its options listed last to first, which offsets a bias for some position.
    Reversed,
    /// An unsure question in a prompt that has the record twice.
    Reread,
    /// An unsure question with its images at a higher resolution.
    ImageReread,
}

impl ReadKind {
    pub(super) const ALL: [Self; 4] =
        [Self::First, Self::Reversed, Self::Reread, Self::ImageReread];
}

/// One prompt for one question of an inquiry.
#[derive(Clone, Debug)]
pub struct QuestionRead {
    /// The index of the question among the request's `questions`.
    pub question_index: usize,
    /// Why the prompt is read.
    pub kind: ReadKind,
    /// What the model reads.
    pub prompt: Prompt,
    /// Whether the prompt lists the options last to first.
    pub(super) is_reversed: bool,
    pub(super) state: ReadState,
}

impl QuestionRead {
    /// A pending read.
    pub(super) fn new(question_index: usize, kind: ReadKind, prompt: Prompt) -> Self {
        Self {
            question_index,
            kind,
            prompt,
            is_reversed: kind == ReadKind::Reversed,
            state: ReadState::Pending,
        }
    }

    /// One logit for each option, in the request's order. Panics if the read is still pending.
    pub fn option_logits(&self) -> Vec<f64> {
        let mut logits = self.prompt.option_logits(self.state.label_logits());
        if self.is_reversed {
            logits.reverse();
        }
        logits
    }
}
