//! The list of the questions that a model was trained on, by which reads of training data are
//! recognized later.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use serde::{Deserialize, Serialize};

use super::read::{Flaw, Read};
use crate::rows::{Dataset, Row, question_fingerprint};

/// The fingerprints (short hashes) of the questions that a model was trained on.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TrainedOn {
    fingerprints: BTreeSet<String>,
}

impl Stored for TrainedOn {
    const FORMAT: &str = "fulmen-trained-on";
    const VERSION: u64 = 1;
}

impl TrainedOn {
    /// The file's name inside a training record, or inside an adapter of Fulmen 0.1.0.
    pub const FILE: &str = "trained_on.json";

    /// Loads the list from a folder, if the folder has one.
    pub fn in_folder(folder: &Path) -> Result<Option<Self>, FormatError> {
        let path = folder.join(Self::FILE);
        path.exists().then(|| Self::load(&path)).transpose()
    }

    /// Adds every question of `data` to the list.
    pub fn add(&mut self, data: &Dataset) {
        for row in &data.rows {
            for question in &row.request.questions {
                self.fingerprints
                    .insert(question_fingerprint(&row.record_hash, question));
            }
        }
    }

    /// Adds the questions of another list. Returns whether any of them was new.
    pub fn extend(&mut self, other: &Self) -> bool {
        let count_before = self.fingerprints.len();
        self.fingerprints.extend(other.fingerprints.iter().cloned());
        self.fingerprints.len() > count_before
    }

    /// Whether the question at `index` of `row` is listed.
    pub(crate) fn contains(&self, row: &Row, index: usize) -> bool {
        let fingerprint = question_fingerprint(&row.record_hash, &row.request.questions[index]);
        self.fingerprints.contains(&fingerprint)
    }

    /// Gives the reads of listed questions [`Flaw::TrainedOn`], unless they have a worse flaw.
    pub fn mark(&self, reads: &mut [Read]) {
        for read in reads {
            if let Some(fingerprint) = &read.fingerprint
                && self.fingerprints.contains(fingerprint)
            {
                read.add_flaw(Flaw::TrainedOn);
            }
        }
    }
}
