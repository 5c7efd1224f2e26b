//! Short hashes that identify a record, or a question about a record, without storing its text.
//!
//! Each has two forms. One is of the text as it is written, and is the one that every stored list
//! of training questions has. The *normal* one is of the text in Unicode's form NFKC, so it is the
//! same for copies that differ only in how they encode a character such as `é`.

use std::collections::BTreeSet;

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{Image, Question, Request};
use fulmen_formats::sha256;
use unicode_normalization::{UnicodeNormalization, is_nfkc};

/// The length of a fingerprint, which is the start of a SHA-256 hash.
const HEX_DIGITS: usize = 16;

/// A hash of some text that ignores case and spacing.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Fingerprint {
    pub as_written: u64,
    pub normal: u64,
}

/// A hash as files store it.
pub(crate) fn to_hex(hash: u64) -> String {
    format!("{hash:0HEX_DIGITS$x}")
}

/// The first 64 bits of the SHA-256 of `text`.
pub(super) fn short_hash(text: impl AsRef<[u8]>) -> u64 {
    u64::from_str_radix(&sha256(text)[..HEX_DIGITS], 16).expect("a hash is in hex")
}

impl Fingerprint {
    /// The normal form, if it differs from the one as written.
    pub fn other_form(self) -> Option<u64> {
        (self.normal != self.as_written).then_some(self.normal)
    }

    /// The one or two different hashes.
    pub fn forms(self) -> impl Iterator<Item = u64> {
        std::iter::once(self.as_written).chain(self.other_form())
    }

    /// The fingerprint of a request's record and images.
    pub fn of_record(request: &Request) -> Self {
        let image_hashes: String = request.images.iter().map(Image::sha256).collect();
        let hash = |text: &str| short_hash(fold_case_and_spacing(text) + &image_hashes);

        let text = request.state.to_text(JsonStyle::Compact);
        let as_written = hash(&text);
        let normal = if is_nfkc(&text) {
            as_written
        } else {
            hash(&to_nfkc(&text))
        };
        Self { as_written, normal }
    }

    /// The fingerprint of a question about the record that has this fingerprint. It does not depend
    /// on the order of the options.
    pub fn of_question(self, question: &Question) -> Self {
        let text = question_text(self.as_written, question, str::to_owned);
        let as_written = short_hash(&text);
        let normal = if self.normal == self.as_written && text.is_ascii() {
            as_written
        } else {
            short_hash(question_text(self.normal, question, to_nfkc))
        };
        Self { as_written, normal }
    }
}

fn to_nfkc(text: &str) -> String {
    text.nfkc().collect()
}

/// The text in lower case, with each run of whitespace as one space.
fn fold_case_and_spacing(text: &str) -> String {
    let lowercase = text.to_lowercase();
    let words: Vec<&str> = lowercase.split_whitespace().collect();
    words.join(" ")
}

/// What is hashed for a question, with each of its texts put through `to_form`.
fn question_text(record_hash: u64, question: &Question, to_form: fn(&str) -> String) -> String {
    let fold = |value: &Json| fold_case_and_spacing(&to_form(&value.to_text(JsonStyle::Compact)));
    let options: BTreeSet<_> = question
        .options
        .iter()
        .map(|option| (to_form(&option.key), fold(&option.description)))
        .collect();
    let instructions = question.instructions.as_ref().map(fold);
    serde_json::to_string(&(to_hex(record_hash), question.kind, instructions, options))
        .expect("strings serialize")
}
