//! Opens a [`Package`] step by step, combining what the model ships with the user's overrides.

use std::path::Path;
use std::time::SystemTime;

use fulmen_decision::{
    Calibration, ChatSettings, Contract, DecisionFile, Profile, Prompter, Rereader,
    ScoreConfidence, Tokenizer,
};
use fulmen_formats::FormatError;
use fulmen_formats::manifest::SelfCheck;
use fulmen_models::{Adapter, AdapterConfig, Architecture, Checkpoint, VisionWeights};

use super::shipped::{self, DecisionSetup};
use super::{BASE_MODEL_KEY, Package, WEIGHTS_HASH_KEY};
use crate::engine::PASS_TOKENS;
use crate::error::EngineError;
use crate::overrides::ModelOverrides;
use crate::source::ModelSource;
use crate::vision::{self, NoTowerReason, TowerSearch};

impl Package {
    /// Opens a checkpoint, adapter or release folder, a GGUF file, or a hub id.
    pub fn open(model: &str, overrides: &ModelOverrides) -> Result<Self, EngineError> {
        // The small files come first, so that a mistyped path is reported before any download.
        let contract = overrides
            .contract
            .as_deref()
            .map(Contract::open)
            .transpose()?;
        let calibration = overrides
            .calibration
            .as_deref()
            .map(Calibration::open)
            .transpose()?;
        let source = ModelSource::find(model, None, overrides.fetch_scope())?;
        Self::open_source(source, overrides, contract, calibration)
    }

    /// The name of the contract for a model that has none of its own.
    pub fn default_contract(architecture: Architecture) -> &'static str {
        architecture.decision_defaults().contract
    }

    /// Opens the model at `path` with no overrides.
    pub fn open_path(path: &Path) -> Result<Self, EngineError> {
        Self::open_source(
            ModelSource::local(path)?,
            &ModelOverrides::default(),
            None,
            None,
        )
    }

    /// Opens a model whose files have been found. `user_contract` and `user_calibration` are the
    /// contents of the files that `overrides` names.
    pub(crate) fn open_source(
        source: ModelSource,
        overrides: &ModelOverrides,
        user_contract: Option<Contract>,
        user_calibration: Option<Calibration>,
    ) -> Result<Self, EngineError> {
        let has_user_contract = user_contract.is_some();
        let mut notices = Vec::new();

        let weights = MappedWeights::open(&source, overrides)?;
        let checkpoint = &weights.checkpoint;
        let (tokenizer, chat) = shipped::open_tokenizer(checkpoint, &weights.base.path)?;

        // Settle the contract and the calibration.
        let default = DefaultContract::new(checkpoint, &tokenizer, &chat)?;
        let DecisionSetup {
            mut decision,
            score_confidence,
        } = shipped_or_default_decision(
            &source,
            &weights,
            &default,
            has_user_contract,
            &mut notices,
        )?;
        let mut self_checks = released_self_checks(&source, &mut notices);
        if let Some(mut contract) = user_contract {
            contract.keep_single_token_labels(&tokenizer);
            decision.contract = contract;
            // The recorded answers were given to other prompts.
            self_checks.clear();
        }
        decision.contract.complete_from(&default.contract);
        if let Some(calibration) = user_calibration {
            warn_if_fitted_on_another_model(&calibration, &weights.base, &decision, &mut notices);
            decision.calibration = Some(calibration);
        }
        warn_if_unconfirmed(&decision.contract, &mut notices);

        // Settle the serving settings, and set up the rendering of prompts.
        let shipped_keys = shipped::profile_keys(checkpoint, &decision, score_confidence);
        let profile = overrides
            .profile
            .resolve(&shipped_keys)
            .map_err(EngineError::Profile)?;
        let context = context_length(
            checkpoint,
            &decision.contract,
            &profile.values,
            &mut notices,
        );
        let mut prompter = Prompter::new(decision.contract.clone(), tokenizer, context)?;
        prompter.set_fallback_chat_format(&default.contract);
        let adapter = weights.adapter.as_ref();
        let tower = vision::find_tower(
            checkpoint,
            adapter,
            overrides,
            &profile.values,
            &mut notices,
        )?;
        let vision = enable_images(&mut prompter, tower, &decision.contract, &profile.values);
        let rereader = if profile.values.reread_below > 0.0 {
            Some(Rereader::new(profile.values.reread_layout, &prompter)?)
        } else {
            None
        };

        let is_as_shipped = !has_user_contract && adapter.is_none() && weights.base.path.is_dir();
        // The hash counts only if it is from the adapter's own `decision.json`, not its base's.
        let adapter_records_its_base =
            adapter.is_some() && source.path.join(DecisionFile::FILE).exists();
        let expected_weights_hash = if adapter_records_its_base && overrides.base.is_none() {
            decision.made_from.get(WEIGHTS_HASH_KEY).cloned()
        } else {
            None
        };
        let modified = weights.modification_time(&source);
        Ok(Self {
            base: weights.base,
            checkpoint: weights.checkpoint,
            adapter: weights
                .adapter
                .map(|adapter| (adapter, source.path.clone())),
            vision,
            decision,
            prompter,
            chat,
            score_confidence,
            profile,
            modified,
            notices,
            self_checks,
            converted: None,
            max_context: usize::MAX,
            pass_tokens: PASS_TOKENS,
            rereader,
            is_as_shipped,
            source,
            overrides: overrides.clone(),
            expected_weights_hash,
        })
    }
}

/// A base checkpoint, and the adapter on top of it if the user named an adapter.
struct MappedWeights {
    base: ModelSource,
    checkpoint: Checkpoint,
    adapter: Option<Adapter>,
}

impl MappedWeights {
    fn open(source: &ModelSource, overrides: &ModelOverrides) -> Result<Self, EngineError> {
        if source.is_adapter() {
            return Self::open_adapter(source, overrides);
        }
        if overrides.base.is_some() {
            let reason = "not an adapter; leave out --base";
            return Err(FormatError::invalid(&source.path, reason).into());
        }
        Ok(Self {
            base: source.clone(),
            checkpoint: open_checkpoint(&source.path)?,
            adapter: None,
        })
    }

    fn open_adapter(source: &ModelSource, overrides: &ModelOverrides) -> Result<Self, EngineError> {
        let config = AdapterConfig::open(&source.path)?;
        let base = source.base(&config, overrides.base.as_deref(), overrides.fetch_scope())?;
        let mut checkpoint = open_checkpoint(&base.path)?;
        let adapter = Adapter::open(&source.path, config, &checkpoint)?;
        // An adapted output head no longer equals the embedding that it was tied to.
        if adapter.pair(Adapter::HEAD).is_some() {
            checkpoint.untie_head();
        }
        Ok(Self {
            base,
            checkpoint,
            adapter: Some(adapter),
        })
    }

    /// When the adapter's weights, or else the checkpoint's first file, last changed.
    fn modification_time(&self, source: &ModelSource) -> SystemTime {
        let file = if self.adapter.is_some() {
            source.path.join(Adapter::WEIGHTS)
        } else {
            self.checkpoint.files().swap_remove(0)
        };
        file.metadata()
            .and_then(|metadata| metadata.modified())
            .unwrap_or(SystemTime::UNIX_EPOCH)
    }
}

fn open_checkpoint(path: &Path) -> Result<Checkpoint, EngineError> {
    if path.is_dir() {
        Ok(Checkpoint::open_folder(path)?)
    } else {
        Ok(Checkpoint::open_gguf(path)?)
    }
}

/// The architecture's default contract, fitted to this model's tokenizer. It serves a model that
/// has no contract, and fills in whatever another contract leaves out.
struct DefaultContract {
    contract: Contract,
    /// The warning to give if this contract is used although the model's chat template failed.
    chat_template_notice: Option<String>,
}

impl DefaultContract {
    fn new(
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        chat: &ChatSettings,
    ) -> Result<Self, EngineError> {
        let architecture = checkpoint.config().architecture;
        let mut contract = Contract::open(Package::default_contract(architecture))?;
        let mut chat_template_notice = None;
        if architecture.decision_defaults().adopts_chat_template
            && let Some(reason) = contract.adopt_chat_format(chat)
        {
            chat_template_notice = Some(format!(
                "using ChatML, as the model's chat template failed: {reason}"
            ));
        }
        contract.keep_single_token_labels(tokenizer);
        Ok(Self {
            contract,
            chat_template_notice,
        })
    }
}

/// The model's own contract and calibration, or else the default contract with no calibration.
fn shipped_or_default_decision(
    source: &ModelSource,
    weights: &MappedWeights,
    default: &DefaultContract,
    has_user_contract: bool,
    notices: &mut Vec<String>,
) -> Result<DecisionSetup, FormatError> {
    let shipped = shipped::read_decision(
        source,
        &weights.base,
        &weights.checkpoint,
        &default.contract,
    )?;
    if let Some(setup) = shipped {
        return Ok(setup);
    }
    if !has_user_contract && let Some(notice) = &default.chat_template_notice {
        notices.push(notice.clone());
    }
    Ok(DecisionSetup {
        decision: DecisionFile::new(source.name.clone(), default.contract.clone()),
        score_confidence: ScoreConfidence::Top,
    })
}

/// The self-checks in the manifest of the model's release, if it is part of one. Also warns if the
/// manifest is unreadable, or says that the model failed its quality gate.
fn released_self_checks(source: &ModelSource, notices: &mut Vec<String>) -> Vec<SelfCheck> {
    let artifact = match source.release() {
        Ok(Some(release)) => release.artifact,
        Ok(None) => return Vec::new(),
        Err(error) => {
            notices.push(format!("no self-checks are run: {error}"));
            return Vec::new();
        }
    };
    if !artifact.failures().is_empty() {
        let failures = artifact.failures().join("; ");
        notices.push(format!("this artifact failed its gate: {failures}"));
    }
    artifact.self_checks
}

fn warn_if_fitted_on_another_model(
    calibration: &Calibration,
    base: &ModelSource,
    decision: &DecisionFile,
    notices: &mut Vec<String>,
) {
    let Some(fitted_on) = calibration.made_from.get(BASE_MODEL_KEY) else {
        return;
    };
    let is_this_model = *fitted_on == base.name
        || *fitted_on == decision.name
        || decision.made_from.get(BASE_MODEL_KEY) == Some(fitted_on);
    if !is_this_model {
        notices.push(format!(
            "the calibration was fitted on {fitted_on}, and this model is {}",
            base.name
        ));
    }
}

fn warn_if_unconfirmed(contract: &Contract, notices: &mut Vec<String>) {
    if !contract.confirmed {
        notices.push(format!(
            "contract {} is unconfirmed: it may differ from the prompt that H2O trained on",
            contract.name
        ));
    }
}

/// The most tokens in a prompt: the profile's setting, or else the lesser of the model's limit and
/// the contract's.
fn context_length(
    checkpoint: &Checkpoint,
    contract: &Contract,
    profile: &Profile,
    notices: &mut Vec<String>,
) -> usize {
    let max_positions = checkpoint.config().max_position_embeddings;
    let context = profile.context;
    // A profile leaves the context unset with 0.
    if context == 0 {
        return max_positions.min(contract.context.unwrap_or(usize::MAX));
    }
    if context > max_positions {
        notices.push(format!(
            "--context {context} is more than the {max_positions} positions that the model was \
             made for"
        ));
    }
    context
}

/// Tells the prompter how to size images, or why it must refuse them. Returns the vision tower if
/// the prompter will accept images, for which the contract must describe them too.
fn enable_images(
    prompter: &mut Prompter,
    tower: TowerSearch,
    contract: &Contract,
    profile: &Profile,
) -> Option<VisionWeights> {
    match tower {
        TowerSearch::Found(tower) => {
            let sizing = vision::image_sizing(&tower, contract, profile);
            prompter.set_image_sizing(Ok::<_, NoTowerReason>(sizing), profile.max_images);
            prompter.sizing().is_ok().then_some(*tower)
        }
        TowerSearch::Absent(reason) => {
            prompter.set_image_sizing(Err(reason), profile.max_images);
            None
        }
    }
}
