//! Which adapters and calibrations a model takes.

use super::*;

#[test]
fn an_adapter_is_refused_on_another_base() {
    let scratch = Scratch::new();
    let [base, other] = two_models(&scratch);
    let adapter = train(&scratch, &base, "adapter");
    let mut serve = fulmen(&["serve", "--port", "0", "--model", &other]);
    assert_fails(serve.args(["--adapter", &adapter]), &[OTHER_BASE, ALLOW]);
    let mut on_other = deciding(&scratch, &adapter, &["--base", &other]);
    assert_fails(&mut on_other, &[OTHER_BASE]);
    let (_, notices) = result_of(on_other.arg(ALLOW), "");
    assert!(notices.contains("trained on another model"), "{notices}");

    change_rope_theta(&scratch, "a/model");
    assert_fails(&mut deciding(&scratch, &adapter, &[]), &[OTHER_BASE]);
    temperature(&scratch, &adapter, &["--base", &fixture("llama")]);
}

#[test]
fn an_adapter_runs_on_its_bases_releases_but_not_on_a_merged_or_trained_model() {
    let scratch = Scratch::new();
    let base = fixture("llama");
    let adapter = train(&scratch, &base, "adapter");
    let calibration = calibration_of(&scratch, &adapter, 2.0);
    let fp8 = export_quickly(&scratch, &base, "FP8", &[]);
    // This file is an export of an export, and is then parted from its manifest.
    let gguf = export_quickly(&scratch, &fp8, "Q8_0", &[]);
    let gguf = scratch.write("alone.gguf", fs::read(gguf).unwrap());
    for release in [&fp8, &gguf] {
        let flags = ["--base", release, "--calibration", &calibration];
        assert_eq!(temperature(&scratch, &adapter, &flags), 2.0);
    }
    let trained_on_gguf = train(&scratch, &gguf, "trained-on-gguf");
    temperature(&scratch, &trained_on_gguf, &["--base", &base]);

    let merged = export_quickly(&scratch, &adapter, "F32", &[]);
    let trained = scratch.path("trained");
    let mut command = fulmen(&["train", "--model", &base, "--method", "full"]);
    command.args(["--data", &scratch.path("rows.jsonl"), "--out", &trained]);
    result_of(&mut command, "");
    let edited = export_quickly(&scratch, &base, "safetensors", &[]);
    change_a_weight(&edited);
    for other in [&merged, &trained, &edited] {
        let mut command = deciding(&scratch, &adapter, &["--base", other]);
        assert_fails(&mut command, &[OTHER_BASE]);
    }
}

#[test]
fn another_models_calibration_is_refused_unless_it_is_allowed() {
    let scratch = Scratch::new();
    let [model, other] = two_models(&scratch);
    let calibration = calibration_of(&scratch, &model, 2.0);
    let adapter = train(&scratch, &model, "adapter");
    let flags = ["--calibration", &calibration];
    let out = scratch.path("out");
    for wrong in [&other, &adapter] {
        let reads = read(&scratch, wrong, &[]);
        let export = ["export", "--model", wrong, "--to", "F32", "--out", &out];
        for mut command in [
            deciding(&scratch, wrong, &flags),
            fulmen(&[&export[..], &flags].concat()),
            fulmen(&["eval", "--reads", &reads, "--calibration", &calibration]),
            applying(&calibration, wrong),
        ] {
            assert_fails(&mut command, &[OTHER_MODEL, ALLOW]);
        }
    }
    assert!(!Path::new(&out).exists());
    assert_eq!(temperature(&scratch, &other, &[]), 1.0);

    // What was written with the flag then opens without it.
    let flags = ["--calibration", &calibration, ALLOW];
    let exported = export_quickly(&scratch, &other, "safetensors", &flags);
    assert_eq!(temperature(&scratch, &exported, &[]), 2.0);
    result_of(applying(&calibration, &other).arg(ALLOW), "");
    assert_eq!(temperature(&scratch, &other, &[]), 2.0);
}

#[test]
fn a_release_takes_the_calibration_of_its_source_or_of_one_of_its_artifacts() {
    let scratch = Scratch::new();
    let adapter = fixture("llama/adapter");
    let of_source = calibration_of(&scratch, &adapter, 2.0);
    let gguf = export_quickly(&scratch, &adapter, "F32,safetensors", &[]);
    let release = Path::new(&gguf).parent().unwrap().to_str().unwrap();
    let folder = format!("{release}/safetensors");
    let reads = read(&scratch, &gguf, &[]);
    run(&["eval", "--reads", &reads, "--calibration", &of_source]);

    let of_gguf = calibration_of(&scratch, &gguf, 3.0);
    for (calibration, want) in [(&of_source, 2.0), (&of_gguf, 3.0)] {
        result_of(&mut applying(calibration, release), "");
        assert_eq!(temperature(&scratch, &gguf, &[]), want);
        assert_eq!(temperature(&scratch, &folder, &[]), want);
    }
    let of_base = calibration_of(&scratch, &fixture("llama"), 4.0);
    assert_fails(&mut applying(&of_base, release), &[OTHER_MODEL]);
    let mut on_source = deciding(&scratch, &adapter, &["--calibration", &of_gguf]);
    assert_fails(&mut on_source, &[OTHER_MODEL]);
}

#[test]
fn a_model_that_changed_after_its_calibration_is_refused_until_it_is_calibrated_again() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let calibrate = || {
        let calibration = calibration_of(&scratch, &model, 2.0);
        result_of(&mut applying(&calibration, &model), "");
    };
    calibrate();
    change_rope_theta(&scratch, "model");
    assert_fails(&mut deciding(&scratch, &model, &[]), &[OTHER_MODEL]);
    calibrate();
    assert_eq!(temperature(&scratch, &model, &[]), 2.0);
}

#[test]
fn a_stored_calibration_fits_no_other_adapter_or_contract_in_any_format() {
    let scratch = Scratch::new();
    let base = fixture("llama");
    let adapter = fixture("llama/adapter");
    let unnamed = unnamed_calibration(&scratch);
    for calibration in [&calibration_of(&scratch, &base, 2.0), &unnamed] {
        let flags = ["--calibration", calibration];
        let gguf = export_quickly(&scratch, &base, "F32,safetensors", &flags);
        let folder = format!("{}/safetensors", release_of(&gguf));
        for stored in [&gguf, &folder] {
            for (model, flags, part) in [
                (&adapter, ["--base", stored], "in its adapter"),
                (
                    stored,
                    ["--contract", "h2o-lightning-4b"],
                    "in its contract",
                ),
            ] {
                let mut command = deciding(&scratch, model, &flags);
                assert_fails(&mut command, &[OTHER_MODEL, part, ALLOW]);
                assert_fails(&mut exporting(&scratch, model, "F32", &flags), &[part]);
                let (_, notices) = result_of(command.arg(ALLOW), "");
                assert!(notices.contains(part), "{notices}");
                read(&scratch, model, &flags);
            }
        }
        let flags = ["--base", &gguf, "--calibration", &unnamed];
        assert_eq!(temperature(&scratch, &adapter, &flags), 2.0);
        let trained = train(&scratch, &gguf, &scratch.entries().len().to_string());
        assert_eq!(temperature(&scratch, &trained, &[]), 1.0);
    }
}

#[test]
fn an_adapter_is_not_scored_at_its_bases_temperatures() {
    let scratch = Scratch::new();
    let calibration = calibration_of(&scratch, &fixture("llama"), 2.0);
    let flags = ["--calibration", &calibration];
    let base = export_quickly(&scratch, &fixture("llama"), "F32", &flags);
    let adapter = fixture("llama/adapter");
    let rows = scratch.path("rows.jsonl");
    let mut eval = fulmen(&[
        "eval", "--model", &adapter, "--base", &base, "--data", &rows,
    ]);
    assert_fails(&mut eval, &[OTHER_MODEL, "in its adapter", ALLOW]);
    result_of(eval.arg(ALLOW), "");
    run(&["eval", "--model", &base, "--data", &rows]);

    // Its reads can be stored, to calibrate it. Whoever scores them is warned.
    let reads = read(&scratch, &adapter, &["--base", &base]);
    let (_, notices) = result_of(&mut fulmen(&["eval", "--reads", &reads]), "");
    assert!(
        notices.contains("differs from it in its adapter"),
        "{notices}"
    );
}

#[test]
fn h2os_temperatures_serve_its_own_adapter_and_a_corrected_contract() {
    let scratch = Scratch::new();
    let model = scratch.copy("qwen3_5", "model");
    let adapter = scratch.copy("qwen3_5/adapter", "model/adapter");
    let config = r#"{"model": "acme/tiny", "temperature": 2}"#;
    scratch.write("model/serve_config.json", config);
    let contract = ["--contract", "h2o-lightning-4b"];
    // This file stores that contract, so naming it again changes nothing.
    let gguf = export_quickly(&scratch, &model, "F32", &contract);
    for base in [&model, &gguf] {
        assert_eq!(temperature(&scratch, &adapter, &["--base", base]), 2.0);
        assert_eq!(temperature(&scratch, base, &contract), 2.0);
    }

    let gemma = scratch.copy("gemma4", "gemma");
    scratch.write("gemma/serve_config.json", config);
    let guessed = fs::read_to_string(repository("configs/contracts/h2o-lightning-31b.toml"));
    let corrected = guessed.unwrap().replace("You are", "You must be");
    let flags = ["--contract", &scratch.write("corrected.toml", corrected)];
    assert_ne!(
        identity(&scratch, &gemma, &flags),
        identity(&scratch, &gemma, &[])
    );
    assert_eq!(temperature(&scratch, &gemma, &flags), 2.0);
}

#[test]
fn applying_ties_any_calibration_to_a_folders_weights() {
    let scratch = Scratch::new();
    let gguf = export_quickly(&scratch, &fixture("llama/adapter"), "F32,safetensors", &[]);
    let folder = format!("{}/safetensors", release_of(&gguf));
    let weights = format!("{folder}/model.safetensors");
    let own_weights = fs::read(&weights).unwrap();
    let other_weights = fs::read(fixture("llama/model.safetensors")).unwrap();
    for (calibration, want) in [
        (calibration_of(&scratch, &gguf, 3.0), 3.0),
        (unnamed_calibration(&scratch), 2.0),
        (
            calibration_of(&scratch, &fixture("llama/adapter"), 4.0),
            4.0,
        ),
    ] {
        result_of(&mut applying(&calibration, release_of(&gguf)), "");
        assert_eq!(temperature(&scratch, &folder, &[]), want);
        fs::write(&weights, &other_weights).unwrap();
        let mut command = deciding(&scratch, &folder, &[]);
        assert_fails(&mut command, &[OTHER_MODEL, "in its weights"]);
        fs::write(&weights, &own_weights).unwrap();
    }
}

#[test]
fn an_adapter_and_its_calibration_move_between_the_artifacts_of_a_fine_tune() {
    let scratch = Scratch::new();
    let tuned = fixture("llama/adapter");
    let gguf = export_quickly(&scratch, &tuned, "Q8_0,safetensors", &[]);
    let folder = format!("{}/safetensors", release_of(&gguf));
    let adapter = train(&scratch, &gguf, "adapter");
    let flags = ["--calibration", &calibration_of(&scratch, &adapter, 2.0)];
    let on_folder = [flags, ["--base", &folder]].concat();
    assert_eq!(temperature(&scratch, &adapter, &on_folder), 2.0);
    let mut on_untuned = deciding(&scratch, &adapter, &["--base", &fixture("llama")]);
    assert_fails(&mut on_untuned, &[OTHER_BASE]);

    let flags = ["--calibration", &calibration_of(&scratch, &tuned, 2.0)];
    assert_fails(
        &mut deciding(&scratch, &adapter, &flags),
        &["in its adapter"],
    );
    let mut to_folder = exporting(&scratch, release_of(&gguf), "FP8", &[]);
    assert_fails(&mut to_folder, &[&folder]);
}

#[test]
fn an_adapter_takes_a_calibration_that_was_fitted_on_a_release_of_its_base() {
    let scratch = Scratch::new();
    let adapter = train(&scratch, &fixture("llama"), "adapter");
    let gguf = export_quickly(&scratch, &fixture("llama"), "Q8_0", &[]);
    let named = format!("t={adapter}");
    let server = Server::start(&["serve", "--model", &gguf, "--adapter", &named]);
    let rows = scratch.write("held-out.jsonl", learnable_rows(2..4));
    let reads = scratch.path("reads");
    let mut command = fulmen(&["read", "--endpoint", &server.url, "--endpoint-model", "t"]);
    result_of(command.args(["--data", &rows, "--out", &reads]), "");
    let calibration = calibration_from(&scratch, &reads, 2.0);
    result_of(&mut applying(&calibration, &adapter), "");
    assert_eq!(temperature(&scratch, &adapter, &[]), 2.0);
}

#[test]
fn a_reload_takes_applied_temperatures_but_not_those_of_another_model() {
    let scratch = Scratch::new();
    let [model, other] = two_models(&scratch);
    let gguf = export_quickly(&scratch, &model, "Q8_0", &[]);
    let log = scratch.path("log.jsonl");
    let serve = || Server::start(&["serve", "--model", &gguf, "--log-reads", &log]);
    let in_force = |server: &Server| server.send("/health", None).1["temperature_by_type"].take();

    let server = serve();
    let calibration = calibration_of(&scratch, &model, 2.0);
    result_of(&mut applying(&calibration, &gguf), "");
    assert_eq!(server.send(RELOAD, Some(b"")).0, 200);
    assert_eq!(in_force(&server)["noul"], 2.0);
    drop(server);

    // The file has other bytes now, and the server still continues its log.
    let server = serve();
    let of_other = calibration_of(&scratch, &other, 3.0);
    let replacement = export_quickly(&scratch, &other, "Q8_0", &["--calibration", &of_other]);
    fs::rename(replacement, &gguf).unwrap();
    let (status, body) = server.send(RELOAD, Some(b""));
    assert_eq!(status, 422);
    assert!(body.to_string().contains("now another model"), "{body}");
    assert_eq!(in_force(&server)["noul"], 2.0);

    let server = Server::start(&["serve", "--model", &model, "--calibration", &calibration]);
    fs::rename(of_other, &calibration).unwrap();
    assert_eq!(server.send(RELOAD, Some(b"")).0, 422);
    assert_eq!(in_force(&server)["noul"], 2.0);
}
