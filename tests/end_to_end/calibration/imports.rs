//! Reads from result files and records, and the checks on them.

use fulmen_decision::softmax;

use super::*;

const APPLIED: [f64; 3] = [0.75, 0.8, 0.65];
const APPLIED_FLAG: &str = "choice=0.75,noul=0.8,score=0.65";

/// One of the fixture's reads, as a question that a server answered at [`APPLIED`].
pub struct Asked {
    pub id: String,
    pub question: Value,
    keys: Vec<String>,
    gold: usize,
    target: Value,
    shares: Vec<f64>,
}

pub fn asked() -> Vec<Asked> {
    let reads = lines_of(&fixture("reads.jsonl"))
        .into_iter()
        .skip(1)
        .enumerate();
    let asked = reads.map(|(at, read)| {
        let mut keys: Vec<String> = serde_json::from_value(read["options"].clone()).unwrap();
        let criteria = [
            keys.iter().map(|key| (key.clone(), Value::Null)).collect(),
            Value::Null,
            json!(keys),
        ];
        if at / 100 == 1 {
            keys = vec!["yes".into(), "no".into()];
        }
        Asked {
            id: format!("item-{at}"),
            question: json!({"type": read["type"], "criteria": criteria[at / 100]}),
            gold: read["gold"].as_u64().unwrap() as usize,
            shares: softmax(&numbers(&read["logits"]), APPLIED[at / 100]),
            target: read["target"].clone(),
            keys,
        }
    });
    asked.collect()
}

impl Asked {
    pub fn item(&self) -> Value {
        let expected = if self.question["type"] == "score" {
            json!(self.gold)
        } else {
            json!(self.keys[self.gold])
        };
        json!({"id": self.id, "state": self.id, "question": self.question, "labels": self.keys, "expected": expected, "provenance": {"gold_probs": self.target}})
    }

    /// The keys are in another order than the options.
    fn probabilities(&self) -> Value {
        self.keys
            .iter()
            .cloned()
            .zip(self.shares.iter().copied())
            .rev()
            .collect()
    }

    fn result(&self) -> Value {
        json!({"task_id": self.id, "status": "ok", "ok": true, "valid": true, "probs": self.probabilities(), "model": "m"})
    }

    pub fn response(&self) -> Value {
        let answer = if self.question["type"] == "noul" {
            json!({"noul": self.shares[0]})
        } else {
            json!({"probabilities": self.probabilities()})
        };
        json!({"model": "m", "answers": {"q": answer}})
    }
}

fn temperatures(result: &Value) -> Vec<f64> {
    numbers(&column(&result["fits"], "temperature"))
}

#[test]
fn jevbench_results_are_joined_to_their_items_and_the_applied_temperature_is_undone() {
    let (scratch, asked) = (Scratch::new(), asked());
    let [easy, hard] = [("easy.jsonl", &asked[..150]), ("hard.jsonl", &asked[150..])]
        .map(|(name, part)| scratch.write(name, jsonl(part.iter().map(Asked::item))));
    let results = scratch.write(
        "results.jsonl",
        jsonl(asked.iter().rev().map(Asked::result)),
    );
    let command =
        |flags: &[&str]| fulmen(&[flags, &["--reads", &results, "--data", &easy, &hard]].concat());

    let published = repository("calibration/h2o-lightning-4b.json");
    for applied in [APPLIED_FLAG, &published] {
        let result = result_of(&mut command(&["calibrate", "--applied", applied]), "").0;
        assert_close(
            &temperatures(&result),
            &scipys_temperatures(),
            1e-5,
            applied,
        );
        assert_eq!(
            (column(&result["fits"], "previous"), &result["findings"]),
            (json!(APPLIED), &json!([]))
        );
    }
    let (result, notices) = result_of(&mut command(&["calibrate"]), "");
    let factors = Vec::from_iter(
        scipys_temperatures()
            .iter()
            .zip(APPLIED)
            .map(|(best, applied)| best / applied),
    );
    assert_close(&temperatures(&result), &factors, 1e-5, "factors");
    assert!(notices.contains("a factor on those"), "{notices}");
    assert_fails(
        &mut command(&["calibrate", "--out", &scratch.path("c.json")]),
        &["--applied"],
    );

    let reads = scratch.path("reads.jsonl");
    result_of(&mut command(&["read", "--out", &reads]), "");
    assert_eq!(
        [&lines_of(&reads)[1]["tier"], &lines_of(&reads)[300]["tier"]],
        ["easy", "hard"]
    );
    assert_close(
        &temperatures(&run(&[
            "calibrate",
            "--reads",
            &reads,
            "--applied",
            APPLIED_FLAG,
        ])),
        &scipys_temperatures(),
        1e-5,
        "stored",
    );
    assert_fails(&mut fulmen(&["eval", "--reads", &results]), &["--data"]);
    assert_fails(
        &mut fulmen(&["eval", "--reads", &results, "--data", &easy]),
        &["lines 1-150: no item has its id"],
    );
    assert_fails(
        &mut fulmen(&["eval", "--reads", &fixture("reads.jsonl"), "--applied", "2"]),
        &["hold no temperature"],
    );
}

#[test]
fn decision_index_results_keep_the_last_answer_and_know_second_reads() {
    let (scratch, asked) = (Scratch::new(), asked());
    let rows = asked[..200].iter().map(|one| {
        json!({"state": one.id, "questions": {"q": one.question}, "expected": {"q": one.item()["expected"]}, "_evaluation": {"run_id": one.id}})
    });
    let mut results = vec![json!({"run_id": "item-0", "status": "error"})];
    results.extend(
        asked[..200]
            .iter()
            .map(|one| json!({"run_id": one.id, "status": "ok", "response": one.response()})),
    );
    let flags = [
        "calibrate",
        "--applied",
        APPLIED_FLAG,
        "--data",
        &scratch.write("rows.jsonl", jsonl(rows)),
        "--reads",
        &scratch.path("results.jsonl"),
    ];
    scratch.write("results.jsonl", jsonl(results.clone()));
    assert_close(
        &temperatures(&run(&flags)),
        &scipys_temperatures()[..2],
        1e-5,
        "the Decision Index",
    );

    results[2]["response"]["answers"]["q"]["orders"] = json!(2);
    results[3]["response"]["effort_used"] = json!({"passes_per_decision": 2});
    results[4] = json!({"run_id": "item-3", "status": "unsupported"});
    scratch.write("results.jsonl", jsonl(results.clone()));
    let (result, notices) = result_of(&mut fulmen(&flags), "");
    assert_eq!(
        [&result["fits"][0]["count"], &result["fits"][0]["left_out"]],
        [97, 2]
    );
    assert!(
        [
            "2 answers are means",
            "1 results are \"unsupported\"",
            "1 lines repeat an id"
        ]
        .iter()
        .all(|text| notices.contains(text)),
        "{notices}"
    );

    results[5]["response"]["model"] = json!("other");
    scratch.write("results.jsonl", jsonl(results));
    assert_fails(&mut fulmen(&flags), &["several models"]);
}

#[test]
fn floored_and_rounded_answers_are_found_and_do_not_bend_the_fit() {
    let (scratch, mut asked) = (Scratch::new(), asked());
    let is_floored = Vec::from_iter(
        asked
            .iter()
            .map(|one| one.question["type"] == "noul" && (0.199..0.801).contains(&one.shares[0])),
    );
    for (one, _) in asked
        .iter_mut()
        .zip(&is_floored)
        .filter(|(_, is_floored)| **is_floored)
    {
        one.shares = if one.shares[0] >= 0.5 {
            vec![0.801, 0.199]
        } else {
            vec![0.199, 0.801]
        };
    }
    asked[..100]
        .iter_mut()
        .flat_map(|one| &mut one.shares)
        .for_each(|share| *share = (*share * 1e3).round() / 1e3);
    let saturated = asked[..100]
        .iter()
        .filter(|one| {
            one.shares.iter().filter(|&&share| share > 0.0).count() == 1
                || one.shares[one.gold] == 0.0
        })
        .count();
    let (items, results) = (
        scratch.write("items.jsonl", jsonl(asked.iter().map(Asked::item))),
        scratch.write("results.jsonl", jsonl(asked.iter().map(Asked::result))),
    );
    let result = run(&[
        "calibrate",
        "--reads",
        &results,
        "--data",
        &items,
        "--applied",
        APPLIED_FLAG,
    ]);
    let floored = is_floored.iter().filter(|&&is_floored| is_floored).count();
    assert_eq!(
        column(&result["findings"], "kind"),
        json!(["floored", "saturated", "rounded"])
    );
    assert_eq!(
        column(&result["fits"], "left_out"),
        json!([saturated, floored, 0])
    );
    assert_eq!(result["calibration"]["causal"]["noul_floor"], 0.801);
    let unfloored = run(&[
        "calibrate",
        "--reads",
        &changed_reads(&scratch, |at, read| (!is_floored[at]).then_some(read)),
    ]);
    assert_close(
        &temperatures(&result)[1..],
        &temperatures(&unfloored)[1..],
        1e-5,
        "without the floored reads",
    );
    assert_close(
        &temperatures(&result)[..1],
        &scipys_temperatures()[..1],
        0.3,
        "rounded to three digits",
    );
}

#[test]
fn records_of_probabilities_read_the_same_as_json_and_as_a_table() {
    let scratch = Scratch::new();
    let nouls = &asked()[100..200];
    let records = nouls
        .iter()
        .map(|one| json!({"type": "noul", "probs": [one.shares[1], one.shares[0]], "gold": 1 - one.gold}));
    let rows = nouls.iter().map(|one| {
        format!(
            "Noul;{};{};{}\r\n",
            one.shares[0], one.shares[1], one.keys[one.gold]
        )
        .replace('.', ",")
    });
    for text in [
        jsonl(records),
        format!(
            "Export\r\nType;Prob:Yes;Prob:No;Gold\r\n{}",
            String::from_iter(rows)
        ),
    ] {
        let result = run(&[
            "calibrate",
            "--reads",
            &scratch.write("records", text),
            "--applied",
            "0.8",
        ]);
        assert_close(
            &temperatures(&result),
            &scipys_temperatures()[1..2],
            1e-5,
            "records",
        );
    }
}

#[test]
fn repeats_and_training_rows_are_recognized() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let (train, adapter) = (
        scratch.write("train.jsonl", learnable_rows(0..8)),
        scratch.path("adapter"),
    );
    run(&[
        "train", "--model", &model, "--data", &train, "--out", &adapter,
    ]);
    let rows = scratch.write(
        "rows.jsonl",
        learnable_rows(5..12)
            + &learnable_rows(10..12).replace("it's", "It's ").replacen(
                "\"q\":true",
                "\"q\":false",
                1,
            ),
    );
    for flags in [
        &["--model", &adapter][..],
        &["--model", &model, "--trained-on", &train],
    ] {
        let findings = run(&[&["eval", "--data", &rows], flags].concat())["findings"].take();
        assert_eq!(
            (column(&findings, "kind"), column(&findings, "count")),
            (
                json!(["trained_on", "duplicates", "contradictions"]),
                json!([3, 2, 1])
            )
        );
    }
}
