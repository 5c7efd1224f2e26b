//! `fulmen run`: trains, calibrates, exports and evaluates a model as a recipe specifies, and then
//! optionally serves the result.

mod applied;
mod datasets;
mod ledger;
mod stages;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fulmen_data::Row;
use fulmen_engine::{Devices, has_fp8_weights};
use fulmen_export::{ExportPlan, ExportTarget};
use fulmen_kernels::ActivationFormat;
use fulmen_loader::ModelFiles;
use serde_json::json;

use crate::cli::commands::export::ensure_gates_passed;
use crate::cli::model_args::{ActivationsArg, DeviceArgs, IgnoreKeyArg, OverrideArgs};
use crate::cli::output::{CommandReport, OutputFormat, model_notices, notices};
use crate::cli::recipe::Recipe;
use crate::cli::row_args::RowArgs;
use crate::cli::server_args::{BaseAndAdapters, ServerArgs};
use datasets::RunDatasets;
use ledger::RunLedger;
use stages::{ModelVersion, RunStages};

/// The request that the `curl` example sends when none of the user's rows is suitable.
const FALLBACK_REQUEST: &str = concat!(
    r#"{"state":"Parcel is late.","#,
    r#""questions":{"late":{"type":"noul","instructions":"Is it late?"}}}"#,
);

// The reasons why a release may have other temperatures than the run's calibration.
const APPLIED_TO_ADAPTER: &str =
    "The release does not get them, but those that were applied to the adapter.";
const REFITTED_BY_EXPORT: &str =
    "Each exported file is then fitted again, and the release's card shows its values.";

#[derive(clap::Args)]
pub struct RunCommand {
    /// A recipe, such as the one that `fulmen init` writes
    recipe: PathBuf,
    /// The folder for everything that the run writes [default: runs/NAME, for the recipe NAME.toml]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Accept an adapter or a calibration in the recipe that was made for another model
    #[arg(long)]
    allow_other_model: bool,
    #[command(flatten)]
    ignored: IgnoreKeyArg,
    /// After the run, serve the first exported model
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    device: DeviceArgs,
}

impl RunCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let mut recipe = Recipe::open(&self.recipe)?;
        let automates = recipe.calibrate.automate.is_some();
        ensure!(
            recipe.data.calibration.is_some() || !(automates || recipe.calibrate.per_question),
            "{}: calibrate.per_question and calibrate.automate need rows; set data.calibration",
            self.recipe.display()
        );
        // A threshold holds only for the weights that it was tested on, so each artifact is tested.
        recipe.export.refit |= automates;
        let out = self.output_folder();
        let base_location = recipe.model.with_context(|| {
            format!(
                "{} names no model; add a `model` key",
                self.recipe.display()
            )
        })?;
        let row_args = RowArgs::default().with_recipe_defaults(&recipe.data);

        // Everything that can fail quickly is tried before the long stages.
        let activations = self.activations.format;
        let devices = self.device.open(activations)?;
        let mut ledger = RunLedger::open(&out)?;
        ledger.check_files_replaceable(recipe.calibration.as_slice())?;
        if self.serve {
            self.server.check_can_listen()?;
        }
        let mut overrides = OverrideArgs {
            contract: recipe.contract,
            calibration: recipe.calibration,
            allow_other_model: self.allow_other_model,
            continued_files: ledger.first_outputs()?,
            ..OverrideArgs::ignoring(&self.ignored)
        };
        overrides.ignored.keys.extend(recipe.ignore_keys);
        let model_files = overrides.open(&base_location)?;
        let datasets = RunDatasets::open(&recipe.data, &row_args, &model_files)?;
        let exports_fp8 = recipe.export.to.iter().any(ExportTarget::is_fp8);
        ensure!(
            !self.activations.is_fp8() || exports_fp8 || has_fp8_weights(&model_files),
            "--activations fp8 applies only to FP8 weights; add FP8 to the recipe's export.to, or \
             leave it out"
        );
        let mut datasets = datasets.filter_for_model(&row_args, &model_files)?;
        datasets.hold_out_test_rows(&model_files, &recipe.train, &recipe.export, &out)?;
        check_later_stages(&model_files, &recipe.export, activations, &datasets, &out)?;
        let example_row = datasets.example_row();

        ledger.set_model(model_files.lineage()?.model.digest())?;
        let base = ModelVersion::base(base_location, overrides, &model_files)?;
        let is_trained = datasets.training.is_some();
        let mut stages = RunStages::new(&devices, activations, ledger);
        let mut model = match datasets.training.take() {
            Some(training) => stages.train(&base, &model_files, &recipe.train, training)?,
            None => base.clone(),
        };
        if let Some(dataset) = &datasets.calibration {
            let mut overruled = Vec::new();
            if is_trained && model.has_applied_temperatures()? {
                overruled.push(APPLIED_TO_ADAPTER);
            }
            if recipe.export.refit {
                overruled.push(REFITTED_BY_EXPORT);
            }
            model = stages.calibrate(model, recipe.calibrate, dataset, &overruled)?;
        }
        if is_trained {
            model = stages.keep_applied_temperatures(model)?;
        }
        let export_rows = datasets.export_rows(activations);
        let release = stages.export(&model, &recipe.export, export_rows)?;
        if let Err(failure) = ensure_gates_passed(&release.manifest) {
            output.show_report(&stages.result)?;
            return Err(failure);
        }
        if datasets.test.is_some() {
            // The export may have tuned on some test rows, so only the gate's rows are scored.
            let source = model.open()?;
            let plan = ExportPlan::new(&source, &recipe.export, export_rows)?;
            let dataset = plan.gate_rows().expect("the export was given test rows");
            stages.evaluate(&base, &release, dataset)?;
        }

        let result = stages.finish();
        if self.serve {
            self.serve_release(&release.model, devices, example_row, result, output)
        } else {
            output.show_report(&result)
        }
    }

    fn output_folder(&self) -> PathBuf {
        match &self.out {
            Some(out) => out.clone(),
            None => Path::new("runs").join(self.recipe.file_stem().unwrap_or_default()),
        }
    }

    /// Prints the run's result with a `curl` command to try, and then serves the released model.
    fn serve_release(
        self,
        model: &ModelVersion,
        devices: Devices,
        example_row: Option<Row>,
        mut result: CommandReport,
        output: OutputFormat,
    ) -> Result<()> {
        let model_files = model.open()?;
        let listener = self.server.listen()?;
        let curl = curl_command(listener.local_addr()?, example_row.as_ref());
        result.sections.push(format!("Try it:\n{curl}\n"));
        result.json["curl"] = json!(curl);
        output.show_report(&result)?;
        self.server.serve(listener, devices, move || {
            Ok(BaseAndAdapters {
                base: model_files,
                converted: None,
                adapters: Vec::new(),
            })
        })
    }
}

/// Uses the base model to check that the stages after training can succeed. Prints their notices.
fn check_later_stages(
    model_files: &ModelFiles,
    export_settings: &fulmen_export::ExportSettings,
    activations: ActivationFormat,
    datasets: &RunDatasets,
    out: &Path,
) -> Result<()> {
    let plan = ExportPlan::new(
        model_files,
        export_settings,
        datasets.export_rows(activations),
    )?;
    model_notices(&model_files.reading_notices());
    notices(&plan.notices);
    model_files.check_outside(out)?;
    plan.check_rows()?;
    datasets.check_prompts(model_files)
}

/// Returns a shell command that sends `row` to the server. A row with images is not used.
fn curl_command(address: SocketAddr, row: Option<&Row>) -> String {
    let body = row
        .filter(|row| row.request.images.is_empty())
        .and_then(|row| row.request.to_body().ok())
        .unwrap_or_else(|| FALLBACK_REQUEST.to_owned());
    // Inside single quotes, a shell needs each `'` written as `'\''`.
    let body = body.replace('\'', r"'\''");
    format!("curl http://{address}/v1/systemone -H 'Content-Type: application/json' -d '{body}'")
}
