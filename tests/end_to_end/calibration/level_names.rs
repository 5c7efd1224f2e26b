//! A score's levels are stored by their indices, and shown by their names wherever those are known.

use super::pages::{Page, printed, printed_row};
use super::*;

const LEVELS: [&str; 3] = ["can wait", "soon", "at once"];

fn urgency(levels: &[&str]) -> Value {
    json!({"type": "score", "instructions": "How urgent is it?", "criteria": levels})
}

/// A row that asks for the urgency. Its answer is the last level, except in every eighth row.
fn row(id: usize, levels: &[&str]) -> Value {
    let label = if id.is_multiple_of(8) { 0 } else { 2 };
    json!({
        "id": format!("row-{id}"), "state": format!("ticket {id}"),
        "questions": {"urgency": urgency(levels)}, "labels": {"urgency": levels[label]},
    })
}

fn write_rows(scratch: &Scratch, name: &str, ids: std::ops::Range<usize>) -> String {
    scratch.write(name, to_jsonl(ids.map(|id| row(id, &LEVELS))))
}

/// Reads `rows` with the tiny Llama, and then makes every answer the middle level.
fn write_middling_reads(scratch: &Scratch, rows: &str) -> String {
    let reads = format!("{rows}.reads");
    run(&[
        "read",
        "--model",
        &fixture("llama"),
        "--data",
        rows,
        "--out",
        &reads,
    ]);
    let mut lines = read_jsonl(&reads);
    for read in &mut lines[1..] {
        read["logits"] = json!([0.0, 1.0, 0.5]);
    }
    let name = format!("middling-{}.jsonl", scratch.entries().len());
    scratch.write(&name, to_jsonl(lines))
}

#[test]
fn eval_and_calibrate_name_the_levels_of_stored_reads() {
    let scratch = Scratch::new();
    let reads = write_middling_reads(&scratch, &write_rows(&scratch, "rows.jsonl", 0..40));
    let header = &read_jsonl(&reads)[0];
    assert_eq!(header["version"], 1);
    assert_eq!(header["levels"], json!({"urgency": LEVELS}));
    let report = scratch.path("page.html");

    let text = printed(&mut fulmen(&[
        "eval", "--reads", &reads, "--report", &report,
    ]));
    let mistake = ["at once", "soon", "35"];
    assert_eq!(printed_row(&text, "score \"urgency\"")[1..], mistake);
    assert_mentions(&text, "can wait");
    let page = Page::open(&report);
    assert_eq!(page.section("mistakes").row("urgency")[1..], mistake);
    assert_mentions(&page.text(), "at once 0.0% against 87.5%");
    // Programs still get the indices.
    let scores = run(&["eval", "--reads", &reads]);
    assert_eq!(scores["confusion"]["score"]["2"]["1"], 35);
    assert_eq!(scores["by_question"][0]["shares"][2]["option"], "2");

    let out = scratch.path("calibration.json");
    let mut command = fulmen(&["calibrate", "--reads", &reads, "--per-question"]);
    let text = printed(command.args(["--out", &out, "--report", &report]));
    let biases = read_json(&out)["causal"]["questions"][0]["biases"].take();
    let page = Page::open(&report);
    for (index, level) in LEVELS.into_iter().enumerate() {
        let bias = format!(
            "{level} {:+.2}",
            biases[index.to_string()].as_f64().unwrap()
        );
        assert_mentions(&text, &bias);
        assert_mentions(&page.section("values").text(), &bias);
        assert_mentions(&page.section("questions").text(), &bias);
    }
}

#[test]
fn levels_that_differ_between_rows_or_files_are_shown_by_their_indices() {
    let scratch = Scratch::new();
    let other_rows = || (2..4).map(|id| row(id, &["bad", "fair", "good"]));
    let rows = write_rows(&scratch, "rows.jsonl", 1..2);
    let other = scratch.write("other.jsonl", to_jsonl(other_rows()));
    let mixed = [row(1, &LEVELS)].into_iter().chain(other_rows());
    let mixed = scratch.write("mixed.jsonl", to_jsonl(mixed));
    for files in [vec![&mixed], vec![&rows, &other]] {
        let reads = files
            .iter()
            .map(|rows| write_middling_reads(&scratch, rows));
        let text = printed(fulmen(&["eval", "--reads"]).args(reads));
        assert_mentions(&text, "index 2       index 1  3");
    }
}

#[test]
fn a_servers_log_and_a_benchmarks_results_have_the_names_too() {
    let scratch = Scratch::new();
    let log = scratch.path("log.jsonl");
    let server = Server::start(&["serve", "--model", &fixture("llama"), "--log-reads", &log]);
    let request = json!({"state": "ticket", "questions": {"urgency": urgency(&LEVELS)}});
    let body = request.to_string();
    let response = server.call(
        "/v1/systemone",
        &[("x-request-id", "row-1")],
        Some(body.as_bytes()),
    );
    let response: Value = serde_json::from_str(response.body()).unwrap();
    let results = scratch.write(
        "results.jsonl",
        to_jsonl([json!({"id": "row-1", "response": response})]),
    );

    let labels = scratch.write("labels.csv", "id,urgency\nrow-1,soon\n");
    let items = write_rows(&scratch, "items.jsonl", 1..2);
    for (reads, labels) in [(&log, &labels), (&results, &items)] {
        let scores = run(&["eval", "--reads", reads, "--labels", labels]);
        assert_eq!(scores["levels"], json!({"urgency": LEVELS}), "{reads}");
    }
}

#[test]
fn a_trained_model_lists_its_questions_and_names_their_levels() {
    let scratch = Scratch::new();
    let rows = write_rows(&scratch, "rows.jsonl", 0..2);
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", &fixture("llama"), "--data", &rows]);
    json_output(command.args(["--method", "label-rows", "--out", &adapter]));
    let file = export(&scratch, &adapter, "F32", &[]);
    let question = json!({"id": "urgency", "type": "score", "options": ["0", "1", "2"]});
    let own = json!({"question": question, "temperature": 1.5, "biases": {"2": 0.25}});
    let causal = json!({"choice": 1, "noul": 1, "score": 1, "questions": [own]});
    let calibration = json!({"format": "fulmen-calibration", "version": 2, "causal": causal});
    let calibration = scratch.write("calibration.json", calibration.to_string());

    let bias = r#"bias of question "urgency", for level "at once""#;
    for model in [&adapter, &file] {
        let mut command = fulmen(&["calibrate", "--calibration", &calibration]);
        assert_mentions(&printed(command.args(["--apply", model])), bias);
        let text = printed(&mut fulmen(&["inspect", model]));
        assert_mentions(&text, r#"temperature 1.500, "at once" +0.25"#);
        assert_mentions(&text, bias);
        assert_eq!(
            printed_row(&text, "urgency")[1..],
            ["score", "How urgent is it?"]
        );
        assert_mentions(&text, "can wait, soon, at once");
        let questions = run(&["inspect", model])["questions"].take();
        assert_eq!(questions, json!({"urgency": urgency(&LEVELS)}));
    }
    let card = std::path::Path::new(&file).with_file_name("README.md");
    let card = fs::read_to_string(card).unwrap();
    assert_mentions(&card, "| urgency | 1.500 | at once +0.25 |");
    assert_mentions(&printed(&mut fulmen(&["calibrate", "--undo", &file])), bias);
}
