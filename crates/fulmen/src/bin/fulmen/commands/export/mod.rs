mod report;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fulmen_engine::{Devices, Fetch, Package, Source};
use fulmen_export::{Forecast, Plan, Rows, Target};
use fulmen_formats::Manifest;
use fulmen_kernels::Ops;
use fulmen_models::{AdapterConfig, Checkpoint, FolderConfig};

pub use report::release as report;

use crate::model_args::{DeviceArgs, MODEL_HELP, OverrideArgs};
use crate::output::{Output, notice};
use crate::recipe::Recipe;
use crate::row_args::RowArgs;

#[derive(clap::Args)]
#[command(mut_arg("context", |arg| arg.hide(true)))]
pub struct Args {
    #[arg(long, help = MODEL_HELP, required_unless_present = "recipe")]
    model: Option<String>,
    /// GGUF: F32, F16, BF16, Q8_0, Q5_K_M, Q4_K_M, IQ3_XXS, mixed-IQ3_XXS, auto:SIZE. Folders: FP8, FP8_BLOCK, safetensors
    #[arg(
        long,
        value_name = "FORMATS",
        value_delimiter = ',',
        required_unless_present = "recipe"
    )]
    to: Vec<Target>,
    /// A recipe, such as export/h2o-lightning-4b.toml; flags win over it
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// The release folder
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Labelled rows on which each artifact is compared with the source
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Labelled rows for the importance matrix, auto and --refit [default: those of --data]
    #[arg(long, value_name = "FILE")]
    calibration_data: Option<PathBuf>,
    /// The unquantized model for the gate to compare with [default: --model]
    #[arg(long, value_name = "MODEL")]
    reference: Option<String>,
    /// An importance matrix in llama.cpp's format, instead of one collected from the rows
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Also write each GGUF file without its decision keys
    #[arg(long)]
    stock: bool,
    /// Fit each artifact's own temperatures
    #[arg(long)]
    refit: bool,
    /// The weights' licence [default: the one that the source names]
    #[arg(long, value_name = "NAME")]
    license: Option<String>,
    /// Do not run each artifact to record its self-check
    #[arg(long)]
    no_self_check: bool,
    /// Show files, sizes and memory, and write nothing; a config.json is enough
    #[arg(long)]
    dry_run: bool,
    /// Write into a folder that is not empty, replacing any release there
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    rows: RowArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        ensure!(
            self.overrides.context.is_none(),
            "a release does not store --context; pass it when serving"
        );
        let recipe = self
            .recipe
            .as_deref()
            .map(Recipe::open)
            .transpose()?
            .unwrap_or_default();
        let model = self
            .model
            .or(recipe.model)
            .context("the recipe names no model; pass --model")?;
        let (mut settings, mut overrides) = (recipe.export, self.overrides);
        overrides.contract = overrides.contract.or(recipe.contract);
        overrides.calibration = overrides.calibration.or(recipe.calibration);
        if !self.to.is_empty() {
            settings.to = self.to;
        }
        if self.stock {
            settings.stock_all();
        }
        settings.imatrix = self.imatrix.or(settings.imatrix);
        settings.license = self.license.or(settings.license);
        settings.refit |= self.refit;
        settings.self_check &= !self.no_self_check;
        let rows = self.rows.or(&recipe.data);
        let files = [
            self.data.or(recipe.data.test),
            self.calibration_data.or(recipe.data.calibration),
        ];

        let show_forecast = |forecast: Forecast| {
            forecast.notices.iter().for_each(notice);
            output.show(&forecast, report::forecast(&forecast))
        };
        if let Some((config, name)) = self
            .dry_run
            .then(|| config_alone(&model, &overrides))
            .transpose()?
            .flatten()
        {
            return show_forecast(Forecast::of_config(
                &config,
                &name,
                &settings,
                files.iter().any(Option::is_some),
            )?);
        }
        let [gate, calibration] = files.map(|path| rows.open_any(path.as_deref()));
        let (gate, calibration, devices) = (gate?, calibration?, self.device.open()?);
        let mut package = overrides.open(&model)?;
        package.notices.iter().for_each(notice);
        let ops = place(
            &devices,
            &mut package,
            !self.dry_run && (gate.is_some() || calibration.is_some()),
        )?;
        let (gate, calibration) = (
            rows.suit_any(gate, &package)?,
            rows.suit_any(calibration, &package)?,
        );
        if package.decision.calibration.is_none() && !settings.refit {
            notice(
                "the model is not calibrated, so the release has temperature 1; pass --calibration",
            );
        }
        let reference = self
            .reference
            .map(|model| {
                OverrideArgs {
                    base: None,
                    ..overrides
                }
                .open(&model)
            })
            .transpose()?;
        let rows = Rows {
            gate: gate.as_ref(),
            calibration: calibration.as_ref(),
            reference: reference.as_ref(),
        };
        let plan = Plan::new(&package, &settings, rows)?;
        let Some(out) = self.out.filter(|_| !self.dry_run) else {
            return show_forecast(plan.forecast()?);
        };
        plan.notices.iter().for_each(notice);
        let manifest = plan.write(&out, self.overwrite, &ops)?;
        output.show(&manifest, report(&manifest, &out))?;
        require_gates(&manifest)
    }
}

/// Only rows are read on a device, so without any, a model that is too large for it can still be converted.
pub fn place(devices: &Devices, package: &mut Package, reads_rows: bool) -> Result<Ops> {
    Ok(if reads_rows {
        devices.place(package, 0)?.swap_remove(0)
    } else {
        devices.all[0].clone()
    })
}

/// The path of the model's config and the model's name, if its weights are not on this machine.
pub fn config_alone(model: &str, overrides: &OverrideArgs) -> Result<Option<(PathBuf, String)>> {
    let mut source = Source::find(model, None, Fetch::NoWeights)?;
    if source.is_adapter() {
        source = source.base(
            &AdapterConfig::open(&source.path)?,
            overrides.base.as_deref(),
            Fetch::NoWeights,
        )?;
    }
    let Source { path, name, .. } = source;
    if path.is_dir() {
        return Ok((!Checkpoint::has_weights(&path)).then(|| (path.join(FolderConfig::FILE), name)));
    }
    let stem = name
        .strip_suffix(".json")
        .map(|stem| stem.trim_end_matches("config").trim_end_matches('.'));
    Ok(stem.map(|stem| (Path::new(model).into(), stem.into())))
}

/// Fails if any artifact failed its gate.
pub fn require_gates(manifest: &Manifest) -> Result<()> {
    let failed = manifest
        .artifacts
        .iter()
        .filter(|artifact| !artifact.failures().is_empty());
    let failed = Vec::from_iter(
        failed.map(|artifact| format!("\n  {}: {}", artifact.path, artifact.failures().join("; "))),
    );
    ensure!(
        failed.is_empty(),
        "a gate failed; export without the marked files, or change their limits:{}",
        failed.concat()
    );
    Ok(())
}
