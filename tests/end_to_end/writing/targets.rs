//! What `--out` may name: a link, a pipe, the current folder, or another writer's target.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::Path;
use std::process::{Child, Command};
use std::thread;

use super::{command_in, project, succeed, write_calibration};
use crate::support::*;

const EXPORT: &str = "export --model model --to Q8_0 --no-self-check --overwrite";
const READ: &str = "read --model model --data rows.jsonl --out";

fn make_pipe(scratch: &Scratch, name: &str) -> String {
    let path = scratch.path(name);
    assert!(
        Command::new("mkfifo")
            .arg(&path)
            .status()
            .unwrap()
            .success()
    );
    path
}

/// Starts a `read` into `out` that waits for its rows, after it has claimed `out`. Returns it with
/// the pipe that it waits on.
fn start_waiting_read(scratch: &Scratch, prepare: impl Fn(&mut Command)) -> (Child, File) {
    let pipe = make_pipe(scratch, "pipe");
    let mut command = command_in(scratch, "read --model model --data pipe --out out");
    prepare(&mut command);
    let child = command.spawn().unwrap();
    (child, File::options().write(true).open(pipe).unwrap())
}

#[test]
fn links_are_written_through() {
    let scratch = project();
    for (link, target) in [("file", "real/file"), ("chain", "file"), ("folder", "rel")] {
        symlink(target, scratch.path(link)).unwrap();
    }
    // Each link dangles the first time, and leads to an earlier output the second time.
    for _ in 0..2 {
        succeed(&scratch, "read --reads reads --out chain");
        succeed(&scratch, &format!("{EXPORT} --out folder/"));
    }
    for link in ["file", "chain", "folder"] {
        assert!(Path::new(&scratch.path(link)).is_symlink(), "{link}");
    }
    assert_eq!(names_in(&scratch.path("real")), ["file"]);
    succeed(&scratch, "verify rel");
}

#[test]
fn a_pipe_gets_the_file_and_nothing_else() {
    let scratch = project();
    succeed(&scratch, &format!("{READ} plain"));
    let expected = fs::read_to_string(scratch.path("plain")).unwrap();
    let pipe = make_pipe(&scratch, "pipe");
    let entries = scratch.entries();
    for is_standard_output in [false, true] {
        let path = pipe.clone();
        let reader = thread::spawn(|| fs::read_to_string(path).unwrap());
        let mut command = command_in(&scratch, &format!("{READ} pipe"));
        if is_standard_output {
            command.stdout(File::options().write(true).open(&pipe).unwrap());
        }
        assert!(finish(&mut command, "").status.success());
        drop(command);
        assert_eq!(reader.join().unwrap(), expected);
    }
    assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo());
    assert_eq!(scratch.entries(), entries);

    let mut export = command_in(&scratch, &format!("{EXPORT} --out pipe"));
    assert_fails(&mut export, &["not a directory"]);
}

#[test]
fn the_current_folder_can_be_overwritten() {
    let scratch = project();
    succeed(&scratch, &format!("{EXPORT} --out out"));
    write_calibration(&scratch, "fit.json", 0.8);
    for line in [
        "export --model ../model --to F16 --overwrite --out .",
        "calibrate --calibration ../fit.json --apply .",
        "verify .",
        "calibrate --undo .",
    ] {
        let mut command = command_in(&scratch, line);
        result_of(command.current_dir(scratch.path("out")), "");
    }
    assert_eq!(
        names_in(&scratch.path("out")),
        ["README.md", "manifest.json", "model-F16.gguf"]
    );
}

#[test]
fn a_second_writer_is_refused_while_the_first_works() {
    let scratch = project();
    let (first, mut pipe) = start_waiting_read(&scratch, |_| ());
    for line in [
        "read --reads reads --out out",
        "calibrate --reads reads --out ./out",
        "split --data rows.jsonl --shares a=1 --out out",
        "train --model model --data rows.jsonl --out out",
        &format!("{EXPORT} --out out"),
    ] {
        let mut second = command_in(&scratch, line);
        assert_fails(&mut second, &["another command is writing to it"]);
    }
    pipe.write_all(learnable_rows(0..2).as_bytes()).unwrap();
    drop(pipe);
    assert!(first.wait_with_output().unwrap().status.success());
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn without_locks_the_earlier_of_two_writers_fails() {
    use super::tracer::deny_locks_and_exchanges;

    let scratch = project();
    let (first, mut pipe) = start_waiting_read(&scratch, |command| {
        deny_locks_and_exchanges(command);
    });
    let mut second = command_in(&scratch, "read --reads reads --out out");
    result_of(deny_locks_and_exchanges(&mut second), "");
    let written = fs::read(scratch.path("out")).unwrap();

    pipe.write_all(learnable_rows(0..2).as_bytes()).unwrap();
    drop(pipe);
    let message = String::from_utf8(first.wait_with_output().unwrap().stderr).unwrap();
    assert!(message.contains("another command is writing"), "{message}");
    assert_eq!(fs::read(scratch.path("out")).unwrap(), written);
}
