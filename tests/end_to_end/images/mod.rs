//! Images, box questions and reasoned answers.

mod arriving;
mod generating;
mod pixels;
mod reading;
mod rows;

use std::fs;

use fulmen_image::Image;
use serde_json::{Value, json};

use crate::support::*;

pub const SIGHTED: [&str; 2] = ["qwen3_5", "gemma4"];
/// The budget of most of the oracle's reads. It leaves Qwen's small images as they are.
pub const SMALL: [&str; 2] = ["--image-tokens", "70"];

/// What transformers made of images, boxes and analyses.
pub fn sightings(architecture: &str) -> Value {
    read_json(&fixture(&format!("{architecture}/sightings.json")))
}

fn file(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("images/{name}"))).unwrap()
}

pub fn uri(name: &str) -> String {
    Image::from_bytes(file(name))
        .unwrap()
        .to_data_uri()
        .unwrap()
}

fn base64(name: &str) -> String {
    uri(name).split_once(',').unwrap().1.into()
}

/// The oracle's questions about `state`, with `debug` and further fields.
pub fn about(state: Value, fields: Value) -> Value {
    with(
        &json!({"state": state, "questions": sightings("llama")["questions"], "debug": true}),
        fields,
    )
}

#[track_caller]
fn answer(model: &str, flags: &[&str], body: &Value) -> Value {
    result_of(
        fulmen(&["decide", "-", "--model", model]).args(flags),
        &body.to_string(),
    )
    .0
}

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

/// Each question's read at index `at`.
#[track_caller]
pub fn assert_reads(response: &Value, at: usize, want: &Value, limit: f64, case: &str) {
    want.as_object()
        .unwrap()
        .iter()
        .for_each(|(id, want)| assert_read(&response["debug"][id][at], want, limit, case));
}
