//! `calibrate --per-question` and `--automate` on files of reads, and `eval` under their results.

use super::*;

const OPTIONS: [&str; 3] = ["a", "b", "c"];

/// A choice among `options` for the question `team`.
fn team_read(index: usize, options: &[&str], logits: &[f64], gold: usize) -> Value {
    json!({
        "id": format!("row-{index}"), "question": "team", "type": "choice",
        "attention_mode": "causal", "options": options, "logits": logits, "gold": gold,
    })
}

pub fn write_reads(scratch: &Scratch, name: &str, reads: Vec<Value>) -> String {
    let header = json!({
        "format": "fulmen-reads", "version": 1, "model": "simulated", "made_from": {},
        "count": reads.len(),
    });
    scratch.write(name, to_jsonl([header].into_iter().chain(reads)))
}

/// The oracle's question whose class shares have drifted, with scipy's fits of it.
fn drifted_case() -> Value {
    read_json(&fixture("calibration/questions.json"))["fits"][0].take()
}

fn first_maximum(values: &[f64]) -> usize {
    let largest = values.iter().copied().fold(f64::MIN, f64::max);
    values.iter().position(|&value| value == largest).unwrap()
}

/// The reads of [`drifted_case`]. Every other one lists its options backwards.
pub fn write_drifted_reads(scratch: &Scratch) -> String {
    let case = drifted_case();
    let mut reads = Vec::new();
    for (index, logits) in case["logits"].as_array().unwrap().iter().enumerate() {
        let mut options = OPTIONS;
        let mut logits = numbers(logits);
        let mut targets = numbers(&case["targets"][index]);
        if index % 2 == 1 {
            options.reverse();
            logits.reverse();
            targets.reverse();
        }
        reads.push(team_read(index, &options, &logits, first_maximum(&targets)));
    }
    write_reads(scratch, "drifted.jsonl", reads)
}

/// `count` reads of which half are sure and half are guesses. Half of the guesses are wrong, and so
/// is each sure answer whose index `is_wrong` accepts.
pub fn half_sure_reads(count: usize, is_wrong: fn(usize) -> bool) -> Vec<Value> {
    let read = |index: usize| {
        let is_sure = index % 8 < 4;
        let answer = index % 2;
        let mut logits = [0.0; 2];
        logits[answer] = if is_sure { 6.0 } else { 0.2 };
        let is_mistake = if is_sure {
            is_wrong(index)
        } else {
            index % 4 < 2
        };
        let gold = if is_mistake { 1 - answer } else { answer };
        team_read(index, &OPTIONS[..2], &logits, gold)
    };
    (0..count).map(read).collect()
}

#[test]
fn a_fit_by_question_is_scipys_and_eval_scores_its_answers() {
    let scratch = Scratch::new();
    let reads = write_drifted_reads(&scratch);
    let out = scratch.path("calibration.json");
    let page = scratch.path("page.html");
    let mut command = fulmen(&["calibrate", "--reads", &reads, "--per-question"]);
    json_output(command.args(["--out", &out, "--report", &page]));
    assert_mentions(&fs::read_to_string(&page).unwrap(), "Recurring questions");

    let case = drifted_case();
    let want = &case["optima"][2];
    let stored = read_json(&out);
    assert_eq!(stored["version"], 2);
    let own = &stored["causal"]["questions"][0];
    assert_number_close(&own["temperature"], &want["temperature"], 1e-4, "T");
    let biases = OPTIONS.map(|option| own["biases"][option].as_f64().unwrap());
    assert_close(&biases, &numbers(&want["biases"]), 1e-4, "biases");

    let temperature = want["temperature"].as_f64().unwrap();
    let mut right = 0.0;
    let mut answered_a = 0.0;
    let mut labelled_a = 0.0;
    for (index, logits) in case["logits"].as_array().unwrap().iter().enumerate() {
        let pairs = numbers(logits).into_iter().zip(numbers(&want["biases"]));
        let scaled = Vec::from_iter(pairs.map(|(logit, bias)| logit / temperature + bias));
        let targets = numbers(&case["targets"][index]);
        right += targets[first_maximum(&scaled)];
        answered_a += f64::from(first_maximum(&scaled) == 0);
        labelled_a += targets[0];
    }
    let scores = run(&[
        "eval",
        "--reads",
        &reads,
        "--calibration",
        &out,
        "--report",
        &page,
    ]);
    let question = &scores["by_question"][0];
    let got = json!([
        question["accuracy"],
        question["shares"][0]["predicted"],
        question["shares"][0]["true"],
        scores["overall"]["commonest_accuracy"],
    ]);
    let want = [right, answered_a, labelled_a, labelled_a].map(|count| count / 200.0);
    assert_close(&numbers(&got), &want, 1e-9, "scores");
}

#[test]
fn without_the_flag_a_fit_by_question_is_only_advice_and_the_file_is_version_1() {
    let scratch = Scratch::new();
    let reads = write_drifted_reads(&scratch);
    let out = scratch.path("calibration.json");
    let (_, notices) = result_of(
        &mut fulmen(&["calibrate", "--reads", &reads, "--out", &out]),
        "",
    );
    assert_mentions(&notices, "--per-question would help question \"team\"");
    let stored = read_json(&out);
    assert_eq!(stored["version"], 1);
    assert!(stored["causal"].get("questions").is_none());
}

#[test]
fn a_refit_of_the_type_that_harms_one_question_is_named() {
    let scratch = Scratch::new();
    // `team` is right in 60% of its sure answers, and the rarer `desk` in all but two.
    let read = |index: usize| {
        let is_team = index < 400;
        let is_wrong = if is_team {
            index % 5 < 2
        } else {
            index % 50 == 7
        };
        let mut read = team_read(index, &OPTIONS[..2], &[4.0, 0.0], usize::from(is_wrong));
        read["question"] = json!(if is_team { "team" } else { "desk" });
        read
    };
    let reads = write_reads(&scratch, "reads.jsonl", (0..500).map(read).collect());
    let (result, notices) = result_of(&mut fulmen(&["calibrate", "--reads", &reads]), "");
    assert_mentions(&notices, "worse than the old one for question \"desk\"");
    assert_eq!(
        column(&result["questions"], "harmed_by_type"),
        json!([false, true])
    );
}

#[test]
fn questions_that_do_not_recur_share_one_commonest_answer() {
    let scratch = Scratch::new();
    let read = |index: usize| {
        let own_option = format!("option {index}");
        team_read(
            index,
            &["a", &own_option],
            &[1.0, 0.0],
            usize::from(index >= 10),
        )
    };
    let reads = write_reads(&scratch, "reads.jsonl", (0..40).map(read).collect());
    let scores = run(&["eval", "--reads", &reads]);
    assert_eq!(scores["by_question"], json!([]));
    assert_eq!(scores["by_type"]["choice"]["commonest_accuracy"], 0.75);
}

#[test]
fn eval_checks_a_threshold_on_new_rows_and_a_refit_withdraws_it() {
    let scratch = Scratch::new();
    let reads = write_reads(
        &scratch,
        "reads.jsonl",
        half_sure_reads(400, |index| index == 0),
    );
    let out = scratch.path("calibration.json");
    let page = scratch.path("page.html");
    let mut command = fulmen(&["calibrate", "--reads", &reads, "--automate", "0.95"]);
    let result = json_output(command.args(["--out", &out, "--report", &page]));
    let test = &result["thresholds"][0];
    assert_eq!(test["question"], "team");
    assert_eq!(test["coverage"], 0.5);
    // scipy.stats.beta.ppf(0.05, 199, 2)
    assert_number_close(&test["accuracy_low"], &json!(0.976502), 1e-6, "bound");
    assert_mentions(
        &fs::read_to_string(&page).unwrap(),
        "Accuracy against coverage",
    );

    let scores = run(&[
        "eval",
        "--reads",
        &reads,
        "--calibration",
        &out,
        "--report",
        &page,
    ]);
    assert_eq!(scores["thresholds"][0]["broken"], false);
    assert_eq!(scores["board"]["tested_coverage"], 0.5);

    let drifted = half_sure_reads(400, |index| index.is_multiple_of(5));
    let drifted = write_reads(&scratch, "drifted.jsonl", drifted);
    let under_promise = ["--reads", &drifted, "--calibration", &out];
    assert_fails(
        fulmen(&["eval"]).args(under_promise),
        &["less accurate than promised", "team"],
    );

    let (refit, notices) = result_of(fulmen(&["calibrate"]).args(under_promise), "");
    assert_mentions(&notices, "automate nothing");
    let promise = &refit["calibration"]["causal"]["thresholds"][0];
    assert_eq!(promise.get("threshold"), Some(&Value::Null));
}

#[test]
fn a_group_counts_once_and_too_few_rows_give_no_threshold() {
    let scratch = Scratch::new();
    let read = |index: usize| {
        let mut read = team_read(index, &OPTIONS[..2], &[6.0, 0.0], 0);
        read["group"] = json!(format!("group-{}", index / 10));
        read
    };
    let reads = write_reads(&scratch, "reads.jsonl", (0..300).map(read).collect());
    let result = run(&["calibrate", "--reads", &reads, "--automate", "0.95"]);
    let test = &result["thresholds"][0];
    assert_eq!(test["count"], 30);
    assert_eq!(test.get("threshold"), Some(&Value::Null));
    assert_eq!(test["rows_needed"], 59);
}

#[test]
fn no_row_both_fits_a_bias_and_tests_a_threshold() {
    let scratch = Scratch::new();
    let reads = write_drifted_reads(&scratch);
    let biased = scratch.path("biased.json");
    run(&[
        "calibrate",
        "--reads",
        &reads,
        "--per-question",
        "--out",
        &biased,
    ]);

    // In the second case, the biases have been fitted on all of the rows before.
    for flags in [&["--per-question"][..], &["--calibration", &biased]] {
        let mut command = fulmen(&["calibrate", "--reads", &reads, "--automate", "0.8"]);
        let result = json_output(command.args(flags));
        let fit = &result["questions"][0];
        assert_ne!(fit["biases"], json!({}));
        let fitted = fit["count"].as_u64().unwrap();
        let tested = result["thresholds"][0]["count"].as_u64().unwrap();
        assert_eq!(fitted + tested, 200);
        assert!((70..130).contains(&tested), "{tested}");
    }
}

#[test]
fn questions_that_share_only_their_position_get_no_biases() {
    let scratch = Scratch::new();
    let named = fs::read_to_string(write_drifted_reads(&scratch)).unwrap();
    let reads = scratch.write("unnamed.jsonl", named.replace("team", "questions[0]"));
    let result = run(&["calibrate", "--reads", &reads, "--per-question"]);
    assert_eq!(result["questions"], json!([]));
}

#[test]
fn rows_that_are_too_few_for_a_threshold_do_not_cost_a_question_its_biases() {
    let scratch = Scratch::new();
    let reads = write_drifted_reads(&scratch);
    let biased = scratch.path("biased.json");
    run(&[
        "calibrate",
        "--reads",
        &reads,
        "--per-question",
        "--out",
        &biased,
    ]);
    // This accuracy takes 299 answers, and half of the rows give about 100.
    let mut command = fulmen(&["calibrate", "--reads", &reads, "--automate", "0.99"]);
    let result = json_output(command.args(["--calibration", &biased]));
    let kept = &result["calibration"]["causal"]["questions"];
    assert_eq!(*kept, read_json(&biased)["causal"]["questions"]);
    assert_eq!(result["thresholds"][0].get("threshold"), Some(&Value::Null));
}

#[test]
fn a_types_threshold_is_withdrawn_when_a_question_leaves_its_type() {
    let scratch = Scratch::new();
    let reads = write_drifted_reads(&scratch);
    let shared = scratch.path("shared.json");
    run(&["calibrate", "--reads", &reads, "--out", &shared]);
    scratch.edit("shared.json", |calibration| {
        calibration["version"] = json!(2);
        calibration["causal"]["thresholds"] = json!([{
            "scope": {"type": "choice"}, "attention_mode": "causal", "accuracy": 0.9,
            "threshold": 0.8, "tested_with": [calibration["causal"]["choice"]],
        }]);
    });
    for (flags, threshold) in [(&[][..], json!(0.8)), (&["--per-question"], Value::Null)] {
        let mut command = fulmen(&["calibrate", "--reads", &reads, "--calibration", &shared]);
        let result = json_output(command.args(flags));
        let promise = &result["calibration"]["causal"]["thresholds"][0];
        assert_eq!(promise.get("threshold"), Some(&threshold), "{flags:?}");
    }
}
