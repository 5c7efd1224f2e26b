//! The *journal*, which saves the progress of a running `fulmen read`. Finished work is appended to
//! a file next to the output, so that an interrupted run can resume. The reads stay in that
//! file, from which they are streamed once the run is complete.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use fulmen_decision::AttentionMode;
use fulmen_formats::identity::ModelIdentity;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{Arithmetic, FormatError, IoContext};
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use super::boxes::BoxRead;
use super::collection::{ReadsHeader, merge_reversed_reads};
use super::error::ReadsFileError;
use super::expected::ExpectedReads;
use super::mixing::{has_fp8_activations, have_same_inputs};
use super::probabilities::{ProbabilityDecoder, ProbabilitySurvey};
use super::read::Read;
use super::stream::{FiledReads, ReadSource, ReadStream, ReadTally};
use crate::error::DataError;
use crate::files::AppendedFile;
use crate::level_names::LevelNames;
use crate::progress::Progress;
use crate::rows::RowStream;

/// A journal without an output stays in memory up to this size, and then moves to a temporary file.
const MAX_SPOOLED_BYTES: usize = 16 << 20;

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

/// Where a journal's entries are written.
enum JournalFile {
    /// A file with this header that is yet to be created. The first finished part creates it, so
    /// that a run that fails at its start leaves nothing behind.
    Pending(JournalHeader),
    Open(AppendedFile),
    /// The file of a run that cannot be resumed.
    Temporary(SpooledTempFile),
}

/// The reads that a run has finished so far. The caller divides its work into numbered *parts*,
/// such as one row or one batch each.
pub struct ReadJournal {
    file: JournalFile,
    /// The path of the journal's file, or of the folder of a temporary one.
    path: PathBuf,
    /// The file of the rows.
    data_path: PathBuf,
    /// The names of the levels in those rows.
    levels: LevelNames,
    /// The arithmetic of the parts that this run adds.
    arithmetic: Option<Arithmetic>,
    /// Whether the header has the model's identity, so that the model's name does not matter.
    is_identified: bool,
    finished: FinishedParts,
}

/// What is kept in memory of the finished parts.
#[derive(Default)]
struct FinishedParts {
    /// The bytes of each part's entry in the file.
    entries: BTreeMap<usize, Range<u64>>,
    /// The name of the model that answered the first of them.
    model: String,
    arithmetics: Vec<Arithmetic>,
    /// The number of reads, with box reads and those with reversed options.
    count: usize,
    tally: ReadTally,
    probabilities: ProbabilitySurvey,
    boxes: BTreeMap<usize, Vec<BoxRead>>,
}

impl FinishedParts {
    fn add(&mut self, mut entry: JournalEntry, bytes: Range<u64>) {
        if self.entries.contains_key(&entry.part) {
            return;
        }
        self.entries.insert(entry.part, bytes);
        if self.entries.keys().next() == Some(&entry.part) {
            self.model = entry.model;
        }
        if let Some(arithmetic) = entry.arithmetic
            && !self.arithmetics.contains(&arithmetic)
        {
            self.arithmetics.push(arithmetic);
        }
        self.count += entry.reads.len() + entry.boxes.len();
        for read in &entry.reads {
            self.probabilities.add(read);
        }
        merge_reversed_reads(&mut entry.reads);
        for read in &entry.reads {
            self.tally.add(read);
        }
        if !entry.boxes.is_empty() {
            self.boxes.insert(entry.part, entry.boxes);
        }
    }

    /// Loads the entries after the header line. A damaged entry, such as the line of zeros that a
    /// power cut can leave, is skipped, so that its part is read again. So is an entry with a read
    /// that is not among the `expected` ones.
    fn load(path: &Path, expected: &ExpectedReads) -> io::Result<Self> {
        let file = File::open(path)?;
        let task = format!("resuming from {}", path.display());
        let progress = Progress::bytes(&task, file.metadata()?.len());
        let mut finished = Self::default();
        let mut start = 0;
        for line in BufReader::new(file).split(b'\n') {
            let line = line?;
            let end = start + line.len() as u64 + 1;
            if start > 0
                && let Ok(entry) = serde_json::from_slice::<JournalEntry>(&line)
                && entry.reads.iter().all(|read| read.validate().is_ok())
                && entry.reads.iter().all(|read| expected.contains(read))
            {
                finished.add(entry, start..end);
            }
            progress.set_position(end);
            start = end;
        }
        Ok(finished)
    }
}

impl ReadJournal {
    /// Starts the journal for the output file `out`, or resumes the journal of an identical run.
    /// Without `out`, the journal is temporary.
    pub fn open(
        out: Option<&Path>,
        header: &ReadsHeader,
        attention_mode: Option<AttentionMode>,
        rows: &RowStream,
    ) -> Result<Self, DataError> {
        let journal_header = JournalHeader {
            made_from: header.made_from.clone(),
            attention_mode,
            lines_sha256: rows.lines_sha256(),
        };
        let path = out.map_or_else(std::env::temp_dir, Self::path_for);
        let mut finished = FinishedParts::default();
        let file = if out.is_none() {
            JournalFile::Temporary(SpooledTempFile::new(MAX_SPOOLED_BYTES))
        } else if path.exists() {
            let file = open_journal_file(&path, &journal_header)?;
            let expected = ExpectedReads::of(rows)?;
            finished = FinishedParts::load(&path, &expected).reading(&path)?;
            JournalFile::Open(file)
        } else {
            JournalFile::Pending(journal_header)
        };
        Ok(Self {
            file,
            path,
            data_path: rows.path.clone(),
            levels: rows.level_names().clone(),
            arithmetic: Arithmetic::recorded_in(&header.made_from),
            is_identified: ModelIdentity::recorded_in(&header.made_from).has_digests(),
            finished,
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

    /// The parts that have been read.
    pub fn finished_parts(&self) -> BTreeSet<usize> {
        self.finished.entries.keys().copied().collect()
    }

    /// The number of reads in all finished parts, including box reads.
    pub fn count(&self) -> usize {
        self.finished.count
    }

    /// Whether no part has been read.
    pub fn is_empty(&self) -> bool {
        self.finished.entries.is_empty()
    }

    /// The name of the model that read the parts. It is empty if there are none.
    pub fn model(&self) -> &str {
        &self.finished.model
    }

    /// The attention modes of the reads.
    pub fn modes(&self) -> &BTreeSet<AttentionMode> {
        &self.finished.tally.modes
    }

    /// Whether some read holds a server's probabilities, and not logits.
    pub fn has_probabilities(&self) -> bool {
        !self.finished.probabilities.is_empty()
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
            let path = match self.file {
                JournalFile::Temporary(_) => &self.data_path,
                _ => &self.path,
            };
            return Err(FormatError::invalid(path, cause));
        }
        let entry = JournalEntry {
            part,
            model,
            arithmetic: self.arithmetic,
            reads,
            boxes,
        };
        let line = serde_json::to_string(&entry).expect("reads serialize") + "\n";
        let end = self.append(&line)?;
        self.finished.add(entry, end - line.len() as u64..end);
        Ok(())
    }

    /// Appends `line`, and returns the offset of its end.
    fn append(&mut self, line: &str) -> Result<u64, FormatError> {
        match &mut self.file {
            JournalFile::Pending(header) => {
                self.file = JournalFile::Open(open_journal_file(&self.path, header)?);
                self.append(line)
            }
            JournalFile::Open(file) => {
                file.append(line)?;
                file.position()
            }
            JournalFile::Temporary(file) => {
                file.write_all(line.as_bytes()).writing(&self.path)?;
                file.stream_position().writing(&self.path)
            }
        }
    }

    /// The reads of all parts, in the order of the parts. They are normalized as by
    /// [`Reads::new`](crate::Reads::new), and `header` gets the coarsest arithmetic of any part.
    pub fn into_stream(self, mut header: ReadsHeader) -> Result<ReadStream, FormatError> {
        header.levels = self.levels;
        let finished = self.finished;
        for arithmetic in finished.arithmetics {
            arithmetic.record_in(&mut header.made_from);
        }
        let file: Box<dyn ReadAndSeek> = match self.file {
            JournalFile::Temporary(file) => Box::new(file),
            _ => Box::new(File::open(&self.path).reading(&self.path)?),
        };
        let reads = JournalReads {
            path: self.path,
            file: RefCell::new(file),
            entries: finished.entries.into_values().collect(),
            decoder: finished.probabilities.into_decoder(&mut header),
        };
        Ok(ReadStream::new(
            &self.data_path,
            header,
            ReadSource::Filed(Box::new(reads)),
            finished.tally,
            finished.boxes.into_values().flatten().collect(),
        ))
    }
}

trait ReadAndSeek: io::Read + Seek {}

impl<T: io::Read + Seek> ReadAndSeek for T {}

/// The reads of a complete journal.
struct JournalReads {
    path: PathBuf,
    file: RefCell<Box<dyn ReadAndSeek>>,
    /// The bytes of each entry, in the order of the parts.
    entries: Vec<Range<u64>>,
    decoder: ProbabilityDecoder,
}

impl JournalReads {
    fn read_entry(&self, bytes: &Range<u64>) -> io::Result<Vec<Read>> {
        let mut line = vec![0; (bytes.end - bytes.start) as usize];
        let mut file = self.file.borrow_mut();
        file.seek(SeekFrom::Start(bytes.start))?;
        file.read_exact(&mut line)?;
        let mut reads = serde_json::from_slice::<JournalEntry>(&line)?.reads;
        for read in &mut reads {
            self.decoder.decode(read);
        }
        merge_reversed_reads(&mut reads);
        Ok(reads)
    }
}

impl FiledReads for JournalReads {
    fn reads(&self) -> Box<dyn Iterator<Item = Result<Read, DataError>> + '_> {
        Box::new(self.entries.iter().flat_map(|bytes| {
            match self.read_entry(bytes).reading(&self.path) {
                Ok(reads) => reads.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error.into())],
            }
        }))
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
