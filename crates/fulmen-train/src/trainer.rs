//! The training loop.

use std::time::{Duration, Instant};

use fulmen_decision::first_maximum;
use fulmen_engine::{Progress, log};
use fulmen_formats::stored::MadeFrom;
use fulmen_kernels::Ops;
use fulmen_models::{Parameters, TextModel};

use crate::corpus::{Pick, lines};
use crate::estimate::Sizes;
use crate::history::{Event, History, Step, Validation};
use crate::optimizer::{Optimizer, norm};
use crate::replicas::{Lesson, Replica, learn};
use crate::resume::Workspace;

use crate::{Job, Method, Output, Summary, TrainError};

/// How often a run validates and looks for a collapse, unless it is told.
const USUAL_CHECKS: usize = 5;

pub struct Trainer<'a> {
    job: &'a Job<'a>,
    output: &'a Output<'a>,
    made_from: &'a MadeFrom,
    workspace: Option<Workspace>,
    sizes: Sizes,
    /// The first one is validated and saved.
    replicas: Vec<Replica>,
    optimizer: Optimizer,
    history: History,
    /// The parameters at the best validation; empty before the first.
    best: Parameters,
    /// When the last step ended, or else the run began.
    clock: Instant,
}

fn set_parameters(replicas: &mut [Replica], values: &Parameters) {
    replicas
        .iter_mut()
        .for_each(|replica| replica.model = replica.model.clone().with_parameters(values));
}

impl<'a> Trainer<'a> {
    pub fn start(
        job: &'a mut Job,
        replicas: &[Ops],
        made_from: &'a MadeFrom,
        mut workspace: Option<Workspace>,
        output: &'a Output,
    ) -> Result<Self, TrainError> {
        let clock = Instant::now();
        let mut replicas = Vec::from_iter(replicas.iter().map(|ops| Replica {
            model: job.target.start(job.package, ops, job.settings.seed),
            encoder: job.package.image_encoder(ops),
        }));
        let model = &replicas[0].model;
        let (mut optimizer, mut history, mut best) = (
            Optimizer::new(job.settings, model),
            History::default(),
            Parameters::new(),
        );
        let saved = workspace.as_mut().map(|workspace| {
            workspace.load(
                made_from,
                &model.parameters(),
                model.ops(),
                output.overwrite,
            )
        });
        if let Some((earlier, [values, first, second, kept])) = saved.transpose()?.flatten() {
            log(format_args!(
                "going on after step {} of {}",
                earlier.done(),
                job.steps
            ));
            (optimizer.moments, history, best) = ([first, second], earlier, kept);
            set_parameters(&mut replicas, &values);
        }
        let Replica { model, encoder } = &replicas[0];
        if job.settings.method == Method::LabelRows {
            job.corpus
                .cache_hidden_states(model, encoder, output.is_stopped)?;
            if (output.is_stopped)() {
                return Err(TrainError::Interrupted {
                    step: history.done(),
                    steps: job.steps,
                    folder: workspace
                        .filter(|_| history.done() > 0)
                        .map(|workspace| workspace.folder.clone()),
                });
            }
            job.validator
                .iter_mut()
                .try_for_each(|validator| validator.cache_hidden_states(model, encoder))?;
        }
        Ok(Self {
            sizes: Sizes::of(&job.package.checkpoint),
            job,
            output,
            made_from,
            workspace,
            replicas,
            optimizer,
            history,
            best,
            clock,
        })
    }

    fn model(&self) -> &TextModel {
        &self.replicas[0].model
    }

    fn peak_rate(&self) -> f64 {
        self.job
            .settings
            .peak_rate(self.job.package.checkpoint.config().hidden_size)
    }

    fn is_out_of_patience(&self) -> bool {
        self.job
            .settings
            .patience
            .is_some_and(|patience| self.history.since_best() >= patience)
    }

    /// Takes the remaining steps, and returns the model to keep.
    pub fn finish(
        mut self,
    ) -> Result<(TextModel, History, Summary, Option<Workspace>), TrainError> {
        let (
            Job {
                corpus,
                settings,
                steps,
                ..
            },
            resumed_at,
        ) = (self.job, self.history.done());
        let (progress, mut saved) = (Progress::steps("training", *steps), Instant::now());
        progress.start_at(resumed_at);
        if resumed_at == 0 {
            self.validate()?;
        }
        let interval = settings
            .validate_every
            .unwrap_or(steps.div_ceil(USUAL_CHECKS));
        let plan = (0..settings.epoch_count()).flat_map(|epoch| {
            corpus
                .steps(epoch)
                .into_iter()
                .map(move |picks| (epoch, picks))
        });
        for (step, (epoch, picks)) in (1..).zip(plan).skip(resumed_at) {
            let speed = self.step(step, epoch, &picks)?;
            if step % interval == 0 || step == *steps {
                self.validate()?;
                self.history
                    .warnings()
                    .iter()
                    .filter(|_| step < *steps)
                    .for_each(|warning| {
                        progress.log(format_args!("notice: at step {step}, {warning}"))
                    });
            }
            let scores = self.history.validations().last().map(|last| {
                format!(
                    ", validation NLL {:.3} and accuracy {:.3}",
                    last.overall.nll, last.overall.accuracy
                )
            });
            progress.note(format!(
                "loss {:.3}, {speed:.1} questions/s{}",
                self.history.recent_loss(),
                scores.unwrap_or_default()
            ));
            progress.advance(1);
            if step == *steps || self.is_out_of_patience() {
                break;
            }
            let is_stopped = (self.output.is_stopped)();
            if is_stopped || saved.elapsed() >= Duration::from_secs(settings.checkpoint_seconds) {
                let [first, second] = &self.optimizer.moments;
                self.workspace.iter().try_for_each(|workspace| {
                    workspace.save(
                        self.made_from,
                        &self.history,
                        [&self.model().parameters(), first, second, &self.best],
                    )
                })?;
                saved = Instant::now();
            }
            if is_stopped {
                return Err(TrainError::Interrupted {
                    step,
                    steps: *steps,
                    folder: self.workspace.map(|workspace| workspace.folder.clone()),
                });
            }
        }
        // No later loss would show that the last step went wrong.
        if !norm(&self.model().parameters(), self.model().ops())?.is_finite() {
            return Err(self.not_finite(self.history.done(), "the last step's rows"));
        }
        let summary = self.summary(resumed_at);
        let model = self.replicas.swap_remove(0).model;
        let model = if self.best.is_empty() {
            model
        } else {
            model.with_parameters(&self.best)
        };
        Ok((model, self.history, summary, self.workspace))
    }

    /// Returns the questions a second.
    fn step(&mut self, step: usize, epoch: usize, picks: &[Pick]) -> Result<f64, TrainError> {
        let Job {
            corpus,
            settings,
            steps,
            ..
        } = self.job;
        let mut examples = corpus.examples(picks);
        examples
            .iter_mut()
            .for_each(|example| example.weight /= picks.len() as f64);
        let recomputes = |tokens: usize| self.sizes.recomputes(settings, tokens);
        let Lesson {
            gradients,
            loss,
            logits,
            tokens,
        } = learn(&self.replicas, &examples, settings.pass_tokens, recomputes)?;
        let gradient_norm = norm(&gradients, self.model().ops())?;
        if !(loss.is_finite() && gradient_norm.is_finite()) {
            return Err(self.not_finite(
                step,
                &format!(
                    "the rows at line {}",
                    lines(picks.iter().map(|pick| &corpus.rows[pick.row]))
                ),
            ));
        }
        let learning_rate = self.peak_rate() * settings.rate_factor(step - 1, *steps);
        let values = self.optimizer.step(
            self.replicas[0].model.parameters(),
            gradients,
            gradient_norm,
            learning_rate,
            step - 1,
        );
        set_parameters(&mut self.replicas, &values);

        for ((&pick, example), logits) in picks.iter().zip(&examples).zip(logits) {
            self.history.note_answer(
                corpus.kind(pick),
                first_maximum(&logits),
                first_maximum(&example.target),
            );
        }
        let seconds = std::mem::replace(&mut self.clock, Instant::now())
            .elapsed()
            .as_secs_f64();
        self.record(Event::Step(Step {
            step,
            epoch: epoch + 1,
            loss,
            gradient_norm,
            learning_rate,
            questions: picks.len(),
            tokens,
            seconds,
        }))?;
        Ok(picks.len() as f64 / seconds)
    }

    fn not_finite(&self, step: usize, rows: &str) -> TrainError {
        let cause = match self.job.package.check_finite() {
            Err(error) => error.to_string(),
            Ok(()) if self.history.done() == 0 => format!(
                "the model fails on {rows} before any training; check whether its weights are damaged"
            ),
            Ok(()) => format!(
                "it diverged, on {rows}; lower the learning rate from {:e}",
                self.peak_rate()
            ),
        };
        TrainError::NotFinite { step, cause }
    }

    fn validate(&mut self) -> Result<(), TrainError> {
        let (Some(validator), step, started) =
            (&self.job.validator, self.history.done(), Instant::now())
        else {
            return Ok(());
        };
        let scores = validator
            .score(self.model(), &self.replicas[0].encoder)?
            .ok_or_else(|| self.not_finite(step, "the validation rows"))?;
        self.record(Event::Validation(Validation::new(step, scores)))?;
        if step > 0 && self.history.since_best() == 0 {
            self.best = self.model().parameters();
        }
        self.clock += started.elapsed();
        Ok(())
    }

    fn record(&mut self, event: Event) -> Result<(), TrainError> {
        self.workspace
            .iter_mut()
            .try_for_each(|workspace| workspace.log([&event]))?;
        self.history.events.push(event);
        Ok(())
    }

    fn summary(&self, resumed_at: usize) -> Summary {
        let (history, seconds) = (
            &self.history,
            self.history.steps().map(|step| step.seconds).sum(),
        );
        Summary {
            method: self.job.settings.method,
            questions: self.job.questions,
            steps: history.done(),
            learning_rate: self.peak_rate(),
            loss: history.recent_loss(),
            seconds,
            questions_per_second: history
                .steps()
                .map(|step| step.questions as f64)
                .sum::<f64>()
                / seconds,
            best_step: history.best().map(|best| best.step),
            stopped_early: history.done() < self.job.steps,
            resumed_at: Some(resumed_at).filter(|&step| step > 0),
            warnings: history.warnings(),
        }
    }
}
