//! Parses the reads files that `fulmen read` writes: a header line, and then one read per line.

use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use serde_json::Value;

use super::boxes::BoxRead;
use super::collection::{ParsedReads, ReadsHeader};
use super::error::{ReadError, ReadsFileError};
use super::read::{LogitScale, Read};
use crate::error::DataError;
use crate::files::{JsonFile, LineResults, LineSyntaxError};
use crate::notice::{BadLines, DataNotice};

enum ReadsFileLine {
    /// A header, whose format and version have not been checked yet.
    Header(Box<Value>),
    Read(Read),
    BoxRead(BoxRead),
}

/// A header with the lines that belong to it.
struct FileSection {
    header: ReadsHeader,
    /// The index of the next header among the file's JSON values, or else the number of values.
    end: usize,
}

/// Parses each header with its reads. Files that were joined with `cat` have several headers.
pub(super) fn parse_reads_file(
    path: &Path,
    file: &JsonFile,
    skip_bad: bool,
) -> Result<Vec<ParsedReads>, DataError> {
    let lines: LineResults<ReadsFileLine, ReadError> = file.par_map(|_, text| parse_line(text))?;

    // All headers are checked first, so that a file of a newer version is reported as such, and not
    // by the lines that this build cannot parse.
    let mut sections: Vec<FileSection> = Vec::new();
    for (index, (_, line)) in lines.iter().enumerate() {
        if let Ok(ReadsFileLine::Header(header)) = line {
            if let Some(previous) = sections.last_mut() {
                previous.end = index;
            }
            sections.push(FileSection {
                header: ReadsHeader::from_stored(path, Value::clone(header))?,
                end: lines.len(),
            });
        }
    }

    let mut remaining_lines = lines.into_iter();
    let mut start = 0;
    let mut sets = Vec::new();
    for FileSection { mut header, end } in sections {
        let line_count = end - start;
        start = end;
        let valid_lines = BadLines::collect_valid(
            path,
            remaining_lines.by_ref().take(line_count),
            skip_bad.then_some(&mut header.notes),
        )?;
        // One of the section's lines is its header.
        check_read_count(path, &mut header, line_count - 1, skip_bad)?;

        let mut set = ParsedReads::without_boxes(header, Vec::new());
        for line in valid_lines {
            match line {
                ReadsFileLine::Header(_) => {}
                ReadsFileLine::Read(read) => set.reads.push(read),
                ReadsFileLine::BoxRead(read) => set.boxes.push(read),
            }
        }
        sets.push(set);
    }
    Ok(sets)
}

/// Compares the number of reads that were `found` with the header's count. A mismatch is an error,
/// or with `skip_bad` a note in the header.
fn check_read_count(
    path: &Path,
    header: &mut ReadsHeader,
    found: usize,
    skip_bad: bool,
) -> Result<(), FormatError> {
    let expected = header.count;
    if found == expected {
        return Ok(());
    }
    if !skip_bad {
        let cause = ReadsFileError::WrongCount { found, expected };
        return Err(FormatError::invalid(path, cause));
    }
    header.notes.push(DataNotice::Text(format!(
        "{}: it holds {found} of its {expected} reads",
        path.display()
    )));
    Ok(())
}

/// Parses a line as a read, a box read or a header. If it is none of them, the error says why it is
/// not a read.
fn parse_line(text: &str) -> Result<ReadsFileLine, ReadError> {
    let not_a_read = match serde_json::from_str::<Read>(text) {
        Ok(read) if read.scale == LogitScale::Probabilities => return Err(ReadError::InvalidScale),
        Ok(read) => {
            read.validate()?;
            return Ok(ReadsFileLine::Read(read));
        }
        Err(error) => error,
    };
    if let Ok(read) = serde_json::from_str::<BoxRead>(text) {
        read.validate()?;
        return Ok(ReadsFileLine::BoxRead(read));
    }
    match serde_json::from_str::<Box<Value>>(text) {
        Ok(value) if value.get("format").is_some() => Ok(ReadsFileLine::Header(value)),
        _ => Err(LineSyntaxError::InvalidFields(not_a_read).into()),
    }
}
