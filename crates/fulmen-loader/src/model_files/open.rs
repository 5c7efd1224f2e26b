//! Opens [`ModelFiles`] step by step, combining what the model ships with the user's overrides.
//!
//! A variable called `decision` holds a model's name, contract and calibration, as `decision.json`
//! does. A *self-check* is a request with the answers that the model gave at export, which a server
//! asks again when it starts.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fulmen_decision::{
    AttentionMode, Calibration, Contract, DecisionFile, Profile, Prompter, Rereader,
};
use fulmen_formats::manifest::SelfCheck;
use fulmen_image::ImageSizing;
use fulmen_models::{Adapter, AdapterConfig, Checkpoint, FolderConfig, UnknownKeys, VisionWeights};

use super::ModelFiles;
use super::identity::LazyLineage;
use super::own_tokens::OwnTokens;
use super::{earlier_work, shipped};
use crate::error::LoadError;
use crate::gguf_keys::DecisionSetup;
use crate::notice::ModelNotice;
use crate::overrides::ModelOverrides;
use crate::peers::refuse_peer_model;
use crate::serving::ServingConfig;
use crate::source::ModelSource;
use crate::vision::{self, TowerSearch};

impl ModelFiles {
    /// Opens a checkpoint, adapter or release folder, a GGUF file, or a hub id.
    pub fn open(model: &str, overrides: &ModelOverrides) -> Result<Self, LoadError> {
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
        let source = ModelSource::find(
            model,
            None,
            overrides.fetch_scope(),
            &overrides.ignored_keys,
        )?;
        let mut overrides = overrides.clone();
        if let Some(calibration) = &calibration {
            overrides.earlier_work.push(calibration.made_from.clone());
        }
        Self::open_source(source, &overrides, contract, calibration)
    }

    /// Opens the model at `path` with no overrides.
    pub fn open_path(path: &Path) -> Result<Self, LoadError> {
        Self::open_source(
            ModelSource::local(path)?,
            &ModelOverrides::default(),
            None,
            None,
        )
    }

    /// Opens the GGUF file at `path` as llama-server reads it.
    pub fn open_as_llama_server(path: &Path) -> Result<Self, LoadError> {
        let overrides = ModelOverrides {
            as_llama_server: true,
            ..Default::default()
        };
        Self::open_source(ModelSource::local(path)?, &overrides, None, None)
    }

    /// Opens the adapter at `location` on this model's weights, with the same profile. It is served
    /// as `name`, or else under its folder's name.
    pub fn open_adapter(&self, location: &str, name: Option<&str>) -> Result<Self, LoadError> {
        if self.adapter.is_some() {
            return Err(LoadError::AdapterOnAdapter {
                adapter: self.source.path.clone(),
            });
        }
        let contract = self
            .overrides
            .contract
            .as_deref()
            .map(Contract::open)
            .transpose()?;
        let source = ModelSource::find(
            location,
            None,
            self.overrides.fetch_scope(),
            &self.overrides.ignored_keys,
        )?;
        let overrides = ModelOverrides {
            base: Some(self.base.path.to_string_lossy().into()),
            served_name: Some(name.unwrap_or(&source.name).into()),
            // The base model's temperatures do not fit an adapter, which keeps its own.
            calibration: None,
            ..self.overrides.clone()
        };
        Self::open_source(source, &overrides, contract, None)
    }

    /// Opens the model that is now where this one was found, for text only.
    pub(super) fn reopen(&self) -> Result<Self, LoadError> {
        let is_adapter = self.adapter.is_some();
        let overrides = ModelOverrides {
            base: is_adapter.then(|| self.base.path.to_string_lossy().into()),
            text_only: true,
            ..self.overrides.clone()
        };
        let has_user_contract = overrides.contract.is_some();
        let contract = has_user_contract.then(|| self.decision.contract.clone());
        Self::open_source(self.source.clone(), &overrides, contract, None)
    }

    /// Opens a model whose files have been found. `user_contract` and `user_calibration` are the
    /// contents of the files that `overrides` names.
    fn open_source(
        source: ModelSource,
        overrides: &ModelOverrides,
        user_contract: Option<Contract>,
        user_calibration: Option<Calibration>,
    ) -> Result<Self, LoadError> {
        let has_user_contract = user_contract.is_some();
        let mut notices = Vec::new();

        // Such a folder often lacks the usual head, so this comes before its tensors are checked.
        if !has_user_contract && source.path.is_dir() {
            refuse_peer_model(&source.path)?;
        }
        let weights = MappedWeights::open(&source, overrides)?;
        let checkpoint = &weights.checkpoint;
        let (tokenizer, base_chat) = shipped::open_tokenizer(checkpoint, &weights.base.path)?;
        let adapter_folder = weights.adapter.as_ref().map(|_| source.path.as_path());
        let identity = LazyLineage::new(checkpoint, adapter_folder)?;

        // Settle the contract and the calibration.
        let base_path = &weights.base.path;
        let tokens = OwnTokens::open(
            checkpoint,
            base_path,
            &tokenizer,
            &base_chat,
            adapter_folder,
        )?;
        let built_in = tokens.built_in_contract()?;
        let setup = shipped_or_default_decision(
            &source,
            &weights,
            &tokens,
            &built_in,
            has_user_contract,
            overrides,
            &mut notices,
        )?;
        let chat = tokens.chat;
        let score_confidence = overrides
            .score_confidence
            .unwrap_or(setup.score_confidence());
        let DecisionSetup {
            mut decision,
            llama_server_defaults,
        } = setup;
        shipped::read_training_id(checkpoint, &mut decision);
        let mut self_checks = released_self_checks(&source, &mut notices);
        if overrides.as_llama_server {
            // The self-checks' answers were given under the model's own contract.
            self_checks.clear();
        }
        if let Some(mut contract) = user_contract {
            contract.keep_single_token_labels(&tokenizer);
            decision.contract = contract;
            // The self-checks' answers were given to other prompts.
            self_checks.clear();
        }
        decision.contract.complete_from(&built_in);
        if let Some(calibration) = user_calibration {
            decision.calibration = Some(calibration);
        }
        warn_if_unconfirmed(&decision.contract, &mut notices);

        // Settle the serving settings, and set up the rendering of prompts.
        let shipped_keys = shipped::profile_keys(checkpoint, &decision, llama_server_defaults);
        let profile = overrides.profile.resolve(&shipped_keys)?;
        let context = context_length(
            checkpoint,
            &decision.contract,
            &profile.values,
            &mut notices,
        );
        let mut prompter = Prompter::new(decision.contract.clone(), tokenizer, context)?;
        prompter.set_fallback_chat_format(&built_in);
        let adapter = weights.adapter.as_ref();
        let tower = vision::find_tower(
            checkpoint,
            &weights.base.path,
            adapter,
            overrides,
            &profile.values,
            &mut notices,
        )?;
        let vision = enable_images(
            &mut prompter,
            tower,
            &decision.contract,
            &profile.values,
            overrides,
        );
        // A rereader asks a question again if its answer's confidence is below `reread_below`.
        let rereader = if profile.values.reread_below > 0.0 {
            Some(Rereader::new(profile.values.reread_layout, &prompter)?)
        } else {
            None
        };
        let reads_two_way = checkpoint.config().architecture.reads_two_way();
        let attention_mode = if reads_two_way {
            profile.values.attention_mode
        } else {
            AttentionMode::Causal
        };
        let served_name = overrides.served_name.as_ref().unwrap_or(&decision.name);
        let serving = ServingConfig {
            name: served_name.clone(),
            profile,
            context,
            score_confidence,
            llama_server_defaults,
            attention_mode,
            reads_two_way,
            rereader,
        };

        let is_as_shipped = !has_user_contract && adapter.is_none() && weights.base.path.is_dir();
        let modified = weights.modification_time(&source);
        let mut mapped_files = checkpoint.mapped_files();
        if let Some(tower) = &vision {
            mapped_files.merge(&tower.mapped_files());
        }
        let mut model_files = Self {
            base: weights.base,
            checkpoint: weights.checkpoint,
            adapter: weights
                .adapter
                .map(|adapter| (adapter, source.path.clone())),
            vision,
            mapped_files,
            decision,
            prompter,
            chat,
            serving,
            modified,
            notices,
            self_checks,
            is_as_shipped,
            source,
            overrides: overrides.clone(),
            identity,
        };
        let mut names = model_files.ignored_keys();
        if let Some((adapter, _)) = &model_files.adapter {
            names.extend_from_slice(&adapter.config.unknown_keys);
        }
        if !names.is_empty() {
            model_files.notices.push(ModelNotice::IgnoredKeys { names });
        }
        model_files.check_pairings()
    }
}

/// A base checkpoint, and the adapter on top of it if the user named an adapter.
struct MappedWeights {
    base: ModelSource,
    checkpoint: Checkpoint,
    adapter: Option<Adapter>,
}

impl MappedWeights {
    fn open(source: &ModelSource, overrides: &ModelOverrides) -> Result<Self, LoadError> {
        if source.is_adapter() {
            return Self::open_adapter(source, overrides);
        }
        if overrides.base.is_some() {
            return Err(LoadError::NotAnAdapter {
                model: source.path.clone(),
            });
        }
        source.check_complete()?;
        Ok(Self {
            base: source.clone(),
            checkpoint: open_checkpoint(&source.path, overrides)?,
            adapter: None,
        })
    }

    fn open_adapter(source: &ModelSource, overrides: &ModelOverrides) -> Result<Self, LoadError> {
        let config = AdapterConfig::open(&source.path)?;
        let config_file = source.path.join(AdapterConfig::FILE);
        UnknownKeys::check(&config_file, &config.unknown_keys, &overrides.ignored_keys)?;
        let base = source.base(
            &config,
            overrides.base.as_deref(),
            overrides.fetch_scope(),
            &overrides.ignored_keys,
        )?;
        base.check_complete()?;
        let mut checkpoint = open_checkpoint(&base.path, overrides)?;
        let adapter = Adapter::open(&source.path, config, &checkpoint)?;
        adapter.prepare_base(&mut checkpoint);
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

fn open_checkpoint(path: &Path, overrides: &ModelOverrides) -> Result<Checkpoint, LoadError> {
    let (checkpoint, config_file) = if path.is_dir() {
        (
            Checkpoint::open_folder(path)?,
            path.join(FolderConfig::FILE),
        )
    } else {
        (Checkpoint::open_gguf(path)?, path.to_owned())
    };
    UnknownKeys::check(
        &config_file,
        &checkpoint.config().unknown_keys,
        &overrides.ignored_keys,
    )?;
    Ok(checkpoint)
}

/// The model's own contract and calibration, or else the default contract with no calibration.
fn shipped_or_default_decision(
    source: &ModelSource,
    weights: &MappedWeights,
    tokens: &OwnTokens,
    built_in: &Contract,
    has_user_contract: bool,
    overrides: &ModelOverrides,
    notices: &mut Vec<ModelNotice>,
) -> Result<DecisionSetup, LoadError> {
    let shipped = shipped::read_decision(
        source,
        &weights.base,
        &weights.checkpoint,
        built_in,
        overrides.as_llama_server,
        notices,
    );
    let shipped = match shipped {
        // The user's contract stands in for another tool's decision keys.
        Err(error) if error.is_peer_model() && has_user_contract && !overrides.as_llama_server => {
            None
        }
        other => other?,
    };
    let is_shipped = shipped.is_some();
    if !is_shipped && !has_user_contract {
        refuse_peer_model(&weights.base.path)?;
    }
    let mut setup = shipped.unwrap_or_else(|| DecisionSetup {
        decision: DecisionFile::new(source.name.clone(), built_in.clone()),
        llama_server_defaults: false,
    });
    if has_user_contract {
        return Ok(setup);
    }

    let unfitted = &setup.decision.contract;
    let fitted = if is_shipped {
        tokens.follow_adapter(unfitted.clone(), built_in)
    } else {
        tokens.default_contract(built_in)
    };
    // Fulmen 0.1.0 fitted no contract, and what it stored must not meet other tokens.
    let stored_work = &overrides.earlier_work;
    if fitted.as_ref().ok() != Some(unfitted)
        && earlier_work::was_made_with(unfitted, source, &weights.checkpoint, stored_work)?
    {
        notices.push(ModelNotice::EarlierTokensKept);
    } else {
        setup.decision.contract = fitted?;
    }
    Ok(setup)
}

/// The self-checks in the manifest of the model's release, if it is part of one. Also warns if the
/// manifest is unreadable, or says that the model failed its quality gate.
fn released_self_checks(source: &ModelSource, notices: &mut Vec<ModelNotice>) -> Vec<SelfCheck> {
    let artifact = match source.release() {
        Ok(Some(release)) => release.artifact,
        Ok(None) => return Vec::new(),
        Err(error) => {
            notices.push(ModelNotice::NoSelfChecks(Arc::new(error.into())));
            return Vec::new();
        }
    };
    if !artifact.failures().is_empty() {
        let failures = artifact.failures().to_vec();
        notices.push(ModelNotice::FailedGate { failures });
    }
    artifact.self_checks
}

fn warn_if_unconfirmed(contract: &Contract, notices: &mut Vec<ModelNotice>) {
    if !contract.confirmed {
        notices.push(ModelNotice::UnconfirmedContract {
            name: contract.name.clone(),
        });
    }
}

/// The most tokens in a prompt: the profile's setting, or else the lesser of the model's limit and
/// the contract's.
fn context_length(
    checkpoint: &Checkpoint,
    contract: &Contract,
    profile: &Profile,
    notices: &mut Vec<ModelNotice>,
) -> usize {
    let max_positions = checkpoint.config().max_position_embeddings;
    let context = profile.context;
    // A profile leaves the context unset with 0.
    if context == 0 {
        return max_positions.min(contract.context.unwrap_or(usize::MAX));
    }
    if context > max_positions {
        notices.push(ModelNotice::ContextPastPositions {
            context,
            max_positions,
        });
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
    overrides: &ModelOverrides,
) -> Option<VisionWeights> {
    match tower {
        TowerSearch::Found(tower) => {
            let sizing = vision::image_sizing(&tower, contract, profile);
            prompter.set_image_sizing(Ok::<ImageSizing, String>(sizing), profile.max_images);
            prompter.sizing().is_ok().then_some(*tower)
        }
        TowerSearch::Absent(reason) => {
            let explanation = match overrides.describe_no_tower {
                Some(describe) => describe(&reason),
                None => reason.to_string(),
            };
            prompter.set_image_sizing(Err(explanation), profile.max_images);
            None
        }
    }
}
