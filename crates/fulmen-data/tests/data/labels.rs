//! What a label means. It must mean the same in every kind of file, and never another option.

use std::path::PathBuf;

use fulmen_data::{Dataset, Reads, ReadsOptions, RowOptions, TrainedQuestions};
use serde_json::{Value, json};

use crate::support::*;

fn score(levels: Value) -> Value {
    json!({"type": "score", "criteria": levels})
}

fn choice(options: &[&str]) -> Value {
    let criteria: Value = options.iter().map(|&name| (name, Value::Null)).collect();
    json!({"criteria": criteria})
}

fn ratings() -> Value {
    score(json!(["1", "2", "3", "4", "5"]))
}

fn first_gold(rows: PathBuf, questions: Option<PathBuf>) -> Result<usize, String> {
    let dataset = open(&rows, questions.as_deref()).map_err(|error| error.to_string())?;
    Ok(dataset.rows[0].golds[0].option)
}

/// The option that `label` means in a server's log of `question`.
fn gold_in_log(scratch: &Scratch, question: &Value, label: &Value) -> Result<usize, String> {
    let header = json!({
        "format": "fulmen-read-log", "version": 1, "model": "m", "made_from": {},
        "calibration": null,
    });
    let mut entry = json!({"id": "r", "question": "q", "attention_mode": "causal"});
    let options: Vec<String> = match &question["criteria"] {
        Value::Array(levels) => {
            let text = |level: &Value| level.as_str().map_or(level.to_string(), String::from);
            entry["type"] = json!("score");
            entry["levels"] = levels.iter().map(text).collect();
            (0..levels.len()).map(|index| index.to_string()).collect()
        }
        criteria => {
            entry["type"] = json!("choice");
            criteria.as_object().unwrap().keys().cloned().collect()
        }
    };
    entry["logits"] = json!(vec![0.0; options.len()]);
    entry["options"] = json!(options);
    let labels = json!({"id": "r", "labels": {"q": label}});
    let options = ReadsOptions {
        items: vec![scratch.write("labels.jsonl", labels.to_string())],
        ..Default::default()
    };
    let log = scratch.write("log.jsonl", format!("{header}\n{entry}\n"));
    let reads = Reads::open_all(&[log], &options).map_err(|error| error.to_string())?;
    Ok(reads.reads[0].gold)
}

/// Checks that `label` gives the option or the error `want` in a JSON row, a flat row and a log. A
/// label that is text is tried in a CSV file too.
#[track_caller]
fn check(question: &Value, label: Value, want: Result<usize, &str>) {
    let scratch = Scratch::new();
    let questions = scratch.write("questions.json", json!({"q": question}).to_string());
    let whole = json!({"state": "x", "questions": {"q": question}, "labels": {"q": label}});
    let flat = json!({"text": "x", "q": label});
    let mut results = vec![
        first_gold(scratch.write("whole.jsonl", whole.to_string()), None),
        first_gold(
            scratch.write("flat.jsonl", flat.to_string()),
            Some(questions.clone()),
        ),
        gold_in_log(&scratch, question, &label),
    ];
    if let Some(text) = label.as_str() {
        let table = scratch.write("table.csv", format!("text,q\nx,\"{text}\"\n"));
        results.push(first_gold(table, Some(questions)));
    }
    for (source, result) in results.into_iter().enumerate() {
        match (result, want) {
            (Ok(option), Ok(want)) if option == want => {}
            (Err(message), Err(cause)) if message.contains(cause) => {}
            (result, _) => panic!("{label} gave {result:?} from source {source}"),
        }
    }
}

const AMBIGUOUS: Result<usize, &str> = Err("could be an index");

#[test]
fn a_levels_exact_text_wins() {
    for levels in [ratings(), score(json!([1, 2, 3, 4, 5]))] {
        for index in 0..5 {
            check(&levels, json!((index + 1).to_string()), Ok(index));
        }
    }
    check(&ratings(), json!("３"), Ok(2));
    check(&ratings(), json!("3.0"), Ok(2));
    check(
        &score(json!(["1 star", "2 stars"])),
        json!("2 Stars"),
        Ok(1),
    );
}

#[test]
fn a_number_that_could_be_a_levels_text_or_its_index_is_refused() {
    for number in 0..=5 {
        check(&ratings(), json!(number), AMBIGUOUS);
    }
    check(&ratings(), json!("0"), AMBIGUOUS);
    check(&score(json!(["3", "2", "1"])), json!("0"), AMBIGUOUS);
    check(&score(json!(["1 star", "2 stars"])), json!("1"), AMBIGUOUS);
    check(&score(json!(["0%", "50%", "100%"])), json!(1), AMBIGUOUS);
}

#[test]
fn a_number_with_only_one_reading_is_taken() {
    check(&ratings(), json!({"index": 3}), Ok(3));
    check(&score(json!(["0", "1", "2"])), json!(1), Ok(1));
    check(&score(json!(["10", "20", "30"])), json!(2), Ok(2));
    check(&score(json!(["10", "20", "30"])), json!(20), Ok(1));
    check(
        &score(json!(["1-2 days", "3-5 days", "later"])),
        json!(1),
        Ok(1),
    );
    check(
        &score(json!(["1 day", "1 week", "1 month"])),
        json!(1),
        Ok(1),
    );
}

#[test]
fn class_codes_are_text() {
    let codes = choice(&["01", "1", "007", "1.1"]);
    for (index, code) in ["01", "1", "007"].into_iter().enumerate() {
        check(&codes, json!(code), Ok(index));
    }
    check(&codes, json!(1.0), Ok(1));
    for unknown in ["7", "001", "1.10", "1,000"] {
        check(&codes, json!(unknown), Err("one of its options"));
    }
}

#[test]
fn unicode_forms_of_a_label_mean_one_option() {
    let options = choice(&["café", "Café", "ship", "not sure"]);
    check(&options, json!("Cafe\u{301}"), Ok(1));
    check(&options, json!("ＳＨＩＰ"), Ok(2));
    check(&options, json!("not\u{a0}sure"), Ok(3));
    check(&options, json!("CAFÉ"), Err("must be spelled exactly"));
}

fn distribution(fields: Value) -> Result<Vec<f64>, String> {
    let mut row = json!({"state": "x", "questions": {"q": score(json!(["1", "2", "3"]))}});
    row.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    let scratch = Scratch::new();
    let dataset = open(&scratch.write("rows.jsonl", row.to_string()), None);
    Ok(dataset.map_err(|error| error.to_string())?.rows[0].golds[0].distribution(3))
}

#[test]
fn the_keys_of_a_soft_label_are_read_together() {
    let of_target = |target: Value| distribution(json!({"targets": {"q": target}}));
    assert_eq!(
        of_target(json!({"2": 1, "3": 3})).unwrap(),
        [0.0, 0.25, 0.75]
    );
    assert_eq!(
        of_target(json!({"0": 0, "1": 1, "2": 3})).unwrap(),
        [0.0, 0.25, 0.75]
    );
    assert!(
        of_target(json!({"1": 1, "2": 3}))
            .unwrap_err()
            .contains("could be an index")
    );
}

#[test]
fn another_tools_index_stays_an_index() {
    let level_one = [0.0, 1.0, 0.0];
    assert_eq!(distribution(json!({"gold": {"q": 1}})).unwrap(), level_one);
    let laya = json!({"gold": {"q": {"probabilities": {"1": 1.0}}}});
    assert_eq!(distribution(laya).unwrap(), level_one);
}

#[test]
fn an_index_in_an_earlier_versions_split_is_not_taken_for_a_rating() {
    let error = distribution(json!({"labels": {"q": "1"}, "targets": {}})).unwrap_err();
    assert!(error.contains("could be an index"), "{error}");
}

#[test]
fn options_that_are_equal_in_nfc_are_refused() {
    let question = choice(&["café", "cafe\u{301}"]);
    let row = json!({"state": "x", "questions": {"q": question}, "labels": {"q": "café"}});
    let scratch = Scratch::new();
    let error = first_gold(scratch.write("rows.jsonl", row.to_string()), None).unwrap_err();
    assert!(error.contains("twice"), "{error}");
    assert!(fulmen_decision::Request::parse(&row.to_string()).is_err());
}

#[test]
fn a_cell_may_hold_a_box_or_a_soft_label_as_json_text() {
    let scratch = Scratch::new();
    let questions = json!({"cat": {"type": "box"}, "team": choice(&["a", "b"])});
    let table =
        "text;cat;team\nx;[0.1, 0.2, 0.6, 0.8];a\ny;FALSE;\"{\"\"a\"\": 1, \"\"b\"\": 3}\"\n";
    let options = RowOptions {
        questions: Some(scratch.write("questions.json", questions.to_string())),
        keeps_boxes: true,
        ..Default::default()
    };
    let rows = Dataset::open(&scratch.write("table.csv", table), &options)
        .unwrap()
        .rows;
    assert_eq!(rows[0].gold_boxes, [Some([0.1, 0.2, 0.6, 0.8].into())]);
    assert_eq!(rows[1].gold_boxes, [None]);
    assert_eq!(rows[1].golds[0].distribution(2), [0.25, 0.75]);
}

/// The options that a table with these labels is asked, and each row's right one.
fn table_question(labels: &[&str], trained: Value, is_training: bool) -> Result<Value, String> {
    let scratch = Scratch::new();
    let lines: Vec<String> = labels.iter().map(|label| format!("x,{label}\n")).collect();
    let table = scratch.write("table.csv", format!("text,label\n{}", lines.concat()));
    let options = RowOptions {
        trained: TrainedQuestions {
            questions: serde_json::from_value(trained).unwrap(),
            allows_new_labels: is_training,
            ..Default::default()
        },
        ..Default::default()
    };
    let rows = Dataset::open(&table, &options)
        .map_err(|error| error.to_string())?
        .rows;
    let options = &rows[0].request.questions[0].options;
    let keys: Vec<&String> = options.iter().map(|option| &option.key).collect();
    let golds: Vec<usize> = rows.iter().map(|row| row.golds[0].option).collect();
    Ok(json!([keys, golds]))
}

#[test]
fn inferred_options_keep_codes_apart_and_join_spellings() {
    let infer = |labels: &[&str]| table_question(labels, json!({}), false).unwrap();
    assert_eq!(
        infer(&["01", "1", "007"]),
        json!([["007", "01", "1"], [1, 2, 0]])
    );
    assert_eq!(infer(&["1.0", "2.0", "2"]), json!([["1", "2"], [0, 1, 1]]));
    assert_eq!(
        infer(&["1.0", "1.1", "1.10"]),
        json!([["1.0", "1.1", "1.10"], [0, 1, 2]])
    );
    assert_eq!(
        infer(&["cafe\u{301}", "café", "ｓｈｉｐ", "配送（遅延）"]),
        json!([["café", "ship", "配送（遅延）"], [0, 0, 1, 2]])
    );
}

#[test]
fn a_table_is_asked_the_trained_question_that_knows_its_labels() {
    let trained = || json!({"team": choice(&["c", "a", "b"]), "late": {"type": "noul"}});
    let ask = |labels: &[&str], is_training| table_question(labels, trained(), is_training);
    for is_training in [false, true] {
        assert_eq!(
            ask(&["b"], is_training).unwrap(),
            json!([["c", "a", "b"], [2]])
        );
        // Labels that no trained question knows belong to another task.
        assert_eq!(
            ask(&["x", "z"], is_training).unwrap(),
            json!([["x", "z"], [0, 1]])
        );
    }
    let error = ask(&["a", "new"], false).unwrap_err();
    assert!(
        error.contains("line 3") && error.contains("one of its options"),
        "{error}"
    );
    assert_eq!(
        ask(&["a", "new"], true).unwrap(),
        json!([["a", "new"], [0, 1]])
    );

    let alike = json!({"late": {"type": "noul"}, "angry": {"type": "noul"}});
    let error = table_question(&["yes"], alike, false).unwrap_err();
    assert!(error.contains("fit two questions"), "{error}");
}

#[test]
fn only_a_question_that_is_the_same_in_its_rows_recurs() {
    let scratch = Scratch::new();
    let row = |name: &str| {
        let own = json!({"type": "noul", "instructions": format!("Is {name} late?")});
        let questions = json!({"same": {"type": "noul"}, "own": own, name: {"type": "noul"}});
        let labels = json!({"same": true, "own": true, name: true});
        json!({"state": name, "questions": questions, "labels": labels}).to_string()
    };
    let rows = scratch.write("rows.jsonl", [row("Ann"), row("Bob")].join("\n"));
    let recurring = open(&rows, None).unwrap().recurring_questions();
    assert_eq!(json!(recurring), json!({"same": {"type": "noul"}}));
}
