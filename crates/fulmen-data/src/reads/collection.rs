//! A set of reads with its header, which is the content of a reads file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fulmen_decision::{AttentionMode, Calibration};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, write_atomically};
use serde::{Deserialize, Serialize};

use super::boxes::BoxRead;
use super::probabilities::convert_to_logits;
use super::read::{Read, is_default};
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
}

impl Stored for ReadsHeader {
    const FORMAT: &str = "fulmen-reads";
    const VERSION: u64 = 1;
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
    pub boxes: Vec<BoxRead>,
}

impl ParsedReads {
    pub fn without_boxes(header: ReadsHeader, reads: Vec<Read>) -> Self {
        Self {
            header,
            reads,
            boxes: Vec::new(),
        }
    }
}

impl Reads {
    /// Normalizes freshly gathered reads: probabilities are converted to logits, and each read with
    /// reversed options is merged into the read of its question.
    ///
    /// Probabilities are taken to be at the header's temperatures, unless the header is `tempered`.
    pub fn new(mut header: ReadsHeader, mut reads: Vec<Read>) -> Self {
        let applied = if header.tempered {
            None
        } else {
            header.calibration.as_ref()
        };
        let floors = convert_to_logits(&mut reads, applied);
        if let Some(calibration) = &mut header.calibration {
            store_floors(calibration, floors);
        }
        merge_reversed_reads(&mut reads);
        header.count = reads.len();
        Self {
            header,
            reads,
            boxes: Vec::new(),
        }
    }

    /// Sets the answers to the box questions.
    pub fn with_boxes(mut self, boxes: Vec<BoxRead>) -> Self {
        self.header.count = self.reads.len() + boxes.len();
        self.boxes = boxes;
        self
    }

    /// The model's calibration, or temperature 1 if it has none.
    pub fn calibration(&self) -> Calibration {
        self.header.calibration.clone().unwrap_or_default()
    }

    /// Writes the reads file atomically.
    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        write_atomically(path, |out| {
            writeln!(out, "{}", self.header.to_stored())?;
            for read in &self.reads {
                serde_json::to_writer(&mut *out, read)?;
                writeln!(out)?;
            }
            for read in &self.boxes {
                writeln!(out, "{}", serde_json::json!(read))?;
            }
            Ok(())
        })
    }
}

/// Stores the yes/no floors that were detected in a server's answers, rounded to six decimals.
fn store_floors(calibration: &mut Calibration, floors: BTreeMap<AttentionMode, f64>) {
    // The order is reversed to put the bidirectional mode first. If that has no values of its own,
    // it must copy the causal values before those are changed.
    for (mode, floor) in floors.into_iter().rev() {
        let floor = (floor * 1e6).round() / 1e6;
        if floor < 1.0 && calibration.for_mode(mode).noul_floor != floor {
            calibration.for_mode_mut(mode).noul_floor = floor;
        }
    }
}

/// Removes each read with reversed options, and stores its logits in the preceding read, which is
/// that of the original question.
fn merge_reversed_reads(reads: &mut Vec<Read>) {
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
