//! What all commands have in common (suggestions, exit codes, pipes, signals), and `fulmen init`.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use crate::support::*;

#[test]
fn a_mistyped_name_gets_a_suggestion() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let key = scratch.write("key", "[train]\nlearning-rat = 1");
    let table = scratch.write("table", "[exprot]");
    let value = scratch.write("value", "[train]\nmethod = 'lroa'");
    // The exit code is 2 if parsing the command line finds the mistake, and 1 if the command does.
    for (arguments, code, suggestion) in [
        (&["calibarte"][..], 2, "'calibrate'"),
        (&["serve", "--modle", "m"], 2, "'--model'"),
        (
            &["serve", "--model", "m", "--device", "cdua"],
            2,
            "did you mean cuda?",
        ),
        (
            &["export", "--model", "m", "--to", "Q4KM"],
            2,
            "did you mean Q4_K_M?",
        ),
        (
            &["train", "--method", "label_row"],
            2,
            "did you mean label-rows?",
        ),
        (&["calibrate", "--policy", "flor"], 2, "did you mean floor?"),
        (
            &[
                "serve",
                "--port",
                "0",
                "--model",
                &model,
                "--profile",
                "twoway",
            ],
            1,
            "did you mean two-way?",
        ),
        (
            &["inspect", &model, "--contract", "h2o-lighting-4b"],
            1,
            "did you mean h2o-lightning-4b?",
        ),
        (&["run", &key], 1, "did you mean learning_rate?"),
        (&["run", &table], 1, "did you mean export?"),
        (&["run", &value], 1, "did you mean lora?"),
    ] {
        let output = finish(&mut fulmen(arguments), "");
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{arguments:?}: {message}");
        assert!(message.contains(suggestion), "{arguments:?}: {message}");
    }
}

#[test]
fn a_name_that_resembles_none_gets_no_suggestion() {
    let output = finish(&mut fulmen(&["serve", "--device", "abacus"]), "");
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!message.contains("mean"), "{message}");
}

#[test]
fn no_color_overrides_forced_colour() {
    const ESCAPE: u8 = 0x1b;
    // An empty `NO_COLOR` counts as unset.
    let is_coloured = |no_color| {
        let variables = [("CLICOLOR_FORCE", "1"), ("NO_COLOR", no_color)];
        let output = finish(fulmen(&["--help"]).envs(variables), "");
        output.stdout.contains(&ESCAPE)
    };
    assert!(is_coloured(""));
    assert!(!is_coloured("1"));
}

#[test]
fn a_closed_output_pipe_is_no_error() {
    for arguments in [
        &["completions", "bash"][..],
        &["inspect", &fixture("llama-llama-cpp-Q8_0.gguf")],
        &["--help"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = finish(fulmen(arguments).stdout(writer), "");
        assert!(output.status.success(), "{arguments:?}");
        assert!(
            !String::from_utf8(output.stderr).unwrap().contains("error"),
            "{arguments:?}"
        );
    }
}

#[test]
fn ctrl_c_leaves_nothing_half_written() {
    let scratch = Scratch::new();
    let data = repository("calibration/sample/train.jsonl");
    let arguments = [
        "export",
        "--model",
        &fixture("gemma4"),
        "--to",
        "Q8_0,F16,F32",
        "--data",
        &data,
        "--out",
        &scratch.path("out"),
    ];
    let mut child = fulmen(&arguments).spawn().unwrap();
    let has_a_file =
        |folder: &PathBuf| fs::read_dir(folder).is_ok_and(|mut files| files.next().is_some());
    // Wait until the export has started to write.
    while !scratch.entries().iter().any(has_a_file) {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(2));
    }
    assert!(
        Command::new("kill")
            .args(["-INT", &child.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
    let output = child.wait_with_output().unwrap();
    const SIGINT: i32 = 2;
    assert_eq!(output.status.signal(), Some(SIGINT));
    assert_eq!(scratch.entries(), Vec::<PathBuf>::new());
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .ends_with("interrupted\n")
    );
}

#[test]
fn init_names_a_local_model_from_anywhere_and_replaces_nothing() {
    let scratch = Scratch::new();
    // The quotes in this folder's name must be escaped in the recipe.
    scratch.copy("llama", "it's \"mine\"");
    let init = || {
        let mut command = fulmen(&["init", "project", "--model", "it's \"mine\""]);
        command.current_dir(scratch.path(""));
        command
    };
    assert_eq!(result_of(&mut init(), "").0, result_of(&mut init(), "").0);
    assert_eq!(
        run(&[
            "train",
            &scratch.path("project/quickstart.toml"),
            "--dry-run"
        ])["questions"],
        // The sample has 240 training rows, with three questions each.
        720
    );

    let edited = scratch.write("project/quickstart.toml", "mine");
    fs::remove_dir_all(scratch.path("project/data")).unwrap();
    assert_fails(&mut init(), &["quickstart.toml exists and differs"]);
    assert_eq!(fs::read_to_string(edited).unwrap(), "mine");
    assert_eq!(fs::read_dir(scratch.path("project")).unwrap().count(), 1);
}
