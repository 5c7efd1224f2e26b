//! The training loop: optimizer steps, validation, early stopping and checkpoints.
//!
//! A *replica* is one whole copy of the model. A *checkpoint* here is the saved state from which a
//! run resumes.

use std::time::{Duration, Instant};

use fulmen_decision::first_maximum;
use fulmen_engine::{TrainingPlacement, load_image_encoder};
use fulmen_formats::stored::MadeFrom;
use fulmen_loader::Progress;
use fulmen_models::{Parameters, TextModel};

use crate::activations::LinearLayerTotals;
use crate::checkpoint::CheckpointFolder;
use crate::dataset::{SampleDraw, format_line_numbers};
use crate::distributed::TrainingRanks;
use crate::error::{FailingRows, NonFiniteCause, TrainError};
use crate::history::{StepMetrics, TrainingEvent, TrainingHistory, ValidationMetrics};
use crate::optimizer::{AdamWOptimizer, global_norm};
use crate::output::{TrainingOutput, TrainingSummary};
use crate::plan::TrainingPlan;
use crate::replicas::{Replica, forward_backward};
use crate::sample::TrainingSample;
use crate::settings::TrainingMethod;

/// How many times a run validates and checks for warnings, unless `validate_every` is set.
const DEFAULT_VALIDATION_COUNT: usize = 5;

/// The state of a run while it trains.
pub struct Trainer<'a> {
    plan: &'a TrainingPlan<'a>,
    output: &'a TrainingOutput<'a>,
    /// The run's provenance, which identifies its checkpoints.
    made_from: &'a MadeFrom,
    ranks: TrainingRanks<'a>,
    /// `None` if no checkpoints can be written, and on all ranks but the root.
    checkpoints: Option<CheckpointFolder>,
    layer_totals: LinearLayerTotals,
    /// The memory that the plan leaves unused on each GPU.
    spare_bytes: usize,
    /// All replicas have the same parameters. The first one is validated and saved.
    replicas: Vec<Replica>,
    optimizer: AdamWOptimizer,
    history: TrainingHistory,
    /// The parameters at the best validation, or empty if there has been none.
    best_parameters: Parameters,
    /// The time from which the next step is timed: the end of the last step, or the run's start.
    step_started: Instant,
}

/// What a run has produced when its last step is done.
pub struct FinishedTraining {
    /// The model at the best validation, or at the last step if there are no validation rows.
    pub model: TextModel,
    pub history: TrainingHistory,
    pub summary: TrainingSummary,
    /// The last checkpoint is kept until the result has been written.
    pub checkpoints: Option<CheckpointFolder>,
}

/// What one optimizer step trains on.
enum Batch<'a> {
    Lessons(&'a [TrainingSample]),
    Rows {
        /// It counts from 1.
        epoch: usize,
        draws: Vec<SampleDraw>,
    },
}

fn set_parameters(replicas: &mut [Replica], parameters: &Parameters) {
    for replica in replicas {
        replica.model = replica.model.clone().with_parameters(parameters);
    }
}

impl<'a> Trainer<'a> {
    /// Loads each replica of the model, and restores any checkpoint.
    pub fn new(
        plan: &'a mut TrainingPlan,
        placement: &TrainingPlacement,
        made_from: &'a MadeFrom,
        mut checkpoints: Option<CheckpointFolder>,
        output: &'a TrainingOutput,
    ) -> Result<Self, TrainError> {
        let step_started = Instant::now();
        let seed = plan.settings.seed;
        let mut replicas: Vec<Replica> = placement
            .replicas
            .iter()
            .map(|ops| Replica {
                model: plan.trainable.init_model(plan.model_files, ops, seed),
                encoder: load_image_encoder(plan.model_files, ops),
            })
            .collect();

        let model = &replicas[0].model;
        let mut optimizer = AdamWOptimizer::new(plan.settings, model);
        let mut history = TrainingHistory::default();
        let mut best_parameters = Parameters::new();
        let checkpoint = match &mut checkpoints {
            Some(folder) => folder.load(
                made_from,
                &model.parameters(),
                model.ops(),
                output.overwrite,
            )?,
            None => None,
        };
        let ranks = TrainingRanks::connect(output.ranks, model.ops())?;
        if let Some(checkpoint) = ranks.share_checkpoint(checkpoint, model)? {
            tracing::info!(
                "going on after step {} of {}",
                checkpoint.history.completed_steps(),
                plan.total_steps
            );
            optimizer.state = checkpoint.optimizer_state;
            history = checkpoint.history;
            best_parameters = checkpoint.best_parameters;
            set_parameters(&mut replicas, &checkpoint.parameters);
        }

        // When only the output head is trained, the layers before it need to run only once.
        if plan.settings.method == TrainingMethod::LabelRows {
            plan.dataset
                .cache_hidden_states(&replicas[0], output.ranks, output.is_stopped)?;
            if output.ranks.any((output.is_stopped)())? {
                let has_checkpoint = history.completed_steps() > 0;
                return Err(TrainError::Interrupted {
                    step: history.completed_steps(),
                    steps: plan.total_steps,
                    folder: checkpoints
                        .filter(|_| has_checkpoint)
                        .map(|folder| folder.path().to_owned()),
                });
            }
            if let Some(validation) = &mut plan.validation {
                validation.cache_hidden_states(&replicas[0], output.ranks)?;
            }
        }

        Ok(Self {
            layer_totals: LinearLayerTotals::new(&plan.model_files.checkpoint),
            spare_bytes: placement.spare_bytes as usize,
            plan,
            output,
            made_from,
            ranks,
            checkpoints,
            replicas,
            optimizer,
            history,
            best_parameters,
            step_started,
        })
    }

    /// Takes the remaining steps.
    pub fn train(mut self) -> Result<FinishedTraining, TrainError> {
        let plan = self.plan;
        let resumed_at = self.history.completed_steps();
        let lesson_steps = plan.lesson_batches.len();
        let validation_interval = plan
            .settings
            .validate_every
            .unwrap_or((plan.total_steps - lesson_steps).div_ceil(DEFAULT_VALIDATION_COUNT));
        let checkpoint_interval = Duration::from_secs(plan.settings.checkpoint_seconds);

        let progress = Progress::steps("training", plan.total_steps);
        let mut last_checkpoint = Instant::now();
        progress.start_at(resumed_at);
        if resumed_at == 0 {
            self.validate()?;
        }

        let lessons = plan
            .lesson_batches
            .iter()
            .map(|batch| Batch::Lessons(batch));
        let epochs = (1..=plan.settings.epoch_count()).flat_map(|epoch| {
            let batches = plan.dataset.epoch_batches(epoch - 1).into_iter();
            batches.map(move |draws| Batch::Rows { epoch, draws })
        });
        for (index, batch) in lessons.chain(epochs).enumerate().skip(resumed_at) {
            let step = index + 1;
            let is_last_step = step == plan.total_steps;
            let questions_per_second = self.train_step(step, &batch)?;

            if is_last_step {
                // The summary reports the warnings that remain at the end.
                self.validate()?;
            } else if step > lesson_steps
                && (step - lesson_steps).is_multiple_of(validation_interval)
            {
                self.validate()?;
                for warning in self.history.warnings() {
                    progress.suspend(|| tracing::warn!("at step {step}, {warning}"));
                }
            }
            progress.note(self.status_line(questions_per_second));
            progress.advance(1);
            if is_last_step || self.should_stop_early() {
                break;
            }

            let is_interrupted = self.output.ranks.any((self.output.is_stopped)())?;
            if is_interrupted || last_checkpoint.elapsed() >= checkpoint_interval {
                self.save_checkpoint()?;
                last_checkpoint = Instant::now();
            }
            if is_interrupted {
                // A rank that has failed soon aborts the job, and the root may take long to save.
                self.output.ranks.barrier()?;
                return Err(TrainError::Interrupted {
                    step,
                    steps: plan.total_steps,
                    folder: self.checkpoints.map(|folder| folder.path().to_owned()),
                });
            }
        }
        self.finish(resumed_at)
    }

    /// Takes one optimizer step, and returns its speed in questions per second.
    /// `step` counts from 1.
    fn train_step(&mut self, step: usize, batch: &Batch) -> Result<f64, TrainError> {
        let plan = self.plan;
        let settings = plan.settings;
        let (epoch, draws, mut samples) = match batch {
            Batch::Lessons(lessons) => (0, &[][..], lessons.to_vec()),
            Batch::Rows { epoch, draws } => {
                (*epoch, &draws[..], plan.dataset.augmented_samples(draws))
            }
        };
        let questions = samples.len();
        // The loss is a weighted sum, so dividing the weights makes it the mean over the batch.
        for sample in &mut samples {
            sample.weight /= questions as f64;
        }

        let totals = &self.layer_totals;
        let spare_bytes = self.spare_bytes;
        let output = self.ranks.share_step(self.model(), &samples, |shard| {
            forward_backward(&self.replicas, shard, settings.pass_tokens, |tokens| {
                totals.should_recompute(settings, tokens, spare_bytes)
            })
        })?;
        let gradient_norm = global_norm(&output.gradients, self.model().ops())?;
        // The gradients of changed weights must reach neither the parameters nor a checkpoint.
        plan.model_files.mapped_files.check()?;
        if !output.loss.is_finite() || !gradient_norm.is_finite() {
            let rows = draws.iter().map(|draw| &plan.dataset.rows[draw.row]);
            let failing = match batch {
                Batch::Lessons(_) => FailingRows::Lessons,
                Batch::Rows { .. } => FailingRows::Training {
                    line_numbers: format_line_numbers(rows),
                },
            };
            return Err(self.non_finite_error(step, failing));
        }

        let completed_steps = step - 1;
        let learning_rate = plan.peak_learning_rate()
            * settings.learning_rate_factor(
                completed_steps,
                plan.lesson_batches.len(),
                plan.total_steps,
            );
        let parameters = self.optimizer.step(
            self.replicas[0].model.parameters(),
            output.gradients,
            gradient_norm,
            learning_rate,
            completed_steps,
        );
        set_parameters(&mut self.replicas, &parameters);

        for ((&draw, sample), logits) in draws.iter().zip(&samples).zip(output.option_logits) {
            self.history.add_prediction(
                plan.dataset.question_type(draw),
                first_maximum(&logits),
                first_maximum(&sample.target),
            );
        }
        let seconds = self.step_started.elapsed().as_secs_f64();
        self.step_started = Instant::now();
        self.log_event(TrainingEvent::Step(StepMetrics {
            step,
            epoch,
            loss: output.loss,
            gradient_norm,
            learning_rate,
            questions,
            tokens: output.tokens,
            seconds,
        }))?;
        Ok(questions as f64 / seconds)
    }

    /// Evaluates the model on the validation rows, if there are any, and keeps its parameters if
    /// they are the best so far.
    fn validate(&mut self) -> Result<(), TrainError> {
        let Some(validation) = &self.plan.validation else {
            return Ok(());
        };
        let step = self.history.completed_steps();
        let started = Instant::now();
        let evaluation = validation.evaluate(&self.replicas[0], self.output.ranks)?;
        self.plan.model_files.mapped_files.check()?;
        let evaluation =
            evaluation.ok_or_else(|| self.non_finite_error(step, FailingRows::Validation))?;
        let metrics = ValidationMetrics::new(step, evaluation);
        self.log_event(TrainingEvent::Validation(metrics))?;
        if step > 0 && self.history.validations_since_best() == 0 {
            self.best_parameters = self.model().parameters();
        }
        // Validation does not count towards the time of the next step.
        self.step_started += started.elapsed();
        Ok(())
    }

    fn finish(mut self, resumed_at: usize) -> Result<FinishedTraining, TrainError> {
        // No later loss would show that the last step made the parameters NaN or infinite.
        let parameter_norm = global_norm(&self.model().parameters(), self.model().ops())?;
        if !parameter_norm.is_finite() {
            let step = self.history.completed_steps();
            return Err(self.non_finite_error(step, FailingRows::LastStep));
        }
        let summary = self.summary(resumed_at);
        let mut model = self.replicas.swap_remove(0).model;
        if !self.best_parameters.is_empty() {
            model = model.with_parameters(&self.best_parameters);
        }
        Ok(FinishedTraining {
            model,
            history: self.history,
            summary,
            checkpoints: self.checkpoints,
        })
    }

    fn model(&self) -> &TextModel {
        &self.replicas[0].model
    }

    fn should_stop_early(&self) -> bool {
        let patience = self.plan.settings.patience;
        patience.is_some_and(|patience| self.history.validations_since_best() >= patience)
    }

    /// The text beside the progress bar.
    fn status_line(&self, questions_per_second: f64) -> String {
        let loss = self.history.recent_loss();
        let mut line = format!("loss {loss:.3}, {questions_per_second:.1} questions/s");
        if let Some(last) = self.history.validations().last() {
            line += &format!(
                ", validation NLL {:.3} and accuracy {:.3}",
                last.overall.nll, last.overall.accuracy
            );
        }
        line
    }

    fn save_checkpoint(&self) -> Result<(), TrainError> {
        if let Some(checkpoints) = &self.checkpoints {
            checkpoints.save(
                self.made_from,
                &self.history,
                &self.model().parameters(),
                &self.optimizer.state,
                &self.best_parameters,
            )?;
        }
        Ok(())
    }

    /// Adds an event to the history and to the live metrics file.
    fn log_event(&mut self, event: TrainingEvent) -> Result<(), TrainError> {
        if let Some(checkpoints) = &mut self.checkpoints {
            checkpoints.append_events(std::slice::from_ref(&event))?;
        }
        self.history.events.push(event);
        Ok(())
    }

    /// The error for a NaN or an infinity that appeared on `rows`, with its likely cause.
    fn non_finite_error(&self, step: usize, rows: FailingRows) -> TrainError {
        let cause = if let Err(error) = self.plan.model_files.check_finite() {
            NonFiniteCause::StoredWeights(Box::new(error))
        } else if self.history.completed_steps() == 0 {
            NonFiniteCause::BeforeTraining { rows }
        } else {
            NonFiniteCause::Diverged {
                rows,
                learning_rate: self.plan.peak_learning_rate(),
            }
        };
        TrainError::NotFinite { step, cause }
    }

    fn summary(&self, resumed_at: usize) -> TrainingSummary {
        let history = &self.history;
        let seconds: f64 = history.steps().map(|step| step.seconds).sum();
        let questions_seen: f64 = history.steps().map(|step| step.questions as f64).sum();
        TrainingSummary {
            method: self.plan.settings.method,
            questions: self.plan.question_count,
            steps: history.completed_steps(),
            learning_rate: self.plan.peak_learning_rate(),
            loss: history.recent_loss(),
            seconds,
            questions_per_second: questions_seen / seconds,
            best_step: history.best_validation().map(|best| best.step),
            stopped_early: history.completed_steps() < self.plan.total_steps,
            resumed_at: (resumed_at > 0).then_some(resumed_at),
            warnings: history.warnings(),
        }
    }
}
