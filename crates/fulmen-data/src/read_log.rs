//! A server's log of reads. It has no records and no right answers; labels are joined to it later.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{AttentionMode, Calibration, Inquiry, Pass, QuestionType};
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{FormatError, IoContext};
use serde::{Deserialize, Serialize};

use crate::lines::{self, DataError, LinesFile, within_line};
use crate::rows::option_index;
use crate::{Read, Reads, ReadsHeader};

#[derive(Deserialize, Serialize)]
pub(crate) struct LogHeader {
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
pub struct ReadLog {
    path: PathBuf,
    file: File,
}

impl ReadLog {
    /// Starts a log, or goes on with one of the same weights and contract.
    pub fn open(
        path: &Path,
        ReadsHeader { model, made_from, calibration, .. }: ReadsHeader,
    ) -> Result<Self, FormatError> {
        let mut file = File::options().read(true).append(true).create(true).open(path).writing(path)?;
        file.try_lock()
            .map_err(|_| FormatError::invalid(path, "another server is writing to it; name another log"))?;
        let mut first = Vec::new();
        BufReader::new(io::Read::take(&file, 1 << 20)).read_until(b'\n', &mut first).reading(path)?;
        if first.is_empty() {
            let calibration = calibration.clone();
            writeln!(file, "{}", LogHeader { model, made_from, calibration }.to_stored()).writing(path)?;
        } else if LogHeader::from_stored(path, serde_json::from_slice(&first).unwrap_or_default())?.made_from
            != made_from
        {
            return Err(FormatError::invalid(
                path,
                "it holds the reads of other weights or another contract; name a new log",
            ));
        }
        let mut log = Self { path: path.into(), file };
        log.drop_torn_line().writing(path)?;
        if !first.is_empty() {
            log.note_calibration(calibration.as_ref())?;
        }
        Ok(log)
    }

    /// A crash or a full disk can leave half a line.
    fn drop_torn_line(&mut self) -> io::Result<()> {
        let (mut end, mut block) = (self.file.metadata()?.len(), [0; 4096]);
        while end > 0 {
            let start = self.file.seek(io::SeekFrom::Start(end.saturating_sub(block.len() as u64)))?;
            let block = &mut block[..(end - start) as usize];
            io::Read::read_exact(&mut self.file, block)?;
            match block.iter().rposition(|&byte| byte == b'\n') {
                Some(at) => return self.file.set_len(start + at as u64 + 1),
                None => end = start,
            }
        }
        self.file.write_all(b"\n")
    }

    /// Adds the first read of each question of an answered request.
    pub fn append(&mut self, request_id: &str, inquiry: &Inquiry) -> Result<(), FormatError> {
        let lines = inquiry.readings.iter().filter(|reading| reading.pass == Pass::First).map(|reading| {
            let question = &inquiry.request.questions[reading.question];
            let entry = Entry {
                id: request_id.into(),
                question: question.id.clone(),
                kind: question.kind,
                attention_mode: inquiry.attention_mode,
                options: question.options.iter().map(|option| option.key.clone()).collect(),
                logits: reading.option_logits(),
            };
            format!("{}\n", serde_json::json!(entry))
        });
        self.write(&String::from_iter(lines))
    }

    /// Records the calibration that the server has from now on.
    pub fn note_calibration(&mut self, calibration: Option<&Calibration>) -> Result<(), FormatError> {
        self.write(&format!("{}\n", serde_json::json!(Recalibration { calibration: calibration.cloned() })))
    }

    fn write(&mut self, lines: &str) -> Result<(), FormatError> {
        let written = self.file.write_all(lines.as_bytes());
        written.inspect_err(|_| _ = self.drop_torn_line()).writing(&self.path)
    }
}

/// The labelled reads of a log. A line has its own `label`, or gets one from the file of `labels`.
pub(crate) fn labelled(
    path: &Path,
    file: &LinesFile,
    mut header: LogHeader,
    labels: Option<&Path>,
) -> Result<Reads, DataError> {
    let labels = labels.map(open_labels).transpose()?.unwrap_or_default();
    let mut parse = |text: &str| {
        if let Ok(Recalibration { calibration }) = serde_json::from_str(text) {
            header.calibration = calibration;
            return Ok(None);
        }
        let entry: Entry = serde_json::from_str(text).map_err(within_line)?;
        let (line, row) = (Json::parse(text).map_err(within_line)?, labels.get(&entry.id));
        let Some(label) = line.get("label").or_else(|| row?.get("labels")?.get(&entry.question)) else {
            return Ok(None);
        };
        let Entry { id, question, kind, attention_mode, options, logits } = entry;
        let gold = option_index(kind, options.iter().map(String::as_str), label)?;
        let name =
            |key| line.get(key).or_else(|| row?.get(key)).map(|value| value.to_text(JsonStyle::Compact));
        let (group, family) = (name("group"), name("family"));
        Read { id, group, family, question, kind, attention_mode, options, logits, gold, target: None }
            .validated()
            .map(Some)
    };
    let mut entries = Vec::from_iter(file.lines().skip(1).map(|(line, text)| (line, parse(text))));
    // A running server may be in the middle of its last line.
    entries.pop_if(|(_, last)| last.is_err() && !file.is_terminated());
    let reads = Vec::from_iter(lines::collect(path, entries)?.into_iter().flatten());
    if reads.is_empty() {
        let reason =
            "no read in this log has a label; pass --labels, with rows whose \"id\" is a request's id";
        return Err(FormatError::invalid(path, reason).into());
    }
    let LogHeader { model, mut made_from, calibration } = header;
    made_from.insert("data_sha256".into(), file.sha256.clone());
    Ok(Reads { header: ReadsHeader { model, made_from, calibration, count: reads.len() }, reads })
}

/// Rows by their id.
fn open_labels(path: &Path) -> Result<HashMap<String, Json>, DataError> {
    let (file, mut rows) = (LinesFile::open(path)?, HashMap::new());
    let mut add = |text: &str| {
        let row = Json::parse(text).map_err(within_line)?;
        let id = row.get("id").filter(|_| row.get("labels").and_then(Json::as_object).is_some());
        let id = id
            .ok_or("expected {\"id\": a request's id, \"labels\": {each question's id: its answer}}")?
            .to_text(JsonStyle::Compact);
        rows.insert(id.clone(), row)
            .map_or(Ok(()), |_| Err(format!("the id {id:?} has labels on an earlier line too")))
    };
    lines::collect(path, file.lines().map(|(line, text)| (line, add(text))))?;
    Ok(rows)
}
