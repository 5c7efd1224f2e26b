//! Settles, or refuses, everything about a release that is known before any weight is read.
//!
//! The *calibration data* are labelled rows that an export is tuned on. Despite the name, they
//! serve three purposes: the *importance matrix* (the input statistics that guide a quantizer), the
//! format `auto` (which chooses tensor types by measurement), and a *refit* (which fits new
//! temperatures to an artifact). A *calibration* alone is always a set of temperatures.
//!
//! A *stock copy* is a GGUF artifact without the *decision keys* (the prompt template, label tokens
//! and temperatures in its metadata), so it loads as an ordinary language model. A *band* is a
//! range of numbers of options, such as 3 to 5, that has a temperature of its own.

use std::path::PathBuf;

use fulmen_data::{Dataset, TrainedOn};
use fulmen_decision::{
    AttentionMode, Calibration, DecisionFile, QuestionType, TemperatureBand, Temperatures,
};
use fulmen_formats::ImportanceMatrix;
use fulmen_formats::privacy::without_location;
use fulmen_kernels::ActivationFormat;
use fulmen_loader::{ModelFiles, ModelNotice};
use fulmen_models::{Assignment, GgufMix, ModelConfig, Precision};

use crate::card::CardTemplate;
use crate::error::{ExportError, ExportSettingsError};
use crate::folder::FolderWriter;
use crate::gguf::SharedMetadata;
use crate::gguf_sizes::GgufSizes;
use crate::importance;
use crate::llama_server;
use crate::rows::ExportRows;
use crate::settings::ExportSettings;
use crate::target::ExportTarget;

/// The labelled data, the reference model and the activations that an export is measured with.
#[derive(Clone, Copy, Default)]
pub struct ExportMeasurements<'a> {
    /// The data on which each artifact is compared with its source.
    pub gate: Option<&'a Dataset>,
    /// The data for the importance matrix, `auto` and refits. Without it, those take half of the
    /// gate's data.
    pub calibration: Option<&'a Dataset>,
    /// Questions that count as trained on, besides those that this machine has recorded.
    pub trained_on: Option<&'a TrainedOn>,
    /// The model that the gate compares with, if that is not the source.
    pub reference: Option<&'a ModelFiles>,
    /// How an FP8 artifact's activations are rounded in its gate and its refit. The artifact
    /// declares FP8 activations, so `Auto` means FP8 on any device.
    pub activations: ActivationFormat,
}

/// A release that is ready to be written.
pub struct ExportPlan<'a> {
    /// Warnings for the user to see before the release is written.
    pub notices: Vec<String>,
    /// A folder in which to keep the release that this one replaces.
    pub keep_replaced_in: Option<PathBuf>,
    /// The source model.
    pub(crate) model_files: &'a ModelFiles,
    pub(crate) settings: &'a ExportSettings,
    /// What the caller gave. Each step takes its rows from `rows`, and not from here.
    pub(crate) data: ExportMeasurements<'a>,
    pub(crate) rows: ExportRows,
    /// The source's contract and calibration, under the release's name.
    pub(crate) decision: DecisionFile,
    pub(crate) license: Option<String>,
    pub(crate) card: CardTemplate,
    /// The importance matrix that the settings name.
    pub(crate) given_importance: Option<ImportanceMatrix>,
    /// Whether any of the release's quantizers would use an importance matrix.
    pub(crate) wants_importance: bool,
    /// `None` if the release has no GGUF file.
    pub(crate) gguf_metadata: Option<SharedMetadata>,
}

/// The type of each matrix that `target` converts. This is empty for `auto`, whose types come from
/// a search, and for `safetensors`, which converts nothing.
pub(crate) fn fixed_assignment(
    target: &ExportTarget,
    config: &ModelConfig,
) -> Result<Assignment, ExportError> {
    match target {
        ExportTarget::Fixed(precision) => precision
            .assign(config)
            .map_err(|cause| ExportError::UnsupportedPrecision(cause.into())),
        ExportTarget::Auto(_) | ExportTarget::Safetensors => Ok(Assignment::new()),
    }
}

/// Makes `temperatures` take as many bytes in a GGUF file as any refit of them can.
fn lengthen(temperatures: &mut Temperatures) {
    /// No allowed temperature has more digits as JSON, which is how two-way values are stored.
    const LONGEST: f64 = 0.050_000_000_000_000_024;
    /// No other number has more characters as JSON.
    const LONGEST_NUMBER: f64 = -f64::MIN_POSITIVE;
    /// A type's threshold is tested with its temperature, and with three numbers for each band.
    const MOST_TYPE_VALUES: usize = 1 + 3 * TemperatureBand::RANGES.len();

    for own in &mut temperatures.questions {
        own.temperature = LONGEST;
        for bias in own.biases.values_mut() {
            *bias = LONGEST_NUMBER;
        }
    }
    for promise in &mut temperatures.thresholds {
        promise.threshold = Some(LONGEST_NUMBER);
        promise.tested_with = vec![LONGEST_NUMBER; promise.tested_with.len().max(MOST_TYPE_VALUES)];
    }
    temperatures.image = Some(LONGEST);
    for kind in QuestionType::ALL {
        temperatures.change(kind, |_| LONGEST);
    }
    for kind in [QuestionType::Choice, QuestionType::Score] {
        for options in TemperatureBand::RANGES {
            temperatures.bands.push(TemperatureBand {
                kind,
                options,
                temperature: LONGEST,
            });
        }
    }
}

impl<'a> ExportPlan<'a> {
    /// Fails if the model cannot be written in one of the formats.
    pub fn new(
        model_files: &'a ModelFiles,
        settings: &'a ExportSettings,
        data: ExportMeasurements<'a>,
    ) -> Result<Self, ExportError> {
        settings.validate()?;
        model_files.check_own_calibration()?;
        if let Some(reference) = data.reference {
            model_files.check_reference(reference)?;
        }

        let mut decision = model_files.decision.clone();
        decision.name = without_location(&decision.name).into();
        decision.calibration = decision.calibration.map(Calibration::without_locations);
        if let Some(name) = &settings.name {
            decision.name = name.clone();
        }
        // The image size goes in the contract, so that it also holds where no profile applies.
        if let Some(rules) = &mut decision.contract.images
            && let Ok(sizing) = model_files.prompter.sizing()
        {
            rules.tokens = sizing.tokens();
        }
        let license = settings.license.clone().or_else(|| model_files.license());
        let gguf_metadata = if settings.has_gguf_target() {
            Some(SharedMetadata::of_model(
                model_files,
                &decision.name,
                license.as_deref(),
            )?)
        } else {
            None
        };
        let card = CardTemplate::open(settings.card.as_deref())?;
        let given_importance = match &settings.imatrix {
            Some(path) => Some(importance::open(model_files, path)?),
            None => None,
        };

        let mut plan = Self {
            notices: Vec::new(),
            keep_replaced_in: None,
            model_files,
            settings,
            data,
            rows: ExportRows::default(),
            decision,
            license,
            card,
            given_importance,
            wants_importance: false,
            gguf_metadata,
        };
        plan.check_file_formats()?;
        for target in settings.targets() {
            plan.check_target(target)?;
        }
        plan.check_importance_is_held_out()?;
        let is_tuned = settings.tunes_on_data() || plan.collects_importance();
        plan.rows = ExportRows::new(model_files, settings, data, is_tuned)?;
        plan.warn_about_gates();
        Ok(plan)
    }

    /// The rows on which the artifacts are gated: those that nothing was trained or tuned on.
    pub fn gate_rows(&self) -> Option<&Dataset> {
        self.rows.gate.as_ref()
    }

    /// Checks that the model can be written as GGUF and as a folder, as far as those are asked for.
    fn check_file_formats(&mut self) -> Result<(), ExportError> {
        if let Some(metadata) = &self.gguf_metadata {
            for notice in &self.model_files.notices {
                if let ModelNotice::ImagesRefused(cause) = notice {
                    return Err(ExportError::UnusableTower(cause.clone()));
                }
            }
            // Making the keys fails if llama-server has no key for some part of the calibration.
            metadata.for_file(GgufMix::F32, Some(&self.decision))?;
            if let Some(notice) = llama_server::notice(self.model_files) {
                self.notices.push(notice);
            }
        }
        let has_folder_target = !self.settings.to.iter().all(ExportTarget::is_gguf);
        if has_folder_target && let Some(notice) = FolderWriter::new(self.model_files)?.notice() {
            self.notices.push(notice);
        }
        Ok(())
    }

    /// Checks that the model can take a target's types or size, and notes whether the target wants
    /// an importance matrix.
    fn check_target(&mut self, target: &ExportTarget) -> Result<(), ExportError> {
        match target {
            ExportTarget::Auto(budget) => {
                self.gguf_sizes()?.budget_bytes(budget)?;
                self.wants_importance = true;
            }
            ExportTarget::Fixed(precision) => {
                let assignment = self.assignment(target)?;
                self.model_files.check_full_update(&assignment, target)?;
                if let Some(notice) =
                    precision.fallback_notice(self.model_files.checkpoint.config())
                {
                    self.notices.push(notice);
                }
                let requantizing = self.model_files.requantizing_notice(&assignment);
                if let Some(notice) = requantizing.map(|notice| notice.to_string())
                    && !self.notices.contains(&notice)
                {
                    self.notices.push(notice);
                }
                self.wants_importance |= self.uses_importance(&assignment);
            }
            ExportTarget::Safetensors => {}
        }
        Ok(())
    }

    /// Fails if the given importance matrix is used, and was measured on the gate's data.
    fn check_importance_is_held_out(&self) -> Result<(), ExportSettingsError> {
        if self.wants_importance
            && let Some(path) = &self.settings.imatrix
            && let Some(importance) = &self.given_importance
            && let Some(gate) = self.data.gate
            && importance.data_sha256.as_ref() == Some(&gate.sha256)
        {
            return Err(ExportSettingsError::ImportanceOfGateRows { path: path.clone() });
        }
        Ok(())
    }

    /// Adds a notice for each thing that makes a gate misleading or unused.
    fn warn_about_gates(&mut self) {
        let settings = self.settings;
        self.notices.extend(self.rows.notes.iter().cloned());
        if let Some(notice) = self.quantized_reference_note() {
            self.notices.push(notice);
        }

        let gated_targets = settings
            .gates
            .keys()
            .filter_map(|name| name.parse::<ExportTarget>().ok());
        let unwritten: Vec<String> = gated_targets
            .chain(settings.stock.iter().cloned())
            .filter(|target| !settings.to.contains(target))
            .map(|target| target.to_string())
            .collect();
        if !unwritten.is_empty() {
            self.notices.push(format!(
                "the recipe has gates or stock copies for {}, which this export does not write",
                unwritten.join(", ")
            ));
        }
    }

    /// The model that the gate compares with.
    pub(crate) fn reference(&self) -> &'a ModelFiles {
        self.data.reference.unwrap_or(self.model_files)
    }

    fn quantized_reference_note(&self) -> Option<String> {
        let encoding = self.reference().quantized_type()?;
        self.data.gate.is_some().then(|| {
            format!(
                "the gate compares with a model that is itself quantized ({encoding}); --reference \
                 names the unquantized one"
            )
        })
    }

    /// The manifest's notes on what affects the gate's figures, other than the artifacts' weights.
    pub(crate) fn manifest_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(note) = self.quantized_reference_note() {
            notes.push(note);
        }
        notes.extend(self.rows.notes.iter().cloned());
        notes
    }

    /// Fails if the settings need data that was not given, or if the model cannot take some row.
    pub fn check_rows(&self) -> Result<(), ExportError> {
        if self.data.gate.is_none() && !self.settings.gates.is_empty() {
            return Err(ExportSettingsError::GateNeedsRows.into());
        }
        if self.rows.tuning.is_none() {
            self.check_calibration_data_is_not_needed()?;
        }
        for dataset in [&self.rows.gate, &self.rows.tuning].into_iter().flatten() {
            dataset.prompts(&self.model_files.prompter)?;
        }
        Ok(())
    }

    fn check_calibration_data_is_not_needed(&self) -> Result<(), ExportError> {
        if self.settings.refit {
            return Err(ExportSettingsError::RefitNeedsRows.into());
        }
        for target in self.settings.targets() {
            if let ExportTarget::Auto(_) = target {
                return Err(ExportSettingsError::SearchNeedsRows {
                    target: target.clone(),
                }
                .into());
            }
            if let ExportTarget::Fixed(Precision::Gguf(mix)) = target
                && mix.needs_importance()
                && self.given_importance.is_none()
                && self.uses_importance(&self.assignment(target)?)
            {
                return Err(ExportSettingsError::NeedsImportanceMatrix {
                    target: target.clone(),
                }
                .into());
            }
        }
        Ok(())
    }

    /// Whether any matrix goes through a quantizer that weights its errors by importance. A matrix
    /// that already has its assigned type is only copied.
    fn uses_importance(&self, assignment: &Assignment) -> bool {
        assignment.iter().any(|(name, storage)| {
            storage.encoding().uses_importance()
                && !self.model_files.recode(name, *storage, None).is_copy()
        })
    }

    /// Whether an importance matrix is to be collected from the calibration data.
    pub(crate) fn collects_importance(&self) -> bool {
        self.wants_importance && self.given_importance.is_none()
    }

    /// [`fixed_assignment`] for the source model.
    pub(crate) fn assignment(&self, target: &ExportTarget) -> Result<Assignment, ExportError> {
        fixed_assignment(target, self.model_files.checkpoint.config())
    }

    /// The metadata that the release's GGUF files share. Panics if it has no GGUF file.
    pub(crate) fn shared_metadata(&self) -> &SharedMetadata {
        self.gguf_metadata
            .as_ref()
            .expect("a GGUF target has metadata")
    }

    /// The sizes that this release's GGUF files can have.
    pub(crate) fn gguf_sizes(&self) -> Result<GgufSizes<'a>, ExportError> {
        let mut decision = self.decision.clone();
        if self.settings.refit {
            // Leave room in the header for every value that a refit could add.
            let calibration = decision.calibration.get_or_insert_default();
            lengthen(&mut calibration.causal);
            if self.model_files.serving.attention_mode == AttentionMode::Bidirectional {
                lengthen(calibration.for_mode_mut(AttentionMode::Bidirectional));
            }
        }
        let metadata = self
            .shared_metadata()
            .for_file(GgufMix::F32, Some(&decision))?;
        Ok(GgufSizes::new(
            self.model_files.checkpoint.config(),
            &metadata,
            0,
        ))
    }
}
