//! What changes when files are large: parts that name their questions, many files of reads, and the
//! limits. `tests/oracles/check_scale.py` measures the real sizes.

use super::*;

#[test]
fn parts_that_name_their_questions_need_no_flag_and_are_replaced_whole() {
    let scratch = Scratch::new();
    // A row may have any extra key, and this one makes 200 copies of the question take 20 MB.
    let question = json!({"criteria": {"a": null, "b": null}, "note": "x".repeat(100_000)});
    let questions = json!({"questions": {"q": question}});
    scratch.write("long.json", questions.to_string());
    let rows = (0..200).map(|day| {
        let label = if day < 100 { "a" } else { "b" };
        json!({"state": day, "day": day, "questions": "long.json", "labels": {"q": label}})
    });
    let rows = scratch.write("rows.jsonl", to_jsonl(rows));
    let out = scratch.path("out");
    let split = |data: &str| fulmen(&["split", "--overwrite", "--data", data, "--out", &out]);

    let by_time = ["--by-time", "day", "--shares", "test=1,train=99"];
    let (_, notices) = result_of(split(&rows).args(by_time), "");
    assert_mentions(&notices, r#"test has no row with the label "a" of "q""#);
    assert_eq!(names_in(&out).len(), 4);
    let part = format!("{out}/test.jsonl");
    let reads = scratch.path("reads.jsonl");
    run(&[
        "read",
        "--model",
        &fixture("llama"),
        "--data",
        &part,
        "--out",
        &reads,
    ]);
    let read = &read_jsonl(&reads)[2];
    assert_eq!(read["id"], "line-200");
    assert_eq!(read["options"], json!(["a", "b"]));

    let small = scratch.write("small.jsonl", learnable_rows(0..2));
    json_output(split(&small).args(["--shares", "all=1"]));
    assert_eq!(names_in(&out), ["all.jsonl", "split.json"]);
}

#[test]
fn more_files_of_reads_than_stay_open_merge_into_the_whole() {
    let scratch = Scratch::new();
    let whole = read_jsonl(&fixture("reads.jsonl"));
    let header = with(&whole[0], json!({"count": 1, "made_from": {}}));
    let mut files = Vec::new();
    for (index, read) in whole[1..].iter().enumerate() {
        files.push(scratch.write(&index.to_string(), format!("{header}\n{read}\n")));
    }
    let mut command = offline("bash");
    let script = r#"ulimit -n 256 && exec "$0" "$@""#;
    command.args([
        "-c",
        script,
        env!("CARGO_BIN_EXE_fulmen"),
        "eval",
        "--reads",
    ]);
    assert_eq!(
        json_output(command.args(files)),
        run(&["eval", "--reads", &fixture("reads.jsonl")])
    );
}

#[test]
fn files_past_the_limits_on_rows_and_reads_are_refused_by_name() {
    let scratch = Scratch::new();
    let mut lines = read_jsonl(&fixture("reads.jsonl"));
    lines[0]["count"] = json!(10_000_001);
    let reads = scratch.write("reads.jsonl", to_jsonl(lines));
    let mut eval = fulmen(&["eval", "--skip-bad", "--reads", &reads]);
    assert_fails(&mut eval, &["the limit of 10000000 reads"]);

    let rows = scratch.write("rows.jsonl", "{}\n".repeat(5_000_001));
    let mut split = fulmen(&["split", "--data", &rows, "--out", &scratch.path("out")]);
    assert_fails(&mut split, &["the limit of 5000000 rows"]);
}
