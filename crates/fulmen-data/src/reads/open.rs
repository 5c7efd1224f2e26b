//! Opens files of reads in any supported format, and merges them into one set.

use std::path::{Path, PathBuf};

use fulmen_decision::Calibration;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;

use super::collection::{ParsedReads, Reads, ReadsHeader, ReadsOptions};
use super::error::ReadsFileError;
use super::held::HeldReads;
use super::log::{LogHeader, LogReader};
use super::logit_dialects::FileTempering;
use super::logit_lines::{has_numbers, parse_logit_line};
use super::probabilities::undo_temperature;
use super::read::LogitScale;
use super::results::{is_result, parse_results};
use super::stored::open_reads_file;
use super::stream::ReadStream;
use crate::error::DataError;
use crate::files::{DataFile, ExpectedColumns, ExpectedHeader, JsonFile};
use crate::notice::{BadLines, DataNotice};
use crate::rows::DATA_HASH_KEY;

/// Each file that is streamed stays open, and a process may often open only 256. The reads of
/// further files are held instead.
const MAX_STREAMED_FILES: usize = 200;

/// The kinds of JSON file that hold reads.
enum JsonReadsFormat {
    /// A file that `fulmen read` wrote.
    ReadsFile,
    /// The log of a Fulmen server.
    ServerLog,
    /// A benchmark's results.
    Results,
    /// Logit lines, which other tools write: one question's logits or probabilities on each line,
    /// with its right answer.
    LogitLines,
}

impl JsonReadsFormat {
    /// Detects the format from the file's first object.
    fn detect(first: &Object) -> Option<Self> {
        let format = first.get("format").and_then(Json::as_str);
        if is_result(first) {
            Some(Self::Results)
        } else if format == Some(LogHeader::FORMAT) {
            Some(Self::ServerLog)
        } else if format == Some(ReadsHeader::FORMAT) {
            Some(Self::ReadsFile)
        } else if has_numbers(first.keys()) {
            Some(Self::LogitLines)
        } else {
            None
        }
    }
}

/// What one file turns out to hold.
enum OpenedFile {
    /// Several reads files that were concatenated give one set of reads each.
    Streams(Vec<ReadStream>),
    /// A part of a server's log, which is read together with its other parts.
    LogPart { json: JsonFile, sha256: String },
    /// Nothing, as a log holds between its rotation and the next request.
    Empty,
}

impl Reads {
    /// Opens one file that has its own labels.
    pub fn open(path: &Path) -> Result<Self, DataError> {
        Self::open_all(&[path.into()], &ReadsOptions::default())
    }

    /// Like [`ReadStream::open`], but holds all of the reads in memory.
    pub fn open_all(paths: &[PathBuf], options: &ReadsOptions) -> Result<Self, DataError> {
        ReadStream::open(paths, options)?.into_reads()
    }
}

impl ReadStream {
    /// Opens and merges files of any of these kinds: the output of `fulmen read`, a server's log, a
    /// benchmark's results, and other tools' lines of logits or probabilities. Only the first kind
    /// is streamed. The others must be joined or seen whole, and are held in memory.
    pub fn open(paths: &[PathBuf], options: &ReadsOptions) -> Result<Self, DataError> {
        let mut held = HeldReads::new();
        let mut streams = Vec::new();
        let mut log = None;
        let mut empty_file = None;
        for (index, path) in paths.iter().enumerate() {
            let opened = match open_file(path, options, &mut held)? {
                OpenedFile::Streams(opened) => opened,
                OpenedFile::LogPart { json, sha256 } => {
                    let log = match &mut log {
                        Some(log) => log,
                        None => log.insert(LogReader::new(options)?),
                    };
                    log.add_part(path, &json, sha256, &mut held)?;
                    continue;
                }
                OpenedFile::Empty => {
                    empty_file = Some(path);
                    continue;
                }
            };
            if options.span.is_limited() && !options.span_is_optional {
                return Err(FormatError::invalid(path, ReadsFileError::NoTimes).into());
            }
            for mut stream in opened {
                check_usable(path, &stream.header)?;
                if index >= MAX_STREAMED_FILES {
                    stream.hold_with(&mut held)?;
                }
                streams.push(stream);
            }
        }
        if let Some(log) = log {
            let (path, mut parsed) = log.finish()?;
            parsed.header.take_out(&path, options.applied.as_ref())?;
            streams.push(Self::of_held(&path, normalize(parsed, None)));
        } else if let Some(path) = empty_file {
            return Err(FormatError::invalid(path, ReadsFileError::UnknownFormat).into());
        }
        Self::merge(streams)
    }
}

/// Fails if the header's calibration is invalid, or if there are no reads.
fn check_usable(path: &Path, header: &ReadsHeader) -> Result<(), DataError> {
    if let Some(calibration) = &header.calibration {
        calibration.validate(path)?;
    }
    if header.count == 0 {
        return Err(DataError::NoLabelledReads {
            path: path.into(),
            notices: header.notes.clone(),
        });
    }
    Ok(())
}

/// Converts all numbers to logits. The `applied` temperatures are taken out of them, and become the
/// model's calibration.
fn normalize(mut parsed: ParsedReads, applied: Option<&Calibration>) -> Reads {
    if let Some(applied) = applied {
        // `Reads::new` does the same for the reads that hold probabilities.
        for read in &mut parsed.reads {
            if read.scale != LogitScale::Probabilities {
                undo_temperature(read, applied);
            }
        }
        parsed.header.calibration = Some(applied.clone());
        parsed.header.tempered = false;
    }
    Reads::new(parsed.header, parsed.reads)
}

fn open_file(
    path: &Path,
    options: &ReadsOptions,
    held: &mut HeldReads,
) -> Result<OpenedFile, DataError> {
    let expected_header = ExpectedHeader {
        matches: &|columns| has_numbers(columns.iter()),
        columns: ExpectedColumns::LogitsOrProbabilities,
    };
    let file = DataFile::open(path, &expected_header, &options.rows.file)?;
    let into_streams = |parsed: ParsedReads| {
        let reads = normalize(parsed, options.applied.as_ref());
        OpenedFile::Streams(vec![ReadStream::of_held(path, reads)])
    };
    let Some(json) = file.as_json() else {
        return parse_logit_lines(path, &file, options, held).map(into_streams);
    };
    let first = file.valid_objects().next().transpose()?;
    if first.is_none() && json.items().next().is_none() {
        return Ok(OpenedFile::Empty);
    }
    let format = first
        .and_then(|first| JsonReadsFormat::detect(&first))
        .ok_or_else(|| FormatError::invalid(path, ReadsFileError::UnknownFormat))?;
    let parsed = match format {
        JsonReadsFormat::ReadsFile => {
            check_no_label_files(path, options)?;
            let json = json.with_default_encoding()?;
            return open_reads_file(path, json, options).map(OpenedFile::Streams);
        }
        JsonReadsFormat::ServerLog => {
            let json = json.with_default_encoding()?;
            let sha256 = file.sha256.clone();
            return Ok(OpenedFile::LogPart { json, sha256 });
        }
        JsonReadsFormat::Results => parse_results(path, json, options, held)?,
        JsonReadsFormat::LogitLines => parse_logit_lines(path, &file, options, held)?,
    };
    Ok(into_streams(parsed))
}

/// Parses a table or a JSON file of logit lines.
fn parse_logit_lines(
    path: &Path,
    file: &DataFile,
    options: &ReadsOptions,
    held: &mut HeldReads,
) -> Result<ParsedReads, DataError> {
    check_no_label_files(path, options)?;
    let default_mode = options.mode.unwrap_or_default();
    let lines = file.par_map(|line, fields| parse_logit_line(line, fields, default_mode));
    let mut notes = file.notices.clone();
    let mut reads = Vec::new();
    let mut unlabelled = 0;
    let mut tempering = FileTempering::default();
    let skip_notices = options.rows.skip_bad.then_some(&mut notes);
    BadLines::keep_valid(path, lines, skip_notices, |line| {
        let Some(mut line) = line else {
            unlabelled += 1;
            return Ok(());
        };
        tempering
            .add(&line.read, line.tempering)
            .map_err(|cause| FormatError::invalid(path, cause))?;
        held.admit(path, &mut line.read)?;
        reads.push(line.read);
        Ok(())
    })?;
    if unlabelled > 0 {
        notes.push(DataNotice::Text(format!(
            "{}: left out {unlabelled} lines that have no right answer",
            path.display()
        )));
    }
    let calibration = tempering.calibration();
    if calibration.is_some() && options.applied.is_some() {
        return Err(FormatError::invalid(path, ReadsFileError::StatedTemperatures).into());
    }
    let header = ReadsHeader {
        made_from: [(DATA_HASH_KEY.into(), file.sha256.clone())].into(),
        calibration,
        tempered: tempering.is_unknown(),
        notes,
        ..Default::default()
    };
    Ok(ParsedReads { header, reads })
}

/// Fails if the user named separate files of labels, which are `options.items`, although the reads
/// in `path` already include their right answers.
fn check_no_label_files(path: &Path, options: &ReadsOptions) -> Result<(), FormatError> {
    if !options.items.is_empty() && !options.items_are_optional {
        return Err(FormatError::invalid(path, ReadsFileError::NeedlessLabels));
    }
    Ok(())
}
