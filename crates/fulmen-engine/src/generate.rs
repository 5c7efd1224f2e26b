//! Greedy generation, one token at a time from a KV cache.
//!
//! Only box questions and reasoning generate text. Other questions need just one read.

use fulmen_decision::{Generation, Prompt, common_prefix_len};

use crate::caller::Caller;
use crate::engine::{Engine, PrefixCache};
use crate::error::EngineError;
use crate::images::EncodedImages;

impl Engine {
    /// Runs each generation to its end. The prefix that their prompts share is prefilled once.
    ///
    /// After an error, a further call continues from the tokens that were already generated.
    pub fn generate(
        &self,
        mut generations: Vec<&mut Generation>,
        caller: Caller,
    ) -> Result<(), EngineError> {
        generations.retain(|generation| generation.tokens_left() > 0);
        let prompts: Vec<&Prompt> = generations
            .iter()
            .map(|generation| &generation.prompt)
            .collect();
        let encoded = self.encoder.encode_prompts(&prompts, caller)?;
        let sequences = encoded.ids();

        // A prompt's last token is never shared, because its pass gives the first logits.
        let shared_len = common_prefix_len(sequences.iter().map(|ids| &ids[..ids.len() - 1]));
        let mut shared_prefix = self.initial_prefix(&sequences);
        while sequences.len() > 1 && shared_prefix.tokens < shared_len {
            let shared = &sequences[0][..shared_len];
            shared_prefix = self
                .prefill_chunk(shared_prefix, shared, &encoded.images, shared_len, caller)?
                .prefix;
        }

        // The sequences borrow from the generations, which are about to be changed.
        let sequences: Vec<Vec<u32>> = sequences.into_iter().map(Vec::from).collect();
        let images = encoded.images;
        for (generation, prompt) in generations.into_iter().zip(sequences) {
            self.decode(generation, &prompt, shared_prefix.clone(), &images, caller)?;
        }
        Ok(())
    }

    /// Generates the remaining tokens of one generation, starting from a `prefix` of its prompt.
    fn decode(
        &self,
        generation: &mut Generation,
        prompt: &[u32],
        mut prefix: PrefixCache,
        images: &EncodedImages,
        caller: Caller,
    ) -> Result<(), EngineError> {
        let planned_tokens = prompt.len() + generation.token_ids.len() + generation.tokens_left();
        while generation.tokens_left() > 0 {
            let sequence = [prompt, &generation.token_ids[..]].concat();
            let mut last_hidden = None;
            while prefix.tokens < sequence.len() {
                let chunk =
                    self.prefill_chunk(prefix, &sequence, images, planned_tokens, caller)?;
                last_hidden = Some(chunk.last_hidden);
                prefix = chunk.prefix;
            }
            let hidden = last_hidden.expect("each step adds a token");
            // Constrained decoding needs the logits of the allowed tokens only.
            let logits = rayon::scope(|_| match generation.candidates() {
                Some(candidates) => self.model.logits(hidden, &candidates),
                None => self.model.all_logits(hidden),
            });
            generation.choose(&self.logits_to_host(logits)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use fulmen_decision::first_maximum;
    use fulmen_formats::Encoding;
    use fulmen_kernels::{Isa, Ops};
    use fulmen_models::{Architecture, Checkpoint, TextModel};

    use super::*;

    const NEW_TOKENS: usize = 40;

    /// Greedy generation that runs the whole sequence again for each new token.
    fn generate_without_cache(engine: &Engine, prompt: &[u32], vocab_size: usize) -> Vec<u32> {
        let vocabulary: Vec<u32> = (0..vocab_size as u32).collect();
        let mut sequence = prompt.to_vec();
        for _ in 0..NEW_TOKENS {
            let logits = engine.run(&[&sequence], &[&vocabulary]).unwrap();
            let logits: Vec<f64> = logits.into_iter().map(f64::from).collect();
            sequence.push(first_maximum(&logits) as u32);
        }
        sequence.split_off(prompt.len())
    }

    #[test]
    fn an_interrupted_cached_generation_gives_the_tokens_of_an_uncached_one() {
        for architecture in Architecture::ALL {
            let checkpoint = Checkpoint::tiny(architecture, Encoding::F32);
            let model = TextModel::load(&checkpoint, &Ops::cpu(Isa::best()));
            // Both prompts start with the system prefix, 5 and 6, and differ only in their last
            // token. They have no labels, and the generations have no stop tokens.
            let engine = Engine::new(model, Default::default(), vec![5, 6]);
            let mut generations = [40, 41].map(|last_token| {
                let mut prompt = Prompt::of_labels(Vec::new());
                prompt.token_ids = (5..25).chain([last_token]).collect();
                Generation::free(prompt, NEW_TOKENS, Vec::new())
            });

            // Nine passes prefill the shared tokens and generate eight tokens, so the first
            // generation is interrupted part of the way in, and within a pass.
            let allowed_steps = 9 * engine.model.layer_count() + 1;
            let steps = AtomicUsize::new(0);
            let impatient = Caller {
                before_step: &|| steps.fetch_add(1, Ordering::Relaxed) < allowed_steps,
                ..Caller::PATIENT
            };
            let interrupted = engine.generate(generations.iter_mut().collect(), impatient);
            assert!(interrupted.is_err());
            engine
                .generate(generations.iter_mut().collect(), Caller::PATIENT)
                .unwrap();

            let vocab_size = checkpoint.config().vocab_size;
            for generation in generations {
                let expected =
                    generate_without_cache(&engine, &generation.prompt.token_ids, vocab_size);
                assert_eq!(generation.token_ids, expected, "{architecture}");
            }
        }
    }
}
