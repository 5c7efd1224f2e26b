//! Why a model could not be fetched from the hub.

use std::io;

use hf_hub::HFError;

/// Why a model could not be fetched from the hub. In the messages, "it" is the repository.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum HubError {
    #[error("HF_HUB_OFFLINE is set and the model is not in the cache; unset it, or pass a folder")]
    Offline,
    #[error(
        "the hub cannot be reached (no answer in {seconds} s); check the network and HF_ENDPOINT, \
         or pass a folder"
    )]
    Timeout { seconds: u64 },
    #[error(
        "the hub cannot be reached ({}); check the network and HF_ENDPOINT, or pass a folder",
        root_cause(cause)
    )]
    Unreachable { cause: Box<HFError> },
    #[error("it does not exist, or is private or gated; check the id and HF_TOKEN")]
    NoAccess,
    #[error("it has no revision {0}")]
    NoRevision(String),
    /// Only the small files were asked for, and either the repository has no config, or the id
    /// names a GGUF file by its tag.
    #[error("it has no config.json; name the checkpoint's repository")]
    NoConfig,
    #[error("it has no GGUF files; leave out :{tag}")]
    TagWithoutGguf { tag: String },
    #[error("it has no safetensors or GGUF weights")]
    NoWeights,
    #[error("no file has the tag {tag}; its files are {}", files.join(", "))]
    UnknownTag { tag: String, files: Vec<String> },
    #[error("{file}: {cause}")]
    Download { file: String, cause: BlobError },
    #[error("{0}")]
    Client(Box<HFError>),
}

/// Why the download of a weights file failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum BlobError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{cause}; the same command goes on from byte {downloaded} of {size}")]
    Stalled {
        cause: io::Error,
        downloaded: u64,
        size: u64,
    },
    #[error("it arrived damaged, and was deleted; run the command again")]
    WrongHash,
}

impl From<HFError> for HubError {
    fn from(error: HFError) -> Self {
        match error {
            HFError::RepoNotFound { .. }
            | HFError::AuthRequired { .. }
            | HFError::Forbidden { .. } => Self::NoAccess,
            HFError::RevisionNotFound { revision, .. } => Self::NoRevision(revision),
            HFError::Request { .. } => Self::Unreachable {
                cause: Box::new(error),
            },
            _ => Self::Client(Box::new(error)),
        }
    }
}

/// The innermost cause of a failed request, such as "connection refused".
fn root_cause(error: &HFError) -> &dyn std::error::Error {
    let mut cause: &dyn std::error::Error = error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    cause
}
