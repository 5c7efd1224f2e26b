//! Manifests, `verify`, self-checks and model cards.
//!
//! A self-check is a request that the manifest stores with the probabilities that the artifact
//! should give. The helper `export` writes its release to the folder `0` of an empty scratch
//! folder.

use std::fs;

use fulmen_formats::sha256;
use serde_json::json;

use crate::support::*;

#[test]
fn exports_repeat_byte_for_byte_and_verify_notices_any_change() {
    let scratch = Scratch::new();
    let export = |out: &str| {
        fulmen(&[
            "export",
            "--model",
            &fixture("llama/adapter"),
            "--to",
            "q8_0,safetensors,Q4_K_M,fp8",
            "--out",
            &scratch.path(out),
        ])
    };
    assert_eq!(
        result_of(&mut export("first"), "").0,
        result_of(export("second").env("RAYON_NUM_THREADS", "3"), "").0
    );

    // The rest of this test damages and replaces the first release.
    assert_fails(
        &mut export("first"),
        &["already holds files", "--overwrite"],
    );

    let verify = || fulmen(&["verify", &scratch.path("first")]);
    assert_eq!(result_of(&mut verify(), "").0["ok"], true);
    let mut bytes = fs::read(scratch.path("first/adapter-Q8_0.gguf")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    scratch.write("first/adapter-Q8_0.gguf", bytes);
    scratch.write("first/safetensors/serve_config.json", "{}");
    fs::remove_file(scratch.path("first/safetensors/config.json")).unwrap();
    assert_fails(
        &mut verify(),
        &[
            "Q8_0.gguf (changed)",
            "/config.json (missing)",
            "serve_config.json (unlisted)",
        ],
    );
    fs::remove_file(scratch.path("first/safetensors/serve_config.json")).unwrap();
    result_of(export("first").arg("--overwrite"), "");
    assert_eq!(result_of(&mut verify(), "").0["ok"], true);

    // Overwriting removes the old release's files, and keeps the user's own.
    scratch.write("first/notes.txt", "mine");
    run(&[
        "export",
        "--model",
        &fixture("llama"),
        "--to",
        "F16",
        "--overwrite",
        "--out",
        &scratch.path("first"),
    ]);
    assert_eq!(
        names_in(&scratch.path("first")),
        ["README.md", "llama-F16.gguf", "manifest.json", "notes.txt"]
    );

    scratch.edit("first/manifest.json", |manifest| {
        manifest["artifacts"][0]["path"] = json!("gone.gguf")
    });
    assert_fails(&mut verify(), &["listed elsewhere"]);
    scratch.edit("first/manifest.json", |manifest| {
        manifest["artifacts"][0]["path"] = json!("../second")
    });
    assert_fails(&mut verify(), &["not a path inside the release"]);
}

#[test]
fn verify_names_extra_weights_and_links_that_leave_the_release() {
    let scratch = Scratch::new();
    let file = export(&scratch, &fixture("llama"), "Q8_0", &[]);
    let release = scratch.path("0");
    for harmless in ["notes.txt", ".cache/a.gguf", "older/a.gguf"] {
        scratch.write(&format!("0/{harmless}"), "");
    }
    scratch.write(
        "0/older/manifest.json",
        fs::read(format!("{release}/manifest.json")).unwrap(),
    );
    assert_eq!(run(&["verify", &release])["ok"], true);
    for extra in ["other.GGUF", "deep/er/model.safetensors", "config.json"] {
        let path = scratch.write(&format!("0/{extra}"), "");
        assert_fails(
            &mut fulmen(&["verify", &release]),
            &[&format!("{extra} (unlisted)")],
        );
        fs::remove_file(path).unwrap();
    }
    #[cfg(unix)]
    {
        fs::rename(&file, scratch.path("elsewhere")).unwrap();
        std::os::unix::fs::symlink(scratch.path("elsewhere"), &file).unwrap();
        assert_fails(
            &mut fulmen(&["verify", &release]),
            &["llama-Q8_0.gguf (outside)"],
        );
    }
    scratch.edit("0/manifest.json", |manifest| {
        manifest["files"]["/etc/hosts"] = manifest["files"]["README.md"].clone()
    });
    assert_fails(
        &mut fulmen(&["verify", &release]),
        &["\"/etc/hosts\" is not a path inside"],
    );
}

#[test]
fn verify_checks_h2os_manifests() {
    let scratch = Scratch::new();
    // The SHA-256 of "abc", from FIPS 180.
    let hash = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let entry = json!({"sha256": hash, "bytes": 3});
    let manifest = json!({
        "models": {"a.gguf": entry, "b.gguf": entry},
        "source_files": {"package/shim.py": hash},
        "other": 1,
    });
    let path = scratch.write("artifact_manifest_v5.json", manifest.to_string());
    scratch.write("artifact_manifest.json", "outdated");
    let verify = |flags: &[&str]| fulmen(&[&["verify", &scratch.path("")], flags].concat());
    assert_fails(&mut verify(&["--partial"]), &["a.gguf (missing)"]);
    scratch.write("a.gguf", "abc");
    scratch.write("package/shim.py", "abc");
    assert_fails(&mut verify(&[]), &["b.gguf (missing)"]);
    assert_eq!(result_of(&mut verify(&["--partial"]), "").0["ok"], true);
    scratch.write("b.gguf", "abc");
    assert_eq!(
        run(&["verify", &path])["files"].as_array().unwrap().len(),
        3
    );
    scratch.write("package/shim.py", "abd");
    assert_fails(&mut verify(&["--partial"]), &["package/shim.py (changed)"]);
    scratch.edit("artifact_manifest_v5.json", |manifest| {
        manifest["source_files"]["../x"] = json!(hash)
    });
    assert_fails(&mut verify(&[]), &["\"../x\" is not a path inside"]);
}

#[test]
fn a_manifest_without_gates_or_self_checks_still_verifies_and_serves() {
    let scratch = Scratch::new();
    let bytes = fs::read(fixture("llama-llama-cpp-Q8_0.gguf")).unwrap();
    let files = json!({"m.gguf": {"bytes": bytes.len(), "sha256": sha256(&bytes)}});
    let manifest = json!({
        "format": "fulmen-manifest",
        "version": 1,
        "name": "m",
        "generator": "fulmen 0.1.0",
        "made_from": {},
        "calibration": {"causal": {"choice": 1.0, "noul": 1.0, "score": 1.0, "noul_floor": 0.0}},
        "artifacts": [{"target": "Q8_0", "path": "m.gguf", "files": files}],
    });
    scratch.write("m.gguf", bytes);
    scratch.write("manifest.json", manifest.to_string());
    assert_eq!(run(&["verify", &scratch.path("")])["ok"], true);
    let server = Server::start(&["serve", "--model", &scratch.path("")]);
    assert_eq!(server.health()["self_checks_passed"], 0);
}

/// A server whose answers differ from the stored ones must report that, and refuse to serve.
#[test]
fn self_checks_hold_real_answers_and_stop_a_server_that_gives_others() {
    for target in ["Q4_K_M", "FP8"] {
        let scratch = Scratch::new();
        let calibration = repository("calibration/h2o-lightning-4b.json");
        let artifact = export(
            &scratch,
            &fixture("qwen3_5"),
            target,
            &["--calibration", &calibration],
        );
        let release = scratch.path("0");
        let check = &read_json(&scratch.path("0/manifest.json"))["artifacts"][0]["self_checks"][0];
        let answers = result_of(
            &mut fulmen(&["decide", "-", "--model", &release, "--device", "cpu-exact"]),
            &check["request"].to_string(),
        )
        .0;
        let got = &answers["answers"]["team"]["probabilities"];
        let want = &check["probabilities"]["team"];
        assert_close(
            &[got["billing"].as_f64().unwrap()],
            &[want["billing"].as_f64().unwrap()],
            1e-5,
            target,
        );
        let report = run(&["verify", &release, "--device", "cpu-plain"]);
        assert_eq!(report["artifacts"][0]["self_checks_passed"], 1);

        // Another calibration leaves the check valid. Other weights or a short context skip it.
        let other = repository("calibration/h2o-lightning-31b.json");
        for (flags, count) in [
            (["--calibration", &other], 1),
            (["--weights", "q8_0"], 0),
            (["--context", "40"], 0),
        ] {
            let server = Server::start(&[&["serve", "--model", &artifact][..], &flags].concat());
            assert_eq!(server.health()["self_checks_passed"], count, "{flags:?}");
        }

        // Falsify a stored probability. The second shift adds to the first, because `cpu` has a
        // wider tolerance than `cpu-exact`.
        for (shift, device) in [(0.002, "cpu-exact"), (0.01, "cpu")] {
            scratch.edit("0/manifest.json", |manifest| {
                let yes = &mut manifest["artifacts"][0]["self_checks"][0]["probabilities"]["refund"]
                    ["true"];
                *yes = json!(yes.as_f64().unwrap() + shift);
            });
            assert_fails(
                &mut fulmen(&["verify", &release, "--device", device]),
                &["fails its self-check", "\"refund\""],
            );
        }
        for model in [&release, &artifact] {
            let (status, health) =
                Server::start(&["serve", "--model", model]).send("/health", None);
            assert_eq!(status, 503);
            assert!(
                health["error"]
                    .as_str()
                    .unwrap()
                    .contains("fails its self-check")
            );
        }
    }
}

#[test]
fn the_card_and_manifest_name_the_source_and_never_replace_the_users_text() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    scratch.write("model/README.md", "---\nlicense: apache-2.0\n---\n");
    scratch.write("model/LICENSE", "terms");
    let calibration = scratch.path("calibration.json");
    run(&[
        "calibrate",
        "--reads",
        &fixture("reads.jsonl"),
        "--out",
        &calibration,
    ]);
    // The name has characters that Markdown must escape, and that a file name must not have.
    let recipe = scratch.write(
        "recipe.toml",
        "model = 'model'\ncalibration = 'calibration.json'\n[export]\nname = '<b>|x'\n",
    );
    let export = || {
        run(&[
            "export",
            "--recipe",
            &recipe,
            "--out",
            &scratch.path("out"),
            "--overwrite",
        ])
    };
    let manifest = export();
    assert_eq!(manifest["license"], "apache-2.0");
    assert_eq!(
        manifest["made_from"]["calibration_sha256"],
        sha256(fs::read(calibration).unwrap())
    );
    assert_eq!(
        manifest["made_from"]["weights_sha256"],
        sha256(fs::read(format!("{model}/model.safetensors")).unwrap())
    );
    assert_eq!(manifest["files"]["LICENSE"]["sha256"], sha256("terms"));
    let card = fs::read_to_string(scratch.path("out/README.md")).unwrap();
    assert!(card.starts_with("---\nlicense: \"apache-2.0\"\n"), "{card}");
    assert!(card.contains("# \\<b\\>\\|x\n"), "{card}");
    assert!(card.contains("| 0.2 MB | `b--x-Q8_0.gguf` |"), "{card}");

    scratch.write("out/README.md", "mine");
    assert!(export()["files"]["MODEL_CARD.md"].is_object());
    assert_eq!(fs::read(scratch.path("out/README.md")).unwrap(), b"mine");
}

#[test]
fn an_export_from_a_release_keeps_its_licence_and_origin() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "source");
    scratch.write("source/README.md", "---\nlicense: cc-by-nc-4.0\n---\n");
    scratch.write("source/NOTICE", "Credit");
    for target in ["safetensors", "F32"] {
        let first = export(&scratch, &model, target, &[]);
        let out = scratch.path(target);
        let manifest = run(&["export", "--model", &first, "--to", "Q8_0", "--out", &out]);
        assert_eq!(
            [&manifest["license"], &manifest["made_from"]["base_model"]],
            ["cc-by-nc-4.0", "source"]
        );
        assert!(manifest["files"]["NOTICE"].is_object());
        fs::remove_file(format!(
            "{out}/{}",
            manifest["artifacts"][0]["path"].as_str().unwrap()
        ))
        .unwrap();
        assert_fails(&mut fulmen(&["verify", "--partial", &out]), &["missing"]);
    }
}
