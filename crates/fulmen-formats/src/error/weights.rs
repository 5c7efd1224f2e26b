//! What can be wrong with a GGUF file, a safetensors file or an importance matrix.
#![allow(missing_docs)]

use safetensors::{Dtype, SafeTensorError};

use crate::encoding::Encoding;

/// The advice for a file that breaks its format's rules, which no setting can mend.
const GET_AGAIN: &str = "download or convert the model again";

/// Why a GGUF file is refused.
#[derive(Debug, thiserror::Error)]
pub enum GgufError {
    #[error("not a GGUF file; pass a .gguf file or a model's folder")]
    WrongMagic,
    #[error("GGUF version {version} is not supported; convert the model again")]
    UnsupportedVersion { version: u32 },
    #[error(
        "tensor {name} has type {ggml_type}; use a file, such as Q4_K_M, whose types are among {}",
        list_encodings(supported)
    )]
    UnsupportedTensorType {
        name: String,
        ggml_type: String,
        supported: Vec<Encoding>,
    },
    #[error(
        "the header claims {count} {what}, over the limit of {limit}; {}",
        GET_AGAIN
    )]
    OverLimit {
        what: &'static str,
        count: usize,
        limit: usize,
    },
    #[error("the string before byte {end_offset} is not UTF-8; {}", GET_AGAIN)]
    InvalidUtf8 { end_offset: usize },
    #[error(
        "the metadata has nested arrays, which llama.cpp refuses too; {}",
        GET_AGAIN
    )]
    NestedArray,
    #[error("the metadata has the unknown value type {type_id}; {}", GET_AGAIN)]
    UnknownValueType { type_id: u32 },
    #[error("key {key} appears twice; {}", GET_AGAIN)]
    DuplicateKey { key: String },
    #[error("{cause}; {}", GET_AGAIN)]
    Metadata { cause: MetadataKeyError },
    #[error(
        "general.alignment is {alignment}, which is no power of two; {}",
        GET_AGAIN
    )]
    InvalidAlignment { alignment: usize },
    /// A GGUF tensor must have from 1 to 4 dimensions.
    #[error("tensor {name} has {rank} dimensions; {}", GET_AGAIN)]
    InvalidRank { name: String, rank: usize },
    #[error(
        "tensor {name} has the impossible shape {shape:?} in {encoding}; {}",
        GET_AGAIN
    )]
    InvalidShape {
        name: String,
        shape: Vec<usize>,
        encoding: Encoding,
    },
    #[error("tensor {name} is not aligned to {alignment} bytes; {}", GET_AGAIN)]
    MisalignedTensor { name: String, alignment: usize },
    #[error("tensor {first} overlaps tensor {second}; {}", GET_AGAIN)]
    OverlappingTensors { first: String, second: String },
    #[error("tensor {name} appears twice; {}", GET_AGAIN)]
    DuplicateTensor { name: String },
    #[error("this is a later part of a split model; name the first part, {first}")]
    NotFirstPart { first: String },
    #[error(
        "this is part {number} of a model in {count} parts, which are found by their names; end \
         its name with -{number:05}-of-{count:05}.gguf, and name the other parts alike"
    )]
    MisnamedPart { number: usize, count: usize },
    #[error("part {number} of the model's {count} is missing; put all parts into one folder")]
    MissingPart { number: usize, count: usize },
    #[error(
        "its keys say that it is not part {number} of this model's {count}; {}",
        GET_AGAIN
    )]
    ForeignPart { number: usize, count: usize },
    #[error("tensor {name} is in an earlier part too; {}", GET_AGAIN)]
    TensorInTwoParts { name: String },
    #[error(
        "the model's parts hold {found} tensors, but should hold {expected}; {}",
        GET_AGAIN
    )]
    PartsDoNotAddUp { found: usize, expected: usize },
}

fn list_encodings(encodings: &[Encoding]) -> String {
    let names: Vec<String> = encodings.iter().map(Encoding::to_string).collect();
    names.join(", ")
}

/// Why a key of a GGUF file's metadata could not be read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum MetadataKeyError {
    #[error("key {key} is missing")]
    Missing { key: String },
    #[error("key {key} must be {expected}")]
    WrongType { key: String, expected: &'static str },
}

/// Why a safetensors file is refused.
#[derive(Debug, thiserror::Error)]
pub enum SafetensorsFileError {
    #[error("this is a Git LFS pointer, not the weights; run `git lfs pull`")]
    GitLfsPointer,
    #[error("not a valid safetensors file: {cause}; {}", GET_AGAIN)]
    InvalidHeader { cause: SafeTensorError },
    #[error("tensor {name} is {dtype}; use a checkpoint in F32, F16, BF16 or FP8 (E4M3)")]
    UnsupportedDtype { name: String, dtype: Dtype },
    #[error("tensor {name} has the impossible shape {shape:?}; {}", GET_AGAIN)]
    InvalidShape { name: String, shape: Vec<usize> },
}

/// Why a file is not a usable importance matrix.
#[derive(Debug, thiserror::Error)]
pub enum ImportanceFileError {
    #[error("it is in neither of llama.cpp's formats, or cut off")]
    UnknownFormat,
    #[error(transparent)]
    Metadata(#[from] MetadataKeyError),
    /// The matrix's `.counts` tensor is missing, or does not hold exactly one value.
    #[error("{matrix} needs one count")]
    MissingCount { matrix: String },
    /// A sum or a count is negative or not finite.
    #[error("{matrix} holds {value}")]
    InvalidValue { matrix: String, value: f32 },
    #[error("it has no entries")]
    Empty,
}
