//! `fulmen train`: fine-tunes a model on labelled rows, and writes an adapter or a checkpoint.

mod flags;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fulmen_calibrate::{Evaluation, evaluate};
use fulmen_data::Dataset;
use fulmen_decision::ProfileChoice;
use fulmen_engine::Devices;
use fulmen_export::write_checkpoint;
use fulmen_formats::text;
use fulmen_kernels::ActivationFormat;
use fulmen_loader::ModelFiles;
use fulmen_train::{TrainingData, TrainingEstimate, TrainingJob, TrainingMethod, TrainingSummary};
use indicatif::HumanDuration;
use serde_json::json;

use crate::cli::commands::eval::metrics_by_type_table;
use crate::cli::interrupts;
use crate::cli::model_args::{DeviceArgs, MODEL_HELP, OverrideArgs};
use crate::cli::output::{CommandReport, OutputFormat, model_notices, notices};
use crate::cli::profile_args::set_from_flag;
use crate::cli::ranks;
use crate::cli::recipe::{DataFiles, Recipe};
use crate::cli::row_args::{DATA_HELP, RowArgs};

#[derive(clap::Args)]
#[command(mut_arg("calibration", |arg| arg.hide(true)))]
pub struct TrainCommand {
    /// A recipe with the model, the data and the settings. Flags override its values
    recipe: Option<PathBuf>,
    #[arg(long, help = MODEL_HELP, required_unless_present = "recipe")]
    model: Option<String>,
    #[arg(long, value_name = "FILE", help = DATA_HELP, required_unless_present = "recipe")]
    data: Option<PathBuf>,
    /// The folder to write. The checkpoint of an unfinished run is kept beside it, in DIR.training
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Write into a folder that is not empty, replacing an earlier training's files there, and
    /// discard an unfinished run that had other inputs
    #[arg(long)]
    overwrite: bool,
    /// Labelled rows to score at intervals; the step with the lowest NLL is kept
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// Earlier training rows to mix in, so that the model does not forget them
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// How a record that is too long is shortened: bm25 (keep the parts that match the question),
    /// headtail (keep its start and end) or none (refuse the row) [default: the same as when the
    /// model is served]
    #[arg(long)]
    selector: Option<String>,
    /// Check the rows and settings, and estimate the memory and the time, without training
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    row_args: RowArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    settings: flags::Flags,
}

impl TrainCommand {
    pub fn run(mut self, output: OutputFormat) -> Result<()> {
        ensure!(
            self.overrides.calibration.is_none(),
            "training is at temperature 1; leave out --calibration"
        );
        if let Some(out) = &self.out
            && !self.dry_run
        {
            ranks::join_to_write(out)?;
        }
        let recipe = Recipe::open_or_default(self.recipe.as_deref())?;
        let model = recipe.choose_model(self.model.as_deref())?;
        self.overrides.ignored.keys.extend(recipe.ignore_keys);
        let row_args = self.row_args.clone().with_recipe_defaults(&recipe.data);
        // Training never rounds activations to FP8, so neither do the scores that report on it.
        let devices = self.device.open(ActivationFormat::Bf16)?;
        let model_files = self.open_model(&model, recipe.contract)?;
        let datasets = self.open_datasets(&row_args, &recipe.data, &model_files)?;
        let datasets = row_args.filter_for_training(datasets, &model_files)?;

        let settings = self.settings.apply_to(recipe.train);
        let validation_rows = datasets.validation.clone();
        let job = TrainingJob::new(&model_files, &settings, datasets)?;
        notices(job.notices());
        let out = match &self.out {
            Some(out) if !self.dry_run => out,
            _ => {
                let estimate = job.estimate(&devices);
                return output.show(&estimate, describe_estimate(&estimate));
            }
        };

        let summary = run_training(job, &model_files, &devices, out, self.overwrite, None)?;
        if !ranks::current().is_root() {
            return Ok(());
        }
        let mut result = CommandReport::new(json!(summary));
        result
            .sections
            .push(describe_summary(&summary, settings.method, out));
        if let Some(rows) = &validation_rows {
            let evaluation = evaluate_trained_model(out, &self.overrides, &devices, rows)?;
            result.sections.push(metrics_by_type_table(&[&evaluation]));
            result.json["validation"] = json!(evaluation);
        }
        output.show_report(&result)
    }

    /// Loads the training, replay and validation rows that the flags name, or else the recipe.
    fn open_datasets(
        &self,
        row_args: &RowArgs,
        recipe: &DataFiles,
        model_files: &ModelFiles,
    ) -> Result<TrainingData> {
        let train_path = self.data.as_deref().or(recipe.train.as_deref());
        let train_path = train_path.context("the recipe has no data.train; pass --data")?;
        let replay_path = self.replay.as_deref().or(recipe.replay.as_deref());
        let validation_path = self.validation.as_deref().or(recipe.validation.as_deref());
        row_args.open_for_training(train_path, replay_path, validation_path, model_files)
    }

    /// Opens the model that is to be trained, and prints its notices.
    fn open_model(&self, model: &str, recipe_contract: Option<String>) -> Result<ModelFiles> {
        let mut profile = ProfileChoice::default();
        if let Some(selector) = &self.selector {
            set_from_flag(&mut profile, "selector", selector)?;
        }
        let mut overrides = self.overrides.clone();
        overrides.contract = overrides.contract.or(recipe_contract);
        if let Some(out) = &self.out {
            let state_file = fulmen_train::training_state_file(out)?;
            overrides.continued_files.push(state_file);
        }
        let model_files = overrides.open_with_profile(model, profile)?;
        model_notices(&model_files.notices);
        Ok(model_files)
    }
}

/// Runs a training job, and writes its result to `folder`. On Ctrl-C or SIGTERM, the job saves a
/// checkpoint and returns an error.
pub fn run_training(
    job: TrainingJob,
    model_files: &ModelFiles,
    devices: &Devices,
    folder: &Path,
    overwrite: bool,
    keep_replaced_in: Option<&Path>,
) -> Result<TrainingSummary> {
    let summary = interrupts::with_deferred_signal(|is_stopped| {
        job.run(
            devices,
            &fulmen_train::TrainingOutput {
                folder,
                overwrite,
                keep_replaced_in,
                is_stopped,
                ranks: ranks::current(),
                write_checkpoint: &|trained, path| {
                    Ok(write_checkpoint(model_files, trained, path)?)
                },
            },
        )
    })?;
    notices(&summary.warnings);
    Ok(summary)
}

/// Opens the trained model from `folder`, as a user would, and scores it on `rows`. Of the training
/// run's overrides, only `--context` and `--ignore-key` apply.
fn evaluate_trained_model(
    folder: &Path,
    training_overrides: &OverrideArgs,
    devices: &Devices,
    rows: &Dataset,
) -> Result<Evaluation> {
    let overrides = OverrideArgs {
        context: training_overrides.context,
        ..OverrideArgs::ignoring(&training_overrides.ignored)
    };
    let model_files = overrides.open(&folder.to_string_lossy())?;
    let reads = devices.load(model_files, None)?.read(rows)?;
    Ok(evaluate(&reads))
}

fn describe_summary(summary: &TrainingSummary, method: TrainingMethod, folder: &Path) -> String {
    let output_kind = if method == TrainingMethod::Full {
        "checkpoint"
    } else {
        "adapter"
    };
    format!(
        "{}\nwrote the {output_kind} to {}, with its curves in training.html",
        summary.text(),
        folder.display()
    )
}

fn describe_estimate(estimate: &TrainingEstimate) -> String {
    let TrainingEstimate {
        questions,
        steps,
        tokens,
        trained_parameters,
        largest_pass_tokens,
        ..
    } = estimate;
    let memory = text::size(estimate.memory_bytes as u64);
    let recomputation = if estimate.recomputes {
        ", with recomputation"
    } else {
        ""
    };
    let time = match estimate.seconds {
        Some(seconds) => {
            let duration = HumanDuration(Duration::from_secs_f64(seconds));
            format!("about {duration}, without validation")
        }
        None => "not known on this device".to_owned(),
    };
    format!(
        "{questions} questions, {steps} steps, {tokens} tokens; \
         {trained_parameters} parameters are trained\n\
         memory: about {memory}, for a pass of {largest_pass_tokens} tokens{recomputation}\n\
         time: {time}"
    )
}
