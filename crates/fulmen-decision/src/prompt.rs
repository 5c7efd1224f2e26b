//! A tokenized prompt, and the logits that the model gives for its label tokens.

use std::sync::Arc;

use fulmen_image::ResizedImage;

/// One question, ready for the model. Each option has a *label* such as `A`, and the answer is read
/// from the logits of the label tokens at the prompt's last position.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The whole text.
    pub text: String,
    /// The text's tokens, with each image's token repeated as often as it needs. Never empty.
    pub token_ids: Vec<u32>,
    /// Each image, with the index of its first token.
    pub images: Vec<(usize, Arc<ResizedImage>)>,
    /// The label tokens, whose logits are read.
    pub label_ids: Vec<u32>,
    /// For each label token, the index of the option that it counts for, in ascending order.
    pub label_options: Vec<usize>,
    /// About how many leading tokens any other question about the same record would share with this
    /// prompt, or 0 if that is unknown.
    pub record_end: usize,
    /// The least probability that an option has before the temperature is applied.
    pub(crate) probability_floor: f64,
}

impl Prompt {
    /// A prompt with one label token for each option. The caller sets its text and its tokens.
    pub fn of_labels(label_ids: Vec<u32>) -> Self {
        let label_options = (0..label_ids.len()).collect();
        Self {
            text: String::new(),
            token_ids: Vec::new(),
            images: Vec::new(),
            label_ids,
            label_options,
            record_end: 0,
            probability_floor: 0.0,
        }
    }

    /// How many leading tokens this prompt shares with `other`. All images use the same token, so
    /// the shared prefix also ends where the images first differ.
    pub fn shared_with(&self, other: &Self) -> usize {
        let shared = common_prefix_len([self.token_ids.as_slice(), other.token_ids.as_slice()]);
        for ((start, picture), (_, other_picture)) in self.images.iter().zip(&other.images) {
            if picture.key() != other_picture.key() {
                return shared.min(*start);
            }
        }
        shared
    }

    /// Returns one logit for each option, given one for each label token. If an option has several
    /// label tokens, their probabilities add up. No option falls under the probability floor.
    pub fn option_logits(&self, label_logits: &[f32]) -> Vec<f64> {
        let mut logits: Vec<f64> = Vec::new();
        for (&option, &logit) in self.label_options.iter().zip(label_logits) {
            let logit = f64::from(logit);
            match logits.get_mut(option) {
                Some(sum) => *sum = log_add_exp(*sum, logit),
                None => logits.push(logit),
            }
        }
        let log_total = logits
            .iter()
            .copied()
            .reduce(log_add_exp)
            .expect("a question has an option");
        let least_logit = log_total + self.probability_floor.ln();
        for logit in &mut logits {
            *logit = logit.max(least_logit);
        }
        logits
    }
}

/// `ln(exp(a) + exp(b))`, without overflow.
fn log_add_exp(a: f64, b: f64) -> f64 {
    a.max(b) + (-(a - b).abs()).exp().ln_1p()
}

/// How many leading tokens all the sequences share.
pub fn common_prefix_len<'a>(sequences: impl IntoIterator<Item = &'a [u32]>) -> usize {
    let mut sequences = sequences.into_iter();
    let Some(mut prefix) = sequences.next() else {
        return 0;
    };
    for sequence in sequences {
        let pairs = prefix.iter().zip(sequence);
        let shared = pairs.take_while(|(left, right)| left == right).count();
        prefix = &prefix[..shared];
    }
    prefix.len()
}

/// Whether the model has read a prompt yet.
#[derive(Clone, Debug)]
pub(crate) enum ReadState {
    /// The prompt waits for the model.
    Pending,
    /// The model gave these logits, one for each of the prompt's label tokens.
    Done(Vec<f32>),
}

impl ReadState {
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending)
    }

    /// The logits of the label tokens. Panics if the read is still pending.
    pub fn label_logits(&self) -> &[f32] {
        match self {
            Self::Pending => panic!("the logits of a prompt are used before the prompt is read"),
            Self::Done(logits) => logits,
        }
    }
}
