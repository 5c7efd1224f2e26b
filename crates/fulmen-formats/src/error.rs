use std::io;
use std::path::{Path, PathBuf};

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
    #[error("{}: {reason}", path.display())]
    Invalid { path: PathBuf, reason: String },
    #[error("{} is cut off: it has {found} bytes but needs at least {needed}; download or copy it again", path.display())]
    CutOff {
        path: PathBuf,
        found: u64,
        needed: u64,
    },
    #[error("{} has format version {found}, and this build reads up to {known}; upgrade Fulmen", path.display())]
    TooNew {
        path: PathBuf,
        found: u64,
        known: u64,
    },
    #[error("{} already holds files; choose another folder, or pass --overwrite", path.display())]
    Occupied { path: PathBuf },
}

impl FormatError {
    /// The content of `path` is wrong, for the given reason.
    pub fn invalid(path: &Path, reason: impl ToString) -> Self {
        Self::Invalid {
            path: path.into(),
            reason: reason.to_string(),
        }
    }

    /// For a weight file that breaks its format's rules, which no setting can mend.
    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::invalid(
            path,
            format!(
                "{}; download or convert the model again",
                reason.to_string()
            ),
        )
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
