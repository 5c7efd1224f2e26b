//! Reads, fits and scores, against scipy.

use super::*;

#[test]
fn temperatures_intervals_and_scores_match_scipy() {
    let (scratch, reads, want) = (
        Scratch::new(),
        fixture("reads.jsonl"),
        read_json(&fixture("reads-reference.json")),
    );
    let calibration = scratch.path("calibration.json");
    let fits = run(&[
        "calibrate",
        "--reads",
        &reads,
        "--always-refit",
        "--out",
        &calibration,
    ])["fits"]
        .take();
    assert_eq!(fits.as_array().unwrap().len(), 3);
    for fit in fits.as_array().unwrap() {
        let kind = fit["type"].as_str().unwrap();
        let temperature = want["temperatures"][kind].as_f64().unwrap();
        assert_close(
            &[fit["temperature"].as_f64().unwrap()],
            &[temperature],
            1e-5,
            kind,
        );
        // The two bootstraps draw different rows.
        assert_close(
            &numbers(&fit["interval"]),
            &numbers(&want["intervals"][kind]),
            0.06 * temperature,
            kind,
        );
    }

    let scores = run(&["eval", "--reads", &reads, "--calibration", &calibration]);
    for part in [
        "/overall",
        "/by_type/choice",
        "/by_type/noul",
        "/by_type/score",
    ] {
        let values = |report: &Value| {
            ["count", "accuracy", "nll", "brier", "ece"]
                .map(|key| report.pointer(part).unwrap()[key].as_f64().unwrap())
        };
        assert_close(&values(&scores), &values(&want), 1e-5, part);
    }
}

#[test]
fn a_type_that_cannot_be_fitted_keeps_its_temperature_and_says_why() {
    let scratch = Scratch::new();
    let shipped = repository("calibration/h2o-lightning-4b.json");
    let reads = changed_reads(&scratch, |index, mut read| {
        if read["type"] == "noul" {
            (read["logits"], read["gold"]) = (json!([1.0, 0.0]), json!(1));
        }
        (index < 205).then_some(read)
    });
    let out = scratch.path("calibration.json");
    let (_, notices) = result_of(
        &mut fulmen(&[
            "calibrate",
            "--reads",
            &reads,
            "--calibration",
            &shipped,
            "--out",
            &out,
        ]),
        "",
    );
    assert!(
        notices.contains("no better than chance") && notices.contains("5 questions are too few"),
        "{notices}"
    );
    let fitted = read_json(&out);
    assert_eq!(
        [
            &fitted["causal"]["noul"],
            &fitted["causal"]["score"],
            &fitted["bidirectional"]["choice"]
        ],
        [0.8, 0.65, 0.75]
    );
    assert!(fitted["causal"]["choice"].as_f64().unwrap() > 1.0);

    let few = changed_reads(&scratch, |index, read| (index < 5).then_some(read));
    assert_fails(
        &mut fulmen(&["calibrate", "--reads", &few]),
        &["no temperature could be fitted", "too few"],
    );
}

#[test]
fn stored_reads_hold_the_models_logits_and_score_as_the_model_does() {
    let (scratch, model) = (Scratch::new(), fixture("qwen3_5"));
    let data = scratch.write(
        "rows.jsonl",
        request_with(r#""labels": {"team": "other", "late": false, "plain": true, "urgency": 0}"#),
    );
    let reads = scratch.path("reads.jsonl");
    run(&["read", "--model", &model, "--data", &data, "--out", &reads]);

    let text = fs::read_to_string(&reads).unwrap();
    let lines: Vec<Value> = text
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(
        lines[0]["made_from"]["data_sha256"],
        fulmen_formats::sha256(fs::read(&data).unwrap())
    );
    assert_eq!(
        Vec::from_iter(lines[1..].iter().map(|read| &read["gold"])),
        [2, 1, 0, 0]
    );
    let stored = Vec::from_iter(lines[1..].iter().flat_map(|read| numbers(&read["logits"])));
    assert_close(
        &stored,
        &reference_logits("qwen3_5", "logits"),
        1e-4,
        "stored logits",
    );
    assert_eq!(
        run(&["eval", "--reads", &reads]),
        run(&["eval", "--model", &model, "--data", &data])
    );
}

#[test]
fn records_of_levels_and_of_many_options_match_scipy() {
    let fits = run(&[
        "calibrate",
        "--reads",
        &fixture("calibration/records.jsonl"),
    ])["fits"]
        .take();
    let want = read_json(&fixture("calibration/reference.json"))["record_temperatures"].take();
    assert_close(
        &numbers(&column(&fits, "temperature")),
        &numbers(&json!([want["choice"], want["score"]])),
        1e-5,
        "records",
    );
}

#[test]
fn only_a_refit_changes_the_calibration_and_no_floor_comes_unasked() {
    let (scratch, reads) = (Scratch::new(), fixture("reads.jsonl"));
    let (out, shipped) = (
        scratch.path("out.json"),
        calibration_file(
            &scratch,
            "shipped.json",
            json!({"choice": 0.7, "noul": 0.6, "score": 1}),
        ),
    );
    let calibrate = |flags: &[&str]| {
        let result = run(&[
            &[
                "calibrate",
                "--reads",
                &reads,
                "--calibration",
                &shipped,
                "--out",
                &out,
            ],
            flags,
        ]
        .concat());
        (result, read_json(&out)["causal"].take())
    };
    let (result, written) = calibrate(&[]);
    assert_eq!(
        column(&result["fits"], "verdict"),
        json!(["refit", "keep", "keep"])
    );
    assert_eq!(
        written,
        json!({"choice": result["fits"][0]["temperature"], "noul": 0.6, "score": 1.0, "noul_floor": 0.0})
    );
    let held_out = &result["fits"][0]["out_of_fold"];
    let nlls = numbers(&json!([
        result["fits"][0]["nll_after"],
        held_out["refit"]["nll"],
        held_out["shipped"]["nll"]
    ]));
    assert!(nlls[0] < nlls[1] && nlls[1] < nlls[2], "{nlls:?}");

    assert_eq!(
        column(&result["policies"], "policy"),
        json!(["shipped", "calibrated", "floor", "board"])
    );
    let intelligence = numbers(&column(&result["policies"], "intelligence"));
    assert!(
        intelligence[1] < intelligence[2] && intelligence[1] < intelligence[3],
        "{intelligence:?}"
    );
    assert_eq!(calibrate(&["--policy", "floor"]).1["noul_floor"], 0.801);
    assert_eq!(
        calibrate(&["--policy", "board"]).1,
        result["policies"][3]["temperatures"]["causal"]
    );
}

#[test]
fn modes_and_images_have_temperatures_of_their_own() {
    let scratch = Scratch::new();
    let reads = changed_reads(&scratch, |_, mut read| {
        read["image"] = json!(read["type"] == "choice");
        if read["type"] == "noul" {
            read["attention_mode"] = json!("bidirectional");
        }
        Some(read)
    });
    let (result, want) = (
        run(&["calibrate", "--reads", &reads, "--always-refit"]),
        scipys_temperatures(),
    );
    assert_eq!(
        column(&result["fits"], "type"),
        json!(["score", "image", "noul"])
    );
    let [one_way, two_way] = ["causal", "bidirectional"].map(|mode| &result["calibration"][mode]);
    assert_close(
        &numbers(&json!([
            one_way["image"],
            two_way["noul"],
            one_way["score"]
        ])),
        &want,
        1e-5,
        "each its own",
    );
    assert_eq!(
        [&one_way["choice"], &one_way["noul"], &two_way["score"]],
        [1.0; 3]
    );
    assert_eq!(column(&result["findings"], "kind"), json!(["mixed_modes"]));
}

#[test]
fn a_kept_temperature_does_not_follow_the_one_that_it_was_borrowed_from() {
    let scratch = Scratch::new();
    let reads = changed_reads(&scratch, |index, mut read| {
        (read["type"], read["image"]) = (json!("choice"), json!(index >= 250));
        read["attention_mode"] = json!(if (200..250).contains(&index) {
            "bidirectional"
        } else {
            "causal"
        });
        (!(100..200).contains(&index)).then_some(read)
    });
    let result = run(&["calibrate", "--reads", &reads]);
    assert_eq!(
        column(&result["fits"], "verdict"),
        json!(["refit", "keep", "keep"])
    );
    assert_eq!(
        [
            &result["calibration"]["causal"]["image"],
            &result["calibration"]["bidirectional"]["choice"]
        ],
        [1.0; 2]
    );
}
