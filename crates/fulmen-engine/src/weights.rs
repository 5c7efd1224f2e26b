//! A package's weights on a device: as stored, or with some matrices converted first.

use std::collections::BTreeMap;
use std::sync::Arc;

use fulmen_formats::{Encoding, Importance, Matrix};
use fulmen_kernels::Ops;
use fulmen_models::{Assignment, Precision, Recode, Storage, TextModel};

use crate::{Engine, EngineError, ImageEncoder, Package, Progress};

/// Matrices that stand in for a checkpoint's, by name. The adapter is already merged into them.
pub type Replacements = BTreeMap<String, Matrix>;

impl Package {
    /// A tensor of the text model on its way into `storage`, with the adapter merged.
    pub fn recode<'a>(
        &'a self,
        name: &str,
        storage: Storage,
        importance: Option<&'a Importance>,
    ) -> Recode<'a> {
        let (spec, matrix) = self.checkpoint.tensor(name);
        Recode {
            name: &spec.name,
            source: matrix.clone(),
            adapter: self.adapter.as_ref().map(|(adapter, _)| adapter),
            gguf: matches!(storage, Storage::Plain(_)).then_some(spec),
            storage,
            importance,
        }
    }

    /// The assigned matrices in memory, with the values that an export would write. `done` is called after each.
    pub fn convert(
        &self,
        assignment: &Assignment,
        importance: Option<&Importance>,
        done: impl Fn(),
    ) -> Result<Replacements, EngineError> {
        let convert = |(name, storage): (&String, &Storage)| {
            let matrix = self.recode(name, *storage, importance).to_matrix();
            done();
            Ok((
                name.clone(),
                matrix.map_err(|error| EngineError::Weights(error.to_string()))?,
            ))
        };
        assignment.iter().map(convert).collect()
    }

    /// Converts the weights now, so that the model runs in `precision`.
    pub fn use_precision(&mut self, precision: Precision) -> Result<(), EngineError> {
        let config = self.checkpoint.config();
        let assignment = precision.assign(config).map_err(EngineError::Weights)?;
        self.notices.extend(precision.misfits(config));
        self.notices.extend(self.requantizing_notice(&assignment));
        if matches!(precision, Precision::Gguf(mix) if mix.needs_importance()) {
            self.notices.push(format!(
                "{precision} is poor without an importance matrix; export it with --data"
            ));
        }
        let progress = Progress::steps(&format!("converting to {precision}"), assignment.len());
        self.converted = Some((
            precision,
            self.convert(&assignment, None, || progress.advance(1))?,
        ));
        (self.self_checks, self.is_as_shipped) = (Vec::new(), false);
        Ok(())
    }

    /// The precision that the weights were converted to on loading, if any.
    pub fn precision(&self) -> Option<Precision> {
        self.converted.as_ref().map(|(precision, _)| *precision)
    }

    /// A warning if `assignment` would round weights that are already quantized.
    pub fn requantizing_notice(&self, assignment: &Assignment) -> Option<String> {
        let mut recodes = assignment
            .iter()
            .map(|(name, storage)| self.recode(name, *storage, None));
        let twice = recodes.find(|recode| {
            let encodings = [recode.source.stored().encoding(), recode.storage.encoding()];
            !recode.is_copy() && !encodings.iter().any(|encoding| encoding.is_unquantized())
        })?;
        let encoding = twice.source.stored().encoding();
        Some(format!(
            "the source is already quantized ({} is {encoding}), so errors add up; start from the unquantized model",
            twice.name
        ))
    }

    /// The type of a matrix that is stored quantized, if there is one.
    pub fn quantized_type(&self) -> Option<Encoding> {
        self.checkpoint
            .tensors()
            .map(|(_, matrix)| matrix.stored().encoding())
            .find(|encoding| !encoding.is_unquantized())
    }

    /// Fails with the name of the first tensor that is not finite.
    pub fn check_finite(&self) -> Result<(), EngineError> {
        let check = |name: &str| {
            self.recode(name, Storage::Plain(Encoding::F32), None)
                .write(&mut std::io::sink())
        };
        self.checkpoint
            .tensors()
            .try_for_each(|(spec, _)| check(&spec.name).map(drop))
            .map_err(|error| EngineError::Weights(error.to_string()))
    }

    /// The model on a device, with its adapter frozen.
    pub fn load(&self, ops: &Ops) -> TextModel {
        self.load_with(
            ops,
            self.converted
                .as_ref()
                .map_or(&Replacements::new(), |(_, matrices)| matrices),
        )
    }

    /// The model on a device, with some of its matrices replaced.
    pub fn load_with(&self, ops: &Ops, replacements: &Replacements) -> TextModel {
        let mut checkpoint = self.checkpoint.clone();
        replacements
            .iter()
            .for_each(|(name, matrix)| checkpoint.replace(name, matrix.clone()));
        let mut model = TextModel::load(&checkpoint, ops);
        if let Some((adapter, _)) = &self.adapter {
            let mut unmerged = adapter.clone();
            unmerged
                .pairs
                .retain(|module, _| !replacements.contains_key(&format!("{module}.weight")));
            model.attach(&unmerged, false);
        }
        model
    }

    /// The model on a device, ready to read.
    pub fn engine(&self, ops: &Ops) -> Engine {
        self.engine_of(self.load(ops), self.image_encoder(ops))
    }

    /// The same for a variant of its weights.
    pub fn engine_of(&self, model: TextModel, encoder: Arc<ImageEncoder>) -> Engine {
        self.engine_after(model, encoder, self.prompter.opening())
    }

    /// The same with another opening than its prompts'.
    pub fn engine_after(
        &self,
        model: TextModel,
        encoder: Arc<ImageEncoder>,
        opening: &[u32],
    ) -> Engine {
        let mut engine = Engine::new(model, encoder, opening.to_vec());
        engine.pass_tokens = self.pass_tokens;
        engine
    }
}
