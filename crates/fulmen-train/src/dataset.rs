//! The training dataset: labelled rows as samples, and their seeded shuffling into batches.
//!
//! A *sample* is one question of a row. *Replay* rows are earlier training data, which are mixed in
//! so that the model keeps what it knew.

use fulmen_data::{Dataset, Row};
use fulmen_decision::{AttentionMode, Question, QuestionType, Request};
use fulmen_formats::privacy::without_location;
use fulmen_formats::sha256;
use fulmen_loader::{ModelFiles, Progress};
use fulmen_ranks::Ranks;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::balance::{Label, balance};
use crate::error::TrainError;
use crate::head_start::HeadStart;
use crate::micro_batch::{cache_hidden_states, count_tokens};
use crate::replicas::Replica;
use crate::sample::TrainingSample;
use crate::settings::TrainingSettings;

/// The most line numbers that a message lists.
const MAX_LINES_SHOWN: usize = 8;
/// No run has enough epochs to reach this random stream.
const LESSON_STREAM: usize = 1 << 20;

/// The index of a sample, with the random augmentations that were drawn for one use of it.
#[derive(Clone, Copy)]
pub struct SampleDraw {
    pub row: usize,
    pub question: usize,
    mode: AttentionMode,
    /// Seeds the order of the options, when `shuffle_options` is set.
    option_order_seed: u64,
}

/// The training rows and the replay rows, rendered as prompts.
pub struct TrainingDataset<'a> {
    model_files: &'a ModelFiles,
    settings: &'a TrainingSettings,
    /// The training rows, followed by the replay rows.
    pub rows: Vec<Row>,
    /// For each row, one sample for each question, in the file's order.
    samples: Vec<Vec<TrainingSample>>,
    /// The number of rows that are not replay rows.
    train_row_count: usize,
    pub head_start: HeadStart,
    /// Whether any row was truncated to fit the context.
    pub has_truncated_rows: bool,
    /// What the user should know about the rows.
    pub notices: Vec<String>,
}

/// Lists the line numbers of the first few rows, such as `3, 8, 21 and others`.
pub fn format_line_numbers<'a>(rows: impl IntoIterator<Item = &'a Row>) -> String {
    let mut lines: Vec<String> = rows.into_iter().map(|row| row.line.to_string()).collect();
    lines.dedup();
    if lines.len() > MAX_LINES_SHOWN {
        format!("{} and others", lines[..MAX_LINES_SHOWN].join(", "))
    } else {
        lines.join(", ")
    }
}

/// Mixes `target` with the uniform distribution, which gets the weight `smoothing`.
pub fn smooth_labels(target: &[f64], option_count: usize, smoothing: f64) -> Vec<f64> {
    target
        .iter()
        .map(|probability| probability * (1.0 - smoothing) + smoothing / option_count as f64)
        .collect()
}

impl<'a> TrainingDataset<'a> {
    /// Renders every row as the server would render it.
    pub fn new(
        model_files: &'a ModelFiles,
        settings: &'a TrainingSettings,
        train: &Dataset,
        replay: Option<&Dataset>,
    ) -> Result<Self, TrainError> {
        let mut dataset = Self {
            model_files,
            settings,
            rows: Vec::new(),
            samples: Vec::new(),
            train_row_count: train.rows.len(),
            head_start: HeadStart::new(model_files, settings, &train.rows),
            has_truncated_rows: false,
            notices: Vec::new(),
        };
        dataset.add_rows(train)?;
        if let Some(replay) = replay {
            dataset.add_rows(replay)?;
        }
        dataset.normalize_weights();
        Ok(dataset)
    }

    fn add_rows(&mut self, data: &Dataset) -> Result<(), TrainError> {
        let model_files = self.model_files;
        let settings = self.settings;
        let prompts_by_row = data.render(|request| {
            let mut prompts = model_files
                .prompter
                .served_prompts(request, &model_files.serving.profile.values)?;
            // Training needs only the token ids, so the text's memory is freed.
            for (prompt, _) in &mut prompts {
                prompt.text = String::new();
            }
            Ok(prompts)
        })?;

        let mut truncated_rows = Vec::new();
        for (row, prompts) in data.rows.iter().zip(prompts_by_row) {
            if prompts.iter().any(|(_, is_truncated)| *is_truncated) {
                truncated_rows.push(row);
            }
            let mut samples = Vec::with_capacity(prompts.len());
            // `golds` has the right answer to each of the row's questions.
            let labelled_questions = row.request.questions.iter().zip(&row.golds);
            for ((prompt, _), (question, label)) in prompts.into_iter().zip(labelled_questions) {
                let option_count = question.options.len();
                let target = label.distribution(option_count);
                samples.push(TrainingSample {
                    prompt,
                    target: smooth_labels(&target, option_count, settings.label_smoothing),
                    weight: settings.sample_weight(row.family.as_deref(), question.kind),
                    mode: AttentionMode::Causal,
                    row: self.rows.len(),
                    hidden: None,
                });
            }
            self.samples.push(samples);
            self.rows.push(row.clone());
        }

        if !truncated_rows.is_empty() {
            self.has_truncated_rows = true;
            // The notice goes into the training's report, which is shared with the model.
            self.notices.push(format!(
                "{}: {} of the rows are too long, and are cut as the server would cut them: \
                 line {}",
                without_location(&data.path.to_string_lossy()),
                truncated_rows.len(),
                format_line_numbers(truncated_rows.iter().copied())
            ));
        }
        Ok(())
    }

    /// Scales the weights to a mean of 1, so that they do not change the effective learning rate.
    fn normalize_weights(&mut self) {
        let total: f64 = self.samples().map(|sample| sample.weight).sum();
        let mean = total / self.samples().count() as f64;
        for sample in self.samples.iter_mut().flatten() {
            sample.weight /= mean;
        }
    }

    /// Every sample, in the files' order.
    pub fn samples(&self) -> impl Iterator<Item = &TrainingSample> {
        self.samples.iter().flatten()
    }

    /// The hash of all samples' token ids.
    pub fn prompts_sha256(&self) -> String {
        let token_ids = self.samples().flat_map(|sample| &sample.prompt.token_ids);
        let bytes: Vec<u8> = token_ids.flat_map(|id| id.to_le_bytes()).collect();
        sha256(bytes)
    }

    /// The hash of all samples' target probabilities.
    pub fn targets_sha256(&self) -> String {
        let targets = self.samples().flat_map(|sample| &sample.target);
        let bytes: Vec<u8> = targets.flat_map(|share| share.to_le_bytes()).collect();
        sha256(bytes)
    }

    /// The rows without the replay rows.
    pub fn train_rows(&self) -> &[Row] {
        &self.rows[..self.train_row_count]
    }

    pub fn question_type(&self, draw: SampleDraw) -> QuestionType {
        self.rows[draw.row].request.questions[draw.question].kind
    }

    /// One of the seed's independent random streams. Stream 0 is for [`Self::draw_in_order`], and
    /// stream `epoch + 1` is for an epoch, so that a resumed run can rebuild any epoch's batches.
    fn rng(&self, stream: usize) -> Xoshiro256PlusPlus {
        // The stream goes into the high bits, so that runs with small seeds, such as 0 and 1, never
        // share a stream. Adding 1 keeps stream 0 apart from the plain seed, which initializes the
        // adapter.
        Xoshiro256PlusPlus::seed_from_u64(self.settings.seed ^ ((stream as u64 + 1) << 40))
    }

    /// The random stream of the lessons.
    pub fn lesson_rng(&self) -> Xoshiro256PlusPlus {
        self.rng(LESSON_STREAM)
    }

    /// Draws one attention mode for the whole row, and an option order for each of its questions.
    fn draw_row(&self, row: usize, rng: &mut Xoshiro256PlusPlus) -> Vec<SampleDraw> {
        let mode = if rng.random_bool(self.settings.two_way) {
            AttentionMode::Bidirectional
        } else {
            AttentionMode::Causal
        };
        (0..self.samples[row].len())
            .map(|question| SampleDraw {
                row,
                question,
                mode,
                option_order_seed: rng.random(),
            })
            .collect()
    }

    /// Draws every sample once, in the files' order.
    pub fn draw_in_order(&self) -> Vec<SampleDraw> {
        let mut rng = self.rng(0);
        (0..self.rows.len())
            .flat_map(|row| self.draw_row(row, &mut rng))
            .collect()
    }

    /// The batches of an epoch, one for each optimizer step.
    ///
    /// Whole rows are shuffled, not single questions, so that the questions about one record can
    /// share that record's tokens within a step.
    pub fn epoch_batches(&self, epoch: usize) -> Vec<Vec<SampleDraw>> {
        let mut rng = self.rng(epoch + 1);
        let mut row_order = self.shuffled_rows(&mut rng);
        if self.head_start.balances {
            row_order = balance(row_order, |row| self.labels_of(row));
        }
        let draws_by_row = row_order
            .into_iter()
            .map(|row| self.draw_row(row, &mut rng));

        let mut batches: Vec<Vec<SampleDraw>> = match self.settings.batch_tokens {
            Some(max_tokens) => self.batch_by_tokens(draws_by_row, max_tokens),
            None => {
                let draws: Vec<SampleDraw> = draws_by_row.flatten().collect();
                draws
                    .chunks(self.settings.batch_size())
                    .map(|batch| batch.to_vec())
                    .collect()
            }
        };
        // A micro-batch has one attention mode, so grouping by mode gives fewer micro-batches.
        for batch in &mut batches {
            batch.sort_by_key(|draw| draw.mode);
        }
        batches
    }

    fn labels_of(&self, row: usize) -> Vec<Label<'_>> {
        let questions = self.rows[row].request.questions.iter();
        questions
            .zip(&self.samples[row])
            .map(|(question, sample)| Label {
                kind: question.kind,
                target: &sample.target,
            })
            .collect()
    }

    /// Every training row once, and enough replay rows to make up `replay_share`, in random order.
    fn shuffled_rows(&self, rng: &mut Xoshiro256PlusPlus) -> Vec<usize> {
        let share = self
            .settings
            .replay_share
            .unwrap_or(TrainingSettings::DEFAULT_REPLAY_SHARE);
        let replay_count = (self.train_row_count as f64 * share / (1.0 - share)).round() as usize;
        let mut replay_rows: Vec<usize> = (self.train_row_count..self.rows.len()).collect();
        replay_rows.shuffle(rng);

        let mut rows: Vec<usize> = (0..self.train_row_count).collect();
        rows.extend(replay_rows.into_iter().cycle().take(replay_count));
        rows.shuffle(rng);
        rows
    }

    /// Fills each batch with whole rows up to `max_tokens`. A longer row is a batch of its own.
    fn batch_by_tokens(
        &self,
        draws_by_row: impl Iterator<Item = Vec<SampleDraw>>,
        max_tokens: usize,
    ) -> Vec<Vec<SampleDraw>> {
        let mut batches: Vec<Vec<SampleDraw>> = Vec::new();
        let mut batch_tokens = 0;
        for draws in draws_by_row {
            let row_tokens = count_tokens(&self.unshuffled_samples(&draws));
            if let Some(batch) = batches.last_mut()
                && batch_tokens + row_tokens <= max_tokens
            {
                batch.extend(draws);
                batch_tokens += row_tokens;
            } else {
                batches.push(draws);
                batch_tokens = row_tokens;
            }
        }
        batches
    }

    /// The drawn samples in their drawn attention mode, with their options in the file's order.
    pub fn unshuffled_samples(&self, draws: &[SampleDraw]) -> Vec<TrainingSample> {
        draws
            .iter()
            .map(|draw| TrainingSample {
                mode: draw.mode,
                ..self.samples[draw.row][draw.question].clone()
            })
            .collect()
    }

    /// The drawn samples with all their augmentations applied.
    pub fn augmented_samples(&self, draws: &[SampleDraw]) -> Vec<TrainingSample> {
        let mut samples = self.unshuffled_samples(draws);
        for (&draw, sample) in draws.iter().zip(&mut samples) {
            if sample.hidden.is_some() {
                // A cached hidden state already includes its augmentations. Giving all such
                // samples the same mode lets them share a micro-batch.
                sample.mode = AttentionMode::Causal;
            } else if self.settings.shuffle_options
                && self.question_type(draw) == QuestionType::Choice
            {
                self.shuffle_options(draw, sample);
            }
        }
        samples
    }

    /// Renders the sample's prompt again with its options in random order, and permutes its target.
    fn shuffle_options(&self, draw: SampleDraw, sample: &mut TrainingSample) {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(draw.option_order_seed);
        let mut order: Vec<usize> = (0..sample.target.len()).collect();
        order.shuffle(&mut rng);

        let request = &self.rows[draw.row].request;
        let mut question = Question::clone(&request.questions[draw.question]);
        question.options = order
            .iter()
            .map(|&option| question.options[option].clone())
            .collect();
        let shuffled_request = Request {
            questions: vec![question.into()],
            ..request.clone()
        };
        // Another order can tokenize one token longer and exceed the context. The sample then
        // keeps the file's order.
        if let Ok(mut prompts) = self
            .model_files
            .prompter
            .served_prompts(&shuffled_request, &self.model_files.serving.profile.values)
        {
            let (prompt, _is_truncated) = prompts.remove(0);
            sample.prompt = prompt;
            sample.target = order.iter().map(|&option| sample.target[option]).collect();
        }
    }

    /// Runs each sample through the model once, with one draw of its augmentations, and caches
    /// its final hidden state. Returns early if `should_stop` becomes true.
    pub fn cache_hidden_states(
        &mut self,
        replica: &Replica,
        ranks: &Ranks,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<(), TrainError> {
        let mut draws = self.draw_in_order();
        draws.sort_by_key(|draw| draw.mode);
        let mut samples = self.augmented_samples(&draws);
        let progress = Progress::steps("reading", draws.len());
        let should_continue = |finished_samples: usize| {
            progress.advance(finished_samples);
            !should_stop()
        };
        let max_tokens = self.settings.pass_tokens;
        cache_hidden_states(&mut samples, max_tokens, replica, ranks, should_continue)?;
        for (draw, sample) in draws.iter().zip(samples) {
            self.samples[draw.row][draw.question] = sample;
        }
        Ok(())
    }
}
