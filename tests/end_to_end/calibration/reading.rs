//! `read` with a local model: what it stores, resuming, shards, and both orders of the options.
//!
//! The *journal* is the file `OUT.partial`, to which a running `read` appends its finished work. A
//! *shard*, such as `1/3`, is one of several consecutive ranges of a file's rows.

use std::path::Path;
use std::thread;
use std::time::Duration;

use super::*;

/// The command that reads `rows` with a fixture model into `out`.
fn read_command(model: &str, rows: &str, out: &str) -> Command {
    let mut command = fulmen(&["read", "--model", &fixture(model)]);
    command.args(["--data", rows, "--out", out]);
    command
}

#[test]
fn stored_reads_hold_the_models_logits_and_score_as_the_model_does() {
    let scratch = Scratch::new();
    let labels = r#""labels": {"team": "other", "late": false, "plain": true, "urgency": 0}"#;
    let rows = scratch.write("rows.jsonl", request_with(labels));
    let reads = scratch.path("reads.jsonl");
    json_output(&mut read_command("qwen3_5", &rows, &reads));

    let lines = read_jsonl(&reads);
    assert_eq!(
        lines[0]["made_from"]["data_sha256"],
        fulmen_formats::sha256(fs::read(&rows).unwrap())
    );
    let golds: Vec<&Value> = lines[1..].iter().map(|read| &read["gold"]).collect();
    // These are the labels as indices of options. For a yes/no question, 0 is yes and 1 is no.
    assert_eq!(golds, [2, 1, 0, 0]);
    assert_close(
        &stored_logits(&reads),
        &reference_logits("qwen3_5", "logits"),
        1e-4,
        "stored logits",
    );
    assert_eq!(
        run(&["eval", "--reads", &reads]),
        run(&["eval", "--model", &fixture("qwen3_5"), "--data", &rows])
    );
}

/// Starts `command`, and kills it once `journal` has this many lines.
fn kill_at_journal_line(command: &mut Command, journal: &str, lines: usize) {
    let mut process = command.spawn().unwrap();
    let lines_written = || fs::read_to_string(journal).map_or(0, |text| text.lines().count());
    while lines_written() < lines && process.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    process.kill().unwrap();
    process.wait().unwrap();
}

#[test]
fn a_killed_read_resumes_from_its_journal_and_equals_an_uninterrupted_one() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..400));
    json_output(&mut read_command("qwen3_5", &rows, &scratch.path("whole")));
    let uninterrupted = fs::read(scratch.path("whole")).unwrap();

    let out = scratch.path("out");
    let journal = scratch.path("out.partial");
    let read = || read_command("qwen3_5", &rows, &out);
    for lines in [1, 5, 20] {
        kill_at_journal_line(&mut read(), &journal, lines);
    }
    let journal_text = fs::read_to_string(&journal).unwrap();
    assert_fails(
        read().args(["--attention-mode", "two-way"]),
        &["out.partial", "another model, mode or file"],
    );

    let output_after_resuming = |text: &str| {
        fs::write(&journal, text).unwrap();
        json_output(&mut read());
        assert!(!Path::new(&journal).exists());
        fs::read(&out).unwrap()
    };
    // A kill can truncate the journal anywhere: in its header, after it, or in a later line.
    let header_end = journal_text.find('\n').unwrap();
    for length in [
        0,
        header_end / 2,
        header_end,
        header_end + 1,
        header_end + 99,
        journal_text.len() - 1,
        journal_text.len(),
    ] {
        let output = output_after_resuming(&journal_text[..length]);
        assert!(output == uninterrupted, "truncated to {length} bytes");
    }

    // An edit to the journal reaches the output, so the rows in the journal are not read again.
    // `line-1` is the id that the first row gets from its line number.
    let edited = journal_text.replacen("line-1\"", "line-X\"", 1);
    assert!(output_after_resuming(&edited) != uninterrupted);

    // A row is read again if the journal has another label or record for it than the file gives.
    for (old, new) in [
        (r#""gold":0"#, r#""gold":1"#),
        (r#""fingerprint":""#, r#""fingerprint":"0"#),
    ] {
        assert!(journal_text.contains(old));
        let edited = journal_text.replacen(old, new, 1);
        assert!(output_after_resuming(&edited) == uninterrupted, "{new}");
    }
}

/// What `--device cpu` multiplies by block-quantized weights in.
const QUANTIZED_CPU_ARITHMETIC: &str = if cfg!(target_arch = "x86_64") {
    "int16"
} else {
    "f32"
};

#[test]
fn a_read_resumes_on_another_device_but_not_with_other_activations() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..400));
    let out = scratch.path("out");
    let journal = scratch.path("out.partial");
    let read = |weights: &str, device: &str, activations: &str| {
        let mut command = read_command("qwen3_5", &rows, &out);
        command.args(["--weights", weights, "--device", device]);
        command.args(["--activations", activations]);
        command
    };
    for (started, resumed) in [("bf16", "fp8"), ("fp8", "bf16")] {
        kill_at_journal_line(&mut read("fp8", "cpu", started), &journal, 3);
        let remedy = format!("resume it with --activations {started}");
        assert_fails(&mut read("fp8", "cpu", resumed), &["out.partial", &remedy]);
        fs::remove_file(&journal).unwrap();
    }

    // The file records the coarsest arithmetic of its rows, which is not that of the last run.
    kill_at_journal_line(&mut read("q8_0", "cpu", "auto"), &journal, 3);
    json_output(&mut read("q8_0", "cpu-exact", "auto"));
    assert_eq!(recorded_arithmetic(&out), QUANTIZED_CPU_ARITHMETIC);
}

#[test]
fn reads_record_their_arithmetic_and_merge_unless_only_some_are_fp8() {
    let scratch = Scratch::new();
    let read = |name: &str, flags: &str| {
        let flags: Vec<&str> = flags.split(' ').collect();
        read_20_rows(&scratch, name, "llama", &flags)
    };
    let exact = read("exact", "--shard 1/2 --weights q8_0 --device cpu-exact");
    let fast = read("fast", "--shard 2/2 --weights q8_0 --device cpu");
    assert_eq!(recorded_arithmetic(&exact), "f32");
    assert_eq!(recorded_arithmetic(&fast), QUANTIZED_CPU_ARITHMETIC);
    let merged = scratch.path("merged");
    run(&["read", "--reads", &exact, &fast, "--out", &merged]);
    assert_eq!(recorded_arithmetic(&merged), QUANTIZED_CPU_ARITHMETIC);

    let unrounded = read("unrounded", "--shard 1/2 --weights fp8 --device cpu");
    let rounded = read("rounded", "--shard 2/2 --weights fp8 --activations fp8");
    assert_eq!(recorded_arithmetic(&unrounded), "f32");
    assert_eq!(recorded_arithmetic(&rounded), "fp8");
    assert_fails(
        &mut fulmen(&["eval", "--reads", &unrounded, &rounded]),
        &["different activation formats"],
    );
}

#[test]
fn a_calibration_and_its_report_name_the_arithmetic_of_the_reads() {
    let scratch = Scratch::new();
    let mut lines = read_jsonl(&fixture("reads.jsonl"));
    lines[0]["made_from"]["arithmetic"] = json!("fp8");
    let reads = scratch.write("reads.jsonl", to_jsonl(lines));
    let out = scratch.path("calibration.json");
    let report = scratch.path("calibration.html");
    run(&[
        "calibrate",
        "--reads",
        &reads,
        "--out",
        &out,
        "--report",
        &report,
    ]);
    assert_eq!(read_json(&out)["made_from"]["arithmetic"], "fp8");
    let page = fs::read_to_string(report).unwrap();
    assert!(page.contains("arithmetic <code>fp8</code>"));
}

/// Reads 20 rows with a fixture model into the file `name`, and returns that file's path.
fn read_20_rows(scratch: &Scratch, name: &str, model: &str, flags: &[&str]) -> String {
    let rows = scratch.write("rows.jsonl", learnable_rows(0..20));
    let out = scratch.path(name);
    json_output(read_command(model, &rows, &out).args(flags));
    out
}

#[test]
fn shards_merge_into_the_reads_of_the_whole_file() {
    let scratch = Scratch::new();
    let whole = read_20_rows(&scratch, "whole", "qwen3_5", &[]);
    // Shards are counted from 1, and `0/3` is another name for `3/3`, the last shard.
    let shard_0 = read_20_rows(&scratch, "0", "qwen3_5", &["--shard", "0/3"]);
    let shard_1 = read_20_rows(&scratch, "1", "qwen3_5", &["--shard", "1/3"]);
    let shard_2 = read_20_rows(&scratch, "2", "qwen3_5", &["--shard", "2/3"]);
    let texts = [&shard_0, &shard_1, &shard_2].map(|path| fs::read_to_string(path).unwrap());
    let concatenated = scratch.write("joined", texts.concat());

    let merged = scratch.path("merged");
    let inputs: [&[&str]; 2] = [&[&shard_0, &shard_1, &shard_2], &[&concatenated]];
    for files in inputs {
        let result = json_output(fulmen(&["read", "--out", &merged, "--reads"]).args(files));
        assert_eq!(result["findings"], json!([]));
        assert_close(
            &stored_logits(&merged),
            &stored_logits(&whole),
            1e-4,
            "merged",
        );
        // The headers are equal too.
        assert_eq!(read_jsonl(&merged)[0], read_jsonl(&whole)[0]);
    }

    // A missing shard is reported, and a partial merge records which shards it has.
    let result = run(&["eval", "--reads", &shard_1, &shard_0]);
    assert_mentions(&result["findings"].to_string(), "missing: 2");
    run(&["read", "--reads", &shard_1, &shard_2, "--out", &merged]);
    let result = run(&["eval", "--reads", &merged, &shard_0]);
    assert_eq!(result["findings"], json!([]));
}

#[test]
fn reads_that_overlap_or_were_made_differently_are_not_merged() {
    let scratch = Scratch::new();
    let shard = read_20_rows(&scratch, "1", "qwen3_5", &["--shard", "1/3"]);
    let assert_not_merged_with = |other: &str, cause: &str| {
        assert_fails(
            &mut fulmen(&["calibrate", "--reads", &shard, other]),
            &[cause],
        );
    };
    assert_not_merged_with(&shard, "the same rows");
    let whole = read_20_rows(&scratch, "whole", "qwen3_5", &[]);
    assert_not_merged_with(&whole, "the same rows");

    let contract =
        fs::read_to_string(repository("configs/contracts/h2o-lightning-4b.toml")).unwrap();
    let contract = scratch.write("c.toml", contract.replace("You are", "Be"));
    let cases: [(&str, &[&str], &str); 4] = [
        ("llama", &[], "different weights"),
        ("qwen3_5/adapter", &[], "different adapters"),
        ("qwen3_5", &["--contract", &contract], "different contracts"),
        (
            "qwen3_5",
            &["--attention-mode", "two-way"],
            "different attention modes",
        ),
    ];
    for (index, (model, flags, cause)) in cases.into_iter().enumerate() {
        let flags = [&["--shard", "2/3"], flags].concat();
        let other = read_20_rows(&scratch, &format!("other-{index}"), model, &flags);
        assert_not_merged_with(&other, cause);
    }
}

#[test]
fn both_orders_give_the_logits_of_a_row_with_reversed_options() {
    let scratch = Scratch::new();
    let row = |criteria: Value| {
        json!({
            "state": "x",
            "questions": {"c": {"criteria": criteria}, "n": {"type": "noul"}},
            "labels": {"c": "b", "n": true},
        })
    };
    let forward_row = row(json!({"a": null, "b": null, "c": null}));
    let backward_row = row(json!({"c": null, "b": null, "a": null}));
    let rows = scratch.write("rows.jsonl", to_jsonl([forward_row, backward_row]));
    let out = scratch.path("reads.jsonl");
    let result = json_output(read_command("llama", &rows, &out).arg("--both-orders"));
    assert_eq!(result["count"], 4);

    // `reads[0]` is the header, and each row has two reads, so the choice questions are at indices
    // 1 and 3. Both lists are put in the order a, b, c.
    let reads = read_jsonl(&out);
    let forward = numbers(&reads[1]["logits"]);
    let mut backward = numbers(&reads[3]["logits"]);
    backward.reverse();
    assert_close(&numbers(&reads[1]["reversed"]), &backward, 1e-4, "reversed");

    let change = largest_gap(
        &fulmen_decision::softmax(&forward, 1.0),
        &fulmen_decision::softmax(&backward, 1.0),
    );
    let scores = run(&["eval", "--reads", &out]);
    assert_number_close(
        &scores["order"]["mean_change"],
        &json!(change),
        1e-4,
        "order",
    );
}
