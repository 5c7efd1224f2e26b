//! Tells whether two tokenizers give a model the same tokens. Their files say little about that,
//! because transformers rewrites a tokenizer whenever it saves one.

use super::Tokenizer;
use crate::chat_markup::ChatMarkup;

/// A text on which word splits and vocabularies differ: it has contractions, digits, runs of white
/// space, and scripts with combining marks.
const SAMPLE: &str = "record: {\"id\":12345,\"note\":\"It's  LATE\"}\n\n\tकुल राशि ที่นี่ 订单 A) true";

impl Tokenizer {
    /// Whether this tokenizer gives the tokens of `other`, once it has the word split of `other`.
    /// The two are compared on a prompt in `markup`, and on the words that were added to `other`.
    pub fn can_stand_in_for(&self, other: &Self, markup: &ChatMarkup) -> bool {
        let mut text = [
            markup.before_system.as_str(),
            SAMPLE,
            markup.before_user.as_str(),
            SAMPLE,
            markup.after_user.as_str(),
        ]
        .concat();
        // A special token outside the markup, such as one for padding, is in no prompt.
        for token in other.inner.get_added_tokens_decoder().values() {
            if !token.special {
                text += &token.content;
            }
        }
        let token_ids = match other.split() {
            Some(split) if self.split() != Some(split) => {
                let mut changed = self.clone();
                if changed.use_split(split).is_err() {
                    return false;
                }
                changed.encode(&text)
            }
            _ => self.encode(&text),
        };
        token_ids.ok() == other.encode(&text).ok()
    }
}
