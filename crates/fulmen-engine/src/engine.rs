//! Runs prompts through a model and returns their label logits.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use fulmen_data::{Read, Row};
use fulmen_decision::{AttentionMode, Prompt, common_prefix_len};
use fulmen_kernels::Ops;
use fulmen_models::{Input, State, TextModel};

use crate::record_cache::RecordCache;
use crate::{Batch, EngineError, ImageEncoder, Images, Progress};

/// The most tokens in one pass without a memory plan, except that an image or a two-way prompt is never divided. It bounds memory, and is
/// enough to keep the matrix products efficient.
pub const PASS_TOKENS: usize = 1536;
/// Rows that are read together. A resumed read has the same steps, and so the same rounding.
pub const ROWS_PER_STEP: usize = 8;

/// A shorter record is read again sooner than its state is copied.
const MIN_CACHED_TOKENS: usize = 64;

/// A model, with the state of the text that starts every prompt.
pub struct Engine {
    pub(crate) model: TextModel,
    pub(crate) encoder: Arc<ImageEncoder>,
    pub(crate) pass_tokens: usize,
    opening: Vec<u32>,
    after_opening: Progression,
    records: RecordCache,
}

/// How far the model has read.
#[derive(Clone, Default)]
pub(crate) struct Progression {
    pub tokens: usize,
    state: Option<State>,
}

impl Engine {
    /// Runs `opening` once. Prompts that start with it continue from its state.
    pub fn new(model: TextModel, encoder: Arc<ImageEncoder>, opening: Vec<u32>) -> Self {
        let mut engine = Self {
            model,
            encoder,
            pass_tokens: PASS_TOKENS,
            opening,
            after_opening: Progression::default(),
            records: RecordCache::default(),
        };
        while engine.after_opening.tokens < engine.opening.len() {
            let from = engine.after_opening.clone();
            engine.after_opening = engine
                .advance(from, &engine.opening, &Images::default(), 0)
                .1;
        }
        engine
    }

    /// From now on, keeps the states after recent records in up to `bytes` of memory.
    pub fn cache_records(&mut self, bytes: usize) {
        self.records = RecordCache::new(bytes);
    }

    /// Frees what newly cached states hold beyond their counted size. Call it once the answers are on their way.
    pub fn compact_cache(&self) {
        self.records.compact(|state| state.detached(self.ops()));
    }

    /// How many records are cached, and their size in bytes.
    pub fn cached_records(&self) -> [usize; 2] {
        self.records.usage()
    }

    /// The model's ops.
    pub fn ops(&self) -> &Ops {
        self.model.ops()
    }

    /// The logit of each label token of each prompt.
    pub fn read(
        &self,
        prompts: &[&Prompt],
        mode: AttentionMode,
    ) -> Result<Vec<Vec<f32>>, EngineError> {
        self.read_while(prompts, mode, &|| true)
    }

    /// As [`read`](Self::read), but it gives up between passes once the work is no longer wanted.
    pub fn read_while(
        &self,
        prompts: &[&Prompt],
        mode: AttentionMode,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Vec<Vec<f32>>, EngineError> {
        let encoded = self.encoder.sequences(prompts, is_wanted)?;
        let (ids, mut order) = (encoded.ids(), Vec::from_iter(0..prompts.len()));
        order.sort_by_key(|&index| ids[index]);
        let (sequences, labels) = order
            .iter()
            .map(|&at| (ids[at], prompts[at].label_ids.as_slice()))
            .unzip();
        // An image's id holds for this read only, so what follows one is not cached.
        let record_ends = order
            .iter()
            .map(|&at| {
                if prompts[at].images.is_empty() {
                    prompts[at].record_end
                } else {
                    0
                }
            })
            .collect();
        let mut walk = Walk {
            engine: self,
            images: &encoded.images,
            sequences,
            record_ends,
            labels,
            is_wanted,
            logits: Vec::new(),
        };
        match mode {
            _ if prompts.is_empty() => {}
            AttentionMode::Causal => walk.continue_known_states()?,
            AttentionMode::Bidirectional => walk.two_way()?,
        }
        let (mut logits, mut values) = (vec![Vec::new(); prompts.len()], walk.logits.into_iter());
        order.into_iter().for_each(|at| {
            logits[at] = values.by_ref().take(prompts[at].label_ids.len()).collect()
        });
        Ok(logits)
    }

    /// Reads each question of `rows`, given each row's prompts. `progress` counts questions.
    pub fn read_rows(
        &self,
        rows: &[Row],
        prompts: &[Vec<Prompt>],
        mode: AttentionMode,
        progress: &Progress,
    ) -> Result<Vec<Read>, EngineError> {
        let mut reads = Vec::new();
        for (rows, prompts) in rows
            .chunks(ROWS_PER_STEP)
            .zip(prompts.chunks(ROWS_PER_STEP))
        {
            let prompts: Vec<&Prompt> = prompts.iter().flatten().collect();
            let questions = rows
                .iter()
                .flat_map(|row| (0..row.golds.len()).map(move |at| (row, at)));
            let read = questions.zip(&prompts).zip(self.read(&prompts, mode)?);
            reads.extend(read.map(|(((row, at), prompt), logits)| {
                row.read(at, mode, prompt.option_logits(&logits))
            }));
            progress.advance(prompts.len());
        }
        Ok(reads)
    }

    /// One one-way pass: the logits of each sequence's own labels, joined in order.
    pub fn run(&self, sequences: &[&[u32]], labels: &[&[u32]]) -> Result<Vec<f32>, EngineError> {
        let start = self.start(sequences);
        self.pass(
            &Batch::new(sequences, start.tokens, &Images::default()),
            start.state,
            labels,
        )
    }

    pub(crate) fn start(&self, sequences: &[&[u32]]) -> Progression {
        let continues = |tokens: &&[u32]| {
            tokens.len() > self.opening.len() && tokens.starts_with(&self.opening)
        };
        if sequences.iter().all(continues) {
            self.after_opening.clone()
        } else {
            Progression::default()
        }
    }

    /// Reads on in `sequence`, for one pass at most. Returns the last token's final hidden state too.
    /// The KV cache gets room for `planned_tokens`, so that the passes up to that length need not copy it.
    pub(crate) fn advance(
        &self,
        from: Progression,
        sequence: &[u32],
        images: &Images,
        planned_tokens: usize,
    ) -> (Tensor<2>, Progression) {
        let tokens = images.seam(sequence, sequence.len().min(from.tokens + self.pass_tokens));
        let batch = Batch::new(&[&sequence[..tokens]], from.tokens, images);
        let (hidden, state) = rayon::scope(|_| {
            self.model.remember(Input {
                planned_tokens,
                ..batch.input(&self.model, from.state)
            })
        });
        (
            hidden,
            Progression {
                tokens,
                state: Some(state),
            },
        )
    }

    fn pass(
        &self,
        batch: &Batch,
        carried: Option<State>,
        labels: &[&[u32]],
    ) -> Result<Vec<f32>, EngineError> {
        // On a thread of the pool, the kernels hand out work without putting this thread to sleep.
        rayon::scope(|_| self.fetch(batch.label_logits(&self.model, carried, labels)))
    }

    /// As [`pass`](Self::pass), and it caches the state after the trunk, whose whole sequence is `record`.
    fn pass_and_keep(
        &self,
        batch: &Batch,
        carried: Option<State>,
        labels: &[&[u32]],
        record: &[u32],
    ) -> Result<Vec<f32>, EngineError> {
        rayon::scope(|_| {
            let (hidden, state) = self.model.remember(batch.input(&self.model, carried));
            self.fetch(batch.logits_from(&self.model, hidden, labels))
                .inspect(|_| self.records.keep(record, &state))
        })
    }

    /// Waits for the device. If that has failed, whatever was kept since the last read may be void, and is dropped.
    pub(crate) fn fetch<const D: usize>(&self, logits: Tensor<D>) -> Result<Vec<f32>, EngineError> {
        let logits = self.ops().read_back(logits).inspect_err(|_| {
            self.records.clear();
            self.encoder.clear();
        })?;
        if logits.iter().all(|logit| logit.is_finite()) {
            Ok(logits)
        } else {
            Err(EngineError::NotFinite)
        }
    }
}

/// One reading of sorted sequences, in order.
struct Walk<'a> {
    engine: &'a Engine,
    images: &'a Images,
    sequences: Vec<&'a [u32]>,
    record_ends: Vec<usize>,
    labels: Vec<&'a [u32]>,
    is_wanted: &'a dyn Fn() -> bool,
    logits: Vec<f32>,
}

impl Walk<'_> {
    fn check_wanted(&self) -> Result<(), EngineError> {
        if (self.is_wanted)() {
            Ok(())
        } else {
            Err(EngineError::Abandoned)
        }
    }

    fn pass(
        &mut self,
        batch: Batch,
        carried: Option<State>,
        range: Range<usize>,
    ) -> Result<(), EngineError> {
        self.check_wanted()?;
        self.logits
            .extend(self.engine.pass(&batch, carried, &self.labels[range])?);
        Ok(())
    }

    fn two_way(&mut self) -> Result<(), EngineError> {
        for range in pack(
            Vec::from_iter((0..self.sequences.len()).map(|at| (at + 1, self.sequences[at].len()))),
            0,
            self.engine.pass_tokens,
        ) {
            self.pass(
                Batch::two_way(&self.sequences[range.clone()], self.images),
                None,
                range,
            )?;
        }
        Ok(())
    }

    /// Reads each run of sequences from the longest state that is known of it.
    fn continue_known_states(&mut self) -> Result<(), EngineError> {
        let found = Vec::from_iter(
            self.sequences
                .iter()
                .map(|sequence| self.engine.records.find(sequence)),
        );
        let mut start = 0;
        for run in found.chunk_by(|a, b| a.as_ref().map(Arc::as_ptr) == b.as_ref().map(Arc::as_ptr))
        {
            let range = start..start + run.len();
            let cached = run[0].as_ref().map(|entry| Progression {
                tokens: entry.tokens.len(),
                state: Some(entry.state.clone()),
            });
            self.one_way(
                cached.unwrap_or_else(|| self.engine.start(&self.sequences[range.clone()])),
                range,
            )?;
            start += run.len();
        }
        Ok(())
    }

    /// Reads sequences that all go on from `from`. What they share is read a pass at a time, and only once.
    fn one_way(&mut self, mut from: Progression, range: Range<usize>) -> Result<(), EngineError> {
        let sequences = self.sequences[range.clone()].to_vec();
        // Each keeps its last token, which gives its logits.
        let shared = common_prefix_len([
            &sequences[0][..sequences[0].len() - 1],
            sequences[sequences.len() - 1],
        ]);
        let total = distinct_tokens(&sequences);
        let is_worth_keeping = |&end: &usize| {
            self.engine.records.is_on() && (from.tokens + MIN_CACHED_TOKENS..=shared).contains(&end)
        };
        let mut record = self.record_ends[range.clone()]
            .iter()
            .copied()
            .min()
            .filter(is_worth_keeping)
            .map(|end| &sequences[0][..end]);
        // The shared tokens, and the first pass of what follows them.
        let planned_tokens = total.min(shared + self.engine.pass_tokens);
        while total - from.tokens > self.engine.pass_tokens && from.tokens < shared {
            self.check_wanted()?;
            from = self
                .engine
                .advance(
                    from,
                    record.unwrap_or(&sequences[0][..shared]),
                    self.images,
                    planned_tokens,
                )
                .1;
            if let (Some(record), Some(state)) = (
                record.take_if(|record| record.len() == from.tokens),
                &from.state,
            ) {
                self.engine.records.keep(record, state);
            }
        }
        if let Some(record) = record {
            self.check_wanted()?;
            let batch = Batch::with_trunk(&sequences, from.tokens, record.len(), self.images);
            self.logits.extend(self.engine.pass_and_keep(
                &batch,
                from.state,
                &self.labels[range],
                record,
            )?);
            return Ok(());
        }
        if total - from.tokens <= self.engine.pass_tokens {
            return self.pass(
                Batch::new(&sequences, from.tokens, self.images),
                from.state,
                range,
            );
        }
        let next = |sequence: &[u32]| (sequence[shared], sequence.len() == shared + 1);
        let branches =
            sequences
                .chunk_by(|a, b| next(a) == next(b))
                .scan(range.start, |end, branch| {
                    *end += branch.len();
                    Some((*end, distinct_tokens(branch) - shared))
                });
        pack(branches.collect(), range.start, self.engine.pass_tokens)
            .into_iter()
            .try_for_each(|part| self.one_way(from.clone(), part))
    }
}

/// The size of the tree of sorted sequences.
fn distinct_tokens(sorted: &[&[u32]]) -> usize {
    sorted[0].len()
        + sorted
            .array_windows()
            .map(|&[previous, next]| next.len() - common_prefix_len([previous, next]))
            .sum::<usize>()
}

/// Joins consecutive items, each given by its end and its tokens, while they fit one pass.
fn pack(items: Vec<(usize, usize)>, start: usize, pass_tokens: usize) -> Vec<Range<usize>> {
    let (mut ranges, mut used): (Vec<Range<usize>>, _) = (Vec::new(), 0);
    for (end, tokens) in items {
        used += tokens;
        match ranges.last_mut() {
            Some(last) if used <= pass_tokens => last.end = end,
            last => {
                let start = last.map_or(start, |last| last.end);
                ranges.push(start..end);
                used = tokens;
            }
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use fulmen_formats::Encoding;
    use fulmen_kernels::Isa;
    use fulmen_models::{Architecture, Checkpoint};

    use super::*;

    #[test]
    fn an_item_too_large_for_a_pass_goes_alone() {
        assert_eq!(
            pack(
                vec![(3, PASS_TOKENS - 24), (4, 24), (6, 1), (7, 5000), (9, 1)],
                2,
                PASS_TOKENS
            ),
            [2..4, 4..6, 6..7, 7..9]
        );
    }

    #[test]
    fn reading_in_chunks_gives_the_logits_of_one_pass() {
        let text = |seed: u32, length: u32| {
            Vec::from_iter((0..length).map(|at| (at * at + seed * 31 + at * seed) % 251))
        };
        let (record, other) = (text(1, 3100), text(2, 1600));
        let endings = [
            text(3, 900),
            text(4, 900),
            vec![],
            vec![],
            vec![7],
            vec![7, 8],
            [vec![7], other.clone()].concat(),
        ];
        let sequences = Vec::from_iter(
            endings
                .iter()
                .map(|ending| [&record[..], ending].concat())
                .chain([other, text(1, 30)]),
        );
        let prompts = Vec::from_iter(sequences.iter().map(|tokens| {
            let mut prompt = Prompt::of_labels(vec![3, 9]);
            prompt.token_ids = tokens.clone();
            prompt
        }));
        for architecture in Architecture::ALL {
            let model = TextModel::load(
                &Checkpoint::tiny(architecture, Encoding::F32),
                &Ops::tuned(Isa::best()),
            );
            let engine = Engine::new(model, Arc::default(), Vec::new());
            let chunked = engine
                .read(&Vec::from_iter(&prompts), AttentionMode::Causal)
                .unwrap()
                .concat();
            let whole = engine
                .run(
                    &Vec::from_iter(sequences.iter().map(Vec::as_slice)),
                    &[&[3, 9][..]; 9],
                )
                .unwrap();
            assert!(
                chunked.len() == 18
                    && chunked
                        .iter()
                        .zip(&whole)
                        .all(|(a, b)| (a - b).abs() < 1e-4),
                "{architecture}"
            );

            let asked = std::cell::Cell::new(0);
            let outcome = engine.read_while(&[&prompts[0]], AttentionMode::Causal, &|| {
                asked.replace(asked.get() + 1) == 0
            });
            assert!(matches!(outcome, Err(EngineError::Abandoned)) && asked.get() == 2);
        }
    }
}
