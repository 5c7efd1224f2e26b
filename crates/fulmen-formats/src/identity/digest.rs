//! The digests that an identity is made of. Those of large files are cached.
//!
//! Stored files hold these digests, so the way in which they are computed must never change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::cache::cached;
use crate::error::FormatError;
use crate::gguf::{self, Gguf, GgufModel};
use crate::hash::{sha256, sha256_files};
use crate::tensor::StoredTensor;
use crate::{safetensors, text};

/// A tensor is hashed in chunks of this size, so that even one large tensor keeps all cores busy.
const CHUNK_BYTES: usize = 4 << 20;

/// The keys of a config that say where it was saved and by what, or how to generate faster.
const IRRELEVANT_CONFIG_KEYS: [&str; 4] = [
    "_name_or_path",
    "name_or_path",
    "transformers_version",
    "use_cache",
];

/// The digest of a JSON value, whatever the order of its keys and the spelling of its numbers.
pub fn of_value(value: &Value) -> String {
    sha256(canonical(value, &[]).to_string())
}

/// The digest of the JSON file of a config, without the keys that cannot change a result.
pub fn of_config(path: &Path) -> Result<String, FormatError> {
    let config = text::read_json(path)?;
    Ok(sha256(
        canonical(&config, &IRRELEVANT_CONFIG_KEYS).to_string(),
    ))
}

/// The digest of a `tokenizer.json`.
pub fn of_tokenizer(path: &Path) -> Result<String, FormatError> {
    cached("tokenizer", &[path], || {
        Ok(of_value(&text::read_json(path)?))
    })
}

/// The digest of the tensors in safetensors files, however they are divided among the files.
pub fn of_safetensors(paths: &[PathBuf]) -> Result<String, FormatError> {
    let mut digests = BTreeMap::new();
    for path in paths {
        let compute = || Ok(of_tensors(&safetensors::open(path)?));
        digests.extend(cached("safetensors", &[path], compute)?);
    }
    Ok(of_value(&json!(digests)))
}

/// The digest of a GGUF model's tensors, and of its keys for the architecture and the tokenizer.
/// `files` are its one file or all its parts, which give the same digest.
pub fn of_gguf(files: &[PathBuf]) -> Result<String, FormatError> {
    let path = &files[0];
    cached("gguf", files, || {
        let Gguf { metadata, tensors } = GgufModel::open(path)?.gguf;
        let architecture: String = metadata
            .get("general.architecture")
            .map_err(|error| FormatError::invalid(path, error))?;
        let config_prefix = format!("{architecture}.");
        // These keys hold the temperatures, and the contract, which has a digest of its own.
        let decision_prefix = format!("{architecture}.decision.");
        let mut keys = BTreeMap::new();
        for (key, value) in &metadata.0 {
            let is_config = key.starts_with(&config_prefix) && !key.starts_with(&decision_prefix);
            if is_config || key.starts_with("tokenizer.ggml.") {
                keys.insert(key, to_json(value));
            }
        }
        let content = json!({"keys": keys, "tensors": of_tensors(&tensors)});
        Ok(of_value(&content))
    })
}

/// The SHA-256 of the files' contents joined in order. It can be computed only on one core.
pub fn of_whole_files(paths: &[PathBuf]) -> Result<String, FormatError> {
    cached("sha256", paths, || sha256_files(paths))
}

/// The digest of each tensor's type, shape and bytes, by the tensor's name.
fn of_tensors(tensors: &IndexMap<String, StoredTensor>) -> BTreeMap<String, String> {
    let tensors: Vec<(&String, &StoredTensor)> = tensors.iter().collect();
    tensors
        .into_par_iter()
        .map(|(name, tensor)| {
            let chunks: Vec<String> = tensor.bytes().par_chunks(CHUNK_BYTES).map(sha256).collect();
            let content = json!((tensor.encoding().to_string(), tensor.shape(), chunks));
            (name.clone(), sha256(content.to_string()))
        })
        .collect()
}

/// `value` with its keys sorted, its numbers as floats, and without any key in `ignored_keys`.
fn canonical(value: &Value, ignored_keys: &[&str]) -> Value {
    match value {
        Value::Object(object) => {
            let sorted: BTreeMap<&String, &Value> = object.iter().collect();
            let entries = sorted
                .into_iter()
                .filter(|(key, _)| !ignored_keys.contains(&key.as_str()))
                .map(|(key, item)| (key.clone(), canonical(item, ignored_keys)));
            Value::Object(entries.collect())
        }
        Value::Array(items) => items
            .iter()
            .map(|item| canonical(item, ignored_keys))
            .collect(),
        Value::Number(number) => json!(number.as_f64()),
        Value::Null | Value::Bool(_) | Value::String(_) => value.clone(),
    }
}

fn to_json(value: &gguf::Value) -> Value {
    match value {
        gguf::Value::U32(number) => json!(number),
        gguf::Value::I32(number) => json!(number),
        gguf::Value::U64(number) => json!(number),
        gguf::Value::I64(number) => json!(number),
        gguf::Value::F32(number) => json!(number),
        gguf::Value::F64(number) => json!(number),
        gguf::Value::Bool(flag) => json!(flag),
        gguf::Value::String(text) => json!(text),
        gguf::Value::Array(values) => values.iter().map(to_json).collect(),
    }
}
