//! The file that `fulmen predict` writes. A *prediction* is the answers to one row.
//!
//! Predictions are appended to a journal as they are made. The file is written from the finished
//! journal, so its bytes do not depend on where a run was interrupted.

mod columns;
mod csv;
mod journal;
mod parquet;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fulmen_decision::{Request, Response};
use fulmen_formats::stored::MadeFrom;
use fulmen_formats::{FileClaim, FormatError, check_not_input, check_writable, write_atomically};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::csv::escape_formula;
use columns::{ColumnError, TableLayout};
pub use journal::PredictionJournal;

/// The first key or column of a prediction. It marks the file as one that a later run may replace.
const LINE_KEY: &str = "fulmen_line";

/// The answers to one row, as a line of JSON Lines holds them.
#[derive(Debug, Deserialize, Serialize)]
pub struct Prediction {
    #[serde(rename = "fulmen_line")]
    line: usize,
    id: String,
    /// The least margin of any answer. A row with only box questions has none.
    margin: Option<f64>,
    /// The `answers` of the server's response.
    answers: Value,
}

impl Prediction {
    /// The prediction for the row with this `line` and `id`.
    pub fn new(line: usize, id: String, response: &Response) -> Self {
        let mut prediction = Self {
            line,
            id,
            margin: None,
            answers: json!(response.answers),
        };
        prediction.margin = prediction.each_answer().filter_map(margin).reduce(f64::min);
        prediction
    }

    fn each_answer(&self) -> impl Iterator<Item = &Value> {
        self.answers
            .as_object()
            .into_iter()
            .flat_map(|all| all.values())
    }
}

/// By how much an answer's top probability exceeds the next one. A box has no margin.
fn margin(answer: &Value) -> Option<f64> {
    if let Some(yes) = answer["noul"].as_f64() {
        return Some((2.0 * yes - 1.0).abs());
    }
    let mut top = 0.0;
    let mut second: f64 = 0.0;
    for probability in answer["probabilities"].as_object()?.values() {
        let probability = probability.as_f64()?;
        second = second.max(probability.min(top));
        top = probability.max(top);
    }
    Some(top - second)
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum PredictionFormat {
    JsonLines,
    Csv,
    Parquet,
}

/// The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error("its extension names no format; end it with .jsonl, .csv or .parquet")]
struct UnknownExtension;

/// An output file, which no other command may write while this exists.
pub struct PredictionFile {
    path: PathBuf,
    claim: FileClaim,
    format: PredictionFormat,
    layout: TableLayout,
}

impl PredictionFile {
    /// Claims `path`, whose extension picks the format. Fails if it is one of the command's
    /// `inputs`, or holds anything but predictions.
    pub fn claim(path: &Path, inputs: &[PathBuf]) -> Result<Self, FormatError> {
        let claim = FileClaim::new(path)?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let format = match extension.to_str() {
            Some("jsonl" | "ndjson") => PredictionFormat::JsonLines,
            Some("csv") => PredictionFormat::Csv,
            Some("parquet") => PredictionFormat::Parquet,
            _ if claim.is_stream() => PredictionFormat::JsonLines,
            _ => return Err(FormatError::invalid(path, UnknownExtension)),
        };
        check_not_input(path, inputs)?;
        // Parquet names its columns at its end, where `check_writable` does not look.
        if claim.is_stream() || !parquet::holds_predictions(path) {
            check_writable(path, LINE_KEY).map_err(|error| match error {
                FormatError::NotReplaceable { path, .. } => FormatError::NotReplaceable {
                    path,
                    format: "fulmen-predictions".into(),
                },
                other => other,
            })?;
        }
        Ok(Self {
            path: path.into(),
            claim,
            format,
            layout: TableLayout::default(),
        })
    }

    /// Whether the output goes where this process's standard output does.
    pub fn is_standard_output(&self) -> bool {
        self.claim.is_standard_output()
    }

    /// Gives a table the columns for the answers to `request`. Call this for each row of the file,
    /// so that all shards get the same columns.
    pub fn add_columns(&mut self, request: &Request) -> Result<(), FormatError> {
        if self.format == PredictionFormat::JsonLines {
            return Ok(());
        }
        self.layout
            .add(request)
            .map_err(|cause| self.invalid(cause))
    }

    /// Starts the journal, or resumes that of a run which had the same `made_from`.
    pub fn open_journal(&self, made_from: MadeFrom) -> Result<PredictionJournal, FormatError> {
        self.layout.check().map_err(|cause| self.invalid(cause))?;
        let out = (!self.claim.is_stream()).then_some(self.path.as_path());
        PredictionJournal::open(out, made_from)
    }

    /// Writes the file from its complete journal, and then deletes the journal.
    pub fn write(&self, journal: PredictionJournal) -> Result<(), FormatError> {
        self.claim.check_held()?;
        write_atomically(&self.path, |out| self.write_to(out, &journal))?;
        journal.remove()
    }

    fn write_to(&self, out: &mut dyn Write, journal: &PredictionJournal) -> io::Result<()> {
        let predictions = journal.predictions()?;
        if self.format == PredictionFormat::JsonLines {
            for prediction in predictions {
                serde_json::to_writer(&mut *out, &prediction?)?;
                out.write_all(b"\n")?;
            }
            return Ok(());
        }
        let columns = self.layout.columns(has_automate(journal)?);
        if self.format == PredictionFormat::Csv {
            csv::write(out, &columns, predictions)
        } else {
            parquet::write(out, &columns, predictions)
        }
    }

    fn invalid(&self, cause: ColumnError) -> FormatError {
        FormatError::invalid(&self.path, cause)
    }
}

/// Whether the answers say if they are safe to act on. Either all that have options do, or none.
fn has_automate(journal: &PredictionJournal) -> io::Result<bool> {
    for prediction in journal.predictions()? {
        let prediction = prediction?;
        if prediction.margin.is_some() {
            let mut answers = prediction.each_answer();
            return Ok(answers.any(|answer| answer["automate"].is_boolean()));
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_margin_is_the_lead_of_the_top_option_wherever_that_stands() {
        for (answer, expected) in [
            (
                json!({"probabilities": {"a": 0.25, "b": 0.625, "c": 0.125}}),
                Some(0.375),
            ),
            (
                json!({"probabilities": {"a": 0.5, "b": 0.125, "c": 0.375}}),
                Some(0.125),
            ),
            (json!({"probabilities": {"a": 1.0}}), Some(1.0)),
            (json!({"noul": 0.125}), Some(0.75)),
            (json!({"found": false}), None),
        ] {
            assert_eq!(margin(&answer), expected, "{answer}");
        }
    }
}
