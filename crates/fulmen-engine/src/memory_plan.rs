//! Decides, before anything is loaded, which device gets which layers, how long a prompt may be,
//! and how many tokens go into one forward pass.

use std::fmt;
use std::ops::Range;

use fulmen_formats::text::gibibytes;
use fulmen_models::Footprint;
use serde::Serialize;

/// 1.5 GiB on each device, for compiled kernels, one dequantized matrix, the vision tower's
/// activations and cached images.
const RESERVED_BYTES: u64 = 3 << 29;
/// A model that cannot have this much context on one device is spread over several, or refused.
const MIN_CONTEXT: usize = 4096;
/// A context that must be shortened becomes a multiple of this many tokens.
const CONTEXT_STEP: usize = 1024;
/// The most tokens in a forward pass that a plan uses. Larger passes are faster, but their
/// activations take more memory.
const LARGEST_PASS: usize = 2048;
/// The fewest tokens in a forward pass that a plan falls back to.
const SMALLEST_PASS: usize = 512;
/// The numbers of tokens in a forward pass that are tried, in order of preference.
const PASS_SIZES: [usize; 3] = [LARGEST_PASS, 1024, SMALLEST_PASS];

/// Why a model cannot run on its devices.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum MemoryPlanError {
    /// The user set a context at which a tensor would have more values than a GPU's kernels can
    /// index. `max_tokens` is the longest context that they can.
    #[error("a context of {context} tokens is past the 32-bit indices of the GPU's kernels")]
    ContextPastIndices { context: usize, max_tokens: usize },
    /// In training's largest forward pass, a tensor would have more values than a GPU's kernels can
    /// index. `max_tokens` is the largest pass that they can.
    #[error("a pass of {tokens} tokens is past the 32-bit indices of the GPU's kernels")]
    PassPastIndices { tokens: usize, max_tokens: usize },
    #[error(
        "the model does not fit: for a context of {context} tokens {}",
        describe_need(allocation, *is_spread)
    )]
    TooLargeForInference {
        context: usize,
        allocation: DeviceAllocation,
        is_spread: bool,
    },
    #[error(
        "the model does not fit: to train, {}",
        describe_need(allocation, *is_spread)
    )]
    TooLargeForTraining {
        allocation: DeviceAllocation,
        is_spread: bool,
    },
}

fn describe_need(allocation: &DeviceAllocation, is_spread: bool) -> String {
    if is_spread {
        format!(
            "{} of its layers need {allocation}",
            allocation.layers.len()
        )
    } else {
        format!("it needs {allocation}")
    }
}

/// What a model is loaded for, which decides the memory that it needs besides its weights.
#[derive(Clone, Copy, Debug)]
pub enum MemoryDemand {
    /// Forward passes only.
    Inference {
        /// The most tokens in a prompt.
        context: usize,
        /// Whether the user set `context`. Otherwise it may be shortened to fit.
        is_fixed: bool,
        /// The memory on each device for caches and further adapters.
        cache_bytes: u64,
    },
    /// Forward and backward passes.
    Training {
        /// The memory of all layers together, which is divided among the devices in proportion to
        /// their numbers of layers.
        all_layers_bytes: u64,
        /// The memory that each device needs in addition.
        per_device_bytes: u64,
        /// The number of tokens in the largest forward pass.
        largest_pass_tokens: usize,
    },
}

impl MemoryDemand {
    /// Limits the demand to what a GPU's kernels can index, which is about 2³² values in a tensor.
    /// A context that the user has not fixed is shortened. Anything else that is too long fails.
    pub fn within_gpu_limits(self, model: &Footprint) -> Result<Self, MemoryPlanError> {
        match self {
            Self::Inference {
                context,
                is_fixed,
                cache_bytes,
            } => {
                let max_tokens = model.most_tokens_in_a_prompt(LARGEST_PASS);
                if is_fixed && context > max_tokens {
                    return Err(MemoryPlanError::ContextPastIndices {
                        context,
                        max_tokens,
                    });
                }
                Ok(Self::Inference {
                    context: context.min(max_tokens),
                    is_fixed,
                    cache_bytes,
                })
            }
            Self::Training {
                largest_pass_tokens: tokens,
                ..
            } => {
                let max_tokens = model.most_tokens_in_a_pass();
                if tokens > max_tokens {
                    return Err(MemoryPlanError::PassPastIndices { tokens, max_tokens });
                }
                Ok(self)
            }
        }
    }

    /// The longest context worth planning for. Training has none.
    fn max_context(self) -> usize {
        match self {
            Self::Inference { context, .. } => context,
            Self::Training { .. } => 0,
        }
    }

    /// The shortest context that is acceptable.
    fn min_context(self) -> usize {
        match self {
            Self::Inference {
                context,
                is_fixed: true,
                ..
            } => context,
            _ => self.max_context().min(MIN_CONTEXT),
        }
    }
}

/// One device's part of a model, and the memory that it takes.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceAllocation {
    /// The indices of the layers on this device.
    pub layers: Range<usize>,
    /// The memory for weights.
    pub weight_bytes: u64,
    /// The memory for KV caches, activations and a reserve.
    pub work_bytes: u64,
    /// The memory that the device has.
    pub available_bytes: u64,
}

impl DeviceAllocation {
    fn fits(&self) -> bool {
        self.weight_bytes + self.work_bytes <= self.available_bytes
    }
}

impl fmt::Display for DeviceAllocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weights = gibibytes(self.weight_bytes);
        let work = gibibytes(self.work_bytes);
        let available = gibibytes(self.available_bytes);
        write!(
            formatter,
            "{weights} of weights and {work} to work in, of {available}"
        )
    }
}

/// A way to fit a model on some devices.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryPlan {
    /// Whether the layers of one copy are spread over the devices. Otherwise each has a whole copy.
    pub spread: bool,
    /// The most tokens in a prompt; `None` for training.
    pub context: Option<usize>,
    /// The most tokens in a forward pass with causal attention.
    pub pass_tokens: usize,
    /// In the order of the devices.
    pub devices: Vec<DeviceAllocation>,
}

impl MemoryPlan {
    /// Plans a whole copy on each device if that fits and `must_spread` is off, and otherwise one
    /// copy across all of them. The plan then gets the longest context that fits. Only after that
    /// does it get the largest forward pass that fits, as context matters more.
    pub fn new(
        model: &Footprint,
        demand: MemoryDemand,
        available_bytes: &[u64],
        must_spread: bool,
    ) -> Result<Self, MemoryPlanError> {
        let min_context = demand.min_context();
        let mut planner = MemoryPlanner {
            model,
            demand,
            available_bytes,
            spread: false,
        };
        if available_bytes.len() > 1 {
            planner.spread = must_spread || !planner.plan(min_context, SMALLEST_PASS).fits();
        }
        let context = planner.longest_context();
        for pass_tokens in PASS_SIZES {
            let plan = planner.plan(context, pass_tokens);
            if plan.fits() {
                return Ok(plan);
            }
        }
        Err(planner.plan(min_context, SMALLEST_PASS).into_error())
    }

    fn fits(&self) -> bool {
        self.devices.iter().all(DeviceAllocation::fits)
    }

    /// The error for a plan that does not fit, with the numbers of the first device that is full.
    fn into_error(self) -> MemoryPlanError {
        let is_spread = self.spread;
        let allocation = self
            .devices
            .into_iter()
            .find(|allocation| !allocation.fits())
            .expect("one does not fit");
        match self.context {
            Some(context) => MemoryPlanError::TooLargeForInference {
                context,
                allocation,
                is_spread,
            },
            None => MemoryPlanError::TooLargeForTraining {
                allocation,
                is_spread,
            },
        }
    }
}

/// Makes candidate plans for one model on one set of devices.
struct MemoryPlanner<'a> {
    model: &'a Footprint,
    demand: MemoryDemand,
    available_bytes: &'a [u64],
    spread: bool,
}

impl MemoryPlanner<'_> {
    /// The longest context that fits with the smallest pass, or the shortest acceptable context if
    /// none fits. This is a binary search, as there may be very many steps.
    fn longest_context(&self) -> usize {
        let min_context = self.demand.min_context();
        let max_context = self.demand.max_context();
        let context_at = |step: usize| {
            step.saturating_mul(CONTEXT_STEP)
                .clamp(min_context, max_context)
        };
        let mut fitting_step = min_context / CONTEXT_STEP;
        let mut too_large_step = max_context.div_ceil(CONTEXT_STEP) + 1;
        while fitting_step + 1 < too_large_step {
            let middle = fitting_step.midpoint(too_large_step);
            if self.plan(context_at(middle), SMALLEST_PASS).fits() {
                fitting_step = middle;
            } else {
                too_large_step = middle;
            }
        }
        context_at(fitting_step)
    }

    /// The plan for the given lengths, whether or not it fits.
    fn plan(&self, context: usize, pass_tokens: usize) -> MemoryPlan {
        let layers_by_device = if self.spread {
            self.spread_layers()
        } else {
            vec![0..self.model.layer_count(); self.available_bytes.len()]
        };
        let mut devices = Vec::new();
        for (device, layers) in layers_by_device.into_iter().enumerate() {
            let mut weight_bytes = self.model.weights(layers.clone());
            if device == 0 || !self.spread {
                weight_bytes += self.model.outer_weights;
            }
            devices.push(DeviceAllocation {
                weight_bytes,
                work_bytes: self.work_bytes(layers.clone(), context, pass_tokens),
                available_bytes: self.available_bytes[device],
                layers,
            });
        }
        let is_inference = matches!(self.demand, MemoryDemand::Inference { .. });
        MemoryPlan {
            spread: self.spread,
            context: is_inference.then_some(context),
            pass_tokens,
            devices,
        }
    }

    /// The memory, other than weights, that a device with `layers` needs.
    fn work_bytes(&self, layers: Range<usize>, context: usize, pass_tokens: usize) -> u64 {
        let demand_bytes = match self.demand {
            MemoryDemand::Inference { cache_bytes, .. } => {
                cache_bytes + self.model.inference_bytes(layers, context, pass_tokens)
            }
            MemoryDemand::Training {
                all_layers_bytes,
                per_device_bytes,
                ..
            } => {
                let bytes_per_layer = all_layers_bytes / self.model.layer_count() as u64;
                bytes_per_layer * layers.len() as u64 + per_device_bytes
            }
        };
        RESERVED_BYTES + demand_bytes
    }

    /// Gives each device consecutive layers, in proportion to the room that it has for weights. The
    /// first device also has the weights outside the layers: the head and the vision tower.
    fn spread_layers(&self) -> Vec<Range<usize>> {
        let model = self.model;
        let layer_count = model.layer_count();
        // The memory that a device needs for the shortest context, before it gets any layer.
        let overhead = self.work_bytes(0..0, MIN_CONTEXT, 0);
        let rooms: Vec<f64> = self
            .available_bytes
            .iter()
            .map(|bytes| bytes.saturating_sub(overhead).max(1) as f64)
            .collect();
        let outer_bytes = model.outer_weights as f64;
        let total_bytes = model.weights(0..layer_count) as f64 + outer_bytes;
        let fill_ratio = total_bytes / rooms.iter().sum::<f64>();

        // With all weights laid end to end, a layer goes to the device whose part holds the middle
        // of that layer.
        let middle_of = |layer: usize| {
            outer_bytes + (model.weights(0..layer) + model.weights(0..layer + 1)) as f64 / 2.0
        };
        let mut ranges = Vec::new();
        let mut start = 0;
        let mut part_end_bytes = 0.0;
        for room in &rooms[..rooms.len() - 1] {
            part_end_bytes += fill_ratio * room;
            let end = (start..layer_count)
                .find(|&layer| middle_of(layer) > part_end_bytes)
                .unwrap_or(layer_count);
            ranges.push(start..end);
            start = end;
        }
        // The last device takes all the layers that are left.
        ranges.push(start..layer_count);
        ranges
    }
}
