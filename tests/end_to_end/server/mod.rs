//! `fulmen serve` over HTTP.
//!
//! A request asks questions about a record, which is its `state`. A read is one forward pass over a
//! question's prompt, and gives the logits of the options' labels. A noul is a yes/no question. The
//! `SHIM_*` environment variables are the settings of the shim, H2O's HTTP front end, and Fulmen
//! accepts them too. In the tiny vocabularies each digit is one token, so `"7".repeat(n)` is a
//! record of `n` tokens.

mod bench;
mod cache;
mod decisions;
mod limits;
mod load;
mod long_records;
mod operations;
mod profiles;
mod read_log;
mod reading;
mod research;
mod scheduling;
mod sites;
mod wire;

use serde_json::{Value, json};

use crate::support::*;

const ROUTE: &str = "/v1/systemone";

/// Serves the tiny fixture model of an architecture.
fn serve(architecture: &str, flags: &[&str]) -> Server {
    Server::start(&[&["serve", "--model", &fixture(architecture)], flags].concat())
}

/// Serves any model, with environment `variables`.
fn serve_with(model: &str, variables: &[(&str, &str)], flags: &[&str]) -> Server {
    Server::spawn(
        fulmen(&["serve", "--model", model])
            .args(flags)
            .envs(variables.iter().copied()),
    )
}

/// What transformers computed for two-way reads, and for the second reads that an unsure answer
/// gets. `request` is the request that they answer.
fn second_read_reference(architecture: &str) -> Value {
    read_json(&fixture(&format!("{architecture}/readings.json")))
}

/// One yes/no question about the record `state`, with further fields.
fn asking(state: impl Into<Value>, fields: Value) -> Value {
    with(
        &json!({"state": state.into(), "questions": {"q": {"type": "noul"}}}),
        fields,
    )
}
