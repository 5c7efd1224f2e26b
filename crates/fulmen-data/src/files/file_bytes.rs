//! The bytes of a data file, which stay on disk and can be read any number of times.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use flate2::bufread::MultiGzDecoder;
use fulmen_formats::{FormatError, IoContext};
use sha2::{Digest, Sha256};

use super::error::FileSyntaxError;
use super::limits::{check_file_bytes, check_unpacked_bytes};
use crate::host::file_behind;

/// A file is read and checked in blocks of this size.
pub(super) const BLOCK_BYTES: usize = 64 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];
/// Enough bytes to tell the formats apart.
const MAGIC_BYTES: u64 = 8;

/// Fails if a size in bytes is past a limit.
type SizeCheck = fn(u64) -> Result<(), FileSyntaxError>;

/// The bytes that a file had when it was opened. A clone shares the file.
///
/// A block that has been overwritten since then is an error to read. Bytes that were appended, as
/// they are to the log of a running server, are not seen.
#[derive(Clone)]
pub(super) struct FileBytes {
    file: Arc<Mutex<File>>,
    size: u64,
    sha256: Arc<str>,
    block_checksums: Arc<[u32]>,
    is_gzipped: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("it changed while it was in use; start again")]
struct FileChanged;

impl FileBytes {
    /// Opens and hashes a file. A pipe can be read only once, so it is copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let file = File::open(file_behind(path)).reading(path)?;
        let metadata = file.metadata().reading(path)?;
        let bytes = if metadata.is_file() {
            check_file_bytes(metadata.len()).and_then(|()| Self::scan(file))
        } else {
            let pipe = BufReader::with_capacity(BLOCK_BYTES, file);
            Self::copy(pipe, check_file_bytes, FileSyntaxError::Unreadable)
        };
        bytes.map_err(|error| FormatError::invalid(path, error))
    }

    fn scan(mut file: File) -> Result<Self, FileSyntaxError> {
        file.rewind()?;
        let mut hasher = Sha256::new();
        let mut block_checksums = Vec::new();
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        let mut size = 0;
        let mut is_gzipped = false;
        loop {
            block.clear();
            (&file).take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
            is_gzipped |= size == 0 && block.starts_with(&GZIP_MAGIC);
            hasher.update(&block);
            block_checksums.push(crc32fast::hash(&block));
            size += block.len() as u64;
            check_file_bytes(size)?;
            if block.len() < BLOCK_BYTES {
                break;
            }
        }
        Ok(Self {
            file: Arc::new(Mutex::new(file)),
            size,
            sha256: hex::encode(hasher.finalize()).into(),
            block_checksums: block_checksums.into(),
            is_gzipped,
        })
    }

    fn copy(
        mut source: impl BufRead,
        check_size: SizeCheck,
        read_error: fn(io::Error) -> FileSyntaxError,
    ) -> Result<Self, FileSyntaxError> {
        let mut copy = TemporaryFile::new(check_size)?;
        loop {
            let block = source.fill_buf().map_err(read_error)?;
            if block.is_empty() {
                return copy.finish();
            }
            copy.append(block)?;
            let length = block.len();
            source.consume(length);
        }
    }

    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// A reader that starts at `position`, and moves independently of all others.
    pub fn reader_at(&self, position: u64) -> BytesReader {
        BytesReader {
            bytes: self.clone(),
            position,
            block: Vec::new(),
            block_index: None,
        }
    }

    /// A reader of the content, which is decompressed if the file is gzipped.
    pub fn unpacking_reader(&self) -> Box<dyn BufRead + Send> {
        let reader = self.reader_at(0);
        if self.is_gzipped {
            let decoder = MultiGzDecoder::new(reader);
            Box::new(BufReader::with_capacity(BLOCK_BYTES, decoder))
        } else {
            Box::new(reader)
        }
    }

    /// Explains an error of the [unpacking reader](Self::unpacking_reader).
    pub fn unpacking_error(&self, error: io::Error) -> FileSyntaxError {
        if self.is_gzipped {
            FileSyntaxError::DamagedGzip(error)
        } else {
            FileSyntaxError::Unreadable(error)
        }
    }

    /// Fails if the file is gzipped, and has unpacked to too many `bytes`.
    pub fn check_unpacked(&self, bytes: u64) -> Result<(), FileSyntaxError> {
        if self.is_gzipped {
            check_unpacked_bytes(bytes)?;
        }
        Ok(())
    }

    /// The start of the content, which tells its format.
    pub fn first_unpacked_bytes(&self) -> Result<Vec<u8>, FileSyntaxError> {
        let mut start = Vec::new();
        self.unpacking_reader()
            .take(MAGIC_BYTES)
            .read_to_end(&mut start)
            .map_err(|error| self.unpacking_error(error))?;
        Ok(start)
    }

    /// The content for a format whose reader seeks. A gzipped file is unpacked to a temporary one.
    pub fn into_unpacked(self) -> Result<Self, FileSyntaxError> {
        if !self.is_gzipped {
            return Ok(self);
        }
        let content = self.unpacking_reader();
        Self::copy(content, check_unpacked_bytes, FileSyntaxError::DamagedGzip)
    }

    fn read_block(&self, index: u64, block: &mut Vec<u8>) -> io::Result<()> {
        let start = index * BLOCK_BYTES as u64;
        let length = (self.size - start).min(BLOCK_BYTES as u64);
        block.clear();
        block.reserve(length as usize);
        // Every read seeks first, so a panic of another reader leaves nothing wrong behind.
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start))?;
        (&*file).take(length).read_to_end(block)?;
        if block.len() as u64 != length
            || crc32fast::hash(block) != self.block_checksums[index as usize]
        {
            return Err(io::Error::other(FileChanged));
        }
        Ok(())
    }
}

/// Reads [`FileBytes`].
pub(super) struct BytesReader {
    bytes: FileBytes,
    position: u64,
    block: Vec<u8>,
    /// Which of the file's blocks `block` holds.
    block_index: Option<u64>,
}

impl BufRead for BytesReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position >= self.bytes.size {
            return Ok(&[]);
        }
        let index = self.position / BLOCK_BYTES as u64;
        if self.block_index != Some(index) {
            self.block_index = None;
            self.bytes.read_block(index, &mut self.block)?;
            self.block_index = Some(index);
        }
        Ok(&self.block[(self.position % BLOCK_BYTES as u64) as usize..])
    }

    fn consume(&mut self, count: usize) {
        self.position += count as u64;
    }
}

impl Read for BytesReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for BytesReader {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.bytes.size.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// A file that is being written. It has no name, so nothing of it outlasts the process.
pub(super) struct TemporaryFile {
    writer: BufWriter<File>,
    size: u64,
    check_size: SizeCheck,
}

impl TemporaryFile {
    pub fn new(check_size: SizeCheck) -> Result<Self, FileSyntaxError> {
        let file = tempfile::tempfile().map_err(FileSyntaxError::NoTemporaryFile)?;
        Ok(Self {
            writer: BufWriter::with_capacity(BLOCK_BYTES, file),
            size: 0,
            check_size,
        })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), FileSyntaxError> {
        self.size += bytes.len() as u64;
        (self.check_size)(self.size)?;
        self.writer
            .write_all(bytes)
            .map_err(FileSyntaxError::NoTemporaryFile)
    }

    pub fn finish(self) -> Result<FileBytes, FileSyntaxError> {
        let file = self
            .writer
            .into_inner()
            .map_err(|error| FileSyntaxError::NoTemporaryFile(error.into_error()))?;
        FileBytes::scan(file)
    }
}
