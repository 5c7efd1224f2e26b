//! The changes that training and adapters make to a checkpoint.
//!
//! Each change also goes into the origin's config and shards, in memory, so that the result can be
//! written as a folder with the original layout.
//!
//! The *origin* is the folder or file that the checkpoint was read from, and a *shard* is one of a
//! folder's safetensors files.

use std::sync::Arc;

use fulmen_formats::{Encoding, Matrix, StoredTensor};

use super::folder_config::FolderConfig;
use super::origin::CheckpointOrigin;
use super::shard::Shard;
use super::weights::Checkpoint;
use crate::tensor_spec::{Conversion, EMBEDDING, HEAD};

impl Checkpoint {
    /// Gives a tied head a tensor of its own, which starts as a copy of the embedding.
    pub fn untie_head(&mut self) {
        if !self.config.tie_word_embeddings {
            return;
        }
        self.config.tie_word_embeddings = false;
        let head_spec = self
            .config
            .plan()
            .pop()
            .expect("the head is last in the plan");
        let embedding = self.tensors.matrix(EMBEDDING).clone();
        let embedding_name = format!("{}{EMBEDDING}", self.prefix);
        self.edit_folder(|config, shards| {
            config.untie_head();
            for shard in shards {
                if shard.tensors.contains_key(&embedding_name) {
                    shard.tensors.insert(HEAD.into(), embedding.clone());
                }
            }
        });
        self.tensors.insert(head_spec, embedding);
    }

    /// Replaces a matrix as [`replace`](Self::replace) does, and in the origin's shards too.
    pub(crate) fn replace_for_export(&mut self, name: &str, matrix: &Matrix) {
        self.replace(name, matrix.clone());
        let full_name = self.tensors.spec(name).full_name(self.prefix);
        self.edit_folder(|_, shards| {
            for shard in shards {
                if let Some(stored) = shard.tensors.get_mut(&full_name) {
                    *stored = matrix.clone();
                }
            }
        });
    }

    /// A copy of a folder's checkpoint, with new values for the named tensors.
    ///
    /// The values are those of the trained parameters. A gain that the checkpoint stores as an
    /// offset from one is trained as the whole gain, so 1 is subtracted again here. `A_log` is
    /// trained as it is stored, and needs no change.
    pub(crate) fn with_trained_values(
        &self,
        trained: impl Iterator<Item = (String, Vec<f32>)>,
    ) -> Self {
        let mut checkpoint = self.clone();
        let mut by_full_name = Vec::new();
        for (name, mut values) in trained {
            let spec = self.tensors.spec(&name);
            if spec.conversion == Conversion::PlusOne {
                for value in &mut values {
                    *value -= 1.0;
                }
            }
            // Half precision would round most of a small change away.
            let tensor = StoredTensor::encode(Encoding::F32, spec.shape.clone(), &values);
            let matrix = Matrix::from(tensor);
            checkpoint.replace(&name, matrix.clone());
            by_full_name.push((spec.full_name(self.prefix), matrix));
        }
        checkpoint.edit_folder(|_, shards| {
            for (name, matrix) in by_full_name {
                for shard in shards.iter_mut() {
                    if let Some(stored) = shard.tensors.get_mut(&name) {
                        *stored = matrix.clone();
                    }
                }
            }
        });
        checkpoint
    }

    /// Edits the origin's `config.json` and shards, if the origin is a folder.
    fn edit_folder(&mut self, edit: impl FnOnce(&mut FolderConfig, &mut [Shard])) {
        let CheckpointOrigin::Folder {
            path,
            config,
            shards,
        } = self.origin()
        else {
            return;
        };
        // Clones of this checkpoint share the origin, so the edit is made on a copy.
        let path = path.clone();
        let mut config = config.clone();
        let mut shards = shards.clone();
        edit(&mut config, &mut shards);
        self.origin = Arc::new(CheckpointOrigin::Folder {
            path,
            config,
            shards,
        });
    }
}
