//! One copy of a model on a device, with its KV caches and its single forward passes.
//!
//! "KV cache" here includes the recurrent state of linear-attention layers. `scheduler.rs` divides
//! a list of prompts into passes, and `generate.rs` generates text.

use std::convert::Infallible;
use std::sync::Arc;

use burn::tensor::Tensor;
use fulmen_formats::MappedFiles;
use fulmen_kernels::Ops;
use fulmen_models::{ModelCache, TextModel};

use crate::batch::TokenBatch;
use crate::caller::{CacheOwner, Caller};
use crate::error::EngineError;
use crate::images::{EncodedImages, ImageEncoder};
use crate::record_cache::{RecordCache, RecordCacheUsage};

/// The most tokens in one forward pass, unless a memory plan sets another limit. This bounds
/// memory, and is enough to keep the matmuls efficient. An image or a prompt with bidirectional
/// attention is never split, and so may exceed this limit.
pub const PASS_TOKENS: usize = 1536;

/// A model on a device, with the KV cache of the system-prompt prefix that starts every prompt.
pub struct Engine {
    pub(crate) model: TextModel,
    pub(crate) encoder: Arc<ImageEncoder>,
    /// The most tokens in one forward pass.
    pub(crate) pass_tokens: usize,
    pub(crate) record_cache: RecordCache,
    /// The files that the weights are read from.
    mapped_files: MappedFiles,
    system_prefix: Vec<u32>,
    system_prefix_cache: PrefixCache,
}

/// The KV cache after the first `tokens` tokens of a sequence. The default is the empty prefix.
#[derive(Clone, Default)]
pub(crate) struct PrefixCache {
    pub tokens: usize,
    pub kv_cache: Option<ModelCache>,
}

impl PrefixCache {
    /// About how many bytes the KV cache takes once it has `tokens`, or 0 for the empty prefix.
    pub fn byte_len_at(&self, tokens: usize) -> usize {
        let growth = tokens as f64 / self.tokens as f64;
        let kv_cache = self.kv_cache.as_ref();
        kv_cache.map_or(0, |kv_cache| kv_cache.byte_len_after_growth(growth))
    }
}

/// The result of prefilling one more chunk of a sequence.
pub(crate) struct PrefilledChunk {
    /// The final hidden state of the chunk's last token, `[1, hidden_size]`.
    pub last_hidden: Tensor<2>,
    /// The KV cache up to the end of the chunk.
    pub prefix: PrefixCache,
}

impl Engine {
    /// Prefills `system_prefix` once. Prompts that start with those tokens continue from their KV
    /// cache.
    pub fn new(model: TextModel, encoder: Arc<ImageEncoder>, system_prefix: Vec<u32>) -> Self {
        let mut engine = Self {
            model,
            encoder,
            pass_tokens: PASS_TOKENS,
            record_cache: RecordCache::default(),
            mapped_files: MappedFiles::default(),
            system_prefix,
            system_prefix_cache: PrefixCache::default(),
        };
        let no_images = EncodedImages::default();
        let mut prefix = PrefixCache::default();
        // No room is reserved after the system prompt, since many prompts continue from this cache.
        while prefix.tokens < engine.system_prefix.len() {
            let end = engine.system_prefix.len().min(prefix.tokens + PASS_TOKENS);
            let batch = TokenBatch::new(&[&engine.system_prefix[..end]], prefix.tokens, &no_images);
            let Ok((_, mut caches)) = rayon::scope(|_| {
                let input = batch.input(&engine.model, prefix.kv_cache);
                engine.model.prefill::<Infallible>(input, &mut |_| Ok(()))
            });
            prefix = PrefixCache {
                tokens: end,
                kv_cache: caches.pop(),
            };
        }
        engine.system_prefix_cache = prefix;
        engine
    }

    /// Sets the most tokens in each later forward pass.
    pub fn with_pass_tokens(self, pass_tokens: usize) -> Self {
        Self {
            pass_tokens,
            ..self
        }
    }

    /// Adds `files` to those that must be unchanged for a forward pass to give its logits.
    pub fn with_mapped_files(mut self, files: &MappedFiles) -> Self {
        self.mapped_files.merge(files);
        self
    }

    /// The files that the weights are read from.
    pub fn mapped_files(&self) -> &MappedFiles {
        &self.mapped_files
    }

    /// From now on, keeps the KV caches of recent records in up to `bytes` of memory.
    pub fn cache_records(&mut self, bytes: usize) {
        self.record_cache = RecordCache::new(bytes);
    }

    /// Copies each newly cached KV cache out of the larger tensors of its forward pass, so that
    /// those tensors are freed. The copying takes time, so call this after the answers have been
    /// sent.
    ///
    /// An engine that caches no records forgets its images here too, because a quick answer would
    /// tell one caller that another has sent the same image.
    pub fn compact_cache(&self) {
        if !self.record_cache.is_enabled() {
            self.encoder.clear_cache();
        }
        self.record_cache
            .compact(|kv_cache| kv_cache.detached(self.ops()));
    }

    /// How many records are cached for `owner`, and their size.
    pub fn record_cache_usage(&self, owner: CacheOwner) -> RecordCacheUsage {
        self.record_cache.usage(owner)
    }

    /// How many images' embeddings are cached for `owner`.
    pub fn cached_image_count(&self, owner: CacheOwner) -> usize {
        self.encoder.cached_count(owner)
    }

    /// The most tokens in one forward pass.
    pub fn pass_tokens(&self) -> usize {
        self.pass_tokens
    }

    /// The ops, and so the device, that the model runs on.
    pub fn ops(&self) -> &Ops {
        self.model.ops()
    }

    /// Runs text-only `sequences` in a single causal forward pass, however long they are. Returns
    /// the logits of `labels[i]` at the end of `sequences[i]`, concatenated in order.
    pub fn run(&self, sequences: &[&[u32]], labels: &[&[u32]]) -> Result<Vec<f32>, EngineError> {
        let prefix = self.initial_prefix(sequences);
        let no_images = EncodedImages::default();
        let batch = TokenBatch::new(sequences, prefix.tokens, &no_images);
        self.forward(&batch, prefix.kv_cache, sequences, labels, Caller::PATIENT)
    }

    /// The system-prompt prefix if all `sequences` continue it, and otherwise the empty prefix.
    pub(crate) fn initial_prefix(&self, sequences: &[&[u32]]) -> PrefixCache {
        let all_continue_it = sequences.iter().all(|sequence| {
            sequence.len() > self.system_prefix.len() && sequence.starts_with(&self.system_prefix)
        });
        if all_continue_it {
            self.system_prefix_cache.clone()
        } else {
            PrefixCache::default()
        }
    }

    /// Prefills as many of the tokens of `sequence` after `prefix` as fit in one forward pass.
    ///
    /// The KV cache gets room for `planned_tokens`, so that later passes up to that length need not
    /// copy the cache.
    pub(crate) fn prefill_chunk(
        &self,
        prefix: PrefixCache,
        sequence: &[u32],
        images: &EncodedImages,
        planned_tokens: usize,
        caller: Caller,
    ) -> Result<PrefilledChunk, EngineError> {
        let limit = sequence.len().min(prefix.tokens + self.pass_tokens);
        let end = images.next_split_point(sequence, limit);
        let batch = TokenBatch::new(&[&sequence[..end]], prefix.tokens, images);
        // `forward` says what the scope is for.
        let (last_hidden, mut caches) = rayon::scope(|_| {
            let mut input = batch.input(&self.model, prefix.kv_cache);
            input.planned_tokens = planned_tokens;
            let before_layer = &mut |layer| self.start_layer(layer, &batch, caller);
            self.model.prefill(input, before_layer)
        })?;
        Ok(PrefilledChunk {
            last_hidden,
            prefix: PrefixCache {
                tokens: end,
                kv_cache: caches.pop(),
            },
        })
    }

    /// Runs one forward pass over the `batch` of `sequences`, and returns the logits of each
    /// sequence's labels, concatenated. The batch's saved prefixes go into the record cache.
    pub(crate) fn forward(
        &self,
        batch: &TokenBatch,
        kv_cache: Option<ModelCache>,
        sequences: &[&[u32]],
        labels: &[&[u32]],
        caller: Caller,
    ) -> Result<Vec<f32>, EngineError> {
        // `rayon::scope` moves the pass onto a thread of the pool. From there, the kernels can hand
        // out work without putting the calling thread to sleep each time.
        rayon::scope(|_| {
            let input = batch.input(&self.model, kv_cache);
            let before_layer = &mut |layer| self.start_layer(layer, batch, caller);
            // Without caches to return, each layer's keys and values are freed after that layer.
            let (hidden, caches) = match batch.saved_prefixes() {
                [] => (
                    self.model.forward_in_steps(input, before_layer)?,
                    Vec::new(),
                ),
                _ => self.model.prefill(input, before_layer)?,
            };
            let logits = self.logits_to_host(batch.logits_from(&self.model, hidden, labels))?;
            for saved in batch.saved_prefixes() {
                let tokens = &sequences[saved.sequence][..saved.tokens];
                self.record_cache
                    .insert(caller.owner, tokens, &caches[saved.cache_index]);
            }
            Ok(logits)
        })
    }

    /// Gives the caller its turn before a layer of the pass over `batch`.
    ///
    /// The host runs ahead of a GPU, and work that the caller starts would queue behind all that
    /// has been launched. So a long read waits for the GPU once for each full pass's worth of work.
    fn start_layer(
        &self,
        layer: usize,
        batch: &TokenBatch,
        caller: Caller,
    ) -> Result<(), EngineError> {
        if batch.rows() >= self.pass_tokens {
            let layers_per_wait = self.model.layer_count() * self.pass_tokens / batch.rows();
            // Asking for a fault is what waits for the device.
            if layer.is_multiple_of(layers_per_wait.max(1))
                && let Some(fault) = self.ops().permanent_fault()
            {
                return Err(fault.into());
            }
        }
        caller.start_step()
    }

    /// Waits for the device, copies `logits` to the host, and checks that they are finite.
    ///
    /// A device reports its failures only here. Anything cached since the last copy may then be
    /// invalid, so the record cache and the image cache are cleared.
    ///
    /// All logits pass through here, so this is also where the weights' files are checked. Once a
    /// file has changed, every later call fails, and so nothing in the caches reaches an answer.
    pub(crate) fn logits_to_host<const D: usize>(
        &self,
        logits: Tensor<D>,
    ) -> Result<Vec<f32>, EngineError> {
        let clear_caches = || {
            self.record_cache.clear();
            self.encoder.clear_cache();
        };
        let logits = self
            .ops()
            .read_back(logits)
            .inspect_err(|_| clear_caches())?;
        self.mapped_files.check()?;
        if logits.iter().all(|logit| logit.is_finite()) {
            Ok(logits)
        } else {
            // The failure that made them may have been reported to a read that ran in a pause.
            clear_caches();
            Err(EngineError::NotFinite)
        }
    }
}
