//! The files that Fulmen reads and writes: safetensors, GGUF, block codecs and manifests.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod arithmetic;
mod atomic;
pub mod calibration_history;
mod encoding;
mod error;
pub mod gguf;
mod hash;
pub mod home;
pub mod identity;
mod importance;
mod json_edit;
pub mod manifest;
mod mapping;
pub mod privacy;
pub mod retry_after;
pub mod reversal;
pub mod safetensors;
mod scales;
pub mod stored;
mod suggest;
mod tensor;
pub mod text;
pub mod time;

pub use arithmetic::Arithmetic;
pub use atomic::{
    FileClaim, FileSet, StagedFile, StagedFolder, abandon_staging, check_not_input, check_writable,
    finish_interrupted_commit, has_format, is_work_in_progress, remove_abandoned, write_atomically,
};
pub use encoding::{Encoding, largest_magnitude};
pub use error::{
    DocumentError, FileChange, FormatError, GgufError, ImportanceFileError, IoContext,
    JsonSchemaError, ManifestError, MetadataKeyError, SafetensorsFileError,
};
pub use hash::{sha256, sha256_files, sha256_files_and_bytes};
pub use importance::{ImportanceMatrix, InputSquares};
pub use json_edit::JsonText;
pub use manifest::Manifest;
pub use mapping::{MappedFiles, SharedBytes};
pub use scales::{Scales, Scaling};
pub use suggest::{did_you_mean, with_suggestion};
pub use tensor::{Matrix, Reorder, StoredTensor, TensorHeader};
