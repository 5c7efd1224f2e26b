//! Decides which labelled rows each step of an export may use, so that no figure is flattered.
//!
//! The gate uses no row that the model was trained on or that the export is tuned on. A *refit*,
//! which fits new temperatures to an artifact, uses no row that the model was trained on.

use fulmen_data::{Dataset, SeparatedRows, TrainedOn};
use fulmen_loader::ModelFiles;

use crate::error::{ExportError, ExportSettingsError};
use crate::plan::ExportMeasurements;
use crate::settings::ExportSettings;

/// The rows of each step of an export.
#[derive(Default)]
pub(crate) struct ExportRows {
    /// The rows on which each artifact is compared with its source.
    pub gate: Option<Dataset>,
    /// The rows for the importance matrix and `auto`. Trained-on rows guide a quantizer as well as
    /// any, so they stay in.
    pub tuning: Option<Dataset>,
    /// The tuning rows that were not trained on, if a refit was asked for.
    pub refit: Option<Dataset>,
    /// What was left out or divided, for the user and for the manifest.
    pub notes: Vec<String>,
}

impl ExportRows {
    /// Divides the `given` rows. `is_tuned` says whether any step needs tuning rows.
    pub fn new(
        model_files: &ModelFiles,
        settings: &ExportSettings,
        given: ExportMeasurements,
        is_tuned: bool,
    ) -> Result<Self, ExportError> {
        let mut rows = Self::default();
        if given.gate.is_none() && given.calibration.is_none() {
            return Ok(rows);
        }
        let trained_on = trained_on(model_files, given)?;
        if let Some(gate) = given.gate {
            rows.gate = Some(rows.hold_out(gate, &trained_on, "the gate")?);
        }

        rows.tuning = given.calibration.or(rows.gate.as_ref()).cloned();
        if is_tuned
            && let Some(tuning) = &rows.tuning
            && let Some(gate) = &rows.gate
        {
            let separated = SeparatedRows::new(tuning, gate)?;
            rows.tuning = Some(separated.tuning);
            rows.gate = Some(separated.scoring);
            rows.notes.extend(separated.notice);
        }

        if !settings.refit && is_calibrated_on(model_files, given.gate) {
            let note = "the source's temperatures were fitted on the gate's rows, so the gate's \
                        ECE is lower than on other rows";
            rows.notes.push(note.into());
        }
        if settings.refit
            && let Some(tuning) = rows.tuning.clone()
        {
            rows.refit = Some(rows.hold_out(&tuning, &trained_on, "the refit")?);
        }
        Ok(rows)
    }

    /// Returns the questions of `dataset` that were not trained on. `step` is what will use them.
    fn hold_out(
        &mut self,
        dataset: &Dataset,
        trained_on: &TrainedOn,
        step: &'static str,
    ) -> Result<Dataset, ExportSettingsError> {
        let Some(held_out) = dataset.held_out(trained_on) else {
            return Err(ExportSettingsError::OnlyTrainedRows {
                path: dataset.path.clone(),
                step,
            });
        };
        let left_out = dataset.question_count() - held_out.question_count();
        if left_out > 0 {
            self.notes.push(format!(
                "{step} leaves out {left_out} questions that the model was trained on"
            ));
        }
        Ok(held_out)
    }
}

/// Whether the model's temperatures were fitted on exactly `dataset`.
fn is_calibrated_on(model_files: &ModelFiles, dataset: Option<&Dataset>) -> bool {
    let made_from = model_files.calibration().made_from;
    dataset.is_some_and(|dataset| made_from.get("data_sha256") == Some(&dataset.sha256))
}

/// The questions that the source or the gate's reference was trained on.
fn trained_on(
    model_files: &ModelFiles,
    given: ExportMeasurements,
) -> Result<TrainedOn, ExportError> {
    let mut trained_on = given.trained_on.cloned().unwrap_or_default();
    for model in [Some(model_files), given.reference].into_iter().flatten() {
        if let Some(recorded) = model.trained_on()? {
            trained_on.extend(&recorded);
            continue;
        }
        // On another machine than the one that trained it, a model still knows its training file.
        let training_hash = model.decision.made_from.get("train_data_sha256");
        for dataset in [given.gate, given.calibration].into_iter().flatten() {
            if training_hash == Some(&dataset.sha256) {
                trained_on.add(dataset);
            }
        }
    }
    Ok(trained_on)
}
