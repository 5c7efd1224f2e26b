//! Gradients from tensor cores. The fixtures hold only sketches of most of PyTorch's gradients, so
//! the oracle here is the CPU, which another test compares with those sketches.

use std::collections::BTreeMap;

use fulmen_decision::{AttentionMode, Request};
use fulmen_kernels::{DeviceName, to_vec};
use fulmen_loader::{ModelFiles, ModelOverrides};
use fulmen_models::{Parameters, TextModel};
use fulmen_train::{MicroBatch, TrainingSample};

use super::limits::{BF16_FACTOR, bf16_reference, relative_error};
use super::training::in_the_emulator;
use super::*;
use crate::training::against_pytorch::architectures_and_modes;

/// One forward and backward pass over the fixture request.
struct Pass {
    architecture: &'static str,
    mode: AttentionMode,
    /// `lora` or `full`.
    method: &'static str,
    recompute: bool,
}

impl Pass {
    /// The questions as equally weighted samples, with the targets that PyTorch had.
    fn samples(&self, files: &ModelFiles) -> Vec<TrainingSample> {
        let request = Request::parse(&reference_request()).unwrap();
        let oracle = reference(self.architecture);
        let prompts = files.prompter.prompts(&request).unwrap();
        let mut samples = Vec::new();
        for (prompt, question) in prompts.into_iter().zip(&request.questions) {
            samples.push(TrainingSample {
                prompt,
                target: numbers(&oracle["questions"][&question.id]["target"]),
                weight: 0.25,
                mode: self.mode,
                row: 0,
                hidden: None,
            });
        }
        samples
    }

    /// The gradients of each kind of parameter, such as `mlp.up_proj.weight`, over all layers.
    fn gradients_on(&self, device: DeviceName) -> BTreeMap<String, Vec<f32>> {
        let adapter = fixture(&format!("{}/adapter", self.architecture));
        let files = ModelFiles::open(&adapter, &ModelOverrides::default()).unwrap();
        let samples = self.samples(&files);
        let ops = device.open().unwrap().for_training();
        let model = if self.method == "lora" {
            let mut model = TextModel::load(&files.checkpoint, &ops);
            model.attach(&files.adapter.as_ref().unwrap().0, true);
            model
        } else {
            let token_ids: Vec<_> = samples
                .iter()
                .flat_map(|sample| sample.prompt.token_ids.clone())
                .collect();
            let label_ids = &samples[0].prompt.label_ids;
            TextModel::load_trainable(&files.checkpoint, &ops, &token_ids, label_ids)
        };
        let mut gradients = Parameters::new();
        let batch = MicroBatch::new(&samples, &Default::default()).unwrap();
        batch
            .forward_backward(&model, self.recompute, &mut gradients)
            .unwrap();

        let mut by_kind = BTreeMap::<String, Vec<f32>>::new();
        for (name, gradient) in gradients {
            let kind = match name.strip_prefix("layers.") {
                Some(rest) => rest.split_once('.').unwrap().1,
                None => &name,
            };
            by_kind
                .entry(kind.into())
                .or_default()
                .extend(to_vec(gradient));
        }
        by_kind
    }

    fn check(&self) {
        let case = format!("gradients/{}/{}", self.method, self.mode);
        let title = format!("{} {case}", self.architecture);
        let pytorch_errors = &bf16_reference(self.architecture)[&case];
        let got = self.gradients_on(DeviceName::Cuda(0));
        let want = self.gradients_on(DeviceName::CpuExact);
        assert_eq!(
            got.len(),
            pytorch_errors.as_object().unwrap().len(),
            "{title}"
        );

        let mut largest_error: f64 = 0.0;
        let mut largest_ratio: f64 = 0.0;
        for (kind, want) in &want {
            let error = relative_error(&got[kind], want);
            let ratio = error / pytorch_errors[kind].as_f64().unwrap();
            assert!(
                ratio <= BF16_FACTOR,
                "{title} {kind}: {error}, or {ratio} times PyTorch's"
            );
            largest_error = largest_error.max(error);
            largest_ratio = largest_ratio.max(ratio);
        }
        println!("{title}: {largest_error:.1e}, and at most {largest_ratio:.2} times PyTorch's");
        assert!(largest_error > 1e-4, "{title} was not in bf16");
    }
}

#[test]
fn loras_gradients_in_bf16_are_within_twice_pytorchs_error() {
    in_the_emulator(|| {
        for architecture in ARCHITECTURES {
            let pass = Pass {
                architecture,
                mode: AttentionMode::Causal,
                method: "lora",
                recompute: false,
            };
            pass.check();
        }
    });
}

#[test]
fn thorough_every_gradient_in_bf16_is_within_twice_pytorchs_error() {
    in_the_emulator(|| {
        for (architecture, mode) in architectures_and_modes() {
            for method in ["lora", "full"] {
                let pass = Pass {
                    architecture,
                    mode,
                    method,
                    recompute: true,
                };
                pass.check();
            }
        }
    });
}
