//! `--dry-run`: what a release would hold and need, without reading a weight.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fulmen_decision::DecisionFile;
use fulmen_formats::{TensorHeader, safetensors};
use fulmen_models::{Assignment, FolderConfig, Mix, ModelConfig, Precision, VisionConfig};
use serde::Serialize;

use crate::auto::Sizes;
use crate::folder::{self, Folder};
use crate::gguf::{self, Keys};
use crate::release::{CARD_FILES, IMPORTANCE_FILE};
use crate::{ExportError, Plan, Settings, Target, mmproj, tally};

/// A token with its merges, in the header of H2O-Lightning-4B's GGUF files.
const HEADER_BYTES_PER_TOKEN: u64 = 44;
/// The heap that a token costs while the source's and an artifact's tokenizers are both open.
const HEAP_BYTES_PER_TOKEN: u64 = 3000;
/// Bands of rows, and the program itself.
const HEAP_BYTES: u64 = 150_000_000;

const SELF_CHECK_TOKENS: u64 = 128;

/// A release that has not been written.
#[derive(Debug, Serialize)]
pub struct Forecast {
    /// The model's name.
    pub name: String,
    /// Whether the tokenizer's share of each size is an estimate.
    pub from_config_alone: bool,
    /// In the order they would be written.
    pub artifacts: Vec<ArtifactForecast>,
    /// The names of the files that are not models.
    pub other_files: Vec<String>,
    /// An estimate. Weights are mapped, and do not count.
    pub peak_memory_bytes: u64,
    /// What the user should know.
    #[serde(skip)]
    pub notices: Vec<String>,
}

/// An artifact that has not been written.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct ArtifactForecast {
    pub target: String,
    pub path: String,
    /// For `auto`, the budget.
    pub bytes: u64,
    /// Empty for `auto`.
    pub tensor_types: BTreeMap<String, usize>,
    /// The tensors that a quantized artifact leaves as floats.
    pub unquantized: Vec<String>,
}

/// What is known of the source.
struct Outline<'a> {
    name: &'a str,
    config: &'a ModelConfig,
    keys: Option<&'a Keys>,
    /// Absent if only the config is known.
    decision: Option<&'a DecisionFile>,
    /// The tensors that a folder artifact carries.
    tensors: Vec<TensorHeader>,
    folder: &'a Path,
    adapter_values: usize,
    has_tower: bool,
}

impl Plan<'_> {
    /// What [`write`](Self::write) would make.
    pub fn forecast(&self) -> Result<Forecast, ExportError> {
        let package = self.package;
        let pairs = package
            .adapter
            .iter()
            .flat_map(|(adapter, _)| adapter.pairs.values());
        let outline = Outline {
            name: &self.decision.name,
            config: package.checkpoint.config(),
            keys: self
                .settings
                .to
                .iter()
                .any(Target::is_gguf)
                .then(|| self.keys()),
            decision: Some(&self.decision),
            tensors: Folder::of(package)
                .map(|folder| folder.sources())
                .unwrap_or_default(),
            folder: &package.base.path,
            has_tower: package.vision.is_some(),
            adapter_values: pairs.map(|pair| pair.down.len() + pair.up.len()).sum(),
        };
        let mut forecast = outline.forecast(self.settings, self.rows.calibration.is_some())?;
        forecast
            .other_files
            .extend(package.legal_texts().into_keys());
        forecast.notices = self
            .notices
            .iter()
            .cloned()
            .chain(self.check_rows().err().map(|error| error.to_string()))
            .collect();
        Ok(forecast)
    }
}

impl Forecast {
    /// From the `config.json` at `path`, with no weights or tokenizer.
    pub fn of_config(
        path: &Path,
        name: &str,
        settings: &Settings,
        has_rows: bool,
    ) -> Result<Self, ExportError> {
        settings.validate()?;
        let (source, name) = (
            FolderConfig::open(path)?,
            settings.name.as_deref().unwrap_or(name),
        );
        let config = &source.model;
        let text = config
            .plan()
            .into_iter()
            .map(|spec| (spec.full_name(config.architecture.prefix()), spec.shape));
        let tower = VisionConfig::of_folder(&source).and_then(Result::ok);
        let vision = tower
            .iter()
            .flat_map(VisionConfig::plan)
            .map(|spec| (spec.name, spec.shape));
        let tensors = text.chain(source.prediction_head()).chain(vision);
        let keys = settings
            .to
            .iter()
            .any(Target::is_gguf)
            .then(|| Keys::of_config(config, name, None))
            .transpose()?;
        let outline = Outline {
            name,
            config,
            keys: keys.as_ref(),
            decision: None,
            tensors: tensors
                .map(|(name, shape)| TensorHeader {
                    name,
                    encoding: source.encoding(),
                    shape,
                })
                .collect(),
            folder: path.parent().unwrap_or(Path::new("")),
            adapter_values: 0,
            has_tower: tower.is_some(),
        };
        outline.forecast(settings, has_rows)
    }
}

impl Outline<'_> {
    fn forecast(&self, settings: &Settings, has_rows: bool) -> Result<Forecast, ExportError> {
        let (mut artifacts, mut notices, mut in_memory) = (Vec::new(), Vec::new(), 0);
        let mut uses_importance = false;
        for target in settings.targets() {
            let assignment = match target {
                Target::Fixed(precision) => {
                    notices.extend(precision.misfits(self.config));
                    precision
                        .assign(self.config)
                        .map_err(ExportError::Settings)?
                }
                Target::Auto(_) | Target::Safetensors => Assignment::new(),
            };
            uses_importance |= assignment
                .values()
                .any(|storage| storage.encoding().uses_importance());
            let (headers, bytes) = self.contents(target, &assignment, self.decision)?;
            let mut artifact = ArtifactForecast {
                target: target.to_string(),
                path: target.path(self.name, &target.to_string()),
                tensor_types: tally::tensor_types(&headers),
                unquantized: headers
                    .iter()
                    .filter(|header| header.encoding.is_unquantized())
                    .map(|header| header.name.clone())
                    .collect(),
                bytes,
            };
            artifact
                .unquantized
                .retain(|name| !name.ends_with(".weight_scale"));
            if let Target::Auto(_) = target {
                (uses_importance, in_memory) = (true, in_memory.max(bytes));
            }
            if headers
                .iter()
                .all(|header| header.encoding.is_unquantized())
            {
                artifact.unquantized.clear();
            }
            artifacts.push(artifact.clone());
            if settings.stock.contains(target) {
                let (tag, bytes) = (target.stock(), self.contents(target, &assignment, None)?.1);
                artifacts.push(ArtifactForecast {
                    path: target.path(self.name, &tag),
                    target: tag,
                    bytes,
                    ..artifact
                });
            }
        }
        let has_importance = uses_importance && (has_rows || settings.imatrix.is_some());
        let other_files = [fulmen_formats::Manifest::FILE, CARD_FILES[0]]
            .into_iter()
            .chain(has_importance.then_some(IMPORTANCE_FILE));
        Ok(Forecast {
            name: self.name.into(),
            from_config_alone: self.decision.is_none(),
            other_files: other_files
                .map(String::from)
                .chain(mmproj::file_name(self.name, settings).filter(|_| self.has_tower))
                .collect(),
            peak_memory_bytes: self.heap(if has_rows {
                fulmen_engine::PASS_TOKENS as u64
            } else {
                SELF_CHECK_TOKENS * u64::from(settings.self_check)
            }) + in_memory,
            artifacts,
            notices,
        })
    }

    /// An artifact's tensors, if they are known, and its size.
    fn contents(
        &self,
        target: &Target,
        assignment: &Assignment,
        decision: Option<&DecisionFile>,
    ) -> Result<(Vec<TensorHeader>, u64), ExportError> {
        let tokenizer = if self.decision.is_none() {
            HEADER_BYTES_PER_TOKEN * self.config.vocab_size as u64
        } else {
            0
        };
        let metadata = || {
            self.keys
                .expect("a GGUF target has keys")
                .for_file(Mix::F32, decision)
        };
        Ok(match target {
            Target::Auto(budget) => (
                Vec::new(),
                Sizes::new(self.config, &metadata()?, tokenizer).check(budget)?,
            ),
            Target::Fixed(Precision::Gguf(_)) => {
                let headers = gguf::headers(self.config, assignment);
                let bytes = gguf::file_len(&metadata()?, &headers) + tokenizer;
                (headers, bytes)
            }
            Target::Fixed(Precision::Fp8(_)) | Target::Safetensors => {
                let headers = Vec::from_iter(
                    self.tensors
                        .iter()
                        .flat_map(|source| folder::outgoing(source, assignment).1),
                );
                let companions: u64 = folder::companions(self.folder)
                    .values()
                    .flat_map(fs::metadata)
                    .map(|file| file.len())
                    .sum();
                let bytes = safetensors::file_len(&headers) as u64 + companions.max(tokenizer);
                (headers, bytes)
            }
        })
    }

    fn heap(&self, pass_tokens: u64) -> u64 {
        let linears = self
            .config
            .plan()
            .into_iter()
            .filter(|spec| spec.is_matrix() && spec.layer().is_some());
        let widest = linears.map(|spec| spec.shape[0]).max().unwrap_or(0) as u64;
        // The MLP holds its gate, its other projection and their product at once; the allocator keeps as much again.
        let activations = 6 * pass_tokens * widest;
        let floats = activations + 3 * self.adapter_values as u64;
        HEAP_BYTES
            + HEAP_BYTES_PER_TOKEN * self.config.vocab_size as u64
            + floats * size_of::<f32>() as u64
    }
}
