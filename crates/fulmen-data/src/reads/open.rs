//! Opens files of reads in any supported format, and merges them into one set.

use std::path::{Path, PathBuf};

use fulmen_decision::Calibration;
use fulmen_decision::json::Json;
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;

use super::collection::{RawReads, Reads, ReadsHeader, ReadsOptions};
use super::error::{ReadError, ReadsFileError};
use super::log::{LogHeader, parse_log};
use super::probabilities::undo_temperature;
use super::read::{LogitScale, Read};
use super::records::{has_numbers, parse_record};
use super::results::{is_result, parse_results};
use super::stored::parse_reads_file;
use crate::error::DataError;
use crate::files::{DataFile, ExpectedColumns, ExpectedHeader, FileContent, JsonFile, LineResults};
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
    /// Other tools' records of logits or probabilities.
    Records,
}

impl JsonReadsFormat {
    /// Detects the format from the file's first object.
    fn detect(file: &JsonFile) -> Option<Self> {
        let first = file.first_object()?;
        let format = first.get("format").and_then(Json::as_str);
        if is_result(&first) {
            Some(Self::Results)
        } else if format == Some(LogHeader::FORMAT) {
            Some(Self::ServerLog)
        } else if format == Some(ReadsHeader::FORMAT) {
            Some(Self::ReadsFile)
        } else if has_numbers(first.keys()) {
            Some(Self::Records)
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
    /// benchmark's results, and records of logits or probabilities.
    pub fn open_all(paths: &[PathBuf], options: &ReadsOptions) -> Result<Self, DataError> {
        let mut files = Vec::new();
        for path in paths {
            for raw in parse_file(path, options)? {
                check_usable(path, &raw)?;
                files.push((path.clone(), normalize(raw, options.applied.as_ref())));
            }
        }
        Self::merge(files)
    }
}

/// Fails if the header's calibration is invalid, or if there are no reads.
fn check_usable(path: &Path, raw: &RawReads) -> Result<(), DataError> {
    if let Some(calibration) = &raw.header.calibration {
        calibration.validate(path)?;
    }
    if raw.reads.is_empty() && raw.boxes.is_empty() {
        return Err(DataError::NoLabelledReads {
            path: path.into(),
            notices: raw.header.notes.clone(),
        });
    }
    Ok(())
}

/// Converts all numbers to logits. The `applied` temperatures are taken out of them, and become the
/// model's calibration.
fn normalize(mut raw: RawReads, applied: Option<&Calibration>) -> Reads {
    if let Some(applied) = applied {
        // `Reads::new` does the same for the reads that hold probabilities.
        for read in &mut raw.reads {
            if read.scale != LogitScale::Probabilities {
                undo_temperature(read, applied);
            }
        }
        raw.header.calibration = Some(applied.clone());
        raw.header.tempered = false;
    }
    Reads::new(raw.header, raw.reads).with_boxes(raw.boxes)
}

/// Parses one file. It gives several sets of reads if it is a concatenation of reads files.
fn parse_file(path: &Path, options: &ReadsOptions) -> Result<Vec<RawReads>, DataError> {
    let expected_header = ExpectedHeader {
        matches: &|columns| has_numbers(columns.iter()),
        columns: ExpectedColumns::LogitsOrProbabilities,
    };
    let DataFile { sha256, content } = DataFile::open(path, &expected_header)?;
    let default_mode = options.mode.unwrap_or_default();

    let file = match content {
        FileContent::Json(file) => file,
        FileContent::Table(table) => {
            let title_notice = table.title_notice(path);
            let records = table
                .rows
                .into_iter()
                .map(|(line, cells)| match cells {
                    Ok(cells) => (line, parse_record(line, &cells, default_mode)),
                    Err(error) => (line, Err(ReadError::Syntax(error))),
                })
                .collect();
            return Ok(vec![collect_records(
                path,
                sha256,
                title_notice,
                records,
                options,
            )?]);
        }
    };
    let format = JsonReadsFormat::detect(&file)
        .ok_or_else(|| FormatError::invalid(path, ReadsFileError::UnknownFormat))?;
    let sets = match format {
        JsonReadsFormat::ReadsFile => {
            check_no_label_files(path, options)?;
            let sets = parse_reads_file(path, &file, options.rows.skip_bad)?;
            check_applied_is_needed(path, &sets, options)?;
            sets
        }
        JsonReadsFormat::ServerLog => {
            let sets = vec![parse_log(path, &file, sha256, options)?];
            check_applied_is_needed(path, &sets, options)?;
            sets
        }
        JsonReadsFormat::Results => vec![parse_results(path, &file, options)?],
        JsonReadsFormat::Records => {
            let records = file.par_map(|line, text| {
                parse_record(line, &JsonFile::parse_object(text)?, default_mode)
            });
            vec![collect_records(path, sha256, None, records, options)?]
        }
    };
    Ok(sets)
}

/// Gathers the parsed records of a file with the hash `sha256`. A record is `None` if it has no
/// right answer.
fn collect_records(
    path: &Path,
    sha256: String,
    title_notice: Option<DataNotice>,
    records: LineResults<Option<Read>, ReadError>,
    options: &ReadsOptions,
) -> Result<RawReads, DataError> {
    check_no_label_files(path, options)?;
    let mut notes = Vec::new();
    if let Some(notice) = title_notice {
        notes.push(notice);
    }
    let records =
        BadLines::collect_valid(path, records, options.rows.skip_bad.then_some(&mut notes))?;
    let unlabelled = records.iter().filter(|record| record.is_none()).count();
    if unlabelled > 0 {
        notes.push(DataNotice::Text(format!(
            "{}: left out {unlabelled} records that have no right answer",
            path.display()
        )));
    }
    let header = ReadsHeader {
        made_from: [(DATA_HASH_KEY.into(), sha256)].into(),
        notes,
        ..Default::default()
    };
    Ok(RawReads::without_boxes(
        header,
        records.into_iter().flatten().collect(),
    ))
}

/// Fails if the user named files of labels for reads that have their own.
fn check_no_label_files(path: &Path, options: &ReadsOptions) -> Result<(), FormatError> {
    if !options.items.is_empty() && !options.items_are_optional {
        return Err(FormatError::invalid(path, ReadsFileError::NeedlessLabels));
    }
    Ok(())
}

/// Fails if the user named temperatures to take out of logits that are already raw.
fn check_applied_is_needed(
    path: &Path,
    sets: &[RawReads],
    options: &ReadsOptions,
) -> Result<(), FormatError> {
    if options.applied.is_some() && sets.iter().any(|set| !set.header.tempered) {
        return Err(FormatError::invalid(path, ReadsFileError::NeedlessApplied));
    }
    Ok(())
}
