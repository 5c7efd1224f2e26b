//! What a run will take, from the sizes alone.

use fulmen_engine::Work;
use fulmen_kernels::{Isa, Ops, measure_peaks};
use fulmen_models::Checkpoint;
use serde::Serialize;

use crate::job::Job;
use crate::method::Target;
use crate::passes::{passes, tokens};
use crate::{Example, Settings};

/// A pass whose activations would take more than this recomputes them.
const ACTIVATION_BYTES: usize = 2 << 30;
/// The program, the tokenizer and the rows.
const BASE_BYTES: usize = 250 << 20;
/// Of the CPU's peak in `f32`, counting only the linear layers' operations.
const SHARE_OF_PEAK: f64 = 0.6;

/// The result of `--dry-run`.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Estimate {
    pub questions: usize,
    pub steps: usize,
    pub tokens: usize,
    pub trained_parameters: usize,
    pub largest_pass_tokens: usize,
    pub recomputes: bool,
    pub memory_bytes: usize,
    /// On this CPU, without validation. `None` on other devices.
    pub seconds: Option<f64>,
}

/// Sums over the linear layers.
pub struct Sizes {
    layers: usize,
    hidden: usize,
    weights: usize,
    stored_bytes: usize,
    /// Inputs and outputs. The backward pass keeps about this many values for each token.
    edges: usize,
}

impl Sizes {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let mut sizes = Self {
            layers: 1,
            hidden: checkpoint.config().hidden_size,
            weights: 0,
            stored_bytes: 0,
            edges: 0,
        };
        for (spec, matrix) in checkpoint.tensors().filter(|(spec, _)| spec.is_matrix()) {
            let (Some(layer), [outputs, inputs]) = (spec.layer(), matrix.dims()) else {
                continue;
            };
            sizes.layers = sizes.layers.max(layer + 1);
            sizes.weights += outputs * inputs;
            sizes.stored_bytes += matrix.byte_len();
            sizes.edges += outputs + inputs;
        }
        sizes
    }

    pub fn recomputes(&self, settings: &Settings, tokens: usize) -> bool {
        settings
            .recompute
            .unwrap_or(4 * tokens * self.edges > ACTIVATION_BYTES)
    }

    fn activation_bytes(&self, tokens: usize, recomputes: bool) -> usize {
        // A layer's gradients come on top of what is kept.
        let one_layer = self.edges / self.layers;
        4 * tokens
            * if recomputes {
                self.layers * self.hidden + 2 * one_layer
            } else {
                self.edges + one_layer
            }
    }
}

impl Job<'_> {
    /// Its time and memory, without loading the model.
    pub fn estimate(&self, ops: &Ops) -> Estimate {
        let (estimate, operations, _) = self.count();
        Estimate {
            seconds: ops
                .is_tuned()
                .then(|| operations / (SHARE_OF_PEAK * measure_peaks(Isa::best())[0])),
            ..estimate
        }
    }

    /// What it needs of a device besides the weights.
    pub(crate) fn work(&self) -> Work {
        self.count().2
    }

    /// The estimate but for its time, and the linear layers' operations.
    fn count(&self) -> (Estimate, f64, Work) {
        let (sizes, settings, corpus) = (
            Sizes::of(&self.package.checkpoint),
            self.settings,
            &self.corpus,
        );
        let sizes_of = |examples: Vec<Example>| {
            Vec::from_iter(
                passes(&examples, settings.pass_tokens)
                    .iter()
                    .map(|pass| tokens(None, pass)),
            )
        };
        let first_epoch = || {
            corpus
                .steps(0)
                .iter()
                .flat_map(|step| sizes_of(corpus.plain(step)))
                .collect()
        };
        // Each product of the forward pass is repeated for the inputs' gradients, and for the weights'.
        let (trained, products, passes, epochs): (_, _, Vec<usize>, _) = match &self.target {
            Target::Lora(config) => (
                config.rank * sizes.edges,
                2,
                first_epoch(),
                settings.epoch_count(),
            ),
            Target::Full { token_ids, .. } => (
                sizes.weights + token_ids.len() * sizes.hidden,
                3,
                first_epoch(),
                settings.epoch_count(),
            ),
            Target::LabelRows(_, ids) => (
                ids.len() * sizes.hidden,
                1,
                sizes_of(corpus.plain(&corpus.picks())),
                1,
            ),
        };
        let recomputes = |tokens: usize| products > 1 && sizes.recomputes(settings, tokens);
        // Without a backward pass, only one layer's values are alive at a time.
        let activations = passes
            .iter()
            .map(|&tokens| {
                if products == 1 {
                    4 * tokens * sizes.edges / sizes.layers
                } else {
                    sizes.activation_bytes(tokens, recomputes(tokens))
                }
            })
            .max()
            .unwrap_or(0);
        let operations: f64 = passes
            .iter()
            .map(|&tokens| {
                2.0 * (tokens * (products + usize::from(recomputes(tokens)))) as f64
                    * sizes.weights as f64
            })
            .sum();
        // The values, their gradients, two moments, the next values, and the best ones.
        let copies = 5 + usize::from(self.validator.is_some());
        let estimate = Estimate {
            questions: self.questions,
            steps: self.steps,
            tokens: epochs * passes.iter().sum::<usize>(),
            trained_parameters: trained,
            largest_pass_tokens: passes.iter().copied().max().unwrap_or(0),
            recomputes: passes.iter().any(|&tokens| recomputes(tokens)),
            memory_bytes: BASE_BYTES + sizes.stored_bytes + 4 * copies * trained + activations,
            seconds: None,
        };
        let work = Work::Training {
            by_layer: (4 * copies * trained) as u64,
            each: activations as u64,
            largest_pass_tokens: estimate.largest_pass_tokens,
        };
        (estimate, epochs as f64 * operations, work)
    }
}
