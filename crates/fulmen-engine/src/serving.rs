//! A package as a server uses it: its settings, further adapters, and reloading its calibration.

use fulmen_decision::{
    AttentionMode, Calibration, DecisionFile, Policy, ProfileChoice, ProfileKeys, ScoreConfidence,
};
use fulmen_formats::FormatError;
use fulmen_models::{Architecture, Checkpoint};
use serde_json::json;

use crate::{EngineError, Overrides, Package};

/// llama-server cuts a longer record to its head and tail.
const GGUF_RECORD_TOKENS: usize = 32_000;
const ROUTING_KEYS: [&str; 2] = ["two_way_window", "max_total_tokens"];

/// The settings that come with a model. One that has none reads every record whole.
pub(crate) fn own_settings(
    checkpoint: &Checkpoint,
    decision: &DecisionFile,
    confidence: ScoreConfidence,
) -> ProfileKeys {
    let mut keys = ProfileChoice::named("one-way")
        .expect("it is built in")
        .keys()
        .clone();
    keys.retain(|key, _| {
        checkpoint.config().architecture == Architecture::Gemma4
            && ROUTING_KEYS.contains(&key.as_str())
    });
    let follows_llama_server = confidence == ScoreConfidence::Spread;
    if follows_llama_server && checkpoint.config().max_position_embeddings > GGUF_RECORD_TOKENS {
        keys.extend([
            ("selector".into(), json!("headtail")),
            ("max_state_tokens".into(), json!(GGUF_RECORD_TOKENS)),
        ]);
    }
    keys.extend(
        (decision.attention_mode == AttentionMode::Bidirectional)
            .then(|| ("attention_mode".into(), json!(decision.attention_mode))),
    );
    keys.extend(decision.profile.clone());
    keys
}

impl Package {
    /// The mode of requests that name none.
    pub fn attention_mode(&self) -> AttentionMode {
        if self.checkpoint.config().architecture.reads_two_way() {
            self.profile.values.attention_mode
        } else {
            AttentionMode::Causal
        }
    }

    /// How its requests are read and answered.
    pub fn policy(&self) -> Policy {
        Policy {
            model_name: self.decision.name.clone(),
            profile: self.profile.values.clone(),
            score_confidence: self.score_confidence,
            reads_two_way: self.checkpoint.config().architecture.reads_two_way(),
            rereader: self.rereader.clone(),
        }
    }

    /// [`notices`](Self::notices), and what else someone who reads the model should know.
    pub fn reading_notices(&self) -> Vec<String> {
        let is_downgraded = self.attention_mode() != self.profile.values.attention_mode;
        let one_way = is_downgraded
            .then(|| "this architecture cannot read two-way, so it is read one-way".to_owned());
        self.notices.iter().cloned().chain(one_way).collect()
    }

    /// [`reading_notices`](Self::reading_notices), and what else someone who uses its probabilities should know.
    pub fn answering_notices(&self) -> Vec<String> {
        self.notices_for_answers(self.decision.calibration.is_some())
    }

    /// As [`answering_notices`](Self::answering_notices), for a model whose calibration may have been reloaded.
    pub fn notices_for_answers(&self, is_calibrated: bool) -> Vec<String> {
        let is_at_one = !is_calibrated && self.profile.values.tempering().temperatures == [None; 3];
        let at_one = is_at_one.then(|| {
            "the model is not calibrated, so every temperature is 1; see `fulmen calibrate`"
                .to_owned()
        });
        self.reading_notices().into_iter().chain(at_one).collect()
    }

    /// An adapter on this model's weights, under the same profile, and called `name` or else as its folder is.
    pub fn open_adapter(&self, location: &str, name: Option<&str>) -> Result<Self, EngineError> {
        if self.adapter.is_some() {
            return Err(FormatError::invalid(
                &self.origin.0.path,
                "--adapter needs the base as --model; name this one with --adapter too",
            )
            .into());
        }
        let base = Some(self.base.path.to_string_lossy().into());
        let mut package = Self::open(
            location,
            &Overrides {
                base,
                calibration: None,
                ..self.origin.1.clone()
            },
        )?;
        package.decision.name = name.unwrap_or(&package.origin.0.name).into();
        Ok(package)
    }

    /// The calibration that the model would get if it were opened now.
    pub fn current_calibration(&self) -> Result<Option<Calibration>, EngineError> {
        let (source, overrides) = self.origin.clone();
        if let Some(path) = &overrides.calibration {
            return Ok(Some(Calibration::open(path)?));
        }
        let base = self
            .adapter
            .is_some()
            .then(|| self.base.path.to_string_lossy().into());
        Ok(Self::open_source(
            source,
            &Overrides {
                base,
                text_only: true,
                ..Default::default()
            },
            None,
            None,
        )?
        .decision
        .calibration)
    }
}
