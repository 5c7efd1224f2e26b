//! Gradients and optimizer steps, against the PyTorch results that `make_training.py` stored.

use fulmen_decision::{AttentionMode, Request};
use fulmen_kernels::{DeviceName, to_vec};
use fulmen_loader::{ModelFiles, ModelOverrides};
use fulmen_models::{Parameters, TextModel};
use fulmen_train::{MicroBatch, TrainingSample};

use super::*;

/// A count sketch: each value is added to a bucket, with a sign that is hashed from its index.
/// The fixtures hold the same sketches of PyTorch's gradients, which are too large to store whole.
fn count_sketch(values: &[f32], buckets: usize) -> Vec<f32> {
    /// Knuth's multiplicative hash. `make_training.py` uses the same formula.
    const HASH_MULTIPLIER: usize = 2_654_435_761;
    let mut sums = vec![0.0; buckets];
    for (index, &value) in values.iter().enumerate() {
        let hash = (index * index / 7).wrapping_mul(HASH_MULTIPLIER) >> 15;
        sums[index % buckets] += if hash & 1 == 1 { -value } else { value };
    }
    sums
}

/// Checks that `|got - want| / |want|`, in the L2 norm, is below 0.001.
#[track_caller]
fn assert_small_relative_error(got: &[f32], want: &[f32], case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    let squared_error: f32 = got
        .iter()
        .zip(want)
        .map(|(got, want)| (got - want).powi(2))
        .sum();
    let squared_norm: f32 = want.iter().map(|want| want * want).sum();
    let relative_error = (squared_error / squared_norm).sqrt();
    assert!(relative_error < 1e-3, "{case}: {relative_error}");
}

/// The fixture request's four questions as equally weighted examples, with PyTorch's targets.
fn fixture_examples(
    model_files: &ModelFiles,
    architecture: &str,
    mode: AttentionMode,
) -> Vec<TrainingSample> {
    let request = Request::parse(&request_with(r#""debug": false"#)).unwrap();
    let oracle = reference(architecture);
    let prompts = model_files.prompter.prompts(&request).unwrap();
    let mut examples = Vec::new();
    for (prompt, question) in prompts.into_iter().zip(&request.questions) {
        examples.push(TrainingSample {
            prompt,
            target: numbers(&oracle["questions"][&question.id]["target"]),
            weight: 0.25,
            mode,
            row: 0,
            hidden: None,
        });
    }
    examples
}

/// Each architecture, with each attention mode that it supports.
pub fn architectures_and_modes() -> Vec<(&'static str, AttentionMode)> {
    let mut pairs = Vec::new();
    for architecture in ARCHITECTURES {
        pairs.push((architecture, AttentionMode::Causal));
        if architecture != "llama" {
            pairs.push((architecture, AttentionMode::Bidirectional));
        }
    }
    pairs
}

/// Runs one forward and backward pass, and compares the loss and every gradient with PyTorch's.
/// `method` is "lora" or "full", and `recompute` turns on activation recomputation.
pub fn check_gradients(
    architecture: &str,
    mode: AttentionMode,
    method: &str,
    device: DeviceName,
    recompute: bool,
) {
    let adapter_folder = fixture(&format!("{architecture}/adapter"));
    let model_files = ModelFiles::open(&adapter_folder, &ModelOverrides::default()).unwrap();
    let examples = fixture_examples(&model_files, architecture, mode);
    let ops = device.open().unwrap().for_training();
    let model = if method == "lora" {
        let mut model = TextModel::load(&model_files.checkpoint, &ops);
        model.attach(&model_files.adapter.as_ref().unwrap().0, true);
        model
    } else {
        let token_ids: Vec<_> = examples
            .iter()
            .flat_map(|example| example.prompt.token_ids.clone())
            .collect();
        let label_ids = &examples[0].prompt.label_ids;
        TextModel::load_trainable(&model_files.checkpoint, &ops, &token_ids, label_ids)
    };
    let mut gradients = Parameters::new();
    let pass = MicroBatch::new(&examples, &Default::default()).unwrap();
    let loss = pass
        .forward_backward(&model, recompute, &mut gradients)
        .unwrap()
        .loss;

    // Under each prefix, the fixture has the loss and one sketch for each trained parameter.
    let sketches = stored(&fixture(&format!("training/{architecture}.safetensors")));
    let prefix = format!("{method}/{mode}/");
    let case = format!("{architecture} {prefix} on {device}, recompute={recompute}");
    let want_loss = sketches[&format!("{prefix}loss")][0];
    assert_close(&[loss.into()], &[want_loss.into()], 1e-4, &case);
    let stored_count = sketches
        .keys()
        .filter(|name| name.starts_with(&prefix))
        .count();
    assert_eq!(gradients.len() + 1, stored_count, "{case}");

    // For causal LoRA, PEFT's gradients are also stored whole.
    let peft_gradients = stored(&format!("{adapter_folder}/gradients.safetensors"));
    for (name, gradient) in gradients {
        let got = to_vec(gradient);
        let want_sketch = &sketches[&format!("{prefix}{name}")];
        let got_sketch = count_sketch(&got, want_sketch.len());
        assert_small_relative_error(&got_sketch, want_sketch, &format!("{case} {name}"));
        if prefix == "lora/causal/" {
            let peft_name = format!("base_model.model.{}{name}", model_files.checkpoint.prefix());
            assert_small_relative_error(&got, &peft_gradients[&peft_name], &name);
        }
    }
}

#[test]
fn the_loss_and_every_gradient_match_pytorch() {
    for (architecture, mode) in architectures_and_modes() {
        for (device, recompute) in [
            (DeviceName::Cpu, false),
            (DeviceName::Cpu, true),
            // The reference ops are slow, so each mode runs with only one value of `recompute`.
            (DeviceName::CpuPlain, mode == AttentionMode::Causal),
        ] {
            check_gradients(architecture, mode, "lora", device, recompute);
            check_gradients(architecture, mode, "full", device, recompute);
        }
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn loras_gradients_match_pytorch_on_a_gpu() {
    check_gradients(
        "qwen3_5",
        AttentionMode::Causal,
        "lora",
        DeviceName::Wgpu,
        false,
    );
}

#[cfg(feature = "wgpu")]
#[test]
fn thorough_every_gradient_matches_pytorch_on_a_gpu() {
    for (architecture, mode) in architectures_and_modes() {
        // Software Vulkan is slow, so each mode runs with only one value of `recompute`.
        let recompute = mode != AttentionMode::Causal;
        for method in ["lora", "full"] {
            check_gradients(architecture, mode, method, DeviceName::Wgpu, recompute);
        }
    }
}

#[test]
fn each_method_takes_pytorchs_steps() {
    const TARGETS: &str = concat!(
        r#""targets": {"team": [0.7, 0.1, 0.2, 0], "late": {"true": 1, "false": 0}, "#,
        r#""plain": {"true": 0, "false": 1}, "urgency": [0, 0.25, 0.75]}"#,
    );
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", request_with(TARGETS));
    for architecture in ARCHITECTURES {
        let pytorch = stored(&fixture(&format!("training/{architecture}.safetensors")));
        let adapter = format!("{architecture}/adapter");
        // `label-rows` trains only the label tokens' rows of the output head.
        for (method, initial_model, initial_logits_key) in [
            ("lora", adapter.as_str(), "adapter_logits"),
            ("full", architecture, "logits"),
            ("label-rows", architecture, "logits"),
        ] {
            let out = scratch.path(&format!("{architecture}-{method}"));
            // These are the settings with which `make_training.py` trained.
            let mut command = train_command(initial_model, &data, &out);
            command
                .args(["--method", method, "--epochs", "4"])
                .args(["--learning-rate", "1e-4", "--weight-decay", "20"])
                .args(["--clip", "0.5", "--label-smoothing", "0.1"])
                .args(["--type-weights", "choice=3"]);
            result_of(&mut command, "");

            let want: Vec<f64> = pytorch[&format!("{method}/logits")]
                .iter()
                .map(|&logit| f64::from(logit))
                .collect();
            // The tolerance is relative to how far PyTorch's training moved the logits.
            let moved = largest_gap(&want, &reference_logits(architecture, initial_logits_key));
            assert_close(
                &logits(&decide(&out, &[])),
                &want,
                2e-3 * moved + 2e-5,
                &format!("{architecture} {method}, moved by {moved}"),
            );
        }
    }
}
