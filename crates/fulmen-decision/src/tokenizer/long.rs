//! Tokenizes texts that may be far longer than any prompt. They are tokenized a piece at a time,
//! which bounds memory and lets a count stop early.

use super::Tokenizer;
use crate::error::TokenizeError;

const PIECE_BYTES: usize = 32 << 10;
/// A piece that had to end inside a word can miscount by a token or two. This many tokens are taken
/// off each piece's count, so that the total stays a lower bound.
const MISCOUNT_PER_PIECE: usize = 4;
/// Unicode normalization can make a text up to this many times as long.
const MAX_NORMALIZATION_GROWTH: usize = 3;

/// The result of encoding a text under a limit on its tokens.
pub enum LimitedEncoding {
    Fits(Vec<u32>),
    /// The text has at least `least_tokens` tokens, which is over the limit.
    TooLong {
        least_tokens: usize,
    },
}

/// Cuts `text` into pieces that are quick to tokenize.
pub(crate) fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let (piece, after) = rest.split_at(first_piece_len(rest));
        rest = after;
        Some(piece)
    })
}

/// A piece ends between a letter and a space if it can, as every supported tokenizer splits there.
fn first_piece_len(text: &str) -> usize {
    let max_len = text.floor_char_boundary(PIECE_BYTES);
    if max_len == text.len() {
        return max_len;
    }
    let bytes = text.as_bytes();
    (max_len / 2..max_len)
        .rfind(|&end| bytes[end - 1].is_ascii_alphabetic() && bytes[end] == b' ')
        .unwrap_or(max_len)
}

impl Tokenizer {
    /// Nearly always gives the same tokens as [`encode`](Self::encode). Use it for counts, and not
    /// for what the model reads.
    pub(crate) fn encode_in_pieces(&self, text: &str) -> Result<Vec<u32>, TokenizeError> {
        let mut token_ids = Vec::new();
        for piece in pieces(text) {
            token_ids.extend(self.encode(piece)?);
        }
        Ok(token_ids)
    }

    /// The byte of `text` at which each of its tokens ends.
    pub fn token_ends(&self, text: &str) -> Result<Vec<usize>, TokenizeError> {
        let mut ends = Vec::new();
        let mut piece_start = 0;
        for piece in pieces(text) {
            let encoding = self.inner.encode(piece, false).map_err(TokenizeError)?;
            ends.extend(
                encoding
                    .get_offsets()
                    .iter()
                    .map(|(_, end)| piece_start + end),
            );
            piece_start += piece.len();
        }
        Ok(ends)
    }

    /// Encodes `text`, but stops early once it is sure to have more than `limit` tokens.
    pub(crate) fn encode_within(
        &self,
        text: &str,
        limit: usize,
    ) -> Result<LimitedEncoding, TokenizeError> {
        // No token is longer than the vocabulary's longest. Normalization can shorten a text, but
        // only one with combining characters, whose tokens are far shorter than that.
        let mut least_tokens = text.len() / self.longest_token_bytes;
        // Most texts are too short for a count by pieces to pay off, and are tokenized just once.
        if text.len() > PIECE_BYTES.max(limit.saturating_mul(2)) {
            let mut counted_tokens = 0;
            for piece in pieces(text) {
                if least_tokens > limit {
                    break;
                }
                counted_tokens += self.encode(piece)?.len().saturating_sub(MISCOUNT_PER_PIECE);
                least_tokens = least_tokens.max(counted_tokens);
            }
        }
        if least_tokens > limit {
            return Ok(LimitedEncoding::TooLong { least_tokens });
        }
        let token_ids = self.encode(text)?;
        if token_ids.len() > limit {
            return Ok(LimitedEncoding::TooLong {
                least_tokens: token_ids.len(),
            });
        }
        Ok(LimitedEncoding::Fits(token_ids))
    }

    /// Whether `text` has more than `limit` tokens.
    pub(crate) fn exceeds(&self, text: &str, limit: usize) -> Result<bool, TokenizeError> {
        // Every token has at least one byte of the normalized text.
        if MAX_NORMALIZATION_GROWTH * text.len() <= limit {
            return Ok(false);
        }
        let encoding = self.encode_within(text, limit)?;
        Ok(matches!(encoding, LimitedEncoding::TooLong { .. }))
    }
}
