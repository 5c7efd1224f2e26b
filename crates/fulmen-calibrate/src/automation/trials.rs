//! The answers on which a promise is tested. A binomial test needs independent ones, so each group
//! of rows gives only one.

use fulmen_data::Read;

use crate::duplicates::mixed_hash;

/// One answer: how sure it was, and whether it was right.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// The hash of the read's group.
    pub group: u64,
    /// A hash of the question and its record. It decides which read stands for its group, whatever
    /// the answers are.
    pub content: u64,
    /// The top probability, before any floor.
    pub confidence: f64,
    pub is_wrong: bool,
}

impl Trial {
    /// The answer of a read that has its biases, at `temperature`.
    pub fn new(read: &Read, temperature: f64, group: u64) -> Self {
        let content = match read
            .normal_fingerprint
            .as_ref()
            .or(read.fingerprint.as_ref())
        {
            Some(fingerprint) => mixed_hash(fingerprint.bytes()),
            // No UTF-8 text has the byte that separates the two ids.
            None => mixed_hash(read.id.bytes().chain([0xff]).chain(read.question.bytes())),
        };
        let confidence = if read.is_refused() {
            0.0
        } else {
            read.log_probabilities(temperature)[read.predicted()].exp()
        };
        Self {
            group,
            content,
            confidence,
            is_wrong: !read.is_right(),
        }
    }
}

/// Keeps one copy of each question about each record, and then one trial of each group.
pub fn one_per_group(mut trials: Vec<Trial>) -> Vec<Trial> {
    trials.sort_by_key(|trial| trial.content);
    trials.dedup_by_key(|trial| trial.content);
    // The sort is stable, so each group starts with its lowest content hash.
    trials.sort_by_key(|trial| trial.group);
    trials.dedup_by_key(|trial| trial.group);
    trials
}
