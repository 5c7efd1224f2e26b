//! Where a model runs, and how long its prompts and forward passes may be there.

use fulmen_kernels::Ops;

use crate::engine::PASS_TOKENS;

/// The devices of a model, and the limits that their memory sets.
#[derive(Clone, Debug)]
pub struct Placement {
    /// For each replica (whole copy) of the model, the handle that runs its tensor operations
    /// ("ops"). There is at least one.
    pub replicas: Vec<Ops>,
    /// The most tokens in a prompt that fit, or `None` if the devices' memory is not known.
    pub context: Option<usize>,
    /// The most tokens in one forward pass.
    pub pass_tokens: usize,
    /// What [`reserve_memory`](Self::reserve_memory) takes on each device.
    pub(crate) reserves: Vec<MemoryReserve>,
}

/// The memory that a server keeps on one device, for one pass and the cache of records.
#[derive(Clone, Debug)]
pub(crate) struct MemoryReserve {
    /// The ops of that device alone.
    pub ops: Ops,
    pub bytes: u64,
}

impl Placement {
    /// A placement on `replicas` that takes no account of their memory.
    pub fn without_limits(replicas: Vec<Ops>) -> Self {
        Self {
            replicas,
            context: None,
            pass_tokens: PASS_TOKENS,
            reserves: Vec::new(),
        }
    }

    /// Takes the memory that was planned for a server's short requests and its cache of records
    /// from the drivers, for good, so that those requests allocate nothing.
    ///
    /// Call this after the models are loaded, and before they are warmed up. One call serves a
    /// model and all its adapters, as they take turns on a device and divide one cache among them.
    pub fn reserve_memory(&self) {
        for reserve in &self.reserves {
            reserve.ops.reserve_memory(reserve.bytes);
        }
    }

    /// The ops of the first replica, for work that needs only one.
    pub fn first_replica(&self) -> &Ops {
        &self.replicas[0]
    }
}

/// Where a model is trained.
#[derive(Clone, Debug)]
pub struct TrainingPlacement {
    /// The ops of each replica.
    pub replicas: Vec<Ops>,
    /// The memory that the plan leaves unused on each GPU, or 0 if any device is not an NVIDIA GPU.
    pub spare_bytes: u64,
}
