//! A table of `text` and `label` is asked the question that the model was trained on, even if it
//! lacks one of its classes.

use super::*;

const CLASSES: [&str; 3] = ["billing", "other", "shipping"];

/// Writes a table with two rows for each of `labels`.
fn table(scratch: &Scratch, name: &str, labels: &[&str]) -> String {
    let mut text = String::from("text,label\n");
    for (index, label) in labels.iter().chain(labels).enumerate() {
        text += &format!("{name} {index},{label}\n");
    }
    scratch.write(&format!("{name}.csv"), text)
}

#[track_caller]
fn assert_asks_all_classes(reads: &str) {
    let first_read = &read_jsonl(reads)[1];
    assert_eq!(first_read["options"], json!(CLASSES));
    assert_eq!(first_read["gold"], 2);
}

#[test]
fn a_run_asks_its_test_table_the_trained_question() {
    let scratch = Scratch::new();
    table(&scratch, "train", &CLASSES);
    table(&scratch, "test", &["shipping"]);
    let model = fixture("llama");
    let recipe = format!(
        "model = {model:?}\n[data]\ntrain = \"train.csv\"\ntest = \"test.csv\"\n\
         [train]\nmethod = \"label-rows\"\n[export]\nto = [\"F32\"]\n"
    );
    let recipe = scratch.write("recipe.toml", recipe);
    run(&["run", &recipe, "--out", &scratch.path("run")]);
    assert_asks_all_classes(&scratch.path("run/test-reads-before.jsonl"));
    assert_asks_all_classes(&scratch.path("run/test-reads-after.jsonl"));
}

#[test]
fn an_adapter_its_exports_and_its_server_keep_the_question_of_a_split_table() {
    let scratch = Scratch::new();
    let all = table(&scratch, "all", &CLASSES);
    let test = table(&scratch, "test", &["shipping"]);
    run(&[
        "split",
        "--data",
        &all,
        "--shares",
        "train=1",
        "--out",
        &scratch.path("parts"),
    ]);
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", &fixture("llama"), "--out", &adapter]);
    command.args([
        "--data",
        &scratch.path("parts/train.jsonl"),
        "--validation",
        &test,
    ]);
    json_output(command.args(["--method", "label-rows"]));

    // One class alone makes no choice, so the gate runs only if it has the trained question.
    let file = export(&scratch, &adapter, "F32", &["--data", &test]);
    let folder = export(&scratch, &adapter, "safetensors", &[]);
    let reads = scratch.path("reads.jsonl");
    for model in [&adapter, &file, &folder] {
        run(&["read", "--model", model, "--data", &test, "--out", &reads]);
        assert_asks_all_classes(&reads);
    }

    let server = Server::start(&[
        "serve",
        "--model",
        &fixture("llama"),
        "--adapter",
        &format!("tuned={adapter}"),
    ]);
    assert_eq!(
        server.send("/v1/questions", None).1,
        json!({"questions": {}})
    );
    let mut command = fulmen(&[
        "read",
        "--endpoint",
        &server.url,
        "--endpoint-model",
        "tuned",
    ]);
    json_output(command.args(["--data", &test, "--out", &reads]));
    assert_asks_all_classes(&reads);

    let with_new_class = table(&scratch, "new", &["other", "refund"]);
    let mut command = fulmen(&["eval", "--model", &adapter, "--data", &with_new_class]);
    assert_fails(&mut command, &["\"refund\" must be one of its options"]);
}

#[test]
fn a_servers_log_knows_the_text_of_a_scores_levels() {
    let scratch = Scratch::new();
    let log = scratch.path("log.jsonl");
    let server = Server::start(&["serve", "--model", &fixture("llama"), "--log-reads", &log]);
    let stars = json!({"type": "score", "criteria": ["1", "2", "3"]});
    server.ask(&json!({"state": "x", "questions": {"stars": stars}}));

    let labels = json!({"id": read_jsonl(&log)[1]["id"], "labels": {"stars": "1"}});
    let labels = scratch.write("labels.jsonl", labels.to_string());
    let reads = scratch.path("reads.jsonl");
    run(&[
        "read", "--reads", &log, "--labels", &labels, "--out", &reads,
    ]);
    assert_eq!(read_jsonl(&reads)[1]["gold"], 0);
}

#[test]
fn the_rows_of_trained_on_give_the_question_to_a_model_that_records_none() {
    let scratch = Scratch::new();
    let reads = scratch.path("reads.jsonl");
    let mut command = fulmen(&["read", "--model", &fixture("llama"), "--out", &reads]);
    command.args(["--trained-on", &table(&scratch, "train", &CLASSES)]);
    json_output(command.args(["--data", &table(&scratch, "test", &["shipping"])]));
    assert_asks_all_classes(&reads);
}
