//! What the user is told about a data file: notices of what was skipped or assumed, and lists of
//! bad lines. Both keep their causes typed, so that a caller can add its own advice to them.

use std::error::Error;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Something that was skipped or assumed while a file was read. A file of reads stores only the
/// text of a notice.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(from = "String", into = "String")]
pub enum DataNotice {
    /// Bad lines were left out, as the caller allowed.
    SkippedLines(BadLines),
    /// A table came without questions, so one choice question was made from its labels.
    InferredQuestion {
        /// The table's file.
        path: PathBuf,
        /// The question's options, as a JSON list.
        labels: String,
    },
    /// A table came without questions, so it is asked one that the model was trained on.
    TrainedQuestion {
        /// The table's file.
        path: PathBuf,
        /// The question's id.
        question: String,
        /// The number of the question's options.
        option_count: usize,
    },
    /// A column gives the rows their id, group, family or tier, only because of its name.
    ImplicitColumn {
        /// The file of rows.
        path: PathBuf,
        /// The column's name.
        column: String,
        /// What the column is taken as.
        key: String,
        /// The number of different values in the column.
        value_count: usize,
        /// The number of rows that have a value there.
        row_count: usize,
    },
    /// A column seems to hold images, but the file of questions does not name it as one that does.
    IgnoredImageColumn {
        /// The file of rows.
        path: PathBuf,
        /// The column's name.
        column: String,
    },
    /// Any other notice, or one that was loaded from a file of reads.
    Text(String),
}

impl fmt::Display for DataNotice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SkippedLines(lines) => {
                write!(formatter, "left out {} bad lines:\n{lines}", lines.count())
            }
            Self::InferredQuestion { path, labels } => write!(
                formatter,
                "{}: asking one choice among its labels, {labels}",
                path.display()
            ),
            Self::TrainedQuestion {
                path,
                question,
                option_count,
            } => write!(
                formatter,
                "{}: asking the question {question:?} that the model is trained on, with its \
                 {option_count} options",
                path.display()
            ),
            Self::ImplicitColumn {
                path,
                column,
                key,
                value_count,
                row_count,
            } => write!(
                formatter,
                "{}: the column {column:?} is taken as each row's {key}, and has {value_count} \
                 different values in {row_count} rows",
                path.display()
            ),
            Self::IgnoredImageColumn { path, column } => write!(
                formatter,
                "{}: the column {column:?} is not read as an image",
                path.display()
            ),
            Self::Text(text) => formatter.write_str(text),
        }
    }
}

impl From<String> for DataNotice {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for DataNotice {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<DataNotice> for String {
    fn from(notice: DataNotice) -> Self {
        notice.to_string()
    }
}

/// The invalid lines of one file, grouped by their error message.
#[derive(Clone, Debug)]
pub struct BadLines {
    pub(crate) path: PathBuf,
    pub(crate) groups: Vec<LinesWithCause>,
}

/// The lines whose errors have the same message.
#[derive(Clone, Debug)]
pub(crate) struct LinesWithCause {
    /// The error of the first of the lines.
    pub cause: Arc<dyn Error + Send + Sync>,
    pub line_numbers: Vec<usize>,
}

impl BadLines {
    fn count(&self) -> usize {
        self.groups
            .iter()
            .map(|group| group.line_numbers.len())
            .sum()
    }

    /// One line of text for each distinct error: the file, the line numbers, and the message that
    /// `describe_cause` gives for the error.
    pub fn list(&self, describe_cause: impl Fn(&(dyn Error + 'static)) -> String) -> String {
        let path = self.path.display();
        let mut entries = Vec::new();
        for group in &self.groups {
            let noun = if group.line_numbers.len() > 1 {
                "lines"
            } else {
                "line"
            };
            let numbers = format_ranges(&group.line_numbers);
            let cause: &(dyn Error + 'static) = &*group.cause;
            let message = describe_cause(cause);
            entries.push(format!("{path}, {noun} {numbers}: {message}"));
        }
        entries.join("\n")
    }
}

impl fmt::Display for BadLines {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.list(|cause| cause.to_string()))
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
