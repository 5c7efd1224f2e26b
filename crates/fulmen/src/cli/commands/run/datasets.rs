//! The labelled rows of a run, as the recipe's `[data]` table names them.

use std::path::Path;

use anyhow::{Result, ensure};
use fulmen_data::{Dataset, Reads, Row, SeparatedRows, TrainedOn};
use fulmen_kernels::ActivationFormat;
use fulmen_loader::ModelFiles;

use crate::cli::commands::run::stages::{CALIBRATION_READS, RELEASE_READS};
use crate::cli::output::notice;
use crate::cli::recipe::DataFiles;
use crate::cli::row_args::RowArgs;

/// The datasets of a run. A stage whose dataset is absent is skipped.
pub struct RunDatasets {
    /// The training rows, with any validation rows, and any replay rows (earlier training rows that
    /// are mixed in).
    pub training: Option<fulmen_train::TrainingData>,
    /// The rows on which the temperatures are fitted, and the export's quantization is tuned.
    pub calibration: Option<Dataset>,
    /// The rows on which the release is scored and gated.
    pub test: Option<Dataset>,
    /// The questions that the released model is trained on, once `hold_out_test_rows` has run.
    pub trained_on: TrainedOn,
}

impl RunDatasets {
    /// Loads every file of rows that the recipe names. The calibration and test rows are asked the
    /// questions that the released model is trained on.
    pub fn open(files: &DataFiles, row_args: &RowArgs, model_files: &ModelFiles) -> Result<Self> {
        let replay = files.replay.as_deref();
        let validation = files.validation.as_deref();
        let training = files
            .train
            .as_deref()
            .map(|train| row_args.open_for_training(train, replay, validation, model_files))
            .transpose()?;
        let row_args = match &training {
            Some(training) => row_args.asking_trained(training, model_files),
            None => row_args.asking_model(model_files),
        };
        let row_args = row_args.refusing_other_tasks();
        let calibration = row_args.open_optional(files.calibration.as_deref())?;
        let test = row_args.open_optional(files.test.as_deref())?;
        Ok(Self {
            training,
            calibration,
            test,
            trained_on: TrainedOn::default(),
        })
    }

    /// If the recipe sets `skip_bad`, drops the rows that the model cannot take.
    pub fn filter_for_model(self, row_args: &RowArgs, model_files: &ModelFiles) -> Result<Self> {
        let calibration = row_args.filter_optional_for_model(self.calibration, model_files)?;
        let test = row_args.filter_optional_for_model(self.test, model_files)?;
        let training = self
            .training
            .map(|datasets| row_args.filter_for_training(datasets, model_files))
            .transpose()?;
        Ok(Self {
            training,
            calibration,
            test,
            trained_on: self.trained_on,
        })
    }

    /// Leaves only those test questions that the model is neither trained nor calibrated on. `out`
    /// is the run's folder.
    pub fn hold_out_test_rows(
        &mut self,
        model_files: &ModelFiles,
        train_settings: &fulmen_train::TrainingSettings,
        export_settings: &fulmen_export::ExportSettings,
        out: &Path,
    ) -> Result<()> {
        self.trained_on = match &self.training {
            Some(training) => training.trained_on(model_files, train_settings)?,
            None => model_files.trained_on()?.unwrap_or_default(),
        };
        let Some(given) = self.test.take() else {
            return Ok(());
        };
        let path = given.path.display();
        let Some(test) = given.held_out(&self.trained_on) else {
            let problem = format!("{path}: the model is trained on every test question");
            let remedy = "set data.test to held-out rows";
            ensure!(
                export_settings.gates.is_empty(),
                "{problem}, which leaves none for export.gates; {remedy}"
            );
            notice(format!("{problem}, so the run has no scores; {remedy}"));
            return Ok(());
        };
        let left_out = given.question_count() - test.question_count();
        if left_out > 0 {
            notice(format!(
                "{path}: the scores leave out {left_out} questions that the model is trained on"
            ));
        }
        self.test = Some(test);
        self.separate_calibration_rows(out)
    }

    /// Divides any rows that are among both the calibration rows and the test rows.
    fn separate_calibration_rows(&mut self, out: &Path) -> Result<()> {
        let (Some(calibration), Some(test)) = (&self.calibration, &self.test) else {
            return Ok(());
        };
        let separated = SeparatedRows::new(calibration, test)?;
        let Some(division) = separated.notice else {
            return Ok(());
        };
        // Fulmen 0.1.0 divided no rows. A run that it finished keeps its temperatures and release.
        if holds_reads_of(&out.join(CALIBRATION_READS), calibration)
            && holds_reads_of(&out.join(RELEASE_READS), test)
        {
            notice(
                "this folder's run fitted its temperatures on test rows, so its NLL and ECE are \
                 too good; choose another --out to divide the rows",
            );
            return Ok(());
        }
        notice(division);
        self.calibration = Some(separated.tuning);
        self.test = Some(separated.scoring);
        Ok(())
    }

    /// Returns the rows that the export uses.
    pub fn export_rows(
        &self,
        activations: ActivationFormat,
    ) -> fulmen_export::ExportMeasurements<'_> {
        fulmen_export::ExportMeasurements {
            gate: self.test.as_ref(),
            calibration: self.calibration.as_ref(),
            trained_on: Some(&self.trained_on),
            reference: None,
            activations,
        }
    }

    /// Fails if any test or calibration row cannot be turned into prompts for the model.
    pub fn check_prompts(&self, model_files: &ModelFiles) -> Result<()> {
        for dataset in [&self.test, &self.calibration].into_iter().flatten() {
            dataset.prompts(&model_files.prompter)?;
        }
        Ok(())
    }

    /// Returns one of the user's rows, preferably one that the model is not trained on.
    pub fn example_row(&self) -> Option<Row> {
        let train = self.training.as_ref().map(|datasets| &datasets.train);
        let dataset = self.test.as_ref().or(self.calibration.as_ref()).or(train)?;
        Some(dataset.rows[0].clone())
    }
}

/// Whether the file at `path` holds reads of exactly the rows of `dataset`.
fn holds_reads_of(path: &Path, dataset: &Dataset) -> bool {
    Reads::open(path)
        .is_ok_and(|reads| reads.header.made_from.get("data_sha256") == Some(&dataset.sha256))
}
