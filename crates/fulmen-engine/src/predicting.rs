//! Answers every row of a file as a server would answer its request.
//!
//! The *journal* is a file of the answers so far, from which an interrupted run resumes.

use std::path::Path;
use std::time::Instant;

use fulmen_data::{
    BadLines, Prediction, PredictionFile, PredictionJournal, UnlabelledRow, UnlabelledRows,
};
use fulmen_decision::{Inquiry, Request, RequestError};
use fulmen_formats::identity::without_names;
use fulmen_formats::sha256;
use fulmen_formats::stored::MadeFrom;
use fulmen_loader::Progress;
use fulmen_ranks::Ranks;
use rayon::prelude::*;
use serde_json::json;

use crate::decider::Decider;
use crate::engine::Engine;
use crate::error::EngineError;
use crate::scheduler::ROWS_PER_STEP;

impl Decider {
    /// Finds the rows that a server would refuse, before any time is spent on the others.
    pub fn check_rows(&self, rows: &mut UnlabelledRows) -> Result<(), EngineError> {
        Ok(rows.check(|request| self.prepare_row(request).map(drop))?)
    }

    /// Answers `rows`, and writes the answers to `out`. Only a few rows are held at a time, and the
    /// same call resumes an interrupted one.
    pub fn predict(&self, rows: &UnlabelledRows, out: &PredictionFile) -> Result<(), EngineError> {
        self.predict_with_ranks(rows, Some(out), &Ranks::single())
    }

    /// Like [`predict`](Self::predict), but the `ranks` share the rows. Only the root passes `out`.
    pub fn predict_with_ranks(
        &self,
        rows: &UnlabelledRows,
        out: Option<&PredictionFile>,
        ranks: &Ranks,
    ) -> Result<(), EngineError> {
        self.files.mapped_files.record_checksums();
        let inputs = self.prediction_inputs(rows)?;
        ranks.check_same(without_names(&inputs))?;
        let mut journal = out.map(|out| out.open_journal(inputs)).transpose()?;
        let answered = ranks.broadcast(journal.as_ref().map_or(0, PredictionJournal::count))?;
        let path = rows.path();
        let progress = Progress::steps(&format!("answering {}", path.display()), rows.count());
        progress.start_at(answered);

        // The journal holds whole steps, so a resumed run forms the same batches.
        let mut remaining = rows.rows(answered);
        let rows_per_round = self.steps_per_round(ranks)? * ROWS_PER_STEP;
        loop {
            let round: Vec<UnlabelledRow> = remaining
                .by_ref()
                .take(rows_per_round)
                .collect::<Result<_, _>>()?;
            if round.is_empty() {
                break;
            }
            let steps: Vec<&[UnlabelledRow]> = round.chunks(ROWS_PER_STEP).collect();
            let results = self.run_round(ranks, &steps, |engine, step| {
                self.answer_step(engine, path, step)
            })?;
            if let Some(journal) = &mut journal {
                for predictions in results {
                    journal.add(predictions)?;
                }
            }
            progress.advance(round.len());
        }
        if let Some((out, journal)) = out.zip(journal) {
            out.write(journal)?;
        }
        Ok(())
    }

    fn prepare_row(&self, request: Request) -> Result<Inquiry, RequestError> {
        self.prepare(request, Instant::now(), &|| true)
    }

    /// Answers some `rows` of the file at `path`, in shared forward passes.
    fn answer_step(
        &self,
        engine: &Engine,
        path: &Path,
        rows: &[UnlabelledRow],
    ) -> Result<Vec<Prediction>, EngineError> {
        let prepared: Vec<_> = rows
            .par_iter()
            .map(|row| (row.line, self.prepare_row(row.request.clone())))
            .collect();
        let mut inquiries = BadLines::collect_valid(path, prepared, None)?;
        let mut batch: Vec<&mut Inquiry> = inquiries.iter_mut().collect();
        match self.complete(engine, &mut batch) {
            // A prompt that depends on the model's output can fail only now.
            Err(EngineError::Request(cause)) => {
                return Err(EngineError::InRows {
                    path: path.into(),
                    first_line: rows[0].line,
                    last_line: rows[rows.len() - 1].line,
                    cause: Box::new(cause),
                });
            }
            outcome => outcome?,
        }

        let predictions = rows.iter().zip(&inquiries).map(|(row, inquiry)| {
            Prediction::new(row.line, row.id.clone(), &inquiry.respond(&self.policy))
        });
        Ok(predictions.collect())
    }

    /// The hashes of everything that decides the answers to `rows`.
    fn prediction_inputs(&self, rows: &UnlabelledRows) -> Result<MadeFrom, EngineError> {
        let header = self.reads_header()?;
        let mut made_from = header.made_from;
        made_from.extend(rows.made_from());
        if rows.has_images() {
            self.record_image_encoding(&mut made_from)?;
        }
        let settings = json!((
            header.calibration,
            &self.policy.profile,
            self.policy.score_confidence,
            self.files.prompter.context(),
        ));
        made_from.insert("settings_sha256".into(), sha256(settings.to_string()));
        Ok(made_from)
    }
}
