//! Greedy generation, as far as it needs no model: which tokens may come next, and when it is over.

use crate::boxes::Writer;
use crate::{Prompt, first_maximum};

/// A prompt, and the tokens that have been chosen after it.
#[derive(Clone, Debug)]
pub struct Generation {
    /// It has no labels.
    pub prompt: Prompt,
    /// Without the token that ended it.
    pub token_ids: Vec<u32>,
    pub(crate) rule: Rule,
}

#[derive(Clone, Debug)]
pub(crate) enum Rule {
    /// Any tokens, until one of the `stops`, and `left` more at most.
    Free {
        left: usize,
        stops: Vec<u32>,
    },
    Box(Writer),
}

impl Generation {
    /// Up to `limit` tokens of any kind, until one of the `stops`.
    pub fn free(prompt: Prompt, limit: usize, stops: Vec<u32>) -> Self {
        Self {
            prompt,
            token_ids: Vec::new(),
            rule: Rule::Free { left: limit, stops },
        }
    }

    /// How many more tokens it may take; 0 once it is over.
    pub fn tokens_left(&self) -> usize {
        match &self.rule {
            Rule::Free { left, .. } => *left,
            Rule::Box(writer) => writer.characters_left(),
        }
    }

    /// The tokens that may come next, or `None` for the whole vocabulary.
    pub fn candidates(&self) -> Option<Vec<u32>> {
        if let Rule::Box(writer) = &self.rule {
            Some(writer.candidates())
        } else {
            None
        }
    }

    /// Takes the likeliest token, given one logit for each of the [`candidates`](Self::candidates).
    pub fn choose(&mut self, logits: &[f32]) {
        let logits = Vec::from_iter(logits.iter().copied().map(f64::from));
        let best = first_maximum(&logits);
        match &mut self.rule {
            Rule::Free { left, stops } if stops.contains(&(best as u32)) => *left = 0,
            Rule::Free { left, .. } => {
                *left -= 1;
                self.token_ids.push(best as u32);
            }
            Rule::Box(writer) => self.token_ids.push(writer.write(best, &logits)),
        }
    }
}
