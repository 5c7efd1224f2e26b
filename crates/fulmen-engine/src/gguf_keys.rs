//! The GGUF keys for a tokenizer and for llama-server's decision route, read and written side by side.

use fulmen_decision::{
    Band, Calibration, ChatSettings, Contract, DecisionFile, QuestionType, Split, Temperatures,
    TokenKind, Vocabulary,
};
use fulmen_formats::gguf::Metadata;
use fulmen_models::Architecture;
use serde_json::json;

const DECISION_TYPE: &str = "h2o-lightning";
const TEMPLATE: &str = "tokenizer.chat_template.systemone";
/// The contract's tables for images, boxes and reasoning, as JSON. llama-server has no keys for them.
const TABLES: &str = "fulmen.contract_tables";
/// llama-server's name for each of [`Band::RANGES`].
const BUCKETS: [&str; 4] = ["2", "3_5", "6_10", "11"];
/// Type 2 is the unknown token, which llama.cpp matches whole like a control token.
const TOKEN_TYPES: [(TokenKind, usize); 6] = [
    (TokenKind::Normal, 1),
    (TokenKind::Control, 3),
    (TokenKind::UserDefined, 4),
    (TokenKind::Unused, 5),
    (TokenKind::Byte, 6),
    (TokenKind::Control, 2),
];

pub(crate) fn read_tokenizer(metadata: &Metadata) -> Result<(Vocabulary, ChatSettings), String> {
    let split = match metadata.get::<String>("tokenizer.ggml.model")?.as_str() {
        "gemma4" => Split::Gemma4,
        "gpt2" => serde_json::from_value(json!(metadata.get::<String>("tokenizer.ggml.pre")?))
            .map_err(|error| {
                format!("tokenizer.ggml.pre: {error}; load the model's safetensors instead")
            })?,
        other => {
            return Err(format!(
                "the tokenizer is of type {other:?}, not BPE; load the model's safetensors instead"
            ));
        }
    };
    let spellings: Vec<String> = metadata.get("tokenizer.ggml.tokens")?;
    let named = |role: &str| {
        let id: Option<usize> = metadata.optional(&format!("tokenizer.ggml.{role}_token_id"))?;
        Ok::<_, String>(id.and_then(|id| spellings.get(id).cloned()))
    };
    let chat = ChatSettings {
        template: metadata.optional("tokenizer.chat_template")?,
        bos_token: named("bos")?,
        eos_token: named("eos")?,
        pad_token: named("padding")?,
        unk_token: named("unknown")?,
    };
    let types: Vec<usize> = metadata.get("tokenizer.ggml.token_type")?;
    if types.len() != spellings.len() {
        return Err("tokenizer.ggml.token_type must have one entry for each token".into());
    }
    let kind = |id| {
        TOKEN_TYPES
            .iter()
            .find(|(_, known)| *known == id)
            .map_or(TokenKind::Normal, |(kind, _)| *kind)
    };
    let vocabulary = Vocabulary {
        tokens: spellings
            .into_iter()
            .zip(types.into_iter().map(kind))
            .collect(),
        merges: metadata.get("tokenizer.ggml.merges")?,
        split,
        // Older converters leave the key out, and Qwen's tokenizers all normalize.
        nfc: metadata
            .optional("tokenizer.ggml.normalizer.nfc")?
            .unwrap_or(matches!(split, Split::Qwen2 | Split::Qwen35)),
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
    if split == Split::Gemma4 {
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
    metadata.set(
        "tokenizer.ggml.add_bos_token",
        matches!(split, Split::Gemma4 | Split::Llama3),
    );
    let roles = [
        ("bos", &chat.bos_token),
        ("eos", &chat.eos_token),
        ("padding", &chat.pad_token),
        ("unknown", &chat.unk_token),
    ];
    for (role, spelling) in roles {
        if let Some(id) = tokens
            .iter()
            .position(|(token, _)| Some(token) == spelling.as_ref())
        {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    let type_of = |kind| {
        TOKEN_TYPES
            .iter()
            .find(|(known, _)| *known == kind)
            .expect("every kind is listed")
            .1 as i32
    };
    let (spellings, types): (Vec<_>, Vec<_>) = tokens
        .into_iter()
        .map(|(token, kind)| (token, type_of(kind)))
        .unzip();
    metadata.set("tokenizer.ggml.tokens", spellings);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", merges);
    if let Some(template) = &chat.template {
        metadata.set("tokenizer.chat_template", template.as_str());
    }
}

/// The model as llama-server would serve it, or `None` for a file without decision keys.
pub(crate) fn read_decision(
    metadata: &Metadata,
    architecture: Architecture,
    name: &str,
) -> Result<Option<DecisionFile>, String> {
    let prefix = decision_prefix(architecture.gguf_name());
    match metadata.optional::<String>(&format!("{prefix}.type"))? {
        None => return Ok(None),
        Some(kind) if kind != DECISION_TYPE => {
            return Err(format!(
                "{prefix}.type is {kind:?}; Fulmen serves {DECISION_TYPE}"
            ));
        }
        Some(_) => {}
    }
    if let Some(key) = metadata
        .0
        .keys()
        .find(|key| key.starts_with(&format!("{prefix}.score_bias.")))
    {
        return Err(format!(
            "{key} is set, and Fulmen does not apply score biases; serve this file with llama-server"
        ));
    }
    let mut contract = Contract::from_systemone(
        metadata.get(TEMPLATE)?,
        metadata.get(&format!("{prefix}.labels"))?,
    );
    if let Some(tables) = metadata.optional::<String>(TABLES)? {
        (contract.images, contract.boxes, contract.reasoning) =
            serde_json::from_str(&tables).map_err(|error| format!("key {TABLES}: {error}"))?;
    }
    Ok(Some(DecisionFile {
        calibration: read_temperatures(metadata, &prefix)?,
        ..DecisionFile::new(
            metadata.optional("general.name")?.unwrap_or(name.into()),
            contract,
        )
    }))
}

/// Adds the keys that make llama-server answer `/v1/systemone`.
pub fn write_decision(
    metadata: &mut Metadata,
    architecture: Architecture,
    decision: &DecisionFile,
) -> Result<(), String> {
    let prefix = decision_prefix(architecture.gguf_name());
    metadata.set(format!("{prefix}.type"), DECISION_TYPE);
    metadata.set(
        format!("{prefix}.labels"),
        decision.contract.label_texts().collect::<Vec<_>>(),
    );
    metadata.set(
        TEMPLATE,
        decision
            .contract
            .standalone_template((architecture == Architecture::Gemma4).then_some("<bos>")),
    );
    metadata.set("tokenizer.chat_templates", vec!["systemone"]);
    let Contract {
        images,
        boxes,
        reasoning,
        ..
    } = &decision.contract;
    metadata.set(TABLES, json!((images, boxes, reasoning)).to_string());
    // Without these keys every temperature is 1, and the file still says that it is not calibrated.
    decision
        .calibration
        .iter()
        .try_for_each(|calibration| write_temperatures(metadata, &prefix, &calibration.causal))
}

/// What the decision keys of a file start with, given its `general.architecture`.
pub fn decision_prefix(architecture: &str) -> String {
    format!("{architecture}.decision")
}

/// The one-way temperatures, or `None` if no key has one.
pub fn read_temperatures(metadata: &Metadata, prefix: &str) -> Result<Option<Calibration>, String> {
    let temperature =
        |name: &str| metadata.optional::<f64>(&format!("{prefix}.temperature.{name}"));
    let mut causal = Temperatures {
        image: temperature("image")?,
        ..Default::default()
    };
    for kind in QuestionType::ALL {
        causal.set(kind, temperature(kind.name())?.unwrap_or(1.0));
        for (bucket, options) in BUCKETS.into_iter().zip(Band::RANGES) {
            causal.bands.extend(
                temperature(&format!("{kind}.{bucket}"))?.map(|temperature| Band {
                    kind,
                    options,
                    temperature,
                }),
            );
        }
    }
    let is_calibrated = metadata
        .0
        .keys()
        .any(|key| key.starts_with(&format!("{prefix}.temperature.")));
    Ok(is_calibrated.then(|| Calibration {
        causal,
        ..Default::default()
    }))
}

/// Sets the temperatures, and removes the keys of other bands, which would win over them.
pub fn write_temperatures(
    metadata: &mut Metadata,
    prefix: &str,
    temperatures: &Temperatures,
) -> Result<(), String> {
    let mut wanted = temperatures.by_type();
    wanted.extend(
        temperatures
            .image
            .map(|temperature| ("image".into(), temperature)),
    );
    // Of two bands with one range, the first counts.
    for Band {
        kind,
        options,
        temperature,
    } in &temperatures.bands
    {
        let bucket = Band::RANGES
            .iter()
            .position(|range| range == options)
            .ok_or_else(|| {
                format!(
                    "llama-server has no band for {options:?} options; use one of {:?}",
                    Band::RANGES
                )
            })?;
        wanted
            .entry(format!("{kind}.{}", BUCKETS[bucket]))
            .or_insert(*temperature);
    }
    for band in QuestionType::ALL
        .into_iter()
        .flat_map(|kind| BUCKETS.map(|bucket| format!("{kind}.{bucket}")))
        .filter(|band| !wanted.contains_key(band))
    {
        metadata
            .0
            .shift_remove(&format!("{prefix}.temperature.{band}"));
    }
    wanted.into_iter().for_each(|(name, temperature)| {
        metadata.set(format!("{prefix}.temperature.{name}"), temperature as f32)
    });
    Ok(())
}
