//! Errors that name the file, and every bad line in it.

use std::fmt;
use std::path::{Path, PathBuf};

use fulmen_formats::FormatError;
use indexmap::IndexMap;

/// Why a data file cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DataError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error("{0}\nmend these lines, or pass --skip-bad to leave them out")]
    Lines(Faults),
    #[error("{0}")]
    Mixed(String),
}

/// The bad lines of one file, by their cause.
#[derive(Debug)]
pub struct Faults {
    path: PathBuf,
    lines: IndexMap<String, Vec<usize>>,
}

impl Faults {
    /// Keeps the results that are good. Any other fails the file, unless `skipped` is there to take a notice.
    pub fn sift<T>(
        path: &Path,
        results: impl IntoIterator<Item = (usize, Result<T, String>)>,
        skipped: Option<&mut Vec<String>>,
    ) -> Result<Vec<T>, DataError> {
        let (mut values, mut faults) = (
            Vec::new(),
            Self {
                path: path.into(),
                lines: IndexMap::new(),
            },
        );
        for (line, result) in results {
            match result {
                Ok(value) => values.push(value),
                Err(reason) => faults.lines.entry(reason).or_default().push(line),
            }
        }
        match (faults.lines.values().map(Vec::len).sum(), skipped) {
            (0, _) => {}
            (count, Some(notices)) => {
                notices.push(format!("left out {count} bad lines:\n{faults}"))
            }
            (_, None) => return Err(DataError::Lines(faults)),
        }
        Ok(values)
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.lines.iter().map(|(reason, lines)| {
            let runs =
                lines
                    .chunk_by(|previous, next| previous + 1 == *next)
                    .map(|run| match run {
                        [first, .., last] => format!("{first}-{last}"),
                        _ => run[0].to_string(),
                    });
            let plural = if lines.len() > 1 { "s" } else { "" };
            format!(
                "{}, line{plural} {}: {reason}",
                self.path.display(),
                Vec::from_iter(runs).join(", ")
            )
        });
        formatter.write_str(&Vec::from_iter(entries).join("\n"))
    }
}

/// Drops the line number from serde_json's message about a text of one line.
pub(crate) fn within_line(error: impl ToString) -> String {
    error
        .to_string()
        .replace(" at line 1 column ", " at column ")
}
