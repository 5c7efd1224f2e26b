//! A server's log: the files of labels that it takes, its parts, and spans of time.

use std::path::PathBuf;

use fulmen_data::{Reads, ReadsOptions, RowOptions, TimeSpan};
use fulmen_formats::time::Timestamp;
use serde_json::{Value, json};

use crate::support::*;

fn header(version: u64, temperature: f64) -> Value {
    json!({
        "format": "fulmen-read-log", "version": version, "model": "m", "made_from": {},
        "calibration": calibration(temperature),
    })
}

fn calibration(temperature: f64) -> Value {
    json!({"causal": {"choice": temperature, "noul": 1, "score": 1}})
}

/// A line for the choice of [`QUESTIONS`].
fn team(id: &str, time: Option<&str>) -> Value {
    json!({
        "time": time, "id": id, "question": "team", "type": "choice", "attention_mode": "causal",
        "options": ["ship", "bill"], "logits": [1, 0],
    })
}

/// A line for the score of [`QUESTIONS`].
fn urgency(id: &str) -> Value {
    json!({
        "id": id, "question": "urgency", "type": "score", "attention_mode": "causal",
        "options": ["0", "1", "2"], "levels": ["low", "mid", "high"], "logits": [1, 0, 0],
    })
}

fn to_jsonl(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn open_log(parts: &[PathBuf], options: &ReadsOptions) -> Result<Reads, String> {
    Reads::open_all(parts, options).map_err(|error| error.to_string())
}

/// Joins labels to a log in which request `r1` asked the choice and the score, and `r2` the choice.
fn join(name: &str, labels: &str, questions: Option<&str>) -> Result<Reads, String> {
    let scratch = Scratch::new();
    let lines = [
        header(2, 1.0),
        team("r1", None),
        urgency("r1"),
        team("r2", None),
    ];
    let options = ReadsOptions {
        items: vec![scratch.write(name, labels)],
        rows: RowOptions {
            questions: questions.map(|text| scratch.write("questions.json", text)),
            ..Default::default()
        },
        ..Default::default()
    };
    open_log(&[scratch.write("log", to_jsonl(&lines))], &options)
}

/// Each read as `[id, question, right option]`.
fn answers(reads: &Reads) -> Value {
    let reads = reads.reads.iter();
    reads
        .map(|read| json!([read.id, read.question, read.gold_key()]))
        .collect()
}

#[test]
fn every_form_of_labels_gives_the_same_answers() {
    let questions: Value = serde_json::from_str(QUESTIONS).unwrap();
    let labels = json!({"team": "bill", "urgency": "high"});
    let bare = json!({"id": "r1", "labels": labels});
    let whole = json!({"id": "r1", "state": "x", "questions": questions, "labels": labels});
    // kev's row has its labels in its questions. The options here are in another order.
    let reordered = json!({"_meta": {"id": "r1"}, "state": "x", "questions": {
        "team": {"type": "choice", "criteria": {"bill": null, "ship": null}, "label": "bill"},
        "urgency": {"type": "score", "criteria": ["high", "mid", "low"], "label": 0},
    }});
    let mapping = json!({
        "id": "ticket",
        "state": ["subject"],
        "questions": {"team": questions["team"], "urgency": questions["urgency"]},
        "answers": {"urgency": {"column": "priority", "map": {"P1": 2}}},
    });
    let mapping = mapping.to_string();

    let flat = json!({"id": "r1", "team": "Bill", "urgency": 2}).to_string();
    let with_record = "ticket,subject,team,priority\nr1,x,bill,P1\n";
    let without_record = "ticket,team,priority\nr1,bill,P1\n";
    for (name, text, questions, has_record) in [
        ("a.jsonl", &bare.to_string()[..], None, false),
        ("b.jsonl", &bare.to_string(), Some(QUESTIONS), false),
        ("c.jsonl", &whole.to_string(), None, true),
        ("d.jsonl", &reordered.to_string(), None, true),
        ("e.jsonl", &flat, None, false),
        (
            "f.csv",
            "ID;Team;Urgency\nr1;bill;high\nr2;;\n",
            None,
            false,
        ),
        ("g.csv", with_record, Some(&mapping[..]), true),
        ("h.csv", without_record, Some(&mapping[..]), false),
    ] {
        let reads = join(name, text, questions).unwrap();
        let expected = json!([["r1", "team", "bill"], ["r1", "urgency", "2"]]);
        assert_eq!(answers(&reads), expected, "{name}");
        // Rows without a record must not pass for copies of each other.
        assert_eq!(reads.reads[0].fingerprint.is_some(), has_record, "{name}");
    }
}

#[test]
fn soft_labels_and_groups_reach_the_reads() {
    let row = json!({"id": "r2", "group": "g", "state": "x", "targets": {"team": [3, 1]},
        "questions": {"team": {"criteria": {"bill": null, "ship": null}}}});
    let table = "id,group,team:bill,team:ship\nr2,g,3,1\n";
    for (name, text) in [("a.jsonl", &row.to_string()[..]), ("b.csv", table)] {
        let read = join(name, text, None).unwrap().reads.remove(0);
        assert_eq!(read.target, Some(vec![0.25, 0.75]), "{name}");
        assert_eq!(read.group.as_deref(), Some("g"), "{name}");
    }
}

#[test]
fn the_column_label_answers_only_a_request_with_one_question() {
    let reads = join("a.csv", "id,text,label\nr1,x,bill\nr2,y,bill\n", None).unwrap();
    assert_eq!(answers(&reads), json!([["r2", "team", "bill"]]));
    let notes = json!(reads.header.notes).to_string();
    assert!(notes.contains("1 labels match no request id"), "{notes}");
}

#[test]
fn a_bad_label_is_named_by_its_own_line() {
    let other_type = json!({"id": "r2", "state": "x", "questions": {"team": {"type": "noul"}},
        "labels": {"team": true}});
    for (name, text, cause) in [
        ("a.csv", "id,team\nr1,bill\nr2,legal\n", "a.csv, line 3"),
        ("b.csv", "id,team\nr1,bill\nr1,ship\n", "earlier line too"),
        ("c.csv", "id,team\nr1,bill\n,ship\n", "has no \"id\""),
        ("d.csv", "ticket,team\nr1,bill\n", "the column id"),
        ("e.jsonl", &other_type.to_string(), "that was served"),
    ] {
        let message = join(name, text, None).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

/// Three parts of one log: one of version 1 with a change of calibration, and two with times.
fn parts_and_options(scratch: &Scratch) -> ([PathBuf; 3], ReadsOptions) {
    let change = json!({"calibration": calibration(3.0)});
    let oldest = [header(1, 2.0), team("a", None), change, team("b", None)];
    let march = [
        header(2, 4.0),
        team("c", Some("2026-03-01T00:00:00.000Z")),
        team("d", Some("2026-03-31T23:59:59.999Z")),
    ];
    let april = [header(2, 5.0), team("e", Some("2026-04-01T00:00:00.000Z"))];
    let parts = [
        scratch.write("log", to_jsonl(&april) + "{\"id\":\"torn"),
        scratch.write("log.2", to_jsonl(&oldest)),
        scratch.write("log.1.gz", gzip(to_jsonl(&march))),
    ];
    let labels = "id,team\na,bill\nb,bill\nc,bill\nd,bill\ne,bill\n";
    let options = ReadsOptions {
        items: vec![scratch.write("labels.csv", labels)],
        ..Default::default()
    };
    (parts, options)
}

#[test]
fn reads_keep_their_own_calibration_only_if_they_are_to_be_scored_as_served() {
    let scratch = Scratch::new();
    let (parts, mut options) = parts_and_options(&scratch);
    for (as_served, expected) in [(false, [5.0; 5]), (true, [2.0, 3.0, 4.0, 4.0, 5.0])] {
        options.as_served = as_served;
        let reads = open_log(&parts, &options).unwrap();
        let latest = reads.calibration();
        let temperatures = reads.reads.iter().map(|read| read.temperature(&latest));
        assert_eq!(Vec::from_iter(temperatures), expected);
        assert!(reads.header.notes.is_empty(), "{:?}", reads.header.notes);
    }
}

#[test]
fn a_span_of_dates_includes_both_of_its_days() {
    let scratch = Scratch::new();
    let (parts, mut options) = parts_and_options(&scratch);
    options.span = TimeSpan {
        since: Some("2026-03-01".parse().unwrap()),
        until: Some(Timestamp::parse_end("2026-03-31").unwrap()),
    };
    let reads = open_log(&parts, &options).unwrap();
    let expected = json!([["c", "team", "bill"], ["d", "team", "bill"]]);
    assert_eq!(answers(&reads), expected);
    let notes = json!(reads.header.notes).to_string();
    assert!(notes.contains("2 reads have no time"), "{notes}");

    options.span.until = Some("2025-01-01".parse().unwrap());
    let message = open_log(&parts, &options).unwrap_err();
    assert!(message.contains("3 are from other times"), "{message}");
}

#[test]
fn a_header_of_another_model_or_a_newer_version_is_refused_wherever_it_stands() {
    let scratch = Scratch::new();
    let (parts, options) = parts_and_options(&scratch);
    let mut other_model = header(2, 1.0);
    other_model["model"] = json!("other");
    for (later, cause) in [(other_model, "models"), (header(99, 1.0), "upgrade Fulmen")] {
        let joined = scratch.write("joined", to_jsonl(&[header(2, 1.0), later]));
        let message = open_log(&[parts[0].clone(), joined], &options).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_column_that_is_named_as_a_question_is_only_its_answer() {
    let scratch = Scratch::new();
    let asking = |question: &str| {
        let mut line = team("r1", None);
        line["question"] = json!(question);
        line
    };
    let lines = [header(2, 1.0), asking("group"), asking("state")];
    let options = ReadsOptions {
        items: vec![scratch.write("labels.csv", "id,group,state\nr1,bill,ship\n")],
        ..Default::default()
    };
    let reads = open_log(&[scratch.write("log", to_jsonl(&lines))], &options).unwrap();
    let expected = json!([["r1", "group", "bill"], ["r1", "state", "ship"]]);
    assert_eq!(answers(&reads), expected);
    assert!(reads.reads.iter().all(|read| read.group.is_none()));
}

#[test]
fn parts_that_were_joined_newest_first_give_the_latest_calibration_and_each_read_once() {
    let scratch = Scratch::new();
    let part = |id: &str, time: &str, temperature: f64| {
        let mut header = header(2, temperature);
        header["time"] = json!(time);
        to_jsonl(&[header, team(id, Some(time))])
    };
    let older = part("r1", "2026-03-01T00:00:00.000Z", 2.0);
    let newer = part("r2", "2026-04-01T00:00:00.000Z", 3.0);
    let options = ReadsOptions {
        items: vec![scratch.write("labels.csv", "id,team\nr1,bill\nr2,ship\n")],
        ..Default::default()
    };
    let joined = scratch.write("log", format!("{newer}{older}{older}"));
    let reads = open_log(&[joined], &options).unwrap();
    assert_eq!(reads.calibration().causal.choice, 3.0);
    assert_eq!(reads.reads.len(), 2);
}
