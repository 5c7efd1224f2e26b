//! Reads an adapter's weight file, and checks it against the adapter's config and its base model.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_formats::{FormatError, MappedFiles, Matrix, StoredTensor, safetensors};
use indexmap::IndexMap;
use ndarray::Array2;

use super::Adapter;
use super::config::AdapterConfig;
use super::error::AdapterError;
use super::names::{HEAD_MODULE, LORA_A_SUFFIX, LORA_B_SUFFIX, module_of_key, tensor_key};
use super::patterns::Targets;
use super::token_matrices::{MatrixReader, TokenMatrices};
use crate::checkpoint::{Checkpoint, text_name};
use crate::error::{ModelError, TensorFault, check_shape, require_no_faults};
use crate::lora::LoraPair;

type StoredTensors = IndexMap<String, StoredTensor>;
/// The `[outputs, inputs]` of each adapted module of the base model, by the module's full name.
type AdaptedModules = BTreeMap<String, [usize; 2]>;

impl Adapter {
    /// Reads the weights in `folder`, and checks each against its module in `base`.
    pub fn open(
        folder: &Path,
        config: AdapterConfig,
        base: &Checkpoint,
    ) -> Result<Self, ModelError> {
        let path = folder.join(Self::WEIGHTS);
        let stored = safetensors::open(&path)?;
        let mapped_files = MappedFiles::from_iter(stored.values().map(StoredTensor::bytes));
        let mut faults = Vec::new();
        let adapter = Self::read(stored, config, base, &mut faults);
        mapped_files.check()?;
        let adapter = adapter.map_err(|error| FormatError::invalid(&path, error))?;
        require_no_faults(&path, "the base model and the adapter's config", faults)?;
        if adapter.pairs.is_empty() {
            return Err(FormatError::invalid(&path, AdapterError::Empty).into());
        }
        Ok(adapter)
    }

    /// A tensor that is missing, misshapen or not called for is added to `faults`.
    fn read(
        mut unread: StoredTensors,
        config: AdapterConfig,
        base: &Checkpoint,
        faults: &mut Vec<TensorFault>,
    ) -> Result<Self, AdapterError> {
        check_kinds_of_tensors(&unread)?;
        let modules = adapted_modules(&unread, base);
        let prefix = text_prefix(&unread).unwrap_or_else(|| base.prefix().to_owned());
        if let Some(targets) = &config.targets {
            check_targets(targets, &modules, base, &prefix, faults)?;
        }

        let reader = MatrixReader {
            unread: &mut unread,
            base,
            faults,
        };
        let head_has_lora = modules.contains_key(HEAD_MODULE);
        let token_matrices = TokenMatrices::read(reader, &config, &prefix, head_has_lora)?;

        let mut pairs = BTreeMap::new();
        let mut alphas = BTreeMap::new();
        for (module, &[outputs, inputs]) in &modules {
            let rank = config.rank_pattern.get(module)?.unwrap_or(config.rank);
            let mut take = |suffix: &str, shape: [usize; 2]| {
                take_matrix(&mut unread, &tensor_key(module, suffix), shape)
                    .map_err(|fault| faults.push(fault))
            };
            let down = take(LORA_A_SUFFIX, [rank, inputs]);
            let up = take(LORA_B_SUFFIX, [outputs, rank]);
            let name = text_name(module).unwrap_or(module);
            if let (Ok(down), Ok(up)) = (down, up) {
                pairs.insert(name.to_owned(), LoraPair { down, up });
            }
            if let Some(alpha) = config.alpha_pattern.get(module)? {
                alphas.insert(name.to_owned(), alpha);
            }
        }
        faults.extend(unread.into_keys().map(TensorFault::Unknown));
        Ok(Self {
            config,
            pairs,
            alphas,
            token_matrices,
        })
    }
}

fn take_matrix(
    unread: &mut StoredTensors,
    key: &str,
    shape: [usize; 2],
) -> Result<Array2<f32>, TensorFault> {
    let tensor = unread.shift_remove(key);
    check_shape(key, &shape, tensor.as_ref().map(StoredTensor::shape))?;
    let values = Matrix::from(tensor.expect("a missing tensor is a fault")).to_f32();
    Ok(Array2::from_shape_vec(shape, values).expect("the shape has been checked"))
}

/// Refuses the tensors of features that the config alone does not reveal.
fn check_kinds_of_tensors(stored: &StoredTensors) -> Result<(), AdapterError> {
    for (key, values) in stored {
        let tensor = key.clone();
        if key.contains(".lora_embedding_") {
            return Err(AdapterError::EmbeddingLora { tensor });
        }
        if key.ends_with(".bias") {
            return Err(AdapterError::TrainedBias { tensor });
        }
        if !values.encoding().is_unquantized() {
            return Err(AdapterError::Quantized { tensor });
        }
    }
    Ok(())
}

/// The modules of `base` for which either matrix of a LoRA branch is stored.
fn adapted_modules(stored: &StoredTensors, base: &Checkpoint) -> AdaptedModules {
    let mut modules = AdaptedModules::new();
    for key in stored.keys() {
        if let Some(module) =
            module_of_key(key, LORA_A_SUFFIX).or(module_of_key(key, LORA_B_SUFFIX))
            && let Some(&[outputs, inputs]) = base.module_shape(module)
        {
            modules.insert(module.to_owned(), [outputs, inputs]);
        }
    }
    modules
}

/// The text model's prefix in the adapter's names. It depends on whether the adapter was trained
/// with the base's vision tower loaded.
fn text_prefix(stored: &StoredTensors) -> Option<String> {
    stored.keys().find_map(|key| {
        let name = module_of_key(key, "")?;
        Some(name.strip_suffix(text_name(name)?)?.to_owned())
    })
}

/// Checks that every adapted module is a target, and that every target in the text model is
/// adapted. PEFT would ignore the first kind of mismatch, and leave the second kind untrained.
fn check_targets(
    targets: &Targets,
    modules: &AdaptedModules,
    base: &Checkpoint,
    prefix: &str,
    faults: &mut Vec<TensorFault>,
) -> Result<(), AdapterError> {
    for module in modules.keys() {
        if !targets.contains(module)? {
            faults.push(TensorFault::Untargeted(tensor_key(module, LORA_A_SUFFIX)));
        }
    }
    for (spec, _) in base.tensors() {
        if !spec.is_matrix() || !spec.name.starts_with("layers.") {
            continue;
        }
        let module = format!("{prefix}{}", spec.name.trim_end_matches(".weight"));
        if !modules.contains_key(&module) && targets.contains(&module)? {
            faults.push(TensorFault::Missing(tensor_key(&module, LORA_A_SUFFIX)));
        }
    }
    Ok(())
}
