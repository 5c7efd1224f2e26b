//! Short hashes by which a question about a record is known again, without its text.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{Image, Question, Request};
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, sha256};
use serde::{Deserialize, Serialize};

use crate::{Dataset, Flaw, Read};

const HEX_DIGITS: usize = 16;

fn plain(value: &Json) -> String {
    Vec::from_iter(
        value
            .to_text(JsonStyle::Compact)
            .to_lowercase()
            .split_whitespace(),
    )
    .join(" ")
}

pub(super) fn of_record(request: &Request) -> String {
    sha256(plain(&request.state) + &String::from_iter(request.images.iter().map(Image::sha256)))
        [..HEX_DIGITS]
        .into()
}

/// The order of a choice's options does not count.
pub(super) fn of_question(record_hash: &str, question: &Question) -> String {
    let options = BTreeSet::from_iter(
        question
            .options
            .iter()
            .map(|option| (&option.key, plain(&option.description))),
    );
    let parts = serde_json::json!((
        record_hash,
        question.kind,
        question.instructions.as_ref().map(plain),
        options
    ));
    sha256(parts.to_string())[..HEX_DIGITS].into()
}

/// The questions that a model was trained on.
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

    /// The list in an adapter's folder, if it has one.
    pub fn in_folder(folder: &Path) -> Result<Option<Self>, FormatError> {
        let path = folder.join(Self::FILE);
        path.exists().then(|| Self::load(&path)).transpose()
    }

    /// Adds each question of `data`.
    pub fn add(&mut self, data: &Dataset) {
        for row in &data.rows {
            self.fingerprints.extend(
                row.request
                    .questions
                    .iter()
                    .map(|question| of_question(&row.record_hash, question)),
            );
        }
    }

    /// Gives the reads of these questions their flaw, unless they have a worse one.
    pub fn mark(&self, reads: &mut [Read]) {
        let is_known = |read: &&mut Read| {
            read.fingerprint
                .as_ref()
                .is_some_and(|own| self.fingerprints.contains(own))
        };
        reads
            .iter_mut()
            .filter(is_known)
            .for_each(|read| read.add_flaw(Flaw::TrainedOn));
    }
}
