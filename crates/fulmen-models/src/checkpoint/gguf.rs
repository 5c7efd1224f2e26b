//! Opens a GGUF file as a [`Checkpoint`].
//!
//! A model's *plan* is the list of tensors that its config implies. A *fused* tensor holds the rows
//! of two planned matrices, one after the other.

use std::path::Path;

use fulmen_formats::gguf::Gguf;
use fulmen_formats::{FormatError, Matrix, Reorder, StoredTensor};
use indexmap::IndexMap;

use super::matching::match_plan;
use super::origin::CheckpointOrigin;
use super::weights::Checkpoint;
use crate::config::ModelConfig;
use crate::error::{ModelError, WeightFilesError};
use crate::family::FusedTensor;
use crate::gguf_keys::ROPE_DIVISORS;
use crate::tensor_spec::{TensorSpec, gguf_block_index};

impl Checkpoint {
    /// Opens a GGUF file.
    pub fn open_gguf(path: &Path) -> Result<Self, ModelError> {
        let gguf = Gguf::open(path)?;
        if let Ok(Some(parts)) = gguf.metadata.optional::<usize>("split.count")
            && parts > 1
        {
            return Err(FormatError::invalid(path, WeightFilesError::SplitGguf).into());
        }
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
            metadata,
        };
        let mut checkpoint = Self::new(config, matrices, origin);
        checkpoint.unused_tensor_count = matched.unused_count;
        Ok(checkpoint)
    }
}

/// In each layer that stores `fused`, replaces that tensor with views of its two parts.
fn split_fused_tensors(
    tensors: &mut IndexMap<String, StoredTensor>,
    fused: &FusedTensor,
    plan: &[TensorSpec],
) {
    let first_parts = plan.iter().filter(|spec| spec.kind() == fused.first);
    let second_parts = plan.iter().filter(|spec| spec.kind() == fused.second);
    for (first, second) in first_parts.zip(second_parts) {
        let fused_name = first.gguf_name.replace(fused.first, fused.name);
        let first_rows = first.shape[0];
        let second_rows = second.shape[0];
        let fused_shape = [first_rows + second_rows, first.shape[1]];
        // A fused tensor of another shape stays, and is reported as unknown.
        let has_fused_shape = tensors
            .get(&fused_name)
            .is_some_and(|tensor| tensor.shape() == fused_shape);
        if has_fused_shape && let Some(tensor) = tensors.shift_remove(&fused_name) {
            tensors.insert(first.gguf_name.clone(), tensor.narrow(0, first_rows));
            tensors.insert(
                second.gguf_name.clone(),
                tensor.narrow(first_rows, second_rows),
            );
        }
    }
}
