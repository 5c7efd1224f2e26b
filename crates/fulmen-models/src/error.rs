use std::path::PathBuf;

use fulmen_formats::FormatError;

const MAX_FAULTS_SHOWN: usize = 8;

/// Why a model cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ModelError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error("the tensors in {} do not fit {expected}; check that the files belong together:{}", path.display(), list(faults))]
    Tensors {
        path: PathBuf,
        expected: &'static str,
        faults: Vec<TensorFault>,
    },
}

/// What is wrong with one tensor.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TensorFault {
    #[error("{0} is missing")]
    Missing(String),
    #[error("{0} is unknown")]
    Unknown(String),
    #[error("{name} is {found:?}, but should be {expected:?}")]
    WrongShape {
        name: String,
        expected: Vec<usize>,
        found: Vec<usize>,
    },
}

fn list(faults: &[TensorFault]) -> String {
    let shown = faults
        .iter()
        .take(MAX_FAULTS_SHOWN)
        .map(|fault| format!("\n  {fault}"));
    let hidden = faults.len().saturating_sub(MAX_FAULTS_SHOWN);
    shown
        .chain((hidden > 0).then(|| format!("\n  and {hidden} more")))
        .collect()
}
