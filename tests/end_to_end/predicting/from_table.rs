//! From a table to answers, with no file written by hand.

use super::*;

/// Runs `fulmen` in the scratch folder. `line` is split at its spaces.
fn command_in(scratch: &Scratch, line: &str) -> Command {
    let mut command = fulmen(&line.split(' ').collect::<Vec<_>>());
    command.current_dir(scratch.path(""));
    command
}

fn init(scratch: &Scratch, flags: &str) -> Command {
    let mut command = command_in(scratch, &format!("init {flags}"));
    command.args(["--model", &fixture("llama")]);
    command.args(["--data", &fixture("tickets/tickets.xlsx")]);
    command
}

const ROLES: &str = "--text subject,body --labels team,refund,stars --id ticket";

#[test]
fn a_workbook_becomes_a_model_that_answers_new_rows_as_it_was_asked() {
    let scratch = Scratch::new();
    let result = succeed(&mut init(&scratch, ROLES));
    let types: Vec<&Value> = (0..3).map(|at| &result["questions"][at]["type"]).collect();
    assert_eq!(types, ["choice", "noul", "score"]);
    assert_eq!(result["questions"][2]["options"], json!(["1", "2", "3"]));
    assert_eq!(result["next"], "fulmen run tickets.toml");
    assert_eq!(succeed(&mut init(&scratch, ROLES)), result);

    scratch.edit("tickets-questions.json", |file| {
        file["questions"]["Team"]["instructions"] = json!("Who should answer?");
    });
    assert_fails(&mut init(&scratch, ROLES), &["exists and differs"]);
    succeed(&mut command_in(&scratch, "run tickets.toml"));

    let release = scratch.path("runs/tickets/release");
    let server = Server::start(&["serve", "--model", &release]);
    let (_, trained) = server.send("/v1/questions", None);
    assert_eq!(
        trained["questions"]["Team"]["instructions"],
        "Who should answer?"
    );
    assert_eq!(trained["columns"]["state"], json!(["Subject", "Body"]));

    // The new table has its columns in another order and case, and one more.
    let table = "body,Agent,ticket,subject\nIt broke.,Ada,T-1,Help\n";
    let out = scratch.path("answers.jsonl");
    succeed(&mut predict(
        &release,
        &scratch.write("new.csv", table),
        &out,
    ));
    let prediction = &read_lines(&out)[0];
    assert_eq!(prediction["id"], "T-1");
    let record = json!({"Subject": "Help", "Body": "It broke."});
    let response = server.ask(&json!({"state": record, "questions": trained["questions"]}));
    assert_same_answers(&prediction["answers"], &response);
    assert_eq!(response["model"], "tickets");

    let workbook = fixture("tickets/tickets.xlsx");
    let result = succeed(&mut predict(
        &release,
        &workbook,
        &scratch.path("answers.csv"),
    ));
    assert_eq!(result["count"], 20);
    let no_body = scratch.write("no-body.csv", "ticket,subject\n1,Help\n");
    assert_fails(
        &mut predict(&release, &no_body, &out),
        &[r#"["Subject","Body"]"#],
    );

    // This table has no ids, and answers one question. Its rating of 2 is the level with index 1.
    let labelled = scratch.write("labelled.csv", "subject,body,stars\nHelp,It broke.,2\n");
    let reads = scratch.path("reads.jsonl");
    for source in [["--model", &release], ["--endpoint", &server.url]] {
        succeed(fulmen(&["read", "--data", &labelled, "--out", &reads]).args(source));
        let lines = read_lines(&reads);
        assert_eq!(lines.len(), 2);
        assert_eq!(lines[1]["question"], "Stars");
        assert_eq!(lines[1]["gold"], 1);
    }
}

#[test]
fn init_writes_nothing_for_columns_that_make_no_task() {
    let scratch = Scratch::new();
    for (flags, cause) in [
        ("--text bodi --labels team", "\"Body\""),
        ("--text body,team --labels team", "named twice"),
        ("--text body --labels channel", "1 different values"),
    ] {
        assert_fails(&mut init(&scratch, flags), &[cause]);
        assert!(scratch.entries().is_empty());
    }
}

#[test]
fn the_columns_of_a_split_table_reach_a_model_that_is_trained_on_a_part() {
    let scratch = Scratch::new();
    // The record is the only column that has no other use, which it is not in the new table.
    scratch.write(
        "rows.csv",
        "message,team\nLate.,shipping\nOverpaid.,billing\n",
    );
    scratch.write("q.json", json!({"team": questions()["team"]}).to_string());
    let split = "split --data rows.csv --questions q.json --shares train=1 --out parts";
    succeed(&mut command_in(&scratch, split));
    let train = "train --data parts/train.jsonl --method label-rows --out adapter --model";
    succeed(command_in(&scratch, train).arg(fixture("llama")));

    let adapter = scratch.path("adapter");
    let out = scratch.path("answers.jsonl");
    let [from_table, from_request] = [
        scratch.write("new.csv", "agent,message\nAda,Lost.\n"),
        scratch.write("new.jsonl", "{\"state\": \"Lost.\"}\n"),
    ]
    .map(|data| {
        succeed(&mut predict(&adapter, &data, &out));
        read_lines(&out)[0]["answers"].take()
    });
    assert!(from_table["team"].is_object(), "{from_table}");
    assert_eq!(from_table, from_request);
}
