//! Estimates how much time and memory a request takes, so that a server can choose what to run.

use fulmen_decision::{AttentionMode, Inquiry, Prompt, Usage};

use crate::caller::CacheOwner;
use crate::decider::Decider;

/// A generated token needs a pass of its own, which reads all the weights. That takes about as long
/// as prefilling this many tokens.
const TOKENS_PER_GENERATED_TOKEN: usize = 32;

/// The size of a request, without its cached record and any second reads.
#[derive(Clone, Copy, Debug)]
pub struct RequestSize {
    /// Its time, as a number of tokens to prefill.
    pub work_tokens: usize,
    /// Its memory, as the most tokens that it adds to a KV cache.
    pub memory_tokens: usize,
    /// Whether it counts on a cached record, and so grows if that is evicted.
    pub counts_on_cache: bool,
}

impl Decider {
    /// The size of `inquiry`, given the records that `owner` has cached now.
    pub fn size_of(&self, inquiry: &mut Inquiry, owner: CacheOwner) -> RequestSize {
        let mut work_tokens = 0;
        let mut memory_tokens = 0;
        for generation in inquiry.generations() {
            let prompt_tokens = generation.prompt.token_ids.len();
            work_tokens += prompt_tokens + TOKENS_PER_GENERATED_TOKEN * generation.tokens_left();
            memory_tokens = memory_tokens.max(prompt_tokens + generation.tokens_left());
        }

        let mode = inquiry.attention_mode;
        let prompts: Vec<&Prompt> = inquiry.pending().collect();
        let cached_tokens = match mode {
            AttentionMode::Causal => self.cached_tokens(&prompts, owner),
            AttentionMode::Bidirectional => 0,
        };
        let sequences = prompts.iter().map(|prompt| prompt.token_ids.as_slice());
        let longest = sequences.clone().map(<[u32]>::len).max().unwrap_or(0);
        RequestSize {
            work_tokens: work_tokens + Usage::processed(mode, sequences) - cached_tokens,
            memory_tokens: memory_tokens.max(longest - cached_tokens),
            counts_on_cache: cached_tokens > 0,
        }
    }

    /// How many leading tokens of all `prompts` every replica has cached, as any may get them.
    fn cached_tokens(&self, prompts: &[&Prompt], owner: CacheOwner) -> usize {
        let Some(first) = prompts.first() else {
            return 0;
        };
        let shared = prompts.iter().map(|prompt| first.shared_with(prompt)).min();
        let shared = &first.token_ids[..shared.unwrap_or(0)];
        let cached = self.engines.iter();
        let cached = cached.map(|engine| engine.record_cache.cached_len(owner, shared));
        cached.min().unwrap_or(0)
    }
}
