//! Everything that makes a decision model, found and checked, before any of it goes to a device.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fulmen_data::TrainedOn;
use fulmen_decision::{
    Calibration, ChatSettings, Contract, ContractError, DecisionFile, ProfileChoice, Prompter,
    Rereader, Resolved, ScoreConfidence, ServeConfig, Tokenizer,
};
use fulmen_formats::manifest::SelfCheck;
use fulmen_formats::stored::MadeFrom;
use fulmen_formats::{FormatError, sha256_files, text};

use fulmen_models::{
    Adapter, AdapterConfig, Architecture, Checkpoint, Origin, Precision, VisionWeights,
};

use crate::{EngineError, Fetch, PASS_TOKENS, Replacements, Source, gguf_keys, serving, vision};

const WEIGHTS: &str = "weights_sha256";
const BASE_MODEL: &str = "base_model";

/// What to use instead of what comes with the model.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// The base model of an adapter.
    pub base: Option<String>,
    /// A built-in contract's name, or a contract file.
    pub contract: Option<String>,
    /// A calibration file.
    pub calibration: Option<PathBuf>,
    /// The profile and settings, the context among them.
    pub profile: ProfileChoice,
    /// A vision tower's file, instead of the one that comes with the model.
    pub mmproj: Option<PathBuf>,
    /// Whether the vision tower is left aside.
    pub text_only: bool,
}

impl Overrides {
    fn fetch(&self) -> Fetch {
        if self.text_only || self.mmproj.is_some() {
            Fetch::TextModel
        } else {
            Fetch::Everything
        }
    }
}

/// A model's weights, tokenizer, contract and calibration.
pub struct Package {
    /// Where the base weights are.
    pub base: Source,
    /// The base weights, mapped.
    pub checkpoint: Checkpoint,
    /// The adapter on top of them, and its folder.
    pub adapter: Option<(Adapter, PathBuf)>,
    /// The vision tower, if the model reads images.
    pub vision: Option<VisionWeights>,
    /// The name, contract and calibration, after any overrides.
    pub decision: DecisionFile,
    /// The contract bound to the tokenizer.
    pub prompter: Prompter,
    /// The tokenizer's chat template and named tokens.
    pub chat: ChatSettings,
    /// What a score's confidence means.
    pub score_confidence: ScoreConfidence,
    /// The settings in force.
    pub profile: Resolved,
    /// When its weights last changed.
    pub modified: SystemTime,
    /// What the user should know about how the model is asked.
    pub notices: Vec<String>,
    /// What the model answered when it was released, if it is still the same model.
    pub self_checks: Vec<SelfCheck>,
    /// The matrices that were converted on loading.
    pub(crate) converted: Option<(Precision, Replacements)>,
    /// The most tokens in a prompt and in a pass, on the devices that it has been placed on.
    pub(crate) most_context: usize,
    pub(crate) pass_tokens: usize,
    pub(crate) rereader: Option<Rereader>,
    /// Whether the probes in its folder are about this very model.
    pub(crate) is_as_shipped: bool,
    /// How it was opened.
    pub(crate) origin: (Source, Overrides),
    /// The hash of the weights that the adapter was trained on, unless the user named another base.
    expected_weights: Option<String>,
}

impl Package {
    /// Opens a checkpoint, adapter or release folder, a GGUF file, or a hub id.
    pub fn open(model: &str, overrides: &Overrides) -> Result<Self, EngineError> {
        // Small files first, so that a mistyped one is reported before any download.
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

        Self::open_source(
            Source::find(model, None, overrides.fetch())?,
            overrides,
            contract,
            calibration,
        )
    }

    /// The name of the contract for a model that has none of its own.
    pub fn usual_contract(architecture: Architecture) -> &'static str {
        match architecture {
            Architecture::Gemma4 => Contract::LIGHTNING_31B,
            Architecture::Qwen3_5 | Architecture::Llama => Contract::LIGHTNING_4B,
        }
    }

    /// Opens the model at `path` as it is.
    pub fn open_path(path: &Path) -> Result<Self, EngineError> {
        Self::open_source(Source::local(path)?, &Overrides::default(), None, None)
    }

    pub(crate) fn open_source(
        source: Source,
        overrides: &Overrides,
        contract: Option<Contract>,
        calibration: Option<Calibration>,
    ) -> Result<Self, EngineError> {
        let adapter_config = source
            .is_adapter()
            .then(|| AdapterConfig::open(&source.path))
            .transpose()?;
        let base = match (&adapter_config, &overrides.base) {
            (Some(config), named) => source.base(config, named.as_deref(), overrides.fetch())?,
            (None, None) => source.clone(),
            (None, Some(_)) => {
                return Err(
                    FormatError::invalid(&source.path, "not an adapter; leave out --base").into(),
                );
            }
        };
        let mut checkpoint = if base.path.is_dir() {
            Checkpoint::open_folder(&base.path)
        } else {
            Checkpoint::open_gguf(&base.path)
        }?;
        let adapter = adapter_config
            .map(|config| Adapter::open(&source.path, config, &checkpoint))
            .transpose()?;
        if adapter
            .as_ref()
            .is_some_and(|adapter| adapter.pair(Adapter::HEAD).is_some())
        {
            checkpoint.untie_head();
        }
        let (tokenizer, chat) = open_tokenizer(&checkpoint, &base.path)?;

        let mut notices = Vec::new();
        let mut usual = Contract::open(Self::usual_contract(checkpoint.config().architecture))?;
        let chat_failure = (checkpoint.config().architecture == Architecture::Llama)
            .then(|| usual.adopt_chat_format(&chat));
        usual.keep_single_token_labels(&tokenizer);

        let mut score_confidence = ScoreConfidence::Top;
        let mut decision = match own_decision(&source, &base, &checkpoint, &usual)? {
            Some((decision, confidence)) => {
                score_confidence = confidence;
                decision
            }
            None => {
                let failure = chat_failure.flatten().filter(|_| contract.is_none());
                notices.extend(failure.map(|reason| {
                    format!("using ChatML, as the model's chat template failed: {reason}")
                }));
                DecisionFile::new(source.name.clone(), usual.clone())
            }
        };
        let release = source.release().unwrap_or_else(|error| {
            notices.push(format!("no self-checks are run: {error}"));
            None
        });
        let artifact = release.map(|release| release.artifact).unwrap_or_default();
        if !artifact.failures().is_empty() {
            notices.push(format!(
                "this artifact failed its gate: {}",
                artifact.failures().join("; ")
            ));
        }
        let self_checks = if contract.is_none() {
            artifact.self_checks
        } else {
            Vec::new()
        };
        let is_as_shipped = contract.is_none() && adapter.is_none() && base.path.is_dir();
        if let Some(mut contract) = contract {
            contract.keep_single_token_labels(&tokenizer);
            decision.contract = contract;
        }
        decision.contract.complete_from(&usual);
        let known_names = [
            Some(&base.name),
            Some(&decision.name),
            decision.made_from.get(BASE_MODEL),
        ];
        let fitted_on = calibration
            .as_ref()
            .and_then(|calibration| calibration.made_from.get(BASE_MODEL));
        if let Some(other) = fitted_on.filter(|name| !known_names.contains(&Some(name))) {
            notices.push(format!(
                "the calibration was fitted on {other}, and this model is {}",
                base.name
            ));
        }
        decision.calibration = calibration.or(decision.calibration);
        if !decision.contract.confirmed {
            let name = &decision.contract.name;
            notices.push(format!(
                "contract {name} is unconfirmed: it may differ from the prompt that H2O trained on"
            ));
        }

        let trained_for = checkpoint.config().max_position_embeddings;
        let own_context = trained_for.min(decision.contract.context.unwrap_or(usize::MAX));
        let profile = overrides
            .profile
            .resolve(&serving::own_settings(
                &checkpoint,
                &decision,
                score_confidence,
            ))
            .map_err(EngineError::Profile)?;
        let context = Some(profile.values.context)
            .filter(|&context| context > 0)
            .unwrap_or(own_context);
        if context > trained_for {
            notices.push(format!(
                "--context {context} is more than the {trained_for} positions that the model was made for"
            ));
        }
        let records_its_base = adapter.is_some() && source.path.join(DecisionFile::FILE).exists();
        let expected_weights = decision
            .made_from
            .get(WEIGHTS)
            .filter(|_| records_its_base && overrides.base.is_none());
        let mut prompter = Prompter::new(decision.contract.clone(), tokenizer, context)?;
        prompter.borrow_frame(&usual);
        let tower = vision::find(
            &checkpoint,
            adapter.as_ref(),
            overrides,
            &profile.values,
            &mut notices,
        )?;
        let sizing = tower
            .as_ref()
            .map(|tower| vision::sizing(tower, &decision.contract, &profile.values));
        prompter.set_sight(sizing.map_err(String::clone), profile.values.max_images);
        let rereader = (profile.values.reread_below > 0.0)
            .then(|| Rereader::new(profile.values.reread_layout, &prompter));
        let weights = if adapter.is_some() {
            source.path.join(Adapter::WEIGHTS)
        } else {
            checkpoint.files().swap_remove(0)
        };
        Ok(Self {
            expected_weights: expected_weights.cloned(),
            vision: tower.ok().filter(|_| prompter.sizing().is_ok()),
            rereader: rereader.transpose()?,
            modified: weights
                .metadata()
                .and_then(|file| file.modified())
                .unwrap_or(SystemTime::UNIX_EPOCH),
            origin: (source.clone(), overrides.clone()),
            prompter,
            profile,
            is_as_shipped,
            adapter: adapter.map(|adapter| (adapter, source.path)),
            converted: None,
            most_context: usize::MAX,
            pass_tokens: PASS_TOKENS,
            self_checks,
            score_confidence,
            base,
            checkpoint,
            decision,
            chat,
            notices,
        })
    }

    /// The model's calibration, or temperature 1 if it has none.
    pub fn calibration(&self) -> Calibration {
        self.decision.calibration.clone().unwrap_or_default()
    }

    /// The questions that it was trained on, if it says.
    pub fn trained_on(&self) -> Result<Option<TrainedOn>, FormatError> {
        let own = self
            .adapter
            .as_ref()
            .map_or(&self.base.path, |(_, folder)| folder);
        TrainedOn::in_folder(own)?.map_or_else(
            || TrainedOn::in_folder(&self.base.path),
            |own| Ok(Some(own)),
        )
    }

    /// Fails if the model's own files are inside `out`, where writing could replace them.
    pub fn check_outside(&self, out: &Path) -> Result<(), FormatError> {
        let Ok(folder) = out.canonicalize() else {
            return Ok(());
        };
        let mut inputs =
            std::iter::once(&self.base.path).chain(self.adapter.as_ref().map(|(_, folder)| folder));
        match inputs.find(|input| {
            input
                .canonicalize()
                .is_ok_and(|input| input.starts_with(&folder))
        }) {
            Some(input) => Err(FormatError::invalid(
                out,
                format!(
                    "it holds the model {}; choose another --out",
                    input.display()
                ),
            )),
            None => Ok(()),
        }
    }

    /// Hashes the weights, which reads all of them, and the contract. Fails if an adapter's base has changed.
    pub fn made_from(&self) -> Result<MadeFrom, FormatError> {
        let weights = sha256_files(&self.checkpoint.files())?;
        if self
            .expected_weights
            .as_ref()
            .is_some_and(|expected| *expected != weights)
        {
            let reason = "these are not the weights that the adapter was trained on; to use them anyway, name them with --base";
            return Err(FormatError::invalid(&self.base.path, reason));
        }
        let mut made_from = MadeFrom::from([
            (WEIGHTS.into(), weights),
            ("contract_sha256".into(), self.decision.contract.sha256()),
            (BASE_MODEL.into(), self.base.name.clone()),
        ]);
        made_from.extend(
            self.base
                .revision
                .clone()
                .map(|revision| ("base_revision".into(), revision)),
        );
        made_from.extend(
            self.converted
                .as_ref()
                .map(|(precision, _)| ("weights_format".into(), precision.to_string())),
        );
        if let Some((_, folder)) = &self.adapter {
            made_from.insert(
                "adapter_sha256".into(),
                sha256_files(&[folder.join(Adapter::WEIGHTS)])?,
            );
        }
        Ok(made_from)
    }
}

fn open_tokenizer(
    checkpoint: &Checkpoint,
    path: &Path,
) -> Result<(Tokenizer, ChatSettings), EngineError> {
    let (tokenizer, chat, file) = match checkpoint.origin() {
        Origin::Gguf { metadata, .. } => {
            let (vocabulary, chat) = gguf_keys::read_tokenizer(metadata)
                .map_err(|reason| FormatError::invalid(path, reason))?;
            (
                Tokenizer::from_vocabulary(&vocabulary),
                chat,
                path.to_owned(),
            )
        }
        _ => {
            let file = path.join("tokenizer.json");
            (
                Tokenizer::from_json(&text::read(&file)?),
                ChatSettings::open(path)?,
                file,
            )
        }
    };
    let tokenizer = tokenizer.map_err(|error| FormatError::invalid(&file, error))?;
    let (ids, rows) = (tokenizer.id_count(), checkpoint.config().vocab_size);
    if ids > rows {
        let reason = format!(
            "it has {ids} tokens and the embedding only {rows}; use the model's own tokenizer"
        );
        return Err(FormatError::invalid(&file, ContractError::Tokenizer(reason)).into());
    }
    Ok((tokenizer, chat))
}

/// The contract and calibration that come with the model. An adapter's own win over its base's.
fn own_decision(
    source: &Source,
    base: &Source,
    checkpoint: &Checkpoint,
    usual: &Contract,
) -> Result<Option<(DecisionFile, ScoreConfidence)>, FormatError> {
    for folder in [&source.path, &base.path] {
        if folder.join(DecisionFile::FILE).exists() {
            return Ok(Some((
                DecisionFile::open(&folder.join(DecisionFile::FILE))?,
                ScoreConfidence::Top,
            )));
        }
        if folder.join(ServeConfig::FILE).exists() {
            return Ok(Some((
                ServeConfig::open(folder, usual.clone())?,
                ScoreConfidence::Top,
            )));
        }
    }
    let Origin::Gguf { path, metadata } = checkpoint.origin() else {
        return Ok(None);
    };
    let decision =
        gguf_keys::read_decision(metadata, checkpoint.config().architecture, &source.name)
            .map_err(|reason| FormatError::invalid(path, reason))?;
    decision
        .iter()
        .try_for_each(|decision| decision.validate(path))?;
    Ok(decision.map(|decision| (decision, ScoreConfidence::Spread)))
}
