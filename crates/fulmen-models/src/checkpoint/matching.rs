//! Checks a file's tensors against the model's plan, the list of tensors that its config implies.

use std::path::Path;

use fulmen_formats::StoredTensor;
use indexmap::IndexMap;

use crate::error::{ModelError, TensorFault, require_no_faults};
use crate::tensor_spec::TensorSpec;

pub(super) struct MatchedTensors {
    /// Each planned tensor with its stored one, in the plan's order.
    pub tensors: Vec<(TensorSpec, StoredTensor)>,
    /// How many stored tensors are known but are not in the plan.
    pub unused_count: usize,
}

/// Pairs each planned tensor with a stored one, and reports all faults at once.
///
/// `stored_name_and_shape` says how this format stores a planned tensor. `may_be_unused` says which
/// other tensors the file may hold.
pub(super) fn match_plan(
    path: &Path,
    plan: Vec<TensorSpec>,
    mut stored: IndexMap<String, StoredTensor>,
    stored_name_and_shape: impl Fn(&TensorSpec) -> (String, Vec<usize>),
    may_be_unused: impl Fn(&str) -> bool,
) -> Result<MatchedTensors, ModelError> {
    let mut tensors = Vec::new();
    let mut faults = Vec::new();
    for spec in plan {
        let (name, expected) = stored_name_and_shape(&spec);
        match stored.swap_remove(&name) {
            Some(tensor) if tensor.shape() == expected => tensors.push((spec, tensor)),
            Some(tensor) => faults.push(TensorFault::WrongShape {
                name,
                expected,
                found: tensor.shape().into(),
            }),
            None => faults.push(TensorFault::Missing(name)),
        }
    }

    let (unused, mut unknown): (Vec<_>, Vec<_>) =
        stored.into_keys().partition(|name| may_be_unused(name));
    unknown.sort();
    faults.extend(unknown.into_iter().map(TensorFault::Unknown));
    require_no_faults(path, "the model's config", faults)?;
    Ok(MatchedTensors {
        tensors,
        unused_count: unused.len(),
    })
}
