//! Labelled rows on the command line, and `split`. The tests of `fulmen-data` cover each format.
//!
//! A row may name a `group`, whose rows are related and must stay in one part of a split, and a
//! `family`, which is its kind of task.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fulmen_data::{Dataset, RowOptions};

use super::*;

#[test]
fn every_bad_line_is_listed_and_skipped_only_on_request() {
    let scratch = Scratch::new();
    // Lines 1 and 2 are good, 3 to 32 have unknown labels, 33 and 34 are not JSON, and the record
    // on line 35 is too long for the model.
    let mut text = learnable_rows(0..2);
    let mut causes = Vec::new();
    for line in 3..33 {
        let unknown_label = format!("\"q\":\"x{line}\"");
        text += &learnable_rows(line..line + 1)
            .replace("\"q\":true", &unknown_label)
            .replace("\"q\":false", &unknown_label);
        causes.push(format!("line {line}: question"));
    }
    text += "{\n{\n";
    // "it's" is a word of the row's record.
    text += &learnable_rows(0..1).replace("it's", &"word ".repeat(2000));
    let rows = scratch.write("rows.jsonl", text);

    let mut causes: Vec<&str> = causes.iter().map(String::as_str).collect();
    causes.extend(["lines 33-34: not valid JSON", "--skip-bad"]);
    let mut command = fulmen(&["eval", "--model", &fixture("llama"), "--data", &rows]);
    assert_fails(&mut command, &causes);

    let (scores, notices) = result_of(command.arg("--skip-bad"), "");
    assert_eq!(scores["overall"]["count"], 2);
    assert_mentions(&notices, "left out 32 bad lines");
    assert_mentions(&notices, "line 35");
}

#[test]
fn every_command_that_takes_rows_accepts_a_table() {
    let scratch = Scratch::new();
    // The last of the three rows has a bad label.
    let table = scratch.write("rows.csv", "text;late\nOn time;no\nLate;yes\nLost;maybe\n");
    let questions = scratch.write("q.yaml", "late: {type: noul}");
    let run_on_table = |arguments: &[&str]| {
        json_output(
            fulmen(arguments)
                .args(["--model", &fixture("llama"), "--data", &table])
                .args(["--skip-bad", "--questions", &questions]),
        )
    };

    let training = run_on_table(&["train", "--out", &scratch.path("adapter")]);
    assert_eq!(training["questions"], 2);
    let reads = run_on_table(&["read", "--out", &scratch.path("reads")]);
    assert_eq!(reads["count"], 2);
    let scores = run_on_table(&["eval"]);
    assert_eq!(scores["overall"]["count"], 2);
    let manifest = run_on_table(&["export", "--to", "F16", "--out", &scratch.path("release")]);
    assert_eq!(manifest["artifacts"][0]["gate"]["count"], 2);
}

/// 600 rows. The first 300 are in groups of three, the next 100 repeat the records of the first
/// 100, the last 100 are a family of their own, and row 7 has no label.
fn rows_to_split() -> Vec<Value> {
    let mut rows = Vec::new();
    for id in 0..600_usize {
        let group = (id < 300).then_some(id / 3);
        let record = if (300..400).contains(&id) {
            id - 300
        } else {
            id
        };
        let label = (id != 7).then_some(true);
        rows.push(json!({
            "id": id,
            "group": group,
            "family": id / 500,
            "state": format!("r{record}"),
            "questions": {"q": {"type": "noul"}},
            "labels": {"q": label},
        }));
    }
    rows
}

/// The train, calibration and test parts that `split` makes of [`rows_to_split`].
fn split_with_seed(seed: &str) -> [Vec<Value>; 3] {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", to_jsonl(rows_to_split()));
    let out = scratch.path("out");
    run(&["split", "--data", &data, "--out", &out, "--seed", seed]);
    ["train", "calibration", "test"].map(|part| read_jsonl(&format!("{out}/{part}.jsonl")))
}

/// The number of different values, other than null, that the rows have under `key`.
fn count_distinct(rows: &[Value], key: &str) -> usize {
    let values: BTreeSet<String> = rows
        .iter()
        .filter(|row| !row[key].is_null())
        .map(|row| row[key].to_string())
        .collect();
    values.len()
}

#[test]
fn the_seed_determines_a_split() {
    let parts = split_with_seed("1");
    assert!(parts == split_with_seed("1"));
    assert!(parts != split_with_seed("2"));
}

#[test]
fn a_split_loses_no_row() {
    let mut rows = split_with_seed("1").concat();
    rows.sort_by_key(|row| row["id"].as_u64());
    assert_eq!(rows, rows_to_split());
}

#[test]
fn a_split_keeps_each_group_and_each_record_in_one_part() {
    let parts = split_with_seed("1");
    for key in ["group", "state"] {
        let summed_over_parts: usize = parts.iter().map(|part| count_distinct(part, key)).sum();
        assert_eq!(summed_over_parts, count_distinct(&rows_to_split(), key));
    }
}

#[test]
fn a_split_keeps_its_proportions_overall_and_within_a_family() {
    let mut sizes = Vec::new();
    let mut family_sizes = Vec::new();
    for part in split_with_seed("1") {
        sizes.push(part.len() as f64);
        family_sizes.push(part.iter().filter(|row| row["family"] == 1).count() as f64);
    }
    // The default shares are 80%, 10% and 10%. Groups stay whole, so a part may be a few rows off.
    assert_close(&sizes, &[480.0, 60.0, 60.0], 2.0, "rows");
    assert_close(&family_sizes, &[80.0, 10.0, 10.0], 3.0, "a family");
}

/// The command that splits `t.csv`, a table of two rows whose questions are in `q.json`.
fn split_small_table(scratch: &Scratch) -> Command {
    let table = scratch.write(
        "t.csv",
        "text,team,angry,urgency\na,ship,no,0.5\nb,bill,,1\n",
    );
    let questions = json!({
        "team": {"type": "choice", "criteria": {"ship": null, "bill": null}},
        "angry": {"type": "noul"},
        "urgency": {"type": "score", "criteria": ["low", "mid", "high"]},
    });
    let questions = scratch.write("q.json", questions.to_string());
    let mut command = fulmen(&["split", "--data", &table, "--questions", &questions]);
    command.args(["--out", &scratch.path("out")]);
    command
}

#[test]
fn a_split_that_would_leave_a_part_empty_is_refused() {
    let scratch = Scratch::new();
    assert_fails(&mut split_small_table(&scratch), &["2 groups leave none"]);
}

#[test]
fn a_split_table_becomes_rows_that_need_no_file_of_questions() {
    let scratch = Scratch::new();
    json_output(split_small_table(&scratch).args(["--shares", "all=1"]));

    let gold_answers = |name: &str, questions: Option<PathBuf>| {
        let options = RowOptions {
            questions,
            ..Default::default()
        };
        let dataset = Dataset::open(Path::new(&scratch.path(name)), &options).unwrap();
        dataset
            .rows
            .into_iter()
            .map(|row| row.golds)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        gold_answers("out/all.jsonl", None),
        gold_answers("t.csv", Some(scratch.path("q.json").into()))
    );
}
