//! A tokenizer as the flat lists that GGUF stores.

use serde_json::{Map, Value, json};

use super::{Tokenizer, WordSplit};
use crate::error::{ContractError, UnusableTokenizer};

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
    pub split: WordSplit,
    /// Whether text is normalized to NFC first.
    pub nfc: bool,
}

impl Tokenizer {
    /// Rebuilds the tokenizer that a vocabulary was taken from.
    pub fn from_vocabulary(vocabulary: &Vocabulary) -> Result<Self, ContractError> {
        let is_gemma = vocabulary.split == WordSplit::Gemma4;
        let mut ids = Map::new();
        let mut added = Vec::new();
        // If a spelling occurs twice, an added token wins, and otherwise the first token does.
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
        let mut merges = Vec::with_capacity(vocabulary.merges.len());
        for merge in &vocabulary.merges {
            let Some(pair) = merge.split_once(' ') else {
                return Err(UnusableTokenizer::MergeIsNotPair {
                    merge: merge.clone(),
                }
                .into());
            };
            merges.push(pair);
        }
        let mut pipeline = json!({
            "version": "1.0",
            "normalizer": match (is_gemma, vocabulary.nfc) {
                (true, _) => WordSplit::gemma_normalizer(),
                (false, true) => json!({"type": "NFC"}),
                (false, false) => Value::Null,
            },
            "pre_tokenizer": vocabulary.split.pre_tokenizer(),
            "added_tokens": added,
            "model": {
                "type": "BPE",
                "byte_fallback": is_gemma,
                "ignore_merges": vocabulary.split == WordSplit::Llama3,
                "merges": merges,
            },
        });
        // `json!` would copy the large vocabulary, so it is moved in afterwards.
        pipeline["model"]["vocab"] = ids.into();
        Self::from_json(&pipeline.to_string())
    }

    /// The tokenizer as lists, padded to `size` tokens.
    /// Fails if GGUF has no name for its pipeline.
    pub fn to_vocabulary(&self, size: usize) -> Result<Vocabulary, ContractError> {
        let model = json!(self.inner.get_model());
        let split = match self.split() {
            None | Some(WordSplit::Metaspace) => {
                return Err(UnusableTokenizer::SplitNotInGguf.into());
            }
            Some(WordSplit::Llama3) if model["ignore_merges"] != true => WordSplit::Smaug,
            Some(split) => split,
        };
        let normalizer = json!(self.inner.get_normalizer());
        let nfc = normalizer == json!({"type": "NFC"});
        if !(nfc || normalizer.is_null() || split == WordSplit::Gemma4) {
            return Err(UnusableTokenizer::NormalizerNotInGguf.into());
        }
        let pairs: Vec<(String, String)> = serde::Deserialize::deserialize(&model["merges"])
            .map_err(|_| UnusableTokenizer::ModelNotInGguf)?;

        let added = self.inner.get_added_tokens_decoder();
        let is_byte = |token: &str| {
            token.len() == "<0x00>".len() && token.starts_with("<0x") && token.ends_with('>')
        };
        let tokens =
            (0..size as u32).map(|id| match (self.inner.id_to_token(id), added.get(&id)) {
                (None, _) => (format!("[PAD{id}]"), TokenKind::Unused),
                (Some(token), Some(added)) if added.special => (token, TokenKind::Control),
                (Some(token), Some(_)) => (token, TokenKind::UserDefined),
                (Some(token), None) if split == WordSplit::Gemma4 && is_byte(&token) => {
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
