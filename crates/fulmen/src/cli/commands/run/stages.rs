//! The stages of a run: train, calibrate, export and evaluate.
//!
//! Each stage writes its output through the ledger (`run.json`), which skips a stage whose output
//! is up to date.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_calibrate::{CalibrationChoice, FitOptions, evaluate, report};
use fulmen_data::{Dataset, Reads, TrainingRecord};
use fulmen_decision::DecisionFile;
use fulmen_engine::Devices;
use fulmen_export::ExportPlan;
use fulmen_formats::identity::Lineage;
use fulmen_formats::stored::Stored;
use fulmen_formats::{Manifest, sha256_files, write_atomically};
use fulmen_kernels::ActivationFormat;
use fulmen_loader::ModelFiles;
use fulmen_train::TrainingJob;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::commands::calibrate::{
    fits_table, notice_unfitted, report_questions, values_table,
};
use crate::cli::commands::eval::{metrics_by_type_table, promises_table};
use crate::cli::commands::export::{describe_release, place_for_export};
use crate::cli::commands::run::applied;
use crate::cli::commands::run::ledger::{RunLedger, StageOutput};
use crate::cli::commands::train::run_training;
use crate::cli::hints::data::findings;
use crate::cli::interrupts;
use crate::cli::model_args::OverrideArgs;
use crate::cli::output::{CommandReport, notice, notices};

/// The file with the trained model's reads of the calibration rows.
pub const CALIBRATION_READS: &str = "calibration-reads.jsonl";
/// The file with the release's reads of the test rows.
pub const RELEASE_READS: &str = "test-reads-after.jsonl";
/// The ledger has decided that a stage must run, so the stage replaces its earlier output.
const OVERWRITE: bool = true;

/// The model at one point of a run: at the start, or after training, calibration or export.
#[derive(Clone)]
pub struct ModelVersion {
    /// A path or a hub id.
    location: String,
    overrides: OverrideArgs,
    /// A value that changes whenever the model does. The value is an input of each stage that uses
    /// the model.
    fingerprint: Value,
}

impl ModelVersion {
    /// Describes the model that the run starts from. `model_files` is that model, already opened.
    pub fn base(
        location: String,
        overrides: OverrideArgs,
        model_files: &ModelFiles,
    ) -> Result<Self> {
        // The ledger compares the identity by itself, so that older runs' stages stay up to date.
        let mut made_from = model_files.made_from()?;
        Lineage::remove_digests_from(&mut made_from);
        Ok(Self {
            location,
            overrides,
            fingerprint: json!((made_from, &model_files.decision)),
        })
    }

    fn from_stage(output: StageOutput) -> Self {
        Self {
            location: output.path.display().to_string(),
            overrides: OverrideArgs::default(),
            fingerprint: json!(output.sha256),
        }
    }

    /// Returns the same weights with the calibration file that a stage wrote.
    fn with_calibration(mut self, file: StageOutput) -> Self {
        self.overrides.calibration = Some(file.path);
        self.fingerprint = json!((self.fingerprint, file.sha256));
        self
    }

    /// Whether the user has applied temperatures to this model, which must be a trained one.
    pub fn has_applied_temperatures(&self) -> Result<bool> {
        Ok(applied::is_in_adapter(Path::new(&self.location))?)
    }

    pub fn open(&self) -> Result<ModelFiles> {
        self.overrides.open(&self.location)
    }
}

/// The result of the export stage.
pub struct ExportedRelease {
    pub model: ModelVersion,
    pub manifest: Manifest,
}

/// What the stages of one run share.
pub struct RunStages<'a> {
    devices: &'a Devices,
    /// The value of `--activations`.
    activations: ActivationFormat,
    ledger: RunLedger,
    /// The command's result, to which each stage adds its part.
    pub result: CommandReport,
}

impl<'a> RunStages<'a> {
    pub fn new(devices: &'a Devices, activations: ActivationFormat, ledger: RunLedger) -> Self {
        let result = CommandReport::new(json!({"out": ledger.folder().to_string_lossy()}));
        Self {
            devices,
            activations,
            ledger,
            result,
        }
    }

    /// Fine-tunes the base model, whose opened form is `model_files`. Returns the tuned model.
    pub fn train(
        &mut self,
        base: &ModelVersion,
        model_files: &ModelFiles,
        settings: &fulmen_train::TrainingSettings,
        datasets: fulmen_train::TrainingData,
    ) -> Result<ModelVersion> {
        let dataset_hashes = [
            Some(&datasets.train.sha256),
            datasets.replay.as_ref().map(|dataset| &dataset.sha256),
            datasets.validation.as_ref().map(|dataset| &dataset.sha256),
        ];
        let inputs = json!((
            &base.fingerprint,
            &model_files.base.reference,
            dataset_hashes,
            settings
        ));
        let devices = self.devices;
        let earlier = self.ledger.earlier_output("adapter");
        let trained_on = datasets.trained_on(model_files, settings)?;
        // The folder is called `adapter` even if the method `full` writes a whole model into it.
        let adapter = self.ledger.run_stage("adapter", inputs, |path| {
            let job = TrainingJob::new(model_files, settings, datasets)?;
            notices(job.notices());
            let keep_in = earlier.place_to_keep();
            let summary = run_training(job, model_files, devices, path, OVERWRITE, keep_in)?;
            tracing::info!("{}", summary.text());
            Ok(())
        })?;
        interrupts::exit_if_interrupted();
        // An adapter that is up to date may have been trained on another machine.
        let made_from = DecisionFile::open(&adapter.path.join(DecisionFile::FILE))?.made_from;
        if let Some(id) = made_from.get(TrainingRecord::KEY) {
            model_files.record_training(id, &trained_on)?;
        }
        Ok(ModelVersion {
            // An adapter still needs its base, with whatever keys that has.
            overrides: OverrideArgs::ignoring(&base.overrides.ignored),
            ..ModelVersion::from_stage(adapter)
        })
    }

    /// Fits the model's temperatures on `dataset`, and returns the model with those temperatures.
    /// If no temperature can be fitted, the run goes on with the model unchanged. `overruled` says
    /// why the release will have other temperatures than these, if it will.
    pub fn calibrate(
        &mut self,
        model: ModelVersion,
        options: FitOptions,
        dataset: &Dataset,
        overruled: &[&str],
    ) -> Result<ModelVersion> {
        let reads = self.compute_reads(&model, dataset, CALIBRATION_READS)?;
        let findings = findings(&reads);
        for finding in &findings {
            notice(&finding.message);
        }
        let choice = match CalibrationChoice::new(&reads, options, None) {
            Ok(choice) => choice,
            Err(error) => {
                notice(format!("{error}; the temperatures stay as they are"));
                return Ok(model);
            }
        };

        let calibration = &choice.calibration;
        let save = |path: &Path| -> Result<()> { Ok(calibration.save(path)?) };
        let file = self
            .ledger
            .run_stage("calibration.json", calibration, save)?;

        let mut sentences = vec!["The chosen values were written to calibration.json."];
        sentences.extend(overruled);
        let written = report::WrittenFiles {
            summary: sentences.join(" "),
            ..Default::default()
        };
        let warnings = Vec::from_iter(findings.into_iter().map(|finding| finding.message));
        let page = report::calibration_page(&reads, &warnings, &choice, &written);
        let page_path = self.ledger.folder().join("calibration.html");
        write_atomically(&page_path, |out| out.write_all(page.as_bytes()))?;

        notice_unfitted(&choice.fits);
        let result = &mut self.result;
        let section = format!("Temperatures:\n{}", fits_table(&choice.fits));
        result.sections.push(section);
        let levels = &reads.header.levels;
        report_questions(&choice.evidence, levels, "calibrate.per_question", result);
        result.sections.push(values_table(&choice.values));
        result.sections.push(written.summary);
        result.json["fits"] = json!(choice.fits);
        result.json["values"] = json!(choice.values);
        Ok(model.with_calibration(file))
    }

    /// Lets temperatures that the user applied to the trained model take the place of fitted ones.
    pub fn keep_applied_temperatures(&mut self, mut model: ModelVersion) -> Result<ModelVersion> {
        if model.has_applied_temperatures()? {
            notice(format!(
                "{} keeps the temperatures that were applied to it",
                model.location
            ));
            model.overrides.calibration = None;
        }
        // The release may also hold applied temperatures that have since been undone.
        let release = self.ledger.folder().join("release");
        if applied::release_lacks_temperatures(&release, &model.open()?)
            && self.ledger.is_intact("release")
        {
            self.ledger.mark_outdated("release");
        }
        Ok(model)
    }

    /// Ends the run, so that another may write to its folder, and returns its result.
    pub fn finish(self) -> CommandReport {
        self.result
    }

    /// Writes the model in each of the recipe's formats. A failed gate is not an error here; it is
    /// recorded in the manifest.
    pub fn export(
        &mut self,
        model: &ModelVersion,
        settings: &fulmen_export::ExportSettings,
        rows: fulmen_export::ExportMeasurements,
    ) -> Result<ExportedRelease> {
        // The files that the export reads: an importance matrix, and the text for the model card.
        let input_files: Vec<&PathBuf> = [&settings.imatrix, &settings.card]
            .into_iter()
            .flatten()
            .collect();
        let input_files_hash = sha256_files(&input_files)?;
        let dataset_hashes = [
            rows.gate.map(|dataset| &dataset.sha256),
            rows.calibration.map(|dataset| &dataset.sha256),
        ];
        let inputs = (
            &model.fingerprint,
            settings,
            input_files_hash,
            dataset_hashes,
        );
        let devices = self.devices;
        let earlier = self.ledger.earlier_output("release");
        let mut release = self.run_inference_stage("release", inputs, |path| {
            let model_files = model.open()?;
            applied::check_not_reverted(path, &model_files)?;
            let has_rows = rows.gate.is_some() || rows.calibration.is_some();
            let placement = place_for_export(devices, &model_files, has_rows)?;
            let model_files = model_files.with_context_limit(placement.context);
            let mut plan = ExportPlan::new(&model_files, settings, rows)?;
            plan.keep_replaced_in = earlier.place_to_keep().map(Path::to_owned);
            plan.write(path, OVERWRITE, &placement)?;
            Ok(())
        })?;
        // Unlike the ledger's hash of the release, its scores depend on applied temperatures.
        release.sha256 = sha256_files(&[release.path.join(Manifest::FILE)])?;

        let manifest = Manifest::open(&release.path)?;
        if applied::hash_before_apply(&manifest).is_some() {
            notice(format!(
                "{} keeps the refit that was applied to it. Its gate is from before that refit, \
                 and its scores on the test rows are from after it",
                release.path.display()
            ));
        }
        let section = format!("Release:\n{}", describe_release(&manifest, &release.path));
        self.result.sections.push(section);
        self.result.json["manifest"] = json!(manifest);
        Ok(ExportedRelease {
            model: ModelVersion::from_stage(release),
            manifest,
        })
    }

    /// Scores the base model and the release's first artifact on the test rows.
    pub fn evaluate(
        &mut self,
        base: &ModelVersion,
        release: &ExportedRelease,
        dataset: &Dataset,
    ) -> Result<()> {
        let base_reads = self.compute_reads(base, dataset, "test-reads-before.jsonl")?;
        let before = evaluate(&base_reads);
        let release_reads = self.compute_reads(&release.model, dataset, RELEASE_READS)?;
        let after = evaluate(&release_reads);

        let format_name = &release.manifest.artifacts[0].target;
        let scores = metrics_by_type_table(&[&before, &after]);
        let section = format!("Test rows, base model -> {format_name} release:\n{scores}");
        self.result.sections.push(section);
        if !after.thresholds.is_empty() {
            self.result.sections.push(promises_table(&after.thresholds));
        }
        self.result.json["before"] = json!(before);
        self.result.json["after"] = json!(after);
        Ok(())
    }

    /// Returns the model's reads (its label logits) for `dataset`, and stores them in `file_name`.
    fn compute_reads(
        &mut self,
        model: &ModelVersion,
        dataset: &Dataset,
        file_name: &str,
    ) -> Result<Reads> {
        let inputs = (&model.fingerprint, &dataset.sha256);
        let devices = self.devices;
        let file = self.run_inference_stage(file_name, inputs, |path| {
            let model_files = model.open()?;
            let training_warnings = model_files.training_warnings()?;
            let mut reads = devices.load(model_files, None)?.read(dataset)?;
            reads.header.training_warnings = training_warnings;
            reads.save(path)?;
            Ok(())
        })?;
        Ok(Reads::open(&file.path)?)
    }

    /// Runs a stage whose output depends on `--activations`, besides `inputs`.
    fn run_inference_stage(
        &mut self,
        output_name: &str,
        inputs: impl Serialize,
        write_output: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<StageOutput> {
        let ledger = &mut self.ledger;
        match self.activations {
            // The default adds no input, so that the folders of older runs stay up to date.
            ActivationFormat::Auto => ledger.run_stage(output_name, inputs, write_output),
            ActivationFormat::Bf16 => ledger.run_stage(output_name, (inputs, "bf16"), write_output),
            ActivationFormat::Fp8 => ledger.run_stage(output_name, (inputs, "fp8"), write_output),
        }
    }
}
