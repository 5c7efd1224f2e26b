//! No figure and no temperature comes from rows that the model was trained or tuned on.

use std::fs;
use std::ops::Range;
use std::process::Command;

use fulmen_data::{Dataset, SeparatedRows};
use serde_json::{Value, json};

use crate::support::*;

/// Trains an adapter on the rows `0..48`, which it leaves in `train.jsonl`.
fn trained_adapter(scratch: &Scratch) -> String {
    let rows = scratch.write("train.jsonl", learnable_rows(0..48));
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", &fixture("llama"), "--data", &rows]);
    command.args(["--out", &adapter, "--method", "label-rows"]);
    command.args(["--learning-rate", "0.01", "--epochs", "20"]);
    result_of(&mut command, "");
    adapter
}

fn rows_file(scratch: &Scratch, ids: Range<usize>) -> String {
    scratch.write(&format!("rows-{ids:?}.jsonl"), learnable_rows(ids))
}

fn export_command(scratch: &Scratch, model: &str, format: &str) -> Command {
    let mut command = fulmen(&["export", "--model", model, "--to", format, "--overwrite"]);
    command.args(["--no-self-check", "--out", &scratch.path("release")]);
    command
}

/// How many questions of `rows` `eval` recognizes as trained on. `source` names the model.
pub fn trained_count(source: &[&str], rows: &str) -> u64 {
    let (result, _) = result_of(fulmen(&["eval", "--data", rows]).args(source), "");
    let findings = result["findings"].as_array().unwrap();
    let finding = findings.iter().find(|entry| entry["kind"] == "trained_on");
    finding.map_or(0, |finding| finding["count"].as_u64().unwrap())
}

#[test]
fn trained_rows_are_recognized_wherever_the_model_goes() {
    let scratch = Scratch::new();
    let moved = scratch.path("moved");
    fs::rename(trained_adapter(&scratch), &moved).unwrap();
    let rows = rows_file(&scratch, 45..50);
    let assert_recognized = |model: &str| {
        assert_eq!(trained_count(&["--model", model], &rows), 3, "{model}");
    };
    assert_recognized(&moved);
    assert_recognized(&export(&scratch, &moved, "safetensors", &[]));

    let file = export(&scratch, &moved, "F32", &["--stock"]);
    assert_recognized(&file.replace("-F32", "-stock-F32"));
    let alone = scratch.write("alone/renamed.gguf", fs::read(file).unwrap());
    let calibration = repository("calibration/h2o-lightning-4b.json");
    run(&[
        "calibrate",
        "--calibration",
        &calibration,
        "--apply",
        &alone,
    ]);
    assert_recognized(&alone);
    assert_recognized(&export(&scratch, &alone, "F16", &[]));

    let server = Server::start(&["serve", "--model", &alone]);
    assert_eq!(trained_count(&["--endpoint", &server.url], &rows), 3);

    let more = rows_file(&scratch, 49..51);
    let continued = scratch.path("continued");
    run(&[
        "train", "--model", &alone, "--data", &more, "--out", &continued,
    ]);
    assert_eq!(trained_count(&["--model", &continued], &rows), 4);
}

#[test]
fn the_gate_and_the_refit_leave_out_trained_rows() {
    let scratch = Scratch::new();
    let adapter = trained_adapter(&scratch);
    let held_out = rows_file(&scratch, 48..96);
    let fit = &run(&["calibrate", "--model", &adapter, "--data", &held_out])["fits"][0];

    let gate = scratch.write(
        "gate.jsonl",
        learnable_rows(0..5) + &learnable_rows(96..104),
    );
    let mut command = export_command(&scratch, &adapter, "F32");
    command.args(["--data", &gate, "--refit"]);
    command.args(["--calibration-data", &rows_file(&scratch, 10..96)]);
    let (manifest, notices) = result_of(&mut command, "");
    let artifact = &manifest["artifacts"][0];
    assert_eq!(artifact["gate"]["count"], 8);
    assert_close(
        &[artifact["calibration"]["causal"]["noul"].as_f64().unwrap()],
        &[fit["temperature"].as_f64().unwrap()],
        1e-3,
        "the refit",
    );
    let card = fs::read_to_string(scratch.path("release/README.md")).unwrap();
    for note in ["the gate leaves out 5 ", "the refit leaves out 38 "] {
        assert!(notices.contains(note), "{notices}");
        assert!(card.contains(note), "{card}");
    }
}

#[test]
fn trained_rows_alone_are_refused_on_any_machine() {
    let scratch = Scratch::new();
    let adapter = trained_adapter(&scratch);
    let train = scratch.path("train.jsonl");
    let some = rows_file(&scratch, 0..40);
    let export = || export_command(&scratch, &adapter, "F32");
    assert_fails(export().args(["--data", &some]), &["none for the gate"]);
    assert_fails(
        export().args(["--refit", "--calibration-data", &some]),
        &["none for the refit"],
    );
    assert_fails(
        &mut fulmen(&["calibrate", "--model", &adapter, "--data", &some]),
        &["40 questions were in the training data", "no temperature"],
    );

    let export_elsewhere = || {
        let mut command = export();
        command.env("FULMEN_HOME", scratch.path("other-machine"));
        command.args(["--base", &fixture("llama")]);
        command
    };
    let flag_sets: [&[&str]; 2] = [
        &["--data", &train],
        &["--data", &some, "--trained-on", &train],
    ];
    for flags in flag_sets {
        assert_fails(export_elsewhere().args(flags), &["none for the gate"]);
    }
}

#[test]
fn tuning_and_scoring_share_no_record_and_no_group() {
    let scratch = Scratch::new();
    // Rows 0 and 1 are one group, and so on.
    let open = |ids: Range<usize>| {
        let mut text = String::new();
        for id in ids {
            let row: Value = serde_json::from_str(&learnable_rows(id..id + 1)).unwrap();
            let names = json!({"id": id.to_string(), "group": format!("g{}", id / 2)});
            text += &format!("{}\n", with(&row, names));
        }
        let path = scratch.write("rows.jsonl", text);
        Dataset::open(path.as_ref(), &Default::default()).unwrap()
    };
    for (tuning, scoring, tuning_count, scoring_count) in [
        (0..4, 4..12, 4, 8),
        (0..12, 5..12, 4, 7),
        (0..3, 0..12, 3, 8),
        (0..12, 0..12, 6, 6),
    ] {
        let rows = SeparatedRows::new(&open(tuning), &open(scoring)).unwrap();
        assert_eq!(rows.tuning.rows.len(), tuning_count);
        assert_eq!(rows.scoring.rows.len(), scoring_count);
        assert_ne!(rows.tuning.sha256, rows.scoring.sha256);
        for row in &rows.tuning.rows {
            assert!(rows.scoring.rows.iter().all(|own| own.group != row.group));
        }
    }
    assert!(SeparatedRows::new(&open(0..2), &open(0..2)).is_err());
}

#[test]
fn one_file_is_split_only_if_the_export_is_tuned() {
    let scratch = Scratch::new();
    let adapter = trained_adapter(&scratch);
    let rows = rows_file(&scratch, 48..144);
    let export = |flags: &[&str]| {
        let mut command = export_command(&scratch, &adapter, "F32");
        result_of(command.args(["--data", &rows]).args(flags), "").0["artifacts"][0].take()
    };
    assert_eq!(export(&[])["gate"]["count"], 96);
    let flag_sets: [&[&str]; 2] = [&["--refit"], &["--refit", "--calibration-data", &rows]];
    for flags in flag_sets {
        let artifact = export(flags);
        assert_eq!(artifact["gate"]["count"], 48);
        assert_eq!(artifact["calibration"]["fits"][0]["count"], 48);
    }

    let mut command = fulmen(&["calibrate", "--model", &adapter, "--data", &rows]);
    result_of(command.args(["--always-refit", "--apply", &adapter]), "");
    export(&[]);
    let card = fs::read_to_string(scratch.path("release/README.md")).unwrap();
    assert!(card.contains("fitted on the gate's rows"), "{card}");
}

/// A command that runs a recipe for the Llama fixture, which has these further `keys`.
fn run_command(scratch: &Scratch, keys: &str) -> Command {
    let recipe = format!("model = '{}'\n{keys}", fixture("llama"));
    let recipe = scratch.write("recipe.toml", recipe);
    fulmen(&["run", &recipe, "--out", &scratch.path("run")])
}

#[test]
fn a_run_scores_no_row_that_it_trains_or_calibrates_on() {
    let scratch = Scratch::new();
    scratch.write("train.jsonl", learnable_rows(0..8));
    scratch.write("test.jsonl", learnable_rows(5..20));
    let keys = "data.train = 'train.jsonl'\ndata.test = 'test.jsonl'\n";
    let (report, notices) = result_of(&mut run_command(&scratch, keys), "");
    assert!(notices.contains("leave out 3 questions"), "{notices}");
    assert_eq!(report["before"]["overall"]["count"], 12);
    assert_eq!(report["after"]["overall"]["count"], 12);

    // The recipe sets no limits. On a machine that has no record of the adapter, it still runs.
    let mut command = run_command(&scratch, &format!("{keys}data.calibration = 'test.jsonl'"));
    let output = finish(command.env("FULMEN_HOME", scratch.path("other")), "");
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("no limits"), "{text}");
    let ids_in = |file: &str| -> Vec<String> {
        let path = scratch.path(&format!("run/{file}.jsonl"));
        let reads = fulmen_data::Reads::open(path.as_ref()).unwrap().reads;
        reads.into_iter().map(|read| read.id).collect()
    };
    let scored = ids_in("test-reads-after");
    assert_eq!(scored.len(), 12);
    let fitted = ids_in("calibration-reads");
    assert!(fitted.iter().all(|id| !scored.contains(id)));

    let keys = "data.train = 'train.jsonl'\ndata.test = 'train.jsonl'\n";
    let (report, notices) = result_of(&mut run_command(&scratch, keys), "");
    assert!(notices.contains("the run has no scores"), "{notices}");
    assert!(report.get("after").is_none());
    let gated = format!("{keys}export.gates.default.min_same_answers = 0.5");
    assert_fails(&mut run_command(&scratch, &gated), &["held-out rows"]);
}

#[test]
fn a_run_with_one_file_scores_half_of_it_if_the_rest_is_for_tuning() {
    let scratch = Scratch::new();
    scratch.write("test.jsonl", learnable_rows(0..12));
    for key in ["data.calibration = 'test.jsonl'", "export.to = ['Q4_K_M']"] {
        let keys = format!("data.test = 'test.jsonl'\n{key}");
        let (report, _) = result_of(&mut run_command(&scratch, &keys), "");
        assert_eq!(report["manifest"]["artifacts"][0]["gate"]["count"], 6);
        assert_eq!(report["after"]["overall"]["count"], 6);
    }
}
