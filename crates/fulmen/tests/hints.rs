//! Checks that no message of the `fulmen` library names a command-line flag, which a user of the
//! library cannot pass. Hints about flags belong in `src/cli/hints`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The library runs through these crates and through those that they depend on.
const LIBRARY_ROOTS: [&str; 2] = ["fulmen-calibrate", "fulmen-engine"];

/// The flags of Cargo, Docker and NVRTC that a string may hold.
const FLAGS_OF_OTHER_PROGRAMS: [&str; 4] = ["--features", "--gpus", "--gpu-architecture", "--std"];

fn crates_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The names of [`LIBRARY_ROOTS`], and of all workspace crates that they depend on.
fn library_crates() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let mut pending = LIBRARY_ROOTS.map(String::from).to_vec();
    while let Some(name) = pending.pop() {
        let manifest_path = crates_folder().join(&name).join("Cargo.toml");
        if !names.insert(name) {
            continue;
        }
        let manifest: toml::Table = fs::read_to_string(manifest_path).unwrap().parse().unwrap();
        for dependency in manifest["dependencies"].as_table().unwrap().keys() {
            if dependency.starts_with("fulmen-") {
                pending.push(dependency.clone());
            }
        }
    }
    names
}

/// The Rust files under `folder`, except those that hold only unit tests.
fn source_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let is_rust = path.extension().is_some_and(|extension| extension == "rs");
        if path.is_dir() {
            files.extend(source_files(&path));
        } else if is_rust && !path.ends_with("tests.rs") {
            files.push(path);
        }
    }
    files
}

/// The flags that one line of code names. Outside comments, a flag can only be in a string.
fn flags_in(line: &str) -> Vec<&str> {
    let code = line.trim_start();
    // The help of a setting's own flag is shown only by the command line.
    if code.starts_with("//") || code.starts_with("help:") {
        return Vec::new();
    }
    code.split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
        .filter(|word| is_flag(word) && !FLAGS_OF_OTHER_PROGRAMS.contains(word))
        .collect()
}

fn is_flag(word: &str) -> bool {
    word.strip_prefix("--")
        .is_some_and(|name| name.starts_with(|c: char| c.is_ascii_lowercase()))
}

#[test]
fn no_message_of_the_library_names_a_flag() {
    // The library's other functions take a command's flags as their settings, and so may name them.
    let mut files = vec![
        crates_folder().join("fulmen/src/model.rs"),
        crates_folder().join("fulmen/src/calibration.rs"),
    ];
    for name in library_crates() {
        files.extend(source_files(&crates_folder().join(name).join("src")));
    }

    let mut offences = Vec::new();
    for path in files {
        let source = fs::read_to_string(&path).unwrap();
        let lines_before_tests = source.lines().take_while(|&line| line != "mod tests {");
        for (index, line) in lines_before_tests.enumerate() {
            for flag in flags_in(line) {
                offences.push(format!("{}:{}: {flag}", path.display(), index + 1));
            }
        }
    }
    assert!(
        offences.is_empty(),
        "move these hints to src/cli/hints:\n{}",
        offences.join("\n")
    );
}

#[test]
fn the_scan_finds_a_flag_in_a_message() {
    let line = r#"    #[error("mend these lines, or pass `--skip-bad`")]"#;
    assert_eq!(flags_in(line), ["--skip-bad"]);
}

#[test]
fn the_scan_follows_dependencies() {
    assert!(library_crates().contains("fulmen-formats"));
}
