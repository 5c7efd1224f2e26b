use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use super::*;
use crate::FormatError;

fn set(files: &[&str]) -> FileSet {
    files.iter().map(Into::into).collect()
}

fn write(folder: &Path, file: &str, content: &str) {
    let path = folder.join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Every file under `folder`, hidden ones too, as `PATH=CONTENT`.
fn contents(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        if let Ok(content) = fs::read_to_string(&path) {
            let relative = path.strip_prefix(folder).unwrap();
            files.push(format!("{}={content}", relative.display()));
        }
    }
    files
}

#[test]
fn a_failed_write_keeps_the_old_file_and_leaves_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "file", "old");
    let failed = write_atomically(&folder.path().join("file"), |out| {
        out.write_all(b"new").and(Err(io::Error::other("full")))
    });
    assert!(failed.unwrap_err().to_string().contains("full"));
    assert_eq!(contents(folder.path()), ["file=old"]);
}

#[test]
fn an_abandoned_folder_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let staged = StagedFolder::new(&folder.path().join("a/b"), false).unwrap();
    write(staged.path(), "file", "half");
    drop(staged);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_killed_writers_files_are_swept_and_a_live_writers_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let live_folder = StagedFolder::new(&folder.path().join("out"), false).unwrap();
    let live_file = StagedFile::new(&folder.path().join("file"), |_| Ok(())).unwrap();
    write(folder.path(), ".fulmen-staging-folder/file", "half");
    write(folder.path(), ".fulmen-staging-file", "half");
    write(folder.path(), ".fulmen-staging-old/.replaced/file", "only");

    remove_abandoned(folder.path());
    live_folder.commit("index", &set(&[])).unwrap();
    live_file.commit().unwrap();
    assert_eq!(
        contents(folder.path()),
        [".fulmen-staging-old/.replaced/file=only", "file="]
    );
}

#[test]
fn a_target_has_one_writer_however_it_is_spelled() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let link = folder.path().join("link");
    symlink("out", &link).unwrap();
    for _ in ["absent", "present"] {
        let first = StagedFolder::new(&link, true).unwrap();
        let second = StagedFolder::new(&out, true);
        assert!(matches!(second, Err(FormatError::InUse { .. })));
        first.commit("index", &set(&[])).unwrap();
    }
    assert!(link.is_symlink() && out.is_dir());

    let _first = FileClaim::new(&out.join("file")).unwrap();
    let second = FileClaim::new(&link.join("file"));
    assert!(matches!(second, Err(FormatError::InUse { .. })));
}

#[test]
fn overwriting_is_asked_for_and_keeps_the_folder_and_the_users_files() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    for file in ["index", "stale/part", "mixed/part"] {
        write(&out, file, "old");
    }
    write(&out, "mixed/notes", "mine");
    let inode = out.metadata().unwrap().ino();
    let refused = StagedFolder::new(&out, false);
    assert!(matches!(refused, Err(FormatError::Occupied { .. })));

    let staged = StagedFolder::new(&out, true).unwrap();
    write(staged.path(), "index", "new");
    let own = set(&["index", "stale/part", "mixed/part"]);
    staged.commit("index", &own).unwrap();
    assert_eq!(
        contents(folder.path()),
        ["out/index=new", "out/mixed/notes=mine"]
    );
    assert!(!out.join("stale").exists());
    assert_eq!(out.metadata().unwrap().ino(), inode);
}

#[test]
fn a_file_that_appears_during_the_work_is_not_replaced() {
    for overwrite in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out");
        let staged = StagedFolder::new(&out, overwrite).unwrap();
        write(staged.path(), "index", "new");
        write(&out, "index", "mine");
        assert!(staged.commit("index", &set(&[])).is_err());
        assert_eq!(contents(folder.path()), ["out/index=mine"]);
    }
}

#[test]
fn a_file_that_is_saved_into_a_stand_in_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let [out, new, work] = ["out", "new", "work"].map(|name| folder.path().join(name));
    write(&out, "index", "old");
    write(&new, "index", "new");
    fs::create_dir(&work).unwrap();
    let hidden = stand_in::put_in_place(&out, &new, &set(&["index"]), &work).unwrap();
    write(&out, "notes", "mine");
    assert_eq!(contents(&out), ["index=new", "notes=mine"]);

    stand_in::exchange(&hidden, &out).unwrap();
    stand_in::discard_spare(&work, folder.path()).unwrap();
    assert_eq!(contents(&out), ["index=old", "notes=mine"]);
}

#[test]
fn a_pending_change_is_finished_and_cannot_reach_outside_its_folder() {
    let finish = |retired: &str| {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out");
        let plan = serde_json::json!({
            "format": "fulmen-pending",
            "version": 1,
            "index": "a",
            "retired": [retired],
        });
        write(folder.path(), "mine", "mine");
        write(&out, "b", "old");
        write(&out, ".fulmen-pending/plan.json", &plan.to_string());
        write(&out, ".fulmen-pending/new/a", "new");
        symlink("..", out.join("up")).unwrap();
        let outcome = finish_interrupted_commit(&out);
        assert!(folder.path().join("mine").exists());
        outcome.map(|()| contents(&out))
    };
    assert_eq!(finish("b").unwrap(), ["a=new"]);
    assert!(finish("up/mine").is_err());
    assert!(finish("../mine").is_err());
}
