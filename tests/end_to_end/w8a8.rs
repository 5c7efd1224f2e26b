//! FP8 weights with FP8 activations (W8A8) on the CPU, against transformers.
//!
//! `tests/oracles/make_w8a8.py` wrote the fixtures. The least change in a sum can flip an FP8 code,
//! and later layers magnify that. Each layer is therefore given transformers' own input, and only
//! the whole model is compared loosely.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_formats::{Matrix, Scales, largest_magnitude};
use fulmen_kernels::{ActivationFormat, DeviceName, fp8_scaling, to_vec};
use fulmen_models::Checkpoint;

use crate::support::*;
use crate::weights::weights_of;

/// A layer's largest error, relative to its largest output. Only the order of the sums differs.
const LAYER_TOLERANCE: f32 = 1e-5;
/// Leaving the input unrounded gives every layer of the fixtures a larger error than this.
const LEAST_UNROUNDED_ERROR: f32 = 5e-3;

/// Asserts that a layer gives `want` for `input` with FP8 activations, and does not without them.
#[track_caller]
fn assert_layer_agrees(matrix: &Matrix, input: &[f32], want: &[f32], name: &str) {
    let [_, in_features] = matrix.dims();
    let input_shape = [input.len() / in_features, in_features];
    for device in [DeviceName::Cpu, DeviceName::CpuPlain] {
        let error_with = |activations: ActivationFormat| {
            let ops = device.open().unwrap().with_activations(activations);
            let weight = ops.load_weight(matrix.clone());
            let got = to_vec(ops.linear(ops.tensor(input.to_vec(), input_shape), &weight, None));
            assert_eq!(got.len(), want.len(), "{name}");
            assert!(got.iter().all(|value| value.is_finite()), "{name}");
            let errors: Vec<f32> = got.iter().zip(want).map(|(got, want)| got - want).collect();
            largest_magnitude(&errors) / largest_magnitude(want)
        };
        let error = error_with(ActivationFormat::Fp8);
        println!("{name} on {device}: {error:.1e}");
        assert!(error < LAYER_TOLERANCE, "{name} on {device}: {error}");
        for unrounded in [ActivationFormat::Auto, ActivationFormat::Bf16] {
            let error = error_with(unrounded);
            assert!(error > LEAST_UNROUNDED_ERROR, "{name} on {device}: {error}");
        }
    }
}

#[test]
fn every_fp8_layer_gives_transformers_output_for_transformers_input() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let folder = export(&scratch, &fixture(architecture), "FP8", &[]);
        let checkpoint = Checkpoint::open_folder(Path::new(&folder)).unwrap();
        let mut oracle = stored(&fixture(&format!("w8a8/{architecture}.safetensors")));
        for (spec, matrix) in checkpoint.tensors() {
            if fp8_scaling(matrix).is_none() {
                continue;
            }
            let module = spec.name.trim_end_matches(".weight");
            let input = oracle.remove(&format!("{module}.input")).unwrap();
            let output = oracle.remove(&format!("{module}.output")).unwrap();
            assert_layer_agrees(matrix, &input, &output, &format!("{architecture} {module}"));
        }
        // No layer that transformers rounds has been left out.
        assert_eq!(oracle.into_keys().collect::<Vec<_>>(), ["logits"]);
    }
}

#[test]
fn a_layer_with_block_scales_rounds_each_128_features_by_themselves() {
    let file = fixture("w8a8/block.safetensors");
    let mut tensors: BTreeMap<_, _> = weights_of(&file).into_iter().collect();
    let values = stored(&file);
    let scales = Scales::new(values["scales"].clone(), [128, 128], [256, 256]).unwrap();
    let matrix = Matrix::scaled(tensors.remove("codes").unwrap(), scales);
    assert_layer_agrees(&matrix, &values["input"], &values["output"], "FP8_BLOCK");
}

fn euclidean_distance(got: &[f64], want: &[f32]) -> f64 {
    assert_eq!(got.len(), want.len());
    let squares = got
        .iter()
        .zip(want)
        .map(|(got, &want)| (got - f64::from(want)).powi(2));
    squares.sum::<f64>().sqrt()
}

/// Noise of 1e-6 in transformers' own sums flips enough codes to move a tiny model's logits by half
/// the distance of the unrounded ones, or more. So no tight limit can hold for a whole model, and
/// the three are judged together.
#[test]
fn whole_models_are_closer_to_transformers_with_fp8_activations_than_without() {
    let mut shares = Vec::new();
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let folder = export(&scratch, &fixture(architecture), "FP8", &[]);
        let oracle = stored(&fixture(&format!("w8a8/{architecture}.safetensors")));
        let distance_with = |activations: &str| {
            let response = decide(&folder, &["--device", "cpu", "--activations", activations]);
            euclidean_distance(&logits(&response), &oracle["logits"])
        };
        shares.push(distance_with("fp8") / distance_with("bf16"));
    }
    println!("shares of the unrounded distance: {shares:?}");
    let mean_share = shares.iter().sum::<f64>() / shares.len() as f64;
    assert!(mean_share < 0.8, "{shares:?}");
}
