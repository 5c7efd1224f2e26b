//! Other tools' rows and lines of logits, each by that tool's own rules.

use fulmen_data::{Dataset, Reads};
use serde_json::{Value, json};

use crate::support::*;

fn open_rows(rows: &[Value]) -> Dataset {
    let scratch = Scratch::new();
    let lines: Vec<String> = rows.iter().map(Value::to_string).collect();
    open(&scratch.write("rows.jsonl", lines.join("\n")), None).unwrap()
}

fn right_options(dataset: &Dataset) -> Vec<usize> {
    let golds = dataset.rows.iter().flat_map(|row| row.golds.iter());
    golds.map(|gold| gold.option).collect()
}

fn wait_question() -> Value {
    json!({"wait": {"type": "score", "criteria": ["1", "2", "3"]}})
}

fn tied_gold() -> Value {
    json!({"wait": {"probabilities": {"0": 0.4, "1": 0.4, "2": 0.2}, "label": "1"}})
}

#[test]
fn a_rows_own_label_beats_its_tied_shares() {
    let row = json!({"state": "x", "questions": wait_question(), "gold": tied_gold()});
    assert_eq!(right_options(&open_rows(&[row])), [1]);

    // laya's `gold` wins over `expected`, which therefore decides only a tie.
    let gold = json!({"wait": {"probabilities": [0.4, 0.4, 0.2]}});
    let rows = [1, 2].map(|level| {
        let expected = json!({"wait": level});
        json!({"state": "x", "questions": wait_question(), "gold": gold, "expected": expected})
    });
    assert_eq!(right_options(&open_rows(&rows)), [1, 0]);
}

#[test]
fn json_text_in_a_json_row_is_parsed() {
    let record = r#"{"due": 8}"#;
    let gold = tied_gold().to_string();
    let dataset = open_rows(&[
        json!({"state": record, "questions": wait_question().to_string(), "gold": gold}),
        json!({"state": record, "questions": wait_question(), "gold": gold}),
    ]);
    // A record stays text unless the questions are text too.
    let shares = json!([[0.4, 0.4, 0.2]]);
    let want = json!([["line-1", null, {"due": 8}, shares], ["line-2", null, record, shares]]);
    assert_eq!(rows_as_json(&dataset), want);
}

#[test]
fn kev_rows_may_have_their_gold_in_meta_and_unknowable_ones_are_left_out() {
    let inline = |source: &str| {
        let questions = json!({"q": {"type": "noul", "label": true}});
        json!({"state": "x", "questions": questions, "_meta": {"id": source, "source": source}})
    };
    let meta = json!({"id": "bus", "gold": tied_gold()});
    let dataset = open_rows(&[
        json!({"state": "x", "questions": wait_question(), "_meta": meta}),
        inline("unknowable"),
        inline("unknowable_control"),
    ]);
    let ids: Vec<&str> = dataset.rows.iter().map(|row| row.id.as_str()).collect();
    assert_eq!(ids, ["bus", "unknowable_control"]);
    assert_eq!(right_options(&dataset), [1, 0]);
    assert!(dataset.notices[0].to_string().contains("unknowable"));
}

#[test]
fn decider_rows_have_no_groups_and_need_their_teachers_agreement() {
    let row = |kind: &str, prediction: &str| {
        let question = json!({
            "criteria": {"borrow": null, "return": null, "other": null},
            "answer": "borrow",
            "teacher_ok": prediction == "borrow",
            "teacher_pred": prediction,
        });
        json!({"state": "x", "group": kind, "catchall": "other", "questions": [question]})
    };
    let dataset = open_rows(&[
        row("specific", "borrow"),
        row("specific", "other"),
        row("generic", "other"),
        row("generic", "return"),
    ]);
    let kept: Vec<_> = dataset
        .rows
        .iter()
        .map(|row| (row.line, row.group.clone()))
        .collect();
    assert_eq!(kept, [(1, None), (3, None)]);
}

#[test]
fn rows_that_list_their_options_are_choices() {
    let dataset = open_rows(&[
        json!({"situation": "Soup.", "question": "Now?", "options": ["2", "0", "1"], "answer": 1}),
        json!({
            "id": "f", "family": "7", "state": "Clouds.", "question": "Next?",
            "question_type": "choice", "options": ["sun", "rain"],
            "option_descriptions": ["it clears", "it pours"], "label": "rain", "label_index": 1,
            "soft_target": [0.25, 0.75],
        }),
    ]);
    let want = json!([
        ["line-1", null, "Soup.", [[0.0, 1.0, 0.0]]],
        ["f", "7", "Clouds.", [[0.25, 0.75]]],
    ]);
    assert_eq!(rows_as_json(&dataset), want);
    let body = dataset.rows[1].request.to_body().unwrap();
    assert!(body.contains(r#""Next?","criteria":{"sun":"it clears","rain":"it pours"}"#));
}

#[test]
fn a_box_item_is_one_box_question() {
    let scratch = Scratch::new();
    let image = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/fixtures/images/wide.png"
    );
    scratch.write("a.png", std::fs::read(image).unwrap());
    let gold = json!({"bottom": 0.5, "left": 0.1, "right": 0.4, "top": 0.2});
    let item = json!({"image": "a.png", "instructions": "the stamp", "gold": gold});
    let options = fulmen_data::RowOptions {
        keeps_boxes: true,
        ..Default::default()
    };
    let dataset = Dataset::open(&scratch.write("rows.jsonl", item.to_string()), &options).unwrap();
    assert_eq!(
        dataset.rows[0].gold_boxes,
        [Some([0.1, 0.2, 0.4, 0.5].into())]
    );
    assert_eq!(dataset.rows[0].request.images.len(), 1);
}

fn open_lines(lines: Value) -> Reads {
    let scratch = Scratch::new();
    Reads::open(&scratch.write("lines.json", lines.to_string())).unwrap()
}

/// Checks the probability of the right option of the only read, at the file's own temperature.
#[track_caller]
fn assert_right_probability(reads: &Reads, want: f64) {
    let [read] = reads.reads.as_slice() else {
        panic!("{} reads", reads.reads.len())
    };
    let temperature = read.temperature(&reads.calibration());
    let found = read.log_probabilities(temperature)[read.gold].exp();
    assert!((found - want).abs() < 1e-6, "{found}");
}

#[test]
fn deciders_probabilities_of_levels_are_normalized() {
    let pairs = [[0.8, 0.2], [0.4, 0.6], [0.8, 0.2]];
    let reads = open_lines(json!([{"type": "score", "level_probs": pairs, "gold": 1}]));
    assert_right_probability(&reads, 0.6);
}

#[test]
fn decisionformers_predictions_are_scored_at_their_temperature() {
    let reads = open_lines(json!([{
        "id": "r:q", "request_id": "r", "question": "q", "task": "t", "family": "g",
        "question_type": "noul", "options": ["false", "true"], "probabilities": [0.25, 0.75],
        "temperature": 2.0, "logits": [0.0, 9f64.ln()], "label": "true", "label_index": 1,
    }]));
    assert_right_probability(&reads, 0.75);
    assert_eq!(reads.reads[0].group.as_deref(), Some("g"));
}

#[test]
fn kevs_logits_hold_their_temperature_and_its_label_is_a_position() {
    let remote = json!({"type": "choice", "keys": ["1", "2"], "label": 1, "p": [0.25, 0.75]});
    let mut unknowable = remote.clone();
    unknowable["source"] = json!("unknowable");
    let reads = open_lines(json!([remote, unknowable]));
    assert_right_probability(&reads, 0.75);
    assert!(reads.header.tempered);

    let mut local = remote;
    local["logits"] = json!([0.0, 3f64.ln()]);
    local["inference_temperature"] = json!(2.0);
    let reads = open_lines(json!([local]));
    assert_right_probability(&reads, 0.75);
    assert_eq!(reads.reads[0].temperature(&reads.calibration()), 2.0);
}
