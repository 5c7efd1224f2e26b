//! Fits a record into a question's prompt. The record is used whole if it fits. Otherwise the
//! profile's `selector` setting decides: it keeps the parts that match the question, keeps the head
//! and the tail, or refuses the request.

mod chunks;
mod ranking;
mod selection;

use selection::RecordIndex;

use crate::error::{PromptError, RequestError, TokenizeError};
use crate::images::PromptMedia;
use crate::json::{Json, JsonStyle};
use crate::profile::{Profile, Selector};
use crate::prompt::Prompt;
use crate::prompter::Prompter;
use crate::question::Question;
use crate::usage::Usage;

/// A margin, because the tokens at the record's edges may merge with the prompt's own.
const SAFETY_TOKENS: usize = 16;
/// After a prompt has overflowed, the next budget is smaller by the overflow and by this margin.
const RETRY_MARGIN_TOKENS: usize = 8;
/// If there is room for fewer tokens than this, the record is left out.
const MIN_RECORD_TOKENS: usize = 64;
/// No part of a question is cut shorter than this.
const MIN_PART_TOKENS: usize = 16;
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
    RecordDropped,
}

impl ShorteningMethod {
    /// The name in responses, in H2O's words where it has some.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bm25 => "bm25 (selector v2)",
            Self::HeadTailAfterNoMatch => "no match; head+tail",
            Self::HeadTail => "head+tail",
            Self::RecordDropped => "record dropped; the question fills the context",
        }
    }
}

/// A question's prompt, which fits the context.
#[derive(Clone, Debug)]
pub(crate) struct FittedPrompt {
    pub prompt: Prompt,
    /// `None` if the record and the question are whole.
    pub shortened: Option<ShortenedInput>,
}

/// The record and the question as a shortened prompt has them.
#[derive(Clone, Debug)]
pub(crate) struct ShortenedInput {
    pub method: ShorteningMethod,
    /// The text that was kept, not yet escaped.
    pub record: String,
    pub question: Question,
}

/// The parts of a question that can be cut.
#[derive(Clone, Copy)]
enum QuestionPart {
    Instructions,
    Descriptions,
    OptionNames,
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
}

impl<'a> RecordFitter<'a> {
    /// Fails if the record is over the profile's limit, and the profile has no selector.
    pub fn new(
        prompter: &'a Prompter,
        record: &'a Json,
        profile: &Profile,
        media: &'a PromptMedia,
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
        while room >= MIN_RECORD_TOKENS {
            let budget = room.min(self.limit.unwrap_or(room));
            let shortened = self
                .shorten_record(question, budget)
                .map_err(RequestError::malformed)?;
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
        self.fit_without_record(question.clone())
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
    ) -> Result<ShortenedInput, TokenizeError> {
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
        Ok(ShortenedInput {
            method,
            record,
            question: question.clone(),
        })
    }

    fn select_with_bm25(
        &mut self,
        question: &Question,
        budget: usize,
    ) -> Result<Option<String>, TokenizeError> {
        let tokenizer = self.prompter.tokenizer();
        let index = match self.index.take().filter(|index| index.suits(budget)) {
            Some(index) => index,
            None => RecordIndex::new(self.record, budget, tokenizer)?,
        };
        self.index.insert(index).select(question, budget, tokenizer)
    }

    /// The head and the tail of the record.
    fn cut_record(&mut self, budget: usize) -> Result<String, TokenizeError> {
        let token_ends = match self.token_ends.take() {
            Some(token_ends) => token_ends,
            None => self.prompter.tokenizer().token_ends(&self.text)?,
        };
        let kept = head_and_tail(&self.text, &token_ends, budget);
        self.token_ends = Some(token_ends);
        Ok(kept)
    }

    /// Leaves the record out, and cuts the question step by step until the prompt fits.
    fn fit_without_record(&self, mut question: Question) -> Result<FittedPrompt, RequestError> {
        let mut cuts = question_cuts(self.prompter.context(), question.options.len()).into_iter();
        let prompt = loop {
            let result = self.prompter.prompt("", &question, self.media);
            let is_too_long = matches!(result, Err(RequestError::TooLong { .. }));
            match cuts.next() {
                Some((part, limit)) if is_too_long => self
                    .cut_question(&mut question, part, limit)
                    .map_err(RequestError::malformed)?,
                _ => break result?,
            }
        };
        let shortened = ShortenedInput {
            method: ShorteningMethod::RecordDropped,
            record: String::new(),
            question,
        };
        Ok(FittedPrompt {
            prompt,
            shortened: Some(shortened),
        })
    }

    /// Cuts each text of one part of the question to its head and tail, with `limit` tokens.
    fn cut_question(
        &self,
        question: &mut Question,
        part: QuestionPart,
        limit: usize,
    ) -> Result<(), TokenizeError> {
        let cut_text = |text: &str| -> Result<String, TokenizeError> {
            let token_ends = self.prompter.tokenizer().token_ends(text)?;
            Ok(head_and_tail(text, &token_ends, limit))
        };
        let cut_value = |value: &mut Json, style: JsonStyle| -> Result<(), TokenizeError> {
            if *value != Json::Null {
                *value = Json::String(cut_text(&value.to_text(style))?);
            }
            Ok(())
        };
        match part {
            QuestionPart::Instructions => {
                if let Some(instructions) = &mut question.instructions {
                    cut_value(instructions, self.prompter.contract().instructions_json)?;
                }
            }
            QuestionPart::Descriptions => {
                for option in &mut question.options {
                    cut_value(&mut option.description, JsonStyle::Inline)?;
                }
            }
            QuestionPart::OptionNames => {
                for option in &mut question.options {
                    option.key = cut_text(&option.key)?;
                }
            }
        }
        Ok(())
    }

    /// Counts the tokens that the uncut prompts would have, with their common prefix counted once.
    ///
    /// The middle of the record is the same in every prompt. So the prompts are rendered with only
    /// the record's two edges, and the middle's tokens are added once.
    pub fn count_uncut_tokens(&self, questions: &[Question]) -> Result<usize, PromptError> {
        let tokenizer = self.prompter.tokenizer();
        let text = self.escaped_text.as_str();
        let head_end = text.floor_char_boundary(EDGE_BYTES);
        let tail_start = text.floor_char_boundary(text.len().saturating_sub(EDGE_BYTES));
        let edges = [&text[..head_end], &text[tail_start.max(head_end)..]].concat();

        let mut sequences: Vec<Vec<u32>> = Vec::new();
        for question in questions {
            let prompt_text = self.prompter.render(&edges, question, self.media)?;
            sequences.push(tokenizer.encode_in_pieces(&prompt_text)?);
        }
        let prompt_tokens = Usage::sharing_a_prefix(sequences.iter().map(Vec::as_slice))
            + self.media.added_tokens();
        let record_tokens = tokenizer.encode_in_pieces(text)?.len();
        let edge_tokens = tokenizer.encode(&edges)?.len();
        Ok((prompt_tokens + record_tokens).saturating_sub(edge_tokens))
    }
}

/// The cuts to try in turn, each as a part and a limit in tokens. The instructions go first, then
/// the descriptions, and then the names. Each part's limit shrinks by an eighth at a time.
fn question_cuts(context: usize, option_count: usize) -> Vec<(QuestionPart, usize)> {
    let tokens_per_option = context / option_count;
    let mut cuts = Vec::new();
    for (part, mut limit) in [
        (QuestionPart::Instructions, context),
        (QuestionPart::Descriptions, tokens_per_option),
        (QuestionPart::OptionNames, tokens_per_option),
    ] {
        while limit > MIN_PART_TOKENS {
            cuts.push((part, limit));
            limit = limit * 7 / 8;
        }
        cuts.push((part, MIN_PART_TOKENS));
    }
    cuts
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
