//! Exports, against llama.cpp's converter and PEFT, and the whole run.

use std::io::{BufRead, BufReader};
use std::path::Path;

use fulmen_formats::Matrix;
use fulmen_formats::gguf::Gguf;
use fulmen_models::Checkpoint;
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{weights_of, write_weights};

#[test]
fn our_q8_0_file_has_the_tensors_and_keys_of_llama_cpps_converter() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let paths = [
            export(&scratch, &fixture(architecture), "Q8_0", &[]),
            fixture(&format!("{architecture}-llama-cpp-Q8_0.gguf")),
        ];
        let [ours, theirs] = paths
            .each_ref()
            .map(|path| Gguf::open(Path::new(path)).unwrap());
        for (name, want) in theirs
            .tensors
            .iter()
            .filter(|(name, _)| !name.contains("attn_qkv_gate") && !name.contains("ssm_beta_alpha"))
        {
            let got = &ours.tensors[name];
            assert_eq!(
                (got.shape(), got.encoding()),
                (want.shape(), want.encoding()),
                "{name}"
            );
            // This one holds exponentials, whose last bit depends on the maths library.
            assert!(
                name.ends_with("ssm_a") || **got.bytes() == **want.bytes(),
                "{architecture} {name}"
            );
        }
        let shared = |key: &&String| {
            ours.metadata.0.contains_key(*key)
                && ![
                    "general.name",
                    "tokenizer.ggml.pre",
                    "tokenizer.ggml.token_type",
                ]
                .contains(&key.as_str())
        };
        let keys = Vec::from_iter(theirs.metadata.0.keys().filter(shared));
        assert!(keys.len() > 18);
        keys.into_iter()
            .for_each(|key| assert_eq!(ours.metadata.0[key], theirs.metadata.0[key], "{key}"));

        // Read back, their file must be the checkpoint, fused tensors and reordered heads included.
        let (theirs, source) = (
            Checkpoint::open_gguf(Path::new(&paths[1])).unwrap(),
            Checkpoint::open_folder(Path::new(&fixture(architecture))).unwrap(),
        );
        assert_eq!(theirs.config(), source.config());
        for (spec, _) in source.tensors() {
            let [got, want] = [&theirs, &source].map(|checkpoint| {
                Vec::from_iter(checkpoint.values(&spec.name).into_iter().map(f64::from))
            });
            let half_a_step = want
                .iter()
                .fold(0f64, |largest, value| largest.max(value.abs()))
                / 220.0;
            assert_close(
                &got,
                &want,
                if spec.is_matrix() { half_a_step } else { 1e-6 },
                &spec.name,
            );
        }
        let response = decide(&paths[1], &[]);
        assert_eq!(
            response["debug"]["team"][0]["token_ids"],
            reference(architecture)["questions"]["team"]["token_ids"]
        );
    }
}

#[test]
fn a_merged_gguf_gives_pefts_logits_and_an_adapter_fits_a_gguf_base() {
    for architecture in ARCHITECTURES {
        let (scratch, adapter) = (Scratch::new(), fixture(&format!("{architecture}/adapter")));
        // The 31B's contract is named again, since the decision keys cannot hold all of it.
        let contract: &[&str] = if architecture == "gemma4" {
            &["--contract", "h2o-lightning-31b"]
        } else {
            &[]
        };
        let want = reference_logits(architecture, "adapter_logits");
        assert_close(
            &logits(&decide(&export(&scratch, &adapter, "F32", &[]), contract)),
            &want,
            1e-4,
            "merged",
        );
        for (target, limit) in [("BF16", 1e-4), ("F16", 1e-3)] {
            let base = export(&scratch, &fixture(architecture), target, &[]);
            assert_close(
                &logits(&decide(&adapter, &[&["--base", &base], contract].concat())),
                &want,
                limit,
                target,
            );
        }
    }
}

#[test]
fn a_merged_folder_keeps_every_tensor_and_gives_pefts_logits() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let base = scratch.copy(architecture, "base");
        let mut tensors = weights_of(&format!("{base}/model.safetensors"));
        for (_, tensor) in &mut tensors {
            let values = Matrix::from(tensor.clone()).to_f32();
            *tensor = fulmen_formats::StoredTensor::encode(
                fulmen_formats::Encoding::F32,
                tensor.shape().into(),
                &values,
            );
        }
        write_weights(&format!("{base}/model.safetensors"), &tensors);
        let merged = export(
            &scratch,
            &fixture(&format!("{architecture}/adapter")),
            "safetensors",
            &["--base", &base],
        );
        assert_close(
            &logits(&decide(&merged, &[])),
            &reference_logits(architecture, "adapter_logits"),
            1e-4,
            architecture,
        );
        assert_eq!(
            weights_of(&format!("{merged}/model.safetensors")).len(),
            tensors.len()
        );
    }
}

#[test]
fn temperatures_travel_with_a_release_and_a_gguf_follows_llama_server() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let causal = json!({"choice": 2.5, "noul": 8.3, "score": 0.65, "noul_floor": 0.99, "bands": [{"type": "score", "options": [3, 5], "temperature": 4.0}]});
    let calibration = scratch.write(
        "c.json",
        json!({"format": "fulmen-calibration", "version": 1, "causal": causal}).to_string(),
    );
    let [folder, gguf] = ["safetensors", "BF16"].map(|target| {
        decide(
            &export(&scratch, &model, target, &["--calibration", &calibration]),
            &[],
        )
    });
    for response in [&folder, &gguf] {
        assert_eq!(
            ["team", "late", "urgency"].map(|id| &response["debug"][id][0]["temperature"]),
            [2.5, 8.3, 4.0]
        );
    }
    let sureness = |response: &Value| {
        (response["answers"]["late"]["noul"].as_f64().unwrap() - 0.5).abs() + 0.5
    };
    assert!(sureness(&gguf) < 0.99 && sureness(&folder) > 0.989);
    let is_top = |score: &Value| {
        score["probabilities"]
            .as_object()
            .unwrap()
            .values()
            .any(|p| *p == score["confidence"])
    };
    assert!(is_top(&folder["answers"]["urgency"]) && !is_top(&gguf["answers"]["urgency"]));
}

#[test]
fn a_run_improves_the_model_skips_finished_stages_and_serves_its_own_example() {
    let scratch = Scratch::new();
    scratch.copy("llama", "base");
    for (name, ids) in [
        ("train", 0..160),
        ("calibration", 160..208),
        ("test", 208..240),
    ] {
        scratch.write(&format!("{name}.jsonl"), learnable_rows(ids));
    }
    let settings = "model = 'base'\n[data]\ntrain = 'train.jsonl'\ncalibration = 'calibration.jsonl'\ntest = 'test.jsonl'\n[calibrate]\nalways_refit = true\n\
        [train]\nlearning_rate = 5e-3\nepochs = 2\n";
    let (recipe, out) = (scratch.write("recipe.toml", settings), scratch.path("out"));
    let run_recipe = || result_of(&mut fulmen(&["run", &recipe, "--out", &out]), "");

    let (first, _) = run_recipe();
    let accuracy = |when: &str| first[when]["overall"]["accuracy"].as_f64().unwrap();
    assert!(
        accuracy("before") < 0.7 && accuracy("after") > 0.8,
        "{first}"
    );
    assert_eq!(
        first["manifest"]["calibration"]["causal"]["noul"],
        first["fits"][0]["temperature"]
    );
    let (second, notices) = run_recipe();
    assert_eq!(
        (notices.matches("is up to date").count(), &second),
        (6, &first)
    );

    scratch.write("calibration.jsonl", learnable_rows(160..200));
    let (third, notices) = run_recipe();
    assert!(
        notices.contains("adapter is up to date") && !notices.contains("release is up to date"),
        "{notices}"
    );
    assert_ne!(third["fits"], first["fits"]);

    let mut server = Server::start(&["run", &recipe, "--out", &out, "--serve"]);
    let mut printed = BufReader::new(server.process.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let curl = printed
        .find(|line| line.starts_with(&format!("curl {}/v1/systemone ", server.url)))
        .unwrap();
    let body = curl
        .split_once(" -d '")
        .unwrap()
        .1
        .strip_suffix('\'')
        .unwrap()
        .replace(r"'\''", "'");
    let (status, response) = server.send("/v1/systemone", Some(body.as_bytes()));
    assert!(
        status == 200 && response["answers"]["q"]["noul"].as_f64().unwrap() > 0.5,
        "{response}"
    );
}
