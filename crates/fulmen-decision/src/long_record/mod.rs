//! Fitting a record into a question's prompt: whole, selected, cut to its head and tail, or refused.

mod ranking;
mod selection;
mod units;

use crate::images::Scene;
use crate::json::{Json, JsonStyle};
use crate::{Profile, Prompt, Prompter, Question, RequestError, Selector, Usage};
use selection::Index;

/// Tokens at the record's edges may merge with the prompt's own.
const SAFETY_TOKENS: usize = 16;
/// With less room than this, the record is left out.
const LEAST_ROOM: usize = 64;
/// No part of a question is cut shorter.
const LEAST_PART_TOKENS: usize = 16;
/// This many bytes at each end of a record are enough to tokenize its edges as the whole would.
const EDGE_BYTES: usize = 1024;
const HEAD_TAIL_JOINT: &str = "\n...\n";

/// How a prompt was shortened, in H2O's words where it has some.
const SELECTED: &str = "bm25 (selector v2)";
const NO_MATCH: &str = "no match; head+tail";
const HEAD_TAIL: &str = "head+tail";
const DROPPED: &str = "record dropped; the question fills the context";

/// A request's record, and what has been learnt about it for earlier questions.
pub(crate) struct Record<'a> {
    prompter: &'a Prompter,
    state: &'a Json,
    scene: &'a Scene,
    selector: Selector,
    limit: Option<usize>,
    text: String,
    escaped: String,
    /// Whether it is over the limit, or alone over the context.
    is_long: bool,
    /// Empty until it is needed.
    token_ends: Vec<usize>,
    index: Option<Index>,
}

/// A question as it is read.
#[derive(Clone, Debug)]
pub(crate) struct Fitted {
    pub prompt: Prompt,
    /// Absent if the record and the question are whole.
    pub shortened: Option<Shortened>,
}

#[derive(Clone, Debug)]
pub(crate) struct Shortened {
    pub method: &'static str,
    pub record: String,
    pub question: Question,
}

impl<'a> Record<'a> {
    pub fn new(
        prompter: &'a Prompter,
        state: &'a Json,
        profile: &Profile,
        scene: &'a Scene,
    ) -> Result<Self, RequestError> {
        let (text, limit) = (
            prompter.state_text(state),
            profile.state_limit(prompter.context()),
        );
        let tokenizer = prompter.tokenizer();
        let is_long = match (limit, profile.selector) {
            (None, Selector::None) => false,
            _ => tokenizer
                .exceeds(&text, limit.unwrap_or(prompter.context()))
                .map_err(RequestError::Malformed)?,
        };
        if let Some(limit) = limit.filter(|_| is_long && profile.selector == Selector::None) {
            return Err(RequestError::RecordTooLong { limit });
        }
        let (escaped, selector) = (tokenizer.escape(&text), profile.selector);
        Ok(Self {
            prompter,
            state,
            scene,
            selector,
            limit,
            text,
            escaped,
            is_long,
            token_ends: Vec::new(),
            index: None,
        })
    }

    /// Whether the record, as `fitted` reads it, has more than `limit` tokens.
    pub fn exceeds(&self, fitted: &Fitted, limit: usize) -> Result<bool, RequestError> {
        let text = fitted
            .shortened
            .as_ref()
            .map_or(&self.escaped, |shortened| &shortened.record);
        let is_possible = fitted.prompt.token_ids.len() > limit;
        Ok(is_possible
            && self
                .prompter
                .tokenizer()
                .exceeds(text, limit)
                .map_err(RequestError::Malformed)?)
    }

    pub fn fit(&mut self, question: &Question) -> Result<Fitted, RequestError> {
        if !self.is_long {
            match self.prompter.prompt(&self.escaped, question, self.scene) {
                Err(RequestError::TooLong { .. }) if self.selector != Selector::None => {}
                whole => {
                    return Ok(Fitted {
                        prompt: whole?,
                        shortened: None,
                    });
                }
            }
        }
        let context = self.prompter.context();
        let mut room = match self.prompter.prompt("", question, self.scene) {
            Err(RequestError::TooLong { .. }) => 0,
            bare => {
                context.saturating_sub(bare?.token_ids.len() + self.scene.reserve + SAFETY_TOKENS)
            }
        };
        while room >= LEAST_ROOM {
            let budget = room.min(self.limit.unwrap_or(room));
            let (record, method) = self
                .shorten(question, budget)
                .map_err(RequestError::Malformed)?;
            match self.prompter.prompt(
                &self.prompter.tokenizer().escape(&record),
                question,
                self.scene,
            ) {
                // Escaping can multiply a record's length, so one step never takes more than half.
                Err(RequestError::TooLong { tokens, .. }) => {
                    room = budget.saturating_sub(tokens - context + 8).max(budget / 2)
                }
                fits => {
                    return Ok(Fitted {
                        prompt: fits?,
                        shortened: Some(Shortened {
                            method,
                            record,
                            question: question.clone(),
                        }),
                    });
                }
            }
        }
        self.cut_question(question.clone())
    }

    fn shorten(
        &mut self,
        question: &Question,
        budget: usize,
    ) -> Result<(String, &'static str), String> {
        let tokenizer = self.prompter.tokenizer();
        if self.selector == Selector::Bm25 {
            let index = match self.index.take().filter(|index| index.suits(budget)) {
                Some(index) => index,
                None => Index::new(self.state, budget, tokenizer)?,
            };
            if let Some(selected) = self
                .index
                .insert(index)
                .select(question, budget, tokenizer)?
            {
                return Ok((selected, SELECTED));
            }
        }
        if self.token_ends.is_empty() {
            self.token_ends = tokenizer.token_ends(&self.text)?;
        }
        let cut = head_and_tail(&self.text, &self.token_ends, budget);
        Ok((
            cut,
            if self.selector == Selector::Bm25 {
                NO_MATCH
            } else {
                HEAD_TAIL
            },
        ))
    }

    /// With no record, shortens the instructions, then the descriptions, then the names, until the prompt fits.
    fn cut_question(&self, mut question: Question) -> Result<Fitted, RequestError> {
        let (tokenizer, context) = (self.prompter.tokenizer(), self.prompter.context());
        let cut = |text: &str, limit| {
            tokenizer
                .token_ends(text)
                .map(|ends| head_and_tail(text, &ends, limit))
                .map_err(RequestError::Malformed)
        };
        let limits = |first: usize| {
            let shrinking = std::iter::successors(Some(first), |limit| Some(limit * 7 / 8));
            shrinking
                .take_while(|&limit| limit > LEAST_PART_TOKENS)
                .chain([LEAST_PART_TOKENS])
        };
        let each = context / question.options.len();
        let steps = limits(context).map(|limit| (Part::Instructions, limit));
        let mut steps = steps.chain(
            [Part::Descriptions, Part::Names]
                .into_iter()
                .flat_map(|part| limits(each).map(move |limit| (part, limit))),
        );
        loop {
            let (part, limit) = match (
                self.prompter.prompt("", &question, self.scene),
                steps.next(),
            ) {
                (Err(RequestError::TooLong { .. }), Some(step)) => step,
                (prompt, _) => {
                    return Ok(Fitted {
                        prompt: prompt?,
                        shortened: Some(Shortened {
                            method: DROPPED,
                            record: String::new(),
                            question,
                        }),
                    });
                }
            };
            let shorten = |text: &mut Json, style| {
                if *text != Json::Null {
                    *text = Json::String(cut(&text.to_text(style), limit)?);
                }
                Ok::<_, RequestError>(())
            };
            match part {
                Part::Instructions => question.instructions.iter_mut().try_for_each(|text| {
                    shorten(text, self.prompter.contract().instructions_json)
                })?,
                Part::Descriptions => question
                    .options
                    .iter_mut()
                    .try_for_each(|option| shorten(&mut option.description, JsonStyle::Inline))?,
                Part::Names => question
                    .options
                    .iter_mut()
                    .try_for_each(|option| cut(&option.key, limit).map(|key| option.key = key))?,
            }
        }
    }

    /// The tokens that the uncut prompts have, with their common prefix counted once.
    pub fn billed_tokens(&self, questions: &[Question]) -> Result<usize, String> {
        let (text, tokenizer) = (&self.escaped, self.prompter.tokenizer());
        // The middle of the record is the same in every prompt, so it is tokenized only once.
        let head = text.floor_char_boundary(EDGE_BYTES);
        let edges = [
            &text[..head],
            &text[text
                .floor_char_boundary(text.len().saturating_sub(EDGE_BYTES))
                .max(head)..],
        ]
        .concat();
        let prompts = questions.iter().map(|question| {
            tokenizer.encode_long(&self.prompter.render(&edges, question, self.scene)?)
        });
        let prompts = prompts.collect::<Result<Vec<_>, _>>()?;
        let with_edges =
            Usage::sharing_a_prefix(prompts.iter().map(Vec::as_slice)) + self.scene.added_tokens();
        Ok((with_edges + tokenizer.encode_long(text)?.len())
            .saturating_sub(tokenizer.encode(&edges)?.len()))
    }
}

#[derive(Clone, Copy)]
enum Part {
    Instructions,
    Descriptions,
    Names,
}

/// The first and the last half of `limit` tokens, given the byte at which each token ends.
fn head_and_tail(text: &str, token_ends: &[usize], limit: usize) -> String {
    if token_ends.len() <= limit {
        return text.into();
    }
    let [head_end, tail_start] = [limit / 2, token_ends.len() - limit / 2]
        .map(|tokens| text.floor_char_boundary(token_ends[..tokens].last().copied().unwrap_or(0)));
    [&text[..head_end], HEAD_TAIL_JOINT, &text[tail_start..]].concat()
}
