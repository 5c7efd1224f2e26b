//! Writes a safetensors checkpoint folder, with or without FP8. It has the shards and tensor names
//! of its source, including the vision tower.
//!
//! A *shard* is one of the folder's safetensors files. An *assignment* maps the names of matrices
//! to the types that they are converted to. `decision.json` is the file in which a model's folder
//! keeps its contract and calibration.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use fulmen_formats::privacy::remove_locations;
use fulmen_formats::{
    Encoding, FormatError, IoContext, Matrix, Scaling, TensorHeader, safetensors, text,
    write_atomically,
};
use fulmen_loader::ModelFiles;
use fulmen_models::{
    Assignment, Checkpoint, CheckpointOrigin, FolderConfig, KeptUpdate, MatrixStorage,
    PROCESSOR_SECTION, Recode, Shard, prediction_head_name, remove_keys, text_name,
};
use serde_json::{Value, json};

use crate::error::ExportError;
use crate::target::ExportTarget;
use crate::tokenizer_files;
use crate::write_stats::{self, ProgressWriter, WrittenTensors};

/// The tokenizer and processor files, which are copied if the source has them. H2O's
/// `serve_config.json` is not copied, because `decision.json` replaces it.
const COMPANION_FILES: [&str; 12] = [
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
const HEAD_MODULE: &str = "lm_head";
/// The name endings of the modules that have a matrix but are not linear layers.
const EMBEDDING_MODULES: [&str; 2] = [".embed_tokens", ".pos_embed"];

/// Writes a model whose base weights are in a checkpoint folder into another such folder.
pub struct FolderWriter<'a> {
    model_files: &'a ModelFiles,
    source_folder: &'a Path,
    config: &'a FolderConfig,
    shards: &'a [Shard],
    /// What is wrong with the source's multi-token prediction head, if anything. That head serves
    /// only speculative decoding. A faulty one is left out, because inference engines that use it
    /// would fail on the release.
    prediction_head_fault: Option<String>,
}

/// What a source tensor is written as.
pub struct OutputTensor {
    pub storage: MatrixStorage,
    /// The tensor's own header, followed by that of its scales if it is FP8.
    pub headers: Vec<TensorHeader>,
}

impl OutputTensor {
    /// A tensor that `assignment` does not name keeps its float type, or becomes `BF16` if it is
    /// quantized.
    pub fn new(source: &TensorHeader, assignment: &Assignment) -> Self {
        let storage = match text_name(&source.name).and_then(|name| assignment.get(name)) {
            Some(assigned) => *assigned,
            None if source.encoding.is_unquantized() => MatrixStorage::Plain(source.encoding),
            None => MatrixStorage::Plain(Encoding::BF16),
        };
        let mut headers = vec![TensorHeader {
            encoding: storage.encoding(),
            ..source.clone()
        }];
        if let MatrixStorage::Fp8(scaling) = storage {
            headers.push(TensorHeader {
                name: format!("{}_scale", source.name),
                encoding: Encoding::F32,
                shape: scaling.shape([source.shape[0], source.shape[1]]).into(),
            });
        }
        Self { storage, headers }
    }
}

/// The tokenizer and processor files of a folder, by name.
pub fn companion_files(folder: &Path) -> BTreeMap<String, PathBuf> {
    COMPANION_FILES
        .into_iter()
        .map(|name| (name.into(), folder.join(name)))
        .filter(|(_, path)| path.exists())
        .collect()
}

/// Copies a file's content. Unlike `fs::copy`, this does not make the copy of a read-only file
/// read-only.
pub fn copy_content(from: &Path, to: &Path) -> Result<(), FormatError> {
    let content = fs::read(from).reading(from)?;
    write_atomically(to, |out| out.write_all(&content))
}

/// Copies a tokenizer's or processor's file. A config loses the paths that transformers saved in
/// it and the `ignored_keys`, and is otherwise copied byte for byte.
fn copy_companion(from: &Path, to: &Path, ignored_keys: &[String]) -> Result<(), FormatError> {
    if from.to_string_lossy().ends_with("_config.json")
        && let Ok(original) = text::read_json::<Value>(from)
    {
        let mut config = original.clone();
        remove_locations(&mut config);
        let prefix = format!("{PROCESSOR_SECTION}.");
        if from.ends_with("preprocessor_config.json") {
            remove_keys(&mut config, &prefix, ignored_keys);
        } else if let Some(section) = config.get_mut(PROCESSOR_SECTION) {
            remove_keys(section, &prefix, ignored_keys);
        }
        if config != original {
            return text::write_json(to, &config);
        }
    }
    copy_content(from, to)
}

/// Writes `trained`, a changed copy of the model's checkpoint, into the folder at `path`.
pub fn write_checkpoint(
    model_files: &ModelFiles,
    trained: &Checkpoint,
    path: &Path,
) -> Result<(), ExportError> {
    FolderWriter::with_weights(model_files, trained)?.write(&Assignment::new(), path)?;
    Ok(())
}

/// The refusal to write a GGUF model as a folder. It names the `safetensors` artifact of the same
/// release, if there is one.
fn folder_from_gguf(model_files: &ModelFiles) -> ExportError {
    let Ok(Some(release)) = model_files.base.release() else {
        return ExportError::FolderFromGguf;
    };
    let target = ExportTarget::Safetensors.to_string();
    let artifacts = &release.manifest.artifacts;
    match artifacts.iter().find(|artifact| artifact.target == target) {
        Some(artifact) => ExportError::FolderFromReleasedGguf {
            artifact: model_files.base.path.with_file_name(&artifact.path),
        },
        None => ExportError::FolderFromGguf,
    }
}

impl<'a> FolderWriter<'a> {
    /// Fails if the model's base weights are in a GGUF file.
    pub fn new(model_files: &'a ModelFiles) -> Result<Self, ExportError> {
        Self::with_weights(model_files, &model_files.checkpoint)
    }

    fn with_weights(
        model_files: &'a ModelFiles,
        checkpoint: &'a Checkpoint,
    ) -> Result<Self, ExportError> {
        let CheckpointOrigin::Folder {
            path,
            config,
            shards,
        } = checkpoint.origin()
        else {
            return Err(folder_from_gguf(model_files));
        };
        Ok(Self {
            model_files,
            source_folder: path,
            config,
            shards,
            prediction_head_fault: config.prediction_head_fault(shards),
        })
    }

    /// A warning if the prediction head is left out.
    pub fn notice(&self) -> Option<String> {
        let fault = self.prediction_head_fault.as_ref()?;
        Some(format!(
            "{fault}; the release has no prediction head, which decisions never use, and its \
             config says so"
        ))
    }

    /// The tensors of `shard` that go into the new folder, with their headers in the source.
    fn exported_tensors(&self, shard: &'a Shard) -> Vec<(TensorHeader, &'a Matrix)> {
        let mut tensors = Vec::new();
        for (name, matrix) in &shard.tensors {
            if self.prediction_head_fault.is_some() && prediction_head_name(name).is_some() {
                continue;
            }
            let stored = matrix.stored();
            let header = TensorHeader {
                name: name.clone(),
                encoding: stored.encoding(),
                shape: stored.shape().into(),
            };
            tensors.push((header, matrix));
        }
        tensors
    }

    /// The source's header of every tensor that goes into the new folder.
    pub fn source_headers(&self) -> Vec<TensorHeader> {
        self.shards
            .iter()
            .flat_map(|shard| self.exported_tensors(shard))
            .map(|(header, _)| header)
            .collect()
    }

    /// Writes every file except `decision.json` into `folder`.
    pub fn write(
        &self,
        assignment: &Assignment,
        folder: &Path,
    ) -> Result<WrittenTensors, ExportError> {
        let mut written = Vec::new();
        let mut kept_update = KeptUpdate::default();
        let mut weight_map = BTreeMap::new();
        for shard in self.shards {
            let tensors = self.write_shard(shard, assignment, &folder.join(&shard.file_name))?;
            kept_update += tensors.kept_update;
            for header in tensors.headers {
                weight_map.insert(header.name.clone(), &shard.file_name);
                written.push(header);
            }
        }
        if self.source_folder.join(Checkpoint::INDEX).exists() {
            let total_size: usize = written.iter().map(TensorHeader::byte_len).sum();
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            text::write_json(&folder.join(Checkpoint::INDEX), &index)?;
        }
        for (name, source) in companion_files(self.source_folder) {
            copy_companion(
                &source,
                &folder.join(name),
                &self.model_files.ignored_keys(),
            )?;
        }
        tokenizer_files::complete(self.model_files, self.config, folder)?;
        for (name, source) in self.model_files.legal_texts() {
            copy_content(&source, &folder.join(name))?;
        }
        self.write_config(assignment, &written, folder)?;
        Ok(WrittenTensors {
            headers: written,
            kept_update,
        })
    }

    /// Writes `config.json`, changed to describe the `written` tensors.
    fn write_config(
        &self,
        assignment: &Assignment,
        written: &[TensorHeader],
        folder: &Path,
    ) -> Result<(), ExportError> {
        let mut config = self.config.clone();
        if self.prediction_head_fault.is_some() {
            config.remove_prediction_head();
        }
        remove_locations(&mut config.json);
        // The model was trained, calibrated and gated as if it had none of these keys.
        remove_keys(&mut config.json, "", &self.model_files.ignored_keys());
        let keys = config.json.as_object_mut().expect("a config is an object");
        keys.shift_remove("quantization_config");
        if let Some(MatrixStorage::Fp8(scaling)) = assignment.values().next() {
            keys.insert(
                "quantization_config".into(),
                quantization_config(*scaling, written),
            );
        }

        let source_file = self.source_folder.join(FolderConfig::FILE);
        let new_file = folder.join(FolderConfig::FILE);
        // An unchanged config is copied, so that it keeps its formatting.
        if config.json == text::read_json::<Value>(&source_file)? {
            copy_content(&source_file, &new_file)?;
        } else {
            text::write_json(&new_file, &config.json)?;
        }
        Ok(())
    }

    /// Converts and writes one shard, unless none of its tensors is exported.
    fn write_shard(
        &self,
        shard: &'a Shard,
        assignment: &Assignment,
        path: &Path,
    ) -> Result<WrittenTensors, FormatError> {
        let mut tensors: Vec<(OutputTensor, &Matrix)> = self
            .exported_tensors(shard)
            .into_iter()
            .map(|(source, matrix)| (OutputTensor::new(&source, assignment), matrix))
            .collect();
        // Tensors of two-byte values go last, so that those of four-byte values stay aligned.
        tensors.sort_by_key(|(output, _)| match output.storage {
            MatrixStorage::Plain(Encoding::F32) => 0,
            MatrixStorage::Fp8(_) => 1,
            MatrixStorage::Plain(_) => 2,
        });
        let headers: Vec<TensorHeader> = tensors
            .iter()
            .flat_map(|(output, _)| &output.headers)
            .cloned()
            .collect();
        if headers.is_empty() {
            return Ok(WrittenTensors::default());
        }

        let progress = write_stats::progress_bar(&shard.file_name, &headers);
        let adapter = self
            .model_files
            .adapter
            .as_ref()
            .map(|(adapter, _)| adapter);
        let mut tensors = tensors.into_iter();
        // Writing an FP8 tensor returns its scales, which are the next tensor in the file.
        let mut pending_scales = Vec::new();
        let mut kept_update = KeptUpdate::default();
        safetensors::write(path, &headers, |index, out| {
            let out = &mut ProgressWriter {
                inner: out,
                progress: &progress,
            };
            if !pending_scales.is_empty() {
                let scales = std::mem::take(&mut pending_scales);
                return out.write_all(&Encoding::F32.encode(&scales));
            }
            let (output, matrix) = tensors
                .next()
                .expect("each header is a tensor's or its scales'");
            let recode = Recode {
                name: &headers[index].name,
                source: matrix.clone(),
                adapter,
                storage: output.storage,
                gguf: None,
                importance: None,
            };
            let written = recode.write(out)?;
            pending_scales = written.scales;
            kept_update += written.kept_update;
            Ok(())
        })?;
        Ok(WrittenTensors {
            headers,
            kept_update,
        })
    }
}

/// The `quantization_config` that describes the `written` FP8 tensors, in the format of the
/// compressed-tensors library.
fn quantization_config(scaling: Scaling, written: &[TensorHeader]) -> Value {
    // `ignore` lists the linear layers that are not quantized. The output head is always among
    // them, even if it is tied to the embedding and so has no tensor.
    let mut ignore: Vec<String> = written
        .iter()
        .filter(|header| header.shape.len() == 2 && header.encoding.is_unquantized())
        .filter_map(|header| header.name.strip_suffix(".weight"))
        .filter(|module| {
            !EMBEDDING_MODULES
                .iter()
                .any(|ending| module.ends_with(ending))
        })
        .map(String::from)
        .collect();
    ignore.push(HEAD_MODULE.into());
    // Gemma's layers that take their values from `k_proj` have no `v_proj`. vLLM fuses one in all
    // the same, and requires that either all parts of a fused layer are listed or none.
    let value_projections: Vec<String> = ignore
        .iter()
        .filter_map(|module| module.strip_suffix(".k_proj"))
        .map(|attention| format!("{attention}.v_proj"))
        .collect();
    ignore.extend(value_projections);
    ignore.sort();
    ignore.dedup();

    let mut weights = fp8_scheme(false, "channel");
    let mut activations = fp8_scheme(true, "token");
    if scaling == Scaling::Block {
        weights["strategy"] = json!("block");
        weights["block_structure"] = json!([Scaling::BLOCK, Scaling::BLOCK]);
        activations["strategy"] = json!("group");
        activations["group_size"] = json!(Scaling::BLOCK);
    }
    json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": weights,
                "input_activations": activations,
            },
        },
        "ignore": ignore,
    })
}

/// `strategy` says which values share a scale. A `dynamic` scale is computed at run time.
fn fp8_scheme(dynamic: bool, strategy: &str) -> Value {
    json!({
        "num_bits": 8,
        "type": "float",
        "symmetric": true,
        "dynamic": dynamic,
        "strategy": strategy,
    })
}
