//! From files of any known format to one set of reads.

use std::path::{Path, PathBuf};

use fulmen_decision::{AttentionMode, Calibration};
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use serde_json::Value;

use super::log::{self, LogHeader};
use super::{BoxRead, DATA, Read, Reads, ReadsHeader, Scale, probabilities, records, results};
use crate::error::within_line;
use crate::files::{Content, DataFile, Header, JsonFile, Numbered};
use crate::{DataError, Faults, RowOptions};

/// What some kinds of reads need besides their own file.
#[derive(Clone, Debug, Default)]
pub struct ReadsOptions {
    /// The labelled rows that a result file or a server's log is joined to.
    pub items: Vec<PathBuf>,
    /// Whether reads that need no items may be given some.
    pub items_are_optional: bool,
    /// How those are read, and whether any file's bad lines are left out.
    pub rows: RowOptions,
    /// The temperatures that are already in the numbers.
    pub applied: Option<Calibration>,
    /// The mode of reads that name none.
    pub mode: Option<AttentionMode>,
}

impl Reads {
    /// Reads one file that needs nothing else.
    pub fn open(path: &Path) -> Result<Self, DataError> {
        Self::open_all(&[path.into()], &ReadsOptions::default())
    }

    /// Reads and merges files that `fulmen read` wrote, servers' logs, result files, and logit or probability records.
    pub fn open_all(paths: &[PathBuf], options: &ReadsOptions) -> Result<Self, DataError> {
        let mut parts = Vec::new();
        for path in paths {
            for Reads {
                header,
                reads,
                boxes,
            } in parse(path, options)?
            {
                header
                    .calibration
                    .iter()
                    .try_for_each(|calibration| calibration.validate(path))?;
                if reads.is_empty() && boxes.is_empty() {
                    let reasons = Vec::from_iter(
                        ["no read in it has a label".into()]
                            .into_iter()
                            .chain(header.notes),
                    );
                    return Err(FormatError::invalid(path, reasons.join("\n")).into());
                }
                parts.push((
                    path.clone(),
                    finish(header, reads, options.applied.as_ref()).with_boxes(boxes),
                ));
            }
        }
        Self::merge(parts)
    }
}

fn finish(mut header: ReadsHeader, mut reads: Vec<Read>, applied: Option<&Calibration>) -> Reads {
    if let Some(applied) = applied {
        let with_logits = reads
            .iter_mut()
            .filter(|read| read.scale != Scale::Probabilities);
        with_logits.for_each(|read| probabilities::undo(read, applied));
        (header.calibration, header.tempered) = (Some(applied.clone()), false);
    }
    Reads::new(header, reads)
}

/// Reads as a file holds them, before [`Reads::new`].
fn unfinished((header, reads): (ReadsHeader, Vec<Read>)) -> Vec<Reads> {
    vec![Reads {
        header,
        reads,
        boxes: Vec::new(),
    }]
}

fn parse(path: &Path, options: &ReadsOptions) -> Result<Vec<Reads>, DataError> {
    let has_stray_items = !options.items.is_empty() && !options.items_are_optional;
    let refuse = |reason: &str| Err(FormatError::invalid(path, reason).into());
    let header = Header {
        fits: &|columns| records::has_numbers(columns.iter()),
        wanted: "a column of logits or probs, such as logit:yes".into(),
    };
    let (DataFile { sha256, content }, mode) = (
        DataFile::open(path, &header)?,
        options.mode.unwrap_or_default(),
    );
    let mut header = ReadsHeader {
        made_from: [(DATA.into(), sha256.clone())].into(),
        ..Default::default()
    };
    let records = match content {
        Content::Table(table) => {
            header.notes.extend(table.notice(path));
            Vec::from_iter(
                table.rows.into_iter().map(|(line, row)| {
                    (line, row.and_then(|row| records::parse(line, &row, mode)))
                }),
            )
        }
        Content::Json(file) => {
            let first = file
                .records()
                .find_map(|(_, text)| JsonFile::parse(text).ok())
                .unwrap_or_default();
            let format = first.get("format").and_then(|format| format.as_str());
            if results::is_result(&first) {
                return Ok(unfinished(results::join(path, &file, options)?));
            } else if format == Some(LogHeader::FORMAT) {
                return raw(
                    path,
                    unfinished(log::labelled(path, &file, sha256, options)?),
                    options,
                );
            } else if format == Some(ReadsHeader::FORMAT) && !has_stray_items {
                return raw(path, stored(path, &file, options.rows.skip_bad)?, options);
            } else if format.is_none_or(|format| format != ReadsHeader::FORMAT)
                && !records::has_numbers(first.keys())
            {
                return refuse(
                    "expected a fulmen-reads or fulmen-read-log file, a benchmark's results, or records with logits or probs; \
                    labelled rows go after --data, with --model or --endpoint",
                );
            }
            file.map(|line, text| records::parse(line, &JsonFile::parse(text)?, mode))
        }
    };
    if has_stray_items {
        return refuse("these reads have their labels; leave out --labels and --data");
    }
    let records = Faults::sift(
        path,
        records,
        options.rows.skip_bad.then_some(&mut header.notes),
    )?;
    let unlabelled = records.iter().filter(|read| read.is_none()).count();
    header.notes.extend((unlabelled > 0).then(|| {
        format!(
            "{}: left out {unlabelled} records that have no right answer",
            path.display()
        )
    }));
    Ok(unfinished((
        header,
        records.into_iter().flatten().collect(),
    )))
}

/// Fails if a temperature is to be taken out of logits that have none.
fn raw(path: &Path, parts: Vec<Reads>, options: &ReadsOptions) -> Result<Vec<Reads>, DataError> {
    if options.applied.is_some() && parts.iter().any(|part| !part.header.tempered) {
        let reason = "its logits hold no temperature; leave out --applied, or name other shipped values with --calibration";
        return Err(FormatError::invalid(path, reason).into());
    }
    Ok(parts)
}

enum Line {
    Header(Box<Value>),
    Read(Read),
    Box(BoxRead),
}

/// Each header with its reads. Files that were joined with `cat` have several.
fn stored(path: &Path, file: &JsonFile, skip_bad: bool) -> Result<Vec<Reads>, DataError> {
    let lines: Numbered<Line> = file.map(|_, text| match serde_json::from_str::<Read>(text) {
        Ok(Read {
            scale: Scale::Probabilities,
            ..
        }) => Err("\"scale\" must be logits or level_odds".into()),
        Ok(read) => read.validated().map(Line::Read),
        Err(_) if let Ok(read) = serde_json::from_str::<BoxRead>(text) => {
            read.validated().map(Line::Box)
        }
        Err(error) => {
            let header = serde_json::from_str::<Box<Value>>(text)
                .ok()
                .filter(|value| value.get("format").is_some());
            header.map(Line::Header).ok_or(within_line(error))
        }
    });
    // A newer version's lines may be beyond this build, so that is said first.
    let mut headers = Vec::new();
    for (at, (_, line)) in lines.iter().enumerate() {
        if let Ok(Line::Header(header)) = line {
            headers.push((at, ReadsHeader::from_stored(path, Value::clone(header))?));
        }
    }
    let ends = Vec::from_iter(
        headers
            .iter()
            .skip(1)
            .map(|(at, _)| *at)
            .chain([lines.len()]),
    );
    let (mut lines, mut taken, mut parts) = (lines.into_iter(), 0, Vec::new());
    for ((_, mut header), end) in headers.into_iter().zip(ends) {
        let (found, count) = (end - taken - 1, header.count);
        let own = Faults::sift(
            path,
            lines.by_ref().take(end - taken),
            skip_bad.then_some(&mut header.notes),
        )?;
        if found != count && !skip_bad {
            let reason = format!(
                "it holds {found} reads and its first line says {count}; run `fulmen read` again"
            );
            return Err(FormatError::invalid(path, reason).into());
        }
        header.notes.extend(
            (found != count)
                .then(|| format!("{}: it holds {found} of its {count} reads", path.display())),
        );
        let part = parts.push_mut(Reads {
            header,
            reads: Vec::new(),
            boxes: Vec::new(),
        });
        own.into_iter().for_each(|line| match line {
            Line::Read(read) => part.reads.push(read),
            Line::Box(read) => part.boxes.push(read),
            Line::Header(_) => {}
        });
        taken = end;
    }
    Ok(parts)
}
