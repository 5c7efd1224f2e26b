//! Writes an adapter so that PEFT's auto classes load it, and merge it to the same logits.

use std::path::Path;

use fulmen_formats::{Encoding, FormatError, Matrix, TensorHeader, safetensors, text};
use ndarray::Array2;
use serde_json::{Map, json};

use super::Adapter;
use super::config::AdapterConfig;
use super::names::{
    BASE_LAYER_SUFFIX, EMBEDDING_MODULE, HEAD_MODULE, LORA_A_SUFFIX, LORA_B_SUFFIX, WEIGHT_SUFFIX,
    tensor_key,
};
use crate::checkpoint::{Checkpoint, CheckpointOrigin, MULTIMODAL_TEXT_PREFIX, TEXT_ONLY_PREFIX};
use crate::precision::MatrixStorage;
use crate::recode::Recode;
use crate::tensor_spec::EMBEDDING;

/// A whole embedding or head that goes into the adapter's file.
struct SavedMatrix<'a> {
    key: String,
    matrix: &'a Matrix,
    /// The module's entry in `modules_to_save`, if it has one.
    copied_module: Option<&'static str>,
}

impl Adapter {
    /// Writes the two files that PEFT loads. `base` is the checkpoint that the adapter runs on.
    pub fn save(&self, folder: &Path, base: &Checkpoint) -> Result<(), FormatError> {
        let prefix = prefix_in_transformers(base);
        let saved = self.saved_matrices(base, prefix);
        self.save_weights(folder, prefix, &saved)?;
        self.save_config(folder, base, prefix, &saved)
    }

    fn saved_matrices<'a>(&'a self, base: &'a Checkpoint, prefix: &str) -> Vec<SavedMatrix<'a>> {
        let own = &self.token_matrices;
        let head_has_lora = self.pair(HEAD_MODULE).is_some();
        let stays_tied = base.config().tie_word_embeddings && !head_has_lora;
        // PEFT merges a branch into the head's weight in place, which would change a tied embedding
        // too. Only `modules_to_save` separates the two, and it needs the whole matrix.
        let protects_embedding = own.base_is_tied && head_has_lora;

        let mut saved = Vec::new();
        if protects_embedding || (own.embedding.is_some() && !stays_tied) {
            saved.push(SavedMatrix {
                key: tensor_key(&format!("{prefix}{EMBEDDING_MODULE}"), WEIGHT_SUFFIX),
                matrix: base.tensor(EMBEDDING).1,
                copied_module: Some(EMBEDDING_MODULE),
            });
        }
        if let Some(matrix) = &own.head {
            let suffix = if head_has_lora {
                BASE_LAYER_SUFFIX
            } else {
                WEIGHT_SUFFIX
            };
            saved.push(SavedMatrix {
                key: tensor_key(HEAD_MODULE, suffix),
                matrix,
                copied_module: (!head_has_lora && !stays_tied).then_some(HEAD_MODULE),
            });
        }
        saved
    }

    fn save_weights(
        &self,
        folder: &Path,
        prefix: &str,
        saved: &[SavedMatrix],
    ) -> Result<(), FormatError> {
        let mut headers = Vec::new();
        let mut lora_matrices: Vec<&Array2<f32>> = Vec::new();
        for (module, pair) in &self.pairs {
            let module = full_module_name(module, prefix);
            for (suffix, matrix) in [(LORA_A_SUFFIX, &pair.down), (LORA_B_SUFFIX, &pair.up)] {
                headers.push(TensorHeader {
                    name: tensor_key(&module, suffix),
                    encoding: Encoding::F32,
                    shape: matrix.shape().into(),
                });
                lora_matrices.push(matrix);
            }
        }
        for SavedMatrix { key, matrix, .. } in saved {
            let stored = matrix.stored().encoding();
            let encoding = if stored.is_unquantized() {
                stored
            } else {
                Encoding::BF16
            };
            headers.push(TensorHeader {
                name: key.clone(),
                encoding,
                shape: matrix.dims().into(),
            });
        }
        safetensors::write(&folder.join(Self::WEIGHTS), &headers, |index, out| {
            if let Some(matrix) = lora_matrices.get(index) {
                let values = matrix.as_slice().expect("pairs are contiguous");
                return out.write_all(&Encoding::F32.encode(values));
            }
            let recode = Recode {
                name: &headers[index].name,
                source: saved[index - lora_matrices.len()].matrix.clone(),
                adapter: None,
                storage: MatrixStorage::Plain(headers[index].encoding),
                gguf: None,
                importance: None,
            };
            recode.write(out)?;
            Ok(())
        })
    }

    fn save_config(
        &self,
        folder: &Path,
        base: &Checkpoint,
        prefix: &str,
        saved: &[SavedMatrix],
    ) -> Result<(), FormatError> {
        // Every pattern matches whole names. PEFT matches the entries of a list against the ends of
        // names, which would adapt a vision tower too.
        let mut targets = Vec::new();
        let mut rank_pattern = Map::new();
        let mut alpha_pattern = Map::new();
        for (module, pair) in &self.pairs {
            let pattern = full_module_name(module, prefix).replace('.', r"\.");
            if pair.rank() != self.config.rank {
                rank_pattern.insert(format!("^{pattern}"), json!(pair.rank()));
            }
            if let Some(alpha) = self.alphas.get(module) {
                alpha_pattern.insert(format!("^{pattern}"), json!(alpha));
            }
            targets.push(pattern);
        }
        let mut config = json!({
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
        for (key, patterns) in [
            ("rank_pattern", rank_pattern),
            ("alpha_pattern", alpha_pattern),
        ] {
            if !patterns.is_empty() {
                config[key] = patterns.into();
            }
        }
        let copied: Vec<&str> = saved.iter().filter_map(|one| one.copied_module).collect();
        if !copied.is_empty() {
            config["modules_to_save"] = json!(copied);
        }
        // Without a task, `AutoPeftModel` and `AutoPeftModelForCausalLM` both load the named class.
        if let Some(class) = base.config().architecture.family().peft_base_class
            && prefix == MULTIMODAL_TEXT_PREFIX
        {
            config["task_type"] = json!(null);
            config["auto_mapping"] =
                json!({"base_model_class": class, "parent_library": "transformers"});
        }
        text::write_json(&folder.join(AdapterConfig::FILE), &config)
    }
}

/// What precedes the text model's modules once transformers has loaded `base`. A text-only model
/// has the short prefix even if its files have kept the long one.
fn prefix_in_transformers(base: &Checkpoint) -> &'static str {
    match base.origin() {
        CheckpointOrigin::Folder { config, .. } if config.json.get("text_config").is_none() => {
            TEXT_ONLY_PREFIX
        }
        _ => base.prefix(),
    }
}

/// Turns a key of [`Adapter::pairs`] into the module's name in transformers.
fn full_module_name(module: &str, prefix: &str) -> String {
    if module.starts_with("layers.") {
        format!("{prefix}{module}")
    } else {
        module.to_owned()
    }
}
