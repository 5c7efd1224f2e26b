//! Opens a GGUF file as a [`Checkpoint`].
//!
//! A model's *plan* is the list of tensors that its config implies. A *fused* tensor holds the rows
//! of several planned matrices, one after the other.

use std::path::Path;

use fulmen_formats::gguf::{Gguf, GgufModel};
use fulmen_formats::{FormatError, Matrix, Reorder, StoredTensor};
use indexmap::IndexMap;

use super::matching::match_plan;
use super::origin::CheckpointOrigin;
use super::weights::Checkpoint;
use crate::config::ModelConfig;
use crate::error::ModelError;
use crate::family::FusedTensor;
use crate::gguf_keys::ROPE_DIVISORS;
use crate::tensor_spec::{TensorSpec, gguf_block_index};

impl Checkpoint {
    /// Opens a GGUF file, or the first part of a split model with all its other parts.
    pub fn open_gguf(path: &Path) -> Result<Self, ModelError> {
        let GgufModel { gguf, files } = GgufModel::open(path)?;
        let config =
            ModelConfig::from_gguf(&gguf).map_err(|error| FormatError::invalid(path, error))?;
        let plan = config.plan();

        let Gguf {
            metadata,
            mut tensors,
        } = gguf;
        for fused in config.architecture.family().fused_tensors {
            split_fused_tensors(&mut tensors, fused, &plan);
        }
        // The config has read this tensor already.
        tensors.shift_remove(ROPE_DIVISORS);

        // The blocks after the text model's layers are a multi-token-prediction head.
        let block_count_key = format!("{}.block_count", config.architecture.gguf_name());
        let block_count: usize = metadata.get(&block_count_key).unwrap_or(0);
        let prediction_blocks = config.layer_count()..block_count;
        let matched = match_plan(
            path,
            plan,
            tensors,
            |spec| (spec.gguf_name.clone(), spec.gguf_shape()),
            |name| gguf_block_index(name).is_some_and(|block| prediction_blocks.contains(&block)),
        )?;

        let mut matrices = Vec::new();
        for (spec, tensor) in matched.tensors {
            let row_order = spec.gguf_rows.as_ref().map(Reorder::inverse);
            let column_order = spec.gguf_columns.as_ref().map(Reorder::inverse);
            matrices.push((spec, Matrix::reordered(tensor, row_order, column_order)));
        }
        let origin = CheckpointOrigin::Gguf {
            path: path.into(),
            files,
            metadata,
        };
        let mut checkpoint = Self::new(config, matrices, origin);
        checkpoint.unused_tensor_count = matched.unused_count;
        Ok(checkpoint)
    }
}

/// In each layer that stores `fused`, replaces that tensor with views of its matrices.
fn split_fused_tensors(
    tensors: &mut IndexMap<String, StoredTensor>,
    fused: &FusedTensor,
    plan: &[TensorSpec],
) {
    for layer in plan.chunk_by(|first, second| first.layer() == second.layer()) {
        let find = |kind: &&str| layer.iter().find(|spec| spec.kind() == *kind);
        let specs: Option<Vec<&TensorSpec>> = fused.kinds.iter().map(find).collect();
        let Some(specs) = specs else {
            continue;
        };
        let fused_name = specs[0].gguf_name.replace(fused.kinds[0], fused.name);
        let rows: usize = specs.iter().map(|spec| spec.shape[0]).sum();
        let has_fused_shape = tensors
            .get(&fused_name)
            .is_some_and(|tensor| tensor.shape() == [rows, specs[0].shape[1]]);
        let is_also_unfused = specs
            .iter()
            .any(|spec| tensors.contains_key(&spec.gguf_name));
        // A fused tensor that fails either test stays, and is reported as unknown.
        if has_fused_shape
            && !is_also_unfused
            && let Some(tensor) = tensors.shift_remove(&fused_name)
        {
            let mut start = 0;
            for spec in specs {
                tensors.insert(spec.gguf_name.clone(), tensor.narrow(start, spec.shape[0]));
                start += spec.shape[0];
            }
        }
    }
}
