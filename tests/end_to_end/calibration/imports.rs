//! Reads imported from other tools' result files, and the checks on imported data.
//!
//! A benchmark keeps its labelled rows, which JevBench calls *items*, apart from its *results*,
//! which are the probabilities that a server answered. `--applied` names the temperatures that the
//! server used, so that Fulmen can recover the raw logits, which are those at temperature 1.

use super::answered_question::{APPLIED_TEMPERATURES, AnsweredQuestion, answered_questions};
use super::*;

/// [`APPLIED_TEMPERATURES`] as a value of `--applied`.
const APPLIED_FLAG: &str = "choice=0.75,noul=0.8,score=0.65";

/// JevBench's items in two files of 150, and its results for all of them in reverse order.
struct JevBenchFiles {
    scratch: Scratch,
    easy_items: String,
    hard_items: String,
    results: String,
}

impl JevBenchFiles {
    fn new() -> Self {
        let scratch = Scratch::new();
        let questions = answered_questions();
        let items: Vec<Value> = questions
            .iter()
            .map(AnsweredQuestion::jevbench_item)
            .collect();
        let results = questions
            .iter()
            .rev()
            .map(AnsweredQuestion::jevbench_result);
        Self {
            easy_items: scratch.write("easy.jsonl", to_jsonl(items[..150].to_vec())),
            hard_items: scratch.write("hard.jsonl", to_jsonl(items[150..].to_vec())),
            results: scratch.write("results.jsonl", to_jsonl(results)),
            scratch,
        }
    }

    /// A command that gets the results and both files of items.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = fulmen(arguments);
        command.args(["--reads", &self.results]);
        command.args(["--data", &self.easy_items, &self.hard_items]);
        command
    }
}

#[test]
fn jevbench_results_are_joined_to_their_items_and_the_applied_temperature_is_undone() {
    let files = JevBenchFiles::new();
    let published = repository("calibration/h2o-lightning-4b.json");
    for applied in [APPLIED_FLAG, &published] {
        let result = json_output(&mut files.command(&["calibrate", "--applied", applied]));
        assert_close(
            &fitted_temperatures(&result),
            &scipy_temperatures(),
            1e-5,
            applied,
        );
        assert_eq!(
            column(&result["fits"], "previous"),
            json!(APPLIED_TEMPERATURES)
        );
        assert_eq!(result["findings"], json!([]));
    }
}

#[test]
fn without_the_applied_temperature_a_fit_is_only_a_factor_and_cannot_be_saved() {
    let files = JevBenchFiles::new();
    let (result, notices) = result_of(&mut files.command(&["calibrate"]), "");
    let factors: Vec<f64> = scipy_temperatures()
        .iter()
        .zip(APPLIED_TEMPERATURES)
        .map(|(best, applied)| best / applied)
        .collect();
    assert_close(&fitted_temperatures(&result), &factors, 1e-5, "factors");
    assert_mentions(&notices, "a factor on those");

    let out = files.scratch.path("c.json");
    assert_fails(
        &mut files.command(&["calibrate", "--out", &out]),
        &["--applied"],
    );
}

/// A tier is an item's difficulty. JevBench gives it only in the file's name, such as `easy.jsonl`.
#[test]
fn jevbench_results_convert_to_reads_with_the_tier_of_their_file() {
    let files = JevBenchFiles::new();
    let reads = files.scratch.path("reads.jsonl");
    json_output(&mut files.command(&["read", "--out", &reads]));

    let lines = read_jsonl(&reads);
    // `lines[0]` is the header. The 300 reads follow in the items' order, and not the results'.
    assert_eq!(lines[1]["tier"], "easy");
    assert_eq!(lines[300]["tier"], "hard");
    let result = run(&["calibrate", "--reads", &reads, "--applied", APPLIED_FLAG]);
    assert_close(
        &fitted_temperatures(&result),
        &scipy_temperatures(),
        1e-5,
        "stored",
    );
}

#[test]
fn jevbench_results_without_all_their_items_are_refused() {
    let files = JevBenchFiles::new();
    let mut command = fulmen(&["eval", "--reads", &files.results]);
    assert_fails(&mut command, &["--data"]);
    // The results are in reverse order, so the first 150 are those of the missing hard items.
    command.args(["--data", &files.easy_items]);
    assert_fails(&mut command, &["lines 1-150: no item has its id"]);
}

#[test]
fn an_applied_temperature_is_refused_for_raw_logits() {
    assert_fails(
        &mut fulmen(&["eval", "--reads", &fixture("reads.jsonl"), "--applied", "2"]),
        &["hold no temperature"],
    );
}

/// The `calibrate` command on the Decision Index's rows and results for the choice and noul
/// questions. The results start with a failed attempt at the first question, so that question `i`
/// is at index `i + 1` of the list that `edit` gets.
fn calibrate_decision_index(scratch: &Scratch, edit: impl FnOnce(&mut [Value])) -> Command {
    let mut rows = Vec::new();
    let mut results = vec![json!({"run_id": "item-0", "status": "error"})];
    // The first 200 questions are the choice and noul questions.
    for answered in &answered_questions()[..200] {
        rows.push(json!({
            "state": answered.id,
            "questions": {"q": answered.question},
            "expected": {"q": answered.expected()},
            "_evaluation": {"run_id": answered.id},
        }));
        results
            .push(json!({"run_id": answered.id, "status": "ok", "response": answered.response()}));
    }
    edit(&mut results);

    let mut command = fulmen(&["calibrate", "--applied", APPLIED_FLAG]);
    command.args(["--data", &scratch.write("rows.jsonl", to_jsonl(rows))]);
    command.args([
        "--reads",
        &scratch.write("results.jsonl", to_jsonl(results)),
    ]);
    command
}

#[test]
fn decision_index_results_keep_the_last_answer_to_each_question() {
    let scratch = Scratch::new();
    let result = json_output(&mut calibrate_decision_index(&scratch, |_| {}));
    assert_close(
        &fitted_temperatures(&result),
        &scipy_temperatures()[..2],
        1e-5,
        "the Decision Index",
    );
}

#[test]
fn averaged_and_unsupported_decision_index_results_are_left_out_with_notices() {
    let scratch = Scratch::new();
    let mut command = calibrate_decision_index(&scratch, |results| {
        // A response has two ways to say that an answer is the mean of two reads: `orders` counts
        // the orders in which the options were listed, and `passes_per_decision` counts the reads.
        results[2]["response"]["answers"]["q"]["orders"] = json!(2);
        results[3]["response"]["effort_used"] = json!({"passes_per_decision": 2});
        results[4] = json!({"run_id": "item-3", "status": "unsupported"});
    });
    let (result, notices) = result_of(&mut command, "");
    // Of the 100 choice questions, two are averaged and one has no answer.
    assert_eq!(result["fits"][0]["count"], 97);
    assert_eq!(result["fits"][0]["left_out"], 3);
    assert_mentions(&notices, "2 answers are means");
    assert_mentions(&notices, "1 results are \"unsupported\"");
    assert_mentions(&notices, "1 lines repeat an id");
}

#[test]
fn no_temperature_is_fitted_on_averaged_results_alone() {
    let scratch = Scratch::new();
    let mut command = calibrate_decision_index(&scratch, |results| {
        for result in results.iter_mut() {
            result["response"]["effort_used"] = json!({"passes_per_decision": 2});
        }
    });
    assert_fails(&mut command, &["answers are means", "too few"]);
}

#[test]
fn decision_index_results_of_several_models_are_refused() {
    let scratch = Scratch::new();
    let mut command = calibrate_decision_index(&scratch, |results| {
        results[5]["response"]["model"] = json!("other");
    });
    assert_fails(&mut command, &["several models"]);
}

/// Raises the likelier side of an unsure yes/no answer to 0.801, as a server with that floor does.
/// Returns whether the answer changed.
fn apply_floor(answered: &mut AnsweredQuestion) -> bool {
    let yes = answered.probabilities[0];
    if answered.question["type"] != "noul" || !(0.199..0.801).contains(&yes) {
        return false;
    }
    answered.probabilities = if yes >= 0.5 {
        vec![0.801, 0.199]
    } else {
        vec![0.199, 0.801]
    };
    true
}

/// Whether rounding has left too little for a fit: either a single option has all the probability,
/// or the right option has none.
fn is_saturated(answered: &AnsweredQuestion) -> bool {
    let nonzero = answered.probabilities.iter().filter(|&&p| p > 0.0).count();
    nonzero == 1 || answered.probabilities[answered.gold] == 0.0
}

#[test]
fn floored_and_rounded_answers_are_found_and_do_not_bias_the_fit() {
    let scratch = Scratch::new();
    let mut questions = answered_questions();
    let is_floored: Vec<bool> = questions.iter_mut().map(apply_floor).collect();
    let floored = is_floored.iter().filter(|&&floored| floored).count();
    // The choice questions are rounded to three digits.
    for answered in &mut questions[..100] {
        for probability in &mut answered.probabilities {
            *probability = (*probability * 1e3).round() / 1e3;
        }
    }
    let saturated = questions[..100]
        .iter()
        .filter(|answered| is_saturated(answered))
        .count();

    let items = to_jsonl(questions.iter().map(AnsweredQuestion::jevbench_item));
    let results = to_jsonl(questions.iter().map(AnsweredQuestion::jevbench_result));
    let result = json_output(
        fulmen(&["calibrate", "--applied", APPLIED_FLAG])
            .args(["--reads", &scratch.write("results.jsonl", results)])
            .args(["--data", &scratch.write("items.jsonl", items)]),
    );
    assert_eq!(
        column(&result["findings"], "kind"),
        json!(["floored", "saturated", "rounded"])
    );
    assert_eq!(
        column(&result["fits"], "left_out"),
        json!([saturated, floored, 0])
    );
    assert_eq!(result["calibration"]["causal"]["noul_floor"], 0.801);

    let temperatures = fitted_temperatures(&result);
    let unfloored =
        write_edited_reads(&scratch, |index, read| (!is_floored[index]).then_some(read));
    let want = fitted_temperatures(&run(&["calibrate", "--reads", &unfloored]));
    assert_close(
        &temperatures[1..],
        &want[1..],
        1e-5,
        "without the floored reads",
    );
    assert_close(
        &temperatures[..1],
        &scipy_temperatures()[..1],
        0.3,
        "rounded to three digits",
    );
}

/// A logit line is another tool's form of a read: a question's logits or probabilities, with its
/// right answer.
#[test]
fn logit_lines_of_probabilities_read_the_same_as_json_and_as_a_table() {
    let scratch = Scratch::new();
    let mut json_lines = Vec::new();
    // "Export" is a title line above the header, as spreadsheets often have.
    let mut table = String::from("Export\r\nType;Prob:Yes;Prob:No;Gold\r\n");
    // Questions 100 to 199 are the noul questions.
    for noul in &answered_questions()[100..200] {
        let yes = noul.probabilities[0];
        let no = noul.probabilities[1];
        // A JSON line lists "no" first, and the table has decimal commas.
        json_lines.push(json!({"type": "noul", "probs": [no, yes], "gold": 1 - noul.gold}));
        let gold = &noul.options[noul.gold];
        table.push_str(&format!("Noul;{yes};{no};{gold}\r\n").replace('.', ","));
    }
    for text in [to_jsonl(json_lines), table] {
        // The name has no extension, so the format must be detected from the content.
        let path = scratch.write("lines", text);
        let result = run(&["calibrate", "--reads", &path, "--applied", "0.8"]);
        assert_close(
            &fitted_temperatures(&result),
            &scipy_temperatures()[1..2],
            1e-5,
            "logit lines",
        );
    }
}

#[test]
fn training_rows_duplicates_and_contradictions_are_reported() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let training_rows = scratch.write("train.jsonl", learnable_rows(0..8));
    let adapter = scratch.path("adapter");
    json_output(fulmen(&["train", "--model", &model]).args([
        "--data",
        &training_rows,
        "--out",
        &adapter,
    ]));

    // Rows 5 to 7 were trained on. Rows 10 and 11 come again in other casing and spacing, and one
    // of those two has the opposite label.
    let repeated =
        learnable_rows(10..12)
            .replace("it's", "It's ")
            .replacen("\"q\":true", "\"q\":false", 1);
    let rows = scratch.write("rows.jsonl", learnable_rows(5..12) + &repeated);
    let flag_sets: [&[&str]; 2] = [
        &["--model", &adapter],
        &["--model", &model, "--trained-on", &training_rows],
    ];
    for flags in flag_sets {
        let result = json_output(fulmen(&["eval", "--data", &rows]).args(flags));
        assert_eq!(
            column(&result["findings"], "kind"),
            json!(["trained_on", "duplicates", "contradictions"])
        );
        assert_eq!(column(&result["findings"], "count"), json!([3, 2, 1]));
    }
}
