//! GPUs, several devices, and memory plans.

#[cfg(feature = "cuda")]
mod cuda;
mod kernel_sources;
mod planning;
mod several;
#[cfg(feature = "wgpu")]
mod vulkan;

use serde_json::{Value, json};

use crate::support::*;

/// A request whose record has about this many tokens, and differs for each `seed`.
fn asking(seed: usize, tokens: usize, questions: usize) -> Value {
    let question = |at: usize| {
        (
            format!("q{at}"),
            json!({"instructions": "~".repeat(at), "criteria": {"a": null, "b": null}}),
        )
    };
    json!({"state": format!("{seed}{}", "#".repeat(tokens)), "questions": Value::from_iter((0..questions).map(question)), "debug": true})
}

/// Every value of an adapter that is trained on 16 rows.
fn trained(scratch: &Scratch, architecture: &str, flags: &str) -> Vec<f64> {
    let (data, out) = (
        scratch.write("rows.jsonl", learnable_rows(0..16)),
        scratch.path(&format!("{architecture} {flags}")),
    );
    result_of(
        fulmen(&[
            "train",
            "--model",
            &fixture(architecture),
            "--data",
            &data,
            "--out",
            &out,
        ])
        .args(flags.split(' ')),
        "",
    );
    let tensors = stored(&format!("{out}/adapter_model.safetensors"));
    tensors.into_values().flatten().map(f64::from).collect()
}
