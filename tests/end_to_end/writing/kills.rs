//! Kills each writing command before each of its file operations in turn.
//!
//! After every kill, each output must be the old one or the new one, whole, with the user's files
//! in it. The same command must then reach the new state, and leave nothing hidden behind.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fulmen_formats::sha256;
use libc::c_long;

use super::tracer::{deny_locks_and_exchanges, kill_before_operation};
use super::{command_in, project, succeed, write_calibration, write_recipe};
use crate::support::*;

/// The seed of every command that takes one, so that the new output is always the same.
const SEED: u64 = 7;
const EXPORT: &str = "export --model model --no-self-check --overwrite --out out --to";

/// Each file under a path, with a summary of its content.
type Files = BTreeMap<PathBuf, String>;

#[derive(Clone, Copy, PartialEq)]
enum FileSystem {
    Local,
    /// It has no locks, and cannot exchange two folders.
    Network,
}

fn files_under(path: &Path) -> Files {
    if let Ok(entries) = fs::read_dir(path) {
        let paths = entries.map(|entry| entry.unwrap().path());
        return paths.flat_map(|path| files_under(&path)).collect();
    }
    let Ok(content) = fs::read(path) else {
        return Files::new();
    };
    // TensorBoard's event file holds times, and its folder is named after one.
    if path.ends_with("events.out.tfevents.fulmen") {
        let timeless_path = path.parent().unwrap().with_file_name("tensorboard");
        return Files::from([(timeless_path, format!("{} bytes", content.len()))]);
    }
    // The records of a training or a refit hold times, which differ from run to run.
    let has_timings =
        path.ends_with("metrics.jsonl") || path.ends_with("training.html") || is_history(path);
    let summary = if has_timings {
        let lines = content.iter().filter(|&&byte| byte == b'\n').count();
        format!("{lines} lines")
    } else {
        sha256(content)
    };
    Files::from([(path.into(), summary)])
}

/// Whether a file is work in progress.
fn is_hidden(path: &Path) -> bool {
    path.to_string_lossy().contains("/.fulmen-")
}

fn is_history(path: &Path) -> bool {
    path.to_string_lossy().ends_with("calibration-history.json")
}

/// Those of `files` that are under `output`, and are not work in progress. A history may be ahead
/// of its model's files, with an entry that then counts for nothing.
fn visible(files: &Files, output: &str) -> Files {
    let mut files = files.clone();
    files.retain(|path, _| path.starts_with(output) && !is_hidden(path) && !is_history(path));
    files
}

fn is_part_of(part: &Files, whole: &Files) -> bool {
    part.iter()
        .all(|(path, summary)| whole.get(path) == Some(summary))
}

/// Replaces the content of the folder `to` by that of `from`.
fn copy_all(from: &Scratch, to: &Scratch) {
    fs::remove_dir_all(to.path("")).unwrap();
    let mut copy = Command::new("cp");
    copy.args(["-R", &from.path("."), &to.path("")]);
    assert!(copy.status().unwrap().success());
}

/// Kills the command `line` at every file operation, each time from the present state of `scratch`.
/// Returns the system calls before which it was killed.
fn check_kills(
    scratch: &Scratch,
    line: &str,
    outputs: &[&str],
    file_system: FileSystem,
) -> BTreeSet<c_long> {
    let command = |line: &str| {
        let mut command = command_in(scratch, line);
        command.env("RAYON_NUM_THREADS", "1");
        if file_system == FileSystem::Network {
            deny_locks_and_exchanges(&mut command);
        }
        command
    };
    let all_files = || files_under(Path::new(&scratch.path("")));
    let start = Scratch::new();
    copy_all(scratch, &start);
    let old = all_files();
    result_of(&mut command(line), "");
    let new = all_files();
    assert_ne!(old, new, "{line} changes nothing");

    let mut calls = BTreeSet::new();
    let mut last_state = Vec::new();
    for position in 0.. {
        copy_all(&start, scratch);
        let Some(call) = kill_before_operation(&mut command(line), position) else {
            println!("{line}: {position} kills");
            break;
        };
        calls.insert(call);
        let case = format!("{line}, killed before operation {position} (system call {call})");
        let killed = all_files();
        for name in outputs {
            let output = scratch.path(name);
            let versions = [visible(&old, &output), visible(&new, &output)];
            let mut found = visible(&killed, &output);
            if file_system == FileSystem::Network && !versions.contains(&found) {
                // Files may be missing until the next command opens the folder, but never mixed.
                let is_unmixed = versions.iter().any(|whole| is_part_of(&found, whole));
                assert!(is_unmixed, "{case}: {found:#?}");
                finish(&mut command(&format!("verify {name}")), "");
                found = visible(&all_files(), &output);
            }
            assert!(versions.contains(&found), "{case}: {name} is {found:#?}");
        }

        // Most kills differ from the one before only in the length of a file that is being staged.
        let mut state: Vec<String> = visible(&killed, &scratch.path("")).into_values().collect();
        state.push(format!("{} files, before {call}", killed.len()));
        if state == last_state {
            continue;
        }
        last_state = state;
        if Path::new(&scratch.path("out/manifest.json")).exists() {
            result_of(&mut command("verify out"), "");
        }
        let is_kept = |path: &Path| is_history(path) && !is_hidden(path);
        if line.contains("--undo") && !all_files().keys().any(|path| is_kept(path)) {
            assert_fails(&mut command(line), &["no refit to undo"]);
        } else {
            result_of(&mut command(line), "");
        }
        assert_eq!(all_files(), new, "{case}, and then run again");
    }
    assert!(calls.contains(&libc::SYS_write), "{line}: {calls:?}");
    calls
}

/// A project with a release in `out`, among files of the user's.
fn project_with_release(formats: &str) -> Scratch {
    let scratch = project();
    succeed(&scratch, &format!("{EXPORT} {formats}"));
    scratch.write("out/notes/today.txt", "mine");
    scratch
}

#[test]
fn thorough_export_into_a_new_folder() {
    let line = format!("{EXPORT} Q8_0");
    check_kills(&project(), &line, &["out"], FileSystem::Local);
}

#[test]
fn thorough_export_over_a_release() {
    let scratch = project_with_release("F16,safetensors");
    let line = format!("{EXPORT} Q8_0");
    let calls = check_kills(&scratch, &line, &["out"], FileSystem::Local);
    // The exchange is a raw system call, which a preloaded library would not see.
    for call in [libc::SYS_renameat2, libc::SYS_linkat, libc::SYS_unlinkat] {
        assert!(calls.contains(&call), "{call} is not in {calls:?}");
    }
}

#[test]
fn thorough_export_over_a_release_on_a_network() {
    let scratch = project_with_release("F16");
    let line = format!("{EXPORT} Q8_0");
    check_kills(&scratch, &line, &["out"], FileSystem::Network);
}

#[test]
fn thorough_apply_to_a_release() {
    let scratch = project_with_release("Q8_0,safetensors");
    write_calibration(&scratch, "fit.json", 0.8);
    let line = "calibrate --calibration fit.json --apply out";
    check_kills(&scratch, line, &["out"], FileSystem::Local);
}

#[test]
fn thorough_undo_in_a_release() {
    for file_system in [FileSystem::Local, FileSystem::Network] {
        let scratch = project_with_release("Q8_0,safetensors");
        write_calibration(&scratch, "fit.json", 0.8);
        succeed(&scratch, "calibrate --calibration fit.json --apply out");
        check_kills(&scratch, "calibrate --undo out", &["out"], file_system);
    }
}

#[test]
fn thorough_apply_and_undo_in_a_model_folder() {
    let scratch = project();
    let apply = "calibrate --calibration fit.json --apply model";
    write_calibration(&scratch, "fit.json", 0.8);
    check_kills(&scratch, apply, &["model"], FileSystem::Local);

    // The refit to undo is the only one, and replaces the `decision.json` that the first created.
    fs::remove_file(scratch.path("model/calibration-history.json")).unwrap();
    write_calibration(&scratch, "fit.json", 0.5);
    succeed(&scratch, apply);
    let undo = "calibrate --undo model";
    check_kills(&scratch, undo, &["model"], FileSystem::Local);
}

#[test]
fn thorough_apply_and_undo_in_a_lone_file() {
    let scratch = project_with_release("Q8_0");
    let artifact = scratch.path("out/model-Q8_0.gguf");
    fs::rename(artifact, scratch.path("lone.gguf")).unwrap();
    fs::remove_dir_all(scratch.path("out")).unwrap();
    write_calibration(&scratch, "fit.json", 0.8);
    let line = "calibrate --calibration fit.json --apply lone.gguf";
    check_kills(&scratch, line, &["lone.gguf"], FileSystem::Local);
    let line = "calibrate --undo lone.gguf";
    check_kills(&scratch, line, &["lone.gguf"], FileSystem::Local);
}

#[test]
fn thorough_split_with_images() {
    for file_system in [FileSystem::Local, FileSystem::Network] {
        let scratch = Scratch::new();
        let split = "split --data rows.jsonl --overwrite --out out --shares";
        let write_rows = |image: &str| {
            scratch.write(image, fs::read(fixture("images/colour.png")).unwrap());
            let with_image = format!(r#"{{"image":"{image}","state""#);
            let rows = learnable_rows(0..8).replace(r#"{"state""#, &with_image);
            scratch.write("rows.jsonl", rows);
        };
        write_rows("old/photo.png");
        succeed(&scratch, &format!("{split} train=3,validation=1"));
        scratch.write("out/notes.txt", "mine");
        write_rows("new/photo.png");
        let line = format!("{split} train=1,test=1 --seed {SEED}");
        check_kills(&scratch, &line, &["out"], file_system);
    }
}

#[test]
fn thorough_train_over_an_adapter() {
    let scratch = project();
    let train = "train --model model --data rows.jsonl --rank 1 --overwrite --out out";
    succeed(&scratch, train);
    scratch.write("out/notes.txt", "mine");
    let line = format!("{train} --seed {SEED} --batch 1 --checkpoint-seconds 0");
    check_kills(&scratch, &line, &["out"], FileSystem::Local);
}

#[test]
fn thorough_run_over_an_earlier_run() {
    let scratch = project();
    let write_with_seed = |seed: u64| {
        let tables = format!("[train]\nrank = 1\nseed = {seed}\n[export]\nself_check = false");
        write_recipe(&scratch, &tables);
    };
    let line = "run recipe.toml --out run";
    write_with_seed(0);
    succeed(&scratch, line);
    write_with_seed(SEED);
    let outputs = [
        "run/adapter",
        "run/adapter.previous",
        "run/release",
        "run/release.previous",
    ];
    check_kills(&scratch, line, &outputs, FileSystem::Local);
}

#[test]
fn thorough_read_calibrate_and_eval() {
    let scratch = project();
    succeed(&scratch, "read --reads reads --out out");
    write_calibration(&scratch, "fit.json", 0.8);
    succeed(&scratch, "read --model model --data rows.jsonl --out few");
    for (line, outputs) in [
        (
            "read --model model --data rows.jsonl --out out",
            &["out"][..],
        ),
        ("calibrate --reads reads --out fit.json", &["fit.json"]),
        ("eval --reads few --report page --csv csv", &["page", "csv"]),
    ] {
        check_kills(&scratch, line, outputs, FileSystem::Local);
    }
}

#[test]
fn thorough_init() {
    let outputs = [
        "new/data/train.jsonl",
        "new/data/calibration.jsonl",
        "new/data/test.jsonl",
        "new/quickstart.toml",
    ];
    check_kills(&Scratch::new(), "init new", &outputs, FileSystem::Local);
}
