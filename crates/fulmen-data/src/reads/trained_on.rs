//! The list of the questions that a model was trained on, by which reads of training data are
//! recognized later.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use serde::{Deserialize, Serialize};

use super::read::{Flaw, Read};
use crate::rows::{Dataset, question_fingerprint};

/// The fingerprints (short hashes) of the questions that a model was trained on.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct TrainedOn {
    fingerprints: BTreeSet<String>,
}

impl Stored for TrainedOn {
    const FORMAT: &str = "fulmen-trained-on";
    const VERSION: u64 = 1;
}

impl TrainedOn {
    /// The file's name inside an adapter's folder.
    pub const FILE: &str = "trained_on.json";

    /// Loads the list from an adapter's folder, if the folder has one.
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
