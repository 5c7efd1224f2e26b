//! Runs every code path once before a server reports that it is healthy, so that no request has to
//! wait for a kernel to compile.
//!
//! A *replica* is one whole copy of the model. A *second read* asks a question again, in another
//! form, after an unsure answer.

use std::time::Instant;

use fulmen_decision::{AttentionMode, Generation, Inquiry, Orders, Prompt, Request, RequestError};
use serde_json::{Value, json};

use crate::caller::Caller;
use crate::decider::Decider;
use crate::engine::Engine;
use crate::error::EngineError;
use crate::parallel::map_on_threads;

/// The smallest image, with which the warm-up runs the vision tower.
const ONE_PIXEL_PNG: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptV\
                             AAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg==";

/// The lengths of the warm-up records, in eighths of a forward pass.
const RECORD_LENGTHS_IN_EIGHTHS: [usize; 5] = [0, 1, 2, 4, 8];
/// Small passes are run with up to this many questions. Larger passes need no run of their own, as
/// the sample requests cover them.
const MAX_SMALL_PASS_QUESTIONS: u32 = 128;

impl Decider {
    /// Warms up every replica. On a GPU, this compiles the kernels, unless an earlier run has
    /// cached them.
    pub fn warm_up(&self) -> Result<(), EngineError> {
        let results = map_on_threads(&self.engines, |engine| self.warm_up_engine(engine));
        results.into_iter().collect()
    }

    fn warm_up_engine(&self, engine: &Engine) -> Result<(), EngineError> {
        // The CPU backend compiles nothing for a new shape or mask, so more than one request would
        // only delay the start of a large model.
        if engine.ops().uses_cpu_kernels() {
            return self.run_sample_request(engine, json!("ok"), AttentionMode::Causal);
        }

        // Burn compiles its kernels again each time a tensor's size doubles, and for each vector
        // width that divides the tensor's last dimension.
        let mut records = Vec::new();
        for eighths in RECORD_LENGTHS_IN_EIGHTHS {
            // Any word would do that is a single token, as "so" is.
            let words = 1 + eighths * engine.pass_tokens / 8;
            records.push(json!("so ".repeat(words)));
        }
        if self.files.vision.is_some() {
            records.push(json!([ONE_PIXEL_PNG]));
        }
        for record in records {
            for mode in self.modes() {
                self.run_sample_request(engine, record.clone(), mode)?;
            }
        }
        self.run_small_passes(engine)?;
        self.generate_two_tokens(engine)
    }

    /// Runs passes with one token for each question, which are smaller than any sample request's.
    fn run_small_passes(&self, engine: &Engine) -> Result<(), EngineError> {
        let system_prefix = self.files.prompter.system_prefix();
        for power in 0..=MAX_SMALL_PASS_QUESTIONS.ilog2() {
            let questions: u32 = 1 << power;
            let sequences: Vec<Vec<u32>> = (0..questions)
                .map(|token| [system_prefix, &[token]].concat())
                .collect();
            let sequences: Vec<&[u32]> = sequences.iter().map(Vec::as_slice).collect();
            // The number of labels is the logits' last dimension. The widest vectors that divide
            // these three numbers hold 2, 1 and 4 values. The token ids themselves do not matter.
            for labels in [&[0, 1][..], &[0, 1, 2], &[0, 1, 2, 3]] {
                engine.run(&sequences, &vec![labels; sequences.len()])?;
            }
        }
        Ok(())
    }

    /// Runs the code that generates text. The first token comes from the prompt's pass, and the
    /// second from a pass that continues the prompt's KV cache.
    fn generate_two_tokens(&self, engine: &Engine) -> Result<(), EngineError> {
        let mut prompt = Prompt::of_labels(Vec::new());
        prompt.token_ids = [self.files.prompter.system_prefix(), &[0]].concat();
        let mut generation = Generation::free(prompt, 2, Vec::new());
        engine.generate(vec![&mut generation], Caller::PATIENT)
    }

    /// Asks two questions about `record`, and forces each second read that the profile has: with
    /// the options in a second order, with the record shown twice, or with larger images.
    fn run_sample_request(
        &self,
        engine: &Engine,
        record: Value,
        mode: AttentionMode,
    ) -> Result<(), EngineError> {
        // Every answer has a confidence below 1, and so is read again.
        let mut policy = self.policy.clone();
        policy.profile.reread_below = 1.0;
        policy.profile.image_reread_below = 1.0;

        let questions = json!({"c": {"criteria": {"a": null, "b": null}}, "n": {"type": "noul"}});
        let body = json!({"state": record, "questions": questions});
        let mut request = Request::parse(&body.to_string())?;
        request.attention_mode = Some(mode);
        // If the profile ever asks with the options in a second order, do so now.
        request.orders = (policy.profile.orders != Orders::One).then_some(Orders::Two);

        let prompter = &self.files.prompter;
        let prepared = Inquiry::new(
            request,
            prompter,
            &policy,
            &Default::default(),
            Instant::now(),
            &|| true,
        );
        let mut inquiry = match prepared {
            Ok(inquiry) => inquiry,
            // The server would refuse such a request too, so there is nothing to warm up.
            Err(
                RequestError::TooLong { .. }
                | RequestError::RecordTooLong { .. }
                | RequestError::NoRoomForRecord { .. }
                | RequestError::Images(_),
            ) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        while inquiry.pending().next().is_some() {
            let prompts: Vec<&Prompt> = inquiry.pending().collect();
            let logits = engine.read(&prompts, inquiry.pending_mode())?;
            inquiry.receive_logits(&mut logits.into_iter(), prompter, &policy, &|| true)?;
        }
        Ok(())
    }
}
