//! FP8 checkpoints: those that Fulmen exports, and those in other tools' layouts.
//!
//! A code is one stored FP8 value. A weight is its code times the scale of its tile, which is a
//! row, a block or the whole matrix.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fulmen_formats::{Encoding, StoredTensor};
use fulmen_models::FolderConfig;
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{edit_weights, values_of, weights_of, wide_model, write_weights};

fn tensors_in(folder: &str) -> BTreeMap<String, StoredTensor> {
    weights_of(&format!("{folder}/model.safetensors"))
        .into_iter()
        .collect()
}

/// Multiplies each FP8 code by the scale of its tile. A tile is `[height, width]` codes.
fn dequantize(codes: &StoredTensor, scales: &StoredTensor, tile: [usize; 2]) -> Vec<f32> {
    let [height, width] = tile;
    let columns = codes.shape()[1];
    let tiles_per_row = columns.div_ceil(width);
    let scales = values_of(scales);
    let mut values = values_of(codes);
    for (index, value) in values.iter_mut().enumerate() {
        let row = index / columns;
        let column = index % columns;
        *value *= scales[row / height * tiles_per_row + column / width];
    }
    values
}

#[test]
fn an_fp8_folder_quantizes_the_text_projections_and_lists_every_other_linear_layer() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = wide_model(&scratch, architecture, |_| ());
        for (target, strategy) in [("FP8", "channel"), ("FP8_BLOCK", "block")] {
            let folder = export(&scratch, &model, target, &[]);
            let settings = &read_json(&format!("{folder}/config.json"))["quantization_config"];
            let mut written = tensors_in(&folder);
            assert_eq!(
                settings["config_groups"]["group_0"]["weights"]["strategy"],
                strategy
            );
            let is_ignored = |name: &str| {
                settings["ignore"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(name.trim_end_matches(".weight")))
            };
            assert!(is_ignored("lm_head"));
            for (name, source) in tensors_in(&model) {
                let tensor = written.remove(&name).unwrap();
                let is_linear = name.ends_with(".weight")
                    && source.shape().len() == 2
                    && !name.contains("embed_tokens")
                    && !name.contains("pos_embed");
                // The vision tower, the head and the small gate projections of Qwen's linear
                // attention stay unquantized.
                let is_kept = !is_linear
                    || ["vis", "lm_head", "in_proj_a.", "in_proj_b."]
                        .iter()
                        .any(|part| name.contains(part));
                assert_eq!(is_ignored(&name), is_linear && is_kept, "{name}");
                if is_kept {
                    assert!(**tensor.bytes() == **source.bytes(), "{name}");
                    continue;
                }
                let tile = if target == "FP8" {
                    [1, source.shape()[1]]
                } else {
                    [128; 2]
                };
                let got = dequantize(
                    &tensor,
                    &written.remove(&format!("{name}_scale")).unwrap(),
                    tile,
                );
                // E4M3 has three mantissa bits, so rounding changes a value by at most 1/16.
                for (got, want) in got.iter().zip(values_of(&source)) {
                    assert!((got - want).abs() <= want.abs() / 16.0 + 1e-6, "{name}");
                }
            }
            assert!(written.is_empty());

            // Every file of the model is copied. The oracle's results are not part of the model.
            let oracle_files = ["reference.json", "readings.json", "sightings.json"];
            for entry in fs::read_dir(&model).unwrap() {
                let name = entry.unwrap().file_name().into_string().unwrap();
                if !oracle_files.contains(&name.as_str()) {
                    assert!(Path::new(&folder).join(&name).exists(), "{name}");
                }
            }
        }
    }
}

/// A tile that covers any whole tensor of the fixture, which then has a single scale.
const WHOLE_TENSOR: [usize; 2] = [999, 999];

/// How another tool stores an FP8 checkpoint.
struct Fp8Layout {
    quantization_config: Value,
    /// What is appended to a weight's name to name its scales.
    scale_suffix: &'static str,
    tile: [usize; 2],
}

fn other_tools_layouts() -> [Fp8Layout; 3] {
    // The tiles are not square, so that swapped axes would show.
    let group = json!({
        "group_0": {"weights": {"type": "float", "num_bits": 8, "block_structure": [48, 40]}},
    });
    let compressed = json!({"quant_method": "compressed-tensors", "config_groups": group});
    let fine_grained = json!({"quant_method": "fp8", "weight_block_size": [48, 40]});
    [
        Fp8Layout {
            quantization_config: compressed.clone(),
            scale_suffix: "_scale",
            tile: [48, 40],
        },
        Fp8Layout {
            quantization_config: compressed,
            scale_suffix: "_scale",
            tile: WHOLE_TENSOR,
        },
        Fp8Layout {
            quantization_config: fine_grained,
            scale_suffix: "_scale_inv",
            tile: [48, 40],
        },
    ]
}

/// Writes two copies of the Llama fixture: `fp8` in `layout`, and `plain` with the same weights
/// dequantized by hand. Returns the tensors in `fp8/scales.safetensors`.
fn write_checkpoints(scratch: &Scratch, layout: &Fp8Layout) -> Vec<(String, StoredTensor)> {
    let fp8 = scratch.copy("llama", "fp8");
    let plain = scratch.copy("llama", "plain");
    let tile = layout.tile;
    let mut codes = Vec::new();
    let mut scales = Vec::new();
    edit_weights(&plain, |tensors| {
        for (name, tensor) in tensors {
            if !name.contains("_proj") {
                codes.push((name.clone(), tensor.clone()));
                continue;
            }
            let shape = tensor.shape().to_vec();
            let tile_rows = shape[0].div_ceil(tile[0]);
            let tile_columns = shape[1].div_ceil(tile[1]);
            let scale_shape = if tile == WHOLE_TENSOR {
                vec![]
            } else {
                vec![tile_rows, tile_columns]
            };
            let scale_values: Vec<f32> = (0..tile_rows * tile_columns)
                .map(|index| 0.01 + 0.001 * index as f32)
                .collect();
            let scale = StoredTensor::encode(Encoding::BF16, scale_shape, &scale_values);
            let code_values: Vec<f32> = values_of(tensor)
                .iter()
                .map(|value| value * 100.0)
                .collect();
            let code = StoredTensor::encode(Encoding::F8_E4M3, shape.clone(), &code_values);

            *tensor = StoredTensor::encode(Encoding::F32, shape, &dequantize(&code, &scale, tile));
            scales.push((name.replace("weight", "input_scale"), scale.clone()));
            scales.push((format!("{name}{}", layout.scale_suffix), scale));
            codes.push((name.clone(), code));
        }
    });
    // A scale need not be in its weight's shard.
    fs::remove_file(format!("{fp8}/model.safetensors")).unwrap();
    write_weights(&format!("{fp8}/codes.safetensors"), &codes);
    write_weights(&format!("{fp8}/scales.safetensors"), &scales);
    let index = json!({"weight_map": {"a": "codes.safetensors", "b": "scales.safetensors"}});
    scratch.write("fp8/model.safetensors.index.json", index.to_string());
    scratch.edit("fp8/config.json", |config| {
        config["quantization_config"] = layout.quantization_config.clone()
    });
    scales
}

#[test]
fn other_tools_layouts_answer_as_their_weights_dequantized_by_hand() {
    for layout in other_tools_layouts() {
        let scratch = Scratch::new();
        write_checkpoints(&scratch, &layout);
        let fp8 = scratch.path("fp8");
        let plain = scratch.path("plain");
        let want = logits(&decide(&plain, &[]));
        for device in ["cpu", "cpu-plain"] {
            assert_close(
                &logits(&decide(&fp8, &["--device", device])),
                &want,
                1e-4,
                layout.scale_suffix,
            );
        }
        let unpacked = export(&scratch, &fp8, "safetensors", &[]);
        assert!(
            read_json(&format!("{unpacked}/config.json"))
                .get("quantization_config")
                .is_none()
        );
        assert_close(&logits(&decide(&unpacked, &[])), &want, 0.1, "in bf16");
    }
}

#[test]
fn wrong_scales_or_an_unknown_quantization_method_are_refused() {
    for layout in other_tools_layouts() {
        let scratch = Scratch::new();
        let mut scales = write_checkpoints(&scratch, &layout);
        let fp8 = scratch.path("fp8");
        let assert_refused = |cause| assert_fails(&mut fulmen(&["inspect", &fp8]), &[cause]);
        // Each matrix has two entries: its `input_scale`, and then its weights' scales. So index 1
        // holds the first matrix's scales, and `scales[2..]` lacks both of its entries.
        scales[1].1 = StoredTensor::encode(Encoding::F32, vec![7], &[1.0; 7]);
        write_weights(&format!("{fp8}/scales.safetensors"), &scales);
        assert_refused("and its scales [7]");
        write_weights(&format!("{fp8}/scales.safetensors"), &scales[2..]);
        assert_refused("weight_scale is missing");
        scratch.edit("fp8/config.json", |config| {
            config["quantization_config"] = json!({"quant_method": "gptq"})
        });
        assert_refused("quant_method \"gptq\"");
    }
}

/// Qwen's checkpoints have an extra head for speculative decoding, whose tensors are named `mtp.*`.
#[test]
fn a_multi_token_prediction_head_is_exported_only_if_it_matches_the_config() {
    let scratch = Scratch::new();
    let model = scratch.copy("qwen3_5", "model");
    let set_head_layers = |count: u32| {
        scratch.edit("model/config.json", |config| {
            config["text_config"]["mtp_num_hidden_layers"] = json!(count)
        })
    };
    // Exports, then checks the notice about the head, and the head's tensor and layer counts.
    let assert_export = |notice: &str, tensors: usize, layers: u32| {
        let out = scratch.path("out");
        let (_, notices) = result_of(
            &mut fulmen(&[
                "export",
                "--model",
                &model,
                "--to",
                "FP8,Q8_0",
                "--out",
                &out,
                "--overwrite",
            ]),
            "",
        );
        assert!(notices.contains(notice), "{notices}");
        assert_eq!(notices.contains("mtp."), !notice.is_empty(), "{notices}");
        assert_eq!(
            tensors_in(&format!("{out}/FP8"))
                .keys()
                .filter(|name| name.starts_with("mtp."))
                .count(),
            tensors
        );
        let config = read_json(&format!("{out}/FP8/config.json"));
        assert_eq!(config["text_config"]["mtp_num_hidden_layers"], layers);
        assert_eq!(
            config["quantization_config"]["ignore"]
                .as_array()
                .unwrap()
                .contains(&json!("mtp.fc")),
            tensors > 0
        );
    };
    set_head_layers(1);
    assert_export("mtp.fc.weight is missing", 0, 0);
    let head = FolderConfig::open(Path::new(&scratch.path("model/config.json")))
        .unwrap()
        .prediction_head();
    let filled = |shape: Vec<usize>| {
        StoredTensor::encode(
            Encoding::BF16,
            shape.clone(),
            &vec![0.5; shape.iter().product()],
        )
    };
    edit_weights(&model, |tensors| {
        tensors.extend(head.into_iter().map(|(name, shape)| (name, filled(shape))))
    });
    // A complete head of one layer has 15 tensors, and is exported without a notice.
    assert_export("", 15, 1);
    set_head_layers(0);
    assert_export("is unknown", 0, 0);
    set_head_layers(1);
    edit_weights(&model, |tensors| {
        tensors.last_mut().unwrap().1 = filled(vec![3])
    });
    assert_export("is [3], but should be", 0, 0);
}
