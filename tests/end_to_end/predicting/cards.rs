//! A release's card says what the model is for, and how to ask the artifacts that are there.

use std::path::Path;

use super::*;

/// Trains an adapter on a table whose record has two columns.
fn train(scratch: &Scratch) -> String {
    let table = "subject,body,team\nSecret,Late.,shipping\nSecret,Overpaid.,billing\n";
    let file = json!({"state": ["subject", "body"], "questions": {"team": questions()["team"]}});
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", &fixture("llama"), "--out", &adapter]);
    command.args(["--data", &scratch.write("rows.csv", table)]);
    command.args(["--questions", &scratch.write("q.json", file.to_string())]);
    succeed(command.args(["--method", "label-rows"]));
    adapter
}

fn card_beside(artifact: &str) -> String {
    fs::read_to_string(Path::new(artifact).with_file_name("README.md")).unwrap()
}

#[track_caller]
fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let (_, rest) = text.split_once(start).expect(text);
    rest.split_once(end).expect(text).0
}

#[test]
fn a_card_has_the_questions_and_a_request_that_works() {
    let scratch = Scratch::new();
    let adapter = train(&scratch);
    let file = export(&scratch, &adapter, "F32", &[]);
    let card = card_beside(&file);
    assert_mentions(&card, "\n# llama, fine-tuned for team\n");
    assert_mentions(&card, "| team | choice | Which team? | shipping, billing |");
    assert_mentions(&card, "llama-server --model llama-F32.gguf");
    assert!(
        !card.contains("transformers") && !card.contains("Secret"),
        "{card}"
    );

    let recipe = scratch.write("recipe.toml", "[export]\nname = 'triage'");
    let folder = export(&scratch, &adapter, "safetensors", &["--recipe", &recipe]);
    let card = card_beside(&folder);
    assert_mentions(&card, "\n# triage\n");
    assert!(!card.contains("llama-server"), "{card}");
    let request: Value = serde_json::from_str(between(&card, "<<'EOF'\n", "\nEOF")).unwrap();
    assert_eq!(
        request["state"].to_string(),
        r#"{"subject":"{subject}","body":"{body}"}"#
    );

    // The Python code has the prompt and the label tokens that Fulmen reads for that request.
    let request = with(&request, json!({"debug": true})).to_string();
    let (response, _) = result_of(&mut fulmen(&["decide", "-", "--model", &folder]), &request);
    let read = &response["debug"]["team"][0];
    assert_eq!(
        between(&card, "\nprompt = ", "\n"),
        read["prompt"].to_string()
    );
    let label_ids = between(&card, "\nlabel_ids = ", "\n");
    let label_ids: Vec<Vec<u32>> = serde_json::from_str(label_ids).unwrap();
    assert_eq!(json!(label_ids.concat()), read["label_ids"]);
    assert_mentions(&card, "options = [\"shipping\", \"billing\"]");
}
