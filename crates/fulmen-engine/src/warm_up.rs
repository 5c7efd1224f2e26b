//! Every path once before a server reports healthy, so that no caller pays for a first use.

use std::time::Instant;

use fulmen_decision::{
    AttentionMode, Generation, Inquiry, Orders, Policy, Profile, Prompt, Request, RequestError,
};
use serde_json::{Value, json};

use crate::{Decider, Engine, EngineError, side_by_side};

/// A PNG file of one pixel.
const DOT: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg==";

/// With this many in a pass, no tensor is small any more.
const SWEPT_QUESTIONS: u32 = 128;

impl Decider {
    /// On a GPU, this compiles the kernels, unless an earlier run has cached them.
    pub fn warm_up(&self) -> Result<(), EngineError> {
        side_by_side(&self.engines, |engine| self.warm(engine))
            .into_iter()
            .collect()
    }

    fn warm(&self, engine: &Engine) -> Result<(), EngineError> {
        // The CPU's kernels have no first use for a new shape or mask, and a large model would only be ready later.
        if engine.ops().is_tuned() {
            return self.rehearse(engine, json!("ok"), AttentionMode::Causal);
        }
        // Burn compiles its own kernels anew as a tensor doubles, and by what divides its width.
        let texts = [0, 1, 2, 4, 8]
            .map(|eighths| json!("so ".repeat(1 + eighths * engine.pass_tokens / 8)));
        for state in texts
            .into_iter()
            .chain(self.package.vision.as_ref().map(|_| json!([DOT])))
        {
            self.modes()
                .into_iter()
                .try_for_each(|mode| self.rehearse(engine, state.clone(), mode))?;
        }
        self.sweep_small_passes(engine)?;
        let mut prompt = Prompt::of_labels(Vec::new());
        prompt.token_ids = [self.package.prompter.opening(), &[0]].concat();
        engine.generate(vec![&mut Generation::free(prompt, 2, Vec::new())], &|| true)
    }

    /// Passes of one token for each question, which are smaller than those of any rehearsal.
    fn sweep_small_passes(&self, engine: &Engine) -> Result<(), EngineError> {
        let opening = self.package.prompter.opening();
        for questions in (0..=SWEPT_QUESTIONS.ilog2()).map(|power| 1 << power) {
            let prompts = Vec::from_iter((0..questions).map(|token| [opening, &[token]].concat()));
            let prompts = Vec::from_iter(prompts.iter().map(Vec::as_slice));
            for labels in [&[0, 1][..], &[0, 1, 2], &[0, 1, 2, 3]] {
                engine.run(&prompts, &vec![labels; prompts.len()])?;
            }
        }
        Ok(())
    }

    /// Two questions about `state`, with every second read that the profile has.
    fn rehearse(
        &self,
        engine: &Engine,
        state: Value,
        mode: AttentionMode,
    ) -> Result<(), EngineError> {
        let questions = json!({"c": {"criteria": {"a": null, "b": null}}, "n": {"type": "noul"}});
        let profile = Profile {
            reread_below: 1.0,
            ..self.policy.profile.clone()
        };
        let (eager, prompter) = (
            Policy {
                profile,
                ..self.policy.clone()
            },
            &self.package.prompter,
        );
        let mut request =
            Request::parse(&json!({"state": state, "questions": questions}).to_string())?;
        (request.attention_mode, request.orders) = (
            Some(mode),
            Some(Orders::Two).filter(|_| eager.profile.orders != Orders::One),
        );
        let mut inquiry = match Inquiry::new(
            request,
            prompter,
            &eager,
            &Default::default(),
            Instant::now(),
            &|| true,
        ) {
            // The server would refuse this too.
            Err(
                RequestError::TooLong { .. }
                | RequestError::RecordTooLong { .. }
                | RequestError::Images(_),
            ) => return Ok(()),
            inquiry => inquiry?,
        };
        while inquiry.pending().next().is_some() {
            let logits = engine.read(&Vec::from_iter(inquiry.pending()), inquiry.pending_mode())?;
            inquiry.receive(&mut logits.into_iter(), prompter, &eager)?;
        }
        Ok(())
    }
}
