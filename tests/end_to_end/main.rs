//! End-to-end tests: the `fulmen` binary and its crates, run on tiny models.
//!
//! An oracle is an independent implementation, such as transformers, PEFT or llama.cpp. The scripts
//! in `tests/oracles` ran the oracles, and stored their results in `tests/fixtures`.
//!
//! A `thorough_` prefix marks a slow test. Names such as `acme/tiny` are made-up hub ids. The
//! helpers that all tests share are in `support`.

mod activations;
mod adapters;
mod bad_input;
mod calibration;
#[cfg(unix)]
mod changed_files;
mod command_line;
mod compatibility;
mod contracts;
mod devices;
mod downloads;
mod export_output;
mod fp8;
mod gates;
mod gguf_files;
mod held_out;
mod identity;
mod images;
mod json_errors;
mod keys;
mod layout;
mod manifests;
mod manual;
mod merges;
mod mixes;
mod models;
mod one_answer;
mod predicting;
mod privacy;
mod ranks;
mod releases;
mod server;
mod support;
mod tokens;
mod training;
mod vectors;
mod w8a8;
mod weights;
mod writing;
