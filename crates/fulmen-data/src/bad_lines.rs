//! Gathers the bad lines of a file while it streams past, in little memory.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;

use crate::error::DataError;
use crate::files::LineResult;
use crate::limits::{LimitError, MAX_READS};
use crate::notice::{BadLines, DataNotice, LinesWithCause};
use crate::progress::Progress;

/// The most different messages that are kept. A wrong column can give each line one of its own.
const MAX_CAUSES: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("they have further errors, beyond the first {MAX_CAUSES} different ones")]
struct FurtherErrors;

/// The bad lines that have been found in one file so far.
pub struct BadLineList {
    path: PathBuf,
    by_message: IndexMap<String, LinesWithCause>,
}

impl BadLineList {
    /// Starts the list for the file at `path`.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            by_message: IndexMap::new(),
        }
    }

    /// Adds a line with its error.
    pub fn push(&mut self, line: usize, error: impl Error + Send + Sync + 'static) {
        let mut message = error.to_string();
        let mut cause: Arc<dyn Error + Send + Sync> = Arc::new(error);
        if self.by_message.len() >= MAX_CAUSES && !self.by_message.contains_key(&message) {
            cause = Arc::new(FurtherErrors);
            message = cause.to_string();
        }
        let group = self.by_message.entry(message).or_insert(LinesWithCause {
            cause,
            line_numbers: Vec::new(),
        });
        group.line_numbers.push(line);
    }

    /// Fails with all bad lines, if there are any. But if `skip_notices` is given, a notice that
    /// lists them is pushed to it instead.
    pub fn finish(self, skip_notices: Option<&mut Vec<DataNotice>>) -> Result<(), DataError> {
        if self.by_message.is_empty() {
            return Ok(());
        }
        let bad_lines = BadLines {
            path: self.path,
            groups: self.by_message.into_values().collect(),
        };
        let Some(notices) = skip_notices else {
            return Err(DataError::Lines(bad_lines));
        };
        notices.push(DataNotice::SkippedLines(bad_lines));
        Ok(())
    }
}

impl BadLines {
    /// Collects the values of per-line `results`, each of which comes with its line number. The bad
    /// lines are treated as by [`BadLineList::finish`].
    pub fn collect_valid<T, E: Error + Send + Sync + 'static>(
        path: &Path,
        results: impl IntoIterator<Item = (usize, Result<T, E>)>,
        skip_notices: Option<&mut Vec<DataNotice>>,
    ) -> Result<Vec<T>, DataError> {
        let mut values = Vec::new();
        let mut bad_lines = BadLineList::new(path);
        for (line, result) in results {
            match result {
                Ok(value) => values.push(value),
                Err(error) => bad_lines.push(line, error),
            }
        }
        bad_lines.finish(skip_notices)?;
        Ok(values)
    }

    /// Like [`collect_valid`](Self::collect_valid), for the stream of a file of reads or of their
    /// labels. It passes each value to `keep`, which fails once there is no room for more.
    pub(crate) fn keep_valid<T, E: Error + Send + Sync + 'static>(
        path: &Path,
        results: impl Iterator<Item = LineResult<T, E>>,
        skip_notices: Option<&mut Vec<DataNotice>>,
        mut keep: impl FnMut(T) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        let progress = Progress::rows(&format!("loading {}", path.display()));
        let mut bad_lines = BadLineList::new(path);
        for (index, item) in results.enumerate() {
            if index == MAX_READS {
                return Err(LimitError::Reads.in_file(path));
            }
            match item? {
                (_, Ok(value)) => keep(value)?,
                (line, Err(error)) => bad_lines.push(line, error),
            }
            progress.advance(1);
        }
        bad_lines.finish(skip_notices)
    }
}
