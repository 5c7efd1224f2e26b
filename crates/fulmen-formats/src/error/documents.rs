//! What can be wrong with a text file, a JSON file or a release's manifest.
#![allow(missing_docs)]

use crate::suggest::with_suggestion;

/// Why a text or JSON file is refused.
#[derive(Debug, thiserror::Error)]
pub enum DocumentError {
    #[error("the file is over the limit of {} MiB", limit_bytes >> 20)]
    TooLarge { limit_bytes: u64 },
    #[error("line {line} is not {encoding} text; save the file as UTF-8")]
    InvalidText { line: usize, encoding: &'static str },
    /// Only a UTF-8 file can be edited in place.
    #[error("it is UTF-16; save it as UTF-8")]
    Utf16NotEditable,
    #[error("not valid JSON: {cause}")]
    InvalidJson { cause: serde_json::Error },
    #[error(transparent)]
    Schema(JsonSchemaError),
    #[error("expected a file that starts with \"format\": \"{expected}\"")]
    WrongFormatName { expected: &'static str },
    #[error("\"version\" must be a whole number, such as 1")]
    InvalidVersion,
}

/// Valid JSON that does not fit the expected type. The message names the key at fault, and
/// suggests a correction for a mistyped key or value.
#[derive(Debug, thiserror::Error)]
#[error("{}", with_suggestion(cause))]
pub struct JsonSchemaError {
    pub(crate) cause: serde_path_to_error::Error<serde_json::Error>,
}

/// Why a manifest is refused, or forbids replacing a release.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    /// The manifest has no artifacts, or has an artifact without files.
    #[error("it lists no files; export the release again")]
    NoFiles,
    #[error("it lists no files; download it again")]
    NoFilesInH2oManifest,
    #[error("{name:?} is not a path inside the release")]
    PathOutsideRelease { name: String },
    /// The manifest lists, among the artifact's files, one that is not under the artifact's path.
    #[error("the files of {artifact} are listed elsewhere; export the release again")]
    FilesOutsideArtifact { artifact: String },
    #[error("{artifact} has over {limit} self-checks; export the release again")]
    TooManySelfChecks { artifact: String, limit: usize },
}
