//! The finished parts of a `read`, kept beside its output so that a killed one goes on where it was.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use fulmen_decision::AttentionMode;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, IoContext, sha256};
use serde::{Deserialize, Serialize};

use super::{BoxRead, Read, ReadsHeader};
use crate::Dataset;
use crate::files::AppendedFile;

const OTHER_JOB: &str =
    "it is an unfinished read of another model, mode or file; delete it, or choose another --out";

/// Everything that decides the reads.
#[derive(Deserialize, PartialEq, Serialize)]
struct Job {
    made_from: MadeFrom,
    attention_mode: Option<AttentionMode>,
    /// Of the rows' line numbers, as leaving out bad rows moves the others.
    lines_sha256: String,
}

impl Stored for Job {
    const FORMAT: &str = "fulmen-read-journal";
    const VERSION: u64 = 1;
}

#[derive(Deserialize, Serialize)]
struct Entry {
    part: usize,
    model: String,
    reads: Vec<Read>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    boxes: Vec<BoxRead>,
}

/// Reads by the number of the part that they were read in.
#[derive(Default)]
pub struct Journal {
    /// Until the file is started, which the first part does, so that a failed start leaves nothing.
    job: Option<Job>,
    file: Option<AppendedFile>,
    path: PathBuf,
    parts: BTreeMap<usize, Entry>,
}

impl Journal {
    fn path(out: &Path) -> PathBuf {
        out.with_added_extension("partial")
    }

    /// Starts the journal of `out`, or goes on with one of the same job. Without `out`, it is only in memory.
    pub fn open(
        out: Option<&Path>,
        header: &ReadsHeader,
        attention_mode: Option<AttentionMode>,
        data: &Dataset,
    ) -> Result<Self, FormatError> {
        let Some(path) = out.map(Self::path) else {
            return Ok(Self {
                path: data.path.clone(),
                ..Self::default()
            });
        };
        let lines_sha256 = sha256(Vec::from_iter(
            data.rows
                .iter()
                .flat_map(|row| (row.line as u64).to_le_bytes()),
        ));
        let job = Job {
            made_from: header.made_from.clone(),
            attention_mode,
            lines_sha256,
        };
        if !path.exists() {
            return Ok(Self {
                job: Some(job),
                path,
                ..Self::default()
            });
        }
        let ((file, found), mut parts) = (AppendedFile::open(&path, &job)?, BTreeMap::new());
        for line in BufReader::new(File::open(&path).reading(&path)?)
            .split(b'\n')
            .skip(1)
        {
            // A power cut can leave a line of zeros. Its part is read again.
            let entry = serde_json::from_slice::<Entry>(&line.reading(&path)?).ok();
            let is_sound = |entry: &Entry| {
                entry
                    .reads
                    .iter()
                    .all(|read| read.clone().validated().is_ok())
            };
            parts.extend(entry.filter(is_sound).map(|entry| (entry.part, entry)));
        }
        if found.is_some_and(|found| found != job) {
            return Err(FormatError::invalid(&path, OTHER_JOB));
        }
        Ok(Self {
            job: None,
            file: Some(file),
            path,
            parts,
        })
    }

    /// Deletes the journal of `out`, once that is written.
    pub fn remove(out: &Path) -> Result<(), FormatError> {
        let path = Self::path(out);
        fs::remove_file(&path).writing(&path)
    }

    /// Whether this part has been read.
    pub fn has(&self, part: usize) -> bool {
        self.parts.contains_key(&part)
    }

    /// How many reads it holds.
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

    /// The name of the model that read its parts.
    pub fn model(&self) -> &str {
        self.parts.values().next().map_or("", |entry| &entry.model)
    }

    /// Keeps a finished part. A server may change its model between two.
    pub fn add(
        &mut self,
        part: usize,
        model: String,
        reads: Vec<Read>,
        boxes: Vec<BoxRead>,
    ) -> Result<(), FormatError> {
        if !self.is_empty() && model != self.model() {
            let reason = format!(
                "{:?} read some rows, and now {model:?} answers; name one with --endpoint-model, and start again",
                self.model()
            );
            return Err(FormatError::invalid(&self.path, reason));
        }
        if let Some(job) = self.job.take() {
            let (file, found) = AppendedFile::open(&self.path, &job)?;
            self.file = Some(file).filter(|_| found.is_none_or(|found| found == job));
            self.file
                .as_ref()
                .ok_or_else(|| FormatError::invalid(&self.path, OTHER_JOB))?;
        }
        let entry = Entry {
            part,
            model,
            reads,
            boxes,
        };
        self.file
            .iter_mut()
            .try_for_each(|file| file.append(&format!("{}\n", serde_json::json!(entry))))?;
        self.parts.insert(part, entry);
        Ok(())
    }

    /// All reads, in the order of their parts.
    pub fn into_reads(self) -> (Vec<Read>, Vec<BoxRead>) {
        let boxes = self
            .parts
            .values()
            .flat_map(|entry| entry.boxes.clone())
            .collect();
        (
            self.parts
                .into_values()
                .flat_map(|entry| entry.reads)
                .collect(),
            boxes,
        )
    }
}
