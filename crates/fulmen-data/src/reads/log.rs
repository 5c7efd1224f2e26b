//! A server's log of reads. It has no records and no right answers; labels are joined to it later.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{AttentionMode, Calibration, Inquiry, Pass, QuestionType};
use fulmen_formats::FormatError;
use fulmen_formats::stored::{MadeFrom, Stored};
use serde::{Deserialize, Serialize};

use super::{DATA, Read, ReadsHeader, ReadsOptions};
use crate::error::within_line;
use crate::files::{AppendedFile, Content, DataFile, Header, JsonFile, name};
use crate::rows::labels::Options;
use crate::{DataError, Faults, Gold};

#[derive(Deserialize, Serialize)]
pub(super) struct LogHeader {
    model: String,
    made_from: MadeFrom,
    calibration: Option<Calibration>,
}

impl Stored for LogHeader {
    const FORMAT: &str = "fulmen-read-log";
    const VERSION: u64 = 1;
}

/// A [`Read`] without its answer.
#[derive(Deserialize, Serialize)]
struct Entry {
    id: String,
    question: String,
    #[serde(rename = "type")]
    kind: QuestionType,
    attention_mode: AttentionMode,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    image: bool,
    options: Vec<String>,
    logits: Vec<f64>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Recalibration {
    #[serde(deserialize_with = "Option::deserialize")]
    calibration: Option<Calibration>,
}

/// A log that is open for appending.
pub struct ReadLog(AppendedFile);

impl ReadLog {
    /// Starts a log, or goes on with one of the same weights and contract.
    pub fn open(
        path: &Path,
        ReadsHeader {
            model,
            made_from,
            calibration,
            ..
        }: ReadsHeader,
    ) -> Result<Self, FormatError> {
        let header = LogHeader {
            model,
            made_from,
            calibration,
        };
        let (file, found) = AppendedFile::open(path, &header)?;
        let mut log = Self(file);
        match found {
            None => {}
            Some(found) if found.made_from == header.made_from => {
                log.note_calibration(header.calibration.as_ref())?
            }
            Some(_) => {
                return Err(FormatError::invalid(
                    path,
                    "it holds the reads of other weights or another contract; name a new log",
                ));
            }
        }
        Ok(log)
    }

    /// Adds the first read of each question of an answered request, unless it came after an analysis.
    pub fn append(&mut self, request_id: &str, inquiry: &Inquiry) -> Result<(), FormatError> {
        let lines = inquiry
            .readings
            .iter()
            .filter(|reading| reading.pass == Pass::First && inquiry.request.reasoning.is_none())
            .map(|reading| {
                let question = &inquiry.request.questions[reading.question];
                let entry = Entry {
                    id: request_id.into(),
                    question: question.id.clone(),
                    kind: question.kind,
                    attention_mode: inquiry.attention_mode,
                    image: !inquiry.request.images.is_empty(),
                    options: question
                        .options
                        .iter()
                        .map(|option| option.key.clone())
                        .collect(),
                    logits: reading.option_logits(),
                };
                format!("{}\n", serde_json::json!(entry))
            });
        self.0.append(&String::from_iter(lines))
    }

    /// Records the calibration that the server has from now on.
    pub fn note_calibration(
        &mut self,
        calibration: Option<&Calibration>,
    ) -> Result<(), FormatError> {
        self.0.append(&format!(
            "{}\n",
            serde_json::json!(Recalibration {
                calibration: calibration.cloned()
            })
        ))
    }
}

/// The labelled reads of a log. A line has its own `label`, or gets one from the options' items.
pub(super) fn labelled(
    path: &Path,
    file: &JsonFile,
    sha256: String,
    options: &ReadsOptions,
) -> Result<(ReadsHeader, Vec<Read>), DataError> {
    let first = file
        .records()
        .next()
        .and_then(|(_, text)| serde_json::from_str(text).ok())
        .unwrap_or_default();
    let LogHeader {
        model,
        mut made_from,
        mut calibration,
    } = LogHeader::from_stored(path, first)?;
    let (mut notes, mut labels, mut unlabelled) = (Vec::new(), HashMap::new(), 0);
    options.items.iter().try_for_each(|items| {
        add_labels(
            items,
            &mut labels,
            options.rows.skip_bad.then_some(&mut notes),
        )
    })?;
    let mut parse = |text: &str| {
        if let Ok(later) = serde_json::from_str::<Recalibration>(text) {
            calibration = later.calibration;
            return Ok(None);
        }
        let Entry {
            id,
            question,
            kind,
            attention_mode,
            image,
            options,
            logits,
        } = serde_json::from_str(text).map_err(within_line)?;
        let (line, row) = (JsonFile::parse(text)?, labels.get(&id));
        let label = line
            .get("label")
            .filter(|label| **label != Json::Null)
            .or_else(|| row?.get("labels")?.get(&question));
        let Some(option) = label
            .map(|label| Options::new(kind, &options).index(label))
            .transpose()?
        else {
            unlabelled += 1;
            return Ok(None);
        };
        let [group, family] =
            ["group", "family"].map(|key| name(&line, key).or_else(|| name(row?, key)));
        let read = Read::new(
            id,
            question,
            kind,
            options,
            logits,
            Gold {
                option,
                target: None,
            },
        );
        Read {
            group,
            family,
            attention_mode,
            image,
            ..read
        }
        .validated()
        .map(Some)
    };
    let mut entries = Vec::from_iter(
        file.records()
            .skip(1)
            .map(|(line, text)| (line, parse(text))),
    );
    // A running server may be in the middle of its last line.
    entries.pop_if(|(_, last)| last.is_err() && !file.is_terminated());
    let reads = Vec::from_iter(
        Faults::sift(path, entries, options.rows.skip_bad.then_some(&mut notes))?
            .into_iter()
            .flatten(),
    );
    if reads.is_empty() {
        let fix = if options.items.is_empty() {
            "pass --labels, with"
        } else {
            "--labels must have"
        };
        let reason = format!(
            "no read in this log has a label; {fix} rows whose \"id\" is a request's id, and whose \"labels\" name its questions"
        );
        return Err(FormatError::invalid(path, reason).into());
    }

    let joined: HashSet<_> = reads
        .iter()
        .map(|read| (&read.id, &read.question))
        .collect();
    let given = labels.iter().flat_map(|(id, row)| {
        row["labels"]
            .as_object()
            .into_iter()
            .flatten()
            .map(move |(question, _)| (id, question))
    });
    let counts = [
        (unlabelled, "reads have no label, and are left out"),
        (
            given.filter(|key| !joined.contains(key)).count(),
            "labels match no request id and question in it",
        ),
        (
            reads.len() - joined.len(),
            "reads have the request id and question of an earlier one, and get its label too",
        ),
    ];
    notes.extend(
        counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{}: {count} {what}", path.display())),
    );
    made_from.insert(DATA.into(), sha256);
    Ok((
        ReadsHeader {
            model,
            made_from,
            calibration,
            notes,
            ..Default::default()
        },
        reads,
    ))
}

/// Adds a file's rows, by their id.
fn add_labels(
    path: &Path,
    rows: &mut HashMap<String, Object>,
    skipped: Option<&mut Vec<String>>,
) -> Result<(), DataError> {
    const SHAPE: &str = "{\"id\": a request's id, \"labels\": {each question's id: its answer}}";
    let header = Header {
        fits: &|_| false,
        wanted: format!("labels, which are JSON Lines of {SHAPE}"),
    };
    let Content::Json(file) = DataFile::open(path, &header)?.content else {
        unreachable!("no header fits")
    };
    let mut add = |text: &str| {
        let row = JsonFile::parse(text)?;
        let id = name(&row, "id")
            .filter(|_| row.get("labels").and_then(Json::as_object).is_some())
            .ok_or(format!("expected {SHAPE}"))?;
        rows.insert(id.clone(), row).map_or(Ok(()), |_| {
            Err(format!("the id {id:?} has labels on an earlier line too"))
        })
    };
    Faults::sift(
        path,
        file.records().map(|(line, text)| (line, add(text))),
        skipped,
    )
    .map(drop)
}
