//! Reads a list of prompts: divides it into forward passes, and returns each prompt's label logits.
//!
//! Prompts are sorted, so that those with a common prefix are adjacent. With causal attention, a
//! common prefix is computed once. The usual common prefix is the *record*, the text that several
//! questions ask about.

use std::ops::Range;
use std::sync::Arc;

use fulmen_data::{OptionPool, Read, Row};
use fulmen_decision::{AttentionMode, Prompt, common_prefix_len};
use fulmen_loader::Progress;
use fulmen_models::ModelCache;

use crate::batch::TokenBatch;
use crate::engine::{Engine, PrefixCache};
use crate::error::{EngineError, check_wanted};
use crate::images::EncodedImages;

/// How many dataset rows are read together. The number is fixed so that a resumed run forms the
/// same batches, and so has the same rounding.
pub(crate) const ROWS_PER_STEP: usize = 8;

/// A shorter record is not cached, as prefilling it again is faster than copying its KV cache.
const MIN_CACHED_TOKENS: usize = 64;

impl Engine {
    /// Returns, for each prompt, the logit of each of its label tokens.
    pub fn read(
        &self,
        prompts: &[&Prompt],
        mode: AttentionMode,
    ) -> Result<Vec<Vec<f32>>, EngineError> {
        self.read_while(prompts, mode, &|| true)
    }

    /// Like [`read`](Self::read), but calls `is_wanted` before each forward pass, and fails with
    /// [`EngineError::Cancelled`] as soon as that returns `false`.
    pub fn read_while(
        &self,
        prompts: &[&Prompt],
        mode: AttentionMode,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Vec<Vec<f32>>, EngineError> {
        let encoded = self.encoder.encode_prompts(prompts, is_wanted)?;
        if prompts.is_empty() {
            return Ok(Vec::new());
        }
        let sequences = encoded.ids();
        let mut order: Vec<usize> = (0..prompts.len()).collect();
        order.sort_by_key(|&index| sequences[index]);

        let mut scheduler = PassScheduler {
            engine: self,
            images: &encoded.images,
            sequences: order.iter().map(|&index| sequences[index]).collect(),
            cacheable_lens: order
                .iter()
                .map(|&index| cacheable_len(prompts[index]))
                .collect(),
            labels: order
                .iter()
                .map(|&index| prompts[index].label_ids.as_slice())
                .collect(),
            is_wanted,
            logits: Vec::new(),
        };
        match mode {
            AttentionMode::Causal => scheduler.run_causal()?,
            AttentionMode::Bidirectional => scheduler.run_bidirectional()?,
        }

        // Split the logits by prompt, and undo the sorting.
        let mut sorted_logits = scheduler.logits.into_iter();
        let mut logits = vec![Vec::new(); prompts.len()];
        for index in order {
            let label_count = prompts[index].label_ids.len();
            logits[index] = sorted_logits.by_ref().take(label_count).collect();
        }
        Ok(logits)
    }

    /// Reads every labelled question of `rows`. `prompts[i]` has one prompt for each question of
    /// `rows[i]`. `progress` counts questions.
    pub fn read_rows(
        &self,
        rows: &[Row],
        prompts: &[Vec<Prompt>],
        mode: AttentionMode,
        progress: &Progress,
    ) -> Result<Vec<Read>, EngineError> {
        let mut reads = Vec::new();
        let mut option_pool = OptionPool::default();
        for (rows, prompts) in rows
            .chunks(ROWS_PER_STEP)
            .zip(prompts.chunks(ROWS_PER_STEP))
        {
            let prompts: Vec<&Prompt> = prompts.iter().flatten().collect();
            let logits = self.read(&prompts, mode)?;
            // `golds` has the right answer to each labelled question of a row.
            let questions = rows
                .iter()
                .flat_map(|row| (0..row.golds.len()).map(move |question| (row, question)));
            for (index, (row, question)) in questions.enumerate() {
                let option_logits = prompts[index].option_logits(&logits[index]);
                let mut read = row.read(question, mode, option_logits);
                option_pool.share(&mut read.options);
                reads.push(read);
            }
            progress.advance(prompts.len());
        }
        Ok(reads)
    }
}

/// How many leading tokens of `prompt` may go into the record cache.
fn cacheable_len(prompt: &Prompt) -> usize {
    // An image's placeholder id is valid for one call only, so it cannot be part of a cache key.
    if prompt.images.is_empty() {
        prompt.record_end
    } else {
        0
    }
}

/// Runs sorted sequences through an engine, in order, and collects their label logits.
struct PassScheduler<'a> {
    engine: &'a Engine,
    images: &'a EncodedImages,
    sequences: Vec<&'a [u32]>,
    /// For each sequence, how many of its leading tokens may be cached.
    cacheable_lens: Vec<usize>,
    /// For each sequence, the token ids whose logits are wanted.
    labels: Vec<&'a [u32]>,
    is_wanted: &'a dyn Fn() -> bool,
    /// The label logits of the sequences that have been run so far, concatenated.
    logits: Vec<f32>,
}

impl PassScheduler<'_> {
    /// Runs `batch`, which is made of the sequences in `range`.
    fn run_pass(
        &mut self,
        batch: &TokenBatch,
        kv_cache: Option<ModelCache>,
        range: Range<usize>,
    ) -> Result<(), EngineError> {
        check_wanted(self.is_wanted)?;
        let logits = self.engine.forward(batch, kv_cache, &self.labels[range])?;
        self.logits.extend(logits);
        Ok(())
    }

    /// With bidirectional attention no prefix can be shared, so whole sequences fill each pass.
    fn run_bidirectional(&mut self) -> Result<(), EngineError> {
        let groups: Vec<SequenceGroup> = self
            .sequences
            .iter()
            .map(|sequence| SequenceGroup {
                sequences: 1,
                tokens: sequence.len(),
            })
            .collect();
        for range in pack_into_passes(&groups, 0, self.engine.pass_tokens) {
            let batch = TokenBatch::two_way(&self.sequences[range.clone()], self.images);
            self.run_pass(&batch, None, range)?;
        }
        Ok(())
    }

    /// Runs each sequence from its longest cached prefix. Adjacent sequences with the same cached
    /// prefix run together.
    fn run_causal(&mut self) -> Result<(), EngineError> {
        let cache_hits: Vec<_> = self
            .sequences
            .iter()
            .map(|sequence| self.engine.record_cache.longest_prefix(sequence))
            .collect();
        let same_hit_groups =
            cache_hits.chunk_by(|a, b| a.as_ref().map(Arc::as_ptr) == b.as_ref().map(Arc::as_ptr));
        let mut start = 0;
        for group in same_hit_groups {
            let range = start..start + group.len();
            let prefix = match &group[0] {
                Some(hit) => PrefixCache {
                    tokens: hit.tokens.len(),
                    kv_cache: Some(hit.kv_cache.clone()),
                },
                None => self.engine.initial_prefix(&self.sequences[range.clone()]),
            };
            self.run_from_prefix(prefix, range)?;
            start += group.len();
        }
        Ok(())
    }

    /// Runs the sequences in `range`, which all continue `prefix`.
    ///
    /// If they do not fit in one pass, their shared tokens are prefilled first, in chunks. If the
    /// rest still does not fit, it is split where the sequences diverge, and each part recurses.
    fn run_from_prefix(
        &mut self,
        mut prefix: PrefixCache,
        range: Range<usize>,
    ) -> Result<(), EngineError> {
        let engine = self.engine;
        let sequences = self.sequences[range.clone()].to_vec();
        let first = sequences[0];
        let last = sequences[sequences.len() - 1];
        // The sequences are sorted, so all share what the first and last share. A sequence's final
        // token never counts as shared, because it must be in the pass that gives its logits.
        let shared_len = common_prefix_len([&first[..first.len() - 1], last]);
        let total_tokens = tree_token_count(&sequences);
        let fits_one_pass =
            |prefix: &PrefixCache| total_tokens - prefix.tokens <= engine.pass_tokens;
        let mut record_to_cache = self
            .record_len_to_cache(range.clone(), prefix.tokens, shared_len)
            .map(|len| &first[..len]);

        // Reserve KV cache for the shared tokens, and for the first pass that follows them.
        let planned_tokens = total_tokens.min(shared_len + engine.pass_tokens);
        while !fits_one_pass(&prefix) && prefix.tokens < shared_len {
            check_wanted(self.is_wanted)?;
            // A chunk must end exactly where the record does, for its KV cache to be stored.
            let target = record_to_cache.unwrap_or(&first[..shared_len]);
            prefix = engine
                .prefill_chunk(prefix, target, self.images, planned_tokens)
                .prefix;
            if let Some(record) = record_to_cache
                && record.len() == prefix.tokens
                && let Some(kv_cache) = &prefix.kv_cache
            {
                engine.record_cache.insert(record, kv_cache);
                record_to_cache = None;
            }
        }

        // If the record is still to be cached, the loop stopped because the rest fits in one pass.
        // That pass's trunk (its first branch) is made to end with the record.
        if let Some(record) = record_to_cache {
            check_wanted(self.is_wanted)?;
            let batch =
                TokenBatch::with_trunk(&sequences, prefix.tokens, record.len(), self.images);
            let logits =
                engine.forward_and_cache(&batch, prefix.kv_cache, &self.labels[range], record)?;
            self.logits.extend(logits);
            return Ok(());
        }
        if fits_one_pass(&prefix) {
            let batch = TokenBatch::new(&sequences, prefix.tokens, self.images);
            return self.run_pass(&batch, prefix.kv_cache, range);
        }
        let branches = branches_after(&sequences, shared_len);
        for part in pack_into_passes(&branches, range.start, engine.pass_tokens) {
            self.run_from_prefix(prefix.clone(), part)?;
        }
        Ok(())
    }

    /// Where the record of the sequences in `range` ends, if that record is worth caching. The
    /// sequences must all share the record, and it must end at least [`MIN_CACHED_TOKENS`] after
    /// the `cached_len` tokens that are cached already. `shared_len` is the number of leading
    /// tokens that the sequences have in common.
    fn record_len_to_cache(
        &self,
        range: Range<usize>,
        cached_len: usize,
        shared_len: usize,
    ) -> Option<usize> {
        if !self.engine.record_cache.is_enabled() {
            return None;
        }
        let record_len = self.cacheable_lens[range].iter().copied().min()?;
        let useful_lens = cached_len + MIN_CACHED_TOKENS..=shared_len;
        useful_lens.contains(&record_len).then_some(record_len)
    }
}

/// Adjacent sequences that should go into the same pass.
struct SequenceGroup {
    /// How many sequences there are.
    sequences: usize,
    /// How many tokens they add to a pass.
    tokens: usize,
}

/// Groups sorted sequences by the token that follows their first `shared_len` tokens. Sequences
/// that end with that token form a group of their own.
fn branches_after(sorted: &[&[u32]], shared_len: usize) -> Vec<SequenceGroup> {
    let ends_there = |sequence: &[u32]| sequence.len() == shared_len + 1;
    sorted
        .chunk_by(|a, b| a[shared_len] == b[shared_len] && ends_there(a) == ends_there(b))
        .map(|branch| SequenceGroup {
            sequences: branch.len(),
            tokens: tree_token_count(branch) - shared_len,
        })
        .collect()
}

/// The number of tokens in sorted sequences, counting each shared prefix once.
fn tree_token_count(sorted: &[&[u32]]) -> usize {
    let mut count = sorted[0].len();
    for &[previous, next] in sorted.array_windows() {
        count += next.len() - common_prefix_len([previous, next]);
    }
    count
}

/// Greedily packs adjacent groups into passes of at most `pass_tokens`, and returns each pass's
/// range of sequence indices, counting from `first_index`. A larger group gets a range to itself.
fn pack_into_passes(
    groups: &[SequenceGroup],
    first_index: usize,
    pass_tokens: usize,
) -> Vec<Range<usize>> {
    let mut passes: Vec<Range<usize>> = Vec::new();
    let mut tokens_in_last_pass = 0;
    let mut start = first_index;
    for group in groups {
        let end = start + group.sequences;
        if let Some(last_pass) = passes.last_mut()
            && tokens_in_last_pass + group.tokens <= pass_tokens
        {
            last_pass.end = end;
            tokens_in_last_pass += group.tokens;
        } else {
            passes.push(start..end);
            tokens_in_last_pass = group.tokens;
        }
        start = end;
    }
    passes
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use fulmen_formats::Encoding;
    use fulmen_kernels::{Isa, Ops};
    use fulmen_models::{Architecture, Checkpoint, TextModel};

    use super::*;
    use crate::engine::PASS_TOKENS;

    const LABELS: [u32; 2] = [3, 9];

    fn tiny_engine(architecture: Architecture) -> Engine {
        let checkpoint = Checkpoint::tiny(architecture, Encoding::F32);
        let model = TextModel::load(&checkpoint, &Ops::cpu(Isa::best()));
        Engine::new(model, Arc::default(), Vec::new())
    }

    /// The ids are below 251, and so within the tiny models' vocabulary. With the same seed, a
    /// shorter result is a prefix of a longer one.
    fn pseudo_random_tokens(seed: u32, length: u32) -> Vec<u32> {
        (0..length)
            .map(|i| (i * i + seed * 31 + i * seed) % 251)
            .collect()
    }

    fn prompt_of(tokens: &[u32]) -> Prompt {
        let mut prompt = Prompt::of_labels(LABELS.to_vec());
        prompt.token_ids = tokens.to_vec();
        prompt
    }

    /// Seven sequences that share a record of more than two passes, one that is unrelated, and one
    /// that is only the start of the record.
    fn branching_sequences() -> Vec<Vec<u32>> {
        let record = pseudo_random_tokens(1, 3100);
        let unrelated = pseudo_random_tokens(2, 1600);
        let endings = [
            pseudo_random_tokens(3, 900),
            pseudo_random_tokens(4, 900),
            vec![],
            vec![],
            vec![7],
            vec![7, 8],
            [vec![7], unrelated.clone()].concat(),
        ];
        let mut sequences: Vec<Vec<u32>> = endings
            .iter()
            .map(|ending| [&record[..], ending].concat())
            .collect();
        sequences.push(unrelated);
        sequences.push(pseudo_random_tokens(1, 30));
        sequences
    }

    #[test]
    fn a_group_too_large_for_a_pass_goes_alone() {
        // The first two groups fill a pass exactly, and the fourth is larger than a pass. The
        // sequences are numbered from 2.
        let groups = [(1, PASS_TOKENS - 24), (1, 24), (2, 1), (1, 5000), (2, 1)]
            .map(|(sequences, tokens)| SequenceGroup { sequences, tokens });
        assert_eq!(
            pack_into_passes(&groups, 2, PASS_TOKENS),
            [2..4, 4..6, 6..7, 7..9]
        );
    }

    #[test]
    fn reading_in_chunks_gives_the_logits_of_one_pass() {
        let sequences = branching_sequences();
        let sequences: Vec<&[u32]> = sequences.iter().map(Vec::as_slice).collect();
        let prompts: Vec<Prompt> = sequences.iter().copied().map(prompt_of).collect();
        let prompts: Vec<&Prompt> = prompts.iter().collect();
        for architecture in Architecture::ALL {
            let engine = tiny_engine(architecture);
            let chunked = engine
                .read(&prompts, AttentionMode::Causal)
                .unwrap()
                .concat();
            // There are 9 sequences with 2 labels each, which makes 18 logits.
            let whole = engine.run(&sequences, &[&LABELS[..]; 9]).unwrap();
            assert_eq!(chunked.len(), 18, "{architecture}");
            for (found, expected) in chunked.iter().zip(&whole) {
                assert!((found - expected).abs() < 1e-4, "{architecture}");
            }
        }
    }

    #[test]
    fn a_cancelled_read_stops_before_its_next_pass() {
        let prompt = prompt_of(&branching_sequences()[0]);
        for architecture in Architecture::ALL {
            let calls = Cell::new(0);
            let is_wanted_once = || {
                calls.set(calls.get() + 1);
                calls.get() == 1
            };
            let engine = tiny_engine(architecture);
            let outcome = engine.read_while(&[&prompt], AttentionMode::Causal, &is_wanted_once);
            assert!(matches!(outcome, Err(EngineError::Cancelled)));
            // The prompt needs three passes. The first call allows one, and the second cancels.
            assert_eq!(calls.get(), 2);
        }
    }
}
