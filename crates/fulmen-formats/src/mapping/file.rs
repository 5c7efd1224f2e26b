//! Mapped files that can tell whether they still hold the bytes that they were opened with.
//!
//! A mapping shows every later write to its file. So whoever computes a result from mapped bytes
//! calls `check` afterwards, and before the result is sent or stored. The operating system updates
//! a file's times before it writes, so a check that passes vouches for all earlier reads.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};
use std::thread;

use crc32fast::Hasher;
use memmap2::Mmap;

use super::fault_guard::FaultGuard;
use super::stamp::MappingStamp;
use crate::error::{FileChange, FormatError, IoContext};

const READ_BUFFER_BYTES: usize = 1 << 20;
/// Up to this size, a checksum takes only milliseconds, and is not worth a thread.
const SMALL_FILE_BYTES: usize = 32 << 20;

/// A whole file, mapped read-only.
#[derive(Debug)]
pub(super) struct MappedFile {
    /// Fields are dropped in order, so the guard ends before its addresses can be used again.
    guard: FaultGuard,
    mapping: Mmap,
    /// The path is only for messages. It may lead to another file by now.
    path: PathBuf,
    file: File,
    /// The latest stamp at which the content was known to be the original, or else what changed. A
    /// change is final, because caches may hold results from the changed bytes.
    state: Mutex<Result<MappingStamp, FileChange>>,
    checksum_recording: Once,
    /// The CRC-32 of the original content.
    checksum: OnceLock<u32>,
}

impl MappedFile {
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        if path.is_dir() {
            return Err(io::Error::from(io::ErrorKind::IsADirectory)).reading(path);
        }
        let file = File::open(path).reading(path)?;
        let stamp = MappingStamp::of(&file).reading(path)?;
        // SAFETY: the mapping is read-only. Another program can still change the bytes, which no
        // mapping can prevent. They are read as plain numbers, for which any bits are valid, the
        // guard keeps every address readable, and `check` discards what was computed from them.
        let mapping = unsafe { Mmap::map(&file) }.reading(path)?;
        Ok(Self {
            guard: FaultGuard::new(&mapping),
            mapping,
            path: path.into(),
            file,
            state: Mutex::new(Ok(stamp)),
            checksum_recording: Once::new(),
            checksum: OnceLock::new(),
        })
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.mapping
    }

    /// Fails unless the file has held its original bytes until now.
    pub fn check(&self) -> Result<(), FormatError> {
        let mut state = self.lock_state();
        if let Ok(known) = *state {
            *state = self.compare_with(known);
        }
        match *state {
            Ok(_) => Ok(()),
            Err(change) => Err(FormatError::Changed {
                path: self.path.clone(),
                change,
            }),
        }
    }

    /// Returns the file's present stamp if its content is as it was at the `known` stamp.
    fn compare_with(&self, known: MappingStamp) -> Result<MappingStamp, FileChange> {
        let current = MappingStamp::of(&self.file).map_err(|_| FileChange::Unreadable)?;
        if current.len != known.len {
            return Err(FileChange::Resized {
                from: known.len,
                to: current.len,
            });
        }
        // A write that is still under way could come after a checksum, so none is tried.
        if current.shows_write_since(known) {
            return Err(FileChange::Written);
        }
        if self.guard.has_faulted() {
            return Err(FileChange::Unreadable);
        }
        if current.is_same_version(known) {
            return Ok(current);
        }
        // A rename, a link, `chmod` or `touch` leaves such a stamp. So does a write after which the
        // times were set, as by `cp -p`, and only the content tells them apart.
        match self.checksum.get() {
            Some(&checksum) if checksum == parallel_checksum(&self.mapping) => Ok(current),
            Some(_) => Err(FileChange::Written),
            None => Err(FileChange::Unverifiable),
        }
    }

    /// Reads the whole file, so that later checks can compare its content.
    pub fn record_checksum(&self) {
        self.checksum_recording.call_once(|| {
            // Without a checksum the checks are only stricter, so an error needs no report here.
            if let Ok(checksum) = streamed_checksum(&self.file)
                && self.check().is_ok()
            {
                self.checksum.get_or_init(|| checksum);
            }
        });
    }

    fn lock_state(&self) -> MutexGuard<'_, Result<MappingStamp, FileChange>> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

/// The CRC-32 of a file. Reading it through its mapping would make all of it resident, including
/// the rows of the embedding that no prompt uses.
fn streamed_checksum(file: &File) -> io::Result<u32> {
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, file);
    let mut hasher = Hasher::new();
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(hasher.finalize());
        }
        hasher.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
}

/// The CRC-32 of `bytes`, on all cores. Rayon's threads may be waiting for the caller's lock, so
/// this starts threads of its own.
fn parallel_checksum(bytes: &[u8]) -> u32 {
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let part_len = bytes.len().div_ceil(cores).max(READ_BUFFER_BYTES);
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for part in bytes.chunks(part_len) {
            threads.push(scope.spawn(move || {
                let mut hasher = Hasher::new();
                hasher.update(part);
                hasher
            }));
        }
        let mut whole = Hasher::new();
        for thread in threads {
            whole.combine(&thread.join().expect("hashing does not panic"));
        }
        whole.finalize()
    })
}

/// The files behind some tensors. Clones share what is known about each file.
#[derive(Clone, Debug, Default)]
pub struct MappedFiles(Vec<Arc<MappedFile>>);

impl MappedFiles {
    pub(super) fn insert(&mut self, file: &Arc<MappedFile>) {
        if !self.0.iter().any(|known| Arc::ptr_eq(known, file)) {
            self.0.push(Arc::clone(file));
        }
    }

    /// Adds the files of `other`.
    pub fn merge(&mut self, other: &Self) {
        for file in &other.0 {
            self.insert(file);
        }
    }

    /// Fails unless each file has held its original bytes until now. This takes one system call for
    /// each file, and one pass over a file whose attributes have changed since the last call.
    pub fn check(&self) -> Result<(), FormatError> {
        self.0.iter().try_for_each(|file| file.check())
    }

    /// Lets later checks pass if a file is only renamed, replaced by a rename, deleted, linked,
    /// touched or given other permissions. That takes a checksum of each file, which is computed in
    /// the background for large ones. Call this before long work.
    pub fn record_checksums(&self) {
        let (small, large): (Vec<_>, Vec<_>) = self
            .0
            .iter()
            .cloned()
            .partition(|file| file.mapping.len() <= SMALL_FILE_BYTES);
        small.iter().for_each(|file| file.record_checksum());
        if !large.is_empty() {
            thread::spawn(move || large.iter().for_each(|file| file.record_checksum()));
        }
    }
}
