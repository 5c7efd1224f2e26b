//! A file that one process adds whole lines to. A crash or a full disk costs at most the last line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, IoContext};

const MAX_HEADER_BYTES: u64 = 1 << 20;

pub(crate) struct AppendedFile {
    path: PathBuf,
    file: File,
}

impl AppendedFile {
    /// Starts the file with `header`, or else returns the header that it has.
    pub fn open<T: Stored>(path: &Path, header: &T) -> Result<(Self, Option<T>), FormatError> {
        path.parent()
            .map_or(Ok(()), std::fs::create_dir_all)
            .writing(path)?;
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .writing(path)?;
        file.try_lock().map_err(|_| {
            FormatError::invalid(path, "another process is writing to it; name another file")
        })?;
        let (mut first, line) = (Vec::new(), format!("{}\n", header.to_stored()));
        BufReader::new((&file).take(MAX_HEADER_BYTES))
            .read_until(b'\n', &mut first)
            .reading(path)?;
        let mut appended = Self {
            path: path.into(),
            file,
        };
        if first.len() < line.len() && line.as_bytes().starts_with(&first) {
            appended
                .file
                .write_all(&line.as_bytes()[first.len()..])
                .writing(path)?;
            return Ok((appended, None));
        }
        let found = T::from_stored(path, serde_json::from_slice(&first).unwrap_or_default())?;
        appended.drop_torn_line().writing(path)?;
        Ok((appended, Some(found)))
    }

    /// Adds lines, each with its ending.
    pub fn append(&mut self, lines: &str) -> Result<(), FormatError> {
        self.file
            .write_all(lines.as_bytes())
            .inspect_err(|_| _ = self.drop_torn_line())
            .writing(&self.path)
    }

    fn drop_torn_line(&mut self) -> io::Result<()> {
        let (mut end, mut block) = (self.file.metadata()?.len(), [0; 4096]);
        while end > 0 {
            let start = self
                .file
                .seek(io::SeekFrom::Start(end.saturating_sub(block.len() as u64)))?;
            let block = &mut block[..(end - start) as usize];
            self.file.read_exact(block)?;
            match block.iter().rposition(|&byte| byte == b'\n') {
                Some(at) => return self.file.set_len(start + at as u64 + 1),
                None => end = start,
            }
        }
        self.file.write_all(b"\n")
    }
}
