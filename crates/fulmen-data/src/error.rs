//! The errors of whole data files. They name the file, and every bad line in it.

use std::fmt;
use std::path::{Path, PathBuf};

use fulmen_formats::FormatError;
use indexmap::IndexMap;

/// Why a data file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DataError {
    /// The file cannot be read, or is wrong as a whole.
    #[error(transparent)]
    File(#[from] FormatError),
    /// Some lines of the file are invalid.
    #[error("{0}\nmend these lines, or pass --skip-bad to leave them out")]
    Lines(BadLines),
    /// Two files of reads cannot be merged.
    #[error("{} and {} {conflict}", first.display(), second.display())]
    Unmergeable {
        /// One of the two files.
        first: PathBuf,
        /// The other file.
        second: PathBuf,
        /// What keeps the files apart.
        conflict: MergeConflict,
    },
    /// The list of files to merge is empty.
    #[error("no file of reads was named")]
    NoReadsFiles,
}

/// Why two files of reads cannot be merged. Each message follows the names of the two files.
#[derive(Debug, thiserror::Error)]
pub enum MergeConflict {
    /// The reads do not come from the same model.
    #[error(
        "were read with different {what}; fit each by itself, or compare them with \
         `eval --against`"
    )]
    DifferentModels {
        /// What differs, in the plural, such as `weights` or `adapters`.
        what: &'static str,
    },
    /// The files are shards of one dataset, but differ in their attention modes.
    #[error("are shards that were read in different attention modes; read one again")]
    DifferentAttentionModes,
    /// The files overlap.
    #[error("hold reads of the same rows; name each shard once, and only shards of one division")]
    SameRows,
}

/// The invalid lines of one file, grouped by their error message.
#[derive(Debug)]
pub struct BadLines {
    path: PathBuf,
    lines_by_message: IndexMap<String, Vec<usize>>,
}

impl BadLines {
    /// Collects the values of per-line `results`, each of which comes with its line number.
    ///
    /// If any line failed, the error lists all such lines. But if `skip_notices` is given, the bad
    /// lines are skipped instead, and a notice that lists them is pushed to it.
    pub fn collect_valid<T, E: fmt::Display>(
        path: &Path,
        results: impl IntoIterator<Item = (usize, Result<T, E>)>,
        skip_notices: Option<&mut Vec<String>>,
    ) -> Result<Vec<T>, DataError> {
        let mut values = Vec::new();
        let mut lines_by_message: IndexMap<String, Vec<usize>> = IndexMap::new();
        for (line, result) in results {
            match result {
                Ok(value) => values.push(value),
                Err(error) => lines_by_message
                    .entry(error.to_string())
                    .or_default()
                    .push(line),
            }
        }
        if lines_by_message.is_empty() {
            return Ok(values);
        }

        let count: usize = lines_by_message.values().map(Vec::len).sum();
        let bad_lines = Self {
            path: path.into(),
            lines_by_message,
        };
        let Some(notices) = skip_notices else {
            return Err(DataError::Lines(bad_lines));
        };
        notices.push(format!("left out {count} bad lines:\n{bad_lines}"));
        Ok(values)
    }
}

impl fmt::Display for BadLines {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        for (index, (message, lines)) in self.lines_by_message.iter().enumerate() {
            if index > 0 {
                writeln!(formatter)?;
            }
            let noun = if lines.len() > 1 { "lines" } else { "line" };
            write!(
                formatter,
                "{path}, {noun} {}: {message}",
                format_ranges(lines)
            )?;
        }
        Ok(())
    }
}

/// Lists line numbers with consecutive ones as a range, such as `2, 5-7`.
fn format_ranges(lines: &[usize]) -> String {
    let ranges: Vec<String> = lines
        .chunk_by(|previous, next| previous + 1 == *next)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    ranges.join(", ")
}
