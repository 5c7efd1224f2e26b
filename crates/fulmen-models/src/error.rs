//! The errors of loading a model's weights.

use std::path::{Path, PathBuf};

use fulmen_formats::FormatError;

/// An error lists this many faults and counts the rest, as a wrong file can have hundreds.
const MAX_FAULTS_SHOWN: usize = 8;

/// Why a model cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// A file cannot be read, or its content is invalid.
    #[error("{0}")]
    File(#[from] FormatError),
    /// The stored tensors are not the ones that the config implies.
    #[error(
        "the tensors in {} do not fit {expected}; check that the files belong together:{}",
        path.display(),
        list_faults(faults)
    )]
    Tensors {
        /// The file or folder that holds the tensors.
        path: PathBuf,
        /// What the tensors were checked against, in words.
        expected: &'static str,
        /// Every fault that was found.
        faults: Vec<TensorFault>,
    },
}

/// Why the files that hold a model's weights are refused. Each message follows the name of the file
/// or folder.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WeightFilesError {
    #[error(
        "there is no {single_file} or {index_file}; Fulmen reads safetensors and GGUF weights only"
    )]
    NoWeights {
        single_file: &'static str,
        index_file: &'static str,
    },
    /// The index names a safetensors file by a path, which could lead outside the folder.
    #[error("{name:?} is not a file beside the index")]
    ShardOutsideFolder { name: String },
    #[error(
        "it holds two sets of weights, {single_file} and shards such as {shard}; move the older \
         set away"
    )]
    TwoSetsOfWeights {
        single_file: &'static str,
        shard: String,
    },
    #[error("tensor {name} is in two of the files")]
    TensorInTwoShards { name: String },
}

/// What is wrong with one tensor.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum TensorFault {
    #[error("{0} is missing")]
    Missing(String),
    /// The tensor is stored, but the config does not call for it.
    #[error("{0} is unknown")]
    Unknown(String),
    /// An adapter has a LoRA branch for a module that its config does not adapt.
    #[error("{0} is left out by target_modules, exclude_modules or layers_to_transform")]
    Untargeted(String),
    #[error("{name} is {found:?}, but should be {expected:?}")]
    WrongShape {
        name: String,
        expected: Vec<usize>,
        found: Vec<usize>,
    },
}

/// Checks that the tensor `name` has the `expected` shape. `found` is `None` if it is not stored.
pub(crate) fn check_shape(
    name: &str,
    expected: &[usize],
    found: Option<&[usize]>,
) -> Result<(), TensorFault> {
    match found {
        None => Err(TensorFault::Missing(name.into())),
        Some(found) if found == expected => Ok(()),
        Some(found) => Err(TensorFault::WrongShape {
            name: name.into(),
            expected: expected.into(),
            found: found.into(),
        }),
    }
}

/// Reports all of `faults` in one error, if there are any.
pub(crate) fn require_no_faults(
    path: &Path,
    expected: &'static str,
    faults: Vec<TensorFault>,
) -> Result<(), ModelError> {
    if faults.is_empty() {
        return Ok(());
    }
    Err(ModelError::Tensors {
        path: path.into(),
        expected,
        faults,
    })
}

fn list_faults(faults: &[TensorFault]) -> String {
    let mut text = String::new();
    for fault in faults.iter().take(MAX_FAULTS_SHOWN) {
        text += &format!("\n  {fault}");
    }
    if faults.len() > MAX_FAULTS_SHOWN {
        text += &format!("\n  and {} more", faults.len() - MAX_FAULTS_SHOWN);
    }
    text
}
