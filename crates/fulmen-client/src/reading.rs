//! Sends a whole dataset to a server, several rows at a time, and collects the reads.
//!
//! Finished rows go into a *journal*, a file next to the output from which an interrupted run
//! resumes.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use fulmen_data::{
    BadLineList, BoxRead, Read, ReadJournal, ReadStream, ReadsHeader, Row, RowStream,
    TrainingRecord, mode_of_response, reads_of_response,
};
use fulmen_decision::json::Json;
use fulmen_decision::{AttentionMode, Calibration};
use serde_json::json;

use crate::endpoint::Endpoint;
use crate::error::{AttemptError, ClientError, RequestFailure, RowRejection};
use crate::health::ServerInfo;

/// A server that refuses more rows than this before it answers any is taken to refuse them all.
const MAX_INITIAL_REFUSALS: usize = 50;
/// A server that fails on more consecutive rows than this is taken to be down.
const MAX_CONSECUTIVE_SERVER_ERRORS: usize = 8;

/// What to read through a server, and how.
pub struct EndpointReadJob<'a> {
    /// The labelled rows.
    pub data: &'a RowStream<'a>,
    /// The output file. Finished rows are journaled next to it, so that a run can resume.
    pub out: Option<&'a Path>,
    /// The attention mode to request, instead of the server's default.
    pub mode: Option<AttentionMode>,
    /// The temperatures that the server applies, overriding those that it reports.
    pub applied: Option<Calibration>,
    /// Whether rows that the server refuses are skipped, instead of failing the run.
    pub skip_bad: bool,
}

/// The server's answers to one row.
struct RowReads {
    /// The name of the model that answered.
    model: String,
    reads: Vec<Read>,
    boxes: Vec<BoxRead>,
}

/// What a worker thread reports for one row.
struct RowOutcome {
    row_index: usize,
    row: Row,
    /// A panic is passed on too, as the run would otherwise wait for this row forever.
    result: thread::Result<Result<RowReads, RequestFailure>>,
}

/// A row that got no usable answer.
struct RejectedRow {
    line: usize,
    reason: RowRejection,
}

impl Endpoint {
    /// Reads every labelled question of the job's rows. `on_progress` is called with the number of
    /// questions that have been finished since its last call.
    pub fn read(
        &self,
        job: EndpointReadJob,
        on_progress: impl Fn(usize),
    ) -> Result<ReadStream, ClientError> {
        let server = ServerInfo::from_health(&self.fetch_health()?, &self.options.model);
        if server.is_fulmen && job.applied.is_some() {
            return Err(ClientError::NeedlessApplied);
        }
        let mut header = ReadsHeader {
            made_from: job.data.made_from(),
            ..Default::default()
        };
        header.made_from.extend([
            ("served_as".into(), server.settings_hash.clone()),
            ("endpoint".into(), self.redacted_url()),
            ("endpoint_model".into(), self.options.model.clone()),
        ]);
        if let Some(lineage) = &server.lineage {
            lineage.record_in(&mut header.made_from);
        }
        if let Some(arithmetic) = server.arithmetic {
            arithmetic.record_in(&mut header.made_from);
        }
        let mut journal = ReadJournal::open(job.out, &header, job.mode, job.data)?;
        on_progress(journal.count());

        let mut rejected = self.read_pending_rows(&job, &server, &mut journal, on_progress)?;
        rejected.sort_by_cached_key(|row| (row.line, row.reason.to_string()));
        // If no row was answered, the rejections are the error, even with `skip_bad`.
        let may_skip = job.skip_bad && !journal.is_empty();
        let mut bad_lines = BadLineList::new(&job.data.path);
        for row in rejected {
            bad_lines.push(row.line, row.reason);
        }
        bad_lines.finish(may_skip.then_some(&mut header.notes))?;

        header.model = journal.model().into();
        // Thresholds hold only for this conversion. The journal has it in `served_as`.
        if let Some(format) = &server.weights_format {
            let key = Calibration::WEIGHTS_FORMAT_KEY;
            header.made_from.insert(key.into(), format.clone());
        }
        let record = server.training_id.as_deref().and_then(TrainingRecord::find);
        // Only Fulmen applies the values of recurring questions, and it takes no `applied`.
        header.calibration = job
            .applied
            .map(Calibration::without_questions)
            .or_else(|| reported_calibration(server, journal.modes()));
        header.tempered = header.calibration.is_none() && journal.has_probabilities();
        if let Some(record) = &record {
            header.training_warnings = record.warnings()?;
        }
        let mut reads = journal.into_stream(header)?;
        if let Some(record) = record
            && let Some(trained_on) = record.trained_on()?
        {
            reads.mark(trained_on);
        }
        Ok(reads)
    }

    /// Reads the rows that are not yet in `journal` on worker threads, and adds their reads to it.
    /// Each row is one part of the journal. Returns the rows that got no usable answer.
    fn read_pending_rows(
        &self,
        job: &EndpointReadJob,
        server: &ServerInfo,
        journal: &mut ReadJournal,
        on_progress: impl Fn(usize),
    ) -> Result<Vec<RejectedRow>, ClientError> {
        let mode = job.mode;
        let (row_sender, row_receiver) = mpsc::channel::<(usize, Row)>();
        let row_receiver = Mutex::new(row_receiver);
        // The sender is dropped once the run has ended or failed, which stops the workers.
        let take_row = || row_receiver.lock().ok()?.recv().ok();

        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for _ in 0..self.options.concurrency {
                let sender = sender.clone();
                scope.spawn(move || {
                    while let Some((row_index, row)) = take_row() {
                        let read = AssertUnwindSafe(|| self.read_row(&row, server, mode));
                        let result = catch_unwind(read);
                        let outcome = RowOutcome {
                            row_index,
                            row,
                            result,
                        };
                        if sender.send(outcome).is_err() {
                            break;
                        }
                    }
                });
            }
            drop(sender);
            self.hand_out_rows(job.data, row_sender, outcomes, journal, on_progress)
        })
    }

    /// Keeps each worker busy with one row, and journals the outcomes as they arrive. Gives up
    /// early on a server that is down or refuses everything.
    fn hand_out_rows(
        &self,
        data: &RowStream,
        workers: Sender<(usize, Row)>,
        outcomes: Receiver<RowOutcome>,
        journal: &mut ReadJournal,
        on_progress: impl Fn(usize),
    ) -> Result<Vec<RejectedRow>, ClientError> {
        let finished_rows = journal.finished_parts();
        let mut pending = data.rows(|position| !finished_rows.contains(&position));
        let mut in_flight = 0;
        let mut rejected = Vec::new();
        let mut consecutive_server_errors = 0;
        loop {
            for row in pending.by_ref().take(self.options.concurrency - in_flight) {
                workers.send(row?).expect("the receiver outlives this call");
                in_flight += 1;
            }
            if in_flight == 0 {
                return Ok(rejected);
            }
            let RowOutcome {
                row_index,
                row,
                result,
            } = outcomes.recv().expect("a worker answers each row");
            in_flight -= 1;
            match result.unwrap_or_else(|panic| resume_unwind(panic)) {
                Ok(answered) => {
                    consecutive_server_errors = 0;
                    journal.add(row_index, answered.model, answered.reads, answered.boxes)?;
                }
                Err(RequestFailure::Refused(reason)) => {
                    consecutive_server_errors = 0;
                    if journal.is_empty() && rejected.len() == MAX_INITIAL_REFUSALS {
                        return Err(ClientError::RefusesEveryRow {
                            endpoint: self.redacted_url(),
                            cause: reason,
                        });
                    }
                    rejected.push(RejectedRow {
                        line: row.line,
                        reason: *reason,
                    });
                }
                Err(RequestFailure::ServerError(response)) => {
                    consecutive_server_errors += 1;
                    if consecutive_server_errors > MAX_CONSECUTIVE_SERVER_ERRORS {
                        return Err(self.keeps_failing(AttemptError::Status(response)));
                    }
                    rejected.push(RejectedRow {
                        line: row.line,
                        reason: RowRejection::Status(response),
                    });
                }
                Err(RequestFailure::Fatal(error)) => return Err(error),
            }
            on_progress(row.question_count());
        }
    }

    /// Sends one row to the server, and converts its answers.
    fn read_row(
        &self,
        row: &Row,
        server: &ServerInfo,
        mode: Option<AttentionMode>,
    ) -> Result<RowReads, RequestFailure> {
        let body = self
            .request_body(row, server, mode)
            .map_err(RequestFailure::Fatal)?;
        let identity = server
            .lineage
            .as_ref()
            .map(|lineage| lineage.model.digest());
        let response = self.post(&body, identity.as_deref())?;
        // A server that knows no attention modes ignores the request's, and reads one-way.
        let default_mode = server.mode.unwrap_or_default();
        if let Some(asked) = mode
            && asked != default_mode
            && mode_of_response(&response).is_none()
        {
            let endpoint = self.redacted_url();
            let error = ClientError::ModeNotConfirmed { endpoint, asked };
            return Err(RequestFailure::Fatal(error));
        }
        let model = response.get("model").and_then(Json::as_str);
        Ok(RowReads {
            model: model.unwrap_or(&self.options.model).to_owned(),
            reads: reads_of_response(row, &response, default_mode)?,
            boxes: BoxRead::of_answers(row, &json!(response.get("answers")))?,
        })
    }

    /// The row's request as JSON, with the settings that make the server's answers best to fit:
    /// logits before any temperature if the server offers them, and no averaging over option
    /// orders.
    fn request_body(
        &self,
        row: &Row,
        server: &ServerInfo,
        mode: Option<AttentionMode>,
    ) -> Result<String, ClientError> {
        let mut settings = vec![("model", json!(self.options.model))];
        if let Some(mode) = mode {
            settings.push(("attention_mode", json!(mode)));
        }
        if server.is_fulmen {
            settings.push(("debug", json!(true)));
        }
        if server.accepts_orders_setting {
            settings.push(("kwargs", json!({"readout": {"orders": 1}})));
        }

        // The settings are spliced in as text after the request's opening brace, because parsing
        // the request again could change the digits of its numbers, which reach the prompt.
        let request = row.request.to_body().map_err(ClientError::RequestBody)?;
        let mut body = String::from("{");
        for (key, value) in settings {
            body += &format!("\"{key}\":{value},");
        }
        body += &request[1..];
        Ok(body)
    }
}

/// The temperatures that the server reports, if they are known to apply in all of `modes`. Servers
/// other than Fulmen's report the temperatures of only one attention mode.
fn reported_calibration(
    server: ServerInfo,
    modes: &BTreeSet<AttentionMode>,
) -> Option<Calibration> {
    let are_in_reported_mode =
        modes.len() == 1 && server.mode.is_none_or(|mode| modes.contains(&mode));
    if server.is_fulmen || are_in_reported_mode {
        server.calibration
    } else {
        None
    }
}
