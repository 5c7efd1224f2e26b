//! What the choice of an [`ActivationFormat`] means for one model on its devices.

use fulmen_formats::Arithmetic;
use fulmen_kernels::{ActivationFormat, Ops, fp8_scaling};
use fulmen_loader::{ConvertedWeights, ModelFiles};
use fulmen_models::Precision;

use crate::error::EngineError;

/// Whether any of the model's matrices is stored in FP8.
pub fn has_fp8_weights(files: &ModelFiles) -> bool {
    files
        .checkpoint
        .tensors()
        .any(|(_, matrix)| fp8_scaling(matrix).is_some())
}

/// Fails if FP8 activations are asked for and would round nothing. `conversion` is the precision
/// that the weights are going to be converted to, if any.
pub fn check_activations(
    activations: ActivationFormat,
    files: &ModelFiles,
    conversion: Option<Precision>,
) -> Result<(), EngineError> {
    let runs_fp8_weights = match conversion {
        Some(Precision::Fp8(_)) => true,
        Some(Precision::Gguf(_)) => false,
        None => has_fp8_weights(files),
    };
    if activations == ActivationFormat::Fp8 && !runs_fp8_weights {
        return Err(EngineError::NoFp8Weights {
            model: files.base.path.clone(),
        });
    }
    Ok(())
}

/// The coarsest arithmetic of any of the model's linear layers, when `ops` run it with its
/// `converted` weights.
pub fn arithmetic_of(
    files: &ModelFiles,
    converted: Option<&ConvertedWeights>,
    ops: &Ops,
) -> Arithmetic {
    let mut coarsest = Arithmetic::F32;
    for (spec, stored) in files.checkpoint.tensors() {
        // The embedding and the head are in no layer, and are always used in `f32`.
        let Some(layer) = spec.layer() else {
            continue;
        };
        let replacement = converted.and_then(|weights| weights.matrices.get(&spec.name));
        let matrix = replacement.unwrap_or(stored);
        let layer_ops = ops.for_layer(layer);
        let arithmetic = if layer_ops.fp8_group_size(matrix).is_some() {
            Arithmetic::Fp8
        } else if layer_ops.uses_tensor_cores() {
            Arithmetic::Bf16
        } else if layer_ops.uses_int16_gemm(matrix.stored().encoding()) {
            Arithmetic::Int16
        } else {
            Arithmetic::F32
        };
        coarsest = coarsest.max(arithmetic);
    }
    coarsest
}
