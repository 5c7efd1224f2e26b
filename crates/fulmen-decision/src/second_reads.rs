//! Which further reads an unsure answer gets.

use crate::images::Scene;
use crate::json::Json;
use crate::reread::Subject;
use crate::{
    Inquiry, Orders, OrdersGate, Pass, Policy, Prompt, Prompter, Question, QuestionType,
    RequestError, Rereader,
};

impl Inquiry {
    /// A second read that would not fit the context is left out.
    pub(crate) fn second_reads(
        &self,
        at: usize,
        state: &str,
        prompter: &Prompter,
        policy: &Policy,
    ) -> Result<Vec<(Pass, Prompt, bool)>, RequestError> {
        let (profile, shortened) = (&policy.profile, self.shortened[at].as_ref());
        let question =
            shortened.map_or(&self.request.questions[at], |shortened| &shortened.question);
        let mut ranked = self.probabilities(&self.readings[at]);
        ranked.sort_by(|a, b| b.total_cmp(a));
        let [top, second, ..] = ranked[..] else {
            return Ok(Vec::new());
        };
        let mut reads = Vec::new();

        let mut read = |pass: Pass, question: &Question, scene: &Scene| {
            let record = prompter
                .tokenizer()
                .escape(shortened.map_or(state, |shortened| &shortened.record));
            match prompter.prompt(&record, question, scene) {
                Err(RequestError::TooLong { .. }) => Ok(()),
                prompt => prompt.map(|prompt| reads.push((pass, prompt, pass == Pass::Reversed))),
            }
        };

        let has_images = !self.request.images.is_empty();
        let orders = self
            .request
            .orders
            .or(profile.image_orders.filter(|_| has_images))
            .unwrap_or(profile.orders);
        let wants_reversal = match (orders, profile.orders_gate) {
            (Orders::One, _) => false,
            (Orders::Two, _) => true,
            (Orders::Auto, OrdersGate::Cutoff) => top < profile.orders_cutoff,
            (Orders::Auto, OrdersGate::Margin) => top - second < profile.orders_margin,
        };
        if wants_reversal && question.kind == QuestionType::Choice {
            let mut reversed = question.clone();
            reversed.options.reverse();
            read(Pass::Reversed, &reversed, &self.scene)?;
        }

        if has_images {
            if top < profile.image_reread_below && question.kind != QuestionType::Noul {
                self.larger_scene(prompter, profile.image_reread_tokens)
                    .iter()
                    .try_for_each(|scene| read(Pass::ImageReread, question, scene))?;
            }
            return Ok(reads);
        }

        let is_short =
            profile.reread_max_tokens == 0 || self.billed_tokens <= profile.reread_max_tokens;
        let is_wanted = |rereader: &&Rereader| {
            is_short && top < profile.reread_below && rereader.covers(question.kind)
        };
        if let Some(rereader) = policy.rereader.as_ref().filter(is_wanted) {
            let record = shortened.map(|shortened| Json::String(shortened.record.clone()));
            let state = record.as_ref().unwrap_or(&self.request.state);
            let subject = Subject {
                state,
                question,
                first: &self.readings[at].prompt,
                questions: &self.request.questions,
            };
            let prompt = rereader
                .prompt(prompter, subject)
                .map_err(RequestError::Malformed)?;
            reads.extend(prompt.map(|(prompt, is_reversed)| (Pass::Reread, prompt, is_reversed)));
        }
        Ok(reads)
    }

    /// The images at a budget of `tokens`, if that shows more of any.
    fn larger_scene(&self, prompter: &Prompter, tokens: usize) -> Option<Scene> {
        let sight = prompter.sight().ok().filter(|_| tokens > 0)?;
        let scene = sight
            .scene(&self.request.images, &sight.sizing.with_tokens(tokens), Ok)
            .ok()?;
        (scene.added_tokens() > self.scene.added_tokens()).then_some(scene)
    }
}
