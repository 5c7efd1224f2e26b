//! The *journal*, which saves the progress of a running `fulmen read`. Finished work is appended to
//! a file next to the output, so that an interrupted run can resume.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use fulmen_decision::AttentionMode;
use fulmen_formats::identity::ModelIdentity;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{Arithmetic, FormatError, IoContext, sha256};
use serde::{Deserialize, Serialize};

use super::boxes::BoxRead;
use super::collection::ReadsHeader;
use super::error::ReadsFileError;
use super::mixing::{has_fp8_activations, have_same_inputs};
use super::read::Read;
use crate::files::AppendedFile;
use crate::rows::Dataset;

/// Everything that determines a run's reads.
#[derive(Deserialize, Serialize)]
struct JournalHeader {
    made_from: MadeFrom,
    attention_mode: Option<AttentionMode>,
    /// The hash of the rows' line numbers. Skipping bad rows changes which rows are in each part.
    lines_sha256: String,
}

impl JournalHeader {
    /// Fails unless the run with the header `current` may continue the journal with this header.
    fn check_resumable_by(&self, current: &Self) -> Result<(), ReadsFileError> {
        let is_same_run = have_same_inputs(&self.made_from, &current.made_from)
            && self.attention_mode == current.attention_mode
            && self.lines_sha256 == current.lines_sha256;
        if !is_same_run {
            return Err(ReadsFileError::JournalOfAnotherRun);
        }
        let is_fp8 = has_fp8_activations(&self.made_from);
        if is_fp8 != has_fp8_activations(&current.made_from) {
            return Err(ReadsFileError::JournalOfOtherActivations { is_fp8 });
        }
        Ok(())
    }
}

impl Stored for JournalHeader {
    const FORMAT: &str = "fulmen-read-journal";
    const VERSION: u64 = 1;
}

/// The results of one part.
#[derive(Deserialize, Serialize)]
struct JournalEntry {
    part: usize,
    /// The name of the model that answered.
    model: String,
    /// A run may be resumed on another device, so the parts can differ in this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    arithmetic: Option<Arithmetic>,
    reads: Vec<Read>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    boxes: Vec<BoxRead>,
}

/// The reads that a run has finished so far. The caller divides its work into numbered *parts*,
/// such as one row or one batch each.
#[derive(Default)]
pub struct ReadJournal {
    /// The header of a file that is yet to be created. The first finished part creates the file, so
    /// that a run that fails at its start leaves nothing behind.
    pending_header: Option<JournalHeader>,
    file: Option<AppendedFile>,
    /// The path of the journal's file. For a journal in memory, it is the dataset's path, which
    /// errors then name.
    path: PathBuf,
    /// The arithmetic of the parts that this run adds.
    arithmetic: Option<Arithmetic>,
    /// Whether the header has the model's identity, so that the model's name does not matter.
    is_identified: bool,
    parts: BTreeMap<usize, JournalEntry>,
}

impl ReadJournal {
    /// Starts the journal for the output file `out`, or resumes the journal of an identical run.
    /// Without `out`, the journal is kept only in memory.
    pub fn open(
        out: Option<&Path>,
        header: &ReadsHeader,
        attention_mode: Option<AttentionMode>,
        data: &Dataset,
    ) -> Result<Self, FormatError> {
        let arithmetic = Arithmetic::recorded_in(&header.made_from);
        let is_identified = ModelIdentity::recorded_in(&header.made_from).has_digests();
        let Some(path) = out.map(Self::path_for) else {
            return Ok(Self {
                path: data.path.clone(),
                arithmetic,
                is_identified,
                ..Self::default()
            });
        };
        let line_bytes: Vec<u8> = data
            .rows
            .iter()
            .flat_map(|row| (row.line as u64).to_le_bytes())
            .collect();
        let journal_header = JournalHeader {
            made_from: header.made_from.clone(),
            attention_mode,
            lines_sha256: sha256(line_bytes),
        };
        if !path.exists() {
            return Ok(Self {
                pending_header: Some(journal_header),
                path,
                arithmetic,
                is_identified,
                ..Self::default()
            });
        }
        let file = open_journal_file(&path, &journal_header)?;
        let parts = load_parts(&path)?;
        Ok(Self {
            pending_header: None,
            file: Some(file),
            path,
            arithmetic,
            is_identified,
            parts,
        })
    }

    /// The path of the journal of the output file `out`.
    pub fn path_for(out: &Path) -> PathBuf {
        out.with_added_extension("partial")
    }

    /// Deletes the journal of the output file `out`. Call it once `out` has been written.
    pub fn remove(out: &Path) -> Result<(), FormatError> {
        let path = Self::path_for(out);
        fs::remove_file(&path).writing(&path)
    }

    /// Whether `part` has been read.
    pub fn has_part(&self, part: usize) -> bool {
        self.parts.contains_key(&part)
    }

    /// The number of reads in all finished parts, including box reads.
    pub fn count(&self) -> usize {
        self.parts
            .values()
            .map(|entry| entry.reads.len() + entry.boxes.len())
            .sum()
    }

    /// Whether no part has been read.
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// The name of the model that read the parts. It is empty if there are none.
    pub fn model(&self) -> &str {
        self.parts.values().next().map_or("", |entry| &entry.model)
    }

    /// Records in `made_from` the coarsest arithmetic that any part was read in.
    pub fn record_arithmetic(&self, made_from: &mut MadeFrom) {
        for arithmetic in self.parts.values().filter_map(|entry| entry.arithmetic) {
            arithmetic.record_in(made_from);
        }
    }

    /// Records a finished part. Fails if a model that is known only by its name differs from that
    /// of the earlier parts, which happens when a server switches its model during the run.
    pub fn add(
        &mut self,
        part: usize,
        model: String,
        reads: Vec<Read>,
        boxes: Vec<BoxRead>,
    ) -> Result<(), FormatError> {
        if !self.is_identified && !self.is_empty() && model != self.model() {
            let cause = ReadsFileError::ModelChanged {
                earlier: self.model().to_owned(),
                current: model,
            };
            return Err(FormatError::invalid(&self.path, cause));
        }
        if let Some(header) = self.pending_header.take() {
            self.file = Some(open_journal_file(&self.path, &header)?);
        }
        let entry = JournalEntry {
            part,
            model,
            arithmetic: self.arithmetic,
            reads,
            boxes,
        };
        if let Some(file) = &mut self.file {
            file.append(&format!("{}\n", serde_json::json!(entry)))?;
        }
        self.parts.insert(part, entry);
        Ok(())
    }

    /// All reads and all box reads, in the order of their parts.
    pub fn into_reads(self) -> (Vec<Read>, Vec<BoxRead>) {
        let mut reads = Vec::new();
        let mut boxes = Vec::new();
        for entry in self.parts.into_values() {
            reads.extend(entry.reads);
            boxes.extend(entry.boxes);
        }
        (reads, boxes)
    }
}

/// Opens or creates a journal's file. Fails if the run with `header` may not continue the file.
fn open_journal_file(path: &Path, header: &JournalHeader) -> Result<AppendedFile, FormatError> {
    let (file, existing_header) = AppendedFile::open_claimed(path, header)?;
    if let Some(existing_header) = existing_header {
        existing_header
            .check_resumable_by(header)
            .map_err(|cause| FormatError::invalid(path, cause))?;
    }
    Ok(file)
}

/// Loads the entries after the header line. A damaged entry, such as the line of zeros that a power
/// cut can leave, is skipped, so that its part is read again.
fn load_parts(path: &Path) -> Result<BTreeMap<usize, JournalEntry>, FormatError> {
    let reader = BufReader::new(File::open(path).reading(path)?);
    let mut parts = BTreeMap::new();
    for line in reader.split(b'\n').skip(1) {
        let line = line.reading(path)?;
        if let Ok(entry) = serde_json::from_slice::<JournalEntry>(&line)
            && entry.reads.iter().all(|read| read.validate().is_ok())
        {
            parts.insert(entry.part, entry);
        }
    }
    Ok(parts)
}
