//! Checks of the manual: its commands run as written, its links resolve, and its lines are short.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

/// Each tiny fixture model, and the hub id of the real model that it stands in for.
const STAND_IN_MODELS: [(&str, &str); 3] = [
    ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("qwen3_5", "h2oai/h2o-lightning-4b"),
    ("gemma4", "h2oai/h2o-lightning-31b"),
];

/// The port in the manual's commands, which the test replaces with a free one.
const DOCUMENTED_PORT: &str = "8741";

/// The release guide's limit on a Q4_K_M file, and what the test puts in its place. A stand-in has
/// random weights, so many of its answers are near ties, and rounding alone flips a fifth of them.
const DOCUMENTED_GATE: &str = "min_same_answers = 0.8 ";
const STAND_IN_GATE: &str = "min_same_answers = 0.6 ";

const MAX_LINE_CHARACTERS: usize = 100;

/// Bash that runs before a page's commands. A command that starts a server stops the previous
/// server, runs in the background, and returns once the new server is healthy.
const SHELL_PRELUDE: &str = r#"
set -eo pipefail
stop() { if [ -n "$server" ]; then kill $server; wait $server; fi; }
trap stop EXIT
fulmen() {
    if [[ $1 != serve && " $* " != *" --serve "* ]]; then "$FULMEN" "$@"; return; fi
    stop
    "$FULMEN" "$@" --port $PORT &
    server=$!
    until command curl -sf 127.0.0.1:$PORT/health >/dev/null; do kill -0 $server; sleep 0.1; done
}
curl() { command curl --fail "$@"; }
"#;

/// The commands in a page's `sh` blocks, except those that build Fulmen.
fn shell_commands(page: &str) -> String {
    let text = fs::read_to_string(repository(page)).unwrap();
    let mut commands = String::new();
    for after_fence in text.split("```sh\n").skip(1) {
        let (block, _) = after_fence.split_once("```").unwrap();
        for line in block.split_inclusive('\n') {
            if !line.starts_with("cargo ") {
                commands.push_str(line);
            }
        }
    }
    assert!(commands.contains("fulmen "), "{page}");
    commands
}

fn free_port() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port().to_string()
}

/// Runs a page's commands with `folder` as both the working directory and the hub's cache.
fn assert_commands_succeed(page: &str, folder: &str) {
    let port = free_port();
    let commands = shell_commands(page)
        .replace(DOCUMENTED_PORT, &port)
        .replace(DOCUMENTED_GATE, STAND_IN_GATE);
    let output = Command::new("bash")
        .args(["-c", &format!("{SHELL_PRELUDE}set -x\n{commands}")])
        .current_dir(folder)
        .env("FULMEN", env!("CARGO_BIN_EXE_fulmen"))
        .env("FULMEN_HOME", crate::support::home())
        .env("PORT", &port)
        .env("HF_HUB_OFFLINE", "1")
        .env("HF_HOME", folder)
        .env("no_proxy", "*")
        .output()
        .unwrap();

    // The loop that waits for a server would otherwise fill the trace.
    let is_polling = |line: &str| {
        ["sleep", "health", "kill -0"]
            .iter()
            .any(|word| line.contains(word))
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    let trace: Vec<&str> = stderr.lines().filter(|line| !is_polling(line)).collect();
    assert!(output.status.success(), "{page}: {trace:#?}");
}

/// The pages share one folder, so a guide can use the files that the README's commands write.
#[test]
fn the_readme_and_then_each_guide_run_as_written() {
    let scratch = Scratch::new();
    for (fixture_folder, hub_id) in STAND_IN_MODELS {
        scratch.cache(fixture_folder, hub_id);
    }
    let folder = scratch.path("");
    assert_commands_succeed("README.md", &folder);
    for entry in fs::read_dir(repository("docs/guides")).unwrap() {
        let guide = format!("docs/guides/{}", entry.unwrap().file_name().display());
        assert_commands_succeed(&guide, &folder);
    }
}

fn markdown_files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(markdown_files_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            files.push(path);
        }
    }
    files
}

fn manual_pages() -> Vec<PathBuf> {
    let mut pages = markdown_files_under(Path::new(&repository("docs")));
    for name in ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"] {
        pages.push(PathBuf::from(repository(name)));
    }
    pages
}

/// The anchor that GitHub gives a Markdown heading.
fn heading_anchor(heading: &str) -> String {
    heading
        .trim_start_matches('#')
        .trim()
        .to_lowercase()
        .replace(' ', "-")
        .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}

/// Checks that a relative link on `page` names a file, and that any anchor names a heading in it.
fn assert_link_resolves(page: &Path, link: &str) {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() {
        page.to_path_buf()
    } else {
        page.with_file_name(file)
    };
    let Ok(bytes) = fs::read(target) else {
        panic!("{}: {link} leads to no file", page.display());
    };
    if anchor.is_empty() {
        return;
    }
    let has_heading = String::from_utf8_lossy(&bytes)
        .lines()
        .any(|line| line.starts_with('#') && heading_anchor(line) == anchor);
    assert!(
        has_heading,
        "{}: {link} leads to no heading",
        page.display()
    );
}

#[test]
fn every_link_within_the_manual_leads_to_a_page_and_its_heading() {
    for page in manual_pages() {
        let text = fs::read_to_string(&page).unwrap();
        for after_label in text.split("](").skip(1) {
            let (link, _) = after_label.split_once(')').unwrap();
            if !link.contains("://") {
                assert_link_resolves(&page, link);
            }
        }
    }
}

#[test]
fn no_line_of_the_manual_is_longer_than_100_characters() {
    let mut long_lines = Vec::new();
    for page in manual_pages() {
        let text = fs::read_to_string(&page).unwrap();
        for (index, line) in text.lines().enumerate() {
            let length = line.chars().count();
            if length > MAX_LINE_CHARACTERS {
                long_lines.push(format!("{}:{} has {length}", page.display(), index + 1));
            }
        }
    }
    assert!(long_lines.is_empty(), "{long_lines:#?}");
}
