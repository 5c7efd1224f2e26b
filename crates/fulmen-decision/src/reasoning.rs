//! Reasoned answers: the model writes an analysis of a question, and is then asked it with that in view.

use serde::{Deserialize, Serialize};

use crate::frame::Frame;
use crate::images::Scene;
use crate::{Generation, Prompt, Prompter, RequestError};

/// The longest analysis, as in H2O's client.
pub const MAX_ANALYSIS_TOKENS: usize = 256;
/// Tokens can merge differently where two texts meet.
const SEAM_TOKENS: usize = 8;

/// A contract's `[reasoning]`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ReasoningRules {
    /// The system's text while the analysis is written.
    pub system: String,
    /// What then follows the user's turn.
    pub request: String,
    /// What stands before and after the analysis, at the end of the user's turn, when the answer is read.
    pub around_analysis: [String; 2],
    /// The control tokens that end an analysis, besides the one that ends a turn.
    pub stop: Vec<String>,
}

pub(crate) struct Reasoner<'a> {
    prompter: &'a Prompter,
    rules: &'a ReasoningRules,
}

impl<'a> Reasoner<'a> {
    pub fn new(prompter: &'a Prompter) -> Result<Self, RequestError> {
        let rules = prompter
            .contract()
            .reasoning
            .as_ref()
            .ok_or_else(|| Self::lacking("a [reasoning] table"))?;
        Ok(Self { prompter, rules })
    }

    fn lacking(what: &str) -> RequestError {
        RequestError::Setting(format!(
            "reasoning is not served: the contract needs {what}; mend it, or leave out reasoning"
        ))
    }

    fn parts<'p>(&self, first: &'p Prompt) -> Result<[&'p str; 3], RequestError> {
        self.prompter
            .frame
            .split(&first.text)
            .ok_or_else(|| Self::lacking(Frame::NEEDS))
    }

    /// What a plain prompt must leave free of the context, for an analysis of `limit` tokens.
    pub fn reserve(&self, limit: usize) -> Result<usize, RequestError> {
        let ReasoningRules {
            system,
            request,
            around_analysis,
            ..
        } = self.rules;
        let count = |text: String| {
            self.prompter
                .tokenizer()
                .encode(&text)
                .map(|tokens| tokens.len())
                .map_err(RequestError::Malformed)
        };
        Ok(limit
            + count(self.prompter.frame.around(system, request))?
                .max(count(around_analysis.concat())?)
            + SEAM_TOKENS)
    }

    /// Asks for an analysis of the question with this `id` and plain prompt.
    pub fn start(
        &self,
        id: &str,
        first: &Prompt,
        limit: usize,
    ) -> Result<Generation, RequestError> {
        let turn = [self.parts(first)?[1], &self.rules.request].concat();
        let prompt = self.prompter.encode(
            id,
            self.prompter.frame.around(&self.rules.system, &turn),
            &Scene::default(),
        )?;
        let ends = self
            .rules
            .stop
            .iter()
            .chain([&self.prompter.frame.after_user]);
        Ok(Generation::free(
            prompt,
            limit,
            ends.filter_map(|end| self.prompter.tokenizer().leading_control(end))
                .collect(),
        ))
    }

    /// The analysis, and the prompt with it. As text it can take more tokens than it did, and then loses its end.
    pub fn finish(
        &self,
        id: &str,
        first: &Prompt,
        written: &Generation,
    ) -> Result<(String, Prompt), RequestError> {
        let (tokenizer, [before, turn, after]) = (self.prompter.tokenizer(), self.parts(first)?);
        let ([lead, closing], mut analysis) = (
            &self.rules.around_analysis,
            tokenizer.decode(&written.token_ids).trim().to_owned(),
        );
        loop {
            let text = [
                before,
                turn,
                lead,
                &tokenizer.escape(&analysis),
                closing,
                after,
            ]
            .concat();
            match self.prompter.encode(id, text, &Scene::default()) {
                Err(RequestError::TooLong { .. }) if !analysis.is_empty() => {
                    analysis.truncate(analysis.floor_char_boundary(analysis.len() * 7 / 8))
                }
                encoded => {
                    let (mut prompt, encoded) = (first.clone(), encoded?);
                    (prompt.text, prompt.token_ids) = (encoded.text, encoded.token_ids);
                    return Ok((analysis, prompt));
                }
            }
        }
    }
}
