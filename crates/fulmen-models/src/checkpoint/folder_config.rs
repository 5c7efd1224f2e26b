//! `config.json`: the text model, and what else a checkpoint folder should hold.

use std::path::Path;

use fulmen_formats::{Encoding, FormatError, text};
use serde_json::Value;

use super::Shard;
use super::fp8::Fp8Layout;
use crate::config::{MAX_LAYERS, Mixer};
use crate::error::TensorFault;
use crate::{Architecture, ModelConfig};

const PREDICTION_LAYERS: &str = "mtp_num_hidden_layers";

/// A parsed `config.json`.
#[derive(Clone, Debug)]
pub struct FolderConfig {
    /// The whole file.
    pub json: Value,
    /// The text model.
    pub model: ModelConfig,
    pub(super) fp8: Fp8Layout,
}

/// A multi-token-prediction tensor's name, from `mtp.` on.
pub fn prediction_head_name(name: &str) -> Option<&str> {
    Some(name.strip_prefix("model.").unwrap_or(name)).filter(|name| name.starts_with("mtp."))
}

impl FolderConfig {
    /// The file's name inside a checkpoint folder.
    pub const FILE: &str = "config.json";

    /// Reads the file at `path`.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let json: Value = text::read_json(path)?;
        let invalid = |reason| FormatError::invalid(path, reason);
        let model = ModelConfig::from_json(&json).map_err(invalid)?;
        Ok(Self { fp8: Fp8Layout::read(&json["quantization_config"]).map_err(invalid)?, model, json })
    }

    fn text(&self) -> &Value {
        self.json.get("text_config").unwrap_or(&self.json)
    }

    /// The type that the config says its weights have.
    pub fn encoding(&self) -> Encoding {
        let names =
            [&self.json, self.text()].map(|keys| keys["dtype"].as_str().or(keys["torch_dtype"].as_str()));
        match names.into_iter().flatten().next() {
            Some("float32") => Encoding::F32,
            Some("float16") => Encoding::F16,
            _ => Encoding::BF16,
        }
    }

    /// The names and shapes of the multi-token-prediction head that the config announces.
    pub fn prediction_head(&self) -> Vec<(String, Vec<usize>)> {
        let count = self.text()[PREDICTION_LAYERS].as_u64().unwrap_or(0).min(MAX_LAYERS as u64) as usize;
        let Some(attention) = self.model.attention(|_| count > 0) else { return Vec::new() };
        let head =
            ModelConfig { layers: vec![Mixer::Attention(attention.clone()); count], ..self.model.clone() };
        let hidden = head.hidden_size;
        let layers =
            head.plan().into_iter().filter(|spec| spec.layer().is_some()).map(|spec| (spec.name, spec.shape));
        let norms = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
            .map(|name| (format!("{name}.weight"), vec![hidden]));
        let all = [("fc.weight".into(), vec![hidden, 2 * hidden])].into_iter().chain(norms).chain(layers);
        all.map(|(name, shape)| (format!("mtp.{name}"), shape)).collect()
    }

    /// The first way in which the stored prediction head differs from the announced one.
    pub fn prediction_head_fault(&self, shards: &[Shard]) -> Option<String> {
        let tensors = shards.iter().flat_map(|shard| &shard.tensors);
        let stored =
            Vec::from_iter(tensors.filter_map(|(name, matrix)| Some((prediction_head_name(name)?, matrix))));
        let planned = self.prediction_head();
        let is_unknown = |name: &str| {
            planned.iter().all(|(known, _)| known != name)
                && (planned.is_empty() || name.starts_with("mtp.layers."))
        };
        let unknown = stored
            .iter()
            .find(|(name, _)| is_unknown(name))
            .map(|(name, _)| TensorFault::Unknown(name.to_string()));
        let unmet = planned.iter().cloned().find_map(|(name, expected)| {
            match stored.iter().find(|(other, _)| *other == name).map(|(_, matrix)| matrix.stored().shape()) {
                None => Some(TensorFault::Missing(name)),
                Some(found) => (found != expected).then(|| TensorFault::WrongShape {
                    name,
                    expected,
                    found: found.into(),
                }),
            }
        });
        unmet
            .or(unknown)
            .map(|fault| format!("the mtp.* tensors disagree with {PREDICTION_LAYERS} ({fault})"))
    }

    /// Makes the config say that there is no prediction head.
    pub fn disown_prediction_head(&mut self) {
        let pointers = [format!("/text_config/{PREDICTION_LAYERS}"), format!("/{PREDICTION_LAYERS}")];
        pointers.iter().for_each(|pointer| _ = self.json.pointer_mut(pointer).map(|count| *count = 0.into()));
    }

    /// How many values the vision tower and its projector hold.
    pub fn vision_values(&self) -> usize {
        // In floating point, since nothing has checked these sizes.
        let vision = &self.json["vision_config"];
        let size = |key: &str| vision[key].as_f64().unwrap_or(0.0);
        let (width, mlp, patch) =
            (size("hidden_size"), size("intermediate_size"), 3.0 * size("patch_size").powi(2));
        let with_bias = |inputs: f64, outputs: f64| (inputs + 1.0) * outputs;
        let values = match self.model.architecture {
            Architecture::Llama => 0.0,
            Architecture::Qwen3_5 => {
                let merged = width * size("spatial_merge_size").powi(2);
                let block = 4.0 * width
                    + with_bias(width, 4.0 * width)
                    + with_bias(width, mlp)
                    + with_bias(mlp, width);
                let entry = with_bias(patch * size("temporal_patch_size"), width)
                    + size("num_position_embeddings") * width;
                entry
                    + size("depth") * block
                    + 2.0 * width
                    + with_bias(merged, merged + size("out_hidden_size"))
            }
            Architecture::Gemma4 => {
                let heads =
                    2.0 * (size("num_attention_heads") + size("num_key_value_heads")) * size("head_dim");
                let block = (heads + 3.0 * mlp + 4.0) * width + 2.0 * size("head_dim");
                let standardizer = if vision["standardize"] == true { 2.0 } else { 0.0 };
                let rows = patch
                    + 2.0 * size("position_embedding_size")
                    + standardizer
                    + self.model.hidden_size as f64;
                rows * width + size("num_hidden_layers") * block
            }
        };
        values.min(1e15) as usize
    }
}
