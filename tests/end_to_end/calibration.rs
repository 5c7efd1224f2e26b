//! Reads, fits and scores, against scipy.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn temperatures_intervals_and_scores_match_scipy() {
    let (scratch, reads, want) =
        (Scratch::new(), fixture("reads.jsonl"), read_json(&fixture("reads-reference.json")));
    let calibration = scratch.path("calibration.json");
    let fits = run(&["calibrate", "--reads", &reads, "--out", &calibration])["fits"].take();
    assert_eq!(fits.as_array().unwrap().len(), 3);
    for fit in fits.as_array().unwrap() {
        let kind = fit["type"].as_str().unwrap();
        let temperature = want["temperatures"][kind].as_f64().unwrap();
        assert_close(&[fit["temperature"].as_f64().unwrap()], &[temperature], 1e-5, kind);
        // The two bootstraps draw different rows.
        assert_close(
            &numbers(&fit["interval"]),
            &numbers(&want["intervals"][kind]),
            0.06 * temperature,
            kind,
        );
    }

    let scores = run(&["eval", "--reads", &reads, "--calibration", &calibration]);
    for part in ["/overall", "/by_type/choice", "/by_type/noul", "/by_type/score"] {
        let values = |report: &Value| {
            ["count", "accuracy", "nll", "brier", "ece"]
                .map(|key| report.pointer(part).unwrap()[key].as_f64().unwrap())
        };
        assert_close(&values(&scores), &values(&want), 1e-5, part);
    }
}

/// The fixture's reads, each passed through `change`, which may drop it.
fn changed_reads(scratch: &Scratch, change: impl Fn(usize, Value) -> Option<Value>) -> String {
    let text = fs::read_to_string(fixture("reads.jsonl")).unwrap();
    let mut lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let mut header = lines.next().unwrap();
    let reads: Vec<Value> = lines.enumerate().filter_map(|(index, read)| change(index, read)).collect();
    header["count"] = json!(reads.len());
    scratch.write(
        "reads.jsonl",
        String::from_iter([header].iter().chain(&reads).map(|line| format!("{line}\n"))),
    )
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
        &mut fulmen(&["calibrate", "--reads", &reads, "--calibration", &shipped, "--out", &out]),
        "",
    );
    assert!(
        notices.contains("no better than chance") && notices.contains("5 questions are too few"),
        "{notices}"
    );
    let fitted = read_json(&out);
    assert_eq!(
        [&fitted["causal"]["noul"], &fitted["causal"]["score"], &fitted["bidirectional"]["choice"]],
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
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines[0]["made_from"]["data_sha256"], fulmen_formats::sha256(fs::read(&data).unwrap()));
    assert_eq!(Vec::from_iter(lines[1..].iter().map(|read| &read["gold"])), [2, 1, 0, 0]);
    let stored = Vec::from_iter(lines[1..].iter().flat_map(|read| numbers(&read["logits"])));
    assert_close(&stored, &reference_logits("qwen3_5", "logits"), 1e-4, "stored logits");
    assert_eq!(run(&["eval", "--reads", &reads]), run(&["eval", "--model", &model, "--data", &data]));
}
