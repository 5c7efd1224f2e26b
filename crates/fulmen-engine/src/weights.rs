//! Loads a package's weights onto a device: as stored, or with some matrices converted first.

use std::io;
use std::sync::Arc;

use fulmen_formats::{Encoding, ImportanceMatrix};
use fulmen_kernels::Ops;
use fulmen_models::{
    Assignment, Footprint, MatrixStorage, Precision, Recode, TextModel, VisionTower,
};

use crate::engine::Engine;
use crate::error::EngineError;
use crate::images::ImageEncoder;
use crate::package::{ConvertedMatrices, ConvertedWeights, Package};
use crate::progress::Progress;

impl Package {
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
            gguf: matches!(storage, MatrixStorage::Plain(_)).then_some(spec),
            storage,
            importance,
        }
    }

    /// Converts the matrices of `assignment` in memory, to the values that an export would write.
    /// `on_matrix_done` is called after each matrix.
    pub fn convert(
        &self,
        assignment: &Assignment,
        importance: Option<&ImportanceMatrix>,
        on_matrix_done: impl Fn(),
    ) -> Result<ConvertedMatrices, EngineError> {
        let mut matrices = ConvertedMatrices::new();
        for (name, storage) in assignment {
            let matrix = self.recode(name, *storage, importance).to_matrix();
            on_matrix_done();
            matrices.insert(name.clone(), matrix.map_err(EngineError::weights)?);
        }
        Ok(matrices)
    }

    /// Converts the weights now, so that the model runs in `precision`.
    pub fn use_precision(&mut self, precision: Precision) -> Result<(), EngineError> {
        let config = self.checkpoint.config();
        let assignment = precision.assign(config).map_err(EngineError::weights)?;
        if let Some(notice) = precision.fallback_notice(config) {
            self.notices.push(notice);
        }
        if let Some(notice) = self.requantizing_notice(&assignment) {
            self.notices.push(notice);
        }
        if matches!(precision, Precision::Gguf(mix) if mix.needs_importance()) {
            self.notices.push(format!(
                "{precision} is poor without an importance matrix; export it with --data"
            ));
        }
        let progress = Progress::steps(&format!("converting to {precision}"), assignment.len());
        let matrices = self.convert(&assignment, None, || progress.advance(1))?;
        self.converted = Some(ConvertedWeights {
            precision,
            matrices,
        });
        // The recorded answers were given by the weights as they are stored.
        self.self_checks.clear();
        self.is_as_shipped = false;
        Ok(())
    }

    /// The precision that the weights were converted to on loading, if any.
    pub fn precision(&self) -> Option<Precision> {
        self.converted.as_ref().map(|converted| converted.precision)
    }

    /// A warning if `assignment` would quantize weights that are already quantized.
    pub fn requantizing_notice(&self, assignment: &Assignment) -> Option<String> {
        for (name, storage) in assignment {
            let recode = self.recode(name, *storage, None);
            let source_encoding = recode.source.stored().encoding();
            let both_are_quantized =
                !source_encoding.is_unquantized() && !storage.encoding().is_unquantized();
            if both_are_quantized && !recode.is_copy() {
                return Some(format!(
                    "the source is already quantized ({} is {source_encoding}), so errors add up; \
                     start from the unquantized model",
                    recode.name
                ));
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
    pub fn check_finite(&self) -> Result<(), EngineError> {
        for (spec, _) in self.checkpoint.tensors() {
            // A conversion checks every value, so convert the tensor and discard the output.
            self.recode(&spec.name, MatrixStorage::Plain(Encoding::F32), None)
                .write(&mut io::sink())
                .map_err(EngineError::weights)?;
        }
        Ok(())
    }

    /// The memory that the model takes on a device, if the matrices of `assignment` are converted.
    pub fn footprint(&self, assignment: &Assignment) -> Footprint {
        // `adapter_bytes` already counts a tower that the adapter changes.
        let tower_bytes = match &self.vision {
            Some(tower) if !tower.is_adapted => tower.byte_len(),
            _ => 0,
        };
        let extra_bytes = tower_bytes + self.adapter_bytes();
        Footprint::new(self.checkpoint.config(), extra_bytes, assignment, |spec| {
            let (_, stored) = self.checkpoint.tensor(&spec.name);
            let converted = self
                .converted
                .as_ref()
                .and_then(|converted| converted.matrices.get(&spec.name));
            converted.unwrap_or(stored).byte_len()
        })
    }

    /// Loads the text model onto a device, with its adapter frozen.
    pub fn load(&self, ops: &Ops) -> TextModel {
        match &self.converted {
            Some(converted) => self.load_with(ops, &converted.matrices),
            None => self.load_with(ops, &ConvertedMatrices::new()),
        }
    }

    /// Loads the text model onto a device, with `replacements` in place of the stored matrices.
    pub fn load_with(&self, ops: &Ops, replacements: &ConvertedMatrices) -> TextModel {
        let mut checkpoint = self.checkpoint.clone();
        for (name, matrix) in replacements {
            checkpoint.replace(name, matrix.clone());
        }
        let mut model = TextModel::load(&checkpoint, ops);
        if let Some((adapter, _)) = &self.adapter {
            // The replacements have the adapter merged in, so they get no LoRA branch.
            let mut unmerged = adapter.clone();
            unmerged
                .pairs
                .retain(|module, _| !replacements.contains_key(&format!("{module}.weight")));
            model.attach(&unmerged, false);
        }
        model
    }

    /// Loads the vision tower onto a device. A model without one gets an encoder for text alone.
    pub fn image_encoder(&self, ops: &Ops) -> Arc<ImageEncoder> {
        let tower = self
            .vision
            .as_ref()
            .map(|weights| VisionTower::load(weights, ops));
        Arc::new(ImageEncoder::new(tower))
    }

    /// Loads the whole model onto a device, and prefills its system-prompt prefix.
    pub fn engine(&self, ops: &Ops) -> Engine {
        self.engine_of(self.load(ops), self.image_encoder(ops))
    }

    /// Like [`engine`](Self::engine), for a variant of the model that the caller has loaded.
    pub fn engine_of(&self, model: TextModel, encoder: Arc<ImageEncoder>) -> Engine {
        self.engine_with_prefix(model, encoder, self.prompter.system_prefix())
    }

    /// Like [`engine_of`](Self::engine_of), but prefills `prefix` instead of the system prompt.
    pub fn engine_with_prefix(
        &self,
        model: TextModel,
        encoder: Arc<ImageEncoder>,
        prefix: &[u32],
    ) -> Engine {
        let mut engine = Engine::new(model, encoder, prefix.to_vec());
        engine.pass_tokens = self.pass_tokens;
        engine
    }
}
