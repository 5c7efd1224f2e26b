//! Rows that share their questions, streams of rows, and the fingerprints of both.

use std::sync::Arc;

use fulmen_data::{Dataset, Flaw, Read, Row, RowStream, TrainedOn};
use fulmen_decision::AttentionMode;
use serde_json::{Value, json};

use crate::support::{QUESTIONS, Scratch, open};

fn to_jsonl(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn assert_shares_questions(dataset: &Dataset) {
    let first = &dataset.rows[0].request.questions[0];
    for row in &dataset.rows {
        assert!(Arc::ptr_eq(&row.request.questions[0], first));
    }
}

#[test]
fn shared_questions_give_the_rows_that_spelled_out_ones_give() {
    let scratch = Scratch::new();
    let mut rows = [
        json!({"state": "a", "labels": {"team": "Bill", "angry": "no", "urgency": "high"}}),
        json!({"state": "b", "labels": {"team": "ship", "urgency": "1"}, "targets": {"angry": 1}}),
        json!({"state": {"c": 1}, "expected": {"team": "ship", "urgency": 1.25}, "debug": true}),
    ];
    let questions = scratch.write("q.json", format!("{{\"questions\": {QUESTIONS}}}"));
    let by_flag = scratch.write("flag.jsonl", to_jsonl(&rows));
    let by_flag = open(&by_flag, Some(&questions)).unwrap();
    let mut open_with = |questions: Value| {
        for row in &mut rows {
            row["questions"] = questions.clone();
        }
        open(&scratch.write("rows.jsonl", to_jsonl(&rows)), None).unwrap()
    };
    let by_name = open_with(json!("q.json"));
    let spelled_out = open_with(serde_json::from_str(QUESTIONS).unwrap());

    for dataset in [&by_flag, &by_name, &spelled_out] {
        assert_shares_questions(dataset);
        assert_eq!(dataset.rows.len(), 3);
        for (row, expected) in dataset.rows.iter().zip(&spelled_out.rows) {
            assert_eq!(row.request, expected.request);
            assert_eq!(row.golds, expected.golds);
        }
    }
}

#[test]
fn questions_whose_prompts_differ_are_not_shared() {
    let scratch = Scratch::new();
    let rows = [json!({"a": 1, "b": 2}), json!({"b": 2, "a": 1})].map(|instructions| {
        let question = json!({"type": "noul", "instructions": instructions});
        json!({"state": "", "questions": {"q": question}, "labels": {"q": true}})
    });
    let dataset = open(&scratch.write("rows.jsonl", to_jsonl(&rows)), None).unwrap();
    let spelled = |row: &Row| row.request.questions[0].to_json().to_document();
    assert_ne!(spelled(&dataset.rows[0]), spelled(&dataset.rows[1]));
}

#[test]
fn a_stream_gives_the_rows_that_a_dataset_holds() {
    let scratch = Scratch::new();
    // The rows fill several chunks, and every seventh has no label.
    let mut text = String::from("text,label\n");
    for number in 0..5000 {
        text += &format!(
            "r{number},{}\n",
            ["", "a", "b", "c", "a", "b", "c"][number % 7]
        );
    }
    let path = scratch.write("rows.csv", text);
    let dataset = open(&path, None).unwrap();
    assert_shares_questions(&dataset);

    let mut stream = RowStream::open(&path, &Default::default()).unwrap();
    assert_eq!(stream.sha256, dataset.sha256);
    assert_eq!(stream.summary(), dataset.summary());
    stream.shard("2/3".parse().unwrap()).unwrap();
    let total = dataset.rows.len();
    let expected = dataset.rows[total / 3..2 * total / 3].iter().step_by(5);
    let rows: Vec<_> = stream.rows(|position| position % 5 == 0).collect();
    assert_eq!(rows.len(), expected.len());
    for (item, expected) in rows.into_iter().zip(expected) {
        let (_, row) = item.unwrap();
        assert_eq!((&row.id, &row.golds), (&expected.id, &expected.golds));
    }
}

#[test]
fn a_stream_fails_once_an_image_of_its_rows_has_changed() {
    let scratch = Scratch::new();
    let write_image = |name: &str| {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/images");
        scratch.write(
            "photo.png",
            std::fs::read(format!("{folder}/{name}")).unwrap(),
        );
    };
    write_image("colour.png");
    let questions = json!({"q": {"type": "noul"}});
    let row =
        json!({"state": "", "image": "photo.png", "questions": questions, "labels": {"q": 1}});
    let path = scratch.write("rows.jsonl", to_jsonl(&[row]));
    let stream = RowStream::open(&path, &Default::default()).unwrap();
    write_image("wide.png");
    let error = stream.rows(|_| true).next().unwrap().unwrap_err();
    assert!(error.to_string().contains("line 1 has changed"), "{error}");
}

#[test]
fn a_file_with_countless_different_errors_lists_only_the_first_causes() {
    let scratch = Scratch::new();
    let questions = scratch.write("q.json", r#"{"label": {"type": "noul"}}"#);
    let rows: String = (0..1500).map(|n| format!("r,x{n}\n")).collect();
    let path = scratch.write("rows.csv", format!("text,label\n{rows}"));
    let message = open(&path, Some(&questions)).unwrap_err().to_string();
    assert!(message.contains("x999"));
    assert!(message.contains("lines 1002-1501: they have further errors"));
}

#[test]
fn a_question_that_was_trained_on_is_recognized_in_any_unicode_form() {
    let scratch = Scratch::new();
    let open_form = |accented_e: &str| {
        let question = json!({"type": "noul", "instructions": format!("Ferm{accented_e}?")});
        let state = format!("Caf{accented_e}");
        let row = json!({"state": state, "questions": {"q": question}, "labels": {"q": true}});
        open(&scratch.write("rows.jsonl", to_jsonl(&[row])), None).unwrap()
    };
    let composed = open_form("\u{e9}");
    let decomposed = open_form("e\u{301}");
    let recognizes = |list: &TrainedOn, dataset: &Dataset| {
        let mut reads: [Read; 1] = [dataset.rows[0].read(0, AttentionMode::Causal, vec![0.0; 2])];
        list.mark(&mut reads);
        let is_marked = reads[0].flaw == Some(Flaw::TrainedOn);
        assert_eq!(dataset.held_out(list).is_none(), is_marked);
        is_marked
    };

    for (trained, scored) in [(&composed, &decomposed), (&decomposed, &composed)] {
        let mut list = TrainedOn::default();
        assert!(!recognizes(&list, scored));
        list.add(trained);
        assert!(recognizes(&list, scored));
    }
    // These are the fingerprints that Fulmen 0.1.0 stored for the two rows.
    for (stored, scored) in [
        ("aec1413541a9e3b4", &composed),
        ("2bb9ea87e3a5b21a", &decomposed),
    ] {
        let list = serde_json::from_value(json!({"fingerprints": [stored]})).unwrap();
        assert!(recognizes(&list, scored));
    }
}
