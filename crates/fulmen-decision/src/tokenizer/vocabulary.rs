//! A tokenizer as the flat lists that GGUF stores.

use serde_json::{Map, Value, json};

use super::{Split, Tokenizer, unusable};
use crate::ContractError;

/// The role of a token.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum TokenKind {
    /// Built by merges.
    Normal,
    /// Matched whole, and never part of ordinary text.
    Control,
    /// Matched whole.
    UserDefined,
    /// Pads the list to the embedding's size.
    Unused,
    /// Stands for one byte.
    Byte,
}

/// A BPE tokenizer.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    /// Each token's spelling and role, by id.
    pub tokens: Vec<(String, TokenKind)>,
    /// Each merge as "left right", in rank order.
    pub merges: Vec<String>,
    /// How text is split into words.
    pub split: Split,
    /// Whether text is normalized to NFC first.
    pub nfc: bool,
}

impl Tokenizer {
    /// Rebuilds the tokenizer that a vocabulary was taken from.
    pub fn from_vocabulary(vocabulary: &Vocabulary) -> Result<Self, ContractError> {
        let gemma = vocabulary.split == Split::Gemma4;
        let (mut ids, mut added) = (Map::new(), Vec::new());
        for (id, (token, kind)) in vocabulary.tokens.iter().enumerate() {
            if *kind != TokenKind::Unused {
                ids.entry(token.as_str()).or_insert(id.into());
            }
            if matches!(kind, TokenKind::Control | TokenKind::UserDefined) {
                ids.insert(token.clone(), id.into());
                added.push(json!({
                    "id": id, "content": token, "special": *kind == TokenKind::Control,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            }
        }
        let merges = vocabulary.merges.iter().map(|merge| {
            merge
                .split_once(' ')
                .ok_or_else(|| unusable(format!("the merge {merge:?} is not a pair")))
        });
        let mut pipeline = json!({
            "version": "1.0",
            "normalizer": match (gemma, vocabulary.nfc) {
                (true, _) => Split::gemma_normalizer(),
                (false, true) => json!({"type": "NFC"}),
                (false, false) => Value::Null,
            },
            "pre_tokenizer": vocabulary.split.pre_tokenizer(),
            "added_tokens": added,
            "model": {
                "type": "BPE",
                "byte_fallback": gemma,
                "ignore_merges": vocabulary.split == Split::Llama3,
                "merges": merges.collect::<Result<Vec<_>, _>>()?,
            },
        });
        pipeline["model"]["vocab"] = ids.into();
        Self::from_json(&pipeline.to_string())
    }

    /// The tokenizer as lists, padded to `size` tokens. Fails if GGUF has no name for its pipeline.
    pub fn to_vocabulary(&self, size: usize) -> Result<Vocabulary, ContractError> {
        let unnamed = |part: &str| {
            unusable(format!(
                "GGUF has no name for its {part}; export safetensors instead"
            ))
        };
        let split = self
            .split()
            .ok_or_else(|| unnamed("way of splitting words"))?;
        let normalizer = json!(self.inner.get_normalizer());
        let nfc = normalizer == json!({"type": "NFC"});
        if !(nfc || normalizer.is_null() || split == Split::Gemma4) {
            return Err(unnamed("normalizer"));
        }
        let model = json!(self.inner.get_model());
        let pairs: Vec<(String, String)> = serde::Deserialize::deserialize(&model["merges"])
            .map_err(|_| unnamed("model, which is not BPE"))?;

        let added = self.inner.get_added_tokens_decoder();
        let is_byte =
            |token: &str| token.len() == 6 && token.starts_with("<0x") && token.ends_with('>');
        let tokens =
            (0..size as u32).map(|id| match (self.inner.id_to_token(id), added.get(&id)) {
                (None, _) => (format!("[PAD{id}]"), TokenKind::Unused),
                (Some(token), Some(added)) if added.special => (token, TokenKind::Control),
                (Some(token), Some(_)) => (token, TokenKind::UserDefined),
                (Some(token), None) if split == Split::Gemma4 && is_byte(&token) => {
                    (token, TokenKind::Byte)
                }
                (Some(token), None) => (token, TokenKind::Normal),
            });
        let merges = pairs
            .into_iter()
            .map(|(left, right)| format!("{left} {right}"))
            .collect();
        Ok(Vocabulary {
            tokens: tokens.collect(),
            merges,
            split,
            nfc,
        })
    }
}
