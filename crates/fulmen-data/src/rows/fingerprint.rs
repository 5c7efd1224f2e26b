//! Short hashes that identify a record, or a question about a record, without storing its text.

use std::collections::BTreeSet;

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{Image, Question, Request};
use fulmen_formats::sha256;

/// The length of a fingerprint, which is the start of a SHA-256 hash.
const HEX_DIGITS: usize = 16;

/// A value's text in lower case, with each run of whitespace as one space.
fn normalized_text(value: &Json) -> String {
    let lowercase = value.to_text(JsonStyle::Compact).to_lowercase();
    let words: Vec<&str> = lowercase.split_whitespace().collect();
    words.join(" ")
}

/// The fingerprint of a request's record and images.
pub(super) fn record_fingerprint(request: &Request) -> String {
    let image_hashes: String = request.images.iter().map(Image::sha256).collect();
    let hash = sha256(normalized_text(&request.state) + &image_hashes);
    hash[..HEX_DIGITS].into()
}

/// The fingerprint of a question about the record with `record_hash`. It does not depend on the
/// order of the options.
pub(crate) fn question_fingerprint(record_hash: &str, question: &Question) -> String {
    let options: BTreeSet<_> = question
        .options
        .iter()
        .map(|option| (&option.key, normalized_text(&option.description)))
        .collect();
    let instructions = question.instructions.as_ref().map(normalized_text);
    let parts = serde_json::json!((record_hash, question.kind, instructions, options));
    sha256(parts.to_string())[..HEX_DIGITS].into()
}
