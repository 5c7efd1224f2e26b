//! A run of `predict` that is killed, or divided into shards, gives the bytes of one whole run.

use std::path::Path;
use std::thread;
use std::time::Duration;

use super::*;

const ROW_COUNT: usize = 96;

/// Runs `command` until its journal has a batch, and kills it. Returns the journal's path.
fn kill_after_a_batch(command: &mut Command, out: &str) -> String {
    let journal = format!("{out}.partial");
    let line_count = || fs::read_to_string(&journal).map_or(0, |text| text.matches('\n').count());
    let mut child = command.spawn().unwrap();
    // The first line is the journal's header.
    while line_count() < 2 && child.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    assert_eq!(
        child.wait().unwrap().code(),
        None,
        "the command ended by itself"
    );
    assert!(!Path::new(out).exists());
    journal
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes_in_each_format() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let data = scratch.write("rows.jsonl", request_lines(ROW_COUNT));
    for extension in ["jsonl", "csv", "parquet"] {
        let whole = scratch.path(&format!("whole.{extension}"));
        succeed(&mut predict(&model, &data, &whole));

        let out = scratch.path(&format!("resumed.{extension}"));
        let journal = kill_after_a_batch(&mut predict(&model, &data, &out), &out);
        // A kill can also cut a line short.
        fs::write(
            &journal,
            fs::read_to_string(&journal).unwrap() + "{\"start\":",
        )
        .unwrap();
        succeed(&mut predict(&model, &data, &out));
        assert_eq!(
            fs::read(&out).unwrap(),
            fs::read(whole).unwrap(),
            "{extension}"
        );
        assert!(!Path::new(&journal).exists());
    }
}

#[test]
fn saved_answers_are_kept_but_only_by_the_same_run() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let data = scratch.write("rows.jsonl", request_lines(ROW_COUNT));
    let out = scratch.path("answers.jsonl");
    let journal = kill_after_a_batch(&mut predict(&model, &data, &out), &out);

    let other_rows = scratch.write("other.jsonl", request_lines(3));
    assert_fails(
        &mut predict(&model, &other_rows, &out),
        &["unfinished answers"],
    );
    for flags in [["--temperature", "2"], ["--shard", "1/2"]] {
        assert_fails(
            predict(&model, &data, &out).args(flags),
            &["unfinished answers"],
        );
    }

    let text = fs::read_to_string(&journal).unwrap();
    fs::write(&journal, text.replace("\"r0\"", "\"saved\"")).unwrap();
    succeed(&mut predict(&model, &data, &out));
    assert_eq!(read_lines(&out)[0]["id"], "saved");
}

#[test]
fn the_shards_of_json_lines_join_to_the_whole_file() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", request_lines(11));
    let out = scratch.path("answers.jsonl");
    let answers = |shard: &str| {
        succeed(predict(&fixture("llama"), &data, &out).args(["--shard", shard]));
        fs::read_to_string(&out).unwrap()
    };
    assert_eq!(["1/3", "2/3", "3/3"].map(answers).concat(), answers("1/1"));
}
