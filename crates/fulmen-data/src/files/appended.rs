//! An append-only JSON Lines file with a header line. One process writes to it at a time, and a
//! crash or a full disk loses at most the last line.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, IoContext};

const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The search for the last complete line reads backwards in blocks of this size.
const SCAN_BLOCK_BYTES: usize = 4096;

/// The file's lock is taken. The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error("another process is writing to it; name another file")]
struct FileLocked;

/// A file that is locked and open for appending.
pub(crate) struct AppendedFile {
    path: PathBuf,
    file: File,
}

impl AppendedFile {
    /// Opens or creates the file. A new file gets `header` as its first line. For a file that
    /// already has a header, that header is returned too.
    pub fn open<T: Stored>(path: &Path, header: &T) -> Result<(Self, Option<T>), FormatError> {
        let file = Self::open_file(path)?;
        file.try_lock()
            .map_err(|_| FormatError::invalid(path, FileLocked))?;
        Self::start(path, file, header)
    }

    /// Like [`open`](Self::open), for a file beside an output that this process has claimed. The
    /// claim keeps other writers out, so this also works on a file system without locks.
    pub fn open_claimed<T: Stored>(
        path: &Path,
        header: &T,
    ) -> Result<(Self, Option<T>), FormatError> {
        let file = Self::open_file(path)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(FormatError::invalid(path, FileLocked));
        }
        Self::start(path, file, header)
    }

    fn open_file(path: &Path) -> Result<File, FormatError> {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).writing(path)?;
        }
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .writing(path)
    }

    fn start<T: Stored>(
        path: &Path,
        file: File,
        header: &T,
    ) -> Result<(Self, Option<T>), FormatError> {
        let mut first_line = Vec::new();
        BufReader::new((&file).take(MAX_HEADER_BYTES))
            .read_until(b'\n', &mut first_line)
            .reading(path)?;
        let mut appended = Self {
            path: path.into(),
            file,
        };

        // The file is empty, or an earlier run stopped while it wrote this same header.
        let header_line = format!("{}\n", header.to_stored()).into_bytes();
        if first_line.len() < header_line.len() && header_line.starts_with(&first_line) {
            let missing = &header_line[first_line.len()..];
            appended.file.write_all(missing).writing(path)?;
            return Ok((appended, None));
        }
        let existing_header = T::from_stored(
            path,
            serde_json::from_slice(&first_line).unwrap_or_default(),
        )?;
        appended.drop_incomplete_line().writing(path)?;
        Ok((appended, Some(existing_header)))
    }

    /// Appends `lines`, each of which must end with a newline.
    pub fn append(&mut self, lines: &str) -> Result<(), FormatError> {
        let result = self.file.write_all(lines.as_bytes());
        if result.is_err() {
            // The write's own error is the one to report.
            let _ = self.drop_incomplete_line();
        }
        result.writing(&self.path)
    }

    /// Whether the file's path still leads to it. It does not once the file is renamed or deleted.
    pub fn is_at_its_path(&self) -> bool {
        match (self.file.metadata(), self.path.metadata()) {
            (Ok(open), Ok(named)) => open.dev() == named.dev() && open.ino() == named.ino(),
            _ => false,
        }
    }

    /// Whether another program has cut the file to nothing, so that it lacks even its header.
    pub fn is_empty(&self) -> Result<bool, FormatError> {
        Ok(self.file.metadata().writing(&self.path)?.len() == 0)
    }

    /// Cuts the file to nothing.
    pub fn clear(&mut self) -> Result<(), FormatError> {
        self.file.set_len(0).writing(&self.path)
    }

    /// The offset of the end of the lines that were appended last.
    pub fn position(&mut self) -> Result<u64, FormatError> {
        self.file.stream_position().writing(&self.path)
    }

    /// Truncates the file after its last newline. A file without any newline holds only its header,
    /// and gets a newline instead.
    fn drop_incomplete_line(&mut self) -> io::Result<()> {
        let mut end = self.file.metadata()?.len();
        let mut buffer = [0; SCAN_BLOCK_BYTES];
        while end > 0 {
            let start = end.saturating_sub(SCAN_BLOCK_BYTES as u64);
            self.file.seek(io::SeekFrom::Start(start))?;
            let block = &mut buffer[..(end - start) as usize];
            self.file.read_exact(block)?;
            match block.iter().rposition(|&byte| byte == b'\n') {
                Some(newline) => return self.file.set_len(start + newline as u64 + 1),
                None => end = start,
            }
        }
        self.file.write_all(b"\n")
    }
}
