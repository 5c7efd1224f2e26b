//! FP8 folders, ours and other tools', and what else a folder carries.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fulmen_formats::{Encoding, StoredTensor};
use fulmen_models::FolderConfig;
use serde_json::json;

use crate::support::*;
use crate::weights::{edit_weights, values_of, weights_of, wide_model, write_weights};

fn tensors_in(folder: &str) -> BTreeMap<String, StoredTensor> {
    weights_of(&format!("{folder}/model.safetensors"))
        .into_iter()
        .collect()
}

/// `code × scale`, written out.
fn dequantize(
    codes: &StoredTensor,
    scales: &StoredTensor,
    [height, width]: [usize; 2],
) -> Vec<f32> {
    let (columns, scales) = (codes.shape()[1], values_of(scales));
    let scale =
        |at: usize| scales[at / columns / height * columns.div_ceil(width) + at % columns / width];
    values_of(codes)
        .into_iter()
        .enumerate()
        .map(|(at, code)| code * scale(at))
        .collect()
}

#[test]
fn an_fp8_folder_quantizes_the_text_projections_and_lists_every_other_linear_layer() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = wide_model(&scratch, architecture, |_| ());
        for (target, strategy) in [("FP8", "channel"), ("FP8_BLOCK", "block")] {
            let folder = export(&scratch, &model, target, &[]);
            let (settings, mut written) = (
                &read_json(&format!("{folder}/config.json"))["quantization_config"],
                tensors_in(&folder),
            );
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
                assert!(
                    got.iter()
                        .zip(values_of(&source))
                        .all(|(got, want)| (got - want).abs() <= want.abs() / 16.0 + 1e-6),
                    "{name}"
                );
            }
            assert!(written.is_empty());
            let files = fs::read_dir(&model)
                .unwrap()
                .map(|entry| entry.unwrap().file_name());
            assert!(
                files
                    .filter(
                        |name| !["reference.json", "readings.json", "sightings.json"]
                            .iter()
                            .any(|oracle| name == oracle)
                    )
                    .all(|name| Path::new(&folder).join(name).exists())
            );
        }
    }
}

#[test]
fn other_tools_layouts_answer_as_their_weights_dequantized_by_hand() {
    let group = json!({"group_0": {"weights": {"type": "float", "num_bits": 8, "block_structure": [48, 40]}}});
    let compressed = json!({"quant_method": "compressed-tensors", "config_groups": group});
    let fine_grained = json!({"quant_method": "fp8", "weight_block_size": [48, 40]});
    for (settings, suffix, tile) in [
        (&compressed, "_scale", [48, 40]),
        (&compressed, "_scale", [999, 999]),
        (&fine_grained, "_scale_inv", [48, 40]),
    ] {
        let scratch = Scratch::new();
        let (fp8, plain) = (scratch.copy("llama", "fp8"), scratch.copy("llama", "plain"));
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        edit_weights(&plain, |tensors| {
            for (name, tensor) in tensors {
                let shape = tensor.shape().to_vec();
                if !name.contains("_proj") {
                    codes.push((name.clone(), tensor.clone()));
                    continue;
                }
                let counts = [0, 1].map(|axis| shape[axis].div_ceil(tile[axis]));
                let values =
                    Vec::from_iter((0..counts[0] * counts[1]).map(|at| 0.01 + 0.001 * at as f32));
                let scale = StoredTensor::encode(
                    Encoding::BF16,
                    if tile[0] == 999 {
                        vec![]
                    } else {
                        counts.into()
                    },
                    &values,
                );
                let values = Vec::from_iter(values_of(tensor).iter().map(|value| value * 100.0));
                let code = StoredTensor::encode(Encoding::F8_E4M3, shape.clone(), &values);
                *tensor =
                    StoredTensor::encode(Encoding::F32, shape, &dequantize(&code, &scale, tile));
                scales.extend([
                    (name.replace("weight", "input_scale"), scale.clone()),
                    (format!("{name}{suffix}"), scale),
                ]);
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
            config["quantization_config"] = settings.clone()
        });
        let want = logits(&decide(&plain, &[]));
        for device in ["cpu", "cpu-plain"] {
            assert_close(
                &logits(&decide(&fp8, &["--device", device])),
                &want,
                1e-4,
                suffix,
            );
        }
        let unpacked = export(&scratch, &fp8, "safetensors", &[]);
        assert!(
            read_json(&format!("{unpacked}/config.json"))
                .get("quantization_config")
                .is_none()
        );
        assert_close(&logits(&decide(&unpacked, &[])), &want, 0.1, "in bf16");

        let refused = |cause| assert_fails(&mut fulmen(&["inspect", &fp8]), &[cause]);
        scales[1].1 = StoredTensor::encode(Encoding::F32, vec![7], &[1.0; 7]);
        write_weights(&format!("{fp8}/scales.safetensors"), &scales);
        refused("and its scales [7]");
        write_weights(&format!("{fp8}/scales.safetensors"), &scales[2..]);
        refused("weight_scale is missing");
        scratch.edit("fp8/config.json", |config| {
            config["quantization_config"] = json!({"quant_method": "gptq"})
        });
        refused("quant_method \"gptq\"");
    }
}

#[test]
fn a_prediction_head_is_carried_only_if_it_is_the_one_that_the_config_announces() {
    let scratch = Scratch::new();
    let model = scratch.copy("qwen3_5", "model");
    let announce = |count: u32| {
        scratch.edit("model/config.json", |config| {
            config["text_config"]["mtp_num_hidden_layers"] = json!(count)
        })
    };
    let check = |notice: &str, tensors: usize, layers: u32| {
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
        assert!(
            notices.contains(notice) && notices.contains("mtp.") != notice.is_empty(),
            "{notices}"
        );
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
    announce(1);
    check("mtp.fc.weight is missing", 0, 0);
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
    check("", 15, 1);
    announce(0);
    check("is unknown", 0, 0);
    announce(1);
    edit_weights(&model, |tensors| {
        tensors.last_mut().unwrap().1 = filled(vec![3])
    });
    check("is [3], but should be", 0, 0);
}
