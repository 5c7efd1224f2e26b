//! `adapter_config.json`, the configuration of a LoRA adapter in PEFT's folder format.

use std::error::Error;
use std::path::Path;

use fulmen_formats::{FormatError, text};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::AdapterError;
use super::names::{EMBEDDING_MODULE, HEAD_MODULE};
use super::options;
use super::patterns::{ModuleValues, Targets, ends_in};

/// What Fulmen uses of `adapter_config.json`.
#[derive(Clone, Debug)]
pub struct AdapterConfig {
    /// The base model's name on the hub, or its path.
    pub base: Option<String>,
    /// The base model's revision.
    pub revision: Option<String>,
    /// The rank of each LoRA branch that `rank_pattern` does not match.
    pub rank: usize,
    /// The numerator of the scale of each LoRA branch that `alpha_pattern` does not match.
    pub alpha: f32,
    /// The options in use that Fulmen does not know. The caller must refuse or ignore each.
    pub unknown_keys: Vec<String>,
    /// Whether a scale is `alpha / sqrt(rank)`, rather than `alpha / rank`.
    pub(super) use_rslora: bool,
    pub(super) rank_pattern: ModuleValues<usize>,
    pub(super) alpha_pattern: ModuleValues<f32>,
    /// The modules that must have a LoRA branch, if the file says which those are.
    pub(super) targets: Option<Targets>,
    /// Whether `modules_to_save` gives the adapter its own copy of the embedding.
    pub(super) copies_embedding: bool,
    /// Whether `modules_to_save` gives the adapter its own copy of the head.
    pub(super) copies_head: bool,
    /// Whether such copies stay tied if the base model ties its head.
    pub(super) ensure_weight_tying: bool,
}

/// The options as the file has them, except for those that choose the adapted modules.
#[derive(Deserialize)]
struct StoredOptions {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: usize,
    lora_alpha: f32,
    #[serde(default)]
    use_rslora: bool,
    rank_pattern: Option<IndexMap<String, usize>>,
    alpha_pattern: Option<IndexMap<String, f32>>,
    modules_to_save: Option<Vec<String>>,
    #[serde(default)]
    ensure_weight_tying: bool,
}

impl AdapterConfig {
    /// The file's name inside an adapter folder.
    pub const FILE: &str = "adapter_config.json";

    /// The config of plain LoRA with one rank and one alpha. It names no base model.
    pub fn new(rank: usize, alpha: f32) -> Self {
        Self {
            base: None,
            revision: None,
            rank,
            alpha,
            unknown_keys: Vec::new(),
            use_rslora: false,
            rank_pattern: ModuleValues::default(),
            alpha_pattern: ModuleValues::default(),
            targets: None,
            copies_embedding: false,
            copies_head: false,
            ensure_weight_tying: false,
        }
    }

    /// Reads the config of the adapter in `folder`.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let path = folder.join(Self::FILE);
        let keys = text::read_json(&path)?;
        Self::parse(keys).map_err(|error| FormatError::invalid(&path, error))
    }

    fn parse(keys: Map<String, Value>) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let unknown_keys = options::check(&keys)?;
        let keys = Value::Object(keys);
        let stored: StoredOptions = text::from_value(&keys)?;

        if stored.r == 0 {
            return Err(AdapterError::ZeroRank { key: "r" }.into());
        }
        let ranks = stored.rank_pattern.unwrap_or_default();
        if ranks.values().any(|&rank| rank == 0) {
            let key = "rank_pattern";
            return Err(AdapterError::ZeroRank { key }.into());
        }
        let alphas = stored.alpha_pattern.unwrap_or_default();
        let mut config = Self {
            base: stored.base_model_name_or_path,
            revision: stored.revision,
            unknown_keys,
            use_rslora: stored.use_rslora,
            rank_pattern: ModuleValues::new("rank_pattern", ranks)?,
            alpha_pattern: ModuleValues::new("alpha_pattern", alphas)?,
            targets: Targets::new(text::from_value(&keys)?)?,
            ensure_weight_tying: stored.ensure_weight_tying,
            ..Self::new(stored.r, stored.lora_alpha)
        };
        for module in stored.modules_to_save.unwrap_or_default() {
            if module == HEAD_MODULE {
                config.copies_head = true;
            } else if ends_in(&module, EMBEDDING_MODULE) {
                config.copies_embedding = true;
            } else {
                return Err(AdapterError::SavedModule { module }.into());
            }
        }
        Ok(config)
    }

    /// The factor on the output of a LoRA branch that no pattern matches.
    pub fn scale(&self) -> f32 {
        self.scale_for(self.rank, self.alpha)
    }

    pub(super) fn scale_for(&self, rank: usize, alpha: f32) -> f32 {
        if self.use_rslora {
            alpha / (rank as f32).sqrt()
        } else {
            alpha / rank as f32
        }
    }

    /// Everything that decides the adapter's logits, given the hash of its weight file. An option
    /// that is not in use is left out, so that it changes no stored digest.
    pub fn identity_keys(&self, file_hash: &str) -> Value {
        let mut keys = json!({"file": file_hash, "scale": self.scale()});
        if !self.rank_pattern.entries.is_empty() || !self.alpha_pattern.entries.is_empty() {
            // The patterns are lists, because the first one that matches wins.
            keys["patterns"] = json!({
                "r": self.rank,
                "lora_alpha": self.alpha,
                "use_rslora": self.use_rslora,
                "rank_pattern": self.rank_pattern.entries,
                "alpha_pattern": self.alpha_pattern.entries,
            });
        }
        if self.copies_embedding || self.copies_head {
            keys["modules_to_save"] = json!({
                "embed_tokens": self.copies_embedding,
                "lm_head": self.copies_head,
                "ensure_weight_tying": self.ensure_weight_tying,
            });
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn parse_with(changes: Value) -> Result<AdapterConfig, String> {
        let mut keys = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 3});
        let keys = keys.as_object_mut().unwrap();
        keys.extend(changes.as_object().unwrap().clone());
        AdapterConfig::parse(keys.clone()).map_err(|error| error.to_string())
    }

    #[test]
    fn an_adapter_without_patterns_is_known_by_its_file_and_scale_alone() {
        let unused = json!({"rank_pattern": {}, "alpha_pattern": null, "modules_to_save": []});
        let keys = parse_with(unused).unwrap().identity_keys("hash");
        assert_eq!(keys, json!({"file": "hash", "scale": 1.5}));
    }

    #[test]
    fn a_malformed_option_is_refused_by_name() {
        let too_many: Map<String, Value> = (0..4097).map(|n| (n.to_string(), json!(1))).collect();
        for (key, value) in [
            ("rank_pattern", json!({"q_proj": 0})),
            ("rank_pattern", json!({"q_proj": -1})),
            ("rank_pattern", json!(too_many)),
            ("alpha_pattern", json!({"(": 1})),
            ("target_modules", json!("[")),
            ("target_modules", json!(3)),
            ("modules_to_save", json!("lm_head")),
        ] {
            let message = parse_with(json!({key: value})).unwrap_err();
            assert!(message.contains(key), "{message}");
        }
    }

    #[test]
    fn no_pattern_causes_a_panic() {
        let pieces = [
            "(", ")", "(?!", "(?<=", "[", "]", "{9}", "*", "+", "|", "^", "$", ".", r"\", r"\1",
            r"\d", "layers", "é",
        ];
        let module = "model.layers.0.mlp.up_proj";
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut usable_count = 0;
        for _ in 0..300 {
            let length = rng.random_range(0..6);
            let pattern: String = (0..length)
                .map(|_| *pieces.choose(&mut rng).unwrap())
                .collect();
            let Ok(config) = parse_with(json!({
                "alpha_pattern": {&pattern: 1},
                "target_modules": ["up_proj"],
                "exclude_modules": pattern,
                "layers_to_transform": 0,
                "layers_pattern": pattern,
            })) else {
                continue;
            };
            let _ = config.alpha_pattern.get(module);
            let _ = config.targets.unwrap().contains(module);
            usable_count += 1;
        }
        assert!(usable_count > 50, "{usable_count}");
    }
}
