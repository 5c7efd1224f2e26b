//! Sends a whole dataset to a server, several rows at a time, and collects the reads.
//!
//! Finished rows go into a *journal*, a file next to the output from which an interrupted run
//! resumes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use fulmen_data::{
    BadLines, BoxRead, Dataset, LogitScale, Read, ReadJournal, Reads, ReadsHeader, Row,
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
    pub data: &'a Dataset,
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
    result: Result<RowReads, RequestFailure>,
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
    ) -> Result<Reads, ClientError> {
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
        BadLines::collect_valid(
            &job.data.path,
            rejected
                .into_iter()
                .map(|row| (row.line, Err::<(), _>(row.reason))),
            may_skip.then_some(&mut header.notes),
        )?;

        header.model = journal.model().into();
        journal.record_arithmetic(&mut header.made_from);
        let (mut reads, boxes) = journal.into_reads();
        if let Some(record) = server.training_id.as_deref().and_then(TrainingRecord::find)
            && let Some(trained_on) = record.trained_on()?
        {
            trained_on.mark(&mut reads);
        }
        header.calibration = job.applied.or_else(|| reported_calibration(server, &reads));
        header.tempered = header.calibration.is_none()
            && reads
                .iter()
                .any(|read| read.scale == LogitScale::Probabilities);
        Ok(Reads::new(header, reads).with_boxes(boxes))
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
        let rows = job.data.rows.as_slice();
        let mode = job.mode;
        let pending: Vec<usize> = (0..rows.len())
            .filter(|&index| !journal.has_part(index))
            .collect();
        let next_position = AtomicUsize::new(0);
        let take_row_index = || {
            pending
                .get(next_position.fetch_add(1, Ordering::Relaxed))
                .copied()
        };

        thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            for _ in 0..self.options.concurrency {
                let sender = sender.clone();
                scope.spawn(move || {
                    while let Some(row_index) = take_row_index() {
                        let result = self.read_row(&rows[row_index], server, mode);
                        // The receiver is gone once the run has failed.
                        if sender.send(RowOutcome { row_index, result }).is_err() {
                            break;
                        }
                    }
                });
            }
            // The receiver's loop ends when the last sender is dropped.
            drop(sender);
            self.collect_outcomes(receiver, rows, journal, on_progress)
        })
    }

    /// Journals the workers' outcomes as they arrive, and gives up early on a server that is down
    /// or refuses everything. Returning drops `outcomes`, which stops the workers.
    fn collect_outcomes(
        &self,
        outcomes: Receiver<RowOutcome>,
        rows: &[Row],
        journal: &mut ReadJournal,
        on_progress: impl Fn(usize),
    ) -> Result<Vec<RejectedRow>, ClientError> {
        let mut rejected = Vec::new();
        let mut consecutive_server_errors = 0;
        for RowOutcome { row_index, result } in outcomes {
            let row = &rows[row_index];
            match result {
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
            on_progress(row.golds.len() + row.gold_boxes.len());
        }
        Ok(rejected)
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

/// The temperatures that the server reports, if they are known to apply to all of `reads`. Servers
/// other than Fulmen's report the temperatures of only one attention mode.
fn reported_calibration(server: ServerInfo, reads: &[Read]) -> Option<Calibration> {
    let modes: BTreeSet<AttentionMode> = reads.iter().map(|read| read.attention_mode).collect();
    let are_in_reported_mode =
        modes.len() == 1 && server.mode.is_none_or(|mode| modes.contains(&mode));
    if server.is_fulmen || are_in_reported_mode {
        server.calibration
    } else {
        None
    }
}
