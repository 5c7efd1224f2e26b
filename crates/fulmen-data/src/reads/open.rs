//! Opens files of reads in any supported format, and merges them into one set.

use std::path::{Path, PathBuf};

use fulmen_decision::Calibration;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;

use super::collection::{ParsedReads, Reads, ReadsHeader, ReadsOptions};
use super::error::{ReadError, ReadsFileError};
use super::log::{LogHeader, parse_log};
use super::logit_dialects::FileTempering;
use super::logit_lines::{LogitLine, has_numbers, parse_logit_line};
use super::probabilities::undo_temperature;
use super::read::LogitScale;
use super::results::{is_result, parse_results};
use super::stored::parse_reads_file;
use crate::error::DataError;
use crate::files::{DataFile, ExpectedColumns, ExpectedHeader, LineResults};
use crate::notice::{BadLines, DataNotice};
use crate::rows::DATA_HASH_KEY;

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

impl Reads {
    /// Opens one file that has its own labels.
    pub fn open(path: &Path) -> Result<Self, DataError> {
        Self::open_all(&[path.into()], &ReadsOptions::default())
    }

    /// Opens and merges files of any of these kinds: the output of `fulmen read`, a server's log, a
    /// benchmark's results, and other tools' lines of logits or probabilities.
    pub fn open_all(paths: &[PathBuf], options: &ReadsOptions) -> Result<Self, DataError> {
        let mut files = Vec::new();
        for path in paths {
            for parsed in parse_file(path, options)? {
                check_usable(path, &parsed)?;
                files.push((path.clone(), normalize(parsed, options.applied.as_ref())));
            }
        }
        Self::merge(files)
    }
}

/// Fails if the header's calibration is invalid, or if there are no reads.
fn check_usable(path: &Path, parsed: &ParsedReads) -> Result<(), DataError> {
    if let Some(calibration) = &parsed.header.calibration {
        calibration.validate(path)?;
    }
    if parsed.reads.is_empty() && parsed.boxes.is_empty() {
        return Err(DataError::NoLabelledReads {
            path: path.into(),
            notices: parsed.header.notes.clone(),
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
    Reads::new(parsed.header, parsed.reads).with_boxes(parsed.boxes)
}

/// Parses one file. Several reads files that were concatenated give one set of reads each.
fn parse_file(path: &Path, options: &ReadsOptions) -> Result<Vec<ParsedReads>, DataError> {
    let expected_header = ExpectedHeader {
        matches: &|columns| has_numbers(columns.iter()),
        columns: ExpectedColumns::LogitsOrProbabilities,
    };
    let file = DataFile::open(path, &expected_header, &options.rows.file)?;
    let Some(json) = file.as_json() else {
        return Ok(vec![parse_logit_lines(path, &file, options)?]);
    };
    let first = file.valid_objects().next().transpose()?;
    let format = first
        .and_then(|first| JsonReadsFormat::detect(&first))
        .ok_or_else(|| FormatError::invalid(path, ReadsFileError::UnknownFormat))?;
    let sets = match format {
        JsonReadsFormat::ReadsFile => {
            check_no_label_files(path, options)?;
            let json = json.with_default_encoding()?;
            let sets = parse_reads_file(path, &json, options.rows.skip_bad)?;
            check_applied_is_needed(path, &sets, options)?;
            sets
        }
        JsonReadsFormat::ServerLog => {
            let json = json.with_default_encoding()?;
            let sets = vec![parse_log(path, &json, file.sha256.clone(), options)?];
            check_applied_is_needed(path, &sets, options)?;
            sets
        }
        JsonReadsFormat::Results => vec![parse_results(path, json, options)?],
        JsonReadsFormat::LogitLines => vec![parse_logit_lines(path, &file, options)?],
    };
    Ok(sets)
}

/// Parses a table or a JSON file of logit lines.
fn parse_logit_lines(
    path: &Path,
    file: &DataFile,
    options: &ReadsOptions,
) -> Result<ParsedReads, DataError> {
    check_no_label_files(path, options)?;
    let default_mode = options.mode.unwrap_or_default();
    // A line is `None` if it has no right answer.
    let lines: LineResults<Option<LogitLine>, ReadError> =
        file.par_map(|line, fields| parse_logit_line(line, fields, default_mode))?;
    let mut notes = file.notices.clone();
    let lines = BadLines::collect_valid(path, lines, options.rows.skip_bad.then_some(&mut notes))?;
    let unlabelled = lines.iter().filter(|read| read.is_none()).count();
    if unlabelled > 0 {
        notes.push(DataNotice::Text(format!(
            "{}: left out {unlabelled} lines that have no right answer",
            path.display()
        )));
    }
    let mut reads = Vec::new();
    let mut tempering = FileTempering::default();
    for line in lines.into_iter().flatten() {
        tempering
            .add(&line.read, line.tempering)
            .map_err(|cause| FormatError::invalid(path, cause))?;
        reads.push(line.read);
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
    Ok(ParsedReads::without_boxes(header, reads))
}

/// Fails if the user named separate files of labels, which are `options.items`, although the reads
/// in `path` already include their right answers.
fn check_no_label_files(path: &Path, options: &ReadsOptions) -> Result<(), FormatError> {
    if !options.items.is_empty() && !options.items_are_optional {
        return Err(FormatError::invalid(path, ReadsFileError::NeedlessLabels));
    }
    Ok(())
}

/// Fails if the user named temperatures to take out of logits to which no temperature was applied.
fn check_applied_is_needed(
    path: &Path,
    sets: &[ParsedReads],
    options: &ReadsOptions,
) -> Result<(), FormatError> {
    if options.applied.is_some() && sets.iter().any(|set| !set.header.tempered) {
        return Err(FormatError::invalid(path, ReadsFileError::NeedlessApplied));
    }
    Ok(())
}
