//! Reads the parts of a log, in any order, into one set of labelled reads.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fulmen_decision::Calibration;
use fulmen_formats::stored::Stored;
use fulmen_formats::time::Timestamp;
use fulmen_formats::{FormatError, sha256};

use super::join::{LabelJoin, TimedRead};
use super::lines::{LogHeader, LogLine};
use super::{FIRST_READ_KEY, LABELS_HASH_KEY, LAST_READ_KEY};
use crate::error::{DataError, MergeConflict};
use crate::files::JsonFile;
use crate::notice::{BadLines, DataNotice};
use crate::reads::collection::{ParsedReads, ReadsHeader, ReadsOptions};
use crate::reads::error::ReadsFileError;
use crate::reads::held::HeldReads;
use crate::reads::merge::check_same_model;
use crate::reads::read::Read;
use crate::rows::DATA_HASH_KEY;

/// One file of a log.
struct LogPart {
    path: PathBuf,
    sha256: String,
    /// The model, with the latest calibration that it had in the part.
    header: ReadsHeader,
    /// The latest time of any line. Parts that were joined with `cat` may be in any order.
    last_time: Option<Timestamp>,
    reads: Vec<TimedRead>,
}

/// The calibration that answers from `header` on, in the part at `path`.
fn values_of(header: &ReadsHeader, path: &Path) -> Result<Arc<Calibration>, FormatError> {
    let calibration = header.calibration.clone().unwrap_or_default();
    calibration.validate(path)?;
    // Each read holds on to this, and needs only the values.
    Ok(Arc::new(Calibration {
        fits: Vec::new(),
        ..calibration
    }))
}

/// Gathers the parts of a log. Each is closed before the next one is opened.
pub(crate) struct LogReader<'a> {
    options: &'a ReadsOptions,
    join: LabelJoin<'a>,
    parts: Vec<LogPart>,
    /// The first header that was seen, and its file. Every other must be of the same model.
    first_header: Option<(PathBuf, ReadsHeader)>,
    notes: Vec<DataNotice>,
}

impl<'a> LogReader<'a> {
    /// Loads the labels. An entry gets its label from its own `label` field, or else from those.
    pub fn new(options: &'a ReadsOptions) -> Result<Self, DataError> {
        Ok(Self {
            options,
            join: LabelJoin::new(options)?,
            parts: Vec::new(),
            first_header: None,
            notes: Vec::new(),
        })
    }

    /// Reads the part at `path`, whose first valid line is a header.
    pub fn add_part(
        &mut self,
        path: &Path,
        file: &JsonFile,
        sha256: String,
        held: &mut HeldReads,
    ) -> Result<(), DataError> {
        if let Some(same) = self.parts.iter().find(|part| part.sha256 == sha256) {
            return Err(unmergeable(&same.path, path, MergeConflict::SameRows));
        }
        let mut lines = file.par_map(|_, text| LogLine::parse(text)).peekable();
        let whole_lines = std::iter::from_fn(|| {
            let line = lines.next()?;
            // A running server may be in the middle of writing the last line.
            let may_be_unfinished = lines.peek().is_none() && !file.is_terminated();
            let is_bad = matches!(line, Ok((_, Err(_))));
            (!(may_be_unfinished && is_bad)).then_some(line)
        });

        let mut part = LogPart {
            path: path.into(),
            sha256,
            header: ReadsHeader::default(),
            last_time: None,
            reads: Vec::new(),
        };
        let mut in_force = ReadsHeader::default();
        let mut latest_header_time = None;
        let mut of_header = values_of(&in_force, path)?;
        let mut served_with = Arc::clone(&of_header);
        let mut skipped = Vec::new();
        let skip_notices = self.options.rows.skip_bad.then_some(&mut skipped);
        BadLines::keep_valid(path, whole_lines, skip_notices, |line| {
            match line {
                LogLine::Header(stored) => {
                    let header = LogHeader::from_stored(path, *stored)?;
                    let time = header.time;
                    part.last_time = part.last_time.max(time);
                    in_force = self.admit_header(path, header)?;
                    if time >= latest_header_time {
                        latest_header_time = time;
                        part.header = in_force.clone();
                    }
                    of_header = values_of(&in_force, path)?;
                    served_with = Arc::clone(&of_header);
                }
                LogLine::CalibrationChange(calibration) => {
                    in_force.calibration = calibration.map(|boxed| *boxed);
                    // This line is of version 1, and so older than any header that has a time.
                    if latest_header_time.is_none() {
                        part.header = in_force.clone();
                    }
                    of_header = values_of(&in_force, path)?;
                    served_with = Arc::clone(&of_header);
                }
                LogLine::ServedValues(line) => {
                    served_with = match line.served_with {
                        Some(values) => self.join.pool.calibration_with(values),
                        None => Arc::clone(&of_header),
                    };
                    served_with.validate(path)?;
                }
                LogLine::Read(logged) => {
                    part.last_time = part.last_time.max(logged.time);
                    self.join.add(path, *logged, &served_with, held)?;
                }
            }
            Ok(())
        })?;
        part.reads = self.join.finish_part(path, held)?;
        self.notes.extend(skipped);
        self.parts.push(part);
        Ok(())
    }

    /// Fails if `header` is of another model than the headers before it.
    fn admit_header(&mut self, path: &Path, header: LogHeader) -> Result<ReadsHeader, DataError> {
        let header = ReadsHeader {
            model: header.model,
            made_from: header.made_from,
            calibration: header.calibration,
            ..Default::default()
        };
        let (first_path, first) = self
            .first_header
            .get_or_insert_with(|| (path.into(), header.clone()));
        check_same_model(first, &header)
            .map_err(|conflict| unmergeable(first_path, path, conflict))?;
        Ok(header)
    }

    /// The labelled reads of all parts in their order, under the log's latest calibration. Also
    /// returns the path of the latest part, by which messages name the log.
    pub fn finish(mut self) -> Result<(PathBuf, ParsedReads), DataError> {
        // Parts of version 1 have no times, and come first in the order that they were named in.
        self.parts.sort_by_key(|part| part.last_time);
        let latest = self.parts.last().ok_or(DataError::NoReadsFiles)?;
        let path = latest.path.clone();
        let mut header = latest.header.clone();
        header.levels = std::mem::take(&mut self.join.levels);
        let data_hash = self.data_hash();
        let made_from = &mut header.made_from;
        made_from.insert(DATA_HASH_KEY.into(), data_hash);
        if let Some(hash) = self.join.labels.sha256() {
            made_from.insert(LABELS_HASH_KEY.into(), hash);
        }

        let (timed_reads, copies) = concatenate(std::mem::take(&mut self.parts));
        let times = || timed_reads.iter().filter_map(|timed| timed.time);
        if let (Some(first), Some(last)) = (times().min(), times().max()) {
            made_from.insert(FIRST_READ_KEY.into(), first.to_string());
            made_from.insert(LAST_READ_KEY.into(), last.to_string());
        }
        let reads: Vec<Read> = timed_reads.into_iter().map(|timed| timed.read).collect();

        header.notes = self.join.labels.finish(self.options.rows.skip_bad)?;
        header.notes.append(&mut self.notes);
        if reads.is_empty() {
            return Err(FormatError::invalid(&path, self.why_empty()).into());
        }
        header.notes.extend(self.join_notes(&path, &reads, copies));
        Ok((path, ParsedReads { header, reads }))
    }

    /// The hash of the one part, or else of all parts and the span.
    fn data_hash(&self) -> String {
        let span = self.options.span;
        if let [only] = &self.parts[..]
            && !span.is_limited()
        {
            return only.sha256.clone();
        }
        let hashes: BTreeSet<&String> = self.parts.iter().map(|part| &part.sha256).collect();
        sha256(serde_json::json!([hashes, span.since, span.until]).to_string())
    }

    fn why_empty(&self) -> ReadsFileError {
        let left_out = &self.join.left_out;
        if self.options.span.is_limited() && left_out.unlabelled == 0 {
            return ReadsFileError::EmptySpan {
                outside: left_out.outside_span,
                without_time: left_out.without_time,
            };
        }
        ReadsFileError::UnlabelledLog {
            has_label_files: !self.options.items.is_empty(),
        }
    }

    /// Notes for the user about entries and labels that were not joined one to one.
    fn join_notes(&self, path: &Path, reads: &[Read], copies: usize) -> Vec<DataNotice> {
        let mut joined: HashMap<&str, HashSet<&str>> = HashMap::new();
        let mut repeated = 0;
        for read in reads {
            let is_new = joined.entry(&read.id).or_default().insert(&read.question);
            repeated += usize::from(!is_new);
        }
        let left_out = &self.join.left_out;
        let unused_labels = if self.options.span.is_limited() {
            "labels match no request id and question in that span of time"
        } else {
            "labels match no request id and question in it"
        };
        let counts = [
            (left_out.unlabelled, "reads have no label, and are left out"),
            (
                left_out.without_time,
                "reads have no time, and are left out",
            ),
            (self.join.labels.count_unused(&joined), unused_labels),
            (copies, "reads are in it twice, and count once"),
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
}

fn unmergeable(first: &Path, second: &Path, conflict: MergeConflict) -> DataError {
    DataError::Unmergeable {
        first: first.into(),
        second: second.into(),
        conflict,
    }
}

/// The reads of all `parts`, and the number that were dropped as copies of earlier ones. That
/// happens if a part was copied and not cut, or is there both gzipped and plain.
fn concatenate(parts: Vec<LogPart>) -> (Vec<TimedRead>, usize) {
    let mut all: Vec<TimedRead> = parts.into_iter().flat_map(|part| part.reads).collect();
    let mut seen = HashSet::new();
    let mut is_copy = Vec::with_capacity(all.len());
    for TimedRead { time, read } in &all {
        // Without a time, a copy cannot be told from a request that was sent again.
        is_copy.push(time.is_some() && !seen.insert((*time, &read.id, &read.question)));
    }
    let count = all.len();
    let mut is_copy = is_copy.into_iter();
    all.retain(|_| is_copy.next() == Some(false));
    let copies = count - all.len();
    (all, copies)
}
