//! The labelled rows of a run, as the recipe's `[data]` table names them.

use anyhow::Result;
use fulmen_data::{Dataset, Row};
use fulmen_kernels::ActivationFormat;
use fulmen_loader::ModelFiles;

use crate::recipe::DataFiles;
use crate::row_args::RowArgs;

/// The datasets of a run. A stage whose dataset is absent is skipped.
pub struct RunDatasets {
    /// The training rows, with any validation rows, and any replay rows (earlier training rows that
    /// are mixed in).
    pub training: Option<fulmen_train::TrainingData>,
    /// The rows on which the temperatures are fitted, and the export's quantization is tuned.
    pub calibration: Option<Dataset>,
    /// The rows on which the release is scored and gated.
    pub test: Option<Dataset>,
}

impl RunDatasets {
    /// Loads every file of rows that the recipe names.
    pub fn open(files: &DataFiles, row_args: &RowArgs) -> Result<Self> {
        let train = row_args.open_optional(files.train.as_deref())?;
        let calibration = row_args.open_optional(files.calibration.as_deref())?;
        let test = row_args.open_optional(files.test.as_deref())?;
        let replay = row_args.open_optional(files.replay.as_deref())?;
        let validation = row_args.open_optional(files.validation.as_deref())?;
        let training = train.map(|train| fulmen_train::TrainingData {
            train,
            replay,
            validation,
        });
        Ok(Self {
            training,
            calibration,
            test,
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
        })
    }

    /// Returns the rows that the export uses. The test rows are among them only if the recipe has
    /// gates, which are limits on how far an artifact's answers may differ from the source's.
    pub fn export_rows(
        &self,
        settings: &fulmen_export::ExportSettings,
        activations: ActivationFormat,
    ) -> fulmen_export::ExportMeasurements<'_> {
        let gate = if settings.gates.is_empty() {
            None
        } else {
            self.test.as_ref()
        };
        fulmen_export::ExportMeasurements {
            gate,
            calibration: self.calibration.as_ref(),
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
