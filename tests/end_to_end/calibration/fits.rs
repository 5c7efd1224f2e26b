//! `calibrate`: temperatures against scipy's, and which fits change the calibration.
//!
//! Each fit has a *verdict*: `refit` if the reads are evidence against the shipped temperature, and
//! otherwise `keep`. The fixture's reads were simulated with the true temperatures 2.0 for choice,
//! 0.6 for noul and 1.0 for score.

use super::*;

#[test]
fn temperatures_intervals_and_scores_match_scipy() {
    let scratch = Scratch::new();
    let reads = fixture("reads.jsonl");
    let want = read_json(&fixture("reads-reference.json"));
    let calibration = scratch.path("calibration.json");
    let result = json_output(fulmen(&["calibrate", "--reads", &reads]).args([
        "--always-refit",
        "--out",
        &calibration,
    ]));
    let fits = result["fits"].as_array().unwrap();
    assert_eq!(fits.len(), 3);
    for fit in fits {
        let question_type = fit["type"].as_str().unwrap();
        let temperature = &want["temperatures"][question_type];
        assert_number_close(&fit["temperature"], temperature, 1e-5, question_type);
        // The tolerance is wide because the two bootstraps draw different rows.
        assert_close(
            &numbers(&fit["interval"]),
            &numbers(&want["intervals"][question_type]),
            0.06 * temperature.as_f64().unwrap(),
            question_type,
        );
    }

    let scores = run(&["eval", "--reads", &reads, "--calibration", &calibration]);
    for slice in [
        "/overall",
        "/by_type/choice",
        "/by_type/noul",
        "/by_type/score",
    ] {
        for metric in ["count", "accuracy", "nll", "brier", "ece"] {
            let pointer = format!("{slice}/{metric}");
            assert_number_close(
                scores.pointer(&pointer).unwrap(),
                want.pointer(&pointer).unwrap(),
                1e-5,
                &pointer,
            );
        }
    }
}

#[test]
fn a_type_that_cannot_be_fitted_keeps_its_temperature_and_says_why() {
    let scratch = Scratch::new();
    // Every noul answer is wrong. The score reads start at index 200, so only five are left.
    let reads = write_edited_reads(&scratch, |index, mut read| {
        if read["type"] == "noul" {
            read["logits"] = json!([1.0, 0.0]);
            read["gold"] = json!(1);
        }
        (index < 205).then_some(read)
    });
    let shipped = repository("calibration/h2o-lightning-4b.json");
    let out = scratch.path("calibration.json");
    let mut command = fulmen(&["calibrate", "--reads", &reads]);
    command.args(["--calibration", &shipped, "--out", &out]);
    let (_, notices) = result_of(&mut command, "");

    assert_mentions(&notices, "no better than chance");
    assert_mentions(&notices, "5 questions are too few");
    let written = read_json(&out);
    // These three are the shipped values. Only the causal choice temperature was refitted.
    assert_eq!(written["causal"]["noul"], 0.8);
    assert_eq!(written["causal"]["score"], 0.65);
    assert_eq!(written["bidirectional"]["choice"], 0.75);
    assert!(written["causal"]["choice"].as_f64().unwrap() > 1.0);
}

#[test]
fn too_few_reads_for_any_fit_are_an_error() {
    let scratch = Scratch::new();
    let reads = write_first_reads(&scratch, 5);
    assert_fails(
        &mut fulmen(&["calibrate", "--reads", &reads]),
        &["no temperature could be fitted", "too few"],
    );
}

/// A logit line is another tool's form of a read: a question's logits with its right answer. In
/// this fixture, a score has a `[no, yes]` pair of logits for each level.
#[test]
fn logit_lines_of_levels_and_of_many_options_match_scipy() {
    let logit_lines = fixture("calibration/records.jsonl");
    let result = run(&["calibrate", "--reads", &logit_lines]);
    let reference = read_json(&fixture("calibration/reference.json"));
    let want = &reference["record_temperatures"];
    assert_close(
        &fitted_temperatures(&result),
        &numbers(&json!([want["choice"], want["score"]])),
        1e-5,
        "logit lines",
    );
}

/// Calibrates the fixture's reads against shipped temperatures of which only choice's is wrong.
/// Returns the command's result, and the causal values in the file that it wrote.
fn calibrate_against_shipped(flags: &[&str]) -> (Value, Value) {
    let scratch = Scratch::new();
    let shipped = json!({"choice": 0.7, "noul": 0.6, "score": 1});
    let shipped = write_calibration(&scratch, "shipped.json", shipped);
    let out = scratch.path("out.json");
    let result = json_output(
        fulmen(&["calibrate", "--reads", &fixture("reads.jsonl")])
            .args(["--calibration", &shipped, "--out", &out])
            .args(flags),
    );
    (result, read_json(&out)["causal"].take())
}

#[test]
fn by_default_only_a_refit_changes_the_calibration() {
    let (result, written) = calibrate_against_shipped(&[]);
    assert_eq!(
        column(&result["fits"], "verdict"),
        json!(["refit", "keep", "keep"])
    );
    let choice = &result["fits"][0];
    assert_eq!(
        written,
        json!({"choice": choice["temperature"], "noul": 0.6, "score": 1.0, "noul_floor": 0.0})
    );

    // `out_of_fold` has cross-validated scores, in which no read is scored at a temperature that
    // was fitted on it. Those are worse than the in-sample scores.
    let in_sample_nll = choice["nll_after"].as_f64().unwrap();
    let held_out_nll = choice["out_of_fold"]["refit"]["nll"].as_f64().unwrap();
    let shipped_nll = choice["out_of_fold"]["shipped"]["nll"].as_f64().unwrap();
    assert!(in_sample_nll < held_out_nll, "{choice}");
    assert!(held_out_nll < shipped_nll, "{choice}");
}

/// A *policy* is a way to choose the values that `calibrate` writes. `calibrated` takes the fitted
/// temperatures, `floor` adds a yes/no floor of 0.801, and `board` searches for the values that
/// score best on the JevBench leaderboard.
///
/// `intelligence` is that leaderboard's accuracy beyond chance. JevBench counts every yes/no answer
/// between 0.2 and 0.8 as wrong. The floor moves all answers out of that range, so the unsure
/// answers that lean the right way start to count.
#[test]
fn the_floor_and_board_policies_score_higher_and_are_written_on_request() {
    let (result, _) = calibrate_against_shipped(&[]);
    let policies = &result["policies"];
    assert_eq!(
        column(policies, "policy"),
        json!(["shipped", "calibrated", "floor", "board"])
    );
    let intelligence = numbers(&column(policies, "intelligence"));
    let [_, calibrated, floor, board] = intelligence[..] else {
        panic!("expected four policies: {policies}");
    };
    assert!(calibrated < floor, "{intelligence:?}");
    assert!(calibrated < board, "{intelligence:?}");

    let (_, written) = calibrate_against_shipped(&["--policy", "floor"]);
    assert_eq!(written["noul_floor"], 0.801);
    let (_, written) = calibrate_against_shipped(&["--policy", "board"]);
    // The fourth policy is `board`.
    assert_eq!(written, policies[3]["temperatures"]["causal"]);
}

#[test]
fn attention_modes_and_images_have_temperatures_of_their_own() {
    let scratch = Scratch::new();
    // The choice reads become reads of images, and the noul reads become bidirectional.
    let reads = write_edited_reads(&scratch, |_, mut read| {
        read["image"] = json!(read["type"] == "choice");
        if read["type"] == "noul" {
            read["attention_mode"] = json!("bidirectional");
        }
        Some(read)
    });
    let result = run(&["calibrate", "--reads", &reads, "--always-refit"]);
    assert_eq!(
        column(&result["fits"], "type"),
        json!(["score", "image", "noul"])
    );
    assert_eq!(column(&result["findings"], "kind"), json!(["mixed_modes"]));

    let causal = &result["calibration"]["causal"];
    let bidirectional = &result["calibration"]["bidirectional"];
    let fitted = json!([causal["image"], bidirectional["noul"], causal["score"]]);
    assert_close(&numbers(&fitted), &scipy_temperatures(), 1e-5, "fitted");
    // No reads are left for these three, so they keep the default temperature.
    assert_eq!(causal["choice"], 1.0);
    assert_eq!(causal["noul"], 1.0);
    assert_eq!(bidirectional["score"], 1.0);
}

/// Images and bidirectional reads fall back to the causal temperature while they have none of
/// their own. A verdict to keep theirs must hold when that causal temperature is refitted.
#[test]
fn a_kept_temperature_stays_when_its_fallback_is_refitted() {
    let scratch = Scratch::new();
    let reads = write_edited_reads(&scratch, |index, mut read| {
        // Reads 0 to 99 need a temperature of 2, and reads 200 to 299 are right at the default of
        // 1.
        let (attention_mode, is_image) = match index {
            0..100 => ("causal", false),
            100..200 => return None,
            200..250 => ("bidirectional", false),
            _ => ("causal", true),
        };
        read["type"] = json!("choice");
        read["image"] = json!(is_image);
        read["attention_mode"] = json!(attention_mode);
        Some(read)
    });
    let result = run(&["calibrate", "--reads", &reads]);
    assert_eq!(
        column(&result["fits"], "verdict"),
        json!(["refit", "keep", "keep"])
    );
    assert_eq!(result["calibration"]["causal"]["image"], 1.0);
    assert_eq!(result["calibration"]["bidirectional"]["choice"], 1.0);
}
