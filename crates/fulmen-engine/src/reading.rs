//! Runs a labelled dataset through a model, and keeps each question's raw label logits (its
//! *read*) for calibration and evaluation.
//!
//! A *row* here is a labelled request. The *journal* is a file of the reads so far, from which an
//! interrupted run resumes.

use std::path::Path;
use std::time::Instant;

use fulmen_data::{
    BadLines, BoxRead, DataError, Dataset, Read, ReadJournal, ReadStream, Reads, ReadsHeader, Row,
    RowStream,
};
use fulmen_decision::{Calibration, Inquiry, OnOff, Profile, RequestError};
use fulmen_formats::identity::without_names;
use fulmen_formats::sha256_files;
use fulmen_formats::stored::MadeFrom;
use fulmen_loader::Progress;
use fulmen_ranks::Ranks;
use serde_json::json;

use crate::decider::Decider;
use crate::engine::Engine;
use crate::error::EngineError;
use crate::scheduler::ROWS_PER_STEP;

/// Rows that one engine reads together, and that are saved to the journal together.
struct DatasetStep {
    index: usize,
    rows: Vec<Row>,
}

/// Takes up to `count` steps from `rows`, each of which comes with its position in the dataset.
fn take_steps(
    rows: &mut impl Iterator<Item = Result<(usize, Row), DataError>>,
    count: usize,
) -> Result<Vec<DatasetStep>, DataError> {
    let mut steps: Vec<DatasetStep> = Vec::new();
    for item in rows.take(count * ROWS_PER_STEP) {
        let (position, row) = item?;
        let index = position / ROWS_PER_STEP;
        match steps.last_mut() {
            Some(step) if step.index == index => step.rows.push(row),
            _ => steps.push(DatasetStep {
                index,
                rows: vec![row],
            }),
        }
    }
    Ok(steps)
}

impl Decider {
    /// Reads every labelled question of `data` once, with its whole record, in the model's default
    /// attention mode.
    pub fn read(&self, data: &Dataset) -> Result<Reads, EngineError> {
        let prompter = &self.files.prompter;
        let mut rows = data.stream();
        rows.check(|request| prompter.prompts(request), false)?;
        Ok(self
            .read_resuming(&rows, None, &Ranks::single())?
            .into_reads()?)
    }

    /// Like [`read`](Self::read), but holds only a few rows at a time. It keeps a journal beside
    /// `out`, from which an interrupted run resumes. Without `out`, the journal is temporary.
    ///
    /// The `ranks` share the rows. Only the root passes `out`, and only it gets the reads.
    pub fn read_resuming(
        &self,
        data: &RowStream,
        out: Option<&Path>,
        ranks: &Ranks,
    ) -> Result<ReadStream, EngineError> {
        self.files.mapped_files.record_checksums();
        let mode = self.files.serving.attention_mode;
        let header = self.dataset_header(data)?;
        let mut inputs = without_names(&header.made_from);
        inputs.insert("attention_mode".into(), mode.to_string());
        inputs.insert("lines_sha256".into(), data.lines_sha256());
        ranks.check_same(inputs)?;
        let trained_on = self.files.trained_on()?;
        let mut journal = ReadJournal::open(out, &header, Some(mode), data)?;
        let path = data.path.as_path();
        let task = format!("reading {}", path.display());
        let progress = Progress::steps(&task, data.question_count());
        progress.start_at(journal.count());

        let finished_steps = ranks.broadcast(journal.finished_parts())?;
        let steps_per_round = self.steps_per_round(ranks)?;
        let mut rows = data.rows(|position| !finished_steps.contains(&(position / ROWS_PER_STEP)));
        loop {
            let round = take_steps(&mut rows, steps_per_round)?;
            if round.is_empty() {
                break;
            }
            let results = self.run_round(ranks, &round, |engine, step| {
                self.read_step(engine, path, &step.rows, &progress)
            })?;
            if ranks.is_root() {
                for (step, (reads, boxes)) in round.iter().zip(results) {
                    journal.add(step.index, header.model.clone(), reads, boxes)?;
                }
                progress.set_position(journal.count() as u64);
            }
        }

        let mut reads = journal.into_stream(header)?;
        let training_data_hash = self.files.decision.made_from.get("train_data_sha256");
        if let Some(trained_on) = trained_on {
            reads.mark(trained_on);
        } else if training_data_hash == Some(&data.sha256) {
            let note = "the model was trained on this very file, where it is right too often; use \
                        held-out rows";
            reads.header.notes.push(note.into());
        }
        Ok(reads)
    }

    /// Reads some `rows` of the file at `path`.
    fn read_step(
        &self,
        engine: &Engine,
        path: &Path,
        rows: &[Row],
        progress: &Progress,
    ) -> Result<(Vec<Read>, Vec<BoxRead>), EngineError> {
        let prompter = &self.files.prompter;
        let rendered = rows
            .iter()
            .map(|row| (row.line, prompter.prompts(&row.request)));
        let prompts = BadLines::collect_valid(path, rendered, None)?;
        let mode = self.files.serving.attention_mode;
        let reads = engine.read_rows(rows, &prompts, mode, progress)?;
        let mut boxes = Vec::new();
        for row in rows {
            let row_boxes = self.find_boxes(engine, row)?;
            progress.advance(row_boxes.len());
            boxes.extend(row_boxes);
        }
        Ok((reads, boxes))
    }

    /// Answers a row's labelled box questions, even if the profile has box questions turned off.
    fn find_boxes(&self, engine: &Engine, row: &Row) -> Result<Vec<BoxRead>, EngineError> {
        // The "gold" boxes are the row's right answers.
        if row.gold_boxes.is_empty() {
            return Ok(Vec::new());
        }
        let mut request = row.request.clone();
        // The box questions are in `request.boxes`, so only they are left.
        request.questions.clear();
        request.reasoning = None;
        let mut policy = self.policy.clone();
        policy.profile = Profile {
            boxes: Some(OnOff(true)),
            ..Default::default()
        };

        let prompter = &self.files.prompter;
        let mut inquiry = Inquiry::new(
            request,
            prompter,
            &policy,
            &Default::default(),
            Instant::now(),
            &|| true,
        )?;
        self.complete(engine, &mut [&mut inquiry])?;
        let answers = json!(inquiry.respond(&policy).answers);
        Ok(BoxRead::of_answers(row, &answers).map_err(RequestError::malformed)?)
    }

    /// The header that identifies this model in a file of reads. Making the header hashes all the
    /// weights.
    pub fn reads_header(&self) -> Result<ReadsHeader, EngineError> {
        let mut made_from = self.files.made_from()?;
        if let Some(precision) = self.precision {
            made_from.insert(
                Calibration::WEIGHTS_FORMAT_KEY.into(),
                precision.to_string(),
            );
        }
        self.arithmetic.record_in(&mut made_from);
        Ok(ReadsHeader {
            model: self.policy.model_name.clone(),
            made_from,
            calibration: self.calibration().as_deref().cloned(),
            ..Default::default()
        })
    }

    /// [`reads_header`](Self::reads_header), with the dataset and how its images are encoded.
    fn dataset_header(&self, data: &RowStream) -> Result<ReadsHeader, EngineError> {
        let mut header = self.reads_header()?;
        header.made_from.extend(data.made_from());
        if data.has_images() {
            self.record_image_encoding(&mut header.made_from)?;
        }
        Ok(header)
    }

    /// Adds to a provenance how images are encoded.
    pub(crate) fn record_image_encoding(
        &self,
        made_from: &mut MadeFrom,
    ) -> Result<(), EngineError> {
        if let Some(tower) = &self.files.vision
            && let Ok(sizing) = self.files.prompter.sizing()
        {
            made_from.insert("image_tokens".into(), sizing.tokens().to_string());
            if let Some(file) = &tower.file {
                made_from.insert("mmproj_sha256".into(), sha256_files(&[file])?);
            }
        }
        Ok(())
    }
}
