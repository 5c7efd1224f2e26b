//! A tower's weights, memory-mapped and checked. Whatever their format, they get the names and the
//! layout of an `mmproj` file.
//!
//! An `mmproj` file is the separate GGUF file in which llama.cpp keeps a model's vision tower (its
//! image encoder).

use std::io;
use std::path::{Path, PathBuf};

use fulmen_formats::gguf::Gguf;
use fulmen_formats::{Encoding, FormatError, MappedFiles, Matrix, StoredTensor};
use indexmap::IndexMap;

use super::config::{CHANNELS, VisionConfig};
use super::plan::{PATCH_KERNEL, QWEN_FRAMES};
use crate::adapter::Adapter;
use crate::checkpoint::{Checkpoint, CheckpointOrigin, Shard, is_in_vision_tower};
use crate::config::ModelConfig;
use crate::error::{ModelError, TensorFault, check_shape, require_no_faults};
use crate::family::VisionTowerKind;
use crate::precision::MatrixStorage;
use crate::recode::Recode;

/// Completes the error message "the tensors in FILE do not fit ...".
const CHECKED_AGAINST: &str = "its vision tower";

/// The weights of a vision tower and its projector.
#[derive(Clone, Debug)]
pub struct VisionWeights {
    /// The tower's configuration.
    pub config: VisionConfig,
    /// The `mmproj` file, or `None` if the tower is part of a checkpoint folder.
    pub file: Option<PathBuf>,
    /// The model's name, if the `mmproj` file gives one.
    pub name: Option<String>,
    /// Whether an adapter has been merged into the weights.
    pub is_adapted: bool,
    tensors: IndexMap<String, Matrix>,
    /// The tensors that an adapter has changed, as the checkpoint stores them.
    unmerged: IndexMap<String, UnmergedTensor>,
}

#[derive(Clone, Debug)]
struct UnmergedTensor {
    /// The name in the checkpoint, by which the adapter knows the tensor.
    name: String,
    matrix: Matrix,
}

impl VisionWeights {
    /// The size of all the tensors, in bytes.
    pub fn byte_len(&self) -> usize {
        self.tensors.values().map(Matrix::byte_len).sum()
    }

    /// The mapped files that hold the tensors.
    pub fn mapped_files(&self) -> MappedFiles {
        self.tensors
            .values()
            .map(|matrix| matrix.stored().bytes())
            .collect()
    }

    /// The tower of a checkpoint folder, if it has one, with the adapter's changes merged in.
    pub fn of_checkpoint(
        checkpoint: &Checkpoint,
        adapter: Option<&Adapter>,
    ) -> Result<Option<Self>, ModelError> {
        let CheckpointOrigin::Folder {
            path,
            config,
            shards,
        } = checkpoint.origin()
        else {
            return Ok(None);
        };
        let Some(config) = VisionConfig::of_folder(config) else {
            return Ok(None);
        };
        let config = config
            .and_then(|config| config.with_processor(path))
            .map_err(|error| FormatError::invalid(path, error))?;

        // A checkpoint that was saved without its tower may still have the tower's config.
        let plan = config.plan();
        if plan
            .iter()
            .all(|spec| Shard::find_tensor(shards, &spec.name).is_none())
        {
            return Ok(None);
        }
        let mut faults = Vec::new();
        for spec in &plan {
            let found =
                Shard::find_tensor(shards, &spec.name).map(|matrix| matrix.stored().shape());
            if let Err(fault) = check_shape(&spec.name, &spec.shape, found) {
                faults.push(fault);
            }
        }
        for name in shards.iter().flat_map(|shard| shard.tensors.keys()) {
            if is_in_vision_tower(name) && plan.iter().all(|spec| spec.name != *name) {
                faults.push(TensorFault::Unknown(name.clone()));
            }
        }
        require_no_faults(path, CHECKED_AGAINST, faults)?;

        let mut tensors = IndexMap::new();
        let mut unmerged = IndexMap::new();
        let mut is_adapted = false;
        for spec in plan {
            let mut matrix = Shard::find_tensor(shards, &spec.name)
                .expect("no tensor is missing")
                .clone();
            if let Some(adapter) = adapter
                && adapter.changes(&spec.name)
            {
                // The patch kernel is reshaped after the merge, and is always stored in `f32`.
                if spec.gguf_name != PATCH_KERNEL {
                    let tensor = UnmergedTensor {
                        name: spec.name.clone(),
                        matrix: matrix.clone(),
                    };
                    unmerged.insert(spec.gguf_name.clone(), tensor);
                }
                matrix = merge_adapter(&spec.name, matrix, adapter)
                    .map_err(|error| FormatError::invalid(path, error))?;
                is_adapted = true;
            }
            if spec.gguf_name == PATCH_KERNEL {
                for (frame, &name) in config.gguf_kernel_names().iter().enumerate() {
                    tensors.insert(name.to_owned(), frame_kernel(&config, &matrix, frame));
                }
            } else {
                tensors.insert(spec.gguf_name, matrix);
            }
        }
        Ok(Some(Self {
            config,
            file: None,
            name: None,
            is_adapted,
            tensors,
            unmerged,
        }))
    }

    /// Opens an `mmproj` file for this text model. An audio tower in the file is ignored.
    pub fn open_mmproj(path: &Path, model: &ModelConfig) -> Result<Self, ModelError> {
        let gguf = Gguf::open(path)?;
        let config = VisionConfig::from_gguf(&gguf, model)
            .map_err(|error| FormatError::invalid(path, error))?;

        let mut stored = gguf.tensors;
        let mut tensors = IndexMap::new();
        let mut faults = Vec::new();
        for (name, shape) in config.gguf_plan() {
            let found = stored.get(&name).map(|tensor| tensor.shape());
            if let Err(fault) = check_shape(&name, &shape, found) {
                faults.push(fault);
            }
            if let Some(tensor) = stored.swap_remove(&name) {
                tensors.insert(name, Matrix::from(tensor));
            }
        }
        for name in stored.into_keys() {
            // `v.` starts the names of the vision tower's tensors.
            if name.starts_with("v.") {
                faults.push(TensorFault::Unknown(name));
            }
        }
        require_no_faults(path, CHECKED_AGAINST, faults)?;
        Ok(Self {
            config,
            file: Some(path.into()),
            name: gguf.metadata.get("general.name").ok(),
            is_adapted: false,
            tensors,
            unmerged: IndexMap::new(),
        })
    }

    /// A tensor, by its name in [`VisionConfig::gguf_plan`].
    pub fn matrix(&self, name: &str) -> &Matrix {
        &self.tensors[name]
    }

    /// Describes the conversion of the tensor `name` to `encoding`. `adapter` is the one that was
    /// merged into this tower, whose update the conversion must keep.
    pub fn recode<'a>(
        &'a self,
        name: &'a str,
        encoding: Encoding,
        adapter: Option<&'a Adapter>,
    ) -> Recode<'a> {
        let mut recode = Recode {
            name,
            source: self.matrix(name).clone(),
            adapter: None,
            storage: MatrixStorage::Plain(encoding),
            gguf: None,
            importance: None,
        };
        if let Some(tensor) = self.unmerged.get(name) {
            recode.name = &tensor.name;
            recode.source = tensor.matrix.clone();
            recode.adapter = adapter;
        }
        recode
    }
}

/// The weight `name` with the adapter's change added, as `f32`.
fn merge_adapter(name: &str, source: Matrix, adapter: &Adapter) -> io::Result<Matrix> {
    let recode = Recode {
        name,
        source,
        adapter: Some(adapter),
        storage: MatrixStorage::Plain(Encoding::F32),
        gguf: None,
        importance: None,
    };
    let (merged, _) = recode.to_matrix()?;
    Ok(merged)
}

/// One frame of a checkpoint's patch kernel, in an `mmproj` file's `[hidden, channels, y, x]`.
fn frame_kernel(config: &VisionConfig, stored: &Matrix, frame: usize) -> Matrix {
    let pixels = config.patch_size.pow(2);
    let [_, row_length] = stored.dims();
    let mut values = Vec::new();
    for row in stored.to_f32().chunks(row_length) {
        for channel in 0..CHANNELS {
            for pixel in 0..pixels {
                let index = match config.kind {
                    // A row is `[channels, frames, y, x]`.
                    VisionTowerKind::Qwen3_5 => (QWEN_FRAMES * channel + frame) * pixels + pixel,
                    // A row is `[y, x, channels]`.
                    VisionTowerKind::Gemma4 => CHANNELS * pixel + channel,
                };
                values.push(row[index]);
            }
        }
    }
    Matrix::from(StoredTensor::encode(
        Encoding::F32,
        config.gguf_kernel_shape(),
        &values,
    ))
}
