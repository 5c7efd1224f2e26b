//! The files of JevBench and of the Decision Index are scored by those boards' own rules.

use super::*;

/// The command `name` on these items and results.
fn on_results(scratch: &Scratch, name: &str, items: Vec<Value>, results: Vec<Value>) -> Command {
    let mut command = fulmen(&[name]);
    command.args(["--data", &scratch.write("items.jsonl", to_jsonl(items))]);
    command.args([
        "--reads",
        &scratch.write("results.jsonl", to_jsonl(results)),
    ]);
    command
}

/// A row of the Decision Index whose `expected` is `a`, with its result.
fn index_case(id: usize, scoring: &Value, probabilities: [f64; 3]) -> (Value, Value) {
    let [a, b, c] = probabilities;
    let row = json!({
        "state": id,
        "questions": {"q": {"criteria": {"a": null, "b": null, "c": null}}},
        "expected": {"q": "a"},
        "scoring": scoring,
        "_evaluation": {"run_id": id},
    });
    let answers = json!({"q": {"probabilities": {"a": a, "b": b, "c": c}}});
    (
        row,
        json!({"run_id": id, "status": "ok", "response": {"answers": answers}}),
    )
}

#[test]
fn ranking_rows_are_left_out_and_any_accepted_answer_is_right() {
    let scorings = [
        json!({"type": "retrieval_ranking"}),
        json!({"type": "chess_reference_value", "accepted": ["a", "b"]}),
        json!({"type": "routing_outcome", "accepted": {"q": ["a", "b"]}}),
    ];
    let cases = scorings.iter().enumerate();
    let (rows, results) = cases
        .map(|(id, scoring)| index_case(id, scoring, [0.3, 0.65, 0.05]))
        .unzip();
    let scratch = Scratch::new();
    let (scores, notices) = result_of(&mut on_results(&scratch, "eval", rows, results), "");

    assert_mentions(
        &notices,
        "1 questions that have no label, or that the Decision Index scores",
    );
    let overall = &scores["overall"];
    assert_eq!(overall["count"], 2);
    // The accepted options have 0.95 together, and the other one has 0.05.
    let found = numbers(&json!([
        overall["accuracy"],
        overall["nll"],
        overall["brier"]
    ]));
    assert_close(&found, &[1.0, -0.95f64.ln(), 0.005], 1e-9, "scores");
    assert_eq!(scores["confusion"]["choice"], json!({"b": {"b": 2}}));
}

#[test]
fn accepted_answers_do_not_bias_a_fit() {
    // The accepted options have 0.75 in every row, and are right in three rows of four.
    let (rows, results) = (0..200)
        .map(|id| {
            let accepted = if id % 4 == 0 {
                vec!["c"]
            } else {
                vec!["a", "b"]
            };
            index_case(id, &json!({"accepted": accepted}), [0.15, 0.6, 0.25])
        })
        .unzip();
    let scratch = Scratch::new();
    let mut command = on_results(&scratch, "calibrate", rows, results);
    let result = json_output(command.args(["--applied", "1"]));
    assert_close(&fitted_temperatures(&result), &[1.0], 1e-4, "calibrated");
}

fn jevbench_item(id: usize, question: Value, labels: [&str; 2]) -> Value {
    json!({"id": id, "state": id, "question": question, "labels": labels, "expected": labels[0]})
}

fn choice_items() -> Vec<Value> {
    let item = |id| jevbench_item(id, json!({"type": "choice"}), ["farmer", "walker"]);
    (0..4).map(item).collect()
}

#[test]
fn refused_items_count_as_wrong_and_stay_so_in_stored_reads() {
    let results = (0..4).map(|id| match id {
        0 | 1 => json!({"task_id": id, "status": "ok", "probs": {"farmer": 0.9, "walker": 0.1}}),
        _ => json!({"task_id": id, "status": "failed", "probs": null}),
    });
    let scratch = Scratch::new();
    let reads = scratch.path("reads.jsonl");
    let mut command = on_results(&scratch, "read", choice_items(), results.collect());
    json_output(command.args(["--out", &reads]));

    let scores = run(&[
        "eval",
        "--reads",
        &reads,
        "--report",
        &scratch.path("page.html"),
    ]);
    let found = numbers(&json!([
        scores["overall"]["accuracy"],
        scores["overall"]["nll"],
        scores["board"]["intelligence"],
        scores["board"]["calibration"],
    ]));
    // Two of four is chance. The two answers have an ECE of 0.1.
    assert_close(&found, &[0.5, -0.9f64.ln(), 0.0, 80.0], 1e-9, "scores");
}

#[test]
fn a_jevbench_tie_goes_to_the_smallest_label() {
    let item = jevbench_item(0, json!({"type": "noul"}), ["no", "yes"]);
    let result = json!({"task_id": 0, "status": "ok", "probs": {"yes": 0.5, "no": 0.5}});
    let scratch = Scratch::new();
    let scores = json_output(&mut on_results(&scratch, "eval", vec![item], vec![result]));
    assert_eq!(scores["overall"]["accuracy"], 1.0);
}

#[test]
fn results_without_probabilities_say_so() {
    let result = json!({"task_id": 0, "status": "ok", "probs": null, "predicted": "farmer"});
    let scratch = Scratch::new();
    let mut command = on_results(&scratch, "eval", choice_items(), vec![result]);
    assert_fails(&mut command, &["no probabilities"]);
}
