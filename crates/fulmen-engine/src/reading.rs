//! A decider's reads of labelled rows.

use std::path::Path;
use std::time::Instant;

use fulmen_data::{BoxRead, Dataset, Journal, Reads, ReadsHeader, Row};
use fulmen_decision::{Inquiry, Policy, Profile, Request, RequestError, Switch};
use fulmen_formats::sha256_files;

use crate::engine::ROWS_PER_STEP;
use crate::{Decider, Engine, EngineError, Progress, side_by_side};

impl Decider {
    /// Reads every labelled question of `data` once, whole, and in the model's usual mode.
    pub fn read(&self, data: &Dataset) -> Result<Reads, EngineError> {
        self.read_resuming(data, None)
    }

    /// As [`read`](Self::read), with a journal beside `out` from which an interrupted read goes on.
    pub fn read_resuming(&self, data: &Dataset, out: Option<&Path>) -> Result<Reads, EngineError> {
        let (prompts, mode) = (
            data.prompts(&self.package.prompter)?,
            self.package.attention_mode(),
        );
        let mut header = self.reads_header()?;
        header.made_from.extend(data.made_from());
        if let Some((tower, sizing)) = self
            .package
            .vision
            .as_ref()
            .zip(self.package.prompter.sizing().ok())
            .filter(|_| data.has_images())
        {
            header
                .made_from
                .insert("image_tokens".into(), sizing.tokens().to_string());
            header.made_from.extend(
                tower
                    .file
                    .as_ref()
                    .map(|file| sha256_files(&[file]))
                    .transpose()?
                    .map(|hash| ("mmproj_sha256".into(), hash)),
            );
        }
        let trained_on = self.package.trained_on()?;
        let mut journal = Journal::open(out, &header, Some(mode), data)?;
        let progress = Progress::steps(
            &format!("reading {}", data.path.display()),
            data.question_count() + data.box_count(),
        );
        progress.advance(journal.count());
        let steps = data
            .rows
            .chunks(ROWS_PER_STEP)
            .zip(prompts.chunks(ROWS_PER_STEP))
            .enumerate();
        let open = Vec::from_iter(steps.filter(|(step, _)| !journal.has(*step)));
        for round in open.chunks(self.engines.len()) {
            let results = side_by_side(
                round.iter().zip(&self.engines),
                |(&(_, (rows, prompts)), engine)| {
                    let reads = engine.read_rows(rows, prompts, mode, &progress)?;
                    let boxes = rows.iter().map(|row| {
                        self.find_boxes(engine, row)
                            .inspect(|found| progress.advance(found.len()))
                    });
                    Ok::<_, EngineError>((reads, boxes.collect::<Result<Vec<_>, _>>()?.concat()))
                },
            );
            for ((step, _), result) in round.iter().zip(results) {
                let (reads, boxes) = result?;
                journal.add(*step, header.model.clone(), reads, boxes)?;
            }
        }
        let (reads, boxes) = journal.into_reads();
        let mut reads = Reads::new(header, reads).with_boxes(boxes);
        trained_on
            .iter()
            .for_each(|trained_on| trained_on.mark(&mut reads.reads));
        if trained_on.is_none()
            && self.package.decision.made_from.get("train_data_sha256") == Some(&data.sha256)
        {
            reads.header.notes.push(
                "the model was trained on this very file, where it is right too often; use held-out rows"
                    .into(),
            );
        }
        Ok(reads)
    }

    /// Labelled boxes are looked for even where a server would refuse them.
    fn find_boxes(&self, engine: &Engine, row: &Row) -> Result<Vec<BoxRead>, EngineError> {
        if row.gold_boxes.is_empty() {
            return Ok(Vec::new());
        }
        let request = Request {
            questions: Vec::new(),
            reasoning: None,
            ..row.request.clone()
        };
        let policy = Policy {
            profile: Profile {
                boxes: Some(Switch(true)),
                ..Default::default()
            },
            ..self.policy.clone()
        };
        let mut inquiry = Inquiry::new(
            request,
            &self.package.prompter,
            &policy,
            &Default::default(),
            Instant::now(),
            &|| true,
        )?;
        self.complete(engine, &mut [&mut inquiry], &|_| true)?;
        Ok(
            BoxRead::of_answers(row, &serde_json::json!(inquiry.respond(&policy).answers))
                .map_err(RequestError::Malformed)?,
        )
    }

    /// What identifies this model's reads. It hashes the weights.
    pub fn reads_header(&self) -> Result<ReadsHeader, EngineError> {
        let decision = &self.package.decision;
        Ok(ReadsHeader {
            model: decision.name.clone(),
            made_from: self.package.made_from()?,
            calibration: decision.calibration.clone(),
            ..Default::default()
        })
    }
}
