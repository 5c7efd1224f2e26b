//! The lessons and the balanced order with which a base model starts.

use super::resuming::kill_after_events;
use super::*;

const PLAIN: [&str; 4] = ["--lessons", "0", "--balance", "false"];

fn team_question() -> Value {
    json!({"team": {"criteria": {"!!!!!!": null, "zzzzzz": null}}})
}

/// A folder with 64 rows, which are just enough for a head start.
fn scratch_with_rows() -> (Scratch, String) {
    let row = |id: usize| {
        let label = ["!!!!!!", "zzzzzz"][id % 2];
        let labels = json!({"team": label});
        let row = json!({"state": id.to_string(), "questions": team_question(), "labels": labels});
        format!("{row}\n")
    };
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", (0..64).map(row).collect::<String>());
    (scratch, data)
}

fn epochs_of(out: &str) -> Vec<f64> {
    column(&logged_events(out, "step"), "/epoch")
}

fn weights_in(out: &str) -> Vec<u8> {
    fs::read(format!("{out}/adapter_model.safetensors")).unwrap()
}

#[test]
fn a_base_model_gets_lessons_and_a_decision_model_does_not() {
    let (scratch, data) = scratch_with_rows();
    let out = scratch.path("first");
    let (estimate, _) = train("llama", &data, &out, &["--dry-run"]);
    train("llama", &data, &out, &[]);
    assert_eq!(epochs_of(&out), [[0.0; 8], [1.0; 8]].concat());
    assert_eq!(estimate["steps"], 16);

    let again = scratch.path("again");
    run(&["train", "--model", &out, "--data", &data, "--out", &again]);
    assert_eq!(epochs_of(&again), [1.0; 8]);
    let plain = scratch.path("plain");
    train("llama", &data, &plain, &PLAIN);
    assert_eq!(epochs_of(&plain), [1.0; 8]);

    let mut refused = train_command("llama", &data, &scratch.path("refused"));
    refused.args(["--method", "label-rows", "--lessons", "8"]);
    assert_fails(&mut refused, &["label-rows takes no lessons"]);
}

#[test]
fn lessons_teach_which_label_an_options_text_has() {
    let (scratch, data) = scratch_with_rows();
    let out = scratch.path("out");
    let flags = ["--lessons", "240", "--max-questions", "2", "--batch", "2"];
    train("llama", &data, &out, &flags);
    for option in ["!!!!!!", "zzzzzz"] {
        let request = json!({"state": option, "questions": team_question()}).to_string();
        let (response, _) = result_of(&mut fulmen(&["decide", "-", "--model", &out]), &request);
        let probability = &response["answers"]["team"]["probabilities"][option];
        assert!(probability.as_f64().unwrap() > 0.7, "{response}");
    }
}

#[test]
fn a_run_that_is_killed_in_its_lessons_ends_bit_identical() {
    let (scratch, data) = scratch_with_rows();
    let whole = scratch.path("whole");
    train("llama", &data, &whole, &[]);

    let out = scratch.path("out");
    let mut command = train_command("llama", &data, &out);
    kill_after_events(command.args(["--checkpoint-seconds", "0"]), &out, 3);
    let (summary, _) = train("llama", &data, &out, &[]);
    assert!(summary["resumed_at"].as_u64() >= Some(2), "{summary}");
    assert!(weights_in(&out) == weights_in(&whole));
}

#[test]
fn a_run_that_began_before_there_were_lessons_goes_on_without_them() {
    let (scratch, data) = scratch_with_rows();
    let batch = ["--batch", "1"];
    let whole = scratch.path("whole");
    train("llama", &data, &whole, &[&batch[..], &PLAIN].concat());

    let out = scratch.path("out");
    let mut command = train_command("llama", &data, &out);
    command.args(batch).args(PLAIN);
    kill_after_events(command.args(["--checkpoint-seconds", "0"]), &out, 3);
    // Fulmen 0.1.0 stored the same state, but without those two settings.
    scratch.edit("out.training/state.json", |state| {
        let settings = &mut state["made_from"]["train_settings"];
        let stored = settings.as_str().unwrap();
        *settings = json!(stored.replace(r#""lessons":0,"balance":false,"#, ""));
    });
    let (summary, _) = train("llama", &data, &out, &batch);
    assert!(summary["resumed_at"].as_u64() >= Some(2), "{summary}");
    assert!(weights_in(&out) == weights_in(&whole));
}
