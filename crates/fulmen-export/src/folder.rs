//! A checkpoint folder in the layout of its source, vision tower included, with or without FP8.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use fulmen_engine::Package;
use fulmen_formats::{
    Encoding, FormatError, IoContext, Matrix, Scaling, TensorHeader, safetensors, text,
    write_atomically,
};
use fulmen_models::{
    Assignment, Checkpoint, FolderConfig, Origin, Recode, Shard, Storage, prediction_head_name,
    text_name,
};
use serde_json::{Value, json};

use crate::ExportError;
use crate::tally::{self, Tallied};

/// Copied where the source has them. H2O's `serve_config.json` is not: `decision.json` replaces it.
const COMPANIONS: [&str; 12] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];
const HEAD: &str = "lm_head";
/// The matrices that are no linear layers.
const EMBEDDINGS: [&str; 2] = [".embed_tokens", ".pos_embed"];

/// A package whose base is a folder.
pub struct Folder<'a> {
    package: &'a Package,
    path: &'a Path,
    config: &'a FolderConfig,
    shards: &'a [Shard],
    /// Why the prediction head is left out, if it is. Engines that use it would fail on the release.
    head_fault: Option<String>,
}

/// What a source tensor becomes: its storage, and its header followed by that of any scales.
pub fn outgoing(source: &TensorHeader, assignment: &Assignment) -> (Storage, Vec<TensorHeader>) {
    let unassigned = if source.encoding.is_unquantized() {
        source.encoding
    } else {
        Encoding::BF16
    };
    let assigned = text_name(&source.name).and_then(|name| assignment.get(name));
    let storage = assigned.copied().unwrap_or(Storage::Plain(unassigned));
    let mut headers = vec![TensorHeader {
        encoding: storage.encoding(),
        ..source.clone()
    }];
    if let Storage::Fp8(scaling) = storage {
        let shape = scaling.shape([source.shape[0], source.shape[1]]).into();
        headers.push(TensorHeader {
            name: format!("{}_scale", source.name),
            encoding: Encoding::F32,
            shape,
        });
    }
    (storage, headers)
}

/// The tokenizer and processor files of a folder, by name.
pub fn companions(folder: &Path) -> BTreeMap<String, PathBuf> {
    COMPANIONS
        .into_iter()
        .map(|name| (name.into(), folder.join(name)))
        .filter(|(_, path)| path.exists())
        .collect()
}

/// Not `fs::copy`, which would keep a read-only source's permissions.
pub fn copy(from: &Path, to: &Path) -> Result<(), FormatError> {
    let content = fs::read(from).reading(from)?;
    write_atomically(to, |out| out.write_all(&content))
}

/// Writes `trained`, which came from the package's checkpoint, into the folder at `path`.
pub fn write_checkpoint(
    package: &Package,
    trained: &Checkpoint,
    path: &Path,
) -> Result<(), ExportError> {
    Folder::with_weights(package, trained)?
        .write(&Assignment::new(), path)
        .map(drop)
}

impl<'a> Folder<'a> {
    pub fn of(package: &'a Package) -> Result<Self, ExportError> {
        Self::with_weights(package, &package.checkpoint)
    }

    fn with_weights(package: &'a Package, checkpoint: &'a Checkpoint) -> Result<Self, ExportError> {
        let Origin::Folder {
            path,
            config,
            shards,
        } = checkpoint.origin()
        else {
            return Err(ExportError::FolderFromGguf);
        };
        Ok(Self {
            package,
            path,
            config,
            shards,
            head_fault: config.prediction_head_fault(shards),
        })
    }

    pub fn notice(&self) -> Option<String> {
        let fault = self.head_fault.as_ref()?;
        Some(format!(
            "{fault}; the release has no prediction head, which decisions never use, and its config says so"
        ))
    }

    /// The tensors that are carried from a shard.
    fn carried(&self, shard: &'a Shard) -> impl Iterator<Item = (TensorHeader, &'a Matrix)> {
        let is_carried =
            |name: &str| self.head_fault.is_none() || prediction_head_name(name).is_none();
        shard
            .tensors
            .iter()
            .filter(move |(name, _)| is_carried(name))
            .map(|(name, matrix)| {
                let stored = matrix.stored();
                (
                    TensorHeader {
                        name: name.clone(),
                        encoding: stored.encoding(),
                        shape: stored.shape().into(),
                    },
                    matrix,
                )
            })
    }

    /// Every tensor that is carried.
    pub fn sources(&self) -> Vec<TensorHeader> {
        self.shards
            .iter()
            .flat_map(|shard| self.carried(shard))
            .map(|(header, _)| header)
            .collect()
    }

    /// Writes all but `decision.json`.
    pub fn write(
        &self,
        assignment: &Assignment,
        path: &Path,
    ) -> Result<Vec<TensorHeader>, ExportError> {
        let (mut written, mut weight_map) = (Vec::new(), BTreeMap::new());
        for shard in self.shards {
            let headers = self.write_shard(shard, assignment, &path.join(&shard.file_name))?;
            weight_map.extend(
                headers
                    .iter()
                    .map(|header| (header.name.clone(), &shard.file_name)),
            );
            written.extend(headers);
        }
        if self.path.join(Checkpoint::INDEX).exists() {
            let total_size: usize = written.iter().map(TensorHeader::byte_len).sum();
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            text::write_json(&path.join(Checkpoint::INDEX), &index)?;
        }
        for (name, source) in companions(self.path)
            .into_iter()
            .chain(self.package.legal_texts())
        {
            copy(&source, &path.join(name))?;
        }

        let mut config = self.config.clone();
        self.head_fault
            .iter()
            .for_each(|_| config.disown_prediction_head());
        let keys = config.json.as_object_mut().expect("a config is an object");
        keys.shift_remove("quantization_config");
        if let Some(Storage::Fp8(scaling)) = assignment.values().next() {
            keys.insert(
                "quantization_config".into(),
                quantization_config(*scaling, &written),
            );
        }
        match config.json == text::read_json::<Value>(&self.path.join(FolderConfig::FILE))? {
            true => copy(
                &self.path.join(FolderConfig::FILE),
                &path.join(FolderConfig::FILE),
            )?,
            false => text::write_json(&path.join(FolderConfig::FILE), &config.json)?,
        }
        Ok(written)
    }

    fn write_shard(
        &self,
        shard: &'a Shard,
        assignment: &Assignment,
        path: &Path,
    ) -> Result<Vec<TensorHeader>, FormatError> {
        let mut tensors = Vec::from_iter(
            self.carried(shard)
                .map(|(source, matrix)| (outgoing(&source, assignment), matrix)),
        );
        // Two-byte tensors go last, so that those of four bytes stay aligned.
        tensors.sort_by_key(|((storage, _), _)| match storage {
            Storage::Plain(Encoding::F32) => 0,
            Storage::Fp8(_) => 1,
            Storage::Plain(_) => 2,
        });
        let headers = Vec::from_iter(
            tensors
                .iter()
                .flat_map(|((_, headers), _)| headers)
                .cloned(),
        );
        if headers.is_empty() {
            return Ok(headers);
        }
        let progress = tally::progress(&shard.file_name, &headers);
        let adapter = self.package.adapter.as_ref().map(|(adapter, _)| adapter);
        let (mut tensors, mut scales) = (tensors.into_iter(), Vec::new());
        safetensors::write(path, &headers, |at, out| {
            let out = &mut Tallied(out, &progress);
            if !scales.is_empty() {
                return out.write_all(&Encoding::F32.encode(&std::mem::take(&mut scales)));
            }
            let ((storage, _), matrix) = tensors
                .next()
                .expect("each header is a tensor's or its scales'");
            let (name, source) = (&headers[at].name, matrix.clone());
            scales = Recode {
                name,
                source,
                adapter,
                storage,
                gguf: None,
                importance: None,
            }
            .write(out)?;
            Ok(())
        })?;
        Ok(headers)
    }
}

/// compressed-tensors' description of what was `written`.
fn quantization_config(scaling: Scaling, written: &[TensorHeader]) -> Value {
    let unquantized = written
        .iter()
        .filter(|header| header.shape.len() == 2 && header.encoding.is_unquantized());
    let modules = unquantized.filter_map(|header| header.name.strip_suffix(".weight"));
    // A tied head has no tensor, and is a linear layer all the same.
    let mut ignore = Vec::from_iter(
        modules
            .filter(|module| !EMBEDDINGS.iter().any(|end| module.ends_with(end)))
            .chain([HEAD]),
    );
    ignore.sort();
    ignore.dedup();
    let scheme = |dynamic: bool, strategy: &str| json!({"num_bits": 8, "type": "float", "symmetric": true, "dynamic": dynamic, "strategy": strategy});
    let (mut weights, mut activations) = (scheme(false, "channel"), scheme(true, "token"));
    if scaling == Scaling::Block {
        (weights, activations) = (scheme(false, "block"), scheme(true, "group"));
        weights["block_structure"] = json!([Scaling::BLOCK, Scaling::BLOCK]);
        activations["group_size"] = json!(Scaling::BLOCK);
    }
    json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
        "ignore": ignore,
    })
}
