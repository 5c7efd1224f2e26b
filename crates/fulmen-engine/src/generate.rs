//! Greedy generation. Each new token goes on from the state of those before it.

use fulmen_decision::{Generation, common_prefix_len};

use crate::{Engine, EngineError};

impl Engine {
    /// Runs each generation to its end, and what their prompts share only once. After an error it can be called again.
    pub fn generate(
        &self,
        mut generations: Vec<&mut Generation>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(), EngineError> {
        let check_wanted = || {
            if is_wanted() {
                Ok(())
            } else {
                Err(EngineError::Abandoned)
            }
        };
        generations.retain(|generation| generation.tokens_left() > 0);
        let prompts = self.encoder.sequences(
            &Vec::from_iter(generations.iter().map(|generation| &generation.prompt)),
            is_wanted,
        )?;
        let (ids, images) = (prompts.ids(), &prompts.images);
        let (mut trunk, shared) = (
            self.start(&ids),
            common_prefix_len(ids.iter().map(|ids| &ids[..ids.len() - 1])),
        );
        while trunk.tokens < shared && ids.len() > 1 {
            check_wanted()?;
            trunk = self.advance(trunk, &ids[0][..shared], images, shared).1;
        }

        let (ids, images) = (
            Vec::from_iter(ids.into_iter().map(Vec::from)),
            prompts.images,
        );
        for (generation, prompt) in generations.into_iter().zip(ids) {
            let (mut read, mut hidden) = (trunk.clone(), None);
            let planned_tokens =
                prompt.len() + generation.token_ids.len() + generation.tokens_left();
            while generation.tokens_left() > 0 {
                let sequence = [&prompt[..], &generation.token_ids].concat();
                while read.tokens < sequence.len() {
                    check_wanted()?;
                    let (last, further) = self.advance(read, &sequence, &images, planned_tokens);
                    (hidden, read) = (Some(last), further);
                }
                let hidden = hidden.take().expect("each step adds a token");
                let logits = rayon::scope(|_| match generation.candidates() {
                    Some(candidates) => self.model.logits(hidden, &candidates),
                    None => self.model.all_logits(hidden),
                });
                generation.choose(&self.fetch(logits)?);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use fulmen_decision::{Prompt, first_maximum};
    use fulmen_formats::Encoding;
    use fulmen_kernels::{Isa, Ops};
    use fulmen_models::{Architecture, Checkpoint, TextModel};

    use super::*;

    #[test]
    fn cached_steps_give_the_tokens_of_reading_everything_again() {
        for architecture in Architecture::ALL {
            let checkpoint = Checkpoint::tiny(architecture, Encoding::F32);
            let engine = Engine::new(
                TextModel::load(&checkpoint, &Ops::tuned(Isa::best())),
                Default::default(),
                vec![5, 6],
            );
            let vocabulary = Vec::from_iter(0..checkpoint.config().vocab_size as u32);
            let mut generations = [40, 41].map(|last| {
                let mut prompt = Prompt::of_labels(Vec::new());
                prompt.token_ids = (5..25).chain([last]).collect();
                Generation::free(prompt, 40, Vec::new())
            });
            // It is interrupted once, and goes on.
            let asked = std::cell::Cell::new(0);
            assert!(
                engine
                    .generate(generations.iter_mut().collect(), &|| asked
                        .replace(asked.get() + 1)
                        < 9)
                    .is_err()
            );
            engine
                .generate(generations.iter_mut().collect(), &|| true)
                .unwrap();
            for generation in generations {
                let mut sequence = generation.prompt.token_ids;
                for _ in 0..40 {
                    let logits = engine.run(&[&sequence], &[&vocabulary]).unwrap();
                    sequence.push(
                        first_maximum(&Vec::from_iter(logits.into_iter().map(f64::from))) as u32,
                    );
                }
                assert_eq!(sequence[21..], generation.token_ids, "{architecture}");
            }
        }
    }
}
