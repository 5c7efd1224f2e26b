//! Reads and writes two groups of GGUF metadata keys: the tokenizer's, and the *decision keys*
//! (prompt template, labels and temperatures) from which llama-server answers `/v1/systemone`.
//! Whatever the decision keys cannot express goes into Fulmen's own keys beside them.

use fulmen_decision::{
    Calibration, ChatSettings, Contract, DecisionFile, QuestionType, TemperatureBand, Temperatures,
    TokenKind, Vocabulary, WordSplit,
};
use fulmen_formats::gguf::Metadata;
use fulmen_formats::{FormatError, MetadataKeyError};
use fulmen_models::Architecture;
use serde_json::json;

use crate::fulmen_keys::{CalibrationKey, ContractKey, FulmenKey, QuestionsKey};

/// The id by which the machine that trained the model finds its training questions.
pub const TRAINING_ID_KEY: &str = "fulmen.training_id";
/// The only value of `<architecture>.decision.type` that Fulmen serves.
const DECISION_TYPE: &str = "h2o-lightning";
const ADD_BOS_KEY: &str = "tokenizer.ggml.add_bos_token";
const TEMPLATE_KEY: &str = "tokenizer.chat_template.systemone";
/// Version 1 of Fulmen's keys, which is only read. It holds the contract's rules for images, boxes
/// and reasoning as the JSON array `[images, boxes, reasoning]`.
const CONTRACT_TABLES_KEY: &str = "fulmen.contract_tables";
/// llama-server's name for each of [`TemperatureBand::RANGES`]. A band is a range of numbers of
/// options that has its own temperature.
const BAND_NAMES: [&str; 4] = ["2", "3_5", "6_10", "11"];
/// The values of `tokenizer.ggml.token_type`. Type 2 is the unknown token, which llama.cpp matches
/// whole like a control token. That entry comes last so that control tokens are written as type 3.
const TOKEN_TYPES: [(TokenKind, usize); 6] = [
    (TokenKind::Normal, 1),
    (TokenKind::Control, 3),
    (TokenKind::UserDefined, 4),
    (TokenKind::Unused, 5),
    (TokenKind::Byte, 6),
    (TokenKind::Control, 2),
];

/// Why a GGUF file's tokenizer or decision keys cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum GgufKeyError {
    /// A key is missing, or its value has the wrong type.
    #[error("{0}")]
    Lookup(#[from] MetadataKeyError),
    #[error(
        "tokenizer.ggml.pre is {0:?}, which is not supported; load the model's safetensors instead"
    )]
    UnknownPreTokenizer(String),
    #[error("the tokenizer is of type {0:?}, not BPE; load the model's safetensors instead")]
    NotBpe(String),
    #[error("tokenizer.ggml.token_type must have one entry for each token")]
    TokenTypeCount,
    #[error("{key} is {found:?}; Fulmen serves {}", DECISION_TYPE)]
    OtherDecisionType { key: String, found: String },
    #[error(
        "{key} is set, and Fulmen does not apply score biases; serve this file with llama-server"
    )]
    ScoreBias { key: String },
    #[error("key {key}: {cause}")]
    NotJson {
        key: &'static str,
        cause: serde_json::Error,
    },
    /// The inner message starts with the key's name.
    #[error("key {0}")]
    InvalidFulmenKey(Box<FormatError>),
    #[error(
        "llama-server has no band for {options:?} options; use one of {:?}",
        TemperatureBand::RANGES
    )]
    UnsupportedBand { options: [usize; 2] },
}

fn token_kind(gguf_type: usize) -> TokenKind {
    let entry = TOKEN_TYPES.iter().find(|(_, known)| *known == gguf_type);
    entry.map_or(TokenKind::Normal, |(kind, _)| *kind)
}

fn gguf_token_type(kind: TokenKind) -> i32 {
    let entry = TOKEN_TYPES.iter().find(|(known, _)| *known == kind);
    let (_, gguf_type) = entry.expect("every kind is listed");
    *gguf_type as i32
}

fn special_token_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

/// Reads the rule by which text is split before BPE is applied.
fn read_pre_tokenizer(metadata: &Metadata) -> Result<WordSplit, GgufKeyError> {
    let model: String = metadata.get("tokenizer.ggml.model")?;
    match model.as_str() {
        "gemma4" => Ok(WordSplit::Gemma4),
        "gpt2" => {
            let name: String = metadata.get("tokenizer.ggml.pre")?;
            match serde_json::from_value::<WordSplit>(json!(name)) {
                Ok(split) if split.is_byte_level() => Ok(split),
                _ => Err(GgufKeyError::UnknownPreTokenizer(name)),
            }
        }
        _ => Err(GgufKeyError::NotBpe(model)),
    }
}

/// Reads the vocabulary, and the chat template with its special tokens.
pub(crate) fn read_tokenizer(
    metadata: &Metadata,
) -> Result<(Vocabulary, ChatSettings), GgufKeyError> {
    let split = read_pre_tokenizer(metadata)?;
    let texts: Vec<String> = metadata.get("tokenizer.ggml.tokens")?;
    let special_token = |role: &str| -> Result<Option<String>, GgufKeyError> {
        let id: Option<usize> = metadata.optional(&special_token_key(role))?;
        Ok(id.and_then(|id| texts.get(id).cloned()))
    };
    // llama.cpp's own rule: Gemma 4 always has a BOS token, and Llama 3 has one by default.
    let adds_bos: Option<bool> = metadata.optional(ADD_BOS_KEY)?;
    let adds_bos = split == WordSplit::Gemma4 || adds_bos.unwrap_or(split == WordSplit::Llama3);
    let chat = ChatSettings {
        added_bos: special_token("bos")?.filter(|_| adds_bos),
        template: metadata.optional("tokenizer.chat_template")?,
        bos_token: special_token("bos")?,
        eos_token: special_token("eos")?,
        pad_token: special_token("padding")?,
        unk_token: special_token("unknown")?,
    };

    let types: Vec<usize> = metadata.get("tokenizer.ggml.token_type")?;
    if types.len() != texts.len() {
        return Err(GgufKeyError::TokenTypeCount);
    }
    let merges = metadata.get("tokenizer.ggml.merges")?;
    let nfc: Option<bool> = metadata.optional("tokenizer.ggml.normalizer.nfc")?;
    let vocabulary = Vocabulary {
        tokens: texts
            .into_iter()
            .zip(types.into_iter().map(token_kind))
            .collect(),
        merges,
        split,
        // Older converters leave the key out, and Qwen's tokenizers all normalize.
        nfc: nfc.unwrap_or(matches!(split, WordSplit::Qwen2 | WordSplit::Qwen35)),
    };
    Ok((vocabulary, chat))
}

/// Adds the tokenizer's keys.
pub fn write_tokenizer(metadata: &mut Metadata, vocabulary: Vocabulary, chat: &ChatSettings) {
    let Vocabulary {
        tokens,
        merges,
        split,
        nfc,
    } = vocabulary;
    if split == WordSplit::Gemma4 {
        metadata.set("tokenizer.ggml.model", "gemma4");
        metadata.set("tokenizer.ggml.add_space_prefix", false);
    } else {
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set(
            "tokenizer.ggml.pre",
            json!(split).as_str().expect("a split is a name"),
        );
        metadata.set("tokenizer.ggml.normalizer.nfc", nfc);
    }
    let adds_bos = split == WordSplit::Gemma4 || chat.added_bos.is_some();
    metadata.set(ADD_BOS_KEY, adds_bos);
    let bos_token = chat.added_bos.clone().or(chat.bos_token.clone());
    let special_tokens = [
        ("bos", &bos_token),
        ("eos", &chat.eos_token),
        ("padding", &chat.pad_token),
        ("unknown", &chat.unk_token),
    ];
    for (role, special_text) in special_tokens {
        if let Some(special_text) = special_text
            && let Some(id) = tokens.iter().position(|(text, _)| text == special_text)
        {
            metadata.set(special_token_key(role), id);
        }
    }
    let (texts, types): (Vec<_>, Vec<_>) = tokens
        .into_iter()
        .map(|(text, kind)| (text, gguf_token_type(kind)))
        .unzip();
    metadata.set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", merges);
    if let Some(template) = &chat.template {
        metadata.set("tokenizer.chat_template", template.as_str());
    }
}

/// How a model is prompted, and how its logits become answers.
pub(crate) struct DecisionSetup {
    pub decision: DecisionFile,
    /// Whether the model has llama-server's formula for a score's confidence, and its way of
    /// shortening long records.
    pub llama_server_defaults: bool,
}

/// Reads the contract and calibration, or returns `None` for a file without decision keys.
/// `default_name` is used if the file has no `general.name`.
///
/// A file without Fulmen's own keys is read as llama-server would read it, and with
/// `as_llama_server` so is any other.
pub(crate) fn read_decision(
    metadata: &Metadata,
    architecture: Architecture,
    default_name: &str,
    as_llama_server: bool,
) -> Result<Option<DecisionSetup>, GgufKeyError> {
    let prefix = decision_prefix(architecture.gguf_name());
    let type_key = format!("{prefix}.type");
    let Some(decision_type) = metadata.optional::<String>(&type_key)? else {
        return Ok(None);
    };
    if decision_type != DECISION_TYPE {
        return Err(GgufKeyError::OtherDecisionType {
            key: type_key,
            found: decision_type,
        });
    }
    let score_bias_prefix = format!("{prefix}.score_bias.");
    if let Some(key) = metadata
        .0
        .keys()
        .find(|key| key.starts_with(&score_bias_prefix))
    {
        return Err(GgufKeyError::ScoreBias { key: key.clone() });
    }

    let template = metadata.get(TEMPLATE_KEY)?;
    let labels = metadata.get(&format!("{prefix}.labels"))?;
    let mut contract = Contract::from_systemone(template, labels);
    if let Some(tables) = metadata.optional::<String>(CONTRACT_TABLES_KEY)? {
        (contract.images, contract.boxes, contract.reasoning) = serde_json::from_str(&tables)
            .map_err(|cause| GgufKeyError::NotJson {
                key: CONTRACT_TABLES_KEY,
                cause,
            })?;
    }
    let name: Option<String> = metadata.optional("general.name")?;
    let mut decision = DecisionFile::new(name.unwrap_or_else(|| default_name.to_owned()), contract);
    decision.calibration = if as_llama_server {
        read_temperatures(metadata, &prefix)?
    } else {
        read_calibration(metadata, &prefix)?
    };

    if let Some(own) = QuestionsKey::read(metadata)? {
        decision.questions = own.questions;
        decision.columns = own.columns;
    }

    let mut llama_server_defaults = true;
    match ContractKey::read(metadata)? {
        // The decision keys say nothing about images, boxes and reasoning.
        Some(own) if as_llama_server => decision.contract.complete_from(&own.contract),
        Some(own) => {
            decision.contract = own.contract;
            decision.attention_mode = own.attention_mode;
            decision.profile = own.profile;
            llama_server_defaults = own.llama_server_defaults;
        }
        None => {}
    }
    Ok(Some(DecisionSetup {
        decision,
        llama_server_defaults,
    }))
}

/// Adds the keys that make llama-server answer `/v1/systemone`, and Fulmen's own keys.
/// `llama_server_defaults` is that of the source's [`ServingConfig`](crate::ServingConfig).
pub fn write_decision(
    metadata: &mut Metadata,
    architecture: Architecture,
    decision: &DecisionFile,
    llama_server_defaults: bool,
) -> Result<(), GgufKeyError> {
    let prefix = decision_prefix(architecture.gguf_name());
    let contract = &decision.contract;
    let bos_token = architecture.decision_defaults().template_bos;
    metadata.set(format!("{prefix}.type"), DECISION_TYPE);
    metadata.set(
        format!("{prefix}.labels"),
        contract.label_texts().collect::<Vec<_>>(),
    );
    metadata.set(TEMPLATE_KEY, contract.standalone_template(bos_token));
    metadata.set("tokenizer.chat_templates", vec!["systemone"]);
    let contract_key = ContractKey {
        contract: contract.clone(),
        attention_mode: decision.attention_mode,
        profile: decision.profile.clone(),
        llama_server_defaults,
    };
    contract_key.write(metadata);
    if !decision.questions.is_empty() || !decision.columns.is_empty() {
        let questions = decision.questions.clone();
        let columns = decision.columns.clone();
        QuestionsKey { questions, columns }.write(metadata);
    }
    // An uncalibrated model gets no temperature keys. Every temperature is then 1, and a reader can
    // still tell that the model is not calibrated.
    if let Some(calibration) = &decision.calibration {
        write_calibration(metadata, &prefix, calibration)?;
    }
    Ok(())
}

/// What the decision keys of a file start with, given its `general.architecture`.
pub fn decision_prefix(architecture: &str) -> String {
    format!("{architecture}.decision")
}

fn temperature_key(prefix: &str, name: &str) -> String {
    format!("{prefix}.temperature.{name}")
}

/// Reads the whole calibration, or returns `None` if the file has none.
pub fn read_calibration(
    metadata: &Metadata,
    prefix: &str,
) -> Result<Option<Calibration>, GgufKeyError> {
    let for_llama_server = read_temperatures(metadata, prefix)?;
    let Some(own) = CalibrationKey::read(metadata)? else {
        return Ok(for_llama_server);
    };
    let mut calibration = for_llama_server.unwrap_or_default();
    calibration.causal.noul_floor = own.noul_floor;
    calibration.causal.questions = own.questions;
    calibration.causal.thresholds = own.thresholds;
    calibration.bidirectional = own.bidirectional;
    Ok(Some(calibration))
}

/// Sets the keys that hold a calibration's values, and changes no other key.
pub fn write_calibration(
    metadata: &mut Metadata,
    prefix: &str,
    calibration: &Calibration,
) -> Result<(), GgufKeyError> {
    write_temperatures(metadata, prefix, &calibration.causal)?;
    // A file that Fulmen exported must take a calibration whole, as a folder of its release does.
    if calibration.causal.image.is_none() && metadata.0.contains_key(ContractKey::KEY) {
        metadata.0.shift_remove(&temperature_key(prefix, "image"));
    }
    match CalibrationKey::of(calibration) {
        Some(own) => own.write(metadata),
        None => {
            metadata.0.shift_remove(CalibrationKey::KEY);
        }
    }
    Ok(())
}

/// Reads the temperatures that llama-server applies, or returns `None` if the file has none. They
/// are for causal attention only.
fn read_temperatures(
    metadata: &Metadata,
    prefix: &str,
) -> Result<Option<Calibration>, GgufKeyError> {
    let any_temperature = temperature_key(prefix, "");
    if !metadata
        .0
        .keys()
        .any(|key| key.starts_with(&any_temperature))
    {
        return Ok(None);
    }
    let read = |name: &str| {
        metadata
            .optional::<f64>(&temperature_key(prefix, name))
            .map_err(GgufKeyError::Lookup)
    };
    let mut causal = Temperatures {
        image: read("image")?,
        ..Default::default()
    };
    for kind in QuestionType::ALL {
        causal.set(kind, read(kind.name())?.unwrap_or(1.0));
        for (band_name, options) in BAND_NAMES.into_iter().zip(TemperatureBand::RANGES) {
            if let Some(temperature) = read(&format!("{kind}.{band_name}"))? {
                causal.bands.push(TemperatureBand {
                    kind,
                    options,
                    temperature,
                });
            }
        }
    }
    Ok(Some(Calibration {
        causal,
        ..Default::default()
    }))
}

/// Sets the temperature keys. The keys of bands that `temperatures` lacks are removed, because they
/// would take precedence over the new temperature of their question type.
fn write_temperatures(
    metadata: &mut Metadata,
    prefix: &str,
    temperatures: &Temperatures,
) -> Result<(), GgufKeyError> {
    let mut by_name = temperatures.by_type();
    if let Some(temperature) = temperatures.image {
        by_name.insert("image".into(), temperature);
    }
    for band in &temperatures.bands {
        let Some(index) = TemperatureBand::RANGES
            .iter()
            .position(|range| *range == band.options)
        else {
            return Err(GgufKeyError::UnsupportedBand {
                options: band.options,
            });
        };
        // Of two bands with the same range, the first counts.
        let name = format!("{}.{}", band.kind, BAND_NAMES[index]);
        by_name.entry(name).or_insert(band.temperature);
    }

    for kind in QuestionType::ALL {
        for band_name in BAND_NAMES {
            let name = format!("{kind}.{band_name}");
            if !by_name.contains_key(&name) {
                metadata.0.shift_remove(&temperature_key(prefix, &name));
            }
        }
    }
    for (name, temperature) in by_name {
        metadata.set(temperature_key(prefix, &name), temperature as f32);
    }
    Ok(())
}
