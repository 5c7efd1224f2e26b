//! Appends to a server's log, and follows it through rotations.
//!
//! A rotation either renames the file, or copies it and cuts it to nothing. Neither tells the
//! server, so the file is looked at for each request.

use std::path::{Path, PathBuf};

use fulmen_decision::{Calibration, Inquiry, QuestionType, ServingPolicy, Temperatures};
use fulmen_formats::FormatError;
use fulmen_formats::stored::Stored;
use fulmen_formats::time::Timestamp;
use serde_json::json;

use super::lines::{Entry, LogEvent, LogHeader, ServedValues};
use crate::files::AppendedFile;
use crate::reads::collection::ReadsHeader;
use crate::reads::error::ReadsFileError;
use crate::reads::mixing::{has_fp8_activations, have_same_inputs};

/// A server's log that is open for appending.
pub struct ReadLog {
    path: PathBuf,
    file: AppendedFile,
    /// The next header to write, with the calibration that the model has now.
    header: LogHeader,
    /// The values that the file last named in place of that calibration's.
    served_with: Option<Temperatures>,
    /// Whether the file may name other values than those above, as it does after a failed write.
    is_behind: bool,
}

impl ReadLog {
    /// Creates a log, or continues an existing log of the same weights and prompt contract.
    pub fn open(path: &Path, header: ReadsHeader) -> Result<Self, FormatError> {
        let mut header = LogHeader {
            model: header.model,
            made_from: header.made_from,
            calibration: header.calibration,
            event: Some(LogEvent::Start),
            time: Some(Timestamp::now()),
        };
        let file = open_with_header(path, &header)?;
        header.event = Some(LogEvent::Rotation);
        Ok(Self {
            path: path.into(),
            file,
            header,
            served_with: None,
            is_behind: false,
        })
    }

    /// Logs each question of an answered request. A request for which the model first generated an
    /// analysis (`reasoning`) is not logged.
    pub fn append(
        &mut self,
        request_id: &str,
        inquiry: &Inquiry,
        policy: &ServingPolicy,
    ) -> Result<(), FormatError> {
        if inquiry.request.reasoning.is_some() {
            return Ok(());
        }
        let time = Timestamp::now();
        let entries = entry_lines(time, request_id, inquiry, policy);

        // The values differ if the profile or the request sets some, or if a reload came between
        // the request's arrival and its answer.
        let uncalibrated = Calibration::default();
        let calibration = self.header.calibration.as_ref().unwrap_or(&uncalibrated);
        let values = inquiry.temperatures();
        let is_calibrations_own = values == calibration.for_mode(inquiry.attention_mode);
        self.write(time, (!is_calibrations_own).then_some(values), &entries)
    }

    /// Logs that the server has read its calibration again, whether or not that has changed.
    pub fn note_reload(&mut self, calibration: Option<&Calibration>) -> Result<(), FormatError> {
        self.header.calibration = calibration.cloned();
        self.header.event = Some(LogEvent::Reload);
        self.is_behind = true;
        self.write(Timestamp::now(), None, "")
    }

    /// Appends `entries`, after whatever the file must say for them to be scored at `served_with`.
    fn write(
        &mut self,
        time: Timestamp,
        served_with: Option<&Temperatures>,
        entries: &str,
    ) -> Result<(), FormatError> {
        self.header.time = Some(time);
        // If no new file can be opened, the lines still go into the renamed one.
        let reopened = self.follow_rename();

        let has_header = self.is_behind || self.file.is_empty()?;
        let lines = self.preamble(time, has_header, served_with) + entries;
        self.is_behind = true;
        self.file.append(&lines)?;
        let is_at_start = self.file.position()? == lines.len() as u64;
        if is_at_start && !has_header {
            // The file was cut between the look at it and the write.
            let lines = self.preamble(time, true, served_with) + entries;
            self.file.clear()?;
            self.file.append(&lines)?;
        }
        self.is_behind = false;
        self.served_with = served_with.cloned();
        self.header.event = Some(LogEvent::Rotation);
        reopened
    }

    /// Starts a new file if the open one has been renamed or deleted.
    fn follow_rename(&mut self) -> Result<(), FormatError> {
        if !self.file.is_at_its_path() {
            self.file = open_with_header(&self.path, &self.header)?;
            self.served_with = None;
            self.is_behind = false;
        }
        Ok(())
    }

    /// The lines that must come before entries which were answered with `served_with`.
    fn preamble(
        &self,
        time: Timestamp,
        has_header: bool,
        served_with: Option<&Temperatures>,
    ) -> String {
        let mut lines = String::new();
        let mut named = self.served_with.as_ref();
        if has_header {
            lines += &format!("{}\n", self.header.to_stored());
            named = None;
        }
        if served_with != named {
            let served_with = served_with.cloned();
            lines += &format!("{}\n", json!(ServedValues { time, served_with }));
        }
        lines
    }
}

/// Opens or creates the file at `path`, and leaves `header` as its last line.
fn open_with_header(path: &Path, header: &LogHeader) -> Result<AppendedFile, FormatError> {
    let (mut file, existing) = AppendedFile::open(path, header)?;
    let Some(existing) = existing else {
        return Ok(file);
    };
    if !have_same_inputs(&existing.made_from, &header.made_from) {
        let cause = ReadsFileError::LogOfAnotherModel;
        return Err(FormatError::invalid(path, cause));
    }
    let is_fp8 = has_fp8_activations(&existing.made_from);
    if is_fp8 != has_fp8_activations(&header.made_from) {
        let cause = ReadsFileError::LogOfOtherActivations { is_fp8 };
        return Err(FormatError::invalid(path, cause));
    }
    file.append(&format!("{}\n", header.to_stored()))?;
    Ok(file)
}

/// One line for each question of an answered request.
fn entry_lines(
    time: Timestamp,
    request_id: &str,
    inquiry: &Inquiry,
    policy: &ServingPolicy,
) -> String {
    let request = &inquiry.request;
    let averages = inquiry.averaged_probabilities(policy);
    let mut lines = String::new();
    // The first reads come first, in the order of the questions.
    for (first_read, averaged) in inquiry.reads.iter().zip(averages) {
        let question = &request.questions[first_read.question_index];
        let options = question.options.iter().map(|option| option.key.clone());
        let is_score = question.kind == QuestionType::Score;
        let entry = Entry {
            time: Some(time),
            id: request_id.into(),
            question: question.id.clone(),
            kind: question.kind,
            attention_mode: inquiry.attention_mode,
            image: !request.images.is_empty(),
            options: options.collect(),
            levels: is_score.then(|| question.option_names()),
            logits: first_read.option_logits(),
            averaged,
        };
        lines += &format!("{}\n", json!(entry));
    }
    lines
}
