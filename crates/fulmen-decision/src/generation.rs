//! The state of a greedy generation: which tokens may come next, and when it ends. The engine runs
//! the model, and passes in the logits of each step.

use crate::box_decoder::BoxDecoder;
use crate::probabilities::first_maximum;
use crate::prompt::Prompt;

/// A prompt, and the tokens that have been generated after it.
#[derive(Clone, Debug)]
pub struct Generation {
    /// The prompt, which has no labels.
    pub prompt: Prompt,
    /// The generated tokens, without the stop token.
    pub token_ids: Vec<u32>,
    decoding: Decoding,
}

/// What limits the choice of the next token.
#[derive(Clone, Debug)]
enum Decoding {
    /// Any token may come next, until a stop token does or no tokens are left.
    Free {
        tokens_left: usize,
        stop_ids: Vec<u32>,
    },
    /// Only tokens that continue a well-formed box may come next.
    Box(BoxDecoder),
}

impl Generation {
    /// Generates up to `limit` tokens of any kind, until one of the `stop_ids`.
    pub fn free(prompt: Prompt, limit: usize, stop_ids: Vec<u32>) -> Self {
        Self {
            prompt,
            token_ids: Vec::new(),
            decoding: Decoding::Free {
                tokens_left: limit,
                stop_ids,
            },
        }
    }

    /// Generates one box.
    pub(crate) fn of_box(prompt: Prompt, decoder: BoxDecoder) -> Self {
        Self {
            prompt,
            token_ids: Vec::new(),
            decoding: Decoding::Box(decoder),
        }
    }

    /// The decoder, if a box is being generated.
    pub(crate) fn box_decoder(&self) -> Option<&BoxDecoder> {
        match &self.decoding {
            Decoding::Free { .. } => None,
            Decoding::Box(decoder) => Some(decoder),
        }
    }

    /// The most tokens that may still be generated. It is 0 once the generation has ended.
    pub fn tokens_left(&self) -> usize {
        match &self.decoding {
            Decoding::Free { tokens_left, .. } => *tokens_left,
            Decoding::Box(decoder) => decoder.max_characters_left(),
        }
    }

    /// The tokens that may come next, or `None` for the whole vocabulary.
    pub fn candidates(&self) -> Option<Vec<u32>> {
        self.box_decoder().map(BoxDecoder::candidates)
    }

    /// Takes the likeliest token, given one logit for each of the [`candidates`](Self::candidates).
    pub fn choose(&mut self, logits: &[f32]) {
        let logits: Vec<f64> = logits.iter().copied().map(f64::from).collect();
        let best = first_maximum(&logits);
        match &mut self.decoding {
            Decoding::Free {
                tokens_left,
                stop_ids,
            } if stop_ids.contains(&(best as u32)) => *tokens_left = 0,
            Decoding::Free { tokens_left, .. } => {
                *tokens_left -= 1;
                self.token_ids.push(best as u32);
            }
            Decoding::Box(decoder) => self.token_ids.push(decoder.accept(best, &logits)),
        }
    }
}
