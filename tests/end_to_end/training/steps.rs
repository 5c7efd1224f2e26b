//! What goes into each optimizer step: batches, shuffled options, replayed rows and long rows.
//!
//! Replayed rows are earlier training rows that `--replay` mixes in. `--two-way` is the share of
//! the questions that are trained with two-way attention.

use std::collections::BTreeSet;

use super::*;

#[test]
fn passes_and_recomputation_change_no_step_and_token_counts_are_respected() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..8));
    let logged_steps = |name: &str, flags: &[&str]| {
        let out = scratch.path(name);
        let mut command = train_command("qwen3_5", &data, &out);
        result_of(command.args(["--two-way", "0.5"]).args(flags), "");
        logged_events(&out, "step")
    };

    // Gradient accumulation and activation recomputation give the same steps as one pass does.
    let one_pass = logged_steps("a", &["--batch", "4"]);
    let accumulated = logged_steps(
        "b",
        &["--batch", "4", "--pass-tokens", "1", "--recompute", "true"],
    );
    for metric in ["/loss", "/gradient_norm"] {
        let want = column(&one_pass, metric);
        assert_close(&column(&accumulated, metric), &want, 1e-3 * want[0], metric);
    }

    // A budget of 80% of the tokens of four questions leaves room for three in a step.
    let budget = column(&accumulated, "/tokens")[0] * 0.8;
    let budgeted = logged_steps("c", &["--batch-tokens", &format!("{budget:.0}")]);
    assert_eq!(column(&budgeted, "/questions"), [3.0, 3.0, 2.0]);
    for tokens in column(&budgeted, "/tokens") {
        assert!(tokens <= budget, "{tokens} tokens exceed {budget}");
    }

    // A dry run predicts the steps and tokens of the real run.
    let mut dry_run = fulmen(&["train", "--model", &fixture("qwen3_5"), "--data", &data]);
    dry_run.args(["--dry-run", "--two-way", "0.5", "--batch", "4"]);
    let (estimate, _) = result_of(&mut dry_run, "");
    let total_tokens: f64 = column(&one_pass, "/tokens").iter().sum();
    assert_eq!(estimate["steps"], 2);
    assert_eq!(estimate["tokens"].as_f64(), Some(total_tokens));
}

#[test]
fn shuffled_options_take_their_targets_with_them() {
    let scratch = Scratch::new();
    let write_row = |name: &str, criteria: Value| {
        let row = json!({
            "state": "x",
            "questions": {"q": {"criteria": criteria}},
            "labels": {"q": "yes"},
        });
        scratch.write(name, format!("{row}\n"))
    };
    let yes_first = write_row("a.jsonl", json!({"yes": null, "no": null}));
    let no_first = write_row("b.jsonl", json!({"no": null, "yes": null}));
    let nll_by_order = [
        untrained_nll("llama", &yes_first),
        untrained_nll("llama", &no_first),
    ];

    // The model hardly changes, so each step's loss is the NLL of one of the two orders.
    let out = scratch.path("out");
    let mut command = train_command("llama", &yes_first, &out);
    command.args(["--shuffle-options", "--epochs", "12"]);
    result_of(command.args(["--learning-rate", "1e-12"]), "");
    let mut orders_seen = BTreeSet::new();
    for loss in column(&logged_events(&out, "step"), "/loss") {
        let order = nll_by_order
            .iter()
            .position(|nll| (nll - loss).abs() < 1e-4);
        orders_seen.insert(order);
    }
    assert_eq!(orders_seen, BTreeSet::from([Some(0), Some(1)]));
}

#[test]
fn replayed_rows_make_up_their_share_and_count_as_trained_on() {
    let scratch = Scratch::new();
    let data = scratch.write("a.jsonl", learnable_rows(0..6));
    // Row 19 is in both of these files.
    let replay = scratch.write("b.jsonl", learnable_rows(6..20));
    let validation = scratch.write("c.jsonl", learnable_rows(19..22));
    let out = scratch.path("out");
    let mut command = train_command("gemma4/adapter", &data, &out);
    command.args(["--replay", &replay, "--validation", &validation]);
    command.args(["--batch", "99", "--two-way", "1"]);
    let (_, notices) = result_of(&mut command, "");

    // Six training rows, and two replayed rows, which are the default share of a quarter.
    assert_eq!(column(&logged_events(&out, "step"), "/questions"), [8.0]);
    assert!(
        notices.contains("1 of the validation questions are trained on"),
        "{notices}"
    );
    let decision = read_json(&format!("{out}/decision.json"));
    assert_eq!(decision["attention_mode"], "bidirectional");
    assert!(decision["made_from"]["replay_data_sha256"].is_string());
}

#[test]
fn a_long_row_is_reported_and_cut_as_the_server_cuts_it() {
    let scratch = Scratch::new();
    let row = json!({
        "state": "late and 1234 lost. ".repeat(200),
        "questions": {"q": {"type": "noul"}},
        "labels": {"q": true},
    });
    let data = scratch.write("rows.jsonl", row.to_string());
    // `headtail` keeps the start and the end of a record that is too long.
    let flags = ["--context", "400", "--selector", "headtail"];
    let (summary, notices) = train("llama", &data, &scratch.path("out"), &flags);
    assert!(notices.contains("1 of the rows are too long"), "{notices}");

    let mut command = fulmen(&["decide", "-", "--model", &fixture("llama")]);
    let (response, _) = result_of(command.args(flags), &row.to_string());
    let yes_in_training = (-summary["loss"].as_f64().unwrap()).exp();
    let yes_in_serving = response["answers"]["q"]["noul"].as_f64().unwrap();
    assert_close(&[yes_in_training], &[yes_in_serving], 1e-4, "cut");
}
