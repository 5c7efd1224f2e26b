//! `eval` of several models or files of reads, each paired with the first.

use super::pages::{Page, printed, printed_row};
use super::*;

/// Stores the fixture's reads with one temperature for all types, and returns their path.
fn write_reads_at(scratch: &Scratch, name: &str, temperature: f64) -> String {
    let causal = json!({"choice": temperature, "noul": temperature, "score": temperature});
    let mut lines = read_jsonl(&fixture("reads.jsonl"));
    lines[0]["calibration"] = json!({"causal": causal});
    scratch.write(name, to_jsonl(lines))
}

/// The command that lists the fixture's reads, and then `others`.
fn list_with(others: &[&str]) -> Command {
    let mut command = fulmen(&["eval", "--reads", &fixture("reads.jsonl"), "--also-reads"]);
    command.args(others);
    command
}

#[test]
fn each_file_is_paired_with_the_first_and_matches_scipy() {
    let scratch = Scratch::new();
    let sharp = write_reads_at(&scratch, "sharp.jsonl", 0.1);
    let doubled = write_reads_at(&scratch, "doubled.jsonl", 2.0);
    let mut result = json_output(&mut list_with(&[&sharp, &doubled]));
    let models = result.as_object_mut().unwrap().remove("models").unwrap();
    assert_eq!(result, run(&["eval", "--reads", &fixture("reads.jsonl")]));
    assert_eq!(column(&models, "label"), json!(["A", "B", "C"]));
    // All three have the same model's name.
    let names = json!(["reads.jsonl", "sharp.jsonl", "doubled.jsonl"]);
    assert_eq!(column(&models, "name"), names);
    assert!(models[0]["against"].is_null());
    assert_eq!(models[1]["against"]["overall"]["nll"]["better"], "other");

    let reference = read_json(&fixture("calibration/reference.json"));
    let ece = &models[0]["scores"]["overall"]["ece"];
    assert_number_close(ece, &reference["ece"], 1e-9, "ECE");
    let got = &models[2]["against"]["overall"]["nll"];
    let want = &reference["paired_nll"];
    assert_number_close(&got["difference"], &want["difference"], 1e-9, "difference");
    // The tolerance is wide because the two bootstraps draw different rows.
    let interval = numbers(&got["interval"]);
    assert_close(&interval, &numbers(&want["interval"]), 0.008, "interval");
}

#[test]
fn the_table_and_the_page_have_each_models_scores_and_verdicts() {
    let scratch = Scratch::new();
    let sharp = write_reads_at(&scratch, "<i>sharp.jsonl", 0.1);
    let half = scratch.path("half.jsonl");
    fs::rename(write_first_reads(&scratch, 150), &half).unwrap();
    let models = json_output(&mut list_with(&[&sharp, &half]))["models"].take();
    assert_eq!(models[1]["against"]["unpaired"], json!([0, 0]));
    assert_eq!(models[2]["against"]["unpaired"], json!([0, 150]));

    let report = scratch.path("page.html");
    let text = printed(list_with(&[&sharp, &half]).args(["--report", &report]));
    let page = Page::open(&report);
    let nll = models[1]["scores"]["overall"]["nll"].as_f64().unwrap();
    let paired = &models[1]["against"]["overall"]["nll"];
    let difference = paired["difference"].as_f64().unwrap();
    let bounds = numbers(&paired["interval"]);
    let interval = format!("{:+.3} to {:+.3}", bounds[0], bounds[1]);

    assert_eq!(printed_row(&text, "B")[4], format!("{nll:.3}"));
    assert_eq!(printed_row(&text, "C")[1..3], ["half.jsonl", "150"]);
    assert_mentions(&text, &format!("{difference:+.3}, worse"));
    assert_mentions(&text, &interval);
    assert_mentions(&text, "B and A: They differ in: calibration.");

    let row = page.section("scores").row("B: &lt;i&gt;sharp.jsonl");
    assert_mentions(&row[1], "within noise");
    assert_eq!(
        row[2],
        format!("{nll:.3} {difference:+.3} {interval} worse")
    );
    assert!(!page.0.contains("<i>"));
    // The first 150 reads have no score question, so that table has a header and two models.
    assert_eq!(page.section("score").rows().len(), 3);
    let note = "0 of C's reads and 150 of A's have no partner.";
    assert_mentions(&text, note);
    assert_mentions(&page.text(), note);
}

#[test]
fn further_models_are_scored_as_they_are_alone_and_at_their_own_temperatures() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..8));
    let llama = fixture("llama");
    let qwen = fixture("qwen3_5");
    let stored = scratch.path("stored.jsonl");
    run(&["read", "--model", &llama, "--data", &rows, "--out", &stored]);
    let doubled = json!({"choice": 2, "noul": 2, "score": 2});
    let doubled = write_calibration(&scratch, "c.json", doubled);

    let mut command = fulmen(&["eval", "--model", &llama, "--data", &rows]);
    command.args(["--calibration", &doubled, "--also-reads", &stored]);
    let models = json_output(command.args(["--also-models", &qwen, &llama]))["models"].take();
    let alone = |model: &str| run(&["eval", "--model", model, "--data", &rows])["overall"].take();
    let plain_llama = alone(&llama);
    assert_ne!(models[0]["scores"]["overall"], plain_llama);
    assert_eq!(models[1]["scores"]["overall"], alone(&qwen));
    assert_eq!(models[2]["scores"]["overall"], plain_llama);
    assert_eq!(models[3]["against"]["same_answers"], 1.0);
    let names = json!(["llama with c.json", "qwen3_5", "llama", "stored.jsonl"]);
    assert_eq!(column(&models, "name"), names);
}

#[test]
fn files_of_one_name_are_told_apart_by_their_folders_even_if_one_is_given_twice() {
    let scratch = Scratch::new();
    let copy = write_reads_at(&scratch, "reads.jsonl", 2.0);
    let result = json_output(&mut list_with(&[&copy, &copy]));
    let names = json!([fixture("reads.jsonl"), copy, copy]);
    assert_eq!(column(&result["models"], "name"), names);
}

#[test]
fn a_file_that_cannot_be_paired_is_named() {
    let scratch = Scratch::new();
    let good = write_reads_at(&scratch, "good.jsonl", 2.0);
    let relabelled = write_edited_reads(&scratch, |_, mut read| {
        read["gold"] = json!(0);
        Some(read)
    });
    let culprit = format!("{relabelled} against");
    let causes = [culprit.as_str(), "another right answer"];
    assert_fails(&mut list_with(&[&good, &relabelled]), &causes);
}

#[test]
fn a_missing_model_is_noticed_before_the_first_one_reads() {
    let scratch = Scratch::new();
    // These rows would end the command if it came to read them.
    let rows = scratch.write("rows.jsonl", "{");
    let mut command = fulmen(&["eval", "--model", &fixture("llama"), "--data", &rows]);
    command.args(["--also-models", &scratch.path("misspelled")]);
    assert_fails(&mut command, &["misspelled"]);
}

#[test]
fn a_list_cannot_be_combined_with_against() {
    let reads = fixture("reads.jsonl");
    let output = finish(list_with(&[&reads]).args(["--against", &reads]), "");
    let message = String::from_utf8(output.stderr).unwrap();
    assert_mentions(&message, "cannot be used with");
}

/// Trains an adapter on a table with three labels. Returns it, and a table with only two of them.
fn adapter_and_narrower_table(scratch: &Scratch) -> [String; 2] {
    let narrower = "text,label\nLate.,shipping\nCharged.,billing\nLost.,shipping\n";
    let train = scratch.write("train.csv", format!("{narrower}Broken.,product\n"));
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", &fixture("llama"), "--lessons", "0"]);
    json_output(command.args(["--data", &train, "--out", &adapter]));
    [adapter, scratch.write("test.csv", narrower)]
}

#[test]
fn a_base_is_asked_the_question_of_the_tuned_model_beside_it() {
    let scratch = Scratch::new();
    let [adapter, test] = adapter_and_narrower_table(&scratch);
    let base = fixture("llama");
    for [first, second] in [[&base, &adapter], [&adapter, &base]] {
        let mut command = fulmen(&["eval", "--model", first, "--data", &test]);
        let models = json_output(command.args(["--also-models", second]))["models"].take();
        assert_eq!(models[1]["against"]["count"], 3);
        assert_eq!(models[1]["against"]["reworded"], 0);
    }
}

#[test]
fn stored_reads_can_come_first_and_their_other_options_are_pointed_out() {
    let scratch = Scratch::new();
    let [adapter, test] = adapter_and_narrower_table(&scratch);
    let base = fixture("llama");
    let stored = scratch.path("base.jsonl");
    run(&["read", "--model", &base, "--data", &test, "--out", &stored]);
    let report = scratch.path("page.html");
    let first_stored = ["--reads", &stored, "--also-models", &adapter];
    let against_stored = ["--model", &adapter, "--against", &stored];
    for flags in [first_stored, against_stored] {
        let mut command = fulmen(&["eval", "--data", &test, "--report", &report]);
        let note = "In 3 of the pairs, the two sides had other options";
        assert_mentions(&printed(command.args(flags)), note);
        assert_mentions(&Page::open(&report).text(), note);
    }
}
