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
use crate::caller::Caller;
use crate::engine::{Engine, PrefixCache};
use crate::error::EngineError;
use crate::images::EncodedImages;

/// How many dataset rows are read together. The number is fixed so that a resumed run forms the
/// same batches, and so has the same rounding.
pub(crate) const ROWS_PER_STEP: usize = 8;

/// A shorter record is not cached, as prefilling it again is faster than copying its KV cache.
const MIN_CACHED_TOKENS: usize = 64;
/// Until a pass ends, its records' caches are outside the record cache's budget. This many of the
/// 4B's fit in the overhead that a memory plan allows.
const MAX_RECORDS_PER_PASS: usize = 16;

impl Engine {
    /// Returns, for each prompt, the logit of each of its label tokens.
    pub fn read(
        &self,
        prompts: &[&Prompt],
        mode: AttentionMode,
    ) -> Result<Vec<Vec<f32>>, EngineError> {
        self.read_for(Caller::PATIENT, prompts, mode)
    }

    /// Like [`read`](Self::read), but gives `caller` a turn before each step.
    pub fn read_for(
        &self,
        caller: Caller,
        prompts: &[&Prompt],
        mode: AttentionMode,
    ) -> Result<Vec<Vec<f32>>, EngineError> {
        let encoded = self.encoder.encode_prompts(prompts, caller)?;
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
            caller,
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
        // The last token must be in the pass that gives the logits.
        prompt.record_end.min(prompt.token_ids.len() - 1)
    } else {
        0
    }
}

/// Runs sorted sequences through an engine, in order, and collects their label logits.
struct PassScheduler<'a> {
    engine: &'a Engine,
    images: &'a EncodedImages,
    sequences: Vec<&'a [u32]>,
    /// For each sequence, how many of its leading tokens go into the record cache, or 0.
    cacheable_lens: Vec<usize>,
    /// For each sequence, the token ids whose logits are wanted.
    labels: Vec<&'a [u32]>,
    caller: Caller<'a>,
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
        let sequences = &self.sequences[range.clone()];
        let labels = &self.labels[range];
        let logits = self
            .engine
            .forward(batch, kv_cache, sequences, labels, self.caller)?;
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
        let record_cache = &self.engine.record_cache;
        let cache_hits: Vec<_> = self
            .sequences
            .iter()
            .map(|sequence| record_cache.longest_prefix(self.caller.owner, sequence))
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
            for len in &mut self.cacheable_lens[range.clone()] {
                if !record_cache.is_enabled() || *len < prefix.tokens + MIN_CACHED_TOKENS {
                    *len = 0;
                }
            }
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

        // Reserve KV cache for the shared tokens, and for the first pass that follows them.
        let planned_tokens = total_tokens.min(shared_len + engine.pass_tokens);
        while !fits_one_pass(&prefix) && prefix.tokens < shared_len {
            // A chunk must end exactly where a record does, for its KV cache to be stored.
            let record_len = self.cacheable_lens[range.clone()]
                .iter()
                .copied()
                .filter(|len| (prefix.tokens + 1..=shared_len).contains(len))
                .min();
            let target = &first[..record_len.unwrap_or(shared_len)];
            prefix = engine
                .prefill_chunk(prefix, target, self.images, planned_tokens, self.caller)?
                .prefix;
            if record_len == Some(prefix.tokens)
                && let Some(kv_cache) = &prefix.kv_cache
            {
                engine
                    .record_cache
                    .insert(self.caller.owner, target, kv_cache);
            }
        }

        if fits_one_pass(&prefix) {
            let saved_lens = self.records_to_save(&prefix, range.clone());
            let batch = TokenBatch::saving(&sequences, prefix.tokens, &saved_lens, self.images);
            return self.run_pass(&batch, prefix.kv_cache, range);
        }
        let branches = branches_after(&sequences, shared_len);
        for part in pack_into_passes(&branches, range.start, engine.pass_tokens) {
            self.run_from_prefix(prefix.clone(), part)?;
        }
        Ok(())
    }

    /// The `cacheable_lens` of the sequences in `range`, with 0 for those whose records are more
    /// than one pass can save. Each record's cache holds that of `prefix` again, and more than fit
    /// the record cache would be wasted.
    fn records_to_save(&self, prefix: &PrefixCache, range: Range<usize>) -> Vec<usize> {
        let budget_bytes = self.engine.record_cache.budget_bytes();
        let mut records: Vec<&[u32]> = Vec::new();
        let mut saved_bytes = 0;
        let mut saved_lens = Vec::with_capacity(range.len());
        for index in range {
            let record = &self.sequences[index][..self.cacheable_lens[index]];
            if !record.is_empty() && !records.contains(&record) {
                let bytes = prefix.byte_len_at(record.len());
                let has_room =
                    records.len() < MAX_RECORDS_PER_PASS && saved_bytes + bytes <= budget_bytes;
                // The estimate may be too high, so one record is always tried.
                if has_room || records.is_empty() {
                    records.push(record);
                    saved_bytes += bytes;
                }
            }
            let is_saved = records.contains(&record);
            saved_lens.push(if is_saved { record.len() } else { 0 });
        }
        saved_lens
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
mod tests;
