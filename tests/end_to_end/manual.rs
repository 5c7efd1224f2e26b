//! The commands of the README and the guides, word for word, with tiny models under the real ones' names.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

const MODELS: [(&str, &str); 3] = [
    ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("qwen3_5", "h2oai/h2o-lightning-4b"),
    ("gemma4", "h2oai/h2o-lightning-31b"),
];

/// A command that serves gets a terminal of its own, and the one before it is stopped.
const SHELL: &str = r#"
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

/// All but those that build Fulmen.
fn commands_of(page: &str) -> String {
    let text = fs::read_to_string(repository(page)).unwrap();
    let blocks = text
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0);
    let commands = String::from_iter(
        blocks
            .flat_map(|block| block.split_inclusive('\n'))
            .filter(|line| !line.starts_with("cargo ")),
    );
    assert!(commands.contains("fulmen "), "{page}");
    commands
}

#[test]
fn the_readme_and_then_each_guide_run_as_written() {
    let scratch = Scratch::new();
    MODELS
        .into_iter()
        .for_each(|(folder, id)| scratch.cache(folder, id));
    let guides = fs::read_dir(repository("docs/guides"))
        .unwrap()
        .map(|entry| format!("docs/guides/{}", entry.unwrap().file_name().display()));
    for page in ["README.md".into()].into_iter().chain(guides) {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string();
        let mut shell = Command::new("bash");
        shell
            .args([
                "-c",
                &format!(
                    "{SHELL}set -x\n{}",
                    commands_of(&page).replace("8741", &port)
                ),
            ])
            .current_dir(scratch.path(""));
        let variables = [
            ("FULMEN", env!("CARGO_BIN_EXE_fulmen")),
            ("PORT", &port),
            ("HF_HUB_OFFLINE", "1"),
            ("no_proxy", "*"),
        ];
        let output = shell
            .envs(variables)
            .env("HF_HOME", scratch.path(""))
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "{page}: {:#?}",
            Vec::from_iter(errors.lines().filter(|line| !line.contains("sleep")
                && !line.contains("health")
                && !line.contains("kill -0")))
        );
    }
}

fn pages(folder: &Path) -> Vec<PathBuf> {
    let own = |path: PathBuf| {
        if path.is_dir() {
            pages(&path)
        } else {
            Vec::from_iter(
                path.extension()
                    .is_some_and(|end| end == "md")
                    .then_some(path),
            )
        }
    };
    fs::read_dir(folder)
        .unwrap()
        .flat_map(|entry| own(entry.unwrap().path()))
        .collect()
}

#[test]
fn every_link_within_the_manual_leads_to_a_page_and_its_heading() {
    let top = ["README.md", "CONTRIBUTING.md"].map(|name| PathBuf::from(repository(name)));
    for page in pages(repository("docs").as_ref()).into_iter().chain(top) {
        let text = fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split_once(')').unwrap().0)
            .filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = fs::read(if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            });
            let target = String::from_utf8_lossy(
                &target.unwrap_or_else(|_| panic!("{}: {link}", page.display())),
            )
            .to_lowercase();
            let slug = |heading: &str| {
                heading
                    .trim_start_matches('#')
                    .trim()
                    .replace(' ', "-")
                    .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
            };
            assert!(
                anchor.is_empty()
                    || target
                        .lines()
                        .any(|line| line.starts_with('#') && slug(line) == anchor),
                "{}: {link}",
                page.display()
            );
        }
    }
}
