//! Measures and checks a model's weights, and converts them to another precision in host memory.
//!
//! An *assignment* maps the names of matrices to the types that they are converted to. An
//! *importance matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer
//! where errors matter most.

use std::collections::BTreeMap;
use std::io;

use fulmen_formats::{Encoding, ImportanceMatrix, Matrix};
use fulmen_models::{
    Assignment, Footprint, KeptUpdate, MatrixSize, MatrixStorage, Precision, Recode, TensorSpec,
    WeightSizes,
};

use super::ModelFiles;
use crate::Progress;
use crate::error::LoadError;
use crate::notice::ModelNotice;

/// Matrices that replace a checkpoint's, by tensor name. The adapter is already merged into these
/// matrices.
pub type ConvertedMatrices = BTreeMap<String, Matrix>;

/// A model's weights in another precision than the stored one.
pub struct ConvertedWeights {
    /// The precision that was asked for.
    pub precision: Precision,
    /// The matrices that this precision changes.
    pub matrices: ConvertedMatrices,
    /// Warnings for the user about the conversion.
    pub notices: Vec<ModelNotice>,
}

impl ModelFiles {
    /// Describes the conversion of the text model's tensor `name` to `storage`, with the adapter
    /// merged in. Nothing is computed until the result is used.
    pub fn recode<'a>(
        &'a self,
        name: &str,
        storage: MatrixStorage,
        importance: Option<&'a ImportanceMatrix>,
    ) -> Recode<'a> {
        let (spec, matrix) = self.checkpoint.tensor(name);
        Recode {
            name: &spec.name,
            source: matrix.clone(),
            adapter: self.adapter.as_ref().map(|(adapter, _)| adapter),
            // The result has GGUF's order of rows and columns, unless it is FP8.
            gguf: matches!(storage, MatrixStorage::Plain(_)).then_some(spec),
            storage,
            importance,
        }
    }

    /// Converts the matrices of `assignment` in memory, to the values that an export would write.
    /// `on_matrix_done` is called after each matrix, with how much of the update that keeps.
    pub fn convert(
        &self,
        assignment: &Assignment,
        importance: Option<&ImportanceMatrix>,
        mut on_matrix_done: impl FnMut(KeptUpdate),
    ) -> Result<ConvertedMatrices, LoadError> {
        let mut matrices = ConvertedMatrices::new();
        for (name, storage) in assignment {
            let recode = self.recode(name, *storage, importance);
            let (matrix, kept) = recode.to_matrix().map_err(LoadError::Conversion)?;
            on_matrix_done(kept);
            matrices.insert(name.clone(), matrix);
        }
        Ok(matrices)
    }

    /// Converts the weights to `precision`. This is slow, and shows its progress. Fails if the
    /// result would lose a fine-tune's update.
    pub fn convert_to(&self, precision: Precision) -> Result<ConvertedWeights, LoadError> {
        let config = self.checkpoint.config();
        let assignment = precision.assign(config)?;
        self.check_full_update(&assignment, precision)?;
        let mut notices = Vec::new();
        if let Some(description) = precision.fallback_notice(config) {
            notices.push(ModelNotice::PrecisionFallback { description });
        }
        if let Some(notice) = self.requantizing_notice(&assignment) {
            notices.push(notice);
        }
        if matches!(precision, Precision::Gguf(mix) if mix.needs_importance()) {
            notices.push(ModelNotice::NeedsImportanceMatrix { precision });
        }
        let progress = Progress::steps(&format!("converting to {precision}"), assignment.len());
        let mut kept_update = KeptUpdate::default();
        let matrices = self.convert(&assignment, None, |kept| {
            kept_update += kept;
            progress.advance(1);
        })?;
        self.check_kept_update(kept_update, precision)?;
        Ok(ConvertedWeights {
            precision,
            matrices,
            notices,
        })
    }

    /// A warning if `assignment` would quantize weights that are already quantized.
    pub fn requantizing_notice(&self, assignment: &Assignment) -> Option<ModelNotice> {
        for (name, storage) in assignment {
            let recode = self.recode(name, *storage, None);
            let source_encoding = recode.source.stored().encoding();
            let both_are_quantized =
                !source_encoding.is_unquantized() && !storage.encoding().is_unquantized();
            if both_are_quantized && !recode.is_copy() {
                return Some(ModelNotice::Requantizing {
                    tensor: recode.name.to_owned(),
                    encoding: source_encoding,
                });
            }
        }
        None
    }

    /// The type of the first matrix that is stored quantized, if there is one.
    pub fn quantized_type(&self) -> Option<Encoding> {
        self.checkpoint
            .tensors()
            .map(|(_, matrix)| matrix.stored().encoding())
            .find(|encoding| !encoding.is_unquantized())
    }

    /// Fails with the name of the first tensor that contains a NaN or an infinity.
    pub fn check_finite(&self) -> Result<(), LoadError> {
        for (spec, _) in self.checkpoint.tensors() {
            // A conversion checks every value, so convert the tensor and discard the output.
            self.recode(&spec.name, MatrixStorage::Plain(Encoding::F32), None)
                .write(&mut io::sink())
                .map_err(LoadError::Conversion)?;
        }
        Ok(())
    }

    /// The memory that the model takes on a device, if the matrices of `assignment` are converted
    /// later, and those of `converted` replace the stored ones.
    pub fn footprint(
        &self,
        assignment: &Assignment,
        converted: Option<&ConvertedWeights>,
    ) -> Footprint {
        let replacement = |name: &str| converted.and_then(|weights| weights.matrices.get(name));
        let stored_size = |spec: &TensorSpec| {
            let (_, stored) = self.checkpoint.tensor(&spec.name);
            MatrixSize::of(replacement(&spec.name).unwrap_or(stored))
        };
        let footprint = Footprint::new(
            self.checkpoint.config(),
            self.tower_and_adapter_sizes(),
            assignment,
            stored_size,
        );
        // A conversion merges the adapter into each matrix that it converts.
        let is_merged = |name: &str| assignment.contains_key(name) || replacement(name).is_some();
        if self.adapted_layer_weights().all(|name| is_merged(&name)) {
            footprint
        } else {
            footprint.with_unmerged_adapter()
        }
    }

    /// The names of the matrices in the text model's layers that the adapter changes.
    pub fn adapted_layer_weights(&self) -> impl Iterator<Item = String> {
        self.adapter
            .iter()
            .flat_map(|(adapter, _)| adapter.pairs.keys())
            .filter(|module| module.starts_with("layers."))
            .map(|module| format!("{module}.weight"))
    }

    fn tower_and_adapter_sizes(&self) -> WeightSizes {
        let mut sizes = WeightSizes {
            linears: Vec::new(),
            other_bytes: self.adapter_bytes() as u64,
        };
        let Some(tower) = &self.vision else {
            return sizes;
        };
        if tower.is_adapted {
            // `adapter_bytes` counts such a tower, which is counted tensor by tensor below.
            sizes.other_bytes -= tower.byte_len() as u64;
        }
        for (name, shape) in tower.config.gguf_plan() {
            let tensor = tower.matrix(&name);
            if shape.len() == 2 {
                sizes.linears.push(MatrixSize::of(tensor));
            } else {
                sizes.other_bytes += tensor.byte_len() as u64;
            }
        }
        sizes
    }
}
