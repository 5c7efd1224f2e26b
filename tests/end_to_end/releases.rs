//! Exports, against llama.cpp's converter and PEFT, and the whole pipeline of `fulmen run`.

use std::io::{BufRead, BufReader};
use std::path::Path;

use fulmen_formats::gguf::Gguf;
use fulmen_formats::{Encoding, StoredTensor};
use fulmen_models::Checkpoint;
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{edit_weights, values_of, weights_of};

/// The path of the Q8_0 file that llama.cpp's converter made from a fixture.
fn llama_cpp_file(architecture: &str) -> String {
    fixture(&format!("{architecture}-llama-cpp-Q8_0.gguf"))
}

#[test]
fn our_q8_0_file_has_the_tensors_and_keys_of_llama_cpps_converter() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let exported = export(&scratch, &fixture(architecture), "Q8_0", &[]);
        let ours = Gguf::open(Path::new(&exported)).unwrap();
        let theirs = Gguf::open(Path::new(&llama_cpp_file(architecture))).unwrap();
        for (name, want) in &theirs.tensors {
            // The converter fuses these projections, and Fulmen writes them separately.
            if name.contains("attn_qkv_gate") || name.contains("ssm_beta_alpha") {
                continue;
            }
            let got = &ours.tensors[name];
            assert_eq!(got.shape(), want.shape(), "{name}");
            assert_eq!(got.encoding(), want.encoding(), "{name}");
            // `ssm_a` holds exponentials, whose last bit depends on the maths library.
            assert!(
                name.ends_with("ssm_a") || **got.bytes() == **want.bytes(),
                "{architecture} {name}"
            );
        }
        let may_differ = ["general.name", "tokenizer.ggml.token_type"];
        let mut compared_keys = 0;
        for key in theirs.metadata.0.keys() {
            if ours.metadata.0.contains_key(key) && !may_differ.contains(&key.as_str()) {
                assert_eq!(ours.metadata.0[key], theirs.metadata.0[key], "{key}");
                compared_keys += 1;
            }
        }
        assert!(compared_keys > 18);
    }
}

/// Loading must undo the converter's fused tensors and reordered heads.
#[test]
fn llama_cpps_q8_0_file_loads_as_the_checkpoint_that_it_was_made_from() {
    for architecture in ARCHITECTURES {
        let file = llama_cpp_file(architecture);
        let theirs = Checkpoint::open_gguf(Path::new(&file)).unwrap();
        let source = Checkpoint::open_folder(Path::new(&fixture(architecture))).unwrap();
        assert_eq!(theirs.config(), source.config());
        for (spec, _) in source.tensors() {
            let got: Vec<f64> = theirs
                .values(&spec.name)
                .into_iter()
                .map(f64::from)
                .collect();
            let want: Vec<f64> = source
                .values(&spec.name)
                .into_iter()
                .map(f64::from)
                .collect();
            // Q8_0 has 127 steps up to the largest value. Dividing by 220 gives a little over half
            // of one step.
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
        let response = decide(&file, &[]);
        assert_eq!(
            response["debug"]["team"][0]["token_ids"],
            reference(architecture)["questions"]["team"]["token_ids"]
        );
    }
}

#[test]
fn a_merged_gguf_gives_pefts_logits_and_an_adapter_fits_a_gguf_base() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let adapter = fixture(&format!("{architecture}/adapter"));
        let want = reference_logits(architecture, "adapter_logits");
        assert_close(
            &logits(&decide(&export(&scratch, &adapter, "F32", &[]), &[])),
            &want,
            1e-4,
            "merged",
        );
        for (target, limit) in [("BF16", 1e-4), ("F16", 1e-3)] {
            let base = export(&scratch, &fixture(architecture), target, &[]);
            assert_close(
                &logits(&decide(&adapter, &["--base", &base])),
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
        // With an F32 base, the merged weights are not rounded.
        edit_weights(&base, |tensors| {
            for (_, tensor) in tensors {
                let values = values_of(tensor);
                *tensor = StoredTensor::encode(Encoding::F32, tensor.shape().into(), &values);
            }
        });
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
            weights_of(&format!("{base}/model.safetensors")).len()
        );
    }
}

#[test]
fn temperatures_travel_with_a_release_and_llama_server_has_no_floor() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    // A band sets the temperature for a range of option counts. The fixture request's score
    // question, `urgency`, has three levels, and so gets 4.0.
    let causal = json!({
        "choice": 2.5,
        "noul": 8.3,
        "score": 0.65,
        "noul_floor": 0.99,
        "bands": [{"type": "score", "options": [3, 5], "temperature": 4.0}],
    });
    let calibration = scratch.write(
        "c.json",
        json!({"format": "fulmen-calibration", "version": 1, "causal": causal}).to_string(),
    );
    let [folder, gguf] =
        [("safetensors", &[][..]), ("BF16", &["--as-llama-server"])].map(|(target, flags)| {
            decide(
                &export(&scratch, &model, target, &["--calibration", &calibration]),
                flags,
            )
        });
    for response in [&folder, &gguf] {
        assert_eq!(
            ["team", "late", "urgency"].map(|id| &response["debug"][id][0]["temperature"]),
            [2.5, 8.3, 4.0]
        );
    }
    // llama-server applies no noul floor, and has another score confidence.
    assert!(top_probability(&gguf["answers"]["late"]) < 0.99);
    assert!(top_probability(&folder["answers"]["late"]) > 0.989);
    let confidence_is_top_probability = |score: &Value| {
        score["probabilities"]
            .as_object()
            .unwrap()
            .values()
            .any(|p| *p == score["confidence"])
    };
    assert!(confidence_is_top_probability(&folder["answers"]["urgency"]));
    assert!(!confidence_is_top_probability(&gguf["answers"]["urgency"]));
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
    let settings = "\
model = 'base'
[data]
train = 'train.jsonl'
calibration = 'calibration.jsonl'
test = 'test.jsonl'
[calibrate]
always_refit = true
[train]
learning_rate = 5e-3
epochs = 2
";
    let recipe = scratch.write("recipe.toml", settings);
    let out = scratch.path("out");
    let run_recipe = || result_of(&mut fulmen(&["run", &recipe, "--out", &out]), "");

    let (first, _) = run_recipe();
    let accuracy = |when: &str| first[when]["overall"]["accuracy"].as_f64().unwrap();
    assert!(accuracy("before") < 0.7, "{first}");
    assert!(accuracy("after") > 0.8, "{first}");
    assert_eq!(
        first["manifest"]["calibration"]["causal"]["noul"],
        first["fits"][0]["temperature"]
    );

    let (second, notices) = run_recipe();
    // The adapter, the calibration, the release, and three files of reads.
    assert_eq!(notices.matches("is up to date").count(), 6);
    assert_eq!(second, first);

    scratch.write("calibration.jsonl", learnable_rows(160..200));
    let (third, notices) = run_recipe();
    assert!(notices.contains("adapter is up to date"), "{notices}");
    assert!(!notices.contains("release is up to date"), "{notices}");
    assert_ne!(third["fits"], first["fits"]);

    let mut server = Server::start(&["run", &recipe, "--out", &out, "--serve"]);
    let mut printed = BufReader::new(server.process.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let curl = printed
        .find(|line| line.starts_with(&format!("curl {}/v1/systemone ", server.url)))
        .unwrap();
    // Take the body out of the printed command, and undo its shell quoting.
    let body = curl
        .split_once(" -d '")
        .unwrap()
        .1
        .strip_suffix('\'')
        .unwrap()
        .replace(r"'\''", "'");
    let (status, response) = server.send("/v1/systemone", Some(body.as_bytes()));
    assert_eq!(status, 200, "{response}");
    assert!(
        response["answers"]["q"]["noul"].as_f64().unwrap() > 0.5,
        "{response}"
    );
}
