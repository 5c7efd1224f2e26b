//! Checks a *reference*: the unquantized model that an export is compared with instead of its
//! source.

use fulmen_models::Checkpoint;

use super::ModelFiles;
use crate::error::{LoadError, ReferenceFault};

/// The bytes of a weight in BF16. No format with more than these counts as finer.
const UNQUANTIZED_BYTES: usize = 2;

impl ModelFiles {
    /// Fails if `reference` cannot be this model before it was quantized. Another tool's GGUF file
    /// lists no source, so only its config and its types can tell.
    pub fn check_reference(&self, reference: &ModelFiles) -> Result<(), LoadError> {
        if self.overrides.allows_other_model {
            return Ok(());
        }
        let lineage = self.lineage()?;
        let config = self.checkpoint.config();
        let fault = if !config.is_same_model(reference.checkpoint.config()) {
            ReferenceFault::OtherConfig
        } else if layer_bytes(&reference.checkpoint) < layer_bytes(&self.checkpoint) {
            ReferenceFault::Coarser
        } else if !lineage.sources.is_empty()
            && !lineage.shares_source_with(&reference.lineage_with_file_hash()?)
        {
            ReferenceFault::NotASource
        } else {
            return Ok(());
        };
        Err(LoadError::WrongReference {
            reference: reference.source.path.clone(),
            fault,
        })
    }
}

/// The size of the layers' matrices, which is a measure of how finely they are quantized.
fn layer_bytes(checkpoint: &Checkpoint) -> usize {
    checkpoint
        .tensors()
        .filter(|(spec, _)| spec.is_matrix() && spec.layer().is_some())
        .map(|(spec, matrix)| {
            let unquantized = UNQUANTIZED_BYTES * spec.shape.iter().product::<usize>();
            matrix.stored().bytes().len().min(unquantized)
        })
        .sum()
}
