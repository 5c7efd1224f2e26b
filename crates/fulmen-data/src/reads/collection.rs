//! A set of reads with its header, which is the content of a reads file.

use std::borrow::Borrow;
use std::io;
use std::path::{Path, PathBuf};

use fulmen_decision::{AttentionMode, Calibration};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, write_atomically};
use serde::{Deserialize, Serialize};

use super::boxes::BoxRead;
use super::error::ReadsFileError;
use super::log::TimeSpan;
use super::probabilities::ProbabilitySurvey;
use super::read::{Read, is_default};
use crate::level_names::LevelNames;
use crate::notice::DataNotice;
use crate::rows::{REVERSED_SUFFIX, RowOptions};

/// The first line of a reads file.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ReadsHeader {
    /// The model's name.
    pub model: String,
    /// The provenance: the hashes of the weights, the prompt contract and the data.
    pub made_from: MadeFrom,
    /// The calibration that the model came with, which has not been applied to the logits.
    pub calibration: Option<Calibration>,
    /// The number of reads that follow, so that a truncated file is noticed.
    pub count: usize,
    /// Whether the logits are still divided by a server's temperatures, because those are unknown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tempered: bool,
    /// What was skipped or assumed when the reads were gathered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<DataNotice>,
    /// The names of the scores' levels, as far as they are known.
    #[serde(default, skip_serializing_if = "LevelNames::is_empty")]
    pub levels: LevelNames,
    /// What the model's training warned of, for the reports to repeat.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub training_warnings: Vec<String>,
}

impl Stored for ReadsHeader {
    const FORMAT: &str = "fulmen-reads";
    const VERSION: u64 = 1;
}

impl ReadsHeader {
    /// The model's calibration as a server applies it to these reads' questions, or temperature 1
    /// if it has none.
    pub fn applicable_calibration(&self) -> Calibration {
        let mut calibration = self.calibration.clone().unwrap_or_default();
        for temperatures in calibration.modes_mut() {
            for (id, levels) in self.levels.iter() {
                temperatures.forget_other_levels(id, levels);
            }
        }
        calibration
    }

    /// Records that the `applied` temperatures are taken out of the logits of one of Fulmen's own
    /// files. Fails if no temperature was applied to them.
    pub(super) fn take_out(
        &mut self,
        path: &Path,
        applied: Option<&Calibration>,
    ) -> Result<(), FormatError> {
        let Some(applied) = applied else {
            return Ok(());
        };
        if !self.tempered {
            return Err(FormatError::invalid(path, ReadsFileError::NeedlessApplied));
        }
        self.calibration = Some(applied.clone());
        self.tempered = false;
        Ok(())
    }
}

/// What some formats of reads need besides their own file.
#[derive(Clone, Debug, Default)]
pub struct ReadsOptions {
    /// The files of labels that the user named with `--data`. They give the right answers for a
    /// benchmark's results or a server's log, which hold none. *Item* is JevBench's word for a
    /// labelled row.
    pub items: Vec<PathBuf>,
    /// Whether `items` is ignored for reads that have their own labels, instead of being an error.
    pub items_are_optional: bool,
    /// How `items` are read. `rows.skip_bad` applies to the files of reads as well.
    pub rows: RowOptions,
    /// The temperatures that have already been applied to the numbers in the files.
    pub applied: Option<Calibration>,
    /// The attention mode of the reads that name none.
    pub mode: Option<AttentionMode>,
    /// The time from which the reads of a server's log are taken.
    pub span: TimeSpan,
    /// Whether a limited `span` is ignored for reads that have no times, instead of being an error.
    pub span_is_optional: bool,
    /// Whether the reads of a server's log give the answers that were served, whatever calibration
    /// they are scored at. Such reads must not be fitted on.
    pub as_served: bool,
}

/// One model's reads of a set of labelled questions.
#[derive(Clone, Debug)]
pub struct Reads {
    /// Where the reads come from.
    pub header: ReadsHeader,
    /// The reads of the choice, yes/no and score questions.
    pub reads: Vec<Read>,
    /// The answers to the box questions.
    pub boxes: Vec<BoxRead>,
}

/// Reads as a file holds them, before [`Reads::new`] has normalized them. Their numbers may still
/// be probabilities, or logits that were divided by a temperature.
pub(super) struct ParsedReads {
    pub header: ReadsHeader,
    pub reads: Vec<Read>,
}

impl Reads {
    /// Normalizes freshly gathered reads: probabilities are converted to logits, and each read with
    /// reversed options is merged into the read of its question.
    ///
    /// Probabilities are taken to be at the header's temperatures, unless the header is `tempered`.
    pub fn new(mut header: ReadsHeader, mut reads: Vec<Read>) -> Self {
        let mut survey = ProbabilitySurvey::default();
        for read in &reads {
            survey.add(read);
        }
        let decoder = survey.into_decoder(&mut header);
        for read in &mut reads {
            decoder.decode(read);
        }
        merge_reversed_reads(&mut reads);
        header.count = reads.len();
        Self {
            header,
            reads,
            boxes: Vec::new(),
        }
    }

    /// See [`ReadsHeader::applicable_calibration`].
    pub fn calibration(&self) -> Calibration {
        self.header.applicable_calibration()
    }

    /// Writes the reads file atomically.
    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        write_reads_file(path, &self.header, self.reads.iter().map(Ok), &self.boxes)
    }
}

pub(super) fn write_reads_file(
    path: &Path,
    header: &ReadsHeader,
    reads: impl Iterator<Item = io::Result<impl Borrow<Read>>>,
    boxes: &[BoxRead],
) -> Result<(), FormatError> {
    write_atomically(path, |out| {
        writeln!(out, "{}", header.to_stored())?;
        let mut line = Vec::new();
        for read in reads {
            line.clear();
            serde_json::to_writer(&mut line, read?.borrow())?;
            line.push(b'\n');
            out.write_all(&line)?;
        }
        for read in boxes {
            writeln!(out, "{}", serde_json::json!(read))?;
        }
        Ok(())
    })
}

/// Removes each read with reversed options, and stores its logits in the preceding read, which is
/// that of the original question.
pub(super) fn merge_reversed_reads(reads: &mut Vec<Read>) {
    reads.dedup_by(|current, previous| {
        let original_question = current.question.strip_suffix(REVERSED_SUFFIX);
        let is_reversed_copy =
            current.id == previous.id && original_question == Some(previous.question.as_str());
        if is_reversed_copy {
            previous.reversed = Some(current.logits.iter().rev().copied().collect());
        }
        is_reversed_copy
    });
}
