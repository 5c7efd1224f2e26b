//! Reads what a model ships beside its weights: the tokenizer, contract, calibration and settings.
//!
//! `decision.json` is the file in which a model's folder keeps its contract and calibration. H2O's
//! folders have `serve_config.json` instead. *Decision keys* are the GGUF metadata (prompt
//! template, label tokens and temperatures) from which llama-server answers `/v1/systemone`.

use std::path::Path;

use fulmen_data::TrainingRecord;
use fulmen_decision::{
    AttentionMode, ChatSettings, Contract, ContractError, DecisionFile, ProfileChoice, ProfileKeys,
    ScoreConfidence, ServeConfig, Tokenizer, UnusableTokenizer,
};
use fulmen_formats::gguf::Metadata;
use fulmen_formats::text;
use fulmen_models::{Architecture, Checkpoint, CheckpointOrigin};
use serde_json::json;

use crate::error::LoadError;
use crate::gguf_keys::{self, DecisionSetup};
use crate::notice::ModelNotice;
use crate::source::ModelSource;

/// llama-server cuts a record with more tokens than this down to its head and tail.
pub const LLAMA_SERVER_RECORD_TOKENS: usize = 32_000;
/// The settings that decide which requests are short enough for bidirectional attention.
const ROUTING_KEYS: [&str; 2] = ["two_way_window", "max_total_tokens"];

impl DecisionSetup {
    /// The formula for a score's confidence, unless the user chooses one.
    pub(super) fn score_confidence(&self) -> ScoreConfidence {
        if self.llama_server_defaults {
            ScoreConfidence::Spread
        } else {
            ScoreConfidence::Top
        }
    }
}

/// Opens the tokenizer of the checkpoint at `path`, and checks that it fits the embedding.
pub(super) fn open_tokenizer(
    checkpoint: &Checkpoint,
    path: &Path,
) -> Result<(Tokenizer, ChatSettings), LoadError> {
    let file;
    let tokenizer;
    let chat;
    if let CheckpointOrigin::Gguf { metadata, .. } = checkpoint.origin() {
        file = path.to_owned();
        let (vocabulary, gguf_chat) = gguf_keys::read_tokenizer(metadata)
            .map_err(|cause| LoadError::gguf_keys(path, cause))?;
        tokenizer = Tokenizer::from_vocabulary(&vocabulary)
            .map_err(|error| LoadError::tokenizer(&file, error))?;
        chat = gguf_chat;
    } else {
        file = path.join(Tokenizer::FILE);
        tokenizer = read_tokenizer_file(&file)?;
        chat = ChatSettings::open(path, &tokenizer)?;
    }

    let token_count = tokenizer.id_count();
    let embedding_rows = checkpoint.config().vocab_size;
    if token_count > embedding_rows {
        let reason = UnusableTokenizer::LargerThanEmbedding {
            tokens: token_count,
            rows: embedding_rows,
        };
        return Err(LoadError::tokenizer(
            &file,
            ContractError::Tokenizer(reason),
        ));
    }
    Ok((tokenizer, chat))
}

pub(super) fn read_tokenizer_file(file: &Path) -> Result<Tokenizer, LoadError> {
    Tokenizer::from_json(&text::read(file)?).map_err(|error| LoadError::tokenizer(file, error))
}

/// Reads the contract and calibration that come with the model, if it has any.
///
/// The first of these wins: the adapter's folder, the base model's folder, the GGUF file's keys.
/// With `as_llama_server`, only the keys that llama-server reads count, and they must exist.
pub(super) fn read_decision(
    source: &ModelSource,
    base: &ModelSource,
    checkpoint: &Checkpoint,
    default_contract: &Contract,
    as_llama_server: bool,
    notices: &mut Vec<ModelNotice>,
) -> Result<Option<DecisionSetup>, LoadError> {
    if !as_llama_server
        && let Some(decision) = read_folder_decision(source, base, default_contract, notices)?
    {
        return Ok(Some(DecisionSetup {
            decision,
            llama_server_defaults: false,
        }));
    }
    let mut setup = None;
    if let CheckpointOrigin::Gguf { path, metadata, .. } = checkpoint.origin() {
        let architecture = checkpoint.config().architecture;
        setup = read_gguf_decision(path, metadata, architecture, &source.name, as_llama_server)?;
    }
    if as_llama_server && (setup.is_none() || source.is_adapter()) {
        return Err(LoadError::NotForLlamaServer {
            model: source.path.clone(),
        });
    }
    Ok(setup)
}

/// Reads `decision.json` or `serve_config.json` from the adapter's folder, or else from the base
/// model's.
fn read_folder_decision(
    source: &ModelSource,
    base: &ModelSource,
    default_contract: &Contract,
    notices: &mut Vec<ModelNotice>,
) -> Result<Option<DecisionFile>, LoadError> {
    for folder in [&source.path, &base.path] {
        let decision_file = folder.join(DecisionFile::FILE);
        if decision_file.exists() {
            return Ok(Some(DecisionFile::open(&decision_file)?));
        }
        if folder.join(ServeConfig::FILE).exists() {
            let decision = ServeConfig::open(folder, default_contract.clone())?;
            notices.extend(unused_key_notices(folder, default_contract)?);
            return Ok(Some(decision));
        }
    }
    Ok(None)
}

/// A notice for each of H2O's configs in `folder` that has keys which Fulmen does not use.
fn unused_key_notices(folder: &Path, contract: &Contract) -> Result<Vec<ModelNotice>, LoadError> {
    let mut notices = Vec::new();
    for name in [ServeConfig::FILE, ServeConfig::TWO_WAY_FILE] {
        let file = folder.join(name);
        if !file.exists() {
            continue;
        }
        let names = ServeConfig::unused_keys(&file, contract)?;
        if !names.is_empty() {
            notices.push(ModelNotice::UnusedServeConfigKeys { file, names });
        }
    }
    Ok(notices)
}

/// Reads and validates the decision keys in `metadata`, which is that of the GGUF file at `path`.
fn read_gguf_decision(
    path: &Path,
    metadata: &Metadata,
    architecture: Architecture,
    default_name: &str,
    as_llama_server: bool,
) -> Result<Option<DecisionSetup>, LoadError> {
    let setup = gguf_keys::read_decision(metadata, architecture, default_name, as_llama_server)
        .map_err(|cause| LoadError::gguf_keys(path, cause))?;
    if let Some(setup) = &setup {
        setup.decision.validate(path)?;
    }
    Ok(setup)
}

/// Takes the id of the model's training record from a GGUF file, unless `decision` has its own.
pub(super) fn read_training_id(checkpoint: &Checkpoint, decision: &mut DecisionFile) {
    if let CheckpointOrigin::Gguf { metadata, .. } = checkpoint.origin()
        && let Ok(Some(id)) = metadata.optional::<String>(gguf_keys::TRAINING_ID_KEY)
    {
        let made_from = &mut decision.made_from;
        made_from.entry(TrainingRecord::KEY.into()).or_insert(id);
    }
}

/// The serving settings that come with a model, before the user's are applied. A model that brings
/// no settings reads every record whole.
pub(super) fn profile_keys(
    checkpoint: &Checkpoint,
    decision: &DecisionFile,
    llama_server_defaults: bool,
) -> ProfileKeys {
    let config = checkpoint.config();

    // Gemma 4 takes the limits in `ROUTING_KEYS` from the `one-way` profile. Other architectures
    // start with no settings.
    let one_way = ProfileChoice::named("one-way").expect("it is built in");
    let mut keys = one_way.keys().clone();
    keys.retain(|key, _| {
        config.architecture.decision_defaults().uses_one_way_routing
            && ROUTING_KEYS.contains(&key.as_str())
    });

    if llama_server_defaults && config.max_position_embeddings > LLAMA_SERVER_RECORD_TOKENS {
        // `headtail` keeps a long record's start and end. "State" is the API's name for the record.
        keys.insert("selector".into(), json!("headtail"));
        keys.insert("max_state_tokens".into(), json!(LLAMA_SERVER_RECORD_TOKENS));
    }
    if decision.attention_mode == AttentionMode::Bidirectional {
        keys.insert("attention_mode".into(), json!(decision.attention_mode));
    }
    keys.extend(decision.profile.clone());
    keys
}
