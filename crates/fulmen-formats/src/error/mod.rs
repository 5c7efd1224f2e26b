//! The errors of this crate. [`FormatError`] names the file, and the other types say what is
//! wrong with a file of one format.

mod documents;
mod weights;

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

pub use documents::{DocumentError, JsonSchemaError, ManifestError};
pub use weights::{GgufError, ImportanceFileError, MetadataKeyError, SafetensorsFileError};

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FormatError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    /// The content is wrong, for a reason that another crate gives.
    #[error("{}: {cause}", path.display())]
    Invalid {
        path: PathBuf,
        #[source]
        cause: Box<dyn Error + Send + Sync>,
    },
    #[error("{}: {cause}", path.display())]
    Gguf {
        path: PathBuf,
        cause: Box<GgufError>,
    },
    #[error("{}: {cause}", path.display())]
    Safetensors {
        path: PathBuf,
        cause: Box<SafetensorsFileError>,
    },
    #[error(
        "{}: not an importance matrix: {cause}; make one with llama-imatrix",
        path.display()
    )]
    Importance {
        path: PathBuf,
        cause: Box<ImportanceFileError>,
    },
    #[error("{}: {cause}", path.display())]
    Document {
        path: PathBuf,
        cause: Box<DocumentError>,
    },
    #[error("{}: {cause}", path.display())]
    Manifest {
        path: PathBuf,
        cause: Box<ManifestError>,
    },
    #[error(
        "{}: it exists and is not a {format} file, so it is not replaced; name another",
        path.display()
    )]
    NotReplaceable { path: PathBuf, format: String },
    #[error(
        "{} is cut off: it has {found} bytes but needs at least {needed}; download or copy it \
         again",
        path.display()
    )]
    CutOff {
        path: PathBuf,
        found: u64,
        needed: u64,
    },
    #[error(
        "{} changed while it was in use: {change}; start again, and replace a file that is in use \
         only by renaming another over it",
        path.display()
    )]
    Changed { path: PathBuf, change: FileChange },
    #[error(
        "{} has format version {found}, and this build reads up to {known}; upgrade Fulmen",
        path.display()
    )]
    TooNew {
        path: PathBuf,
        found: u64,
        known: u64,
    },
    #[error("{} already holds files; choose another folder", path.display())]
    Occupied { path: PathBuf },
}

/// What happened to a file while it was mapped.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum FileChange {
    #[error("its size went from {from} to {to} bytes")]
    Resized { from: u64, to: u64 },
    #[error("it was modified")]
    Written,
    #[error("it was cut short, or its disk failed")]
    Unreadable,
    /// Its attributes changed, and it has no checksum that would rule out a write.
    #[error("it was moved, linked or modified")]
    Unverifiable,
}

impl FormatError {
    /// The content of `path` is wrong. `cause` keeps its type, and is this error's
    /// [`source`](Error::source).
    pub fn invalid(path: &Path, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Invalid {
            path: path.into(),
            cause: cause.into(),
        }
    }

    pub(crate) fn safetensors(path: &Path, cause: SafetensorsFileError) -> Self {
        Self::Safetensors {
            path: path.into(),
            cause: Box::new(cause),
        }
    }

    pub(crate) fn document(path: &Path, cause: DocumentError) -> Self {
        Self::Document {
            path: path.into(),
            cause: Box::new(cause),
        }
    }

    pub(crate) fn manifest(path: &Path, cause: ManifestError) -> Self {
        Self::Manifest {
            path: path.into(),
            cause: Box::new(cause),
        }
    }
}

/// Names the file in an I/O error.
pub trait IoContext<T> {
    /// The operation was reading `path`.
    fn reading(self, path: &Path) -> Result<T, FormatError>;
    /// The operation was writing `path`.
    fn writing(self, path: &Path) -> Result<T, FormatError>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn reading(self, path: &Path) -> Result<T, FormatError> {
        self.map_err(|cause| FormatError::Io {
            action: "read",
            path: path.into(),
            cause,
        })
    }

    fn writing(self, path: &Path) -> Result<T, FormatError> {
        self.map_err(|cause| FormatError::Io {
            action: "write",
            path: path.into(),
            cause,
        })
    }
}
