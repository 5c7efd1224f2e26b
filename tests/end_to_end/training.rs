//! The loss and its gradients against PyTorch with PEFT, and the `train` command.

use std::fs;
use std::path::Path;

use fulmen_decision::Request;
use fulmen_engine::{Overrides, Package};
use fulmen_formats::{Matrix, safetensors};
use fulmen_kernels::{DeviceName, to_vec};
use fulmen_models::TextModel;
use fulmen_train::{Example, loss};

use crate::support::*;

#[test]
fn the_loss_and_every_gradient_match_peft() {
    let request = Request::parse(&request_with(r#""debug": false"#)).unwrap();
    for architecture in ARCHITECTURES {
        let (folder, want) = (fixture(&format!("{architecture}/adapter")), reference(architecture));
        let package = Package::open(&folder, &Overrides::default()).unwrap();
        let prompts = package.prompter.prompts(&request).unwrap().into_iter().zip(&request.questions);
        let examples: Vec<_> = prompts
            .map(|(prompt, question)| Example {
                prompt,
                target: numbers(&want["questions"][&question.id]["target"]),
            })
            .collect();
        let want_gradients = safetensors::open(&Path::new(&folder).join("gradients.safetensors")).unwrap();

        for device in [DeviceName::Cpu, DeviceName::CpuPlain] {
            let mut model = TextModel::load(&package.checkpoint, &device.open().unwrap());
            model.attach(&package.adapter.as_ref().unwrap().0, true);
            let loss = loss(&model, &Vec::from_iter(&examples));
            let gradients = loss.backward();
            assert_close(
                &[to_vec(loss)[0].into()],
                &[want["adapter_loss"].as_f64().unwrap()],
                1e-4,
                architecture,
            );
            assert_eq!(2 * model.linears().count(), want_gradients.len());
            for linear in model.linears() {
                for (parameter, half) in linear.lora_parameters().unwrap().into_iter().zip(["A", "B"]) {
                    let name = format!(
                        "base_model.model.{}{}.lora_{half}.weight",
                        package.checkpoint.prefix(),
                        linear.name()
                    );
                    let (got, want) = (
                        to_vec(parameter.val().grad(&gradients).unwrap()),
                        Matrix::from(want_gradients[&name].clone()).to_f32(),
                    );
                    let error: f32 = got.iter().zip(&want).map(|(got, want)| (got - want).powi(2)).sum();
                    let relative = (error / want.iter().map(|want| want * want).sum::<f32>()).sqrt();
                    assert!(relative < 1e-3, "{device} {name}: {relative}");
                }
            }
        }
    }
}

#[test]
fn every_architecture_learns_and_a_seed_fixes_the_adapter() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    for architecture in ARCHITECTURES {
        let model = fixture(architecture);
        let train = |out: &str, flags: &[&str]| {
            let out = scratch.path(&format!("{architecture}-{out}"));
            let mut command = fulmen(&["train", "--model", &model, "--data", &data, "--out", &out]);
            (
                result_of(command.args(flags), "").0,
                fs::read(format!("{out}/adapter_model.safetensors")).unwrap(),
            )
        };
        let nll = |scores: &serde_json::Value| scores["overall"]["nll"].as_f64().unwrap();
        let (summary, _) = train("learnt", &["--epochs", "12", "--validation", &data]);
        assert!(
            nll(&summary["validation"]) < 0.5 * nll(&run(&["eval", "--model", &model, "--data", &data])),
            "{summary}"
        );
        let seeded = |out, seed| train(out, &["--batch", "4", "--seed", seed]).1;
        let first = seeded("a", "1");
        assert!(first == seeded("b", "1") && first != seeded("c", "2"));
    }
}

#[test]
fn training_starts_from_the_model_that_it_is_given() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    for (model, key) in [("gemma4", "logits"), ("gemma4/adapter", "adapter_logits")] {
        let out = scratch.path(key);
        run(&[
            "train",
            "--model",
            &fixture(model),
            "--data",
            &data,
            "--out",
            &out,
            "--learning-rate",
            "1e-12",
        ]);
        assert_close(&logits(&decide(&out, &[])), &reference_logits("gemma4", key), 1e-4, model);
    }
}
