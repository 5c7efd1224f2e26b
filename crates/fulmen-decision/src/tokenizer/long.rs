//! Texts that may be far longer than any prompt. They are tokenized a piece at a time, which bounds memory
//! and lets a count stop early.

use super::Tokenizer;

const PIECE_BYTES: usize = 32 << 10;
/// A piece that had to end inside a word can miscount by a token or two.
const MISCOUNT_PER_PIECE: usize = 4;

/// Pieces end between a letter and a space where they can, as every supported tokenizer splits there too.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let most = text.floor_char_boundary(PIECE_BYTES);
        let is_word_end = |at: &usize| {
            text.as_bytes()[at - 1].is_ascii_alphabetic() && text.as_bytes()[*at] == b' '
        };
        let end = if most == text.len() {
            most
        } else {
            (most / 2..most).rfind(is_word_end).unwrap_or(most)
        };
        let piece;
        (piece, text) = text.split_at(end);
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

impl Tokenizer {
    /// Nearly always the same as [`encode`](Self::encode). Use it for counts, and not for what the model reads.
    pub(crate) fn encode_long(&self, text: &str) -> Result<Vec<u32>, String> {
        pieces(text).try_fold(Vec::new(), |mut all, piece| {
            all.extend(self.encode(piece)?);
            Ok(all)
        })
    }

    /// The byte at which each token ends.
    pub fn token_ends(&self, text: &str) -> Result<Vec<usize>, String> {
        let (mut ends, mut start) = (Vec::new(), 0);
        for piece in pieces(text) {
            let encoding = self
                .inner
                .encode(piece, false)
                .map_err(|error| format!("tokenizing failed: {error}"))?;
            ends.extend(encoding.get_offsets().iter().map(|(_, end)| start + end));
            start += piece.len();
        }
        Ok(ends)
    }

    /// The tokens of `text`, or else a count over `limit` that it has at least.
    pub(crate) fn encode_within(
        &self,
        text: &str,
        limit: usize,
    ) -> Result<Result<Vec<u32>, usize>, String> {
        let mut fewest = text.len() / self.longest_token_bytes;
        // Most texts are too short for the limit to be in doubt, and are tokenized just once.
        let mut counted =
            pieces(text).filter(|_| text.len() > PIECE_BYTES.max(limit.saturating_mul(2)));
        let mut count = 0;
        while let Some(piece) = counted.next().filter(|_| fewest <= limit) {
            count += self.encode(piece)?.len().saturating_sub(MISCOUNT_PER_PIECE);
            fewest = fewest.max(count);
        }
        if fewest > limit {
            return Ok(Err(fewest));
        }
        let tokens = self.encode(text)?;
        Ok(if tokens.len() <= limit {
            Ok(tokens)
        } else {
            Err(tokens.len())
        })
    }

    /// Whether `text` has more than `limit` tokens.
    pub(crate) fn exceeds(&self, text: &str, limit: usize) -> Result<bool, String> {
        // Normalizing can make a text up to three times as long.
        Ok(3 * text.len() > limit && self.encode_within(text, limit)?.is_err())
    }
}
