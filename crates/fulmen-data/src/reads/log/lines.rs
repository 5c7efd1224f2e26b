//! The kinds of line in a log. docs/formats/log.md describes each.

use fulmen_decision::json::Object;
use fulmen_decision::{AttentionMode, Calibration, QuestionType, Temperatures};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::time::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::{JsonFile, LineSyntaxError, non_null, non_null_text};
use crate::reads::error::ReadError;
use crate::reads::probabilities::validate_probabilities;
use crate::reads::read::{Read, is_default};
use crate::rows::{Gold, LevelNumbers, OptionKeys};

/// The line that says which model and calibration answer from here on. Each part starts with one.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct LogHeader {
    pub model: String,
    pub made_from: MadeFrom,
    pub calibration: Option<Calibration>,
    /// Version 1 has neither this nor the time.
    pub(super) event: Option<LogEvent>,
    pub(super) time: Option<Timestamp>,
}

impl Stored for LogHeader {
    const FORMAT: &str = "fulmen-read-log";
    const VERSION: u64 = 2;
}

/// Why a header was written.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LogEvent {
    Start,
    Reload,
    Rotation,
}

/// The line that version 1 has in place of every header but the first.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CalibrationChange {
    calibration: Option<Calibration>,
}

/// The line that says which values answer from here on, up to the next such line or header.
#[derive(Deserialize, Serialize)]
pub(super) struct ServedValues {
    pub time: Timestamp,
    /// `None` stands for those of the header's calibration.
    pub served_with: Option<Temperatures>,
}

/// A line for one answered question, which is a [`Read`] without a label.
#[derive(Deserialize, Serialize)]
pub(super) struct Entry {
    /// When the request was answered. Version 1 has no times.
    pub time: Option<Timestamp>,
    /// The request's id.
    pub id: String,
    pub question: String,
    #[serde(rename = "type")]
    pub kind: QuestionType,
    pub attention_mode: AttentionMode,
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: bool,
    pub options: Vec<String>,
    /// The descriptions of a score's levels, by which labels may name them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub levels: Option<Vec<String>>,
    /// The raw logits of the question's first read.
    pub logits: Vec<f64>,
    /// The answer's probabilities before any floor, if it is the average of several reads.
    #[serde(default, skip_serializing_if = "is_default")]
    pub averaged: Option<Vec<f64>>,
}

/// An [`Entry`] that has been checked.
pub(super) struct LoggedRead {
    pub time: Option<Timestamp>,
    /// Its right answer is a placeholder unless it [`has_own_label`](Self::has_own_label).
    pub read: Read,
    /// Whether a user has added a `label` to the line itself.
    pub has_own_label: bool,
    pub levels: Option<Vec<String>>,
    pub averaged: Option<Vec<f64>>,
}

/// What a line of a log turns out to be.
pub(super) enum LogLine {
    /// Its version has yet to be checked.
    Header(Box<serde_json::Value>),
    CalibrationChange(Option<Box<Calibration>>),
    ServedValues(Box<ServedValues>),
    Read(Box<LoggedRead>),
}

impl LogLine {
    pub fn parse(text: &str) -> Result<Self, ReadError> {
        let fields = JsonFile::parse_object(text)?;
        let has = |key: &str| fields.contains_key(key);
        if has("logits") {
            let read = LoggedRead::new(deserialize(text)?, &fields)?;
            Ok(Self::Read(Box::new(read)))
        } else if has("format") {
            Ok(Self::Header(deserialize(text)?))
        } else if has("served_with") {
            Ok(Self::ServedValues(deserialize(text)?))
        } else if has("calibration") {
            let change: CalibrationChange = deserialize(text)?;
            Ok(Self::CalibrationChange(change.calibration.map(Box::new)))
        } else {
            Err(ReadError::NotALogLine)
        }
    }
}

fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, LineSyntaxError> {
    serde_json::from_str(text).map_err(LineSyntaxError::InvalidFields)
}

impl LoggedRead {
    /// `fields` is the whole line, to which a user may have added `label`, `group` and `family`.
    fn new(entry: Entry, fields: &Object) -> Result<Self, ReadError> {
        let number_count = entry.options.len();
        let names = entry.levels.as_ref().unwrap_or(&entry.options);
        if names.len() != number_count {
            return Err(ReadError::InvalidOptionNames { number_count });
        }
        if let Some(averaged) = &entry.averaged {
            if averaged.len() != number_count {
                return Err(ReadError::MissingProbability);
            }
            validate_probabilities(averaged.iter().copied().map(Some).collect())?;
        }
        let label = non_null(fields, "label");
        let mut gold = 0;
        if let Some(label) = label {
            let keys = OptionKeys::new(entry.kind, names.clone());
            gold = keys.index_of(label, LevelNumbers::Unstated)?;
        }

        let mut read = Read::new(
            entry.id,
            entry.question,
            entry.kind,
            entry.options,
            entry.logits,
            Gold::hard(gold),
        );
        read.group = non_null_text(fields, "group");
        read.family = non_null_text(fields, "family");
        read.attention_mode = entry.attention_mode;
        read.image = entry.image;
        read.validate()?;
        Ok(Self {
            time: entry.time,
            read,
            has_own_label: label.is_some(),
            levels: entry.levels,
            averaged: entry.averaged,
        })
    }
}
