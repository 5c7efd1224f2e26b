//! Opens the devices that a command may use, and places a model on them.
//!
//! A *replica* is one whole copy of the model. There is either one on each device, or a single one
//! whose layers are spread over all the devices.

use std::sync::Arc;

use fulmen_formats::Scaling;
use fulmen_kernels::{ActivationFormat, DeviceError, DeviceName, Ops};
use fulmen_loader::{ConvertedWeights, ModelFiles};
use fulmen_models::{Assignment, DeviceArithmetic, Footprint};

use crate::decider::Decider;
use crate::error::{DeviceListError, EngineError};
use crate::memory_plan::{
    DeviceAllocation, DeviceCapacity, MemoryDemand, MemoryPlan, ServerDemand, Unpacking,
};
use crate::placement::{MemoryReserve, Placement, TrainingPlacement};

/// The memory assumed for a device that reports none. It is more than any model needs, and small
/// enough to be summed without overflow.
const UNLIMITED_BYTES: u64 = 1 << 50;

/// The notice that a build with CUDA support runs on the CPU.
#[derive(Clone, Debug, thiserror::Error)]
#[error("running on the CPU, as {reason}")]
pub struct CpuFallback {
    /// Why the GPU could not be opened.
    pub reason: Arc<DeviceError>,
}

/// Opened devices.
#[derive(Clone, Debug)]
pub struct Devices {
    pub(crate) names: Vec<DeviceName>,
    /// For each device, the handle that runs tensor operations ("ops") on it.
    pub all: Vec<Ops>,
    /// The memory that each device has for a model. It is known only for an NVIDIA GPU, or if the
    /// user gave a limit.
    available_bytes: Vec<Option<u64>>,
    /// Whether the layers are spread over the devices even if a replica would fit on each.
    must_spread: bool,
    /// Why a build with CUDA support runs on the CPU, if it does.
    pub notice: Option<CpuFallback>,
}

impl Devices {
    /// Opens the devices in `names`, or the best one present if `names` is empty. At most
    /// `memory_limit` bytes are planned for on each.
    pub fn open(
        names: &[DeviceName],
        memory_limit: Option<u64>,
        must_spread: bool,
    ) -> Result<Self, EngineError> {
        let mut names = names.to_vec();
        let mut notice = None;
        if names.is_empty() {
            let (best, reason_for_cpu) = DeviceName::best();
            names.push(best);
            notice = reason_for_cpu.map(|reason| CpuFallback {
                reason: Arc::new(reason),
            });
        }
        check_device_list(&names, memory_limit, must_spread)?;

        let all = names
            .iter()
            .map(|name| name.open())
            .collect::<Result<_, _>>()?;
        let available_bytes = names
            .iter()
            .map(|name| match (name.free_bytes(), memory_limit) {
                (Some(free), Some(limit)) => Some(free.min(limit)),
                (free, limit) => free.or(limit),
            })
            .collect();
        let devices = Self {
            names,
            all,
            available_bytes,
            must_spread,
            notice,
        };
        Ok(devices.with_activations(ActivationFormat::Auto))
    }

    /// Sets how all the devices round the inputs of FP8 weights.
    ///
    /// An answer must not depend on which replica gave it, so `Auto` rounds to FP8 only if every
    /// device multiplies in FP8.
    pub fn with_activations(mut self, mut activations: ActivationFormat) -> Self {
        if activations == ActivationFormat::Auto {
            let fp8_device_count = self
                .all
                .iter()
                .map(|ops| ops.with_activations(activations))
                .filter(|ops| ops.multiplies_in_fp8(Scaling::Channel))
                .count();
            if 0 < fp8_device_count && fp8_device_count < self.all.len() {
                activations = ActivationFormat::Bf16;
            }
        }
        for ops in &mut self.all {
            *ops = ops.with_activations(activations);
        }
        self
    }

    /// Whether the memory of any device is known.
    fn has_memory_limit(&self) -> bool {
        self.available_bytes.iter().any(Option::is_some)
    }

    /// What a plan needs to know about each device, if it computes as `arithmetic` says.
    fn capacities(&self, arithmetic: impl Fn(&Ops) -> DeviceArithmetic) -> Vec<DeviceCapacity> {
        self.all
            .iter()
            .zip(&self.available_bytes)
            .map(|(ops, bytes)| DeviceCapacity {
                available_bytes: bytes.unwrap_or(UNLIMITED_BYTES),
                arithmetic: arithmetic(ops),
            })
            .collect()
    }

    /// Plans the model's memory, and logs each device's part if memory is limited.
    fn plan(
        &self,
        footprint: &Footprint,
        mut demand: MemoryDemand,
        capacities: &[DeviceCapacity],
    ) -> Result<MemoryPlan, EngineError> {
        if self.all.iter().any(Ops::is_gpu) {
            demand = demand.within_gpu_limits(footprint)?;
        }
        let plan = MemoryPlan::new(footprint, demand, capacities, self.must_spread)?;
        if self.has_memory_limit() {
            for (name, allocation) in self.names.iter().zip(&plan.devices) {
                let layer_count = allocation.layers.len();
                tracing::info!("{name}: {layer_count} layers, {allocation}");
            }
        }
        Ok(plan)
    }

    /// The ops of each replica that `plan` calls for. `capacities` are those of the plan.
    fn replicas(&self, plan: &MemoryPlan, capacities: &[DeviceCapacity]) -> Vec<Ops> {
        // Even with nothing to unpack, a `bf16` matrix may be stored with its rows in another
        // order, and it takes no memory to put them right once.
        let has_room_to_unpack = plan.unpacking != Unpacking::PerMatmul;
        let mut devices = self.all.clone();
        for (ops, capacity) in devices.iter_mut().zip(capacities) {
            if has_room_to_unpack && capacity.arithmetic.can_unpack_at_load {
                *ops = ops.unpacking_at_load();
            }
        }
        if !plan.spread {
            return devices;
        }
        let ops_by_layer = plan
            .devices
            .iter()
            .zip(&devices)
            .flat_map(|(allocation, ops)| allocation.layers.clone().map(|_| ops.clone()));
        vec![devices[0].with_device_map(ops_by_layer)]
    }

    /// Finds the place for a model that will run inference, with its `converted` weights if it has
    /// any. The model's context, and the tokens in one forward pass, are cut to what fits.
    pub fn place(
        &self,
        files: &ModelFiles,
        converted: Option<&ConvertedWeights>,
    ) -> Result<Placement, EngineError> {
        let footprint = files.footprint(&Assignment::new(), converted);
        let capacities = self.capacities(DeviceArithmetic::of);
        self.place_for_inference(files, &footprint, None, &capacities)
    }

    /// Like [`place`](Self::place), but no weight is unpacked at load. The place then also holds
    /// any quantized version of the model, which could outgrow it if it were unpacked.
    pub fn place_packed(&self, files: &ModelFiles) -> Result<Placement, EngineError> {
        let footprint = files.footprint(&Assignment::new(), None);
        let mut capacities = self.capacities(DeviceArithmetic::of);
        for capacity in &mut capacities {
            capacity.arithmetic.can_unpack_at_load = false;
        }
        self.place_for_inference(files, &footprint, None, &capacities)
    }

    /// Like [`place`](Self::place), but with room for further `adapters` on the same weights, for a
    /// cache of records of `cache_bytes`, and for [`Placement::reserve_memory`].
    pub fn place_for_server(
        &self,
        files: &ModelFiles,
        converted: Option<&ConvertedWeights>,
        adapters: &[ModelFiles],
        cache_bytes: usize,
    ) -> Result<Placement, EngineError> {
        let mut footprint = files.footprint(&Assignment::new(), converted);
        // Further adapters are never merged, as they share the model's weights.
        if adapters
            .iter()
            .any(|adapter| adapter.adapted_layer_weights().next().is_some())
        {
            footprint = footprint.with_unmerged_adapter();
        }
        let adapter_bytes: usize = adapters.iter().map(ModelFiles::adapter_bytes).sum();
        let server = ServerDemand {
            cache_bytes: cache_bytes as u64,
            adapter_bytes: adapter_bytes as u64,
        };
        let capacities = self.capacities(DeviceArithmetic::of);
        self.place_for_inference(files, &footprint, Some(server), &capacities)
    }

    fn place_for_inference(
        &self,
        files: &ModelFiles,
        footprint: &Footprint,
        server: Option<ServerDemand>,
        capacities: &[DeviceCapacity],
    ) -> Result<Placement, EngineError> {
        let context = files.serving.context;
        let demand = MemoryDemand::Inference {
            context,
            // A profile leaves the context unset with 0.
            is_fixed: files.serving.profile.values.context > 0,
            server,
        };
        let plan = self.plan(footprint, demand, capacities)?;
        let replicas = self.replicas(&plan, capacities);
        if !self.has_memory_limit() {
            return Ok(Placement::without_limits(replicas));
        }
        if let Some(fitting_context) = plan.context
            && fitting_context < context
        {
            tracing::warn!(
                "the device allows a context of {fitting_context} tokens, of the model's \
                 {context}"
            );
        }
        let reserves = self
            .all
            .iter()
            .zip(&plan.devices)
            .map(|(ops, allocation)| MemoryReserve {
                ops: ops.clone(),
                bytes: allocation.reserved_bytes,
            })
            .collect();
        Ok(Placement {
            replicas,
            context: plan.context,
            pass_tokens: plan.pass_tokens,
            reserves,
        })
    }

    /// Places a model for training's `demand`.
    pub fn place_for(
        &self,
        files: &ModelFiles,
        demand: MemoryDemand,
    ) -> Result<TrainingPlacement, EngineError> {
        let footprint = files.footprint(&Assignment::new(), None);
        let capacities = self.capacities(|ops| DeviceArithmetic::of(&ops.for_training()));
        let plan = self.plan(&footprint, demand, &capacities)?;
        let is_on_nvidia_gpus = self.names.iter().all(|name| name.cuda_index().is_some());
        let is_memory_known = is_on_nvidia_gpus && self.available_bytes.iter().all(Option::is_some);
        let spare_bytes = plan.devices.iter().map(DeviceAllocation::spare_bytes).min();
        Ok(TrainingPlacement {
            replicas: self.replicas(&plan, &capacities),
            spare_bytes: spare_bytes.filter(|_| is_memory_known).unwrap_or(0),
        })
    }

    /// Places a model for inference, and loads it with its `converted` weights if it has any.
    pub fn load(
        &self,
        files: ModelFiles,
        converted: Option<ConvertedWeights>,
    ) -> Result<Decider, EngineError> {
        let placement = self.place(&files, converted.as_ref())?;
        Ok(Decider::new(files, converted, &placement))
    }
}

fn check_device_list(
    names: &[DeviceName],
    memory_limit: Option<u64>,
    must_spread: bool,
) -> Result<(), DeviceListError> {
    let mut cuda_indices = Vec::new();
    for &name in names {
        let Some(index) = name.cuda_index() else {
            continue;
        };
        if cuda_indices.contains(&index) {
            return Err(DeviceListError::RepeatedGpu(name));
        }
        cuda_indices.push(index);
    }
    if must_spread && names.len() < 2 {
        return Err(DeviceListError::SpreadOverOneDevice);
    }
    let mixes_cuda_with_others = !cuda_indices.is_empty() && cuda_indices.len() < names.len();
    if mixes_cuda_with_others && memory_limit.is_none() {
        return Err(DeviceListError::MixedWithoutMemoryLimit);
    }
    Ok(())
}
