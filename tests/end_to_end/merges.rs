//! A fine-tune survives the rounding of its weights, or the format is refused.
//!
//! The update is what training added to the base's weights. Its kept share is the projection on it
//! of the rounded weights, minus what the base alone is rounded to.

use std::fs;
use std::path::Path;

use fulmen_formats::gguf::Gguf;
use fulmen_formats::{Encoding, StoredTensor};
use fulmen_loader::{LoadError, ModelFiles, ModelOverrides};
use fulmen_models::{Checkpoint, GgufMix, Precision};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::gguf_files::block_types_file;
use crate::support::*;
use crate::weights::{values_of, weights_of, wide_model, write_weights};

const F32: Precision = Precision::Gguf(GgufMix::F32);

fn difference(after: &[f32], before: &[f32]) -> Vec<f64> {
    assert_eq!(after.len(), before.len());
    let pairs = after.iter().zip(before);
    pairs
        .map(|(after, before)| f64::from(after - before))
        .collect()
}

fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

fn kept_share(rounded: &[f32], rounded_base: &[f32], update: &[f64]) -> f64 {
    dot(&difference(rounded, rounded_base), update) / dot(update, update)
}

/// The values of the matrices in a model's layers, concatenated.
fn layer_weights(checkpoint: &Checkpoint) -> Vec<f32> {
    checkpoint
        .tensors()
        .filter(|(spec, _)| spec.is_matrix() && spec.layer().is_some())
        .flat_map(|(_, matrix)| matrix.to_f32())
        .collect()
}

fn open(model: &str) -> ModelFiles {
    ModelFiles::open_path(Path::new(model)).unwrap()
}

fn stored_weights(model: &str) -> Vec<f32> {
    layer_weights(&open(model).checkpoint)
}

/// The [`layer_weights`] that `--weights` makes.
fn converted_weights(model: &ModelFiles, precision: Precision) -> Result<Vec<f32>, LoadError> {
    let mut checkpoint = model.checkpoint.clone();
    for (name, matrix) in model.convert_to(precision)?.matrices {
        checkpoint.replace(&name, matrix);
    }
    Ok(layer_weights(&checkpoint))
}

/// A BF16 model of one layer, which is wide enough for every format.
fn one_wide_layer(scratch: &Scratch) -> String {
    wide_model(scratch, "llama", |config| {
        config["num_hidden_layers"] = 1.into();
        config["intermediate_size"] = 256.into();
        config["tie_word_embeddings"] = true.into();
    })
}

/// Trains `base` for 16 steps, and returns the folder of the result.
fn train(scratch: &Scratch, base: &str, flags: &[&str]) -> String {
    let rows = scratch.write("rows.jsonl", learnable_rows(2..18));
    let out = scratch.path(&format!("trained-{}", scratch.entries().len()));
    let mut command = fulmen(&["train", "--model", base, "--data", &rows, "--out", &out]);
    command.args(["--batch", "1", "--decay", "constant"]);
    result_of(command.args(flags), "");
    out
}

/// The model in every format that `export` writes, except those of `auto`.
fn bases_in_every_format(scratch: &Scratch, source: &str) -> Vec<String> {
    let rows = scratch.write("importance.jsonl", learnable_rows(0..2));
    let flags = ["--calibration-data", &rows, "--no-self-check"];
    let mut bases = vec![source.to_owned()];
    for precision in Precision::all() {
        bases.push(export(scratch, source, &precision.to_string(), &flags));
    }
    bases
}

/// Whether a refusal is justified. A codebook cannot be rounded stochastically. At the lowest rate,
/// only a few hundred weights of this small model move by a step of a coarse format.
fn may_be_refused(target: Precision, rate: &str) -> bool {
    match target {
        Precision::Gguf(GgufMix::MixedIq3 | GgufMix::IQ3_XXS) => true,
        Precision::Gguf(GgufMix::Q5_K_M | GgufMix::Q4_K_M) | Precision::Fp8(_) => rate == "1e-5",
        Precision::Gguf(_) => false,
    }
}

#[test]
fn every_pair_of_formats_keeps_the_update_or_names_a_format_that_does() {
    let scratch = Scratch::new();
    let source = one_wide_layer(&scratch);
    let adapters = ["1e-5", "1e-4", "default"].map(|rate| {
        let flags: &[&str] = match rate {
            "default" => &[],
            _ => &["--learning-rate", rate],
        };
        (rate, open(&train(&scratch, &source, flags)).adapter)
    });

    for base in bases_in_every_format(&scratch, &source) {
        let mut model = open(&base);
        let rounded_bases: Vec<(Precision, Vec<f32>)> = Precision::all()
            .map(|target| (target, converted_weights(&model, target).unwrap()))
            .collect();
        for (rate, adapter) in &adapters {
            model.adapter = adapter.clone();
            let exact = converted_weights(&model, F32).unwrap();
            let update = difference(&exact, &layer_weights(&model.checkpoint));
            let mut shares = Vec::new();
            let mut remedies = Vec::new();
            for (target, rounded_base) in &rounded_bases {
                match converted_weights(&model, *target) {
                    Ok(rounded) => {
                        shares.push((*target, kept_share(&rounded, rounded_base, &update)));
                    }
                    Err(LoadError::UpdateLost { remedy, .. }) => {
                        assert!(
                            may_be_refused(*target, rate),
                            "{base} to {target} at {rate}"
                        );
                        remedies.push(remedy);
                    }
                    Err(error) => panic!("{base} to {target} at {rate}: {error}"),
                }
            }
            println!("{base} at {rate}: {shares:.3?}");
            for (target, share) in &shares {
                assert!((0.9..=1.1).contains(share), "{base} to {target} at {rate}");
            }
            for remedy in remedies {
                assert!(shares.iter().any(|(target, _)| *target == remedy));
            }
        }
    }
}

#[test]
fn an_export_to_the_bases_own_format_keeps_the_update_and_has_the_weights_of_loading() {
    for (format, rate) in [
        ("safetensors", "1e-5"),
        ("BF16", "1e-5"),
        ("Q8_0", "1e-5"),
        ("Q4_K_M", "1e-4"),
        ("FP8_BLOCK", "1e-4"),
    ] {
        let scratch = Scratch::new();
        let base = export(&scratch, &one_wide_layer(&scratch), format, &[]);
        let adapter = train(&scratch, &base, &["--learning-rate", rate]);
        let overrides = ModelOverrides {
            base: Some(base.clone()),
            ..Default::default()
        };
        let model = ModelFiles::open(&adapter, &overrides).unwrap();
        let start = stored_weights(&base);
        let update = difference(&converted_weights(&model, F32).unwrap(), &start);

        for threads in ["1", "3"] {
            let out = scratch.path(&format!("on-{threads}"));
            let mut command = fulmen(&["export", "--model", &adapter, "--to", format]);
            command
                .args(["--out", &out])
                .env("RAYON_NUM_THREADS", threads);
            let (manifest, _) = result_of(&mut command, "");
            let exported = stored_weights(&out);
            let share = kept_share(&exported, &start, &update);
            assert_close(&[share], &[1.0], 0.1, format);
            let recorded = manifest["artifacts"][0]["kept_update"].as_f64().unwrap();
            assert_close(&[recorded], &[share], 1e-3, format);
            if let Ok(precision) = format.parse() {
                assert!(exported == converted_weights(&model, precision).unwrap());
            }
        }
        let manifest =
            |threads: &str| fs::read(scratch.path(&format!("on-{threads}/manifest.json")));
        assert_eq!(manifest("1").unwrap(), manifest("3").unwrap(), "{format}");
    }
}

#[test]
fn a_base_in_block_types_that_only_llama_cpp_writes_keeps_the_update_in_an_export() {
    let scratch = Scratch::new();
    let base = block_types_file();
    let adapter = train(&scratch, &base, &["--learning-rate", "1e-4"]);
    let exact = stored_weights(&export(&scratch, &adapter, "F32", &["--no-self-check"]));
    let update = difference(&exact, &stored_weights(&base));
    for format in ["BF16", "Q8_0", "Q4_K_M"] {
        let merged = stored_weights(&export(&scratch, &adapter, format, &["--no-self-check"]));
        let rounded_base = converted_weights(&open(&base), format.parse().unwrap()).unwrap();
        let share = kept_share(&merged, &rounded_base, &update);
        assert_close(&[share], &[1.0], 0.1, format);
    }
}

#[test]
fn a_base_that_is_off_the_targets_levels_gets_no_more_noise_than_rounding_to_nearest_adds() {
    let scratch = Scratch::new();
    let adapter = train(
        &scratch,
        &one_wide_layer(&scratch),
        &["--learning-rate", "3e-3"],
    );
    let merged = export(&scratch, &adapter, "F32", &[]);
    let exact = stored_weights(&merged);
    for format in ["Q8_0", "Q4_K_M", "FP8"] {
        let squared_error = |model: &str| {
            let rounded = converted_weights(&open(model), format.parse().unwrap()).unwrap();
            let errors = difference(&rounded, &exact);
            dot(&errors, &errors)
        };
        // The merged file has no adapter, so it is rounded to nearest.
        let ratio = squared_error(&adapter) / squared_error(&merged);
        assert!(ratio < 1.05, "{format}: {ratio}");
    }
}

#[test]
fn a_codebook_that_would_erase_the_update_is_refused_without_rows() {
    let scratch = Scratch::new();
    let rows = scratch.write("importance.jsonl", learnable_rows(0..2));
    let source = one_wide_layer(&scratch);
    let base = export(&scratch, &source, "IQ3_XXS", &["--calibration-data", &rows]);
    let importance = Path::new(&base).with_file_name("imatrix.gguf");
    let adapter = train(&scratch, &base, &["--learning-rate", "1e-4"]);
    let causes = ["IQ3_XXS is too coarse for this fine-tune", "use Q8_0"];

    let out = scratch.path("release");
    let mut command = fulmen(&["export", "--model", &adapter, "--to", "IQ3_XXS"]);
    command.args(["--out", &out, "--imatrix"]).arg(importance);
    assert_fails(&mut command, &causes);
    assert!(!Path::new(&out).exists());

    let mut command = fulmen(&["eval", "--model", &adapter, "--data", &rows]);
    assert_fails(command.args(["--weights", "IQ3_XXS"]), &causes);
}

#[test]
fn a_full_fine_tune_is_refused_in_the_formats_that_would_round_it_back_to_its_base() {
    let scratch = Scratch::new();
    let base = one_wide_layer(&scratch);
    let mut refusals = Vec::new();
    for rate in ["1e-7", "1e-5", "1e-3"] {
        let trained = train(
            &scratch,
            &base,
            &["--method", "full", "--learning-rate", rate],
        );
        let exact = stored_weights(&trained);
        let start = stored_weights(&base);
        let update = difference(&exact, &start);
        for encoding in [Encoding::BF16, Encoding::F16] {
            let rounded = values_of(&StoredTensor::encode(encoding, vec![exact.len()], &exact));
            let share = kept_share(&rounded, &start, &update);
            let format = encoding.to_string();
            let is_refused = converted_weights(&open(&trained), format.parse().unwrap()).is_err();
            assert_eq!(is_refused, share < 0.9, "{format} at {rate} keeps {share}");
            if is_refused {
                let mut command = fulmen(&["export", "--model", &trained, "--to", &format]);
                command.args(["--out", &scratch.path("release")]);
                assert_fails(&mut command, &["too coarse", "use Q8_0"]);
                refusals.push(format!("{format} at {rate}"));
            }
        }
    }
    assert_eq!(refusals, ["BF16 at 1e-7", "F16 at 1e-7", "BF16 at 1e-5"]);
}

#[test]
fn a_merged_model_is_refused_in_the_format_that_would_round_it_back_to_its_base() {
    for (format, step_between) in [
        ("Q4_K_M", "F32"),
        ("Q4_K_M", "Q8_0"),
        ("Q8_0", "F16"),
        ("BF16", "F32"),
        ("FP8", "safetensors"),
    ] {
        let scratch = Scratch::new();
        let base = export(&scratch, &one_wide_layer(&scratch), format, &[]);
        let adapter = train(&scratch, &base, &["--learning-rate", "1e-5"]);
        let merged = open(&export(&scratch, &adapter, step_between, &[]));
        let outcome = merged.convert_to(format.parse().unwrap());
        assert!(
            matches!(outcome, Err(LoadError::UpdateLost { .. })),
            "{format} by way of {step_between}"
        );
    }
}

/// Writes an adapter that makes a small change to each linear layer in the blocks of Qwen's tower.
fn tower_adapter(scratch: &Scratch) -> String {
    let folder = scratch.copy("qwen3_5/adapter", "adapter");
    scratch.edit("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!(fixture("qwen3_5"));
        config["target_modules"] = json!(r"model\.visual\.blocks\..*");
    });
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut tensors = Vec::new();
    for (name, tensor) in weights_of(&fixture("qwen3_5/model.safetensors")) {
        if let &[outputs, inputs] = tensor.shape()
            && name.starts_with("model.visual.blocks.")
        {
            let module = name.trim_end_matches(".weight");
            for (part, shape) in [("A", vec![2, inputs]), ("B", vec![outputs, 2])] {
                let values: Vec<f32> = (0..shape[0] * shape[1])
                    .map(|_| random.random_range(-4e-3..4e-3))
                    .collect();
                tensors.push((
                    format!("base_model.model.{module}.lora_{part}.weight"),
                    StoredTensor::encode(Encoding::F32, shape, &values),
                ));
            }
        }
    }
    write_weights(&format!("{folder}/adapter_model.safetensors"), &tensors);
    folder
}

#[test]
fn an_mmproj_file_keeps_the_update_to_the_vision_tower() {
    let scratch = Scratch::new();
    let adapter = tower_adapter(&scratch);
    let tower_weights = |model: &str, format: &str| -> Vec<f32> {
        let artifact = export(&scratch, model, format, &["--no-self-check"]);
        let mmproj = open(&artifact).vision.unwrap().file.unwrap();
        let tensors = Gguf::open(&mmproj).unwrap().tensors;
        tensors.values().flat_map(values_of).collect()
    };
    let base = fixture("qwen3_5");
    let update = difference(
        &tower_weights(&adapter, "F32"),
        &tower_weights(&base, "F32"),
    );
    let share = kept_share(
        &tower_weights(&adapter, "F16"),
        &tower_weights(&base, "F16"),
        &update,
    );
    assert_close(&[share], &[1.0], 0.1, "the tower");
}
