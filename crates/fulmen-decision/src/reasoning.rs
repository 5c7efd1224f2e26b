//! Reasoned answers: the model first generates an analysis of a question, and is then asked the
//! question with that analysis in the prompt.

use crate::chat_format::SplitPrompt;
use crate::contract::ReasoningRules;
use crate::error::{RequestError, RequestSettingError};
use crate::generation::Generation;
use crate::images::PromptMedia;
use crate::prompt::Prompt;
use crate::prompter::Prompter;

/// A margin for the places where two texts meet, since tokens can merge differently there.
const BOUNDARY_TOKENS: usize = 8;

/// One question's analysis.
#[derive(Clone, Debug)]
pub(crate) struct QuestionAnalysis {
    pub generation: Generation,
    /// The generated text, once [`Reasoner::finish`] has put it into the question's prompt.
    pub text: Option<String>,
}

/// Makes the two prompts of a reasoned answer out of the question's plain prompt.
pub(crate) struct Reasoner<'a> {
    prompter: &'a Prompter,
    rules: &'a ReasoningRules,
}

impl<'a> Reasoner<'a> {
    /// Fails if the contract has no `[reasoning]` table.
    pub fn new(prompter: &'a Prompter) -> Result<Self, RequestError> {
        match &prompter.contract().reasoning {
            Some(rules) => Ok(Self { prompter, rules }),
            None => Err(RequestSettingError::ReasoningNeedsTable.into()),
        }
    }

    /// How many tokens of the context a plain prompt must leave free, so that both prompts fit with
    /// an analysis of `max_tokens`.
    pub fn reserved_tokens(&self, max_tokens: usize) -> Result<usize, RequestError> {
        let chat_format = self.prompter.chat_format();
        let added_to_ask = chat_format.render(&self.rules.system, &self.rules.request);
        let added_to_answer = self.rules.around_analysis.concat();
        let asking_tokens = self.count_tokens(&added_to_ask)?;
        let answering_tokens = self.count_tokens(&added_to_answer)?;
        Ok(max_tokens + asking_tokens.max(answering_tokens) + BOUNDARY_TOKENS)
    }

    /// Prepares the generation of an analysis of up to `max_tokens`.
    pub fn start(
        &self,
        question_id: &str,
        plain_prompt: &Prompt,
        max_tokens: usize,
    ) -> Result<QuestionAnalysis, RequestError> {
        let chat_format = self.prompter.chat_format();
        let user_text = [
            self.split(plain_prompt)?.user_text,
            self.rules.request.as_str(),
        ]
        .concat();
        let text = chat_format.render(&self.rules.system, &user_text);
        let prompt = self
            .prompter
            .encode(question_id, text, &PromptMedia::default())?;

        // `after_user` starts with the control token that ends a turn.
        let stop_texts = self.rules.stop.iter().chain([&chat_format.after_user]);
        let stop_ids = stop_texts
            .filter_map(|text| self.prompter.tokenizer().leading_control_token(text))
            .collect();
        Ok(QuestionAnalysis {
            generation: Generation::free(prompt, max_tokens, stop_ids),
            text: None,
        })
    }

    /// Decodes a generated analysis, stores its text, and returns the prompt that includes it.
    ///
    /// The text can encode to more tokens than were generated. If the prompt is then too long, the
    /// analysis loses its last eighth until the prompt fits.
    pub fn finish(
        &self,
        question_id: &str,
        plain_prompt: &Prompt,
        analysis: &mut QuestionAnalysis,
    ) -> Result<Prompt, RequestError> {
        let tokenizer = self.prompter.tokenizer();
        let plain = self.split(plain_prompt)?;
        let [before_analysis, after_analysis] = &self.rules.around_analysis;
        let decoded = tokenizer.decode(&analysis.generation.token_ids);
        let mut kept = decoded.trim();
        let encoded = loop {
            let text = [
                plain.before,
                plain.user_text,
                before_analysis.as_str(),
                tokenizer.escape(kept).as_str(),
                after_analysis.as_str(),
                plain.after,
            ]
            .concat();
            match self
                .prompter
                .encode(question_id, text, &PromptMedia::default())
            {
                Err(RequestError::TooLong { .. }) if !kept.is_empty() => {
                    kept = &kept[..kept.floor_char_boundary(kept.len() * 7 / 8)];
                }
                result => break result?,
            }
        };
        analysis.text = Some(kept.to_owned());
        Ok(Prompt {
            text: encoded.text,
            token_ids: encoded.token_ids,
            ..plain_prompt.clone()
        })
    }

    fn split<'p>(&self, prompt: &'p Prompt) -> Result<SplitPrompt<'p>, RequestSettingError> {
        self.prompter
            .chat_format()
            .split(&prompt.text)
            .ok_or(RequestSettingError::ReasoningNeedsUserTurn)
    }

    fn count_tokens(&self, text: &str) -> Result<usize, RequestError> {
        let token_ids = self.prompter.tokenizer().encode(text);
        Ok(token_ids.map_err(RequestError::malformed)?.len())
    }
}
