//! A model's weights, mapped and checked against its configuration.

mod changed;
mod folder;
mod folder_config;
mod fp8;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fulmen_formats::gguf::{Gguf, Metadata};
use fulmen_formats::{FormatError, Matrix, Reorder, StoredTensor};
use indexmap::IndexMap;

pub use folder::{Shard, text_name};
pub use folder_config::{FolderConfig, prediction_head_name};

use crate::architectures::{ROPE_DIVISORS, qwen3_5};
use crate::error::TensorFault;
use crate::plan::{Conversion, EMBEDDING, HEAD};
use crate::{ModelConfig, ModelError, TensorSpec};

/// Where a checkpoint's tensors came from.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Origin {
    Folder {
        path: PathBuf,
        config: Box<FolderConfig>,
        shards: Vec<Shard>,
    },
    Gguf {
        path: PathBuf,
        metadata: Metadata,
    },
    /// Made in memory, with the values that the forward pass uses.
    Generated,
}

/// The text model's tensors under their checkpoint names and in checkpoint order, whatever the format.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    config: ModelConfig,
    tensors: IndexMap<String, (TensorSpec, Matrix)>,
    prefix: &'static str,
    set_aside: usize,
    origin: Arc<Origin>,
}

impl Checkpoint {
    /// Opens a GGUF file.
    pub fn open_gguf(path: &Path) -> Result<Self, ModelError> {
        let mut gguf = Gguf::open(path)?;
        if gguf
            .metadata
            .optional::<usize>("split.count")
            .is_ok_and(|count| count > Some(1))
        {
            let reason =
                "this is one part of a split file; join the parts with `llama-gguf-split --merge`";
            return Err(FormatError::invalid(path, reason).into());
        }
        let config =
            ModelConfig::from_gguf(&gguf).map_err(|reason| FormatError::invalid(path, reason))?;
        qwen3_5::unfuse(&mut gguf, &config);
        let Gguf {
            metadata,
            mut tensors,
        } = gguf;
        tensors.shift_remove(ROPE_DIVISORS);
        let blocks: usize = metadata
            .get(&format!("{}.block_count", config.architecture.gguf_name()))
            .unwrap_or(0);
        let is_prediction_head = |name: &str| {
            let block = name
                .strip_prefix("blk.")
                .and_then(|rest| rest.split('.').next()?.parse().ok());
            block.is_some_and(|block| (config.layers.len()..blocks).contains(&block))
        };
        let locate = |spec: &TensorSpec| (spec.gguf_name.clone(), spec.gguf_shape());
        let (found, set_aside) =
            match_plan(path, config.plan(), tensors, locate, is_prediction_head)?;
        let views = found.into_iter().map(|(spec, tensor)| {
            let [rows, columns] = [&spec.gguf_rows, &spec.gguf_columns]
                .map(|order| order.as_ref().map(Reorder::inverse));
            (spec, Matrix::reordered(tensor, rows, columns))
        });
        Ok(Self {
            set_aside,
            ..Self::new(
                config,
                views,
                Origin::Gguf {
                    path: path.into(),
                    metadata,
                },
            )
        })
    }

    pub(crate) fn new(
        config: ModelConfig,
        tensors: impl IntoIterator<Item = (TensorSpec, Matrix)>,
        origin: Origin,
    ) -> Self {
        let tensors = tensors
            .into_iter()
            .map(|(spec, matrix)| (spec.name.clone(), (spec, matrix)))
            .collect();
        Self {
            prefix: config.architecture.prefix(),
            config,
            tensors,
            set_aside: 0,
            origin: origin.into(),
        }
    }

    /// The model's sizes.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Where the tensors came from.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The files that hold the weights.
    pub fn files(&self) -> Vec<PathBuf> {
        match self.origin() {
            Origin::Folder { path, shards, .. } => shards
                .iter()
                .map(|shard| path.join(&shard.file_name))
                .collect(),
            Origin::Gguf { path, .. } => vec![path.clone()],
            Origin::Generated => Vec::new(),
        }
    }

    /// What precedes the text model's tensor names in safetensors files.
    pub fn prefix(&self) -> &'static str {
        self.prefix
    }

    /// How many vision and multi-token-prediction tensors the text model leaves unused.
    pub fn set_aside(&self) -> usize {
        self.set_aside
    }

    /// Each tensor of the text model. Read those that are not matrices through [`values`](Self::values).
    pub fn tensors(&self) -> impl Iterator<Item = (&TensorSpec, &Matrix)> {
        self.tensors.values().map(|(spec, matrix)| (spec, matrix))
    }

    /// Puts other values, of the same shape, in the place of a matrix.
    pub fn replace(&mut self, name: &str, matrix: Matrix) {
        assert_eq!(matrix.dims(), self.matrix(name).dims());
        self.tensors[name].1 = matrix;
    }

    /// One tensor of the text model.
    pub fn tensor(&self, name: &str) -> (&TensorSpec, &Matrix) {
        let (spec, matrix) = &self.tensors[name];
        (spec, matrix)
    }

    pub(crate) fn matrix(&self, name: &str) -> &Matrix {
        &self.tensors[name].1
    }

    /// The shape of the weight of a module, by the module's name in a safetensors file.
    pub(crate) fn module_shape(&self, module: &str) -> Option<Vec<usize>> {
        let name = format!("{module}.weight");
        match (text_name(&name), self.origin()) {
            _ if name == HEAD => Some(self.tensors[EMBEDDING].0.shape.clone()),
            (Some(name), _) => Some(
                self.tensors
                    .get(name)
                    .filter(|_| name.starts_with("layers."))?
                    .0
                    .shape
                    .clone(),
            ),
            (None, Origin::Folder { shards, .. }) if folder::is_set_aside(&name) => shards
                .iter()
                .find_map(|shard| shard.tensors.get(&name))
                .map(|matrix| matrix.stored().shape().to_vec()),
            _ => None,
        }
    }

    /// A tensor's values as the forward pass uses them, and as GGUF stores them.
    pub fn values(&self, name: &str) -> Vec<f32> {
        let (spec, matrix) = &self.tensors[name];
        let convert = |value: f32| match (self.origin(), spec.conversion) {
            (Origin::Folder { .. }, Conversion::PlusOne) => value + 1.0,
            (Origin::Folder { .. }, Conversion::NegativeExp) => -value.exp(),
            _ => value,
        };
        matrix.to_f32().into_iter().map(convert).collect()
    }
}

type Matched = Vec<(TensorSpec, StoredTensor)>;

/// Pairs each planned tensor with a stored one, and counts those set aside. All faults are reported at once.
fn match_plan(
    path: &Path,
    plan: Vec<TensorSpec>,
    mut stored: IndexMap<String, StoredTensor>,
    locate: impl Fn(&TensorSpec) -> (String, Vec<usize>),
    is_set_aside: impl Fn(&str) -> bool,
) -> Result<(Matched, usize), ModelError> {
    let (mut matched, mut faults) = (Vec::new(), Vec::new());
    for spec in plan {
        let (name, expected) = locate(&spec);
        match stored.swap_remove(&name) {
            Some(tensor) if tensor.shape() == expected => matched.push((spec, tensor)),
            Some(tensor) => faults.push(TensorFault::WrongShape {
                name,
                expected,
                found: tensor.shape().into(),
            }),
            None => faults.push(TensorFault::Missing(name)),
        }
    }
    let (set_aside, mut unknown): (Vec<_>, Vec<_>) =
        stored.into_keys().partition(|name| is_set_aside(name));
    unknown.sort();
    faults.extend(unknown.into_iter().map(TensorFault::Unknown));
    match faults.is_empty() {
        true => Ok((matched, set_aside.len())),
        false => Err(ModelError::Tensors {
            path: path.into(),
            expected: "the model's config",
            faults,
        }),
    }
}
