//! The log in which a server stores the logits of the questions that it answers.
//!
//! The log holds neither the requests' records nor any right answers. Labels are joined to it
//! later, by request id and question id.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{AttentionMode, Calibration, Inquiry, QuestionType, ReadKind};
use fulmen_formats::FormatError;
use fulmen_formats::stored::{MadeFrom, Stored};
use serde::{Deserialize, Serialize};

use super::collection::{ParsedReads, ReadsHeader, ReadsOptions};
use super::error::{LABELS_LINE_FORMAT, ReadError, ReadsFileError};
use super::held::HeldReads;
use super::mixing::{has_fp8_activations, have_same_inputs};
use super::read::{Read, is_default};
use crate::error::DataError;
use crate::files::{
    AppendedFile, DataFile, ExpectedColumns, ExpectedHeader, FileOptions, JsonFile,
    LineSyntaxError, non_null, non_null_text,
};
use crate::limits::{HeldMemory, object_bytes};
use crate::notice::{BadLines, DataNotice};
use crate::rows::{DATA_HASH_KEY, Gold, LevelNumbers, OptionKeys};

/// The first line of a log.
#[derive(Deserialize, Serialize)]
pub(super) struct LogHeader {
    model: String,
    made_from: MadeFrom,
    calibration: Option<Calibration>,
}

impl Stored for LogHeader {
    const FORMAT: &str = "fulmen-read-log";
    const VERSION: u64 = 1;
}

/// A line for one answered question, which is a [`Read`] without a label.
#[derive(Deserialize, Serialize)]
struct Entry {
    /// The request's id.
    id: String,
    question: String,
    #[serde(rename = "type")]
    kind: QuestionType,
    attention_mode: AttentionMode,
    #[serde(default, skip_serializing_if = "is_default")]
    image: bool,
    options: Vec<String>,
    /// The descriptions of a score's levels, by which labels may name them.
    #[serde(default, skip_serializing_if = "is_default")]
    levels: Option<Vec<String>>,
    logits: Vec<f64>,
}

/// A line which says that the server's calibration has changed.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct CalibrationChange {
    /// The key is required, although its value may be null.
    #[serde(deserialize_with = "Option::deserialize")]
    calibration: Option<Calibration>,
}

/// A server's log that is open for appending.
pub struct ReadLog(AppendedFile);

impl ReadLog {
    /// Creates a log, or continues an existing log of the same weights and prompt contract.
    pub fn open(path: &Path, header: ReadsHeader) -> Result<Self, FormatError> {
        let header = LogHeader {
            model: header.model,
            made_from: header.made_from,
            calibration: header.calibration,
        };
        let (file, existing_header) = AppendedFile::open(path, &header)?;
        let mut log = Self(file);
        if let Some(existing_header) = existing_header {
            if !have_same_inputs(&existing_header.made_from, &header.made_from) {
                return Err(FormatError::invalid(
                    path,
                    ReadsFileError::LogOfAnotherModel,
                ));
            }
            let is_fp8 = has_fp8_activations(&existing_header.made_from);
            if is_fp8 != has_fp8_activations(&header.made_from) {
                let cause = ReadsFileError::LogOfOtherActivations { is_fp8 };
                return Err(FormatError::invalid(path, cause));
            }
            log.note_calibration(header.calibration.as_ref())?;
        }
        Ok(log)
    }

    /// Logs the first read of each question of an answered request. A request for which the model
    /// first generated an analysis (`reasoning`) is not logged.
    pub fn append(&mut self, request_id: &str, inquiry: &Inquiry) -> Result<(), FormatError> {
        let request = &inquiry.request;
        if request.reasoning.is_some() {
            return Ok(());
        }
        let mut lines = String::new();
        for reading in inquiry
            .reads
            .iter()
            .filter(|reading| reading.kind == ReadKind::First)
        {
            let question = &request.questions[reading.question_index];
            let entry = Entry {
                id: request_id.into(),
                question: question.id.clone(),
                kind: question.kind,
                attention_mode: inquiry.attention_mode,
                image: !request.images.is_empty(),
                options: question
                    .options
                    .iter()
                    .map(|option| option.key.clone())
                    .collect(),
                levels: (question.kind == QuestionType::Score)
                    .then(|| OptionKeys::names_of(question)),
                logits: reading.option_logits(),
            };
            lines += &format!("{}\n", serde_json::json!(entry));
        }
        self.0.append(&lines)
    }

    /// Logs the calibration that the server uses from now on.
    pub fn note_calibration(
        &mut self,
        calibration: Option<&Calibration>,
    ) -> Result<(), FormatError> {
        let change = CalibrationChange {
            calibration: calibration.cloned(),
        };
        self.0.append(&format!("{}\n", serde_json::json!(change)))
    }
}

/// The lines of the files of labels, by request id. Each has an object of `labels`.
type LabelsByRequest = HashMap<String, Object>;

/// What a line after a log's header turns out to be.
enum LogLine {
    Labelled(Box<Read>),
    Unlabelled,
    CalibrationChange(Box<CalibrationChange>),
}

/// Parses a log with the hash `sha256` into its labelled reads. An entry gets its label from its
/// own `label` field, or else from the files in `options.items`.
pub(super) fn parse_log(
    path: &Path,
    file: &JsonFile,
    sha256: String,
    options: &ReadsOptions,
    held: &mut HeldReads,
) -> Result<ParsedReads, DataError> {
    let first_line = file
        .items()
        .next()
        .transpose()?
        .and_then(|(_, text)| serde_json::from_str(&text.ok()?).ok())
        .unwrap_or_default();
    let log_header = LogHeader::from_stored(path, first_line)?;
    let mut header = ReadsHeader {
        model: log_header.model,
        made_from: log_header.made_from,
        calibration: log_header.calibration,
        ..Default::default()
    };
    header.made_from.insert(DATA_HASH_KEY.into(), sha256);

    let skip_bad = options.rows.skip_bad;
    let mut labels = LabelsByRequest::new();
    for labels_path in &options.items {
        load_labels(
            labels_path,
            &options.rows.file,
            &mut labels,
            skip_bad.then_some(&mut header.notes),
        )?;
    }

    // The first line is the header.
    let lines = file.par_map_range(1..usize::MAX, |_, text| parse_log_line(text, &labels));
    let mut lines = lines.peekable();
    let whole_lines = std::iter::from_fn(|| {
        let line = lines.next()?;
        // A running server may be in the middle of writing the last line.
        let may_be_unfinished = lines.peek().is_none() && !file.is_terminated();
        let is_bad = matches!(line, Ok((_, Err(_))));
        (!(may_be_unfinished && is_bad)).then_some(line)
    });
    let mut reads = Vec::new();
    let mut unlabelled = 0;
    let skip_notices = skip_bad.then_some(&mut header.notes);
    BadLines::keep_valid(path, whole_lines, skip_notices, |line| {
        match line {
            LogLine::Labelled(mut read) => {
                held.admit(path, &mut read)?;
                reads.push(*read);
            }
            LogLine::Unlabelled => unlabelled += 1,
            LogLine::CalibrationChange(change) => header.calibration = change.calibration,
        }
        Ok(())
    })?;

    if reads.is_empty() {
        let cause = ReadsFileError::UnlabelledLog {
            has_label_files: !options.items.is_empty(),
        };
        return Err(FormatError::invalid(path, cause).into());
    }
    header
        .notes
        .extend(join_notes(path, &reads, &labels, unlabelled));
    Ok(ParsedReads { header, reads })
}

fn parse_log_line(text: &str, labels: &LabelsByRequest) -> Result<LogLine, ReadError> {
    if let Ok(change) = serde_json::from_str::<Box<CalibrationChange>>(text) {
        return Ok(LogLine::CalibrationChange(change));
    }
    let entry: Entry = serde_json::from_str(text).map_err(LineSyntaxError::InvalidFields)?;
    // A user may have added `label`, `group` and `family` to the line itself.
    let line_fields = JsonFile::parse_object(text)?;
    let labels_row = labels.get(&entry.id);
    let label =
        non_null(&line_fields, "label").or_else(|| labels_row?.get("labels")?.get(&entry.question));
    let Some(label) = label else {
        return Ok(LogLine::Unlabelled);
    };
    let names = entry.levels.unwrap_or_else(|| entry.options.clone());
    let gold =
        Gold::hard(OptionKeys::new(entry.kind, names).index_of(label, LevelNumbers::Unstated)?);

    let metadata =
        |key: &str| non_null_text(&line_fields, key).or_else(|| non_null_text(labels_row?, key));
    let mut read = Read::new(
        entry.id,
        entry.question,
        entry.kind,
        entry.options,
        entry.logits,
        gold,
    );
    read.group = metadata("group");
    read.family = metadata("family");
    read.attention_mode = entry.attention_mode;
    read.image = entry.image;
    read.validate()?;
    Ok(LogLine::Labelled(Box::new(read)))
}

/// Notes for the user about entries and labels that were not joined one to one.
fn join_notes(
    path: &Path,
    reads: &[Read],
    labels: &LabelsByRequest,
    unlabelled: usize,
) -> Vec<DataNotice> {
    let joined: HashSet<_> = reads
        .iter()
        .map(|read| (&read.id, &read.question))
        .collect();
    let mut unused_labels = 0;
    for (id, row) in labels {
        if let Json::Object(by_question) = &row["labels"] {
            unused_labels += by_question
                .keys()
                .filter(|&question| !joined.contains(&(id, question)))
                .count();
        }
    }
    let repeated = reads.len() - joined.len();

    let counts = [
        (unlabelled, "reads have no label, and are left out"),
        (
            unused_labels,
            "labels match no request id and question in it",
        ),
        (
            repeated,
            "reads have the request id and question of an earlier one, and get its label too",
        ),
    ];
    counts
        .into_iter()
        .filter(|&(count, _)| count > 0)
        .map(|(count, description)| format!("{}: {count} {description}", path.display()))
        .map(DataNotice::Text)
        .collect()
}

/// Adds the lines of a file of labels to `labels`.
fn load_labels(
    path: &Path,
    options: &FileOptions,
    labels: &mut LabelsByRequest,
    skip_notices: Option<&mut Vec<DataNotice>>,
) -> Result<(), DataError> {
    // No header matches, so any table is refused.
    let header = ExpectedHeader {
        matches: &|_| false,
        columns: ExpectedColumns::LogLabels {
            line_format: LABELS_LINE_FORMAT,
        },
    };
    let file = DataFile::open(path, &header, options)?;
    let Some(json) = file.as_json() else {
        unreachable!("a table cannot be opened without a matching header")
    };
    let results = json.items().map(|item| {
        let (line, text) = item?;
        let text = text.map_err(ReadError::from);
        Ok((line, text.and_then(|text| add_labels_line(&text, labels))))
    });
    let mut memory = HeldMemory::new("lines");
    BadLines::keep_valid(path, results, skip_notices, |bytes| {
        memory.add(bytes).map_err(|error| error.in_file(path))
    })
}

/// Returns about the memory that the line takes.
fn add_labels_line(text: &str, labels: &mut LabelsByRequest) -> Result<usize, ReadError> {
    let row = JsonFile::parse_object(text)?;
    let bytes = size_of::<(String, Object)>() + object_bytes(&row);
    let id = non_null_text(&row, "id").ok_or(ReadError::InvalidLabelsLine)?;
    if !matches!(row.get("labels"), Some(Json::Object(_))) {
        return Err(ReadError::InvalidLabelsLine);
    }
    match labels.insert(id.clone(), row) {
        Some(_) => Err(ReadError::DuplicateLabels { id }),
        None => Ok(bytes),
    }
}
