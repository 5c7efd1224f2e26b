//! A text file whose encoding has been checked, and which can be streamed as UTF-8.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::DecoderResult;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::error::FileSyntaxError;
use super::file_bytes::{BLOCK_BYTES, FileBytes};
use super::options::TextEncoding;

/// How much of the first line is kept, to tell the format and to quote in errors.
const FIRST_LINE_BYTES: u64 = 1024;

/// Gives valid UTF-8, without a byte-order mark.
pub(super) type TextReader = BufReader<Box<dyn Read + Send>>;

#[derive(Clone)]
pub(super) struct TextFile {
    bytes: FileBytes,
    encoding: TextEncoding,
    /// A line feed, or a carriage return if the file has no line feed.
    pub line_ending: u8,
    pub has_quotation_marks: bool,
    /// Whether the last line has a line ending.
    pub is_terminated: bool,
    pub first_line: FirstLine,
}

/// The first line that is neither blank nor a comment, from its first visible character.
#[derive(Clone, Default)]
pub(super) struct FirstLine {
    pub number: usize,
    /// The bytes of UTF-8 that come before it.
    pub offset: u64,
    /// The start of its text, which is empty if there is no such line.
    pub start: String,
}

impl TextFile {
    /// Reads the whole file once, so that a wrong encoding is refused before any line is used. A
    /// byte-order mark overrides `encoding`.
    pub fn open(bytes: FileBytes, encoding: TextEncoding) -> Result<Self, FileSyntaxError> {
        let mut file = Self {
            bytes,
            encoding,
            line_ending: b'\r',
            has_quotation_marks: false,
            is_terminated: false,
            first_line: FirstLine::default(),
        };
        file.check_and_survey()?;
        file.first_line = file.find_first_line()?;
        // Text of two or four bytes to a character can be valid UTF-8, with a NUL in every second.
        if file.first_line.start.bytes().take(2).any(|byte| byte == 0) {
            return Err(FileSyntaxError::InvalidText {
                line: file.first_line.number,
                encoding,
            });
        }
        Ok(file)
    }

    /// The same file without the encoding that the user named.
    pub fn with_default_encoding(&self) -> Result<Self, FileSyntaxError> {
        if self.encoding == TextEncoding::default() {
            return Ok(self.clone());
        }
        Self::open(self.bytes.clone(), TextEncoding::default())
    }

    pub fn reader(&self) -> TextReader {
        let decoder = DecodeReaderBytesBuilder::new()
            .encoding(Some(self.encoding.0))
            .bom_override(true)
            .build(self.bytes.unpacking_reader());
        BufReader::with_capacity(BLOCK_BYTES, Box::new(decoder))
    }

    /// The [reader](Self::reader) replaces invalid bytes silently, so they are looked for here.
    fn check_and_survey(&mut self) -> Result<(), FileSyntaxError> {
        let mut source = self.bytes.unpacking_reader();
        let mut decoder = self.encoding.0.new_decoder();
        let mut buffer = vec![0; 2 * BLOCK_BYTES];
        let mut source_bytes = 0;
        let mut text_bytes = 0;
        loop {
            let input = source
                .fill_buf()
                .map_err(|error| self.bytes.unpacking_error(error))?;
            let is_last = input.is_empty();
            let (outcome, read, written) =
                decoder.decode_to_utf8_without_replacement(input, &mut buffer, is_last);
            source.consume(read);
            source_bytes += read as u64;
            text_bytes += written as u64;
            self.bytes.check_unpacked(source_bytes)?;

            let text = &buffer[..written];
            if self.line_ending != b'\n' && text.contains(&b'\n') {
                self.line_ending = b'\n';
            }
            self.has_quotation_marks = self.has_quotation_marks || text.contains(&b'"');
            if let Some(last) = text.last() {
                self.is_terminated = b"\n\r".contains(last);
            }
            if let DecoderResult::Malformed(..) = outcome {
                return Err(FileSyntaxError::InvalidText {
                    line: self.line_at(text_bytes)?,
                    encoding: TextEncoding(decoder.encoding()),
                });
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// The number of the line that holds the byte at `offset` of the text.
    fn line_at(&self, offset: u64) -> io::Result<usize> {
        let mut line = 1;
        for byte in self.reader().take(offset).bytes() {
            line += usize::from(byte? == self.line_ending);
        }
        Ok(line)
    }

    fn find_first_line(&self) -> io::Result<FirstLine> {
        let mut reader = self.reader();
        let mut line = FirstLine {
            number: 1,
            ..Default::default()
        };
        let mut piece = Vec::new();
        loop {
            piece.clear();
            let length = (&mut reader)
                .take(FIRST_LINE_BYTES)
                .read_until(self.line_ending, &mut piece)?;
            let text = String::from_utf8_lossy(&piece);
            let visible = text.trim_start_matches('\u{feff}').trim_start();
            if length == 0 || !(visible.is_empty() || visible.starts_with('#')) {
                line.offset += (text.len() - visible.len()) as u64;
                line.start = visible.trim_end().to_owned();
                return Ok(line);
            }
            line.offset += length as u64;
            if piece.ends_with(&[self.line_ending]) {
                line.number += 1;
            } else if visible.starts_with('#') {
                line.offset += reader.skip_until(self.line_ending)? as u64;
                line.number += 1;
            }
        }
    }
}

/// How many of `bytes` are the `line_ending`.
pub(super) fn count_lines(bytes: &[u8], line_ending: u8) -> usize {
    bytes.iter().filter(|&&byte| byte == line_ending).count()
}
