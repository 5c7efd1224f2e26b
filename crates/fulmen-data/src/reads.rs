//! Stored reads: raw logits with their right answers, so that fits and scores need no model.

use std::path::Path;

use fulmen_decision::{AttentionMode, Calibration, QuestionType};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, write_atomically};
use serde::{Deserialize, Serialize};

use crate::Gold;
use crate::lines::{self, DataError, LinesFile, within_line};
use crate::read_log::{self, LogHeader};

/// The first line of a reads file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ReadsHeader {
    /// The model's name.
    pub model: String,
    /// The hashes of the weights, the contract and the data.
    pub made_from: MadeFrom,
    /// The calibration that the model came with. It has not been applied to the logits.
    pub calibration: Option<Calibration>,
    /// How many reads follow, so that a cut-off file is noticed.
    pub count: usize,
}

impl Stored for ReadsHeader {
    const FORMAT: &str = "fulmen-reads";
    const VERSION: u64 = 1;
}

/// One labelled question through the model.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Read {
    /// The row's id.
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<String>,
    /// The question's id.
    pub question: String,
    #[serde(rename = "type")]
    pub kind: QuestionType,
    pub attention_mode: AttentionMode,
    /// The options' keys.
    pub options: Vec<String>,
    /// One for each option, at temperature 1.
    pub logits: Vec<f64>,
    /// The index of the right option.
    pub gold: usize,
    /// The soft label, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Vec<f64>>,
}

impl Read {
    /// The soft label, or else all of the probability on the right option.
    pub fn distribution(&self) -> Vec<f64> {
        Gold { option: self.gold, target: self.target.clone() }.distribution(self.options.len())
    }

    fn parse(text: &str) -> Result<Self, String> {
        serde_json::from_str::<Self>(text).map_err(within_line)?.validated()
    }

    pub(crate) fn validated(self) -> Result<Self, String> {
        let count = self.options.len();
        if self.logits.len() != count || self.logits.iter().any(|logit| logit.abs() > f32::MAX.into()) {
            return Err(format!(
                "\"logits\" must have one single-precision number for each of the {count} options"
            ));
        }
        if self.gold >= count {
            return Err(format!("\"gold\" must be the index of one of the {count} options"));
        }
        let target = self.distribution();
        if target.len() != count
            || target.iter().any(|&p| p < 0.0)
            || (target.iter().sum::<f64>() - 1.0).abs() > 1e-3
        {
            return Err("\"target\" must have a probability for each option, summing to 1".into());
        }
        Ok(self)
    }
}

/// The content of a reads file.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Reads {
    pub header: ReadsHeader,
    pub reads: Vec<Read>,
}

impl Reads {
    /// Reads and validates a file that `fulmen read` wrote.
    pub fn open(path: &Path) -> Result<Self, DataError> {
        Self::open_with_labels(path, None)
    }

    /// As [`open`](Self::open), and it also takes a server's log, to which `labels` are joined.
    pub fn open_with_labels(path: &Path, labels: Option<&Path>) -> Result<Self, DataError> {
        let file = LinesFile::open(path)?;
        let mut lines = file.lines();
        let first: serde_json::Value =
            lines.next().and_then(|(_, text)| serde_json::from_str(text).ok()).unwrap_or_default();
        if first["format"] == LogHeader::FORMAT {
            let reads = read_log::labelled(path, &file, LogHeader::from_stored(path, first)?, labels)?;
            reads.header.calibration.iter().try_for_each(|calibration| calibration.validate(path))?;
            return Ok(reads);
        }
        let header = ReadsHeader::from_stored(path, first)?;
        if labels.is_some() {
            return Err(
                FormatError::invalid(path, "these reads have their labels; leave out --labels").into()
            );
        }
        header.calibration.iter().try_for_each(|calibration| calibration.validate(path))?;
        let reads = lines::collect(path, lines.map(|(line, text)| (line, Read::parse(text))))?;
        if reads.len() != header.count || reads.is_empty() {
            let (found, count) = (reads.len(), header.count);
            let reason =
                format!("it holds {found} reads and its first line says {count}; run `fulmen read` again");
            return Err(FormatError::invalid(path, reason).into());
        }
        Ok(Self { header, reads })
    }

    /// Writes the file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        write_atomically(path, |out| {
            writeln!(out, "{}", self.header.to_stored())?;
            self.reads.iter().try_for_each(|read| writeln!(out, "{}", serde_json::json!(read)))
        })
    }
}
