//! A model's tokenizer, and the escaping that keeps users' text from becoming control tokens.

mod chat;
mod compare;
mod decode;
mod long;
mod split;
mod vocabulary;

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, MatchKind};
use serde::Deserialize;

pub use chat::ChatSettings;
pub(crate) use long::LimitedEncoding;
pub(crate) use long::pieces;
pub use split::WordSplit;
pub use vocabulary::{TokenKind, Vocabulary};

use crate::error::{BoxedError, ContractError, TokenizeError, UnusableTokenizer};

/// A `tokenizers` pipeline that adds no special tokens, and neither pads nor truncates.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Finds the texts of control tokens, such as `<|im_end|>`.
    control_spellings: AhoCorasick,
    /// The replacement for each of those texts.
    escaped_spellings: Vec<String>,
    longest_token_bytes: usize,
    id_count: usize,
    /// Whether another word split has replaced the one that the tokenizer came with.
    has_other_split: bool,
}

fn build_error(cause: impl Into<BoxedError>) -> UnusableTokenizer {
    UnusableTokenizer::Build(cause.into())
}

impl Tokenizer {
    /// The file's name inside a model's folder.
    pub const FILE: &str = "tokenizer.json";

    /// Reads the text of a `tokenizer.json`.
    pub fn from_json(json: &str) -> Result<Self, ContractError> {
        check_merges(json)?;
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(build_error)?;
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(build_error)?;
        let mut spellings = Vec::new();
        let mut escaped_spellings = Vec::new();
        for token in inner.get_added_tokens_decoder().into_values() {
            if let Some(escaped) = escape_spelling(&token.content, token.special) {
                spellings.push(token.content);
                escaped_spellings.push(escaped);
            }
        }
        let control_spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(spellings)
            .map_err(build_error)?;
        let vocabulary = inner.get_vocab(true);
        Ok(Self {
            inner,
            control_spellings,
            escaped_spellings,
            longest_token_bytes: vocabulary.keys().map(String::len).fold(1, usize::max),
            id_count: vocabulary.values().max().map_or(0, |&id| id as usize + 1),
            has_other_split: false,
        })
    }

    /// The text of a `tokenizer.json` that gives the same tokens as this tokenizer.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.inner).expect("a tokenizer serializes")
    }

    /// One more than the largest token id.
    pub fn id_count(&self) -> usize {
        self.id_count
    }

    /// The tokens of `text`, in which control strings become control tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, TokenizeError> {
        let encoding = self.inner.encode_fast(text, false).map_err(TokenizeError)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Rewrites the control strings in a user's text so that they stay text.
    pub fn escape(&self, text: &str) -> String {
        self.control_spellings
            .replace_all(text, &self.escaped_spellings)
    }

    /// The token of `text`, if the text is exactly one token.
    pub(crate) fn single_token(&self, text: &str) -> Option<u32> {
        let token_ids = self.encode(text).ok()?;
        (token_ids.len() == 1).then(|| token_ids[0])
    }

    /// The token of an option's label, if the label is exactly one token where it follows a prompt.
    pub(crate) fn label_token(&self, label: &str) -> Option<u32> {
        if let Some(token_id) = self.single_token(label) {
            return Some(token_id);
        }
        // Llama 2's kind of tokenizer puts a space before a text, so " A" alone has two spaces.
        let token_id = self.single_token(label.strip_prefix(' ')?)?;
        (self.decode(&[token_id]) == label).then_some(token_id)
    }

    /// Whether the tokenizer puts a space before a text, as SentencePiece does.
    pub(crate) fn adds_leading_space(&self) -> bool {
        self.encode("a")
            .is_ok_and(|token_ids| self.decode(&token_ids).starts_with(' '))
    }

    /// The byte-fallback token for a text of one byte, if the vocabulary has such tokens.
    pub(crate) fn byte_token(&self, text: &str) -> Option<u32> {
        let [byte] = text.as_bytes() else { return None };
        self.inner.token_to_id(&format!("<0x{byte:02X}>"))
    }

    /// Replaces the word split by another one for the same kind of vocabulary.
    pub(crate) fn use_split(&mut self, split: WordSplit) -> Result<(), ContractError> {
        let own_split = self.split();
        if own_split == Some(split) {
            return Ok(());
        }
        // Gemma's split is the only one for its vocabulary.
        let involves_gemma = split == WordSplit::Gemma4 || own_split == Some(WordSplit::Gemma4);
        if involves_gemma || split.is_byte_level() != self.is_byte_level() {
            return Err(UnusableTokenizer::WrongSplit.into());
        }
        let steps: tokenizers::PreTokenizerWrapper =
            serde_json::from_str(&split.pre_tokenizer().to_string()).map_err(build_error)?;
        self.inner.with_pre_tokenizer(Some(steps));
        self.has_other_split = true;
        // That split marks the spaces by itself, which the normalizer did until now.
        if split == WordSplit::Metaspace {
            self.inner
                .with_normalizer(None::<tokenizers::NormalizerWrapper>)
                .map_err(build_error)?;
        }
        Ok(())
    }

    /// Whether a contract's word split has replaced the one that the tokenizer came with.
    pub fn has_other_split(&self) -> bool {
        self.has_other_split
    }

    /// The word split in use, if it is a known one.
    pub fn split(&self) -> Option<WordSplit> {
        let pre_tokenizer = serde_json::json!(self.inner.get_pre_tokenizer());
        WordSplit::recognize(
            &serde_json::json!(self.inner.get_normalizer()),
            &pre_tokenizer,
        )
    }
}

/// Refuses a BPE model that has a subword prefix, or a merge whose result is not in the vocabulary.
///
/// These two checks are broader than, and so cover, the two cases in which `tokenizers` panics: a
/// merge that is shorter than the subword prefix, and one that is longer than every token.
fn check_merges(json: &str) -> Result<(), UnusableTokenizer> {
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
        return Err(UnusableTokenizer::SubwordPrefix);
    }
    for merge in model.merges {
        let merged = match merge {
            Merge::Pair(pair) => pair.concat(),
            Merge::Spaced(pair) => pair.replacen(' ', "", 1),
        };
        if !model.vocab.contains_key(&merged) {
            return Err(UnusableTokenizer::MergeOutsideVocabulary { merged });
        }
    }
    Ok(())
}

/// llama-server's escape for an added token's spelling, or `None` for one that is ordinary text.
fn escape_spelling(spelling: &str, special: bool) -> Option<String> {
    if spelling.contains(['<', '>']) {
        return Some(spelling.replace('<', r"\u003c").replace('>', r"\u003e"));
    }
    // llama-server lets a control token such as `[INST]` through. Fulmen escapes its first
    // character.
    let mut characters = spelling.chars();
    let first = characters.next().filter(|_| special)?;
    Some(format!(
        "\\u{:04x}{}",
        u32::from(first),
        characters.as_str()
    ))
}
