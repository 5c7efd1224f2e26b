//! LoRA adapters in PEFT's folder format.

use std::collections::BTreeMap;
use std::path::Path;

use burn::store::{ModuleStore, SafetensorsStore, bridge};
use fulmen_formats::{Encoding, FormatError, TensorHeader, safetensors, text};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut2, Axis};
use rand::{Rng, RngExt};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::checkpoint::text_name;
use crate::error::TensorFault;
use crate::{Checkpoint, ModelError};

const KEY_PREFIX: &str = "base_model.model.";
const KEY_SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// PEFT options that change the arithmetic in ways that plain LoRA does not cover.
const UNSUPPORTED: [&str; 7] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
];

/// The keys of `adapter_config.json` that Fulmen uses.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs)]
pub struct AdapterConfig {
    #[serde(rename = "base_model_name_or_path")]
    pub base: Option<String>,
    pub revision: Option<String>,
    #[serde(rename = "r")]
    pub rank: usize,
    #[serde(rename = "lora_alpha")]
    pub alpha: f32,
    #[serde(default)]
    pub use_rslora: bool,
    /// The modules that must have a side path, if the config says so plainly.
    #[serde(skip)]
    pub targets: Option<Regex>,
}

impl AdapterConfig {
    /// The file's name inside an adapter folder.
    pub const FILE: &str = "adapter_config.json";

    /// Reads the config of the adapter in `folder`.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let path = folder.join(Self::FILE);
        let invalid = |reason| FormatError::invalid(&path, reason);
        let keys: Value = text::read_json(&path)?;
        if keys["peft_type"] != "LORA" {
            return Err(invalid(format!(
                "peft_type is {}; Fulmen reads LORA adapters",
                keys["peft_type"]
            )));
        }
        let off = [Value::Null, json!(false), json!({}), json!([])];
        if let Some(key) = UNSUPPORTED
            .into_iter()
            .find(|key| !off.contains(&keys[key]))
        {
            return Err(invalid(format!(
                "{key} is not supported; merge the adapter with PEFT and load the result"
            )));
        }
        // These starts change the base's weights, which the adapter then needs.
        let start = keys["init_lora_weights"].as_str().unwrap_or_default();
        if ["pissa", "olora", "corda", "loftq"]
            .iter()
            .any(|name| start.starts_with(name))
        {
            return Err(invalid(format!(
                "init_lora_weights is {start:?}; convert the adapter to plain LoRA with PEFT"
            )));
        }
        let is_narrowed = ["layers_to_transform", "exclude_modules"]
            .iter()
            .any(|key| !off.contains(&keys[key]));
        let targets = target_pattern(&keys["target_modules"]).filter(|_| !is_narrowed);
        let config = Self {
            targets,
            ..text::from_value(&keys).map_err(invalid)?
        };
        if config.rank == 0 {
            Err(invalid("r must be at least 1".into()))
        } else {
            Ok(config)
        }
    }

    /// The factor on each side path.
    pub fn scale(&self) -> f32 {
        self.alpha
            / if self.use_rslora {
                (self.rank as f32).sqrt()
            } else {
                self.rank as f32
            }
    }
}

/// PEFT matches a string against a module's whole name, and each entry of a list against its last parts.
fn target_pattern(target_modules: &Value) -> Option<Regex> {
    let pattern = match target_modules {
        Value::String(pattern) if pattern == "all-linear" => ".*".into(),
        Value::String(pattern) => pattern.clone(),
        list => format!(
            r"(.*\.)?({})",
            Vec::from_iter(
                list.as_array()?
                    .iter()
                    .filter_map(Value::as_str)
                    .map(regex::escape)
            )
            .join("|")
        ),
    };
    // Python's dialect is wider than this one; a pattern that needs it goes unchecked.
    Regex::new(&format!("^({pattern})$")).ok()
}

/// One module's side path.
#[derive(Clone, Debug)]
pub struct LoraPair {
    /// `[rank, inputs]`
    pub down: Array2<f32>,
    /// `[outputs, rank]`
    pub up: Array2<f32>,
}

impl LoraPair {
    /// PEFT's start: `down` is uniform within one over the root of the inputs, and `up` is zero.
    pub fn fresh([outputs, inputs]: [usize; 2], rank: usize, random: &mut impl Rng) -> Self {
        let bound = (inputs as f32).sqrt().recip();
        let down =
            Array2::from_shape_simple_fn((rank, inputs), || random.random_range(-bound..bound));
        Self {
            down,
            up: Array2::zeros((outputs, rank)),
        }
    }

    /// Adds `scale` times its change to `values`, which are the given rows of its weight.
    pub(crate) fn merge_into(&self, scale: f32, rows: &[usize], values: &mut [f32]) {
        let mut values =
            ArrayViewMut2::from_shape((rows.len(), self.down.ncols()), values).expect("whole rows");
        general_mat_mul(
            scale,
            &self.up.select(Axis(0), rows),
            &self.down,
            1.0,
            &mut values,
        );
    }
}

/// An adapter's side paths. Text modules are keyed by their name within the text model, others in full.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Adapter {
    pub config: AdapterConfig,
    pub pairs: BTreeMap<String, LoraPair>,
}

impl Adapter {
    /// The name of the weights inside an adapter folder.
    pub const WEIGHTS: &str = "adapter_model.safetensors";
    /// The head's key. With a side path there, the head is no longer tied to the embedding.
    pub const HEAD: &str = "lm_head";

    /// Reads the weights in `folder` and checks each against its module in `base`.
    pub fn open(
        folder: &Path,
        config: AdapterConfig,
        base: &Checkpoint,
    ) -> Result<Self, ModelError> {
        let path = folder.join(Self::WEIGHTS);
        // Our reader goes first because it tells a cut-off file from a malformed one.
        let shapes = safetensors::open(&path)?;
        let mut store = SafetensorsStore::from_file(&path);
        let tensors = store
            .get_all_tensors()
            .map_err(|error| FormatError::invalid(&path, error))?;

        let (mut modules, mut faults) = (BTreeMap::new(), Vec::new());
        for key in shapes.keys() {
            let module = key
                .strip_prefix(KEY_PREFIX)
                .and_then(|rest| KEY_SUFFIXES.iter().find_map(|s| rest.strip_suffix(s)));
            match (
                module,
                module
                    .and_then(|module| base.module_shape(module))
                    .as_deref(),
            ) {
                (Some(module), Some(&[outputs, inputs])) => {
                    drop(modules.insert(module, [outputs, inputs]))
                }
                _ => faults.push(TensorFault::Unknown(key.clone())),
            }
        }
        if let Some(targets) = &config.targets {
            // The adapter may have been trained with or without the base's vision tower, which changes names.
            let prefix = modules
                .keys()
                .find_map(|module| module.strip_suffix(text_name(module)?))
                .unwrap_or(base.prefix());
            let weights = base
                .tensors()
                .filter(|(spec, _)| spec.is_matrix() && spec.name.starts_with("layers."));
            for module in weights
                .map(|(spec, _)| format!("{prefix}{}", spec.name.trim_end_matches(".weight")))
            {
                let name = format!("{KEY_PREFIX}{module}{}", KEY_SUFFIXES[0]);
                match (
                    targets.is_match(&module),
                    modules.contains_key(module.as_str()),
                ) {
                    (true, false) => faults.push(TensorFault::Missing(name)),
                    (false, true) => faults.push(TensorFault::Unknown(name)),
                    _ => {}
                }
            }
        }
        let mut pairs = BTreeMap::new();
        for (module, [outputs, inputs]) in modules {
            let mut half = |suffix: &str, expected: [usize; 2]| {
                let name = format!("{KEY_PREFIX}{module}{suffix}");
                faults.push(
                    match shapes.get(&name).map(|tensor| tensor.shape().to_vec()) {
                        Some(found) if found == expected => {
                            let data = bridge::to_data(&tensors[&name])
                                .map_err(|error| FormatError::invalid(&path, error))?;
                            return Ok(Array2::from_shape_vec(
                                expected,
                                data.iter::<f32>().collect(),
                            )
                            .ok());
                        }
                        Some(found) => TensorFault::WrongShape {
                            name,
                            expected: expected.into(),
                            found,
                        },
                        None => TensorFault::Missing(name),
                    },
                );
                Ok::<_, FormatError>(None)
            };
            let (down, up) = (
                half(KEY_SUFFIXES[0], [config.rank, inputs])?,
                half(KEY_SUFFIXES[1], [outputs, config.rank])?,
            );
            pairs.extend(down.zip(up).map(|(down, up)| {
                (
                    text_name(module).unwrap_or(module).into(),
                    LoraPair { down, up },
                )
            }));
        }
        if !faults.is_empty() {
            return Err(ModelError::Tensors {
                path,
                expected: "the base model and the adapter's config",
                faults,
            });
        }
        if pairs.is_empty() {
            return Err(FormatError::invalid(&path, "the adapter has no tensors").into());
        }
        Ok(Self { config, pairs })
    }

    /// The side path of a module, named with or without the text model's prefix.
    pub fn pair(&self, module: &str) -> Option<&LoraPair> {
        self.pairs.get(text_name(module).unwrap_or(module))
    }

    /// Whether it has a side path for the weight called `name`.
    pub fn changes(&self, name: &str) -> bool {
        name.strip_suffix(".weight")
            .is_some_and(|module| self.pair(module).is_some())
    }

    /// Adds the adapter's change to `values`, which are the given rows of the weight called `name`.
    pub fn merge_into(&self, name: &str, rows: &[usize], values: &mut [f32]) {
        if let Some(pair) = name
            .strip_suffix(".weight")
            .and_then(|module| self.pair(module))
        {
            pair.merge_into(self.config.scale(), rows, values);
        }
    }

    /// Writes the two files that PEFT loads. `prefix` is the base checkpoint's.
    pub fn save(&self, folder: &Path, prefix: &str) -> Result<(), FormatError> {
        let in_full = |module: &str| {
            format!(
                "{}{module}",
                if module.starts_with("layers.") {
                    prefix
                } else {
                    ""
                }
            )
        };
        let halves = self.pairs.iter().flat_map(|(module, pair)| {
            [&pair.down, &pair.up]
                .into_iter()
                .zip(KEY_SUFFIXES)
                .map(move |(values, suffix)| {
                    let name = format!("{KEY_PREFIX}{}{suffix}", in_full(module));
                    (
                        TensorHeader {
                            name,
                            encoding: Encoding::F32,
                            shape: values.shape().into(),
                        },
                        values,
                    )
                })
        });
        let (headers, values): (Vec<_>, Vec<_>) = halves.unzip();
        safetensors::write(&folder.join(Self::WEIGHTS), &headers, |index, out| {
            out.write_all(
                &Encoding::F32.encode(values[index].as_slice().expect("pairs are contiguous")),
            )
        })?;
        // A pattern of whole names: PEFT matches a list by its ends, which would adapt a vision tower too.
        let targets: Vec<String> = self
            .pairs
            .keys()
            .map(|module| in_full(module).replace('.', r"\."))
            .collect();
        let AdapterConfig {
            base,
            revision,
            rank,
            alpha,
            use_rslora,
            ..
        } = &self.config;
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision,
            "r": rank, "lora_alpha": alpha, "use_rslora": use_rslora, "lora_dropout": 0.0, "bias": "none",
            "inference_mode": true, "target_modules": targets.join("|"),
        });
        text::write_json(&folder.join(AdapterConfig::FILE), &config)
    }
}
