//! Decides which further reads a question gets after its first.
//!
//! A question is *unsure* if its first read misses a threshold of the profile. It may then be read
//! with its options reversed, with the record shown twice (a *re-read*), or with larger images. A
//! second read that would not fit the context is left out.

use super::read::{QuestionRead, ReadKind};
use super::{Inquiry, ServingPolicy};
use crate::error::RequestError;
use crate::images::{ImageDecoding, PromptMedia};
use crate::json::Json;
use crate::profile::{Orders, OrdersGate, Profile};
use crate::prompter::Prompter;
use crate::question::{Question, QuestionType};
use crate::reread::{RereadInput, Rereader};

impl Inquiry {
    /// Adds the second reads of every question. The first reads must be done.
    pub(super) fn add_second_reads(
        &mut self,
        prompter: &Prompter,
        policy: &ServingPolicy,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(), RequestError> {
        let whole_record = prompter.record_text(&self.request.state);
        let mut total_tokens = 0;
        for question_index in 0..self.request.questions.len() {
            for read in self.second_reads(question_index, &whole_record, prompter, policy)? {
                total_tokens += read.prompt.token_ids.len();
                RequestError::check_total_tokens(total_tokens)?;
                self.reads.push(read);
                if !is_wanted() {
                    return Err(RequestError::Abandoned);
                }
            }
        }
        Ok(())
    }

    /// The second reads of one question. `whole_record` is the record as text, not yet escaped.
    fn second_reads(
        &self,
        question_index: usize,
        whole_record: &str,
        prompter: &Prompter,
        policy: &ServingPolicy,
    ) -> Result<Vec<QuestionRead>, RequestError> {
        // A second read could change an automated answer into one that no threshold was tested on.
        // Only the request's own wish for both orders comes before that.
        if self.request.orders != Some(Orders::Two) && self.first_read_is_promised(question_index) {
            return Ok(Vec::new());
        }
        let profile = &policy.profile;
        let mut probabilities = self.probabilities(&self.reads[question_index]);
        probabilities.sort_by(|a, b| b.total_cmp(a));
        let [top, runner_up, ..] = probabilities[..] else {
            // A question with one option is never unsure.
            return Ok(Vec::new());
        };

        // A second read sees the same record as the first, shortened or not.
        let record = match &self.shortened[question_index] {
            Some(shortened) => shortened.record.as_str(),
            None => whole_record,
        };
        let question = &*self.request.questions[question_index];
        let read_if_it_fits = |kind: ReadKind, question: &Question, media: &PromptMedia| {
            let escaped_record = prompter.tokenizer().escape(record);
            match prompter.prompt(&escaped_record, question, media) {
                Ok(prompt) => Ok(Some(QuestionRead::new(question_index, kind, prompt))),
                Err(RequestError::TooLong { .. }) => Ok(None),
                Err(error) => Err(error),
            }
        };

        let mut reads: Vec<QuestionRead> = Vec::new();
        if question.kind == QuestionType::Choice && self.wants_reversal(profile, top, runner_up) {
            let mut reversed = question.clone();
            reversed.options.reverse();
            reads.extend(read_if_it_fits(ReadKind::Reversed, &reversed, &self.media)?);
        }

        if self.has_images() {
            if top < profile.image_reread_below
                && question.kind != QuestionType::Noul
                && let Some(media) = self.larger_images(prompter, profile.image_reread_tokens)
            {
                reads.extend(read_if_it_fits(ReadKind::ImageReread, question, &media)?);
            }
            return Ok(reads);
        }

        let is_short_enough =
            profile.reread_max_tokens == 0 || self.billed_tokens <= profile.reread_max_tokens;
        if top < profile.reread_below
            && is_short_enough
            && let Some(rereader) = &policy.rereader
            && rereader.covers(question.kind)
        {
            reads.extend(self.reread(question_index, question, rereader, prompter)?);
        }
        Ok(reads)
    }

    /// Whether a choice is also read with its options reversed, given the two largest probabilities
    /// of its first read.
    fn wants_reversal(&self, profile: &Profile, top: f64, runner_up: f64) -> bool {
        let profile_orders = match profile.image_orders {
            Some(image_orders) if self.has_images() => image_orders,
            _ => profile.orders,
        };
        match self.request.orders.unwrap_or(profile_orders) {
            Orders::One => false,
            Orders::Two => true,
            Orders::Auto => match profile.orders_gate {
                OrdersGate::Cutoff => top < profile.orders_cutoff,
                OrdersGate::Margin => top - runner_up < profile.orders_margin,
            },
        }
    }

    /// The request's images at a budget of `tokens` each, if they then take more tokens than in the
    /// first read. A budget of 0 turns image re-reads off.
    fn larger_images(&self, prompter: &Prompter, tokens: usize) -> Option<PromptMedia> {
        if tokens == 0 {
            return None;
        }
        let support = prompter.image_support().ok()?;
        let sizing = support.sizing.with_tokens(tokens);
        let media = support
            .media(&self.request.images, &sizing, ImageDecoding::Deferred)
            .ok()?;
        (media.added_tokens() > self.media.added_tokens()).then_some(media)
    }

    /// The read that shows the record twice, unless its prompt cannot be made.
    fn reread(
        &self,
        question_index: usize,
        question: &Question,
        rereader: &Rereader,
        prompter: &Prompter,
    ) -> Result<Option<QuestionRead>, RequestError> {
        let shortened_record = self.shortened[question_index]
            .as_ref()
            .map(|shortened| Json::String(shortened.record.clone()));
        let input = RereadInput {
            record: shortened_record.as_ref().unwrap_or(&self.request.state),
            question,
            first_prompt: &self.reads[question_index].prompt,
            all_questions: &self.request.questions,
        };
        let prompt = rereader
            .prompt(prompter, &input)
            .map_err(RequestError::malformed)?;
        Ok(prompt.map(|prompt| QuestionRead {
            is_reversed: rereader.reverses_options(question.kind),
            ..QuestionRead::new(question_index, ReadKind::Reread, prompt)
        }))
    }
}
