//! The weights of a LoRA adapter in PEFT's folder format: reading, checking, merging and saving.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use burn::store::{ModuleStore, SafetensorsStore, bridge};
use fulmen_formats::{
    Encoding, FormatError, IoContext, MappedFiles, StoredTensor, TensorHeader, safetensors, sha256,
    text,
};
use indexmap::IndexMap;
use ndarray::Array2;
use regex::Regex;
use serde_json::json;

use crate::adapter_config::AdapterConfig;
use crate::checkpoint::{Checkpoint, text_name};
use crate::error::{ModelError, TensorFault, WeightFilesError, check_shape, require_no_faults};
use crate::lora::LoraPair;

/// PEFT names a tensor by this prefix, the module's full name, and one of the two suffixes.
const KEY_PREFIX: &str = "base_model.model.";
const LORA_A_SUFFIX: &str = ".lora_A.weight";
const LORA_B_SUFFIX: &str = ".lora_B.weight";

/// The `[outputs, inputs]` of each adapted module of the base model, by the module's full name.
type AdaptedModules<'a> = BTreeMap<&'a str, [usize; 2]>;

/// A LoRA adapter in host memory.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The content of `adapter_config.json`.
    pub config: AdapterConfig,
    /// The LoRA branches. A module of the text model is keyed by its name within the text model,
    /// and any other module by its full name.
    pub pairs: BTreeMap<String, LoraPair>,
}

impl Adapter {
    /// The name of the weights file inside an adapter folder.
    pub const WEIGHTS: &str = "adapter_model.safetensors";
    /// The head's key in `pairs`. A head with a LoRA branch is no longer tied to the embedding.
    pub const HEAD: &str = "lm_head";

    /// Reads the weights in `folder`, and checks each against its module in `base`.
    pub fn open(
        folder: &Path,
        config: AdapterConfig,
        base: &Checkpoint,
    ) -> Result<Self, ModelError> {
        let path = folder.join(Self::WEIGHTS);
        // Fulmen's reader goes before Burn's, because only Fulmen's tells a cut-off file from a
        // malformed one.
        let stored = safetensors::open(&path)?;
        // Burn would map the file, and has no guard against a change to it.
        let content = fs::read(&path).reading(&path)?;
        MappedFiles::from_iter(stored.values().map(StoredTensor::bytes)).check()?;
        let mut store = SafetensorsStore::from_bytes(Some(content));
        let tensors = store
            .get_all_tensors()
            .map_err(|error| FormatError::invalid(&path, error))?;

        let mut faults = Vec::new();
        let modules = adapted_modules(&stored, base, &mut faults);
        if let Some(targets) = &config.targets {
            check_targets(targets, &modules, base, &mut faults);
        }

        // Reads one matrix. If it is missing or has another shape, adds the fault to `faults`
        // instead.
        let mut read_matrix =
            |name: String, shape: [usize; 2]| -> Result<Option<Array2<f32>>, FormatError> {
                let found = stored.get(&name).map(|tensor| tensor.shape());
                if let Err(fault) = check_shape(&name, &shape, found) {
                    faults.push(fault);
                    return Ok(None);
                }
                let data = bridge::to_data(&tensors[&name])
                    .map_err(|error| FormatError::invalid(&path, error))?;
                Ok(Array2::from_shape_vec(shape, data.iter::<f32>().collect()).ok())
            };
        let mut pairs = BTreeMap::new();
        for (module, [outputs, inputs]) in modules {
            let down = read_matrix(tensor_key(module, LORA_A_SUFFIX), [config.rank, inputs])?;
            let up = read_matrix(tensor_key(module, LORA_B_SUFFIX), [outputs, config.rank])?;
            if let (Some(down), Some(up)) = (down, up) {
                let key = text_name(module).unwrap_or(module);
                pairs.insert(key.to_owned(), LoraPair { down, up });
            }
        }
        require_no_faults(&path, "the base model and the adapter's config", faults)?;
        if pairs.is_empty() {
            return Err(FormatError::invalid(&path, WeightFilesError::EmptyAdapter).into());
        }
        Ok(Self { config, pairs })
    }

    /// The LoRA branch of a module, which is named with or without the text model's prefix.
    pub fn pair(&self, module: &str) -> Option<&LoraPair> {
        self.pairs.get(text_name(module).unwrap_or(module))
    }

    /// Whether the adapter has a LoRA branch for the weight called `name`.
    pub fn changes(&self, name: &str) -> bool {
        self.pair_for_weight(name).is_some()
    }

    /// Adds the adapter's change to `values`, which holds the given rows of the weight `name`.
    pub fn merge_into(&self, name: &str, rows: &[usize], values: &mut [f32]) {
        if let Some(pair) = self.pair_for_weight(name) {
            pair.merge_into(self.config.scale(), rows, values);
        }
    }

    /// The seed for rounding the weight `name` stochastically, if the adapter changes that weight.
    ///
    /// The seed follows from the branch's values. With one seed for all adapters, a model that is
    /// trained and merged again and again would get every rounding error in the same few weights.
    pub(crate) fn rounding_seed(&self, name: &str) -> Option<u64> {
        let values: Vec<f32> = self.pair_for_weight(name)?.up.iter().copied().collect();
        let hash = sha256(Encoding::F32.encode(&values));
        Some(u64::from_str_radix(&hash[..16], 16).expect("a hash is hexadecimal"))
    }

    fn pair_for_weight(&self, name: &str) -> Option<&LoraPair> {
        self.pair(name.strip_suffix(".weight")?)
    }

    /// Writes the two files that PEFT loads. `prefix` is the text model's prefix in the base
    /// checkpoint.
    pub fn save(&self, folder: &Path, prefix: &str) -> Result<(), FormatError> {
        self.save_weights(folder, prefix)?;
        self.save_config(folder, prefix)
    }

    fn save_weights(&self, folder: &Path, prefix: &str) -> Result<(), FormatError> {
        let mut headers = Vec::new();
        let mut matrices: Vec<&Array2<f32>> = Vec::new();
        for (module, pair) in &self.pairs {
            let module = full_module_name(module, prefix);
            for (suffix, matrix) in [(LORA_A_SUFFIX, &pair.down), (LORA_B_SUFFIX, &pair.up)] {
                headers.push(TensorHeader {
                    name: tensor_key(&module, suffix),
                    encoding: Encoding::F32,
                    shape: matrix.shape().into(),
                });
                matrices.push(matrix);
            }
        }
        safetensors::write(&folder.join(Self::WEIGHTS), &headers, |index, out| {
            let values = matrices[index].as_slice().expect("pairs are contiguous");
            out.write_all(&Encoding::F32.encode(values))
        })
    }

    fn save_config(&self, folder: &Path, prefix: &str) -> Result<(), FormatError> {
        // The targets are a regex of whole names. PEFT matches the entries of a list against the
        // ends of names, which would adapt a vision tower too.
        let targets: Vec<String> = self
            .pairs
            .keys()
            .map(|module| full_module_name(module, prefix).replace('.', r"\."))
            .collect();
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.config.base,
            "revision": self.config.revision,
            "r": self.config.rank,
            "lora_alpha": self.config.alpha,
            "use_rslora": self.config.use_rslora,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
            "target_modules": targets.join("|"),
        });
        text::write_json(&folder.join(AdapterConfig::FILE), &config)
    }
}

fn tensor_key(module: &str, suffix: &str) -> String {
    format!("{KEY_PREFIX}{module}{suffix}")
}

/// The inverse of [`tensor_key`]: the module that a LoRA tensor belongs to.
fn module_of_key(key: &str) -> Option<&str> {
    let rest = key.strip_prefix(KEY_PREFIX)?;
    rest.strip_suffix(LORA_A_SUFFIX)
        .or(rest.strip_suffix(LORA_B_SUFFIX))
}

/// Turns a key of [`Adapter::pairs`] into the module's name in a checkpoint.
fn full_module_name(module: &str, prefix: &str) -> String {
    if module.starts_with("layers.") {
        format!("{prefix}{module}")
    } else {
        module.to_owned()
    }
}

/// Finds each stored tensor's module in `base`. A tensor that has none is added to `faults`.
fn adapted_modules<'a>(
    stored: &'a IndexMap<String, StoredTensor>,
    base: &Checkpoint,
    faults: &mut Vec<TensorFault>,
) -> AdaptedModules<'a> {
    let mut modules = AdaptedModules::new();
    for key in stored.keys() {
        if let Some(module) = module_of_key(key)
            && let Some(&[outputs, inputs]) = base.module_shape(module)
        {
            modules.insert(module, [outputs, inputs]);
        } else {
            faults.push(TensorFault::Unknown(key.clone()));
        }
    }
    modules
}

/// Checks that the adapted linear layers of the text model are exactly those that `targets`
/// matches.
fn check_targets(
    targets: &Regex,
    modules: &AdaptedModules,
    base: &Checkpoint,
    faults: &mut Vec<TensorFault>,
) {
    // The adapter may have been trained with or without the base's vision tower, and the text
    // model's prefix differs between the two cases.
    let prefix = modules
        .keys()
        .find_map(|module| module.strip_suffix(text_name(module)?))
        .unwrap_or(base.prefix());
    for (spec, _) in base.tensors() {
        if !spec.is_matrix() || !spec.name.starts_with("layers.") {
            continue;
        }
        let module = format!("{prefix}{}", spec.name.trim_end_matches(".weight"));
        let is_targeted = targets.is_match(&module);
        let is_adapted = modules.contains_key(module.as_str());
        if is_targeted && !is_adapted {
            faults.push(TensorFault::Missing(tensor_key(&module, LORA_A_SUFFIX)));
        } else if is_adapted && !is_targeted {
            faults.push(TensorFault::Unknown(tensor_key(&module, LORA_A_SUFFIX)));
        }
    }
}
