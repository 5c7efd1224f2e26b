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
}

impl Placement {
    /// A placement on `replicas` that takes no account of their memory.
    pub fn without_limits(replicas: Vec<Ops>) -> Self {
        Self {
            replicas,
            context: None,
            pass_tokens: PASS_TOKENS,
        }
    }

    /// The ops of the first replica, for work that needs only one.
    pub fn first_replica(&self) -> &Ops {
        &self.replicas[0]
    }
}
