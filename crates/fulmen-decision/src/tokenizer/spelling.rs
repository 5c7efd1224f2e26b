//! From tokens back to text. A tokenizer that is rebuilt from a GGUF file has no decoder of its own.

use super::{Split, Tokenizer};

/// SentencePiece's space.
const SPACE_MARK: char = '\u{2581}';

/// The byte behind a character of a byte-level vocabulary. Unprintable bytes follow U+00FF, in their order.
fn byte_of(character: char) -> u8 {
    let mut unprintable = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(character)
        .ok()
        .or_else(|| unprintable.nth(character as usize - 0x100))
        .unwrap_or(b'?')
}

fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

impl Tokenizer {
    fn is_byte_level(&self) -> bool {
        self.split() != Some(Split::Gemma4)
            && serde_json::json!(self.inner.get_pre_tokenizer())
                .to_string()
                .contains("ByteLevel")
    }

    fn spelled(token: &str, is_byte_level: bool) -> Vec<u8> {
        match fallback_byte(token) {
            _ if is_byte_level => token.chars().map(byte_of).collect(),
            Some(byte) => vec![byte],
            None => token.replace(SPACE_MARK, " ").into(),
        }
    }

    /// The text of some tokens. Control tokens, and ids beyond the vocabulary, have none.
    pub fn decode(&self, token_ids: &[u32]) -> String {
        let (is_byte_level, added) = (self.is_byte_level(), self.inner.get_added_tokens_decoder());
        let bytes = token_ids.iter().flat_map(|id| match added.get(id) {
            Some(token) if token.special => Vec::new(),
            Some(token) => token.content.clone().into(),
            None => Self::spelled(
                &self.inner.id_to_token(*id).unwrap_or_default(),
                is_byte_level,
            ),
        });
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
    }

    /// The tokens that are spelled with these ASCII characters alone, except those that stand in for a byte.
    pub(crate) fn spelled_with(&self, alphabet: &str) -> Vec<(u32, String)> {
        let (is_byte_level, added) = (self.is_byte_level(), self.inner.get_added_tokens_decoder());
        let fitting = (0..self.id_count as u32)
            .filter(|id| !added.contains_key(id))
            .filter_map(|id| {
                let token = self
                    .inner
                    .id_to_token(id)
                    .filter(|token| !token.is_empty() && fallback_byte(token).is_none())?;
                let text = String::from_utf8(Self::spelled(&token, is_byte_level)).ok()?;
                text.chars()
                    .all(|character| alphabet.contains(character))
                    .then_some((id, text))
            });
        fitting.collect()
    }

    /// The control token that `text` starts with, if any.
    pub(crate) fn leading_control(&self, text: &str) -> Option<u32> {
        let first = self
            .control_spellings
            .find(text)
            .filter(|found| found.start() == 0)?;
        self.inner.token_to_id(&text[first.range()])
    }
}
