//! `config.json`: the text model, and what else a checkpoint folder should hold.
//!
//! A folder may hold a multi-token-prediction (MTP) head. Other engines use that head for
//! speculative decoding. Fulmen never runs it, but exports keep it.

use std::path::Path;

use fulmen_formats::{Encoding, FormatError, text};
use serde_json::Value;

use super::fp8::Fp8Layout;
use super::names::prediction_head_name;
use super::shard::Shard;
use crate::config::ModelConfig;
use crate::config_error::MAX_LAYERS;
use crate::error::{TensorFault, check_shape};
use crate::keys::ConfigSection;
use crate::layer_config::MixerConfig;

const PREDICTION_LAYERS_KEY: &str = "mtp_num_hidden_layers";

/// A parsed `config.json`.
#[derive(Clone, Debug)]
pub struct FolderConfig {
    /// The whole file.
    pub json: Value,
    /// The text model's configuration.
    pub model: ModelConfig,
    /// Whether the file ties the head, whatever the folder's tensors and later edits say.
    pub(crate) declares_tied_head: bool,
    pub(super) fp8: Fp8Layout,
}

impl FolderConfig {
    /// The file's name inside a checkpoint folder.
    pub const FILE: &str = "config.json";

    /// Reads the file at `path`.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let json: Value = text::read_json(path)?;
        let mut model =
            ModelConfig::from_json(&json).map_err(|error| FormatError::invalid(path, error))?;
        let root = ConfigSection::root(&json);
        let fp8 = Fp8Layout::read(&root).map_err(|error| FormatError::invalid(path, error))?;
        let mut unknown_keys = root.unknown_keys();
        unknown_keys.retain(|name| name.starts_with("quantization_config."));
        model.unknown_keys.extend(unknown_keys);
        Ok(Self {
            declares_tied_head: model.tie_word_embeddings,
            json,
            model,
            fp8,
        })
    }

    /// The text model's keys, which a multimodal model nests.
    fn text_config(&self) -> &Value {
        self.json.get("text_config").unwrap_or(&self.json)
    }

    /// The dtype that the config says its weights have.
    pub fn encoding(&self) -> Encoding {
        match dtype_name(&self.json).or(dtype_name(self.text_config())) {
            Some("float32") => Encoding::F32,
            Some("float16") => Encoding::F16,
            _ => Encoding::BF16,
        }
    }

    /// The names and shapes of the tensors of the MTP head that the config declares.
    pub fn prediction_head(&self) -> Vec<(String, Vec<usize>)> {
        let declared_layers = self.text_config()[PREDICTION_LAYERS_KEY]
            .as_u64()
            .unwrap_or(0);
        let layer_count = declared_layers.min(MAX_LAYERS as u64) as usize;
        if layer_count == 0 {
            return Vec::new();
        }
        let Some(attention) = self.model.first_attention() else {
            return Vec::new();
        };

        let hidden = self.model.hidden_size;
        // `fc` takes a token's embedding and a hidden state side by side, hence `2 * hidden`.
        let mut tensors = vec![("mtp.fc.weight".to_owned(), vec![hidden, 2 * hidden])];
        for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] {
            tensors.push((format!("mtp.{norm}.weight"), vec![hidden]));
        }
        // The head's layers have the same tensors as the text model's attention layers.
        let head = ModelConfig {
            layers: vec![MixerConfig::Attention(attention.clone()); layer_count],
            ..self.model.clone()
        };
        for spec in head.plan() {
            if spec.layer().is_some() {
                tensors.push((format!("mtp.{}", spec.name), spec.shape));
            }
        }
        tensors
    }

    /// Describes the first way in which the stored MTP head differs from the declared one.
    pub fn prediction_head_fault(&self, shards: &[Shard]) -> Option<String> {
        let fault = self.check_prediction_head(shards).err()?;
        Some(format!(
            "the mtp.* tensors disagree with {PREDICTION_LAYERS_KEY} ({fault})"
        ))
    }

    fn check_prediction_head(&self, shards: &[Shard]) -> Result<(), TensorFault> {
        let mut stored: Vec<(&str, &[usize])> = Vec::new();
        for shard in shards {
            for (name, matrix) in &shard.tensors {
                if let Some(name) = prediction_head_name(name) {
                    stored.push((name, matrix.stored().shape()));
                }
            }
        }

        let declared = self.prediction_head();
        for (name, expected) in &declared {
            let found = stored
                .iter()
                .find(|(stored_name, _)| *stored_name == name.as_str())
                .map(|&(_, shape)| shape);
            check_shape(name, expected, found)?;
        }
        for (name, _) in stored {
            let is_declared = declared.iter().any(|(known, _)| known.as_str() == name);
            // A declared head may have further tensors, but not in its layers.
            let must_be_declared = declared.is_empty() || name.starts_with("mtp.layers.");
            if must_be_declared && !is_declared {
                return Err(TensorFault::Unknown(name.to_owned()));
            }
        }
        Ok(())
    }

    /// Makes the config say that the head has a tensor of its own.
    pub(super) fn untie_head(&mut self) {
        self.model.tie_word_embeddings = false;
        if let Some(Value::Object(text_config)) = self.json.get_mut("text_config") {
            text_config.insert("tie_word_embeddings".into(), false.into());
        }
        self.json["tie_word_embeddings"] = false.into();
    }

    /// Makes the config say that there is no MTP head.
    pub fn remove_prediction_head(&mut self) {
        for parent in ["/text_config", ""] {
            let pointer = format!("{parent}/{PREDICTION_LAYERS_KEY}");
            if let Some(layer_count) = self.json.pointer_mut(&pointer) {
                *layer_count = 0.into();
            }
        }
    }
}

/// Older versions of transformers call the key `torch_dtype`.
fn dtype_name(keys: &Value) -> Option<&str> {
    keys["dtype"].as_str().or(keys["torch_dtype"].as_str())
}
