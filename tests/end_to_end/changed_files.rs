//! Files of weights that change while a command or the library has them mapped.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const CAUSE: &str = "changed while it was in use";

/// Changes the signs of the last `bf16` weights of a file, in place.
pub fn negate_last_weights(path: &str) {
    let mut bytes = fs::read(path).unwrap();
    let start = bytes.len() - 4096;
    let tail = &mut bytes[start..];
    for weight in tail.chunks_mut(2) {
        weight[1] ^= 0x80;
    }
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(tail, start as u64).unwrap();
}

/// Changes a file as `cp -p` does with another of the same size and time.
fn negate_and_restore_time(path: &str) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    negate_last_weights(path);
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(modified).unwrap();
}

fn truncate(path: &str) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(1000).unwrap();
}

const CHANGES: [fn(&str); 3] = [negate_last_weights, negate_and_restore_time, truncate];

/// A question about a record that is long enough to be cached.
fn request() -> Value {
    json!({"state": "7".repeat(80), "questions": {"q": {"type": "noul"}}})
}

#[track_caller]
fn assert_is_unhealthy(server: &Server, file: &str) {
    for route in ["/health", "/health?live=1"] {
        let (status, body) = server.send(route, None);
        assert_eq!(status, 503, "{body}");
        let error = body["error"].as_str().unwrap();
        assert!(error.contains(&format!("{file} {CAUSE}")), "{error}");
    }
}

#[test]
fn a_server_refuses_every_request_after_its_weights_change() {
    for change in CHANGES {
        let scratch = Scratch::new();
        let model = scratch.copy("llama", "model");
        let weights = format!("{model}/model.safetensors");
        let original = fs::read(&weights).unwrap();
        let adapter = format!("tuned={}", fixture("llama/adapter"));
        let server = Server::start(&["serve", "--model", &model, "--adapter", &adapter]);
        let to_adapter = with(&request(), json!({"model": "tuned"}));
        server.ask(&to_adapter);

        change(&weights);
        server.assert_refuses(&to_adapter, 503, CAUSE);
        assert_is_unhealthy(&server, &weights);
        // The cache may hold what was computed from the changed weights.
        fs::write(&weights, original).unwrap();
        server.assert_refuses(&request(), 503, CAUSE);
    }
}

#[test]
fn an_idle_server_turns_unhealthy_when_its_vision_tower_changes() {
    let scratch = Scratch::new();
    let model = export(&scratch, &fixture("gemma4"), "F32", &["--no-self-check"]);
    let names = names_in(&scratch.path("0"));
    let name = names.iter().find(|name| name.contains("mmproj")).unwrap();
    let tower = scratch.path(&format!("0/{name}"));
    let server = Server::start(&["serve", "--model", &model]);
    assert_eq!(server.health()["ok"], true);
    negate_last_weights(&tower);
    assert_is_unhealthy(&server, &tower);
}

#[test]
fn a_server_keeps_its_answers_when_its_file_is_touched_linked_or_replaced() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let weights = format!("{model}/model.safetensors");
    let server = Server::start(&["serve", "--model", &model]);
    let before = server.ask(&request());
    let assert_is_as_before = |case: &str| {
        assert_eq!(
            server.ask(&request())["answers"],
            before["answers"],
            "{case}"
        );
        assert_eq!(server.health()["ok"], true, "{case}");
    };

    assert!(
        Command::new("touch")
            .arg(&weights)
            .status()
            .unwrap()
            .success()
    );
    assert_is_as_before("touched");
    fs::set_permissions(&weights, Permissions::from_mode(0o400)).unwrap();
    assert_is_as_before("made read-only");
    let link = scratch.path("link");
    fs::hard_link(&weights, &link).unwrap();
    assert_is_as_before("linked");

    let other = scratch.write("other", fs::read(&weights).unwrap());
    negate_last_weights(&other);
    fs::rename(&other, &weights).unwrap();
    assert_is_as_before("replaced");
    fs::remove_file(&link).unwrap();
    assert_is_as_before("deleted");
}

#[test]
fn the_library_neither_answers_nor_fits_after_its_weights_change() {
    for change in CHANGES {
        let scratch = Scratch::new();
        let folder = scratch.copy("llama", "model");
        let weights = format!("{folder}/model.safetensors");
        let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
        let model = fulmen::Model::open(&folder).unwrap();
        fs::hard_link(&weights, scratch.path("link")).unwrap();
        model.decide(&request().to_string()).unwrap();

        change(&weights);
        let error = model.decide(&request().to_string()).unwrap_err();
        assert!(error.to_string().contains(CAUSE), "{error}");
        let error = model.fit(&rows).map(drop).unwrap_err();
        assert!(error.to_string().contains(CAUSE), "{error}");
    }
}

/// No forward pass runs here, so only the export's own check can notice the change.
#[test]
fn an_export_of_weights_that_changed_leaves_no_release() {
    for change in CHANGES {
        let scratch = Scratch::new();
        let model = scratch.copy("llama", "model");
        let out = scratch.path("release");
        // The card's template is read after the model is opened, so a pipe holds the export there.
        let card = scratch.path("card");
        assert!(
            Command::new("mkfifo")
                .arg(&card)
                .status()
                .unwrap()
                .success()
        );
        let recipe = scratch.write("recipe.toml", "[export]\ncard = \"card\"\n");
        let mut command = fulmen(&["export", "--recipe", &recipe, "--model", &model]);
        command.args(["--to", "BF16", "--no-self-check", "--out", &out]);
        std::thread::spawn(move || {
            let mut pipe = File::options().write(true).open(card).unwrap();
            change(&format!("{model}/model.safetensors"));
            pipe.write_all(b"A card").unwrap();
        });
        assert_fails(&mut command, &[CAUSE]);
        assert!(!Path::new(&out).exists());
    }
}
