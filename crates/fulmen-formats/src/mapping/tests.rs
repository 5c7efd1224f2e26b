//! Changes a mapped file in each way, and checks which changes are reported.

use std::fs::{self, File, FileTimes, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::*;
use crate::FileChange;
use crate::gguf::{self, KeyEditor, Metadata};

/// Long enough to be divided among threads for its checksum.
const FILE_LEN: usize = 3 << 20;

struct Mapped {
    folder: TempDir,
    path: PathBuf,
    bytes: SharedBytes,
}

/// Some file systems' clocks tick only every 10 ms, and a change must fall into a later tick.
fn wait_for_tick() {
    thread::sleep(Duration::from_millis(20));
}

impl Mapped {
    fn without_checksum() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("weights");
        fs::write(&path, vec![7; FILE_LEN]).unwrap();
        let bytes = SharedBytes::map(&path).unwrap();
        wait_for_tick();
        Self {
            folder,
            path,
            bytes,
        }
    }

    fn new() -> Self {
        let mapped = Self::without_checksum();
        MappedFiles::from_iter([&mapped.bytes]).record_checksums();
        wait_for_tick();
        mapped
    }

    fn writer(&self) -> File {
        File::options().write(true).open(&self.path).unwrap()
    }

    fn write_last_byte(&self, byte: u8) {
        let offset = FILE_LEN as u64 - 1;
        self.writer().write_all_at(&[byte], offset).unwrap();
    }

    fn touch(&self) {
        let now = SystemTime::now();
        let times = FileTimes::new().set_accessed(now).set_modified(now);
        self.writer().set_times(times).unwrap();
    }

    fn change(&self) -> Option<FileChange> {
        match self.bytes.check() {
            Ok(()) => None,
            Err(FormatError::Changed { change, .. }) => Some(change),
            Err(other) => panic!("{other}"),
        }
    }
}

#[test]
fn changes_that_leave_the_content_alone_pass() {
    let mapped = Mapped::new();
    let link = mapped.folder.path().join("link");
    mapped.touch();
    assert_eq!(mapped.change(), None, "touched");
    fs::set_permissions(&mapped.path, Permissions::from_mode(0o400)).unwrap();
    assert_eq!(mapped.change(), None, "made read-only");
    fs::hard_link(&mapped.path, &link).unwrap();
    assert_eq!(mapped.change(), None, "linked");

    let other = mapped.folder.path().join("other");
    fs::write(&other, "other").unwrap();
    fs::rename(&other, &mapped.path).unwrap();
    assert_eq!(mapped.change(), None, "replaced");
    fs::remove_file(&link).unwrap();
    assert_eq!(mapped.change(), None, "deleted");
    assert!(*mapped.bytes == vec![7; FILE_LEN]);
}

#[test]
fn a_write_is_reported_even_if_it_was_undone_before_the_check() {
    let mapped = Mapped::new();
    mapped.write_last_byte(8);
    mapped.write_last_byte(7);
    assert_eq!(mapped.change(), Some(FileChange::Written));
}

#[test]
fn a_write_is_reported_whatever_the_times_are_set_to_afterwards() {
    let restored = Mapped::new();
    let modified = restored.path.metadata().unwrap().modified().unwrap();
    restored.write_last_byte(8);
    restored.writer().set_modified(modified).unwrap();
    assert_eq!(restored.change(), Some(FileChange::Written));

    let touched = Mapped::new();
    touched.write_last_byte(8);
    touched.touch();
    assert_eq!(touched.change(), Some(FileChange::Written));
}

#[test]
fn a_reported_change_is_final() {
    let mapped = Mapped::new();
    mapped.write_last_byte(8);
    assert_eq!(mapped.change(), Some(FileChange::Written));
    mapped.write_last_byte(7);
    mapped.touch();
    assert_eq!(mapped.change(), Some(FileChange::Written));
}

#[test]
fn a_checksum_that_is_taken_after_a_change_does_not_vouch_for_it() {
    let mapped = Mapped::without_checksum();
    let modified = mapped.path.metadata().unwrap().modified().unwrap();
    mapped.write_last_byte(8);
    mapped.writer().set_modified(modified).unwrap();
    MappedFiles::from_iter([&mapped.bytes]).record_checksums();
    assert_eq!(mapped.change(), Some(FileChange::Unverifiable));
}

#[test]
fn a_file_that_was_cut_short_reads_as_zeros_and_spares_other_mappings() {
    let mapped = Mapped::new();
    let bystander = Mapped::new();
    mapped.writer().set_len(10).unwrap();
    thread::scope(|scope| {
        for part in mapped.bytes[FILE_LEN / 2..].chunks(FILE_LEN / 8) {
            scope.spawn(move || assert!(part.iter().all(|&byte| byte == 0)));
        }
    });
    let from = FILE_LEN as u64;
    assert_eq!(mapped.change(), Some(FileChange::Resized { from, to: 10 }));
    assert_eq!(bystander.change(), None);
    assert_eq!(bystander.bytes[FILE_LEN - 1], 7);
}

#[test]
fn a_fault_is_reported_although_the_file_is_whole_again() {
    let mapped = Mapped::new();
    mapped.writer().set_len(0).unwrap();
    assert_eq!(std::hint::black_box(mapped.bytes[0]), 0);
    fs::write(&mapped.path, vec![7; FILE_LEN]).unwrap();
    mapped.touch();
    assert_eq!(mapped.change(), Some(FileChange::Unreadable));
}

#[test]
fn the_keys_of_a_changed_gguf_file_are_not_edited() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    gguf::write(&path, &Metadata::default(), &[], |_, _| Ok(())).unwrap();
    let editor = KeyEditor::open(&path).unwrap();
    editor.write(&editor.metadata, &mut Vec::new()).unwrap();

    fs::write(&path, "").unwrap();
    let error = editor.write(&editor.metadata, &mut Vec::new()).unwrap_err();
    assert!(error.to_string().contains("changed while it was in use"));
}
