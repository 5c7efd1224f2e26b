mod flags;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fulmen_calibrate::evaluate;
use fulmen_decision::ProfileChoice;
use fulmen_engine::{Devices, Package};
use fulmen_export::write_checkpoint;
use fulmen_formats::text;
use fulmen_train::{Estimate, Job, Method, Rows, Summary};
use serde_json::json;

use super::eval;
use crate::interrupts;
use crate::model_args::{DeviceArgs, MODEL_HELP, OverrideArgs};
use crate::output::{Output, notice};
use crate::profile_args::give_flag;
use crate::recipe::Recipe;
use crate::row_args::{DATA_HELP, RowArgs};

#[derive(clap::Args)]
#[command(mut_arg("calibration", |arg| arg.hide(true)))]
pub struct Args {
    /// A recipe for the model, data and settings; flags win over it
    recipe: Option<PathBuf>,
    #[arg(long, help = MODEL_HELP, required_unless_present = "recipe")]
    model: Option<String>,
    #[arg(long, value_name = "FILE", help = DATA_HELP, required_unless_present = "recipe")]
    data: Option<PathBuf>,
    /// The folder to write. An unfinished run is kept beside it, in DIR.training
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Replace files of the same names in a folder that is not empty, and an unfinished run with other inputs
    #[arg(long)]
    overwrite: bool,
    /// Labelled rows to score at intervals; the step with the lowest NLL is kept
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// Earlier training rows to mix in, so that the model keeps what it knew
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// How a row that is too long is cut: bm25, headtail or none [default: as the model is served]
    #[arg(long)]
    selector: Option<String>,
    /// Check the rows and settings, and estimate the memory and the time
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    rows: RowArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    settings: flags::Flags,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        ensure!(
            self.overrides.calibration.is_none(),
            "training is at temperature 1; leave out --calibration"
        );
        let recipe = self
            .recipe
            .as_deref()
            .map(Recipe::open)
            .transpose()?
            .unwrap_or_default();
        let settings = self.settings.or(recipe.train);
        let model = self
            .model
            .or(recipe.model)
            .context("the recipe names no model; pass --model")?;
        let row_args = self.rows.or(&recipe.data);
        let rows = Rows {
            train: row_args.open(
                &self
                    .data
                    .or(recipe.data.train)
                    .context("the recipe has no data.train; pass --data")?,
            )?,
            replay: row_args.open_any(self.replay.or(recipe.data.replay).as_deref())?,
            validation: row_args.open_any(self.validation.or(recipe.data.validation).as_deref())?,
        };
        let (devices, context, mut profile) = (
            self.device.open()?,
            self.overrides.context,
            ProfileChoice::default(),
        );
        self.selector
            .iter()
            .try_for_each(|selector| give_flag(&mut profile, "selector", selector))?;
        let package = OverrideArgs {
            contract: self.overrides.contract.or(recipe.contract),
            ..self.overrides
        }
        .open_under(profile, &model)?;
        package.notices.iter().for_each(notice);
        let rows = row_args.suit_training(rows, &package)?;
        let (validation, job) = (
            rows.validation.clone(),
            Job::new(&package, &settings, rows)?,
        );
        job.notices().iter().for_each(notice);
        let Some(out) = self.out.filter(|_| !self.dry_run) else {
            let estimate = job.estimate(&devices.all[0]);
            return output.show(&estimate, describe(&estimate));
        };

        let summary = train(job, &package, &devices, &out, self.overwrite)?;
        let (mut result, kind) = (
            json!(summary),
            if settings.method == Method::Full {
                "checkpoint"
            } else {
                "adapter"
            },
        );
        let mut text = format!(
            "{}\nwrote the {kind} to {}, with its curves in training.html",
            summary.text(),
            out.display()
        );
        if let Some(rows) = validation {
            let trained = OverrideArgs {
                context,
                ..Default::default()
            }
            .open(&out.to_string_lossy())?;
            let evaluation = evaluate(&devices.load(trained)?.read(&rows)?);
            text = format!("{text}\n\n{}", eval::by_type(&[&evaluation]));
            result["validation"] = json!(evaluation);
        }
        output.show(&result, text)
    }
}

/// Runs a job until it ends or is interrupted.
pub fn train(
    job: Job,
    package: &Package,
    devices: &Devices,
    folder: &Path,
    overwrite: bool,
) -> Result<Summary> {
    let summary = interrupts::deferred(|is_stopped| {
        job.run(
            devices,
            &fulmen_train::Output {
                folder,
                overwrite,
                is_stopped,
                write_checkpoint: &|trained, path| Ok(write_checkpoint(package, trained, path)?),
            },
        )
    })?;
    summary.warnings.iter().for_each(notice);
    Ok(summary)
}

fn describe(estimate: &Estimate) -> String {
    let Estimate {
        questions,
        steps,
        tokens,
        trained_parameters,
        largest_pass_tokens,
        ..
    } = estimate;
    let recomputation = if estimate.recomputes {
        ", with recomputation"
    } else {
        ""
    };
    let time = estimate
        .seconds
        .map_or("not known on this device".into(), |seconds| {
            format!(
                "about {}, without validation",
                indicatif::HumanDuration(Duration::from_secs_f64(seconds))
            )
        });
    format!(
        "{questions} questions, {steps} steps, {tokens} tokens; {trained_parameters} parameters are trained\n\
         memory: about {}, for a pass of {largest_pass_tokens} tokens{recomputation}\ntime: {time}",
        text::size(estimate.memory_bytes as u64)
    )
}
