//! GGUF quantization mixes, importance matrices, stock copies, and quantizing while loading.
//!
//! A mix, such as Q4_K_M, gives each matrix a block format. A stock copy is a GGUF file without the
//! decision keys, which are the metadata that llama-server needs for `/v1/systemone`. An importance
//! matrix holds the size of each matrix column's inputs, by which rounding errors are weighted. It
//! is measured on the labelled rows of `--calibration-data`.

use std::fs;
use std::path::Path;

use fulmen_formats::ImportanceMatrix;
use fulmen_formats::gguf::Gguf;
use fulmen_models::{Checkpoint, FolderConfig, Precision};
use serde_json::json;

use crate::support::*;
use crate::weights::{edit_tensor, well_conditioned_model, wide_model};

fn open(file: &str) -> Gguf {
    Gguf::open(Path::new(file)).unwrap()
}

/// Whether two GGUF files have the same tensors, byte for byte.
fn same_tensors(first_file: &str, second_file: &str) -> bool {
    let first = open(first_file).tensors;
    let second = open(second_file).tensors;
    first.len() == second.len()
        && first
            .iter()
            .all(|(name, tensor)| **tensor.bytes() == **second[name].bytes())
}

#[test]
fn each_matrix_gets_llama_quantizes_type() {
    let expected = read_json(&fixture("codecs/types.json"));
    for architecture in ARCHITECTURES {
        for (model, config) in [
            (architecture.into(), format!("{architecture}/config.json")),
            (
                format!("{architecture}-wide"),
                format!("codecs/{architecture}-wide.config.json"),
            ),
        ] {
            let config = FolderConfig::open(Path::new(&fixture(&config)))
                .unwrap()
                .model;
            let mut specs = config.plan();
            specs.sort_by_key(|spec| spec.gguf_name.clone());
            for mix in ["Q5_K_M", "Q4_K_M", "IQ3_XXS", "mixed-IQ3_XXS"] {
                let assignment = mix.parse::<Precision>().unwrap().assign(&config).unwrap();
                let types = specs
                    .iter()
                    .filter_map(|spec| Some(assignment.get(&spec.name)?.encoding().to_string()));
                assert_eq!(
                    types.collect::<Vec<_>>().join(" "),
                    expected[&model][mix],
                    "{model} {mix}"
                );
            }
        }
    }
}

#[test]
fn a_quantized_file_is_close_to_its_source_and_answers_as_its_dequantized_copy() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = well_conditioned_model(&scratch, architecture, |_| ());
        let rows = scratch.write("rows.jsonl", learnable_rows(0..4));
        let source = Checkpoint::open_folder(Path::new(&model)).unwrap();
        // The limit is on a tensor's squared error, as a share of its sum of squares. Rows or
        // columns in the wrong order would give about 2.
        for (mix, limit) in [("Q5_K_M", 0.002), ("Q4_K_M", 0.007), ("IQ3_XXS", 0.3)] {
            let file = export(
                &scratch,
                &model,
                mix,
                &["--calibration-data", &rows, "--no-self-check"],
            );
            let packed = Checkpoint::open_gguf(Path::new(&file)).unwrap();
            for (spec, _) in source.tensors() {
                let got = packed.values(&spec.name);
                let want = source.values(&spec.name);
                let error: f32 = got
                    .iter()
                    .zip(&want)
                    .map(|(got, want)| (got - want).powi(2))
                    .sum();
                assert!(
                    error <= limit * want.iter().map(|want| want * want).sum::<f32>(),
                    "{mix} {}",
                    spec.name
                );
            }
            let dequantized = export(&scratch, &file, "F32", &["--no-self-check"]);
            let plain = logits(&decide(&dequantized, &["--device", "cpu-exact"]));
            let exact = logits(&decide(&file, &["--device", "cpu-exact"]));
            assert_close(&exact, &plain, 1e-4, mix);
            assert_close(
                &logits(&decide(&file, &[])),
                &plain,
                0.01,
                "with the int16 GEMM",
            );
        }
    }
}

#[test]
fn quantizing_while_loading_gives_the_exported_files_logits() {
    let scratch = Scratch::new();
    let wide = wide_model(&scratch, "qwen3_5", |_| ());
    let adapter = fixture("llama/adapter");
    for (model, format) in [
        (&wide, "q4_k_m"),
        (&wide, "fp8_block"),
        (&adapter, "fp8"),
        (&adapter, "q5_k_m"),
    ] {
        let loaded = logits(&decide(model, &["--weights", format]));
        assert_close(
            &loaded,
            &logits(&decide(&export(&scratch, model, format, &[]), &[])),
            1e-5,
            format,
        );
        assert!(
            loaded
                .iter()
                .zip(logits(&decide(model, &[])))
                .any(|(a, b)| (a - b).abs() > 1e-3)
        );
    }
}

#[test]
fn a_reads_file_records_the_format_that_the_weights_were_loaded_in() {
    let scratch = Scratch::new();
    let adapter = fixture("llama/adapter");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..1));
    let reads = scratch.path("reads.jsonl");
    run(&[
        "read",
        "--model",
        &adapter,
        "--weights",
        "fp8",
        "--data",
        &rows,
        "--out",
        &reads,
    ]);
    assert!(
        fs::read_to_string(reads)
            .unwrap()
            .contains(r#""weights_format":"FP8""#)
    );
}

#[test]
fn a_stock_copy_and_a_second_export_keep_every_block() {
    let scratch = Scratch::new();
    let model = wide_model(&scratch, "qwen3_5", |_| ());
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let file = export(
        &scratch,
        &model,
        "IQ3_XXS",
        &["--stock", "--calibration-data", &rows],
    );
    let stock = file.replace("wide-IQ3", "wide-stock-IQ3");
    let decision_keys = |file: &str| {
        open(file)
            .metadata
            .0
            .keys()
            .filter(|key| key.contains("decision") || key.contains("chat_template"))
            .count()
    };
    assert!(same_tensors(&file, &stock));
    assert_eq!(decision_keys(&stock), 0);
    // Exporting a file to its own mix adds the decision keys, as a file from llama-quantize needs.
    let keyed = export(&scratch, &stock, "IQ3_XXS", &[]);
    assert!(same_tensors(&file, &keyed));
    assert_eq!(decision_keys(&keyed), 4);
    let again = &mut fulmen(&[
        "export",
        "--model",
        &stock,
        "--to",
        "Q4_K_M",
        "--out",
        &scratch.path("again"),
    ]);
    assert!(result_of(again, "").1.contains("already quantized"));
}

#[test]
fn the_importance_matrix_sums_each_columns_inputs_in_ggufs_order() {
    let scratch = Scratch::new();
    let model = wide_model(&scratch, "qwen3_5", |_| ());
    let rows = scratch.write("rows.jsonl", learnable_rows(0..1));
    // With its gate at zero, value head 1 has no output. In GGUF's order, that head has index 2.
    edit_tensor(&model, "layers.0.linear_attn.in_proj_z", |gate| {
        // Each head has 128 rows of 256 values.
        gate[128 * 256..256 * 256].fill(0.0)
    });
    let file = export(&scratch, &model, "Q4_K_M", &["--calibration-data", &rows]);
    let path = file.replace("wide-Q4_K_M", "imatrix");
    let mut importance = ImportanceMatrix::open(Path::new(&path)).unwrap();
    let heads = importance.matrices["blk.0.ssm_out.weight"].sums.chunks(128);
    let silent_heads: Vec<usize> = heads
        .enumerate()
        .filter(|(_, head)| *head == [0.0; 128])
        .map(|(index, _)| index)
        .collect();
    assert_eq!(silent_heads, [2]);

    // The first layer's input is the normed embedding, which needs no model to compute.
    let request = learnable_rows(0..1).replacen('{', "{\"debug\":true,", 1);
    let (response, _) = result_of(&mut fulmen(&["decide", "-", "--model", &model]), &request);
    let tokens = numbers(&response["debug"]["q"][0]["token_ids"]);
    let checkpoint = Checkpoint::open_folder(Path::new(&model)).unwrap();
    let table = checkpoint.values("embed_tokens.weight");
    let gain = checkpoint.values("layers.0.input_layernorm.weight");
    // The square of one element of a token's embedding after RMSNorm.
    let square = |token: &f64, column: usize| {
        let row = &table[*token as usize * 256..][..256];
        f64::from(
            (row[column] * gain[column]).powi(2)
                / (row.iter().map(|x| x * x).sum::<f32>() / 256.0 + 1e-6),
        )
    };
    let entry = &importance.matrices["blk.0.attn_qkv.weight"];
    let ratios = (0..256).map(|column| {
        f64::from(entry.sums[column])
            / tokens
                .iter()
                .map(|token| square(token, column))
                .sum::<f64>()
    });
    assert_close(&ratios.collect::<Vec<_>>(), &[1.0; 256], 1e-2, "sums");
    assert_eq!(entry.count as usize, tokens.len());

    // The importance matrix changes how the weights are quantized.
    assert!(!same_tensors(
        &file,
        &export(&scratch, &model, "Q4_K_M", &[])
    ));
    // Newer llama.cpp has one entry for two projections of the same input.
    let shared = importance
        .matrices
        .shift_remove("blk.0.attn_qkv.weight")
        .unwrap();
    let save = |importance: &ImportanceMatrix| {
        let path = scratch.path("other.gguf");
        importance.save(Path::new(&path)).unwrap();
        path
    };
    let assert_refused = |model: &str, flags: &[&str], cause| {
        assert_fails(
            fulmen(&[
                "export",
                "--model",
                model,
                "--to",
                "IQ3_XXS",
                "--out",
                &scratch.path("no"),
            ])
            .args(flags),
            &[cause],
        );
    };
    assert_refused(
        &model,
        &["--imatrix", &save(&importance)],
        "blk.0.attn_qkv.weight has no entry",
    );
    importance
        .matrices
        .insert("blk.0.attn_qkv_gate.weight".into(), shared);
    assert!(same_tensors(
        &file,
        &export(
            &scratch,
            &model,
            "Q4_K_M",
            &["--imatrix", &save(&importance)]
        )
    ));
    assert_refused(
        &fixture("qwen3_5"),
        &["--imatrix", &path],
        "has 64 columns, and its entry 256",
    );
    assert_refused(&model, &["--imatrix", &file], "not an importance matrix");
    assert_refused(&model, &[], "IQ3_XXS needs an importance matrix");
}

#[test]
fn matrices_whose_rows_fit_no_block_get_a_fallback_format_and_a_notice() {
    let scratch = Scratch::new();
    let model = wide_model(&scratch, "llama", |config| {
        // No quantization block (of 32, 128 or 256 values) divides 200.
        config["intermediate_size"] = json!(200)
    });
    let (manifest, notices) = result_of(
        &mut fulmen(&[
            "export",
            "--model",
            &model,
            "--to",
            "Q4_K_M,FP8_BLOCK",
            "--out",
            &scratch.path("out"),
        ]),
        "",
    );
    for notice in [
        "(down_proj) get F16",
        "(gate_proj, up_proj, down_proj) stay unquantized",
    ] {
        assert!(notices.contains(notice), "{notices}");
    }
    assert!(manifest["artifacts"][0]["tensor_types"]["F16"].is_number());
    let ignored =
        &read_json(&scratch.path("out/FP8_BLOCK/config.json"))["quantization_config"]["ignore"];
    assert!(
        ignored
            .as_array()
            .unwrap()
            .contains(&json!("model.layers.0.mlp.down_proj"))
    );
}

#[test]
fn block_fp8_is_refused_if_no_matrix_has_whole_blocks() {
    let scratch = Scratch::new();
    let narrow = &mut fulmen(&[
        "export",
        "--model",
        &fixture("llama"),
        "--to",
        "FP8_BLOCK",
        "--out",
        &scratch.path("no"),
    ]);
    assert_fails(narrow, &["q_proj", "no whole blocks of 128", "use FP8"]);
}

#[test]
fn every_format_refuses_a_weight_that_is_not_finite() {
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let scratch = Scratch::new();
        let model = wide_model(&scratch, "llama", |_| ());
        edit_tensor(&model, "layers.1.mlp.up_proj", |values| {
            // An arbitrary position, far from the first block.
            values[70_001] = bad
        });
        let causes = ["layers.1.mlp.up_proj.weight holds", "damaged"];
        for format in ["BF16", "Q4_K_M", "FP8", "FP8_BLOCK", "safetensors"] {
            assert_fails(
                &mut fulmen(&[
                    "export",
                    "--model",
                    &model,
                    "--to",
                    format,
                    "--out",
                    &scratch.path("out"),
                ]),
                &causes,
            );
            // Only the model's folder is there.
            assert_eq!(scratch.entries().len(), 1);
        }
        assert_fails(
            &mut fulmen(&[
                "decide",
                &fixture("request.json"),
                "--model",
                &model,
                "--weights",
                "fp8",
            ]),
            &causes,
        );
    }
}
