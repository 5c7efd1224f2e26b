//! `--dry-run`: what a release would contain, and the memory that writing it would take, worked out
//! without reading any weight.
//!
//! The format `auto:SIZE` chooses each matrix's type by measurement, to fit a file size. A *stock
//! copy* is a GGUF artifact without the *decision keys* (the prompt template, label tokens and
//! temperatures in its metadata), so it loads as an ordinary language model. A *mix*, such as
//! `Q4_K_M`, is llama.cpp's rule for which quantization type each matrix gets. An *importance
//! matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer where errors
//! matter most.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fulmen_decision::DecisionFile;
use fulmen_engine::PASS_TOKENS;
use fulmen_formats::gguf::Metadata;
use fulmen_formats::{Manifest, TensorHeader, safetensors};
use fulmen_loader::ErrorFormatter;
use fulmen_models::{Assignment, FolderConfig, GgufMix, ModelConfig, Precision, VisionConfig};
use serde::Serialize;

use crate::card::CARD_FILES;
use crate::error::ExportError;
use crate::folder::{self, FolderWriter, OutputTensor};
use crate::gguf::{self, SharedMetadata};
use crate::gguf_sizes::GgufSizes;
use crate::importance::IMPORTANCE_FILE;
use crate::plan::{ExportPlan, fixed_assignment};
use crate::settings::ExportSettings;
use crate::target::ExportTarget;
use crate::{mmproj, write_stats};

/// The mean size of a vocabulary entry with its merges, as measured in H2O-Lightning-4B's GGUF
/// files.
const FILE_BYTES_PER_TOKEN: u64 = 44;
/// The heap that a vocabulary entry takes while both the source's and an artifact's tokenizer are
/// open.
const HEAP_BYTES_PER_TOKEN: u64 = 3000;
/// The heap for the program itself, and for the matrix rows that are being converted.
const BASE_HEAP_BYTES: u64 = 150_000_000;
/// The further heap for the copies of those rows with which a merge compares its two roundings.
const MERGE_HEAP_BYTES: u64 = 100_000_000;
/// About the number of tokens in a self-check's request, which each artifact answers once so that a
/// server can later compare its own answers.
const SELF_CHECK_TOKENS: u64 = 128;
/// An MLP has its gate projection, its up projection and their product in memory at once, and the
/// allocator keeps as much again.
const LIVE_ACTIVATIONS: u64 = 6;
/// How many copies of an adapter's weights are in memory at once.
const ADAPTER_COPIES: u64 = 3;

/// A release that has not been written.
#[derive(Debug, Serialize)]
pub struct ReleaseForecast {
    /// The model's name.
    pub name: String,
    /// Whether only the config was known, so that the tokenizer's part of each size is an estimate.
    pub from_config_alone: bool,
    /// The artifacts, in the order in which they would be written.
    pub artifacts: Vec<ArtifactForecast>,
    /// The names of the files that are not models.
    pub other_files: Vec<String>,
    /// An estimate of the export's peak memory. Weights are memory-mapped, and do not count.
    pub peak_memory_bytes: u64,
    /// Warnings for the user.
    #[serde(skip)]
    pub notices: Vec<String>,
}

/// An artifact that has not been written.
#[derive(Clone, Debug, Serialize)]
pub struct ArtifactForecast {
    /// The format's name.
    pub target: String,
    /// The artifact's path inside the release.
    pub path: String,
    /// The artifact's size, or the size budget for `auto`.
    pub bytes: u64,
    /// How many tensors there are of each type. Empty for `auto`.
    pub tensor_types: BTreeMap<String, usize>,
    /// The tensors that a quantized artifact leaves as floats.
    pub unquantized: Vec<String>,
}

/// What a forecast needs to know about the source model.
struct SourceSummary<'a> {
    name: &'a str,
    config: &'a ModelConfig,
    /// `None` if the release has no GGUF file.
    gguf_metadata: Option<&'a SharedMetadata>,
    /// `None` if only the config is known.
    decision: Option<&'a DecisionFile>,
    /// The tensors that would go into a safetensors folder.
    folder_tensors: Vec<TensorHeader>,
    folder: &'a Path,
    adapter_weight_count: usize,
    has_tower: bool,
}

/// The tensors and size of one artifact.
struct ArtifactContents {
    /// Empty for `auto`, whose types are not known in advance.
    headers: Vec<TensorHeader>,
    bytes: u64,
}

impl ExportPlan<'_> {
    /// What [`write`](Self::write) would make. `describe_error` writes the warning about labelled
    /// rows that the export would refuse.
    pub fn forecast(&self, describe_error: ErrorFormatter) -> Result<ReleaseForecast, ExportError> {
        let model_files = self.model_files;
        let adapter_weight_count = match &model_files.adapter {
            Some((adapter, _)) => adapter
                .pairs
                .values()
                .map(|pair| pair.down.len() + pair.up.len())
                .sum(),
            None => 0,
        };
        let source = SourceSummary {
            name: &self.decision.name,
            config: model_files.checkpoint.config(),
            gguf_metadata: self.gguf_metadata.as_ref(),
            decision: Some(&self.decision),
            // This is empty for a GGUF source, from which no folder can be written.
            folder_tensors: FolderWriter::new(model_files)
                .map(|writer| writer.source_headers())
                .unwrap_or_default(),
            folder: &model_files.base.path,
            adapter_weight_count,
            has_tower: model_files.vision.is_some(),
        };
        let mut forecast = source.forecast(self.settings, self.rows.tuning.is_some())?;
        forecast
            .other_files
            .extend(model_files.legal_texts().into_keys());
        forecast.notices = self.notices.clone();
        // A dry run only warns of data that is missing or unusable.
        if let Err(error) = self.check_rows() {
            forecast.notices.push(describe_error(&error));
        }
        Ok(forecast)
    }
}

impl ReleaseForecast {
    /// Forecasts a release from the `config.json` at `path` alone, with no weights or tokenizer.
    /// `has_rows` says whether the export would be given labelled data.
    pub fn of_config(
        path: &Path,
        name: &str,
        settings: &ExportSettings,
        has_rows: bool,
    ) -> Result<Self, ExportError> {
        settings.validate()?;
        let folder_config = FolderConfig::open(path)?;
        let name = settings.name.as_deref().unwrap_or(name);
        let config = &folder_config.model;
        let tower = VisionConfig::of_folder(&folder_config).and_then(Result::ok);

        let header = |name: String, shape: Vec<usize>| TensorHeader {
            name,
            encoding: folder_config.encoding(),
            shape,
        };
        let mut folder_tensors = Vec::new();
        for spec in config.plan() {
            folder_tensors.push(header(
                spec.full_name(config.architecture.prefix()),
                spec.shape,
            ));
        }
        for (tensor_name, shape) in folder_config.prediction_head() {
            folder_tensors.push(header(tensor_name, shape));
        }
        if let Some(tower) = &tower {
            for spec in tower.plan() {
                folder_tensors.push(header(spec.name, spec.shape));
            }
        }
        let gguf_metadata = if settings.has_gguf_target() {
            Some(SharedMetadata::of_config(config, name, None)?)
        } else {
            None
        };
        let source = SourceSummary {
            name,
            config,
            gguf_metadata: gguf_metadata.as_ref(),
            decision: None,
            folder_tensors,
            folder: path.parent().unwrap_or(Path::new("")),
            adapter_weight_count: 0,
            has_tower: tower.is_some(),
        };
        source.forecast(settings, has_rows)
    }
}

impl SourceSummary<'_> {
    fn forecast(
        &self,
        settings: &ExportSettings,
        has_rows: bool,
    ) -> Result<ReleaseForecast, ExportError> {
        let mut artifacts = Vec::new();
        let mut notices = Vec::new();
        let mut uses_importance = false;
        // The search of `auto` keeps a whole quantized model in memory.
        let mut search_bytes = 0;
        for target in settings.targets() {
            if let ExportTarget::Fixed(precision) = target
                && let Some(notice) = precision.fallback_notice(self.config)
            {
                notices.push(notice);
            }
            let assignment = fixed_assignment(target, self.config)?;
            uses_importance |= assignment
                .values()
                .any(|storage| storage.encoding().uses_importance());
            let contents = self.contents(target, &assignment, self.decision)?;
            if let ExportTarget::Auto(_) = target {
                uses_importance = true;
                search_bytes = contents.bytes.max(search_bytes);
            }
            let artifact = ArtifactForecast {
                target: target.to_string(),
                path: target.artifact_path(self.name, &target.to_string()),
                bytes: contents.bytes,
                tensor_types: write_stats::count_tensor_types(&contents.headers),
                unquantized: unquantized_names(&contents.headers),
            };
            artifacts.push(artifact.clone());
            if settings.stock.contains(target) {
                let tag = target.stock_tag();
                artifacts.push(ArtifactForecast {
                    path: target.artifact_path(self.name, &tag),
                    target: tag,
                    bytes: self.contents(target, &assignment, None)?.bytes,
                    ..artifact
                });
            }
        }

        let mut other_files = vec![Manifest::FILE.to_owned(), CARD_FILES[0].to_owned()];
        if uses_importance && (has_rows || settings.imatrix.is_some()) {
            other_files.push(IMPORTANCE_FILE.to_owned());
        }
        if self.has_tower
            && let Some(name) = mmproj::file_name(self.name, settings)
        {
            other_files.push(name);
        }
        let largest_pass_tokens = if has_rows {
            PASS_TOKENS as u64
        } else if settings.self_check {
            SELF_CHECK_TOKENS
        } else {
            0
        };
        Ok(ReleaseForecast {
            name: self.name.into(),
            from_config_alone: self.decision.is_none(),
            artifacts,
            other_files,
            peak_memory_bytes: self.heap_bytes(largest_pass_tokens) + search_bytes,
            notices,
        })
    }

    /// The contents of a target's artifact. `decision` is `None` for a stock copy.
    fn contents(
        &self,
        target: &ExportTarget,
        assignment: &Assignment,
        decision: Option<&DecisionFile>,
    ) -> Result<ArtifactContents, ExportError> {
        // With only a config, the tokenizer is in no metadata, and its size must be estimated.
        let tokenizer_estimate = match self.decision {
            Some(_) => 0,
            None => FILE_BYTES_PER_TOKEN * self.config.vocab_size as u64,
        };
        match target {
            ExportTarget::Auto(budget) => {
                let sizes = GgufSizes::new(
                    self.config,
                    &self.file_metadata(decision)?,
                    tokenizer_estimate,
                );
                Ok(ArtifactContents {
                    headers: Vec::new(),
                    bytes: sizes.budget_bytes(budget)?,
                })
            }
            ExportTarget::Fixed(Precision::Gguf(_)) => {
                let headers = gguf::headers(self.config, assignment);
                let bytes =
                    gguf::file_len(&self.file_metadata(decision)?, &headers) + tokenizer_estimate;
                Ok(ArtifactContents { headers, bytes })
            }
            ExportTarget::Fixed(Precision::Fp8(_)) | ExportTarget::Safetensors => {
                let headers: Vec<TensorHeader> = self
                    .folder_tensors
                    .iter()
                    .flat_map(|source| OutputTensor::new(source, assignment).headers)
                    .collect();
                let companion_bytes: u64 = folder::companion_files(self.folder)
                    .values()
                    .filter_map(|path| fs::metadata(path).ok())
                    .map(|file| file.len())
                    .sum();
                let bytes = safetensors::file_len(&headers) as u64
                    + companion_bytes.max(tokenizer_estimate);
                Ok(ArtifactContents { headers, bytes })
            }
        }
    }

    /// Metadata that has the same size as the real GGUF file's. The mix does not change that size,
    /// so any mix will do.
    fn file_metadata(&self, decision: Option<&DecisionFile>) -> Result<Metadata, ExportError> {
        self.gguf_metadata
            .expect("a GGUF target has metadata")
            .for_file(GgufMix::F32, decision)
    }

    /// Estimates the heap of an export whose largest forward pass has `pass_tokens`.
    fn heap_bytes(&self, pass_tokens: u64) -> u64 {
        let widest_layer_output = self
            .config
            .plan()
            .into_iter()
            .filter(|spec| spec.is_matrix() && spec.layer().is_some())
            .map(|spec| spec.shape[0] as u64)
            .max()
            .unwrap_or(0);
        let activation_floats = LIVE_ACTIVATIONS * pass_tokens * widest_layer_output;
        let adapter_floats = ADAPTER_COPIES * self.adapter_weight_count as u64;
        let merge_bytes = u64::from(self.adapter_weight_count > 0) * MERGE_HEAP_BYTES;
        BASE_HEAP_BYTES
            + merge_bytes
            + HEAP_BYTES_PER_TOKEN * self.config.vocab_size as u64
            + (activation_floats + adapter_floats) * size_of::<f32>() as u64
    }
}

/// The tensors that stay floats, apart from FP8's scales. Empty if no tensor is quantized.
fn unquantized_names(headers: &[TensorHeader]) -> Vec<String> {
    if headers
        .iter()
        .all(|header| header.encoding.is_unquantized())
    {
        return Vec::new();
    }
    headers
        .iter()
        .filter(|header| {
            header.encoding.is_unquantized() && !header.name.ends_with(".weight_scale")
        })
        .map(|header| header.name.clone())
        .collect()
}
