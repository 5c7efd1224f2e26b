//! What a server needs from a package: its settings, further adapters, and a reloaded calibration.

use fulmen_decision::{AttentionMode, ByType, Calibration, ServingPolicy};
use fulmen_formats::FormatError;

use crate::error::EngineError;
use crate::overrides::ModelOverrides;
use crate::package::Package;

impl Package {
    /// The attention mode for requests that do not name one.
    pub fn attention_mode(&self) -> AttentionMode {
        if self.checkpoint.config().architecture.reads_two_way() {
            self.profile.values.attention_mode
        } else {
            AttentionMode::Causal
        }
    }

    /// The settings by which this model's requests are read and answered.
    pub fn policy(&self) -> ServingPolicy {
        ServingPolicy {
            model_name: self.decision.name.clone(),
            profile: self.profile.values.clone(),
            score_confidence: self.score_confidence,
            reads_two_way: self.checkpoint.config().architecture.reads_two_way(),
            rereader: self.rereader.clone(),
        }
    }

    /// Whether the model answers box questions, which ask where something is in an image.
    pub fn finds_boxes(&self) -> bool {
        let Some(rules) = &self.decision.contract.boxes else {
            return false;
        };
        let is_enabled = self
            .profile
            .values
            .boxes
            .map_or(rules.enabled, |switch| switch.0);
        self.vision.is_some() && is_enabled
    }

    /// The warnings for a command that runs the model: [`notices`](Self::notices), and one more if
    /// the profile asks for bidirectional attention and the architecture has none.
    pub fn reading_notices(&self) -> Vec<String> {
        let mut notices = self.notices.clone();
        if self.attention_mode() != self.profile.values.attention_mode {
            notices.push("this architecture cannot read two-way, so it is read one-way".into());
        }
        notices
    }

    /// The warnings for a command that reports probabilities:
    /// [`reading_notices`](Self::reading_notices), and one more if the model is not calibrated.
    pub fn answering_notices(&self) -> Vec<String> {
        self.notices_for_answers(self.decision.calibration.is_some())
    }

    /// Like [`answering_notices`](Self::answering_notices), for a model whose calibration may have
    /// been reloaded since it was opened.
    pub fn notices_for_answers(&self, is_calibrated: bool) -> Vec<String> {
        let mut notices = self.reading_notices();
        let profile_sets_no_temperature =
            self.profile.values.calibration_overrides().temperatures == ByType::default();
        if !is_calibrated && profile_sets_no_temperature {
            let notice =
                "the model is not calibrated, so every temperature is 1; see `fulmen calibrate`";
            notices.push(notice.into());
        }
        notices
    }

    /// Opens the adapter at `location` on this model's weights, with the same profile. It is served
    /// as `name`, or else under its folder's name.
    pub fn open_adapter(&self, location: &str, name: Option<&str>) -> Result<Self, EngineError> {
        if self.adapter.is_some() {
            let reason = "--adapter needs the base as --model; name this one with --adapter too";
            return Err(FormatError::invalid(&self.source.path, reason).into());
        }
        let overrides = ModelOverrides {
            base: Some(self.base.path.to_string_lossy().into()),
            calibration: None,
            ..self.overrides.clone()
        };
        let mut package = Self::open(location, &overrides)?;
        package.decision.name = name.unwrap_or(&package.source.name).into();
        Ok(package)
    }

    /// Reads the calibration that the model would get if it were opened now.
    pub fn current_calibration(&self) -> Result<Option<Calibration>, EngineError> {
        if let Some(path) = &self.overrides.calibration {
            return Ok(Some(Calibration::open(path)?));
        }
        let mut overrides = ModelOverrides {
            text_only: true,
            ..Default::default()
        };
        if self.adapter.is_some() {
            overrides.base = Some(self.base.path.to_string_lossy().into());
        }
        let reopened = Self::open_source(self.source.clone(), &overrides, None, None)?;
        Ok(reopened.decision.calibration)
    }
}
