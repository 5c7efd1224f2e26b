//! Streams the items of a JSON array, or of a sequence of objects that span lines.
//!
//! serde_json cannot stream an array's elements with their lines, bound their length, or accept
//! NaN. So the brackets alone mark an item here, and serde_json then checks its syntax.

use std::io::{self, BufRead, Read};

use serde::de::IgnoredAny;

use super::tokens::{StringTracker, replace_python_numbers};
use crate::files::error::FileSyntaxError;
use crate::files::limits::MAX_RECORD_BYTES;
use crate::files::records::Line;
use crate::files::text::{TextFile, TextReader, count_lines};

/// What the reader has seen last.
#[derive(Clone, Copy)]
enum Place {
    /// Nothing, and the document starts after this many bytes.
    Start {
        offset: u64,
    },
    ArrayElement,
    TopLevelValue,
}

pub(super) struct DocumentReader {
    reader: TextReader,
    line_ending: u8,
    line: usize,
    place: Place,
}

impl DocumentReader {
    pub fn new(text: &TextFile) -> Self {
        Self {
            reader: text.reader(),
            line_ending: text.line_ending,
            line: text.first_line.number,
            place: Place::Start {
                offset: text.first_line.offset,
            },
        }
    }

    /// The next item. After wrong syntax no later item can be trusted, so that fails the file.
    pub fn next_item(&mut self) -> Result<Option<Line<String>>, FileSyntaxError> {
        if !self.advance_to_item()? {
            return Ok(None);
        }
        self.skip_space()?;
        let line = self.line;
        let bytes = self.read_value()?;
        if bytes.is_empty() {
            return Err(self.unexpected("a value"));
        }
        let text = str::from_utf8(&bytes).expect("UTF-8 was cut at an ASCII character");
        let text = replace_python_numbers(text.trim_ascii_end());
        if let Err(cause) = serde_json::from_str::<IgnoredAny>(&text) {
            let line = line + cause.line() - 1;
            return Err(FileSyntaxError::InvalidJson { line, cause });
        }
        Ok(Some((line, Ok(text))))
    }

    /// Passes the punctuation before the next item, and says whether there is such an item.
    fn advance_to_item(&mut self) -> Result<bool, FileSyntaxError> {
        match self.place {
            Place::Start { offset } => {
                io::copy(&mut (&mut self.reader).take(offset), &mut io::sink())?;
                if !self.skip_if(b'[')? {
                    self.place = Place::TopLevelValue;
                    return Ok(true);
                }
                self.place = Place::ArrayElement;
                Ok(!self.skip_end_of_array()?)
            }
            Place::ArrayElement => {
                let has_item = self.skip_if(b',')?;
                if !has_item && !self.skip_end_of_array()? {
                    return Err(self.unexpected("`,` or `]`"));
                }
                Ok(has_item)
            }
            Place::TopLevelValue => Ok(self.skip_space()?.is_some()),
        }
    }

    fn skip_end_of_array(&mut self) -> Result<bool, FileSyntaxError> {
        let has_ended = self.skip_if(b']')?;
        if has_ended && self.skip_space()?.is_some() {
            return Err(self.unexpected("nothing after the array"));
        }
        Ok(has_ended)
    }

    /// Skips any space, and then `expected` if that comes next.
    fn skip_if(&mut self, expected: u8) -> io::Result<bool> {
        let is_next = self.skip_space()? == Some(expected);
        self.reader.consume(usize::from(is_next));
        Ok(is_next)
    }

    /// Skips any space, and returns the byte after it.
    fn skip_space(&mut self) -> io::Result<Option<u8>> {
        loop {
            let next = self.reader.fill_buf()?.first().copied();
            match next {
                Some(byte) if byte.is_ascii_whitespace() => {
                    self.line += usize::from(byte == self.line_ending);
                    self.reader.consume(1);
                }
                _ => return Ok(next),
            }
        }
    }

    fn read_value(&mut self) -> Result<Vec<u8>, FileSyntaxError> {
        let mut value = Vec::new();
        let mut extent = ValueExtent::default();
        loop {
            let block = self.reader.fill_buf()?;
            let end = extent.end_in(block);
            let is_complete = end.is_some() || block.is_empty();
            let length = end.unwrap_or(block.len());
            value.extend_from_slice(&block[..length]);
            self.reader.consume(length);
            if value.len() > MAX_RECORD_BYTES {
                return Err(FileSyntaxError::JsonItemTooLong { line: self.line });
            }
            if is_complete {
                self.line += count_lines(&value, self.line_ending);
                return Ok(value);
            }
        }
    }

    fn unexpected(&self, expected: &'static str) -> FileSyntaxError {
        FileSyntaxError::UnexpectedJson {
            line: self.line,
            expected,
        }
    }
}

/// Finds the end of one value, in consecutive blocks of its text.
#[derive(Default)]
struct ValueExtent {
    strings: StringTracker,
    depth: usize,
}

impl ValueExtent {
    /// How many bytes of `block` belong to the value, if it ends there.
    fn end_in(&mut self, block: &[u8]) -> Option<usize> {
        for (index, &byte) in block.iter().enumerate() {
            if self.strings.is_in_string(byte) {
                // No string spans lines, so its closing quotation mark is missing.
                if byte == b'\n' {
                    return Some(index);
                }
                continue;
            }
            match (byte, self.depth) {
                (b'{' | b'[', _) => self.depth += 1,
                (b',' | b'}' | b']', 0) => return Some(index),
                (b'}' | b']', 1) => return Some(index + 1),
                (b'}' | b']', _) => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}
