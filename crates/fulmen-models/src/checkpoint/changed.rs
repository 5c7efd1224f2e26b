//! A checkpoint after training, which can be written as the folder that it came from.

use fulmen_formats::{Encoding, Matrix, StoredTensor};
use serde_json::Value;

use super::{Checkpoint, Origin, Shard};
use crate::plan::{Conversion, EMBEDDING, HEAD};

impl Checkpoint {
    /// Gives a tied head a tensor of its own, which starts as the embedding.
    pub fn untie_head(&mut self) {
        if !std::mem::take(&mut self.config.tie_word_embeddings) {
            return;
        }
        let (spec, matrix) = (
            self.config.plan().pop().expect("the head is last"),
            self.matrix(EMBEDDING).clone(),
        );
        let embedding = format!("{}{EMBEDDING}", self.prefix);
        self.edit_folder(|config, shards| {
            for keys in ["/text_config", ""] {
                config
                    .pointer_mut(keys)
                    .into_iter()
                    .for_each(|keys| keys["tie_word_embeddings"] = false.into());
            }
            for shard in shards
                .iter_mut()
                .filter(|shard| shard.tensors.contains_key(&embedding))
            {
                shard.tensors.insert(HEAD.into(), matrix.clone());
            }
        });
        self.tensors.insert(HEAD.into(), (spec, matrix));
    }

    /// With other values for some of a folder's tensors, as [`Loader::parameter`](crate::blocks::Loader::parameter) had them.
    pub(crate) fn with_trained(&self, trained: impl Iterator<Item = (String, Vec<f32>)>) -> Self {
        let (mut changed, mut stored) = (self.clone(), Vec::new());
        for (name, mut values) in trained {
            let spec = self.tensor(&name).0;
            if spec.conversion == Conversion::PlusOne {
                values.iter_mut().for_each(|value| *value -= 1.0);
            }
            // Half precision would round most of a small change away.
            let matrix = Matrix::from(StoredTensor::encode(
                Encoding::F32,
                spec.shape.clone(),
                &values,
            ));
            changed.replace(&name, matrix.clone());
            stored.push((spec.full_name(self.prefix), matrix));
        }
        changed.edit_folder(|_, shards| {
            for (name, matrix) in stored {
                shards
                    .iter_mut()
                    .filter_map(|shard| shard.tensors.get_mut(&name))
                    .for_each(|old| *old = matrix.clone());
            }
        });
        changed
    }

    fn edit_folder(&mut self, edit: impl FnOnce(&mut Value, &mut [Shard])) {
        if let Origin::Folder {
            path,
            config,
            shards,
        } = self.origin()
        {
            let (path, mut config, mut shards) = (path.clone(), config.clone(), shards.clone());
            edit(&mut config.json, &mut shards);
            self.origin = Origin::Folder {
                path,
                config,
                shards,
            }
            .into();
        }
    }
}
