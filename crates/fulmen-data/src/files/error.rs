//! What can be wrong with the syntax of a data file, or of one of its lines.

use std::fmt::{self, Display};
use std::io;

use fulmen_decision::RequestError;
use fulmen_decision::json::{JsonError, MAX_DEPTH};
use parquet::errors::ParquetError;

/// Each JSON value or table row of a file, with its line number, from 1, and its value or its
/// error.
pub(crate) type LineResults<T, E = LineSyntaxError> = Vec<(usize, Result<T, E>)>;

/// Why a whole file cannot be parsed. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FileSyntaxError {
    #[error("it is a workbook or a zip archive; save it as CSV")]
    ZipArchive,
    #[error("it is a Python pickle, which is never loaded; write its rows as JSON")]
    Pickle,
    #[error("the gzip data is damaged or cut off ({0}); copy the file again")]
    DamagedGzip(io::Error),
    #[error("it unpacks to over {} GiB; divide it into several files", limit_bytes >> 30)]
    TooLargeUnpacked { limit_bytes: u64 },
    #[error("line {line} is not valid JSON: {}", without_position(cause))]
    InvalidJson {
        line: usize,
        cause: serde_json::Error,
    },
    #[error("it is not JSON, and no line is a header with {expected}; it starts with {excerpt}")]
    NoHeader {
        expected: ExpectedColumns,
        excerpt: String,
    },
    #[error("the columns {first:?} and {second:?} have the same name; rename one")]
    DuplicateColumn { first: String, second: String },
    #[error("it lacks {expected}; its columns are {found:?}")]
    MissingColumns {
        expected: ExpectedColumns,
        found: Vec<String>,
    },
    #[error("it cannot be read ({0}); copy it again, or save it as CSV or JSON Lines")]
    UnreadableParquet(ParquetError),
    #[error(
        "it has over {max_cells} cells, or nests deeper than {} levels; divide or flatten it",
        MAX_DEPTH
    )]
    ParquetTooComplex { max_cells: i64 },
    #[error(
        "its column \"questions\" is nested, which loses each row's own options; store it as JSON \
         text"
    )]
    NestedQuestionsColumn,
}

/// The columns that a table must have. Its text completes "no line is a header with ...".
#[derive(Clone, Debug)]
pub enum ExpectedColumns {
    /// The columns of a table of rows that comes without a file of questions.
    TextAndLabel,
    /// One of these columns, which hold the answers to the questions in a file of questions.
    Answers(Vec<String>),
    /// The columns of a table of reads.
    LogitsOrProbabilities,
    /// No table is accepted, because the labels for a server's log are JSON Lines.
    LogLabels {
        /// The form of each line.
        line_format: &'static str,
    },
}

impl Display for ExpectedColumns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TextAndLabel => formatter.write_str("the columns text and label"),
            Self::Answers(names) => write!(formatter, "a column of answers, one of {names:?}"),
            Self::LogitsOrProbabilities => {
                formatter.write_str("a column of logits or probs, such as logit:yes")
            }
            Self::LogLabels { line_format } => {
                write!(formatter, "labels, which are JSON Lines of {line_format}")
            }
        }
    }
}

/// Why one line of a file cannot be parsed. Each message follows the line's number.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LineSyntaxError {
    #[error(transparent)]
    TooLarge(RequestError),
    #[error("{}", without_line_number(.0))]
    InvalidJson(JsonError),
    /// The line is not JSON with the fields that its kind of file requires.
    #[error("{}", without_line_number(.0))]
    InvalidFields(serde_json::Error),
    #[error("expected a JSON object, and found {excerpt}")]
    NotAnObject { excerpt: String },
    #[error(
        "a quoted cell does not end at its closing quotation mark; double each mark inside a cell"
    )]
    BadQuoting,
    #[error("it repeats the header; delete it")]
    RepeatedHeader,
    #[error(
        "it has {found} cells and the header {expected}; quote any cell that holds {delimiter:?}, \
         as a decimal comma may"
    )]
    WrongCellCount {
        found: usize,
        expected: usize,
        delimiter: char,
    },
}

/// serde_json's message without its "line 1", which is misleading for one line of a longer file.
fn without_line_number(error: impl Display) -> String {
    error
        .to_string()
        .replace(" at line 1 column ", " at column ")
}

/// serde_json's message without the line and column, which it offers no way to leave out.
fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    message
        .strip_suffix(&position)
        .unwrap_or(&message)
        .to_owned()
}
