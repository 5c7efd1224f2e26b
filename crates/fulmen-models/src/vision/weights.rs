//! A tower's weights, mapped and checked, in the layout of an `mmproj` file whatever their format.

use std::path::{Path, PathBuf};

use fulmen_formats::gguf::Gguf;
use fulmen_formats::{Encoding, FormatError, Matrix, StoredTensor};
use indexmap::IndexMap;

use super::VisionConfig;
use super::plan::{PATCHES, SECOND_FRAME};
use crate::error::TensorFault;
use crate::{Adapter, Architecture, Checkpoint, ModelConfig, ModelError, Origin, Recode, Storage};

/// A vision tower with its projector.
#[derive(Clone, Debug)]
pub struct VisionWeights {
    /// Its sizes.
    pub config: VisionConfig,
    /// Its `mmproj` file, unless it is part of a checkpoint.
    pub file: Option<PathBuf>,
    /// The model that such a file names.
    pub name: Option<String>,
    /// Whether an adapter has been merged into it.
    pub is_adapted: bool,
    tensors: IndexMap<String, Matrix>,
}

fn fault(name: &str, expected: &[usize], found: Option<&Matrix>) -> Option<TensorFault> {
    match found.map(|matrix| matrix.stored().shape()) {
        None => Some(TensorFault::Missing(name.into())),
        Some(found) => (found != expected).then(|| TensorFault::WrongShape {
            name: name.into(),
            expected: expected.into(),
            found: found.into(),
        }),
    }
}

fn refuse(path: &Path, faults: Vec<TensorFault>) -> Result<(), ModelError> {
    if faults.is_empty() {
        Ok(())
    } else {
        Err(ModelError::Tensors {
            path: path.into(),
            expected: "its vision tower",
            faults,
        })
    }
}

impl VisionWeights {
    /// The size of all its tensors.
    pub fn byte_len(&self) -> usize {
        self.tensors.values().map(Matrix::byte_len).sum()
    }

    /// The tower of a checkpoint folder, if it has one, with the adapter's changes to it.
    pub fn of_checkpoint(
        checkpoint: &Checkpoint,
        adapter: Option<&Adapter>,
    ) -> Result<Option<Self>, ModelError> {
        let Origin::Folder {
            path,
            config,
            shards,
        } = checkpoint.origin()
        else {
            return Ok(None);
        };
        let invalid = |reason: String| FormatError::invalid(path, reason);
        let Some(config) = VisionConfig::of_folder(config) else {
            return Ok(None);
        };
        let config = config
            .and_then(|config| config.with_processor(path))
            .map_err(invalid)?;
        let (plan, find) = (config.plan(), |name: &str| {
            shards.iter().find_map(|shard| shard.tensors.get(name))
        });
        if plan.iter().all(|spec| find(&spec.name).is_none()) {
            return Ok(None);
        }
        refuse(
            path,
            plan.iter()
                .filter_map(|spec| fault(&spec.name, &spec.shape, find(&spec.name)))
                .collect(),
        )?;

        let (mut tensors, mut is_adapted) = (IndexMap::new(), false);
        for spec in &plan {
            let mut matrix = find(&spec.name).expect("none is missing").clone();
            if adapter.is_some_and(|adapter| adapter.changes(&spec.name)) {
                let storage = Storage::Plain(Encoding::F32);
                let merging = Recode {
                    name: &spec.name,
                    source: matrix,
                    adapter,
                    storage,
                    gguf: None,
                    importance: None,
                };
                (matrix, is_adapted) = (
                    merging
                        .to_matrix()
                        .map_err(|error| invalid(error.to_string()))?,
                    true,
                );
            }
            match spec.gguf_name.as_str() {
                PATCHES => tensors.extend(patch_kernels(&config, &matrix)),
                name => _ = tensors.insert(name.into(), matrix),
            }
        }
        Ok(Some(Self {
            config,
            file: None,
            name: None,
            is_adapted,
            tensors,
        }))
    }

    /// Opens an `mmproj` file for this text model. An audio tower in it is left aside.
    pub fn open_mmproj(path: &Path, model: &ModelConfig) -> Result<Self, ModelError> {
        let gguf = Gguf::open(path)?;
        let config = VisionConfig::from_gguf(&gguf, model.architecture, model.hidden_size)
            .map_err(|reason| FormatError::invalid(path, reason))?;
        let mut stored = IndexMap::<_, Matrix>::from_iter(
            gguf.tensors
                .into_iter()
                .map(|(name, tensor)| (name, tensor.into())),
        );
        let (mut tensors, mut faults) = (IndexMap::new(), Vec::new());
        for (name, shape) in config.gguf_plan() {
            faults.extend(fault(&name, &shape, stored.get(&name)));
            tensors.extend(stored.swap_remove_entry(&name));
        }
        faults.extend(
            stored
                .into_keys()
                .filter(|name| name.starts_with("v."))
                .map(TensorFault::Unknown),
        );
        refuse(path, faults)?;
        let name = gguf.metadata.get("general.name").ok();
        Ok(Self {
            config,
            file: Some(path.into()),
            name,
            is_adapted: false,
            tensors,
        })
    }

    /// A tensor of [`VisionConfig::gguf_plan`].
    pub fn matrix(&self, name: &str) -> &Matrix {
        &self.tensors[name]
    }
}

/// Qwen3.5 stores a kernel as `[colours, frames, y, x]`, and Gemma 4 as `[y, x, colours]`.
fn patch_kernels(config: &VisionConfig, stored: &Matrix) -> Vec<(String, Matrix)> {
    let (values, area, length) = (stored.to_f32(), config.patch.pow(2), stored.dims()[1]);
    let kernel = |name: &str, source: &dyn Fn(usize, usize) -> usize| {
        let rows = values
            .chunks(length)
            .flat_map(|row| (0..3 * area).map(move |at| row[source(at / area, at % area)]));
        let shape = vec![config.width, 3, config.patch, config.patch];
        (
            name.to_owned(),
            StoredTensor::encode(Encoding::F32, shape, &Vec::from_iter(rows)).into(),
        )
    };
    match config.architecture {
        Architecture::Gemma4 => vec![kernel(PATCHES, &|colour, pixel| 3 * pixel + colour)],
        _ => Vec::from_iter((0..).zip([PATCHES, SECOND_FRAME]).map(|(frame, name)| {
            kernel(name, &|colour, pixel| (2 * colour + frame) * area + pixel)
        })),
    }
}
