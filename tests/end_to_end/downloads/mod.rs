//! Fetching models from a stand-in for the hub. `tests/oracles/check_hub.py` has Python's client
//! read the caches that such faults leave.

#[cfg(unix)]
mod caches;
mod faults;
mod names;
mod stand_in;
mod variables;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::*;
use stand_in::{Fault, Files, StandInHub, blob_name, commit_hash};

const ID: &str = "acme/tiny";
const GGUF_FILE: &str = "tiny-Q8_0.gguf";
const SERVE_CONFIG: &str = r#"{"model": "tiny", "temperature": 0.7}"#;
const ALWAYS: usize = usize::MAX;

/// The tiny Llama as a checkpoint, and in llama.cpp's conversion.
fn checkpoint_files() -> Files {
    let mut files = Files::new();
    for name in [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ] {
        files.insert(name.into(), fixture_bytes(&format!("llama/{name}")));
    }
    files.insert(GGUF_FILE.into(), fixture_bytes("llama-llama-cpp-Q8_0.gguf"));
    files.insert("LICENSE".into(), "The terms.".into());
    files.insert("README.md".into(), "The card.".into());
    files.insert("serve_config.json".into(), SERVE_CONFIG.into());
    files
}

fn fixture_bytes(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

/// All files under `folder`, by their paths from it.
fn files_under(folder: &str) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let path = format!("{folder}/{name}");
        if Path::new(&path).is_dir() {
            let inner = files_under(&path).into_iter();
            files.extend(inner.map(|(inner, content)| (format!("{name}/{inner}"), content)));
        } else {
            files.insert(name, fs::read(path).unwrap());
        }
    }
    files
}

/// A hub, and a user of it whose cache starts empty.
struct Setup {
    hub: StandInHub,
    /// The user's `HF_HOME`.
    home: Scratch,
}

impl Setup {
    fn new(files: Files) -> Self {
        Self {
            hub: StandInHub::start(files),
            home: Scratch::new(),
        }
    }

    /// A command that knows no hub but the stand-in.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = fulmen(arguments);
        command
            .env_clear()
            .env("FULMEN_HOME", home())
            .env("HF_HOME", self.home.path(""))
            .env("HF_ENDPOINT", &self.hub.url);
        command
    }

    fn inspect(&self, id: &str) -> Command {
        self.command(&["inspect", id])
    }

    fn inspect_offline(&self, id: &str) -> Command {
        let mut command = self.inspect(id);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// The path of `name` in the repository's folder of the cache.
    fn cached(&self, name: &str) -> String {
        self.home.path(&format!("hub/models--acme--tiny/{name}"))
    }

    /// The path of a file or folder of the commit with this index.
    fn in_snapshot(&self, index: usize, name: &str) -> String {
        let path = self.cached(&format!("snapshots/{}/{name}", commit_hash(index)));
        path.trim_end_matches('/').into()
    }

    /// Asserts that `command` opens the file or folder `name` of the commit with this index.
    /// Returns the report and the notices.
    #[track_caller]
    fn assert_opens(&self, command: &mut Command, index: usize, name: &str) -> (Value, String) {
        let (report, notices) = result_of(command, "");
        assert_eq!(report["path"], self.in_snapshot(index, name), "{notices}");
        (report, notices)
    }

    /// Asserts that `command` opens the whole checkpoint of the commit with this index, and returns
    /// the notices.
    #[track_caller]
    fn assert_opens_checkpoint(&self, command: &mut Command, index: usize) -> String {
        let (report, notices) = self.assert_opens(command, index, "");
        assert!(report["calibration"].is_object(), "{report}");
        let mut expected = self.hub.state().commits[index].clone();
        expected.remove(GGUF_FILE);
        let found = files_under(&self.in_snapshot(index, ""));
        assert!(found == expected, "the snapshot has {:?}", found.keys());
        notices
    }

    /// Asserts that each blob, each file of a snapshot and each revision is what its name says.
    #[track_caller]
    fn assert_cache_is_sound(&self) {
        let commits = self.hub.state().commits.clone();
        let mut blobs = Files::new();
        for (index, files) in commits.into_iter().enumerate() {
            for (name, content) in files_under(&self.in_snapshot(index, "")) {
                assert!(files[&name] == content, "{name} is wrong");
            }
            for (name, content) in files {
                blobs.insert(blob_name(&name, &content), content);
            }
        }
        for (name, content) in files_under(&self.cached("blobs")) {
            let is_sound = name.ends_with(".incomplete") || blobs[&name] == content;
            assert!(is_sound, "the blob {name} is wrong");
        }
        for commit in files_under(&self.cached("refs")).into_values() {
            let snapshot = format!("snapshots/{}", String::from_utf8(commit).unwrap());
            assert!(Path::new(&self.cached(&snapshot)).is_dir());
        }
    }
}

fn status(code: u16, headers: &[&str]) -> Fault {
    Fault::Status(code, headers.iter().map(|line| line.to_string()).collect())
}
