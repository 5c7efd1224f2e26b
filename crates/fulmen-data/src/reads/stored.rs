//! Streams the reads files that `fulmen read` writes: a header line, and then one read per line.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use fulmen_decision::Calibration;
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use serde_json::Value;

use super::boxes::BoxRead;
use super::collection::{ReadsHeader, ReadsOptions};
use super::error::{ReadError, ReadsFileError};
use super::probabilities::undo_temperature;
use super::read::{LogitScale, Read};
use super::stream::{FiledReads, ReadSource, ReadStream, ReadTally};
use crate::bad_lines::BadLineList;
use crate::error::DataError;
use crate::files::{JsonFile, LineSyntaxError};
use crate::limits::{LimitError, MAX_READS};
use crate::notice::DataNotice;
use crate::progress::Progress;

enum ReadsFileLine {
    /// A header, whose format and version have not been checked yet.
    Header(Box<Value>),
    Read(Box<Read>),
    BoxRead(Box<BoxRead>),
}

/// A header with what is known of the lines that belong to it.
struct FileSection {
    header: ReadsHeader,
    /// The indices of those lines among the file's items.
    items: Range<usize>,
    tally: ReadTally,
    boxes: Vec<BoxRead>,
    bad_lines: BadLineList,
}

/// Checks each header with its reads. Files that were joined with `cat` have several headers.
pub(super) fn open_reads_file(
    path: &Path,
    file: JsonFile,
    options: &ReadsOptions,
) -> Result<Vec<ReadStream>, DataError> {
    let sections = find_sections(path, &file)?;
    let file = Rc::new(file);
    let skip_bad = options.rows.skip_bad;
    let mut streams = Vec::new();
    for section in sections {
        let mut header = section.header;
        section
            .bad_lines
            .finish(skip_bad.then_some(&mut header.notes))?;
        check_read_count(path, &mut header, section.items.len(), skip_bad)?;
        header.take_out(path, options.applied.as_ref())?;
        let source = ReadSource::Filed(Box::new(StoredReads {
            file: Rc::clone(&file),
            items: section.items,
            applied: options.applied.clone(),
        }));
        let stream = ReadStream::new(path, header, source, section.tally, section.boxes);
        streams.push(stream);
    }
    Ok(streams)
}

/// Only a header's errors end this pass. A file of a newer version is thus reported as such, and
/// not by the lines that this build cannot parse.
fn find_sections(path: &Path, file: &JsonFile) -> Result<Vec<FileSection>, DataError> {
    let progress = Progress::rows(&format!("checking {}", path.display()));
    let mut sections: Vec<FileSection> = Vec::new();
    let mut bad_first_lines = BadLineList::new(path);
    let mut read_count = 0;
    for (index, item) in file.par_map(|_, text| parse_line(text)).enumerate() {
        let (line, parsed) = item?;
        progress.advance(1);
        if let Ok(ReadsFileLine::Header(header)) = parsed {
            let header = ReadsHeader::from_stored(path, *header)?;
            if header.count > MAX_READS - read_count {
                return Err(LimitError::Reads.in_file(path));
            }
            sections.push(FileSection {
                header,
                items: index + 1..index + 1,
                tally: ReadTally::default(),
                boxes: Vec::new(),
                bad_lines: std::mem::replace(&mut bad_first_lines, BadLineList::new(path)),
            });
            continue;
        }
        read_count += 1;
        if read_count > MAX_READS {
            return Err(LimitError::Reads.in_file(path));
        }
        let Some(section) = sections.last_mut() else {
            if let Err(error) = parsed {
                bad_first_lines.push(line, error);
            }
            continue;
        };
        section.items.end += 1;
        match parsed {
            Ok(ReadsFileLine::Read(read)) => section.tally.add(&read),
            Ok(ReadsFileLine::BoxRead(read)) => section.boxes.push(*read),
            Ok(ReadsFileLine::Header(_)) => unreachable!("a header starts a section"),
            Err(error) => section.bad_lines.push(line, error),
        }
    }
    Ok(sections)
}

/// The reads of one section.
struct StoredReads {
    file: Rc<JsonFile>,
    items: Range<usize>,
    /// The temperatures that are taken out of the logits.
    applied: Option<Calibration>,
}

impl FiledReads for StoredReads {
    fn reads(&self) -> Box<dyn Iterator<Item = Result<Read, DataError>> + '_> {
        let lines = self
            .file
            .par_map_range(self.items.clone(), |_, text| parse_line(text));
        Box::new(lines.filter_map(|item| match item {
            Ok((_, Ok(ReadsFileLine::Read(mut read)))) => {
                if let Some(applied) = &self.applied {
                    undo_temperature(&mut read, applied);
                }
                Some(Ok(*read))
            }
            // The first pass has kept the box reads, and reported the bad lines.
            Ok(_) => None,
            Err(error) => Some(Err(error.into())),
        }))
    }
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
    let not_a_read = match serde_json::from_str::<Box<Read>>(text) {
        Ok(read) if read.scale == LogitScale::Probabilities => return Err(ReadError::InvalidScale),
        Ok(read) => {
            read.validate()?;
            return Ok(ReadsFileLine::Read(read));
        }
        Err(error) => error,
    };
    if let Ok(read) = serde_json::from_str::<Box<BoxRead>>(text) {
        read.validate()?;
        return Ok(ReadsFileLine::BoxRead(read));
    }
    match serde_json::from_str::<Box<Value>>(text) {
        Ok(value) if value.get("format").is_some() => Ok(ReadsFileLine::Header(value)),
        _ => Err(LineSyntaxError::InvalidFields(not_a_read).into()),
    }
}
