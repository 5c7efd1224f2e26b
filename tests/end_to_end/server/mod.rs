//! `fulmen serve` over HTTP.

mod bench;
mod cache;
mod long_records;
mod operations;
mod profiles;
mod reading;
mod research;
mod wire;

use serde_json::{Value, json};

use crate::support::*;

const ROUTE: &str = "/v1/systemone";

fn serve(architecture: &str, flags: &[&str]) -> Server {
    Server::start(&[&["serve", "--model", &fixture(architecture)], flags].concat())
}

fn serve_with(model: &str, variables: &[(&str, &str)], flags: &[&str]) -> Server {
    Server::spawn(fulmen(&["serve", "--model", model]).args(flags).envs(variables.iter().copied()))
}

/// What transformers computed for two-way and second reads.
fn readings(architecture: &str) -> Value {
    read_json(&fixture(&format!("{architecture}/readings.json")))
}

/// One yes/no question about `state`, with further fields.
fn asking(state: impl Into<Value>, fields: Value) -> Value {
    with(&json!({"state": state.into(), "questions": {"q": {"type": "noul"}}}), fields)
}

fn with(body: &Value, fields: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// An answer's probabilities, in the order of its options.
fn shares(answer: &Value) -> Vec<f64> {
    match answer["noul"].as_f64() {
        Some(yes) => vec![yes, 1.0 - yes],
        None => answer["probabilities"].as_object().unwrap().values().map(|p| p.as_f64().unwrap()).collect(),
    }
}

/// The probabilities of `options` options, whose tokens' logits are summed where each has several.
fn softmax(logits: &Value, options: usize, temperature: f64) -> Vec<f64> {
    let logits = numbers(logits);
    let weights = logits
        .chunks(logits.len() / options)
        .map(|own| own.iter().map(|logit| logit.exp()).sum::<f64>().powf(1.0 / temperature));
    let weights = Vec::from_iter(weights);
    weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect()
}

impl Server {
    /// The response to a request that must succeed.
    #[track_caller]
    fn ask(&self, body: &impl ToString) -> Value {
        let (status, response) = self.send(ROUTE, Some(body.to_string().as_bytes()));
        assert_eq!(status, 200, "{response}");
        response
    }

    #[track_caller]
    fn assert_refuses(&self, body: &Value, status: u16, cause: &str) {
        let (found, response) = self.send(ROUTE, Some(body.to_string().as_bytes()));
        assert!(
            found == status && response["detail"].as_str().unwrap().contains(cause),
            "{found} {response}"
        );
    }

    fn health(&self) -> Value {
        self.send("/health", None).1
    }
}
