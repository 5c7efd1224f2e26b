//! `fulmen export`: writes a release, a folder with one artifact for each format and a manifest.
//!
//! With `--data`, each artifact must pass a gate: the artifact's answers to those rows are compared
//! with the source model's, within the limits that the recipe sets.
//!
//! Two flags have similar names. `--calibration` is a file of temperatures. `--calibration-data` is
//! a file of labelled rows, on which the quantization is tuned.

mod report;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use fulmen_decision::Calibration;
use fulmen_engine::{Devices, Placement};
use fulmen_export::{ExportMeasurements, ExportPlan, ExportTarget, ReleaseForecast};
use fulmen_formats::Manifest;
use fulmen_kernels::ActivationFormat;
use fulmen_loader::ModelFiles;

pub use report::describe_release;

use crate::cli::hints;
use crate::cli::model_args::{ActivationsArg, DeviceArgs, MODEL_HELP, OverrideArgs};
use crate::cli::model_config::ConfigOnlyModel;
use crate::cli::output::{OutputFormat, model_notices, notice, notices};
use crate::cli::recipe::Recipe;
use crate::cli::recipe_switch::RecipeSwitch;
use crate::cli::row_args::RowArgs;

#[derive(clap::Args)]
#[command(mut_arg("context", |arg| arg.hide(true)))]
pub struct ExportCommand {
    #[arg(long, help = MODEL_HELP, required_unless_present = "recipe")]
    model: Option<String>,
    /// The formats to write. GGUF files: F32, F16, BF16, Q8_0, Q5_K_M, Q4_K_M, IQ3_XXS,
    /// mixed-IQ3_XXS, auto:SIZE. Folders: FP8, FP8_BLOCK, safetensors
    #[arg(
        long,
        value_name = "FORMATS",
        value_delimiter = ',',
        required_unless_present = "recipe"
    )]
    to: Vec<ExportTarget>,
    /// A recipe, such as export/h2o-lightning-4b.toml. Flags override its values
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// The release folder
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Labelled rows for the gate, which compares each artifact's answers with the source model's
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Labelled rows on which the export is tuned: they give the importance matrix, the types of
    /// auto:SIZE, and the temperatures of --refit. For a ready file of temperatures, use
    /// --calibration instead [default: half of the rows of --data, which the gate then leaves out]
    #[arg(long, value_name = "FILE")]
    calibration_data: Option<PathBuf>,
    /// The rows that the model was trained on, if that was on another machine. The gate and --refit
    /// leave them out
    #[arg(long, value_name = "FILE", num_args = 1..)]
    trained_on: Vec<PathBuf>,
    /// The unquantized model for the gate to compare with [default: --model]
    #[arg(long, value_name = "MODEL")]
    reference: Option<String>,
    /// An importance matrix (the activation sizes that guide quantization) in llama.cpp's format,
    /// instead of one measured on the rows
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Also write a stock copy of each GGUF file, for older builds of llama.cpp. The copy lacks the
    /// decision keys, which are the metadata that llama-server needs for /v1/systemone
    #[arg(long, recipe_switch())]
    stock: Option<bool>,
    /// Fit separate temperatures for each artifact, on the rows of --calibration-data
    #[arg(long, recipe_switch())]
    refit: Option<bool>,
    /// The licence of the weights [default: the source model's licence]
    #[arg(long, value_name = "NAME")]
    license: Option<String>,
    /// Do not store self-checks, which are an artifact's answers to a built-in request. `verify`
    /// and `serve` compare their own answers with the stored ones
    #[arg(long, recipe_switch())]
    no_self_check: Option<bool>,
    /// Show the files, their sizes and the memory needed, and write nothing. A dry run needs only
    /// the model's config.json
    #[arg(long)]
    dry_run: bool,
    /// Write into a folder that is not empty, replacing any release there
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    row_args: RowArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    device: DeviceArgs,
}

/// What to export and how, after the flags have been merged with the recipe.
struct ResolvedExport {
    model: String,
    overrides: OverrideArgs,
    settings: fulmen_export::ExportSettings,
    row_args: RowArgs,
    /// The file of `--data`, on whose rows each artifact is compared with the source model.
    gate_rows_path: Option<PathBuf>,
    /// The file of `--calibration-data`, which holds labelled rows and no temperatures.
    tuning_rows_path: Option<PathBuf>,
}

impl ExportCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        ensure!(
            self.overrides.context.is_none(),
            "a release does not store --context; pass it when serving"
        );
        let ResolvedExport {
            model,
            overrides,
            settings,
            row_args,
            gate_rows_path,
            tuning_rows_path,
        } = self.merge_with_recipe()?;
        let has_rows = gate_rows_path.is_some() || tuning_rows_path.is_some();
        if self.activations.is_fp8() {
            ensure!(
                settings.to.iter().any(ExportTarget::is_fp8),
                "--activations fp8 applies only to FP8 weights; add FP8 to --to, or leave it out"
            );
            ensure!(
                gate_rows_path.is_some() || settings.refit,
                "--activations fp8 applies only to the gate and to --refit; pass --data, or leave \
                 it out"
            );
        }

        if self.dry_run
            && let Some(found) = ConfigOnlyModel::find(&model, &overrides)?
        {
            found.open_config(&overrides)?;
            let forecast =
                ReleaseForecast::of_config(&found.config_path, &found.name, &settings, has_rows)?;
            return show_forecast(&forecast, output);
        }

        let devices = self.device.open(self.activations.format)?;
        let model_files = overrides.open(&model)?;
        model_notices(&model_files.notices);
        let mut row_args = row_args.asking_model(&model_files);
        let trained_on = row_args.open_trained_on(&self.trained_on)?;
        let gate_rows = row_args.open_optional(gate_rows_path.as_deref())?;
        let tuning_rows = row_args.open_optional(tuning_rows_path.as_deref())?;
        let placement = place_for_export(&devices, &model_files, has_rows && !self.dry_run)?;
        let model_files = model_files.with_context_limit(placement.context);
        let gate_rows = row_args.filter_optional_for_model(gate_rows, &model_files)?;
        let tuning_rows = row_args.filter_optional_for_model(tuning_rows, &model_files)?;
        if model_files.decision.calibration.is_none() && !settings.refit {
            notice(
                "the model is not calibrated, so the release has temperature 1; pass --calibration",
            );
        }
        let reference = self.open_reference(overrides)?;

        let rows = ExportMeasurements {
            gate: gate_rows.as_ref(),
            calibration: tuning_rows.as_ref(),
            trained_on: Some(&trained_on),
            reference: reference.as_ref(),
            activations: self.activations.format,
        };
        let plan = ExportPlan::new(&model_files, &settings, rows)?;
        let out = match &self.out {
            Some(out) if !self.dry_run => out,
            _ => return show_forecast(&plan.forecast(hints::describe)?, output),
        };
        notices(&plan.notices);
        let manifest = plan.write(out, self.overwrite, &placement)?;
        output.show(&manifest, describe_release(&manifest, out))?;
        ensure_gates_passed(&manifest)
    }

    /// Reads the recipe, if there is one, and lets each flag that was given override it.
    fn merge_with_recipe(&self) -> Result<ResolvedExport> {
        let recipe = Recipe::open_or_default(self.recipe.as_deref())?;
        let model = recipe.choose_model(self.model.as_deref())?;

        let mut overrides = self.overrides.clone();
        overrides.contract = overrides.contract.or(recipe.contract);
        overrides.calibration = overrides.calibration.or(recipe.calibration);
        overrides.ignored.keys.extend(recipe.ignore_keys);

        let mut settings = recipe.export;
        if !self.to.is_empty() {
            settings.to = self.to.clone();
        }
        match self.stock {
            Some(true) => settings.stock_all(),
            Some(false) => settings.stock.clear(),
            None => {}
        }
        settings.imatrix = self.imatrix.clone().or(settings.imatrix);
        settings.license = self.license.clone().or(settings.license);
        settings.refit = self.refit.unwrap_or(settings.refit);
        if let Some(no_self_check) = self.no_self_check {
            settings.self_check = !no_self_check;
        }

        Ok(ResolvedExport {
            model,
            overrides,
            settings,
            row_args: self.row_args.clone().with_recipe_defaults(&recipe.data),
            gate_rows_path: self.data.clone().or(recipe.data.test),
            tuning_rows_path: self.calibration_data.clone().or(recipe.data.calibration),
        })
    }

    /// Opens the `--reference` model with the exported model's overrides, except for `--base`.
    fn open_reference(&self, mut overrides: OverrideArgs) -> Result<Option<ModelFiles>> {
        let Some(reference) = &self.reference else {
            return Ok(None);
        };
        overrides.base = None;
        // The calibration is the exported model's, and the gate compares both at its temperatures.
        let calibration = overrides.calibration.take();
        let mut model_files = overrides.open(reference)?;
        if let Some(path) = calibration {
            model_files.decision.calibration = Some(Calibration::open(&path)?);
        }
        Ok(Some(model_files))
    }
}

fn show_forecast(forecast: &ReleaseForecast, output: OutputFormat) -> Result<()> {
    notices(&forecast.notices);
    output.show(forecast, report::describe_forecast(forecast))
}

/// Chooses the devices on which an export runs the model, and the context length that fits there.
///
/// The model only has to fit in the devices' memory if the export runs it on rows. Without rows, a
/// model that is too large for the devices can still be converted.
///
/// The source is what the artifacts are measured against, so its activations are never FP8.
pub fn place_for_export(
    devices: &Devices,
    model_files: &ModelFiles,
    runs_rows: bool,
) -> Result<Placement> {
    let devices = devices.clone().with_activations(ActivationFormat::Bf16);
    if !runs_rows {
        return Ok(Placement::without_limits(vec![devices.all[0].clone()]));
    }
    // An export also runs the quantized models that it makes.
    Ok(devices.place_packed(model_files)?)
}

/// Fails if any artifact failed its gate.
pub fn ensure_gates_passed(manifest: &Manifest) -> Result<()> {
    let mut failure_lines = String::new();
    for artifact in &manifest.artifacts {
        let failures = artifact.failures();
        if !failures.is_empty() {
            failure_lines += &format!("\n  {}: {}", artifact.path, failures.join("; "));
        }
    }
    ensure!(
        failure_lines.is_empty(),
        "a gate failed; export without the marked files, or change their limits:{failure_lines}"
    );
    Ok(())
}
