//! Labelled rows in every format, and `split`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use fulmen_data::{Dataset, RowOptions};

use super::*;

const QUESTIONS: &str = r#"{"team": {"type": "choice", "criteria": {"ship": null, "bill": null}}, "angry": {"type": "noul"},
    "urgency": {"type": "score", "criteria": ["low", "mid", "high"]}}"#;

fn open(path: &str, questions: Option<&str>) -> Result<Dataset, String> {
    Dataset::open(
        Path::new(path),
        &RowOptions {
            questions: questions.map(Into::into),
            ..Default::default()
        },
    )
    .map_err(|error| error.to_string())
}

/// Each row's id, group and record, and then the distribution of each of its answers.
fn digest(data: &Dataset) -> Value {
    let rows = data.rows.iter().map(|row| {
        let answers = row
            .golds
            .iter()
            .zip(&row.request.questions)
            .map(|(gold, question)| gold.distribution(question.options.len()));
        json!([
            row.id,
            row.group,
            row.request.state,
            Vec::from_iter(answers)
        ])
    });
    rows.collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder
        .write_all(text.as_bytes())
        .and_then(|()| encoder.finish())
        .unwrap()
}

#[test]
fn each_tools_rows_are_known_without_a_flag() {
    let (scratch, questions) = (
        Scratch::new(),
        serde_json::from_str::<Value>(QUESTIONS).unwrap(),
    );
    let inside = |key: &str, answers: [Value; 3]| {
        let mut questions = questions.clone();
        questions
            .as_object_mut()
            .unwrap()
            .values_mut()
            .zip(answers)
            .for_each(|(question, answer)| question[key] = answer);
        questions
    };
    let (labels, plain) = (
        json!({"team": "bill", "angry": false, "urgency": 2}),
        [json!("bill"), json!(false), json!(2)],
    );
    let hard = json!([[0.0, 1.0], [0.0, 1.0], [0.0, 0.0, 1.0]]);
    let mut kev = inside("label", plain.clone());
    kev["team"]["target"] = json!({"ship": 1, "bill": 3});
    let teacher = Vec::from_iter(
        inside("answer", plain)
            .as_object()
            .unwrap()
            .values()
            .cloned(),
    );
    for (format, fields, id, group, answers) in [
        (
            "mlx-decision",
            json!({"id": "a", "labels": {"team": "bill", "angry": "false", "urgency": "2"}}),
            "a",
            None,
            hard.clone(),
        ),
        (
            "kev",
            json!({"questions": kev, "_meta": {"id": "a", "group_id": "g"}}),
            "a",
            Some("g"),
            json!([[0.25, 0.75], hard[1], hard[2]]),
        ),
        (
            "decider",
            json!({"questions": teacher, "id": "a"}),
            "a",
            None,
            hard.clone(),
        ),
        (
            "decisionformer",
            json!({"id": "a", "family": "g", "gold": labels}),
            "a",
            Some("g"),
            hard.clone(),
        ),
        (
            "decisionformer",
            json!({"id": "a", "answers": {"team": "bill"}, "targets": {"urgency": [1, 1, 2]}, "teachers": {"team": [1, 1], "angry": 0.25}}),
            "a",
            None,
            json!([hard[0], [0.25, 0.75], [0.25, 0.25, 0.5]]),
        ),
        (
            "laya",
            json!({"id": "a", "expected": {"angry": "yes", "urgency": 1.25}, "gold": {"angry": {"probabilities": {"false": 0.75, "true": 0.25}}}}),
            "a",
            None,
            json!([[0.25, 0.75], [0.0, 0.75, 0.25]]),
        ),
        (
            "Decision Index",
            json!({"id": "c", "expected": {"team": "bill", "angry": "no", "urgency": null}, "_evaluation": {"run_id": "d:c", "catalog_id": 4, "group_id": "c"}}),
            "d:c",
            Some("4:c"),
            json!([hard[0], hard[1]]),
        ),
        (
            "JevBench",
            json!({"id": "a", "group": "g", "questions": null, "question": questions["team"], "labels": ["bill", "ship"], "expected": "bill", "provenance": {"gold_probs": [0.75, 0.25]}}),
            "a",
            Some("g"),
            json!([[0.25, 0.75]]),
        ),
    ] {
        let mut row = json!({"state": "Late.", "questions": questions});
        row.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        let layouts = [
            format!("# A comment\n{row}\n"),
            format!("{:#}", json!([row])),
            format!("{row:#}"),
        ];
        for bytes in layouts
            .iter()
            .flat_map(|text| [text.clone().into_bytes(), gzip(text)])
        {
            let data = open(&scratch.write("rows", bytes), None).unwrap();
            assert_eq!(
                digest(&data),
                json!([[id, group, "Late.", answers]]),
                "{format}"
            );
            assert!(data.summary().contains(format), "{}", data.summary());
        }
    }
}

#[test]
fn rows_take_their_questions_from_a_task_or_a_dataset_file() {
    let scratch = Scratch::new();
    let task = "fields: {body: {}, name: {}}\nstate: {mail: '{name}: {body}'}\nquestions:\n  team:\n    type: choice\n    instructions: Who helps {name}?\n    \
        options: {ship: {criteria: parcels, signals: x}, no: nobody}\n  urgency: {type: score, instructions: When?, levels: {low: later, high: now}}\n";
    let row = r#"{"fields": {"body": "Late.", "name": "A"}, "answers": {"team": "no", "urgency": "high"}}"#;
    let data = open(
        &scratch.write("laya.jsonl", row),
        Some(&scratch.write("task.yaml", task)),
    )
    .unwrap();
    assert_eq!(
        digest(&data),
        json!([["line-1", null, {"mail": "A: Late."}, [[0.0, 1.0], [0.0, 1.0]]]])
    );
    let body = data.rows[0].request.to_body().unwrap();
    assert!(
        body.contains(r#""Who helps A?","criteria":{"ship":"parcels","no":"nobody"}"#)
            && body.contains(r#"["later","now"]"#),
        "{body}"
    );

    let answers = r#"{"team": {"column": "queue", "map": {"7": "bill"}, "left_out": ["9"]}}"#;
    scratch.write(
        "set/dataset.json",
        format!(r#"{{"format": 1, "questions": {QUESTIONS}, "answers": {answers}}}"#),
    );
    let rows = [
        json!({"values": {"queue": "7"}}),
        json!({"values": {"queue": "9"}}),
        json!({"labels": {"angry": true}}),
    ];
    let rows = rows
        .map(|row| row.to_string().replacen('{', r#"{"state":"x","#, 1))
        .join("\n");
    let data = open(&scratch.write("set/train.jsonl", &rows), None).unwrap();
    assert_eq!(
        digest(&data),
        json!([
            ["line-1", null, "x", [[0.0, 1.0]]],
            ["line-3", null, "x", [[1.0, 0.0]]]
        ])
    );
    let error = open(
        &scratch.write("set/train.jsonl", rows.replace('9', "8")),
        None,
    )
    .unwrap_err();
    assert!(
        error.contains("line 2") && error.contains("neither its map nor its left_out"),
        "{error}"
    );
}

#[test]
fn tables_as_people_save_them_read_like_clean_ones() {
    let scratch = Scratch::new();
    let questions = scratch.write("questions.json", QUESTIONS);
    let want = json!([
        [
            "1",
            null,
            "Late; \"very\", café",
            [[1.0, 0.0], [1.0, 0.0], [0.0, 0.75, 0.25]]
        ],
        ["2", null, "Two\nlines", [[0.0, 1.0], [0.0, 0.0, 1.0]]]
    ]);
    let clean = "id,text,team,angry,urgency\n1,\"Late; \"\"very\"\", café\",ship,true,1.25\n2,\"Two\nlines\",bill,,2\n";
    let german = "\u{feff}Tickets, März;;;;\r\n;;;;\r\nID;Text;Team;ANGRY;Urgency\r\n1;\"Late; \"\"very\"\", café\";Ship;TRUE;1,25\r\n\r\n;;;;\r\n2;\"Two\r\nlines\";BILL ;;High\r\n";
    let tabs = "\u{feff}id\ttext\tteam\tangry\turgency:1\turgency:2\n1\tLate; \"very\", café\tship\tyes\t75%\t25%\n2\t\"Two\nlines\"\tbill\t\t\t1";
    let texts = [
        clean.into(),
        german.into(),
        gzip(clean),
        tabs.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let parquets = ["snappy", "zstd", "gzip"].map(|compression| {
        fs::read(fixture(&format!("calibration/rows-{compression}.parquet"))).unwrap()
    });
    for (at, bytes) in texts.iter().chain(&parquets).enumerate() {
        assert_eq!(
            digest(&open(&scratch.write("table", bytes), Some(&questions)).unwrap()),
            want,
            "{at}"
        );
    }
    for at in (4..parquets[0].len()).step_by(3) {
        let mut damaged = parquets[0].clone();
        damaged[at] ^= 0x55;
        assert!(
            open(&scratch.write("table", damaged), Some(&questions))
                .err()
                .is_none_or(|error| error.contains("table"))
        );
    }

    let laya = open(
        &scratch.write(
            "laya.csv",
            "Text,Label\nLate.,ship\nFees?,Bill\nFees!,bill\n",
        ),
        None,
    )
    .unwrap();
    assert_eq!(
        Vec::from_iter(laya.rows.iter().map(|row| row.golds[0].option)),
        [1, 0, 0]
    );
}

#[test]
fn what_is_ambiguous_is_named() {
    let scratch = Scratch::new();
    let stars = r#"{"stars": {"type": "score", "criteria": ["1", "2", "3"]}}"#;
    let cases = r#"{"kind": {"criteria": {"US": null, "us": null}}}"#;
    for (table, questions, cause) in [
        (
            "text,stars\na,1\n",
            Some(stars),
            "line 2: question \"stars\": 1 could be an index, or count as the level \"1\"",
        ),
        (
            "text,stars\na,1.5\n",
            Some(r#"{"stars": {"type": "score", "criteria": ["1. bad", "2-ok", "3"]}}"#),
            "could be an index",
        ),
        (
            "text,stars:1,stars:2\na,1,1\n",
            Some(stars),
            "could be an index",
        ),
        (
            "text,team:ship,angry,urgncy\na,1,no,1\n",
            Some(QUESTIONS),
            "no \"urgency\"",
        ),
        (
            "text,label\na,x\ntext,label\nb,y\n",
            None,
            "line 3: it repeats the header",
        ),
        (
            "text,question,label\na,b,x\na,c,y\n",
            None,
            "its own question",
        ),
        (
            "text,q\na,yes\n",
            Some("questions: {q: {type: NOUL}}\nanswers: {q: {colum: q}}"),
            "\"colum\"",
        ),
        (
            "text,kind\na,Us\n",
            Some(cases),
            "could be \"US\" or \"us\"",
        ),
        (
            "text,kind,Kind\na,us,us\n",
            Some(cases),
            "have the same name",
        ),
        (
            "subject,body,kind\na,b,us\n",
            Some(cases),
            "name the record's columns",
        ),
        (
            "text,team,angry,urgency\na,ship,no,1,25\n",
            Some(QUESTIONS),
            "line 2: it has 5 cells and the header 4",
        ),
        ("text,team\na,ship\n", Some(QUESTIONS), "no \"angry\""),
        ("body,team\na,ship\n", None, "--questions"),
        ("PK\u{3}\u{4}", None, "save it as CSV"),
    ] {
        let questions = questions.map(|questions| scratch.write("questions.json", questions));
        let error = open(&scratch.write("table.csv", table), questions.as_deref()).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn every_bad_line_is_listed_and_skipped_only_on_request() {
    let scratch = Scratch::new();
    let bad = |at: usize| {
        learnable_rows(at..at + 1)
            .replace("\"q\":true", &format!("\"q\":\"x{at}\""))
            .replace("\"q\":false", &format!("\"q\":\"x{at}\""))
    };
    let long = learnable_rows(0..1).replace("it's", &"word ".repeat(2000));
    let rows = scratch.write(
        "rows.jsonl",
        learnable_rows(0..2) + &String::from_iter((3..33).map(bad)) + "{\n{\n" + &long,
    );
    let (model, mut causes) = (
        fixture("llama"),
        Vec::from_iter((3..33).map(|line| format!("line {line}: question"))),
    );
    causes.extend(["lines 33-34: not valid JSON".into(), "--skip-bad".into()]);
    assert_fails(
        &mut fulmen(&["eval", "--model", &model, "--data", &rows]),
        &Vec::from_iter(causes.iter().map(String::as_str)),
    );
    let (scores, notices) = result_of(
        &mut fulmen(&["eval", "--model", &model, "--data", &rows, "--skip-bad"]),
        "",
    );
    assert!(
        scores["overall"]["count"] == 2
            && notices.contains("left out 32 bad lines")
            && notices.contains("line 35"),
        "{notices}"
    );
}

#[test]
fn a_table_serves_every_command() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let table = scratch.write("rows.csv", "text;late\nOn time;no\nLate;yes\nLost;maybe\n");
    let flags = [
        "--model",
        &model,
        "--data",
        &table,
        "--skip-bad",
        "--questions",
        &scratch.write("q.yaml", "late: {type: noul}"),
    ];
    for (command, count) in [
        (
            &["train", "--out", &scratch.path("adapter")][..],
            "/questions",
        ),
        (&["read", "--out", &scratch.path("reads")], "/count"),
        (&["eval"], "/overall/count"),
        (
            &["export", "--to", "F16", "--out", &scratch.path("release")],
            "/artifacts/0/gate/count",
        ),
    ] {
        assert_eq!(run(&[command, &flags].concat()).pointer(count).unwrap(), 2);
    }
}

#[test]
fn a_split_keeps_groups_and_records_together_and_loses_no_row() {
    let scratch = Scratch::new();
    let rows = Vec::from_iter((0..600).map(|at| {
        let (group, record) = ((at < 300).then_some(at / 3), if (300..400).contains(&at) { at - 300 } else { at });
        json!({"id": at, "group": group, "family": at / 500, "state": format!("r{record}"), "questions": {"q": {"type": "noul"}}, "labels": {"q": (at != 7).then_some(true)}})
    }));
    let data = scratch.write("rows.jsonl", jsonl(rows.clone()));
    let split = |out: &str, seed: &str| {
        run(&[
            "split",
            "--data",
            &data,
            "--out",
            &scratch.path(out),
            "--seed",
            seed,
        ]);
        ["train", "calibration", "test"]
            .map(|part| lines_of(&scratch.path(&format!("{out}/{part}.jsonl"))))
    };
    let parts = split("a", "1");
    assert!(parts == split("b", "1") && parts != split("c", "2"));
    let mut all = parts.concat();
    all.sort_by_key(|row| row["id"].as_u64());
    assert_eq!(all, rows);
    for key in ["group", "state"] {
        let values = |rows: &[Value]| {
            BTreeSet::from_iter(
                rows.iter()
                    .filter(|row| !row[key].is_null())
                    .map(|row| row[key].to_string()),
            )
            .len()
        };
        assert_eq!(
            parts.iter().map(|part| values(part)).sum::<usize>(),
            values(&rows)
        );
    }
    assert_close(
        &parts.each_ref().map(|part| part.len() as f64),
        &[480.0, 60.0, 60.0],
        2.0,
        "rows",
    );
    assert_close(
        &parts
            .each_ref()
            .map(|part| part.iter().filter(|row| row["family"] == 1).count() as f64),
        &[80.0, 10.0, 10.0],
        3.0,
        "a family",
    );

    let (table, questions) = (
        scratch.write(
            "t.csv",
            "text,team,angry,urgency\na,ship,no,0.5\nb,bill,,1\n",
        ),
        scratch.write("q.json", QUESTIONS),
    );
    let mut command = fulmen(&[
        "split",
        "--data",
        &table,
        "--questions",
        &questions,
        "--out",
        &scratch.path("d"),
    ]);
    assert_fails(&mut command, &["2 groups leave none"]);
    result_of(command.args(["--shares", "all=1"]), "");
    let answers = |data: Dataset| Vec::from_iter(data.rows.into_iter().map(|row| row.golds));
    assert_eq!(
        answers(open(&scratch.path("d/all.jsonl"), None).unwrap()),
        answers(open(&table, Some(&questions)).unwrap())
    );
}
