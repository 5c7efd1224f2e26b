//! Writes a GGUF file from which llama-server can answer decision requests.
//!
//! A *stock copy* is a GGUF artifact without the *decision keys* (the prompt template, label tokens
//! and temperatures in its metadata), so it loads as an ordinary language model. A *mix*, such as
//! `Q4_K_M`, is llama.cpp's rule for which quantization type each matrix gets. An *assignment* maps
//! the names of matrices to the types that they are converted to.

use std::io::Write;
use std::path::Path;

use fulmen_decision::DecisionFile;
use fulmen_formats::gguf::{self, Gguf, Metadata};
use fulmen_formats::{Encoding, ImportanceMatrix, StoredTensor, TensorHeader};
use fulmen_loader::{GGUF_SOURCES_KEY, ModelFiles, gguf_keys};
use fulmen_models::{Architecture, Assignment, GgufMix, KeptUpdate, MatrixStorage, ModelConfig};

use crate::error::ExportError;
use crate::write_stats::{self, ProgressWriter, WrittenTensors};

/// The version of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// The metadata that all GGUF files of a release share.
pub struct SharedMetadata {
    metadata: Metadata,
    architecture: Architecture,
    /// Whether the source has llama-server's defaults, which its GGUF files must then keep.
    llama_server_defaults: bool,
}

impl SharedMetadata {
    /// The keys that follow from the config. The tokenizer's are left out.
    pub fn of_config(
        config: &ModelConfig,
        name: &str,
        license: Option<&str>,
    ) -> Result<Self, ExportError> {
        let mut metadata = Metadata::default();
        config
            .write_gguf_keys(&mut metadata)
            .map_err(ExportError::not_gguf)?;
        metadata.set("general.type", "model");
        metadata.set("general.name", name);
        if let Some(license) = license {
            metadata.set("general.license", license);
        }
        metadata.set("general.quantization_version", QUANTIZATION_VERSION);
        Ok(Self {
            metadata,
            architecture: config.architecture,
            llama_server_defaults: false,
        })
    }

    /// The keys of the config and of the tokenizer, and the one that lists the file's sources.
    pub fn of_model(
        model_files: &ModelFiles,
        name: &str,
        license: Option<&str>,
    ) -> Result<Self, ExportError> {
        let config = model_files.checkpoint.config();
        let mut shared = Self::of_config(config, name, license)?;
        let vocabulary = model_files
            .prompter
            .tokenizer()
            .to_vocabulary(config.vocab_size)?;
        gguf_keys::write_tokenizer(&mut shared.metadata, vocabulary, &model_files.chat);
        let sources = model_files.lineage()?.as_sources();
        shared.metadata.set(GGUF_SOURCES_KEY, sources);
        shared.llama_server_defaults = model_files.serving.llama_server_defaults;
        if let Some(id) = model_files.training_id() {
            shared.metadata.set(gguf_keys::TRAINING_ID_KEY, id);
        }
        Ok(shared)
    }

    /// The complete metadata of one file. `decision` is the contract and calibration, and is `None`
    /// for a stock copy.
    pub fn for_file(
        &self,
        mix: GgufMix,
        decision: Option<&DecisionFile>,
    ) -> Result<Metadata, ExportError> {
        let mut metadata = self.metadata.clone();
        metadata.set("general.file_type", mix.file_type());
        if let Some(decision) = decision {
            gguf_keys::write_decision(
                &mut metadata,
                self.architecture,
                decision,
                self.llama_server_defaults,
            )
            .map_err(ExportError::not_gguf)?;
        }
        Ok(metadata)
    }
}

/// The file's tensors: the RoPE frequency divisors if the model has them, and then the model's own
/// tensors. A tensor that `assignment` does not name is `F32`.
pub fn headers(config: &ModelConfig, assignment: &Assignment) -> Vec<TensorHeader> {
    let mut headers = Vec::new();
    if let Some((name, divisors)) = config.gguf_rope_divisors() {
        headers.push(TensorHeader {
            name: name.into(),
            encoding: Encoding::F32,
            shape: vec![divisors.len()],
        });
    }
    for spec in config.plan() {
        headers.push(TensorHeader {
            encoding: assignment
                .get(&spec.name)
                .map_or(Encoding::F32, |storage| storage.encoding()),
            shape: spec.gguf_shape(),
            name: spec.gguf_name,
        });
    }
    headers
}

/// The size in bytes of the file's tensor data.
pub fn data_len(headers: &[TensorHeader]) -> u64 {
    headers.iter().map(gguf::data_len).sum::<usize>() as u64
}

/// The size in bytes of the whole file.
pub fn file_len(metadata: &Metadata, headers: &[TensorHeader]) -> u64 {
    gguf::header_len(metadata, headers) as u64 + data_len(headers)
}

/// Converts the model's tensors as `assignment` says, with the adapter merged, and writes them to
/// `path`.
pub fn write(
    model_files: &ModelFiles,
    metadata: &Metadata,
    assignment: &Assignment,
    importance: Option<&ImportanceMatrix>,
    path: &Path,
) -> Result<WrittenTensors, ExportError> {
    let checkpoint = &model_files.checkpoint;
    let headers = headers(checkpoint.config(), assignment);
    let file_name = path.file_stem().unwrap_or_default().to_string_lossy();
    let progress = write_stats::progress_bar(&file_name, &headers);
    let rope_divisors = checkpoint.config().gguf_rope_divisors();
    let mut specs = checkpoint.tensors().map(|(spec, _)| spec);
    let mut kept_update = KeptUpdate::default();
    gguf::write(path, metadata, &headers, |index, out| {
        let out = &mut ProgressWriter {
            inner: out,
            progress: &progress,
        };
        if index == 0
            && let Some((_, divisors)) = rope_divisors
        {
            return out.write_all(&Encoding::F32.encode(divisors));
        }
        let spec = specs.next().expect("the headers follow the same plan");
        let storage = MatrixStorage::Plain(headers[index].encoding);
        let mut recode = model_files.recode(&spec.name, storage, importance);
        if !spec.is_matrix() {
            // GGUF stores some vectors in another form than a checkpoint does, so start from their
            // values and not from their stored bytes.
            let values = checkpoint.values(&spec.name);
            recode.source = StoredTensor::encode(Encoding::F32, spec.gguf_shape(), &values).into();
        }
        kept_update += recode.write(out)?.kept_update;
        Ok(())
    })?;
    Ok(WrittenTensors {
        headers,
        kept_update,
    })
}

/// Copies the tensors of the file `from` to the file `to`, with other metadata. The two may be the
/// same file.
pub fn copy_with_metadata(
    from: &Path,
    metadata: &Metadata,
    headers: &[TensorHeader],
    to: &Path,
) -> Result<(), ExportError> {
    let Gguf { tensors, .. } = Gguf::open(from)?;
    gguf::write(to, metadata, headers, |index, out| {
        out.write_all(tensors[&headers[index].name].bytes())
    })?;
    Ok(())
}
