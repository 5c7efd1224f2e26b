//! Gives a log's reads their labels, and the calibration that they were served with.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use fulmen_decision::{Calibration, Temperatures};
use fulmen_formats::time::Timestamp;

use super::lines::LoggedRead;
use crate::error::DataError;
use crate::level_names::LevelNames;
use crate::reads::collection::ReadsOptions;
use crate::reads::held::HeldReads;
use crate::reads::read::{Flaw, Read};
use crate::rows::{AnsweredQuestion, RequestLabels};

/// A labelled read, with the time at which it was served.
pub(super) struct TimedRead {
    pub time: Option<Timestamp>,
    pub read: Read,
}

/// How many of a log's reads were left out, for each reason.
#[derive(Default)]
pub(super) struct LeftOut {
    pub unlabelled: usize,
    pub outside_span: usize,
    /// These are of version 1, and so are in no limited span.
    pub without_time: usize,
}

/// Takes a log's reads in their order, and keeps those that have a label.
pub(super) struct LabelJoin<'a> {
    options: &'a ReadsOptions,
    pub labels: RequestLabels,
    pub left_out: LeftOut,
    pub pool: ValuesPool,
    /// The names of the levels in the reads that are in the span of time.
    pub levels: LevelNames,
    /// The reads of the request whose lines are arriving, each with the values that answered it.
    request: Vec<(LoggedRead, Arc<Calibration>)>,
    joined: Vec<TimedRead>,
}

impl<'a> LabelJoin<'a> {
    /// Loads the files of labels that `options` name.
    pub fn new(options: &'a ReadsOptions) -> Result<Self, DataError> {
        Ok(Self {
            options,
            labels: RequestLabels::open(&options.items, &options.rows)?,
            left_out: LeftOut::default(),
            pool: ValuesPool::default(),
            levels: LevelNames::default(),
            request: Vec::new(),
            joined: Vec::new(),
        })
    }

    /// Takes the next read of the part at `path`.
    pub fn add(
        &mut self,
        path: &Path,
        logged: LoggedRead,
        served_with: &Arc<Calibration>,
        held: &mut HeldReads,
    ) -> Result<(), DataError> {
        if !self.options.span.contains(logged.time) {
            match logged.time {
                Some(_) => self.left_out.outside_span += 1,
                None => self.left_out.without_time += 1,
            }
            return Ok(());
        }
        if let Some(descriptions) = &logged.levels {
            self.levels.add(&logged.read.question, descriptions);
        }
        if let Some((first, _)) = self.request.first() {
            let is_same_request = first.read.id == logged.read.id
                && first.time == logged.time
                && first.read.question != logged.read.question;
            if !is_same_request {
                self.finish_request(path, held)?;
            }
        }
        self.request.push((logged, Arc::clone(served_with)));
        Ok(())
    }

    /// Returns the labelled reads of the part at `path`, which has ended.
    pub fn finish_part(
        &mut self,
        path: &Path,
        held: &mut HeldReads,
    ) -> Result<Vec<TimedRead>, DataError> {
        self.finish_request(path, held)?;
        Ok(std::mem::take(&mut self.joined))
    }

    fn finish_request(&mut self, path: &Path, held: &mut HeldReads) -> Result<(), DataError> {
        let is_only_question = self.request.len() == 1;
        let questions = self
            .request
            .iter()
            .map(|(logged, _)| logged.read.question.clone());
        let questions: Vec<String> = questions.collect();
        for (logged, served_with) in self.request.drain(..) {
            let mut read = logged.read;
            let question = AnsweredQuestion {
                levels: logged.levels,
                is_only_question,
            };
            let is_labelled = logged.has_own_label || self.labels.label(&mut read, question);
            if !is_labelled {
                self.left_out.unlabelled += 1;
                continue;
            }
            self.labels.describe(&mut read, &questions);
            if self.options.as_served {
                if let Some(averaged) = logged.averaged {
                    take_average(&mut read, averaged, &served_with);
                }
                read.served_with = Some(served_with);
            }
            held.admit(path, &mut read)?;
            let time = logged.time;
            self.joined.push(TimedRead { time, read });
        }
        Ok(())
    }
}

/// Gives `read` the logits from which `served_with` makes its answer's `averaged` probabilities.
fn take_average(read: &mut Read, averaged: Vec<f64>, served_with: &Calibration) {
    let logarithm = |probability: f64| probability.max(f64::MIN_POSITIVE).ln();
    read.logits = averaged.into_iter().map(logarithm).collect();
    read.calibrator(served_with).undo(&mut read.logits);
    read.add_flaw(Flaw::Averaged);
}

/// Keeps one copy of each set of values, as a log may name the same ones for every second request.
#[derive(Default)]
pub(super) struct ValuesPool(HashMap<String, Arc<Calibration>>);

impl ValuesPool {
    /// The calibration that has `values` for both attention modes.
    pub fn calibration_with(&mut self, values: Temperatures) -> Arc<Calibration> {
        let entry = self.0.entry(serde_json::json!(values).to_string());
        let shared = entry.or_insert_with(|| {
            Arc::new(Calibration {
                causal: values,
                ..Default::default()
            })
        });
        Arc::clone(shared)
    }
}
