//! [`Checkpoint`], and access to its tensors.

use std::path::PathBuf;
use std::sync::Arc;

use fulmen_formats::{MappedFiles, Matrix};

use super::names::{is_unused_by_text_model, text_name};
use super::origin::CheckpointOrigin;
use super::shard::Shard;
use crate::config::ModelConfig;
use crate::tensor_spec::{EMBEDDING, HEAD, TensorSpec};
use crate::tensor_store::TensorStore;

/// The text model's tensors. Whatever the file format, they have the names and the order of rows
/// and columns that they have in transformers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(super) config: ModelConfig,
    pub(super) tensors: TensorStore,
    pub(super) prefix: &'static str,
    pub(super) unused_tensor_count: usize,
    pub(super) origin: Arc<CheckpointOrigin>,
}

impl Checkpoint {
    pub(crate) fn new(
        config: ModelConfig,
        tensors: Vec<(TensorSpec, Matrix)>,
        origin: CheckpointOrigin,
    ) -> Self {
        let needs_conversion = matches!(origin, CheckpointOrigin::Folder { .. });
        Self {
            prefix: config.architecture.prefix(),
            config,
            tensors: TensorStore::new(tensors, needs_conversion),
            unused_tensor_count: 0,
            origin: Arc::new(origin),
        }
    }

    /// The text model's configuration.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Where the tensors came from.
    pub fn origin(&self) -> &CheckpointOrigin {
        &self.origin
    }

    /// The files that hold the weights.
    pub fn files(&self) -> Vec<PathBuf> {
        match self.origin() {
            CheckpointOrigin::Folder { path, shards, .. } => shards
                .iter()
                .map(|shard| path.join(&shard.file_name))
                .collect(),
            CheckpointOrigin::Gguf { files, .. } => files.clone(),
            CheckpointOrigin::Generated => Vec::new(),
        }
    }

    /// The mappings of those files, which can tell whether the files have changed.
    pub fn mapped_files(&self) -> MappedFiles {
        let mut matrices: Vec<&Matrix> = self.tensors().map(|(_, matrix)| matrix).collect();
        if let CheckpointOrigin::Folder { shards, .. } = self.origin() {
            matrices.extend(shards.iter().flat_map(|shard| shard.tensors.values()));
        }
        matrices
            .iter()
            .map(|matrix| matrix.stored().bytes())
            .collect()
    }

    /// What precedes the text model's tensor names in safetensors files.
    pub fn prefix(&self) -> &'static str {
        self.prefix
    }

    /// How many vision and multi-token-prediction tensors the text model leaves unused.
    pub fn unused_tensor_count(&self) -> usize {
        self.unused_tensor_count
    }

    /// Each tensor of the text model, as it is stored. Read those that are not matrices through
    /// [`values`](Self::values), as they may need a conversion.
    pub fn tensors(&self) -> impl Iterator<Item = (&TensorSpec, &Matrix)> {
        self.tensors.iter()
    }

    /// One tensor of the text model, as it is stored.
    pub fn tensor(&self, name: &str) -> (&TensorSpec, &Matrix) {
        (self.tensors.spec(name), self.tensors.matrix(name))
    }

    /// A tensor's values as the forward pass uses them, and as GGUF stores them.
    pub fn values(&self, name: &str) -> Vec<f32> {
        self.tensors.values(name)
    }

    /// Replaces a matrix with another of the same shape.
    pub fn replace(&mut self, name: &str, matrix: Matrix) {
        self.tensors.replace(name, matrix);
    }

    pub(crate) fn store(&self) -> &TensorStore {
        &self.tensors
    }

    /// The shape of a module's weight, if an adapter may change that module: the head, a module in
    /// a decoder layer, or one outside the text model. `module` is its name in a safetensors file.
    pub(crate) fn module_shape(&self, module: &str) -> Option<&[usize]> {
        let name = format!("{module}.weight");
        if name == HEAD {
            // A tied head has no tensor of its own.
            return Some(self.tensors.spec(EMBEDDING).shape.as_slice());
        }
        if let Some(name) = text_name(&name) {
            let is_in_a_layer = name.starts_with("layers.") && self.tensors.contains(name);
            return is_in_a_layer.then(|| self.tensors.spec(name).shape.as_slice());
        }
        if let CheckpointOrigin::Folder { shards, .. } = self.origin()
            && is_unused_by_text_model(&name)
        {
            return Some(Shard::find_tensor(shards, &name)?.stored().shape());
        }
        None
    }
}
