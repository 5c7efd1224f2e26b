//! Many rows through a server at once.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use fulmen_data::{
    BoxRead, Dataset, Faults, Journal, Read, Reads, ReadsHeader, Row, Scale, reads_of_response,
};
use fulmen_decision::json::Json;
use fulmen_decision::{AttentionMode, Calibration};
use serde_json::json;

use crate::endpoint::Failure;
use crate::health::Health;
use crate::{ClientError, Endpoint};

/// A server that refuses this many rows before it answers one refuses them all.
const MAX_FIRST_REFUSALS: usize = 50;
/// One that fails on more is down.
const MAX_FAULTS_IN_A_ROW: usize = 8;

/// What to read, and how.
pub struct Job<'a> {
    /// The labelled rows.
    pub data: &'a Dataset,
    /// The output, beside which finished rows are kept until it is written.
    pub out: Option<&'a Path>,
    /// The mode to ask for, instead of the server's own.
    pub mode: Option<AttentionMode>,
    /// The server's temperatures, instead of those that it reports.
    pub applied: Option<Calibration>,
    /// Whether rows that the server refuses are left out.
    pub skip_bad: bool,
}

impl Endpoint {
    /// Reads each labelled question. `advance` is told of the questions that are done.
    pub fn read(&self, job: Job, advance: impl Fn(usize)) -> Result<Reads, ClientError> {
        let (whole, rows) = (self.health()?, &job.data.rows);
        let health = Health::new(&whole, &self.options.model);
        if health.is_fulmen && job.applied.is_some() {
            return Err(ClientError::Endpoint(
                "this server returns raw logits and names its temperatures; leave out --applied"
                    .into(),
            ));
        }
        let mut header = ReadsHeader {
            made_from: job.data.made_from(),
            ..Default::default()
        };
        header.made_from.extend(health.made_from.clone());
        header.made_from.extend([
            ("endpoint".into(), self.name()),
            ("endpoint_model".into(), self.options.model.clone()),
        ]);
        let mut journal = Journal::open(job.out, &header, job.mode, job.data)?;
        advance(journal.count());

        let (open, next) = (
            Vec::from_iter((0..rows.len()).filter(|&at| !journal.has(at))),
            AtomicUsize::new(0),
        );
        let (mut refusals, (sender, outcomes)) = (Vec::new(), mpsc::channel());
        thread::scope(|scope| {
            for sender in vec![sender; self.options.concurrency] {
                let (open, next, health) = (&open, &next, &health);
                scope.spawn(move || {
                    let taken =
                        std::iter::from_fn(|| open.get(next.fetch_add(1, Ordering::Relaxed)));
                    taken
                        .map(|&at| (at, self.read_row(&rows[at], health, job.mode)))
                        .try_for_each(|outcome| sender.send(outcome))
                        .ok()
                });
            }
            // Leaving this loop hangs up on the callers, which then stop.
            let mut faults_in_a_row = 0;
            for (at, outcome) in outcomes {
                faults_in_a_row = if matches!(outcome, Err(Failure::Faulty(_))) {
                    faults_in_a_row + 1
                } else {
                    0
                };
                match outcome {
                    Ok((model, reads, boxes)) => journal.add(at, model, reads, boxes)?,
                    Err(Failure::Refused(reason))
                        if journal.is_empty() && refusals.len() == MAX_FIRST_REFUSALS =>
                    {
                        return Err(ClientError::Endpoint(format!(
                            "{} refuses every row: {reason}",
                            self.name()
                        )));
                    }
                    Err(Failure::Faulty(reason)) if faults_in_a_row > MAX_FAULTS_IN_A_ROW => {
                        return Err(ClientError::Endpoint(self.give_up(&reason)));
                    }
                    Err(Failure::Refused(reason) | Failure::Faulty(reason)) => {
                        refusals.push((rows[at].line, Err::<(), _>(reason)))
                    }
                    Err(Failure::Fatal(reason)) => return Err(ClientError::Endpoint(reason)),
                }
                advance(rows[at].golds.len() + rows[at].gold_boxes.len());
            }
            Ok(())
        })?;
        refusals.sort();
        Faults::sift(
            &job.data.path,
            refusals,
            (job.skip_bad && !journal.is_empty()).then_some(&mut header.notes),
        )?;
        header.model = journal.model().into();

        let (reads, boxes) = journal.into_reads();
        let modes = BTreeSet::from_iter(reads.iter().map(|read| read.attention_mode));
        let is_covered = health.is_fulmen
            || (modes.len() == 1 && health.mode.is_none_or(|mode| modes.contains(&mode)));
        header.calibration = job.applied.or(health.calibration.filter(|_| is_covered));
        header.tempered = header.calibration.is_none()
            && reads.iter().any(|read| read.scale == Scale::Probabilities);
        Ok(Reads::new(header, reads).with_boxes(boxes))
    }

    /// The name of the model that answered, and its reads.
    fn read_row(
        &self,
        row: &Row,
        health: &Health,
        mode: Option<AttentionMode>,
    ) -> Result<(String, Vec<Read>, Vec<BoxRead>), Failure> {
        let fields = [
            ("model", Some(json!(self.options.model))),
            ("attention_mode", mode.map(|mode| json!(mode))),
            ("debug", health.is_fulmen.then_some(json!(true))),
            (
                "kwargs",
                health.has_orders.then(|| json!({"readout": {"orders": 1}})),
            ),
        ];
        let fields = String::from_iter(
            fields
                .into_iter()
                .filter_map(|(key, value)| Some(format!("\"{key}\":{},", value?))),
        );
        let response = self.ask(&format!(
            "{{{fields}{}",
            &row.request.to_body().map_err(Failure::Fatal)?[1..]
        ))?;
        let reads = reads_of_response(row, &response, mode.or(health.mode).unwrap_or_default())
            .map_err(Failure::Refused)?;
        let boxes =
            BoxRead::of_answers(row, &json!(response.get("answers"))).map_err(Failure::Refused)?;
        Ok((
            response
                .get("model")
                .and_then(Json::as_str)
                .unwrap_or(&self.options.model)
                .into(),
            reads,
            boxes,
        ))
    }
}
