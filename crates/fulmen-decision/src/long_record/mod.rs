//! Fits a record into a question's prompt. The record is used whole if it fits. Otherwise the
//! profile's `selector` setting decides: it keeps the parts that match the question, keeps the head
//! and the tail, or refuses the request.

mod chunks;
mod ranking;
mod selection;

use std::sync::Arc;

use selection::RecordIndex;

use crate::error::RequestError;
use crate::images::PromptMedia;
use crate::json::Json;
use crate::profile::{Profile, Selector};
use crate::prompt::Prompt;
use crate::prompter::Prompter;
use crate::question::Question;
use crate::tokenizer::pieces;
use crate::usage::Usage;

/// A margin, because the tokens at the record's edges may merge with the prompt's own.
const SAFETY_TOKENS: usize = 16;
/// After a prompt has overflowed, the next budget is smaller by the overflow and by this margin.
const RETRY_MARGIN_TOKENS: usize = 8;
/// With room for fewer tokens than this, an answer would not be about the record.
const MIN_RECORD_TOKENS: usize = 64;
/// This many bytes at each end of a record are enough to tokenize its edges as the whole would.
const EDGE_BYTES: usize = 1024;
const HEAD_TAIL_SEPARATOR: &str = "\n...\n";

/// How a prompt was shortened.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ShorteningMethod {
    Bm25,
    /// BM25 selected nothing, so the head and the tail were kept.
    HeadTailAfterNoMatch,
    HeadTail,
}

impl ShorteningMethod {
    /// The name in responses, in H2O's words where it has some.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bm25 => "bm25 (selector v2)",
            Self::HeadTailAfterNoMatch => "no match; head+tail",
            Self::HeadTail => "head+tail",
        }
    }
}

/// A question's prompt, which fits the context.
#[derive(Clone, Debug)]
pub(crate) struct FittedPrompt {
    pub prompt: Prompt,
    /// `None` if the record is whole.
    pub shortened: Option<ShortenedRecord>,
}

/// The record as a shortened prompt has it.
#[derive(Clone, Debug)]
pub(crate) struct ShortenedRecord {
    pub method: ShorteningMethod,
    /// The text that was kept, not yet escaped.
    pub record: String,
}

/// Asked between the small steps of the work, whether anyone still waits for the result.
#[derive(Clone, Copy)]
struct Cancellation<'a>(&'a dyn Fn() -> bool);

impl Cancellation<'_> {
    fn check(self) -> Result<(), RequestError> {
        if (self.0)() {
            Ok(())
        } else {
            Err(RequestError::Abandoned)
        }
    }
}

/// Fits one request's record into the prompt of each question, and caches what they share.
pub(crate) struct RecordFitter<'a> {
    prompter: &'a Prompter,
    record: &'a Json,
    media: &'a PromptMedia,
    selector: Selector,
    /// The profile's limit on the record's tokens.
    limit: Option<usize>,
    text: String,
    escaped_text: String,
    /// Whether the record is over the limit, or is over the context even without a question.
    is_long: bool,
    /// The byte of `text` at which each token ends, once that has been needed.
    token_ends: Option<Vec<usize>>,
    index: Option<RecordIndex>,
    cancellation: Cancellation<'a>,
}

impl<'a> RecordFitter<'a> {
    /// Fails if the record is over the profile's limit, and the profile has no selector.
    pub fn new(
        prompter: &'a Prompter,
        record: &'a Json,
        profile: &Profile,
        media: &'a PromptMedia,
        is_wanted: &'a dyn Fn() -> bool,
    ) -> Result<Self, RequestError> {
        let tokenizer = prompter.tokenizer();
        let text = prompter.record_text(record);
        let limit = profile.state_limit(prompter.context());
        let selector = profile.selector;
        let is_long = match (limit, selector) {
            // Nothing would be done about a long record, so it is not measured.
            (None, Selector::None) => false,
            _ => tokenizer
                .exceeds(&text, limit.unwrap_or(prompter.context()))
                .map_err(RequestError::malformed)?,
        };
        if is_long
            && selector == Selector::None
            && let Some(limit) = limit
        {
            return Err(RequestError::RecordTooLong { limit });
        }
        let escaped_text = tokenizer.escape(&text);
        Ok(Self {
            prompter,
            record,
            media,
            selector,
            limit,
            text,
            escaped_text,
            is_long,
            token_ends: None,
            index: None,
            cancellation: Cancellation(is_wanted),
        })
    }

    /// Whether the record, as the prompt `fitted` has it, has more than `limit` tokens.
    pub fn record_exceeds(
        &self,
        fitted: &FittedPrompt,
        limit: usize,
    ) -> Result<bool, RequestError> {
        if fitted.prompt.token_ids.len() <= limit {
            return Ok(false);
        }
        let text = match &fitted.shortened {
            Some(shortened) => &shortened.record,
            None => &self.escaped_text,
        };
        self.prompter
            .tokenizer()
            .exceeds(text, limit)
            .map_err(RequestError::malformed)
    }

    /// Makes the question's prompt, with as much of the record as fits.
    pub fn fit(&mut self, question: &Question) -> Result<FittedPrompt, RequestError> {
        self.cancellation.check()?;
        if !self.is_long {
            match self
                .prompter
                .prompt(&self.escaped_text, question, self.media)
            {
                Ok(prompt) => {
                    return Ok(FittedPrompt {
                        prompt,
                        shortened: None,
                    });
                }
                Err(RequestError::TooLong { .. }) if self.selector != Selector::None => {}
                Err(error) => return Err(error),
            }
        }
        let mut room = self.room_for_record(question)?;
        let has_room = room >= MIN_RECORD_TOKENS;
        // A budget counts tokens before escaping, so a small one can still fill the room.
        while has_room && room > 1 {
            let budget = room.min(self.limit.unwrap_or(room));
            let shortened = self.shorten_record(question, budget)?;
            let escaped_record = self.prompter.tokenizer().escape(&shortened.record);
            match self.prompter.prompt(&escaped_record, question, self.media) {
                Ok(prompt) => {
                    return Ok(FittedPrompt {
                        prompt,
                        shortened: Some(shortened),
                    });
                }
                Err(RequestError::TooLong {
                    tokens, context, ..
                }) => {
                    // Escaping can multiply a record's length, which makes the overflow a poor
                    // guide. So one step never takes away more than half of the budget.
                    let overflow = tokens - context;
                    room = budget
                        .saturating_sub(overflow + RETRY_MARGIN_TOKENS)
                        .max(budget / 2);
                }
                Err(error) => return Err(error),
            }
        }
        Err(RequestError::NoRoomForRecord {
            id: question.id.clone(),
            context: self.prompter.context(),
        })
    }

    /// How many tokens of the context the question leaves for the record.
    fn room_for_record(&self, question: &Question) -> Result<usize, RequestError> {
        match self.prompter.prompt("", question, self.media) {
            Ok(bare_prompt) => {
                let taken =
                    bare_prompt.token_ids.len() + self.media.reserved_tokens + SAFETY_TOKENS;
                Ok(self.prompter.context().saturating_sub(taken))
            }
            Err(RequestError::TooLong { .. }) => Ok(0),
            Err(error) => Err(error),
        }
    }

    /// Shortens the record to about `budget` tokens.
    fn shorten_record(
        &mut self,
        question: &Question,
        budget: usize,
    ) -> Result<ShortenedRecord, RequestError> {
        let (method, record) = if self.selector != Selector::Bm25 {
            (ShorteningMethod::HeadTail, self.cut_record(budget)?)
        } else if let Some(selected) = self.select_with_bm25(question, budget)? {
            (ShorteningMethod::Bm25, selected)
        } else {
            (
                ShorteningMethod::HeadTailAfterNoMatch,
                self.cut_record(budget)?,
            )
        };
        Ok(ShortenedRecord { method, record })
    }

    fn select_with_bm25(
        &mut self,
        question: &Question,
        budget: usize,
    ) -> Result<Option<String>, RequestError> {
        let tokenizer = self.prompter.tokenizer();
        let index = match self.index.take().filter(|index| index.suits(budget)) {
            Some(index) => index,
            None => RecordIndex::new(self.record, budget, tokenizer, self.cancellation)?,
        };
        let selected = self.index.insert(index).select(question, budget, tokenizer);
        selected.map_err(RequestError::malformed)
    }

    /// The head and the tail of the record.
    fn cut_record(&mut self, budget: usize) -> Result<String, RequestError> {
        let token_ends = match self.token_ends.take() {
            Some(token_ends) => token_ends,
            None => self.find_token_ends(&self.text)?,
        };
        let kept = head_and_tail(&self.text, &token_ends, budget);
        self.token_ends = Some(token_ends);
        Ok(kept)
    }

    /// The byte of `text` at which each of its tokens ends.
    fn find_token_ends(&self, text: &str) -> Result<Vec<usize>, RequestError> {
        let mut token_ends = Vec::new();
        let mut piece_start = 0;
        for piece in pieces(text) {
            self.cancellation.check()?;
            let ends = self.prompter.tokenizer().token_ends(piece);
            let ends = ends.map_err(RequestError::malformed)?;
            token_ends.extend(ends.into_iter().map(|end| piece_start + end));
            piece_start += piece.len();
        }
        Ok(token_ends)
    }

    /// The tokens of a text that may be far longer than any prompt.
    fn encode_in_pieces(&self, text: &str) -> Result<Vec<u32>, RequestError> {
        let mut token_ids = Vec::new();
        for piece in pieces(text) {
            self.cancellation.check()?;
            let ids = self.prompter.tokenizer().encode(piece);
            token_ids.extend(ids.map_err(RequestError::malformed)?);
        }
        Ok(token_ids)
    }

    /// Counts the tokens that the uncut prompts would have, with their common prefix counted once.
    ///
    /// The middle of the record is the same in every prompt. So the prompts are rendered with only
    /// the record's two edges, and the middle's tokens are added once.
    pub fn count_uncut_tokens(&self, questions: &[Arc<Question>]) -> Result<usize, RequestError> {
        let text = self.escaped_text.as_str();
        let head_end = text.floor_char_boundary(EDGE_BYTES);
        let tail_start = text.floor_char_boundary(text.len().saturating_sub(EDGE_BYTES));
        let edges = [&text[..head_end], &text[tail_start.max(head_end)..]].concat();

        let mut sequences: Vec<Vec<u32>> = Vec::new();
        for question in questions {
            let prompt_text = self.prompter.render(&edges, question, self.media);
            let prompt_text = prompt_text.map_err(RequestError::malformed)?;
            sequences.push(self.encode_in_pieces(&prompt_text)?);
        }
        let prompt_tokens = Usage::sharing_a_prefix(sequences.iter().map(Vec::as_slice))
            + self.media.added_tokens();
        let record_tokens = self.encode_in_pieces(text)?.len();
        let edge_tokens = self.encode_in_pieces(&edges)?.len();
        Ok((prompt_tokens + record_tokens).saturating_sub(edge_tokens))
    }
}

/// The first and the last `limit / 2` tokens of `text`, given the byte at which each token ends.
fn head_and_tail(text: &str, token_ends: &[usize], limit: usize) -> String {
    if token_ends.len() <= limit {
        return text.to_owned();
    }
    let byte_after = |token_count: usize| {
        let end = token_ends[..token_count].last().copied().unwrap_or(0);
        text.floor_char_boundary(end)
    };
    let head_end = byte_after(limit / 2);
    let tail_start = byte_after(token_ends.len() - limit / 2);
    [&text[..head_end], HEAD_TAIL_SEPARATOR, &text[tail_start..]].concat()
}
