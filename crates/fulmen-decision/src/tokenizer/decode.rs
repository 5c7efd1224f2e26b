//! Turns tokens back into text. This is done by hand, because a tokenizer that is rebuilt from a
//! GGUF file has no decoder.

use super::{Tokenizer, WordSplit};

/// SentencePiece's space.
const SPACE_MARK: char = '\u{2581}';

/// Inverts GPT-2's `bytes_to_unicode`, in which a printable byte is its own character, and the
/// unprintable bytes take the characters from U+0100 on, in their order.
fn byte_of(character: char) -> u8 {
    let mut unprintable = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(character)
        .ok()
        .or_else(|| unprintable.nth(character as usize - 0x100))
        .unwrap_or(b'?')
}

/// The byte of a byte-fallback token such as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

impl Tokenizer {
    pub(super) fn is_byte_level(&self) -> bool {
        self.split() != Some(WordSplit::Gemma4)
            && serde_json::json!(self.inner.get_pre_tokenizer())
                .to_string()
                .contains("ByteLevel")
    }

    /// The bytes of text that an ordinary entry of the vocabulary stands for.
    fn token_bytes(token: &str, is_byte_level: bool) -> Vec<u8> {
        if is_byte_level {
            return token.chars().map(byte_of).collect();
        }
        match fallback_byte(token) {
            Some(byte) => vec![byte],
            None => token.replace(SPACE_MARK, " ").into_bytes(),
        }
    }

    /// The text of some tokens. Control tokens, and ids beyond the vocabulary, give no text.
    pub fn decode(&self, token_ids: &[u32]) -> String {
        let is_byte_level = self.is_byte_level();
        let added_tokens = self.inner.get_added_tokens_decoder();
        let mut bytes: Vec<u8> = Vec::new();
        for id in token_ids {
            match added_tokens.get(id) {
                Some(added) if added.special => {}
                Some(added) => bytes.extend_from_slice(added.content.as_bytes()),
                None => {
                    let token = self.inner.id_to_token(*id).unwrap_or_default();
                    bytes.extend(Self::token_bytes(&token, is_byte_level));
                }
            }
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The id and the text of each token that has only the ASCII characters of `alphabet`. Added
    /// tokens and byte-fallback tokens are left out.
    pub(crate) fn tokens_made_of(&self, alphabet: &str) -> Vec<(u32, String)> {
        let is_byte_level = self.is_byte_level();
        let added_tokens = self.inner.get_added_tokens_decoder();
        let mut found = Vec::new();
        for id in 0..self.id_count as u32 {
            let token = self.inner.id_to_token(id).unwrap_or_default();
            if added_tokens.contains_key(&id) || token.is_empty() || fallback_byte(&token).is_some()
            {
                continue;
            }
            if let Ok(text) = String::from_utf8(Self::token_bytes(&token, is_byte_level))
                && text.chars().all(|character| alphabet.contains(character))
            {
                found.push((id, text));
            }
        }
        found
    }

    /// The control token that `text` starts with, if any.
    pub(crate) fn leading_control_token(&self, text: &str) -> Option<u32> {
        let first = self
            .control_spellings
            .find(text)
            .filter(|found| found.start() == 0)?;
        self.inner.token_to_id(&text[first.range()])
    }
}
