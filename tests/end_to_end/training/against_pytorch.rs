//! Gradients and whole steps, against what `make_training.py` stored.

use fulmen_decision::{AttentionMode, Request};
use fulmen_engine::{Overrides, Package};
use fulmen_kernels::{DeviceName, to_vec};
use fulmen_models::{Parameters, TextModel};
use fulmen_train::{Example, Pass};

use super::*;

fn sketch(values: &[f32], buckets: usize) -> Vec<f32> {
    let mut sums = vec![0.0; buckets];
    for (at, value) in values.iter().enumerate() {
        sums[at % buckets] += if ((at * at / 7).wrapping_mul(2_654_435_761) >> 15) & 1 == 1 {
            -value
        } else {
            *value
        };
    }
    sums
}

#[track_caller]
fn assert_relative(got: &[f32], want: &[f32], case: &str) {
    let error: f32 = got
        .iter()
        .zip(want)
        .map(|(got, want)| (got - want).powi(2))
        .sum();
    let relative = (error / want.iter().map(|want| want * want).sum::<f32>()).sqrt();
    assert!(
        got.len() == want.len() && relative < 1e-3,
        "{case}: {relative}"
    );
}

fn examples(package: &Package, architecture: &str, mode: AttentionMode) -> Vec<Example> {
    let (request, want) = (
        Request::parse(&request_with(r#""debug": false"#)).unwrap(),
        reference(architecture),
    );
    let prompts = package
        .prompter
        .prompts(&request)
        .unwrap()
        .into_iter()
        .zip(&request.questions);
    let example = |(prompt, question): (_, &fulmen_decision::Question)| Example {
        prompt,
        target: numbers(&want["questions"][&question.id]["target"]),
        weight: 0.25,
        mode,
        row: 0,
        hidden: None,
    };
    prompts.map(example).collect()
}

/// Each architecture, with each mode that it has.
pub fn readings() -> impl Iterator<Item = (&'static str, AttentionMode)> {
    let all = ARCHITECTURES.into_iter().flat_map(|architecture| {
        [AttentionMode::Causal, AttentionMode::Bidirectional].map(|mode| (architecture, mode))
    });
    all.filter(|&reading| reading != ("llama", AttentionMode::Bidirectional))
}

pub fn check_gradients(
    architecture: &str,
    mode: AttentionMode,
    method: &str,
    device: DeviceName,
    recomputes: bool,
) {
    let package = Package::open(
        &fixture(&format!("{architecture}/adapter")),
        &Overrides::default(),
    )
    .unwrap();
    let sketches = stored(&fixture(&format!("training/{architecture}.safetensors")));
    let whole = stored(&fixture(&format!(
        "{architecture}/adapter/gradients.safetensors"
    )));
    let (examples, prefix) = (
        examples(&package, architecture, mode),
        format!("{method}/{mode}/"),
    );
    let (ops, mut gradients) = (device.open().unwrap(), Parameters::new());
    let model = if method == "lora" {
        let mut model = TextModel::load(&package.checkpoint, &ops);
        model.attach(&package.adapter.as_ref().unwrap().0, true);
        model
    } else {
        let token_ids = Vec::from_iter(
            examples
                .iter()
                .flat_map(|example| example.prompt.token_ids.clone()),
        );
        TextModel::load_trainable(
            &package.checkpoint,
            &ops,
            &token_ids,
            &examples[0].prompt.label_ids,
        )
    };
    let pass = Pass::new(&examples, &Default::default()).unwrap();
    let loss = pass.learn(&model, recomputes, &mut gradients).unwrap().0;

    let case = format!("{architecture} {prefix} {device} {recomputes}");
    assert_close(
        &[loss.into()],
        &[sketches[&format!("{prefix}loss")][0].into()],
        1e-4,
        &case,
    );
    assert_eq!(
        gradients.len() + 1,
        sketches
            .keys()
            .filter(|name| name.starts_with(&prefix))
            .count(),
        "{case}"
    );
    for (name, gradient) in gradients {
        let (got, want) = (to_vec(gradient), &sketches[&format!("{prefix}{name}")]);
        assert_relative(&sketch(&got, want.len()), want, &format!("{case} {name}"));
        if prefix == "lora/causal/" {
            assert_relative(
                &got,
                &whole[&format!("base_model.model.{}{name}", package.checkpoint.prefix())],
                &name,
            );
        }
    }
}

#[test]
fn the_loss_and_every_gradient_match_pytorch() {
    for (architecture, mode) in readings() {
        let devices = [
            (DeviceName::Cpu, false),
            (DeviceName::Cpu, true),
            (DeviceName::CpuPlain, mode == AttentionMode::Causal),
        ];
        for (device, recomputes) in devices {
            check_gradients(architecture, mode, "lora", device, recomputes);
            check_gradients(architecture, mode, "full", device, recomputes);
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
    for (architecture, mode) in readings() {
        for method in ["lora", "full"] {
            check_gradients(
                architecture,
                mode,
                method,
                DeviceName::Wgpu,
                mode != AttentionMode::Causal,
            );
        }
    }
}

#[test]
fn each_method_takes_pytorchs_steps() {
    let scratch = Scratch::new();
    let targets = r#""targets": {"team": [0.7, 0.1, 0.2, 0], "late": [1, 0], "plain": [0, 1], "urgency": [0, 0.25, 0.75]}"#;
    let data = scratch.write(
        "rows.jsonl",
        request_with(
            &targets
                .replace("[1, 0]", r#"{"true": 1, "false": 0}"#)
                .replace("[0, 1]", r#"{"true": 0, "false": 1}"#),
        ),
    );
    let flags = "--epochs 4 --learning-rate 1e-4 --weight-decay 20 --clip 0.5 --label-smoothing 0.1 --type-weights choice=3";
    for architecture in ARCHITECTURES {
        let want = stored(&fixture(&format!("training/{architecture}.safetensors")));
        for (method, start, key) in [
            ("lora", "/adapter", "adapter_logits"),
            ("full", "", "logits"),
            ("label-rows", "", "logits"),
        ] {
            let out = scratch.path(&format!("{architecture}-{method}"));
            train(
                &fixture(&format!("{architecture}{start}")),
                &data,
                &out,
                &Vec::from_iter(flags.split(' ').chain(["--method", method])),
            );
            let want = Vec::from_iter(
                want[&format!("{method}/logits")]
                    .iter()
                    .map(|&logit| f64::from(logit)),
            );
            let moved = largest_gap(&want, &reference_logits(architecture, key));
            assert_close(
                &logits(&decide(&out, &[])),
                &want,
                2e-3 * moved + 2e-5,
                &format!("{architecture} {method}, moved by {moved}"),
            );
        }
    }
}
