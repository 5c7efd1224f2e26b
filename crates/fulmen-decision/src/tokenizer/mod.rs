//! A model's tokenizer, and the escaping that keeps users' text from becoming control tokens.

mod chat;
mod long;
mod spelling;
mod split;
mod vocabulary;

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, MatchKind};
use serde::Deserialize;

pub use chat::ChatSettings;
pub use split::Split;
pub use vocabulary::{TokenKind, Vocabulary};

use crate::ContractError;

/// A `tokenizers` pipeline that adds, pads and cuts nothing.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    control_spellings: AhoCorasick,
    escaped_spellings: Vec<String>,
    longest_token_bytes: usize,
    id_count: usize,
}

fn unusable(reason: impl ToString) -> ContractError {
    ContractError::Tokenizer(reason.to_string())
}

impl Tokenizer {
    /// Reads the text of a `tokenizer.json`.
    pub fn from_json(json: &str) -> Result<Self, ContractError> {
        check_merges(json)?;
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(unusable)?;
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(unusable)?;
        let added = inner.get_added_tokens_decoder().into_values();
        let (spellings, escaped_spellings): (Vec<_>, Vec<_>) = added
            .filter_map(|token| {
                escape_spelling(&token.content, token.special).map(|text| (token.content, text))
            })
            .unzip();
        let control_spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(spellings)
            .map_err(unusable)?;
        let vocabulary = inner.get_vocab(true);
        Ok(Self {
            inner,
            control_spellings,
            escaped_spellings,
            longest_token_bytes: vocabulary.keys().map(String::len).fold(1, usize::max),
            id_count: vocabulary.values().max().map_or(0, |&id| id as usize + 1),
        })
    }

    /// One more than the largest token id.
    pub fn id_count(&self) -> usize {
        self.id_count
    }

    /// The tokens of `text`, in which control strings become control tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        let encoding = self
            .inner
            .encode_fast(text, false)
            .map_err(|error| format!("tokenizing failed: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Rewrites the control strings in a user's text so that they stay text.
    pub fn escape(&self, text: &str) -> String {
        self.control_spellings
            .replace_all(text, &self.escaped_spellings)
    }

    pub(crate) fn single_token(&self, text: &str) -> Option<u32> {
        <[u32; 1]>::try_from(self.encode(text).ok()?)
            .ok()
            .map(|[id]| id)
    }

    /// The byte-fallback token for a text of one byte, if the vocabulary has such tokens.
    pub(crate) fn byte_token(&self, text: &str) -> Option<u32> {
        let [byte] = text.as_bytes() else { return None };
        self.inner.token_to_id(&format!("<0x{byte:02X}>"))
    }

    /// Replaces the word split of a byte-level tokenizer.
    pub(crate) fn use_split(&mut self, split: Split) -> Result<(), ContractError> {
        if split == Split::Gemma4 || self.split() == Some(Split::Gemma4) {
            return match self.split() == Some(split) {
                true => Ok(()),
                false => Err(unusable(
                    "the contract's `split` is for another kind of vocabulary; remove that key",
                )),
            };
        }
        let steps: tokenizers::PreTokenizerWrapper =
            serde_json::from_str(&split.pre_tokenizer().to_string()).map_err(unusable)?;
        self.inner.with_pre_tokenizer(Some(steps));
        Ok(())
    }

    fn split(&self) -> Option<Split> {
        let pre_tokenizer = serde_json::json!(self.inner.get_pre_tokenizer());
        Split::recognize(
            &serde_json::json!(self.inner.get_normalizer()),
            &pre_tokenizer,
        )
    }
}

/// `tokenizers` panics on a merge that is shorter than the subword prefix or longer than every token.
fn check_merges(json: &str) -> Result<(), ContractError> {
    #[derive(Deserialize)]
    struct File {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        continuing_subword_prefix: Option<String>,
        vocab: HashMap<String, u32>,
        merges: Vec<Merge>,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Merge {
        Pair([String; 2]),
        Spaced(String),
    }

    // Other kinds of model have no merges, and `tokenizers` reports a malformed file better.
    let Ok(File { model }) = serde_json::from_str(json) else {
        return Ok(());
    };
    if model
        .continuing_subword_prefix
        .is_some_and(|prefix| !prefix.is_empty())
    {
        return Err(unusable("continuing_subword_prefix is not supported"));
    }
    let mut results = model.merges.into_iter().map(|merge| match merge {
        Merge::Pair(pair) => pair.concat(),
        Merge::Spaced(pair) => pair.replacen(' ', "", 1),
    });
    match results.find(|result| !model.vocab.contains_key(result)) {
        Some(result) => Err(unusable(format!(
            "a merge gives {result:?}, which is not in the vocabulary"
        ))),
        None => Ok(()),
    }
}

/// llama-server's escape for an added token's spelling, or `None` for one that is ordinary text.
fn escape_spelling(spelling: &str, special: bool) -> Option<String> {
    if spelling.contains(['<', '>']) {
        return Some(spelling.replace('<', r"\u003c").replace('>', r"\u003e"));
    }
    // llama-server lets a control token such as `[INST]` through. Its first character is escaped here.
    let mut characters = spelling.chars();
    let first = characters.next().filter(|_| special)?;
    Some(format!(
        "\\u{:04x}{}",
        u32::from(first),
        characters.as_str()
    ))
}
