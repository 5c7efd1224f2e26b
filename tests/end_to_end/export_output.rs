//! What `export` leaves on disk: after a dry run, an overwrite, a kill or a full disk.
//!
//! The helper `export` writes its release to the folder `0` of an empty scratch folder.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::support::*;
use crate::weights::wide_model;

#[test]
#[cfg(unix)]
fn an_export_that_is_killed_or_runs_out_of_room_harms_no_release() {
    let scratch = Scratch::new();
    let model = wide_model(&scratch, "llama", |_| ());
    let out = scratch.path("out");
    let manifest = run(&[
        "export",
        "--model",
        &fixture("llama"),
        "--to",
        "Q8_0",
        "--out",
        &out,
    ]);
    let before = names_in(&out);
    // Files are limited to 5,000 blocks of 512 bytes, which only the first artifact fits in. At the
    // limit, the trap action "-" lets SIGXFSZ kill the process, and "" makes the write fail.
    let export_with_size_limit = |trap_action: &str| {
        let script = format!("trap '{trap_action}' XFSZ; ulimit -c 0; ulimit -f 5000; exec \"$@\"");
        let mut shell = std::process::Command::new("sh");
        shell.env("FULMEN_HOME", crate::support::home());
        shell.args(["-c", &script, "sh"]);
        shell.args([
            env!("CARGO_BIN_EXE_fulmen"),
            "export",
            "--model",
            &model,
            "--to",
            "Q4_K_M,F32",
            "--out",
            &out,
            "--overwrite",
        ]);
        shell.output().unwrap()
    };
    // A process that a signal kills has no exit code.
    assert_eq!(export_with_size_limit("-").status.code(), None);
    let after_kill = names_in(&out);
    assert!(after_kill[0].starts_with(".fulmen-"), "{after_kill:?}");
    assert_eq!(after_kill[1..], before, "{after_kill:?}");
    let staged = names_in(&format!("{out}/{}", after_kill[0]));
    assert_eq!(staged.len(), 2, "{staged:?}");
    assert!(
        staged
            .iter()
            .all(|name| name.starts_with('.') || name.ends_with(".partial")),
        "{staged:?}"
    );

    let disk_full = export_with_size_limit("");
    assert_eq!(disk_full.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&disk_full.stderr).contains("cannot write"));
    assert_eq!(names_in(&out), before);
    assert_eq!(
        read_json(&format!("{out}/manifest.json"))["artifacts"],
        manifest["artifacts"]
    );
    assert_eq!(run(&["verify", &out])["ok"], true);
}

#[test]
fn a_dry_run_writes_nothing_and_predicts_the_files() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = fixture(&format!("{architecture}/adapter"));
        let out = scratch.path("out");
        let arguments = [
            "export",
            "--model",
            &model,
            "--to",
            "BF16,Q5_K_M,FP8,safetensors",
            "--stock",
            "--out",
            &out,
        ];
        let forecast = run(&[&arguments[..], &["--dry-run"]].concat());
        assert!(!Path::new(&out).exists());
        let manifest = run(&arguments);
        let predicted = forecast["artifacts"].as_array().unwrap();
        // Four formats, and a stock copy (without the metadata for `/v1/systemone`) of both GGUF
        // files.
        assert_eq!(predicted.len(), 6);
        for (predicted, written) in predicted
            .iter()
            .zip(manifest["artifacts"].as_array().unwrap())
        {
            assert_eq!(predicted["path"], written["path"]);
            assert_eq!(predicted["tensor_types"], written["tensor_types"]);
            let files = written["files"].as_object().unwrap();
            let bytes: f64 = files
                .values()
                .map(|file| file["bytes"].as_f64().unwrap())
                .sum();
            // A folder's config and decision.json are not predicted, so its size may be off by 20
            // kB.
            assert_close(
                &[predicted["bytes"].as_f64().unwrap()],
                &[bytes],
                if files.len() > 1 { 2e4 } else { 0.0 },
                architecture,
            );
        }

        // A config alone, without weights, predicts the same size.
        let from_config = run(&[
            "export",
            "--model",
            &fixture(&format!("{architecture}/config.json")),
            "--to",
            "FP8",
            "--dry-run",
        ]);
        let config_bytes = from_config["artifacts"][0]["bytes"].as_f64().unwrap();
        // The FP8 folder follows the four GGUF files.
        let model_bytes = predicted[4]["bytes"].as_f64().unwrap();
        assert_close(&[config_bytes], &[model_bytes], 2e4, architecture);
    }
}

#[test]
fn the_shipped_recipes_predict_the_published_files_from_a_config() {
    let scratch = Scratch::new();
    scratch.copy("qwen3_5", "4b");
    fs::remove_file(scratch.path("4b/model.safetensors")).unwrap();
    scratch.edit("4b/config.json", |config| {
        let sizes = json!({
            "vocab_size": 248_320,
            "hidden_size": 2560,
            "intermediate_size": 9216,
            "num_hidden_layers": 32,
            "layer_types": null,
            "full_attention_interval": 4,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        });
        config["text_config"]
            .as_object_mut()
            .unwrap()
            .extend(sizes.as_object().unwrap().clone());
    });
    let dry_run = |recipe: &str| {
        run(&[
            "export",
            "--recipe",
            &repository(recipe),
            "--model",
            &scratch.path("4b"),
            "--dry-run",
        ])
    };
    let artifacts = &dry_run("export/h2o-lightning-4b.toml")["artifacts"];
    let artifacts = artifacts.as_array().unwrap();
    // The recipe has six formats, and a stock copy of four of them.
    assert_eq!(artifacts.len(), 10);
    // From H2O's model card, in GB and rounded to two decimals.
    for (tag, size) in [
        ("BF16", 8.42),
        ("Q8_0", 4.48),
        ("Q5_K_M", 3.07),
        ("Q4_K_M", 2.71),
        ("mixed-IQ3_XXS", 2.16),
        ("IQ3_XXS", 1.90),
    ] {
        let path = format!("h2o-lightning-4b-{tag}.gguf");
        let artifact = artifacts
            .iter()
            .find(|artifact| artifact["path"] == path)
            .unwrap();
        let gigabytes = artifact["bytes"].as_f64().unwrap() / 1e9;
        assert_close(&[gigabytes], &[size], 0.0051, tag);
    }
    // The 31B's recipe also gets the 4B's config. Its FP8 matrices are three in each of the 32
    // MLPs, four in each of 8 full-attention layers, and three in each of 24 linear-attention
    // layers.
    assert_eq!(
        dry_run("export/h2o-lightning-31b.toml")["artifacts"][0]["tensor_types"]["F8_E4M3"],
        200
    );
}

#[test]
fn overwriting_destroys_nothing_that_no_release_owns() {
    let scratch = Scratch::new();
    let export = |out: &str| {
        fulmen(&[
            "export",
            "--model",
            &fixture("llama"),
            "--to",
            "FP8",
            "--overwrite",
            "--out",
            &scratch.path(out),
        ])
    };
    for (out, file) in [("a", "a/FP8/notes.txt"), ("b", "b/manifest.json")] {
        let mine = scratch.write(file, "{}");
        assert_fails(&mut export(out), &[file, "would be lost"]);
        assert_eq!(fs::read(mine).unwrap(), b"{}");
    }
}
