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
        sums[at % buckets] +=
            if ((at * at / 7).wrapping_mul(2_654_435_761) >> 15) & 1 == 1 { -value } else { *value };
    }
    sums
}

#[track_caller]
fn assert_relative(got: &[f32], want: &[f32], case: &str) {
    let error: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
    let relative = (error / want.iter().map(|want| want * want).sum::<f32>()).sqrt();
    assert!(got.len() == want.len() && relative < 1e-3, "{case}: {relative}");
}

fn examples(package: &Package, architecture: &str, mode: AttentionMode) -> Vec<Example> {
    let (request, want) =
        (Request::parse(&request_with(r#""debug": false"#)).unwrap(), reference(architecture));
    let prompts = package.prompter.prompts(&request).unwrap().into_iter().zip(&request.questions);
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

#[test]
fn the_loss_and_every_gradient_match_pytorch() {
    for architecture in ARCHITECTURES {
        let package =
            Package::open(&fixture(&format!("{architecture}/adapter")), &Overrides::default()).unwrap();
        let (sketches, whole) = (
            stored(&fixture(&format!("training/{architecture}.safetensors"))),
            stored(&fixture(&format!("{architecture}/adapter/gradients.safetensors"))),
        );
        let modes = &[AttentionMode::Causal, AttentionMode::Bidirectional]
            [..1 + usize::from(architecture != "llama")];
        for (&mode, method) in modes.iter().flat_map(|mode| [(mode, "lora"), (mode, "full")]) {
            let (examples, prefix) = (examples(&package, architecture, mode), format!("{method}/{mode}/"));
            let token_ids =
                Vec::from_iter(examples.iter().flat_map(|example| example.prompt.token_ids.clone()));
            let is_causal = mode == AttentionMode::Causal;
            let on_cpu =
                [(DeviceName::Cpu, false), (DeviceName::Cpu, true), (DeviceName::CpuPlain, is_causal)];
            for (device, recomputes) in
                on_cpu.into_iter().chain(cfg!(feature = "wgpu").then_some((DeviceName::Wgpu, !is_causal)))
            {
                let (ops, mut gradients) = (device.open().unwrap(), Parameters::new());
                let mut model = TextModel::load(&package.checkpoint, &ops);
                match method {
                    "lora" => model.attach(&package.adapter.as_ref().unwrap().0, true),
                    _ => {
                        model = TextModel::load_trainable(
                            &package.checkpoint,
                            &ops,
                            &token_ids,
                            &examples[0].prompt.label_ids,
                        )
                    }
                }
                let (loss, case) = (
                    Pass::new(&examples, &Default::default())
                        .unwrap()
                        .learn(&model, recomputes, &mut gradients)
                        .unwrap()
                        .0,
                    format!("{architecture} {prefix} {device} {recomputes}"),
                );
                assert_close(&[loss.into()], &[sketches[&format!("{prefix}loss")][0].into()], 1e-4, &case);
                assert_eq!(
                    gradients.len() + 1,
                    sketches.keys().filter(|name| name.starts_with(&prefix)).count(),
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
        for (method, start, key) in
            [("lora", "/adapter", "adapter_logits"), ("full", "", "logits"), ("label-rows", "", "logits")]
        {
            let out = scratch.path(&format!("{architecture}-{method}"));
            train(
                &fixture(&format!("{architecture}{start}")),
                &data,
                &out,
                &Vec::from_iter(flags.split(' ').chain(["--method", method])),
            );
            let want =
                Vec::from_iter(want[&format!("{method}/logits")].iter().map(|&logit| f64::from(logit)));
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
