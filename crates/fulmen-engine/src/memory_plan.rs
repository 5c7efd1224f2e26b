//! Decides, before anything is loaded, which device gets which layers, how long a prompt may be,
//! how many tokens go into one forward pass, and whether the weights are unpacked at load.

use std::fmt;
use std::ops::Range;

use fulmen_formats::text::gibibytes;
use fulmen_models::{DeviceArithmetic, Footprint, ModelPart};
use serde::Serialize;

/// 1.5 GiB on each device, for compiled kernels, one dequantized matrix, the vision tower's
/// activations and cached images.
const OVERHEAD_BYTES: u64 = 3 << 29;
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
        /// What a server needs besides, or `None` for any other command.
        server: Option<ServerDemand>,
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

/// The memory that only a server needs, on each device.
#[derive(Clone, Copy, Debug)]
pub struct ServerDemand {
    /// The size of the cache of records.
    pub cache_bytes: u64,
    /// The weights of the adapters that are served beside the model.
    pub adapter_bytes: u64,
}

impl MemoryDemand {
    /// Limits the demand to what a GPU's kernels can index, which is about 2³² values in a tensor.
    /// A context that the user has not fixed is shortened. Anything else that is too long fails.
    pub fn within_gpu_limits(self, model: &Footprint) -> Result<Self, MemoryPlanError> {
        match self {
            Self::Inference {
                context,
                is_fixed,
                server,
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
                    server,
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

    fn server(self) -> Option<ServerDemand> {
        match self {
            Self::Inference { server, .. } => server,
            Self::Training { .. } => None,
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

/// What a plan needs to know about a device.
#[derive(Clone, Debug)]
pub struct DeviceCapacity {
    /// The memory that the device has.
    pub available_bytes: u64,
    /// How the device computes.
    pub arithmetic: DeviceArithmetic,
}

/// One device's part of a model, and the memory that it takes.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceAllocation {
    /// The indices of the layers on this device.
    pub layers: Range<usize>,
    /// The size of the weights as they are stored.
    pub weight_bytes: u64,
    /// The memory that the weights take instead, if this device unpacks any of them at load.
    pub unpacked_weight_bytes: Option<u64>,
    /// The memory for KV caches, activations and a fixed overhead.
    pub work_bytes: u64,
    /// The part of `work_bytes` that a server takes from the driver at its start, and keeps.
    pub reserved_bytes: u64,
    /// The memory that the device has.
    pub available_bytes: u64,
}

impl DeviceAllocation {
    /// The memory that the weights take once they are loaded.
    pub fn loaded_weight_bytes(&self) -> u64 {
        self.unpacked_weight_bytes.unwrap_or(self.weight_bytes)
    }

    /// The memory that neither the weights nor the work need.
    pub fn spare_bytes(&self) -> u64 {
        let needed_bytes = self.loaded_weight_bytes() + self.work_bytes;
        self.available_bytes.saturating_sub(needed_bytes)
    }

    fn fits(&self) -> bool {
        self.loaded_weight_bytes() + self.work_bytes <= self.available_bytes
    }
}

impl fmt::Display for DeviceAllocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weights = gibibytes(self.loaded_weight_bytes());
        let kind = match self.unpacked_weight_bytes {
            Some(_) => "unpacked weights",
            None => "weights",
        };
        let work = gibibytes(self.work_bytes);
        let available = gibibytes(self.available_bytes);
        write!(
            formatter,
            "{weights} of {kind} and {work} to work in, of {available}"
        )
    }
}

/// When the weights that tensor cores cannot multiply by as they are stored become `bf16`.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unpacking {
    /// There are no such weights, or no device that could unpack them at load.
    NotNeeded,
    /// Once, when they are loaded.
    AtLoad,
    /// For each matmul, which takes time and saves memory.
    PerMatmul,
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
    /// When the weights are unpacked.
    pub unpacking: Unpacking,
    /// In the order of the devices.
    pub devices: Vec<DeviceAllocation>,
}

impl MemoryPlan {
    /// Plans a whole copy on each device if that fits and `must_spread` is off, and otherwise one
    /// copy across all of them. The plan then gets the longest context that fits. Only after that
    /// does it get the largest forward pass that fits, as context matters more. The weights are
    /// unpacked at load if that takes away from none of these.
    pub fn new(
        model: &Footprint,
        demand: MemoryDemand,
        devices: &[DeviceCapacity],
        must_spread: bool,
    ) -> Result<Self, MemoryPlanError> {
        let best_plan = |unpacks_at_load: bool| {
            let planner = MemoryPlanner {
                model,
                demand,
                devices,
                spread: must_spread && devices.len() > 1,
                unpacks_at_load,
            };
            planner.best_plan()
        };
        let packed = best_plan(false);
        let unpacked = best_plan(true);
        // Weights that are stored in `f32` shrink, so either plan may be the better one.
        match (packed.fits(), unpacked.fits()) {
            (true, true) if packed.merit() > unpacked.merit() => Ok(packed),
            (_, true) => Ok(unpacked),
            (true, false) => Ok(packed),
            (false, false) if unpacked.loaded_weight_bytes() < packed.loaded_weight_bytes() => {
                Err(unpacked.into_error())
            }
            (false, false) => Err(packed.into_error()),
        }
    }

    /// What makes one plan better than another, with the most important first.
    fn merit(&self) -> impl Ord {
        (!self.spread, self.context, self.pass_tokens)
    }

    fn loaded_weight_bytes(&self) -> u64 {
        self.devices
            .iter()
            .map(DeviceAllocation::loaded_weight_bytes)
            .sum()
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
    devices: &'a [DeviceCapacity],
    spread: bool,
    unpacks_at_load: bool,
}

impl MemoryPlanner<'_> {
    /// The best plan that fits, or the smallest acceptable plan if none does.
    fn best_plan(mut self) -> MemoryPlan {
        let min_context = self.demand.min_context();
        if self.devices.len() > 1 && !self.plan(min_context, SMALLEST_PASS).fits() {
            self.spread = true;
        }
        let context = self.longest_context();
        for pass_tokens in PASS_SIZES {
            let plan = self.plan(context, pass_tokens);
            if plan.fits() {
                return plan;
            }
        }
        self.plan(min_context, SMALLEST_PASS)
    }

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
            vec![0..self.model.layer_count(); self.devices.len()]
        };
        let mut allocations = Vec::new();
        let mut needs_unpacking = false;
        for (index, layers) in layers_by_device.into_iter().enumerate() {
            let device = &self.devices[index];
            let part = ModelPart {
                layers: layers.clone(),
                has_outer_weights: index == 0 || !self.spread,
            };
            let unpacked_bytes = self.model.unpacked_bytes(&part, &device.arithmetic);
            needs_unpacking |= unpacked_bytes.is_some();

            let mut work_bytes = self.work_bytes(layers.clone(), context, pass_tokens);
            let mut reserved_bytes = 0;
            if let Some(server) = self.demand.server()
                && device.arithmetic.runs_fused_kernels
            {
                let tokens = pass_tokens.min(context);
                let pass_bytes = self
                    .model
                    .pass_bytes(layers.clone(), tokens, &device.arithmetic);
                reserved_bytes = server.cache_bytes + pass_bytes;
                // A long prompt's buffers are too large for the reserve, and so come on top of it.
                // `work_bytes` counts the cache of records already.
                work_bytes += pass_bytes;
            }
            allocations.push(DeviceAllocation {
                layers,
                weight_bytes: self.model.stored_bytes(&part),
                unpacked_weight_bytes: unpacked_bytes.filter(|_| self.unpacks_at_load),
                work_bytes,
                reserved_bytes,
                available_bytes: device.available_bytes,
            });
        }
        let unpacking = match (needs_unpacking, self.unpacks_at_load) {
            (false, _) => Unpacking::NotNeeded,
            (true, true) => Unpacking::AtLoad,
            (true, false) => Unpacking::PerMatmul,
        };
        let is_inference = matches!(self.demand, MemoryDemand::Inference { .. });
        MemoryPlan {
            spread: self.spread,
            context: is_inference.then_some(context),
            pass_tokens,
            unpacking,
            devices: allocations,
        }
    }

    /// The memory that a device with `layers` needs, other than the weights and a server's reserve
    /// for one pass.
    fn work_bytes(&self, layers: Range<usize>, context: usize, pass_tokens: usize) -> u64 {
        let demand_bytes = match self.demand {
            MemoryDemand::Inference { server, .. } => {
                let server_bytes =
                    server.map_or(0, |server| server.cache_bytes + server.adapter_bytes);
                // If the devices compute in different ways, each is planned with the largest need.
                let prompt_bytes = self.devices.iter().map(|device| {
                    self.model.inference_bytes(
                        layers.clone(),
                        context,
                        pass_tokens,
                        &device.arithmetic,
                    )
                });
                server_bytes + prompt_bytes.max().unwrap_or(0)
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
        OVERHEAD_BYTES + demand_bytes
    }

    /// Gives each device consecutive layers, in proportion to the room that it has for weights. The
    /// first device also has the weights outside the layers: the head and the vision tower.
    ///
    /// The stored sizes decide, so that unpacking the weights moves no layer.
    fn spread_layers(&self) -> Vec<Range<usize>> {
        let layer_count = self.model.layer_count();
        // The memory that a device needs for the shortest context, before it gets any layer.
        let overhead = self.work_bytes(0..0, MIN_CONTEXT, 0);
        let rooms: Vec<f64> = self
            .devices
            .iter()
            .map(|device| device.available_bytes.saturating_sub(overhead).max(1) as f64)
            .collect();
        let bytes_before = |layer: usize| {
            let part = ModelPart {
                layers: 0..layer,
                has_outer_weights: true,
            };
            self.model.stored_bytes(&part) as f64
        };
        let fill_ratio = bytes_before(layer_count) / rooms.iter().sum::<f64>();

        // With all weights laid end to end, a layer goes to the device whose part holds the middle
        // of that layer.
        let middle_of = |layer: usize| bytes_before(layer).midpoint(bytes_before(layer + 1));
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
