//! The list of the questions that a model was trained on, by which reads of training data are
//! recognized later.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::read::{Flaw, Read};
use crate::rows::{Dataset, Row, to_hex};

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

    /// Adds every question of `data` to the list, both as it is written and in its normal form.
    pub fn add(&mut self, data: &Dataset) {
        let fingerprints = data.rows.par_iter().flat_map_iter(|row| {
            let questions = row.request.questions.iter();
            questions.flat_map(|question| row.fingerprint.of_question(question).forms())
        });
        self.fingerprints.par_extend(fingerprints.map(to_hex));
    }

    /// Adds the questions of another list. Returns whether any of them was new.
    pub fn extend(&mut self, other: &Self) -> bool {
        let count_before = self.fingerprints.len();
        self.fingerprints.extend(other.fingerprints.iter().cloned());
        self.fingerprints.len() > count_before
    }

    /// Whether the question at `index` of `row` is listed.
    pub(crate) fn contains(&self, row: &Row, index: usize) -> bool {
        let fingerprint = row.fingerprint.of_question(&row.request.questions[index]);
        let mut forms = fingerprint.forms();
        forms.any(|hash| self.fingerprints.contains(&to_hex(hash)))
    }

    /// Gives the reads of listed questions [`Flaw::TrainedOn`], unless they have a worse flaw.
    pub fn mark(&self, reads: &mut [Read]) {
        for read in reads {
            let mut forms = read.fingerprint.iter().chain(&read.normal_fingerprint);
            if forms.any(|fingerprint| self.fingerprints.contains(fingerprint)) {
                read.add_flaw(Flaw::TrainedOn);
            }
        }
    }
}
