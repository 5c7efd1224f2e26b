//! Images, box questions, and reasoning, in which the model writes an analysis before it answers.

mod arriving;
mod generating;
mod reading;
mod rows;

use std::fs;

use fulmen_image::Image;
use serde_json::{Value, json};

use crate::support::*;

/// The architectures that have a vision tower.
pub const VISION_ARCHITECTURES: [&str; 2] = ["qwen3_5", "gemma4"];

/// Flags for the small image token budget that most of the oracle's reads use. With it, Qwen's
/// small images are not resized.
pub const SMALL_IMAGES: [&str; 2] = ["--image-tokens", "70"];

/// What transformers computed for the requests with images, box questions and reasoning.
pub fn image_reference(architecture: &str) -> Value {
    read_json(&fixture(&format!("{architecture}/sightings.json")))
}

/// The bytes of a file in `tests/fixtures/images`.
fn file(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("images/{name}"))).unwrap()
}

/// A fixture image as a `data:` URI.
pub fn uri(name: &str) -> String {
    Image::from_bytes(file(name))
        .unwrap()
        .to_data_uri()
        .unwrap()
}

/// A fixture image as bare base64.
fn base64(name: &str) -> String {
    uri(name).split_once(',').unwrap().1.into()
}

/// The oracle's questions about the record `state`, with `debug` and further fields.
pub fn about(state: Value, fields: Value) -> Value {
    with(
        &json!({"state": state, "questions": image_reference("llama")["questions"], "debug": true}),
        fields,
    )
}

/// The response of `fulmen decide` to `body`.
#[track_caller]
fn answer(model: &str, flags: &[&str], body: &Value) -> Value {
    let mut command = fulmen(&["decide", "-", "--model", model]);
    let (response, _) = result_of(command.args(flags), &body.to_string());
    response
}

/// Asserts that a read has the oracle's number of prompt tokens, and its logits to within `limit`.
#[track_caller]
fn assert_read(read: &Value, want: &Value, limit: f64, case: &str) {
    assert_eq!(
        json!(read["token_ids"].as_array().unwrap().len()),
        want["tokens"],
        "{case}"
    );
    assert_close(
        &numbers(&read["logits"]),
        &numbers(&want["logits"]),
        limit,
        case,
    );
}

/// Checks one read of each question against `want`, the oracle's reads by question id.
/// `read_index` is 0 for the first read, and 1 for the second.
#[track_caller]
pub fn assert_reads(response: &Value, read_index: usize, want: &Value, limit: f64, case: &str) {
    for (id, want) in want.as_object().unwrap() {
        assert_read(&response["debug"][id][read_index], want, limit, case);
    }
}
