//! Labelled rows as examples, and the order in which the seed deals them into steps.

use fulmen_data::{Dataset, Row};
use fulmen_decision::{AttentionMode, QuestionType, Request};
use fulmen_engine::{ImageEncoder, Package, Progress};
use fulmen_models::TextModel;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::passes::{cache_hidden_states, tokens};
use crate::{Example, Settings, TrainError};

const LINES_SHOWN: usize = 8;

/// One question, and what chance made of it this time.
#[derive(Clone, Copy)]
pub struct Pick {
    pub row: usize,
    pub question: usize,
    mode: AttentionMode,
    order_seed: u64,
}

pub struct Corpus<'a> {
    package: &'a Package,
    settings: &'a Settings,
    /// The run's own rows, then those to replay.
    pub rows: Vec<Row>,
    /// For each row, its questions as they stand in the file.
    examples: Vec<Vec<Example>>,
    own_rows: usize,
    /// Whether any row was cut.
    pub is_cut: bool,
    pub notices: Vec<String>,
}

/// The first few line numbers, as text.
pub fn lines<'a>(rows: impl Iterator<Item = &'a Row>) -> String {
    let mut lines = Vec::from_iter(rows.map(|row| row.line.to_string()));
    lines.dedup();
    let rest = if lines.len() > LINES_SHOWN {
        " and others"
    } else {
        ""
    };
    format!("{}{rest}", lines[..lines.len().min(LINES_SHOWN)].join(", "))
}

impl<'a> Corpus<'a> {
    pub fn new(
        package: &'a Package,
        settings: &'a Settings,
        own: &Dataset,
        replay: Option<&Dataset>,
    ) -> Result<Self, TrainError> {
        let mut corpus = Self {
            package,
            settings,
            rows: Vec::new(),
            examples: Vec::new(),
            own_rows: own.rows.len(),
            is_cut: false,
            notices: Vec::new(),
        };
        for data in [own].into_iter().chain(replay) {
            let rendered = data.render(|request| {
                package
                    .prompter
                    .served_prompts(request, &package.profile.values)
            })?;
            let cut = data
                .rows
                .iter()
                .zip(&rendered)
                .filter(|(_, prompts)| prompts.iter().any(|(_, is_cut)| *is_cut));
            if let count @ 1.. = cut.clone().count() {
                corpus.is_cut = true;
                let (path, lines) = (data.path.display(), lines(cut.map(|(row, _)| row)));
                corpus.notices.push(format!("{path}: {count} of the rows are too long, and are cut as the server would cut them: line {lines}"));
            }
            for (row, prompts) in data.rows.iter().zip(rendered) {
                let family_weight = row
                    .family
                    .as_ref()
                    .and_then(|family| settings.family_weights.get(family))
                    .unwrap_or(&1.0);
                let examples = prompts
                    .into_iter()
                    .zip(&row.request.questions)
                    .zip(&row.golds)
                    .map(|(((mut prompt, _), question), gold)| {
                        prompt.text = String::new();
                        let (count, smoothing) = (question.options.len(), settings.label_smoothing);
                        let target = gold
                            .distribution(count)
                            .iter()
                            .map(|share| share * (1.0 - smoothing) + smoothing / count as f64)
                            .collect();
                        let weight = family_weight
                            * settings.type_weights.get(&question.kind).unwrap_or(&1.0);
                        Example {
                            prompt,
                            target,
                            weight,
                            mode: AttentionMode::Causal,
                            row: corpus.rows.len(),
                            hidden: None,
                        }
                    });
                corpus.examples.push(examples.collect());
                corpus.rows.push(row.clone());
            }
        }
        // Weights average 1, so that they leave the size of a step alone.
        let mean =
            corpus.all().map(|example| example.weight).sum::<f64>() / corpus.all().count() as f64;
        corpus
            .examples
            .iter_mut()
            .flatten()
            .for_each(|example| example.weight /= mean);
        Ok(corpus)
    }

    pub fn all(&self) -> impl Iterator<Item = &Example> {
        self.examples.iter().flatten()
    }

    pub fn kind(&self, pick: Pick) -> QuestionType {
        self.rows[pick.row].request.questions[pick.question].kind
    }

    fn random(&self, stream: usize) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.settings.seed ^ (stream as u64 + 1) << 40)
    }

    fn draw(&self, row: usize, random: &mut Xoshiro256PlusPlus) -> Vec<Pick> {
        let mode = if random.random_bool(self.settings.two_way) {
            AttentionMode::Bidirectional
        } else {
            AttentionMode::Causal
        };
        (0..self.examples[row].len())
            .map(|question| Pick {
                row,
                question,
                mode,
                order_seed: random.random(),
            })
            .collect()
    }

    /// Each row once, in the file's order.
    pub fn picks(&self) -> Vec<Pick> {
        let mut random = self.random(0);
        (0..self.rows.len())
            .flat_map(|row| self.draw(row, &mut random))
            .collect()
    }

    /// An epoch's steps. Rows are shuffled whole, so that questions about one record share it within a step.
    pub fn steps(&self, epoch: usize) -> Vec<Vec<Pick>> {
        let (mut random, share) = (
            self.random(epoch + 1),
            self.settings
                .replay_share
                .unwrap_or(Settings::USUAL_REPLAY_SHARE),
        );
        let mut spare = Vec::from_iter(self.own_rows..self.rows.len());
        spare.shuffle(&mut random);
        let replayed = spare
            .into_iter()
            .cycle()
            .take((self.own_rows as f64 * share / (1.0 - share)).round() as usize);
        let mut order = Vec::from_iter((0..self.own_rows).chain(replayed));
        order.shuffle(&mut random);
        let rows = order.into_iter().map(|row| self.draw(row, &mut random));
        let mut steps: Vec<Vec<Pick>> = match self.settings.batch_tokens {
            None => Vec::from_iter(rows.flatten())
                .chunks(self.settings.step_questions())
                .map(Vec::from)
                .collect(),
            Some(budget) => {
                let (mut steps, mut used) = (Vec::<Vec<Pick>>::new(), 0);
                for picks in rows {
                    let own = tokens(None, &self.plain(&picks));
                    match steps.last_mut().filter(|_| used + own <= budget) {
                        Some(step) => step.extend(picks),
                        None => (used, _) = (0, steps.push_mut(picks)),
                    }
                    used += own;
                }
                steps
            }
        };
        steps
            .iter_mut()
            .for_each(|step| step.sort_by_key(|pick| pick.mode));
        steps
    }

    /// The picks' examples, with their options in the file's order.
    pub fn plain(&self, picks: &[Pick]) -> Vec<Example> {
        picks
            .iter()
            .map(|pick| Example {
                mode: pick.mode,
                ..self.examples[pick.row][pick.question].clone()
            })
            .collect()
    }

    pub fn examples(&self, picks: &[Pick]) -> Vec<Example> {
        let mut examples = self.plain(picks);
        for (&pick, example) in picks.iter().zip(&mut examples) {
            match &example.hidden {
                Some(_) => example.mode = AttentionMode::Causal,
                None if self.settings.shuffle_options
                    && self.kind(pick) == QuestionType::Choice =>
                {
                    self.shuffle(pick, example)
                }
                None => {}
            }
        }
        examples
    }

    fn shuffle(&self, pick: Pick, example: &mut Example) {
        let (request, mut order) = (
            &self.rows[pick.row].request,
            Vec::from_iter(0..example.target.len()),
        );
        order.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(pick.order_seed));
        let mut question = request.questions[pick.question].clone();
        question.options = order
            .iter()
            .map(|&at| question.options[at].clone())
            .collect();
        let request = Request {
            questions: vec![question],
            ..request.clone()
        };
        // Another order can be a token longer, and so too long. The file's order then stays.
        if let Ok(mut prompts) = self
            .package
            .prompter
            .served_prompts(&request, &self.package.profile.values)
        {
            (example.prompt, example.target) = (
                prompts.remove(0).0,
                order.iter().map(|&at| example.target[at]).collect(),
            );
        }
    }

    /// Reads each question once, in one mode and order, and keeps its final hidden state.
    pub fn cache_hidden_states(
        &mut self,
        model: &TextModel,
        encoder: &ImageEncoder,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<(), TrainError> {
        let mut picks = self.picks();
        picks.sort_by_key(|pick| pick.mode);
        let (mut examples, progress) = (
            self.examples(&picks),
            Progress::steps("reading", picks.len()),
        );
        cache_hidden_states(
            &mut examples,
            self.settings.pass_tokens,
            model,
            encoder,
            |count| {
                progress.advance(count);
                !is_stopped()
            },
        )?;
        picks
            .iter()
            .zip(examples)
            .for_each(|(pick, example)| self.examples[pick.row][pick.question] = example);
        Ok(())
    }
}
