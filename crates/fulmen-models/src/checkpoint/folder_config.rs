//! `config.json`: the text model, and what else a checkpoint folder should hold.

use std::path::Path;

use fulmen_formats::{Encoding, FormatError, text};
use serde_json::Value;

use super::Shard;
use super::fp8::Fp8Layout;
use crate::ModelConfig;
use crate::config::{MAX_LAYERS, Mixer};
use crate::error::TensorFault;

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
        Ok(Self {
            fp8: Fp8Layout::read(&json["quantization_config"]).map_err(invalid)?,
            model,
            json,
        })
    }

    fn text(&self) -> &Value {
        self.json.get("text_config").unwrap_or(&self.json)
    }

    /// The type that the config says its weights have.
    pub fn encoding(&self) -> Encoding {
        let names = [&self.json, self.text()]
            .map(|keys| keys["dtype"].as_str().or(keys["torch_dtype"].as_str()));
        match names.into_iter().flatten().next() {
            Some("float32") => Encoding::F32,
            Some("float16") => Encoding::F16,
            _ => Encoding::BF16,
        }
    }

    /// The names and shapes of the multi-token-prediction head that the config announces.
    pub fn prediction_head(&self) -> Vec<(String, Vec<usize>)> {
        let count = self.text()[PREDICTION_LAYERS]
            .as_u64()
            .unwrap_or(0)
            .min(MAX_LAYERS as u64) as usize;
        let Some(attention) = self.model.attention(|_| count > 0) else {
            return Vec::new();
        };
        let head = ModelConfig {
            layers: vec![Mixer::Attention(attention.clone()); count],
            ..self.model.clone()
        };
        let hidden = head.hidden_size;
        let layers = head
            .plan()
            .into_iter()
            .filter(|spec| spec.layer().is_some())
            .map(|spec| (spec.name, spec.shape));
        let norms = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
            .map(|name| (format!("{name}.weight"), vec![hidden]));
        let all = [("fc.weight".into(), vec![hidden, 2 * hidden])]
            .into_iter()
            .chain(norms)
            .chain(layers);
        all.map(|(name, shape)| (format!("mtp.{name}"), shape))
            .collect()
    }

    /// The first way in which the stored prediction head differs from the announced one.
    pub fn prediction_head_fault(&self, shards: &[Shard]) -> Option<String> {
        let tensors = shards.iter().flat_map(|shard| &shard.tensors);
        let stored = Vec::from_iter(
            tensors.filter_map(|(name, matrix)| Some((prediction_head_name(name)?, matrix))),
        );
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
            match stored
                .iter()
                .find(|(other, _)| *other == name)
                .map(|(_, matrix)| matrix.stored().shape())
            {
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
        let pointers = [
            format!("/text_config/{PREDICTION_LAYERS}"),
            format!("/{PREDICTION_LAYERS}"),
        ];
        pointers.iter().for_each(|pointer| {
            _ = self
                .json
                .pointer_mut(pointer)
                .map(|count| *count = 0.into())
        });
    }
}
