//! Tells whether a stored read is of a record, a question and a label that some rows still have.
//!
//! An unchanged file is not enough for that, because another version of Fulmen may have taken other
//! records or labels from the same bytes.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use fulmen_decision::AttentionMode;

use super::read::Read;
use crate::error::DataError;
use crate::rows::RowStream;

/// A hash of each labelled question of some rows.
pub(super) struct ExpectedReads(HashSet<u64>);

impl ExpectedReads {
    pub fn of(rows: &RowStream) -> Result<Self, DataError> {
        let mut hashes = HashSet::new();
        for item in rows.rows(|_| true) {
            let (_, row) = item?;
            for (index, question) in row.request.questions.iter().enumerate() {
                // The mode and the logits are not hashed, so any will do.
                let logits = vec![0.0; question.options.len()];
                hashes.insert(hash_of(&row.read(index, AttentionMode::Causal, logits)));
            }
        }
        Ok(Self(hashes))
    }

    pub fn contains(&self, read: &Read) -> bool {
        self.0.contains(&hash_of(read))
    }
}

fn hash_of(read: &Read) -> u64 {
    let mut hasher = DefaultHasher::new();
    read.fingerprint.hash(&mut hasher);
    read.gold.hash(&mut hasher);
    read.accepted.hash(&mut hasher);
    for share in read.target.iter().flatten() {
        share.to_bits().hash(&mut hasher);
    }
    hasher.finish()
}
