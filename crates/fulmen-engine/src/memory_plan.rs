//! Where a model's layers go and how much it may read at once, decided before anything is loaded.

use std::fmt;
use std::ops::Range;

use fulmen_formats::text::gibibytes;
use fulmen_models::Footprint;
use serde::Serialize;

use crate::EngineError;

/// Compiled kernels, an unpacked matrix, the vision tower's work and recent images.
const RESERVE: u64 = 3 << 29;
/// A model that cannot have this much context on one device is spread, or refused.
const LEAST_CONTEXT: usize = 4096;
const CONTEXT_STEP: usize = 1024;
const PASS_TOKENS: [usize; 3] = [2048, 1024, 512];

/// What the model is loaded for.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Work {
    /// The context may be shortened, unless the user fixed it.
    Reading {
        context: usize,
        is_fixed: bool,
        cache_bytes: u64,
    },
    /// `by_layer` is divided among the layers' devices, and each of those needs `each` too.
    Training {
        by_layer: u64,
        each: u64,
        largest_pass_tokens: usize,
    },
}

impl Work {
    /// The work within what a GPU's kernels can index, which is about 2³² values in a tensor. A context that the user
    /// has not fixed is shortened, and anything else that is too long is refused.
    pub fn within_gpu_limits(self, model: &Footprint) -> Result<Self, EngineError> {
        match self {
            Self::Reading {
                context,
                is_fixed,
                cache_bytes,
            } => {
                let most = model.most_tokens_in_a_prompt(PASS_TOKENS[0]);
                if is_fixed && context > most {
                    return Err(EngineError::ContextPastIndices { context, most });
                }
                Ok(Self::Reading {
                    context: context.min(most),
                    is_fixed,
                    cache_bytes,
                })
            }
            Self::Training {
                largest_pass_tokens: tokens,
                ..
            } => {
                let most = model.most_tokens_in_a_pass();
                if tokens > most {
                    Err(EngineError::PassPastIndices { tokens, most })
                } else {
                    Ok(self)
                }
            }
        }
    }
}

/// One device's part of a model.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Share {
    pub layers: Range<usize>,
    pub weight_bytes: u64,
    /// States, activations and a reserve.
    pub work_bytes: u64,
    pub available_bytes: u64,
}

/// A way to fit a model on some devices.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryPlan {
    /// Whether one copy lies across the devices. Otherwise each holds a whole one.
    pub spread: bool,
    /// The most tokens in a prompt; `None` for training.
    pub context: Option<usize>,
    /// The most tokens in a pass of one-way reading.
    pub pass_tokens: usize,
    /// In the order of the devices.
    pub devices: Vec<Share>,
}

impl Share {
    fn fits(&self) -> bool {
        self.weight_bytes + self.work_bytes <= self.available_bytes
    }
}

impl fmt::Display for Share {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, work, available] =
            [self.weight_bytes, self.work_bytes, self.available_bytes].map(gibibytes);
        write!(
            formatter,
            "{weights} of weights and {work} to work in, of {available}"
        )
    }
}

/// Consecutive layers for each device, in proportion to its room. The first also holds the head and the tower.
fn divide(model: &Footprint, available: &[u64]) -> Vec<Range<usize>> {
    let (count, outer) = (model.layer_count(), model.outer_weights as f64);
    let scale = (model.weights(0..count) as f64 + outer)
        / available.iter().map(|&bytes| bytes as f64).sum::<f64>();
    let middle =
        |layer: usize| outer + (model.weights(0..layer) + model.weights(0..layer + 1)) as f64 / 2.0;
    let (mut start, mut room) = (0, 0.0);
    let ranges = available.iter().enumerate().map(|(at, &bytes)| {
        room += scale * bytes as f64;
        let end = (start..count)
            .find(|&layer| at + 1 < available.len() && middle(layer) > room)
            .unwrap_or(count);
        std::mem::replace(&mut start, end)..end
    });
    ranges.collect()
}

impl MemoryPlan {
    /// A copy on each device if that fits and is allowed, and else one across all. The error has the numbers.
    pub fn new(
        model: &Footprint,
        work: Work,
        available: &[u64],
        must_spread: bool,
    ) -> Result<Self, String> {
        let (least, most) = match work {
            Work::Reading {
                context, is_fixed, ..
            } => (
                if is_fixed {
                    context
                } else {
                    context.min(LEAST_CONTEXT)
                },
                context,
            ),
            Work::Training { .. } => (0, 0),
        };
        let with = |spread, context, pass_tokens| {
            Self::with(model, work, available, spread, context, pass_tokens)
        };
        let (can_spread, smallest_pass) = (available.len() > 1, PASS_TOKENS[PASS_TOKENS.len() - 1]);
        let spread = can_spread && (must_spread || !with(false, least, smallest_pass).fits());
        // Context matters more than the size of a pass. The steps are bisected, as there may be very many.
        let (mut fitting, mut beyond) = (least / CONTEXT_STEP, most.div_ceil(CONTEXT_STEP) + 1);
        let context_at = |step: usize| step.saturating_mul(CONTEXT_STEP).clamp(least, most);
        while fitting + 1 < beyond {
            let middle = fitting.midpoint(beyond);
            *if with(spread, context_at(middle), smallest_pass).fits() {
                &mut fitting
            } else {
                &mut beyond
            } = middle;
        }
        let mut plans = PASS_TOKENS
            .into_iter()
            .map(|pass_tokens| with(spread, context_at(fitting), pass_tokens));
        plans
            .find(Self::fits)
            .ok_or_else(|| with(spread, least, smallest_pass).refusal())
    }

    fn with(
        model: &Footprint,
        work: Work,
        available: &[u64],
        spread: bool,
        context: usize,
        pass_tokens: usize,
    ) -> Self {
        let count = model.layer_count();
        let work_bytes = |layers: Range<usize>, context, pass_tokens| {
            RESERVE
                + match work {
                    Work::Reading { cache_bytes, .. } => {
                        cache_bytes + model.reading(layers, context, pass_tokens)
                    }
                    Work::Training { by_layer, each, .. } => {
                        by_layer / count as u64 * layers.len() as u64 + each
                    }
                }
        };
        let rooms = Vec::from_iter(available.iter().map(|bytes| {
            bytes
                .saturating_sub(work_bytes(0..0, LEAST_CONTEXT, 0))
                .max(1)
        }));
        let parts = if spread {
            divide(model, &rooms)
        } else {
            vec![0..count; available.len()]
        };
        let share = |(at, (layers, &available_bytes)): (usize, (Range<usize>, &u64))| Share {
            weight_bytes: model.weights(layers.clone())
                + if at == 0 || !spread {
                    model.outer_weights
                } else {
                    0
                },
            work_bytes: work_bytes(layers.clone(), context, pass_tokens),
            available_bytes,
            layers,
        };
        let devices = parts
            .into_iter()
            .zip(available)
            .enumerate()
            .map(share)
            .collect();
        Self {
            spread,
            context: matches!(work, Work::Reading { .. }).then_some(context),
            pass_tokens,
            devices,
        }
    }

    fn fits(&self) -> bool {
        self.devices.iter().all(Share::fits)
    }

    fn refusal(&self) -> String {
        let share = self
            .devices
            .iter()
            .find(|share| !share.fits())
            .expect("one does not fit");
        let part = if self.spread {
            format!("{} of its layers need", share.layers.len())
        } else {
            "it needs".into()
        };
        match self.context {
            Some(context) => format!(
                "the model does not fit: for a context of {context} tokens {part} {share}; use smaller weights such as fp8, \
                 a shorter --context, or more devices"
            ),
            None => format!(
                "the model does not fit: to train, {part} {share}; use LoRA on a quantized model, fewer --pass-tokens, or more devices"
            ),
        }
    }
}
