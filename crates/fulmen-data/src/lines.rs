//! JSON Lines files, with errors that name the file and the line.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, sha256, text};

const MAX_FILE_BYTES: u64 = 4 << 30;
const MAX_LINES_SHOWN: usize = 10;

/// Why a data file cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DataError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error("{}", list(path, faults))]
    Lines { path: PathBuf, faults: Vec<(usize, String)> },
}

fn list(path: &Path, faults: &[(usize, String)]) -> String {
    let shown = faults.iter().take(MAX_LINES_SHOWN);
    let lines: Vec<_> =
        shown.map(|(line, reason)| format!("{}, line {line}: {reason}", path.display())).collect();
    let mut message = lines.join("\n");
    if faults.len() > MAX_LINES_SHOWN {
        write!(message, "\nand {} more bad lines", faults.len() - MAX_LINES_SHOWN)
            .expect("a string takes any text");
    }
    message
}

/// Keeps every result, or reports every line that failed.
pub(crate) fn collect<T>(
    path: &Path,
    results: impl IntoIterator<Item = (usize, Result<T, String>)>,
) -> Result<Vec<T>, DataError> {
    let (mut values, mut faults) = (Vec::new(), Vec::new());
    for (line, result) in results {
        match result {
            Ok(value) => values.push(value),
            Err(reason) => faults.push((line, reason)),
        }
    }
    if faults.is_empty() { Ok(values) } else { Err(DataError::Lines { path: path.into(), faults }) }
}

/// A text file and the hash of its bytes.
pub(crate) struct LinesFile {
    text: String,
    pub sha256: String,
}

impl LinesFile {
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let bytes = text::read_bytes(path, MAX_FILE_BYTES)?;
        Ok(Self { text: text::decode(path, &bytes)?, sha256: sha256(&bytes) })
    }

    /// Whether the last line has its ending.
    pub fn is_terminated(&self) -> bool {
        self.text.ends_with(['\n', '\r'])
    }

    /// The lines that are not blank, numbered from 1.
    pub fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        let ending = if self.text.contains('\n') { '\n' } else { '\r' };
        // Joining files leaves their byte-order marks at the starts of lines.
        let lines = self.text.split(ending).map(|line| line.trim_start_matches('\u{feff}').trim());
        (1..).zip(lines).filter(|(_, line)| !line.is_empty())
    }
}

/// Drops the line number from serde_json's message about a text of one line.
pub(crate) fn within_line(error: impl ToString) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}
