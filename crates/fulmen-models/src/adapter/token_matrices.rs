//! The whole embedding and head that an adapter may hold, in place of its base model's.
//!
//! PEFT loads such a matrix in one of two ways. A module in `modules_to_save` is first copied, and
//! only the copy gets the stored values. Any other matrix *overwrites* the base model's weight, so
//! on a model that ties its head, it replaces both the embedding and the head.

use fulmen_formats::{Matrix, StoredTensor};
use indexmap::IndexMap;
use rayon::prelude::*;

use super::config::AdapterConfig;
use super::error::AdapterError;
use super::names::{BASE_LAYER_SUFFIX, EMBEDDING_MODULE, HEAD_MODULE, WEIGHT_SUFFIX, tensor_key};
use crate::checkpoint::{Checkpoint, CheckpointOrigin};
use crate::error::{TensorFault, check_shape};
use crate::tensor_spec::{EMBEDDING, HEAD};

/// The weight from which a module in `modules_to_save` was copied.
const ORIGINAL_SUFFIX: &str = ".original_module.weight";
/// A second name under which PEFT may save such a module's copy. It never loads this one.
const DUPLICATE_SUFFIX: &str = ".modules_to_save.weight";

/// An adapter's embedding and head. Each is `None` where it is the base model's.
#[derive(Clone, Debug)]
pub(super) struct TokenMatrices {
    pub embedding: Option<Matrix>,
    pub head: Option<Matrix>,
    /// Whether the base model's config ties its head, even if a head is stored.
    pub base_is_tied: bool,
    /// Whether `modules_to_save` has made the head and the embedding two matrices.
    pub are_separated: bool,
}

/// Takes whole matrices out of an adapter's tensors.
pub(super) struct MatrixReader<'a> {
    /// The tensors that have not been read yet.
    pub unread: &'a mut IndexMap<String, StoredTensor>,
    pub base: &'a Checkpoint,
    pub faults: &'a mut Vec<TensorFault>,
}

/// What is stored for the embedding or for the head.
struct StoredModule {
    /// The values that overwrite the base model's weight.
    overwriting: Option<Matrix>,
    /// The values of the module's copy, if it is in `modules_to_save`.
    copy: Option<Matrix>,
}

impl TokenMatrices {
    /// Those of an adapter that replaces neither matrix.
    pub fn unchanged(base: &Checkpoint) -> Self {
        let base_is_tied = match base.origin() {
            CheckpointOrigin::Folder { config, .. } => config.declares_tied_head,
            _ => base.config().tie_word_embeddings,
        };
        Self {
            embedding: None,
            head: None,
            base_is_tied,
            are_separated: false,
        }
    }

    /// Resolves the stored matrices as PEFT does. `prefix` is the text model's prefix in the
    /// adapter's file.
    pub fn read(
        mut reader: MatrixReader,
        config: &AdapterConfig,
        prefix: &str,
        head_has_lora: bool,
    ) -> Result<Self, AdapterError> {
        let base = reader.base;
        let mut matrices = Self::unchanged(base);
        // PEFT would drop the head's branch in the first case, and share it with the embedding in
        // the second.
        if head_has_lora && config.copies_head {
            let key = "lm_head in modules_to_save";
            return Err(AdapterError::ConflictOnHead { key });
        }
        if head_has_lora && config.ensure_weight_tying && matrices.base_is_tied {
            let key = "ensure_weight_tying";
            return Err(AdapterError::ConflictOnHead { key });
        }
        let has_copy = config.copies_embedding || config.copies_head;
        let ties_copies = has_copy && config.ensure_weight_tying && matrices.base_is_tied;

        let embedding = reader.take_module(
            &format!("{prefix}{EMBEDDING_MODULE}"),
            config.copies_embedding || ties_copies,
            WEIGHT_SUFFIX,
        )?;
        let head_suffix = if head_has_lora {
            BASE_LAYER_SUFFIX
        } else {
            WEIGHT_SUFFIX
        };
        let head =
            reader.take_module(HEAD_MODULE, config.copies_head || ties_copies, head_suffix)?;

        let (_, base_embedding) = base.tensor(EMBEDDING);
        let base_head = if base.config().tie_word_embeddings {
            base_embedding
        } else {
            base.tensor(HEAD).1
        };
        // PEFT loads the head last, so it wins where both modules share a weight. transformers
        // shares none if the checkpoint stores a head that differs from its embedding.
        let shared = head.overwriting.clone().or(embedding.overwriting.clone());
        let overwrites_both = shared.is_some()
            && matrices.base_is_tied
            && (base.config().tie_word_embeddings || is_copy_of(base_head, base_embedding));
        if ties_copies {
            matrices.embedding = head.copy.clone();
            matrices.head = head.copy;
        } else if overwrites_both {
            matrices.embedding = embedding.copy.or(shared.clone());
            matrices.head = head.copy.or(shared);
        } else {
            matrices.embedding = embedding.copy.or(embedding.overwriting);
            matrices.head = head.copy.or(head.overwriting);
        }
        matrices.are_separated = has_copy && !ties_copies;

        // Most saved matrices are unchanged. The base model's own can be shared between adapters,
        // and need not be quantized again in an export.
        matrices
            .embedding
            .take_if(|saved| is_copy_of(saved, base_embedding));
        matrices.head.take_if(|saved| is_copy_of(saved, base_head));
        Ok(matrices)
    }
}

impl MatrixReader<'_> {
    /// `suffix` is that of the module's weight, unless the module `is_copied`.
    fn take_module(
        &mut self,
        module: &str,
        is_copied: bool,
        suffix: &str,
    ) -> Result<StoredModule, AdapterError> {
        if !is_copied {
            return Ok(StoredModule {
                overwriting: self.take(tensor_key(module, suffix))?,
                copy: None,
            });
        }
        let copy_key = tensor_key(module, WEIGHT_SUFFIX);
        if !self.unread.contains_key(&copy_key) {
            self.faults.push(TensorFault::Missing(copy_key.clone()));
        }
        self.take(tensor_key(module, DUPLICATE_SUFFIX))?;
        Ok(StoredModule {
            copy: self.take(copy_key)?,
            overwriting: self.take(tensor_key(module, ORIGINAL_SUFFIX))?,
        })
    }

    fn take(&mut self, key: String) -> Result<Option<Matrix>, AdapterError> {
        let Some(tensor) = self.unread.shift_remove(&key) else {
            return Ok(None);
        };
        let config = self.base.config();
        if let &[tokens, width] = tensor.shape()
            && width == config.hidden_size
            && tokens != config.vocab_size
        {
            return Err(AdapterError::ResizedVocabulary {
                tensor: key,
                expected: config.vocab_size,
                found: tokens,
            });
        }
        let shape = [config.vocab_size, config.hidden_size];
        if let Err(fault) = check_shape(&key, &shape, Some(tensor.shape())) {
            self.faults.push(fault);
            return Ok(None);
        }
        Ok(Some(Matrix::from(tensor)))
    }
}

/// Whether `saved` has the values of `base`. A quantized matrix can only be saved in a float type,
/// so its values are first rounded to that of `saved`.
fn is_copy_of(saved: &Matrix, base: &Matrix) -> bool {
    let encoding = saved.stored().encoding();
    let base_encoding = base.stored().encoding();
    if encoding == base_encoding && encoding.is_unquantized() {
        return saved.stored().bytes()[..] == base.stored().bytes()[..];
    }
    let [rows, columns] = saved.dims();
    (0..rows).into_par_iter().all(|row| {
        let mut saved_row = vec![0.0; columns];
        let mut base_row = vec![0.0; columns];
        saved.read(row, 0, &mut saved_row);
        base.read(row, 0, &mut base_row);
        if encoding.is_unquantized() && !base_encoding.is_unquantized() {
            encoding.decode(&encoding.encode(&base_row), 0, &mut base_row);
        }
        saved_row == base_row
    })
}
