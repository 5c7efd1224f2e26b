//! What can be wrong with the syntax of a data file, or of one of its lines.

use std::error::Error;
use std::fmt::{self, Display};
use std::io;

use fulmen_decision::RequestError;
use fulmen_decision::json::{JsonError, MAX_DEPTH, MAX_VALUES};

use super::limits::{
    MAX_ARROW_CELLS, MAX_BATCH_BYTES, MAX_COLUMNS, MAX_FILE_BYTES, MAX_RECORD_BYTES,
    MAX_UNPACKED_BYTES, MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS,
};
use super::options::TextEncoding;

/// Why a whole file cannot be parsed. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FileSyntaxError {
    #[error("{0}")]
    Unreadable(#[from] io::Error),
    #[error("it cannot be copied to a temporary file ({0}); set TMPDIR to a folder with room")]
    NoTemporaryFile(io::Error),
    #[error("it is over the limit of {} GiB; divide it into several files", MAX_FILE_BYTES >> 30)]
    TooLarge,
    #[error("it unpacks to over {} GiB; divide it into several files", MAX_UNPACKED_BYTES >> 30)]
    TooLargeUnpacked,
    #[error("it is a Python pickle, which is never loaded; write its rows as JSON")]
    Pickle,
    #[error("it is compressed with {format}; unpack it, or use gzip")]
    OtherCompression { format: &'static str },
    #[error("the gzip data is damaged or cut off ({0}); copy the file again")]
    DamagedGzip(io::Error),
    #[error("line {line} is not {encoding} text; save the file as UTF-8")]
    InvalidText { line: usize, encoding: TextEncoding },

    #[error("line {line} is not valid JSON: {}", without_position(cause))]
    InvalidJson {
        line: usize,
        cause: serde_json::Error,
    },
    #[error("line {line} is not valid JSON: expected {expected}")]
    UnexpectedJson { line: usize, expected: &'static str },
    #[error("line {line}: {}", LineSyntaxError::TooLong)]
    JsonItemTooLong { line: usize },
    #[error("row {row} of its \"data\" does not have a cell for each column; write it again")]
    RaggedFrame { row: usize },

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
    #[error("it has over {MAX_COLUMNS} columns; remove those that are not used")]
    TooManyColumns,
    #[error(
        "the row at line {line} is over the limit of {} MiB; shorten it, or close its quotation \
         mark",
        MAX_RECORD_BYTES >> 20
    )]
    RecordTooLong { line: usize },

    /// The reader of Parquet, Arrow or workbooks has failed.
    #[error("it cannot be read ({0}); copy it again, or save it as CSV or JSON Lines")]
    Damaged(Box<dyn Error + Send + Sync>),
    /// One of those readers has panicked.
    #[error("a part of it is not understood; copy it again, or save it as CSV or JSON Lines")]
    NotUnderstood,
    #[error("it has over {MAX_ARROW_CELLS} cells; divide it into several files")]
    TooManyCells,
    #[error("a column nests deeper than {MAX_DEPTH} levels; flatten it")]
    TooDeep,
    #[error(
        "one of its batches of rows unpacks to over {} GiB; write it in smaller batches",
        MAX_BATCH_BYTES >> 30
    )]
    BatchTooLarge,
    #[error("it is a folder, and not one that `save_to_disk` wrote; name a file in it")]
    NotADatasetFolder,
    #[error("it holds the splits {splits:?}; name the folder of one of them")]
    SeveralSplits { splits: Vec<String> },
    #[error("its Arrow files have different columns; save the dataset again")]
    DifferentShards,

    #[error("it is a zip archive, but no .xlsx or .ods workbook; unpack it, or save it as .xlsx")]
    ZipArchive,
    #[error("it has a password, or is no Excel workbook ({0}); save it as .xlsx without one")]
    UnreadableXls(Box<calamine::XlsError>),
    #[error(
        "it unpacks to over {} MiB, the limit for a workbook; save the sheet as CSV",
        MAX_WORKBOOK_BYTES >> 20
    )]
    WorkbookTooLarge,
    #[error(
        "its sheets span over {MAX_WORKBOOK_CELLS} cells; delete any stray cells, or save it as \
         .xlsx or CSV"
    )]
    WorkbookTooManyCells,
    #[error("it has no sheet {name:?}; its sheets are {sheets:?}")]
    UnknownSheet { name: String, sheets: Vec<String> },
    #[error("no row is a header with {expected}, in the sheets {sheets:?}")]
    NoSheetWithHeader {
        expected: ExpectedColumns,
        sheets: Vec<String>,
    },
    #[error("each of the sheets {sheets:?} could hold the rows")]
    SeveralSheets { sheets: Vec<String> },
}

impl FileSyntaxError {
    pub(super) fn damaged(cause: impl Error + Send + Sync + 'static) -> Self {
        Self::Damaged(Box::new(cause))
    }
}

/// The columns that a table must have. Its text completes "no line is a header with ...".
#[derive(Clone, Debug)]
pub enum ExpectedColumns {
    /// The columns of a table of rows that comes without a file of questions.
    TextAndLabel,
    /// One of these columns, which hold the answers to the questions in a file of questions.
    Answers(Vec<String>),
    /// The columns from which the record is made, as this text describes them.
    Record(String),
    /// The columns of a table of whole requests, because no questions are known for it.
    OwnQuestions,
    /// The columns of a table of reads.
    LogitsOrProbabilities,
    /// The column by which a table of labels is joined to a server's log.
    RequestIds,
}

impl Display for ExpectedColumns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TextAndLabel => formatter.write_str("the columns text and label"),
            Self::Answers(names) => write!(formatter, "a column of answers, one of {names:?}"),
            Self::Record(description) => formatter.write_str(description),
            Self::OwnQuestions => formatter.write_str("the columns state and questions"),
            Self::LogitsOrProbabilities => {
                formatter.write_str("a column of logits or probs, such as logit:yes")
            }
            Self::RequestIds => formatter.write_str("the column id, with the requests' ids"),
        }
    }
}

/// Why one line of a file cannot be parsed. Each message follows the line's number.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LineSyntaxError {
    #[error(transparent)]
    TooLarge(RequestError),
    #[error(
        "it is over the limit of {} MiB; if it holds a whole table, write that as JSON Lines",
        MAX_RECORD_BYTES >> 20
    )]
    TooLong,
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
    TooManyCells {
        found: usize,
        expected: usize,
        delimiter: char,
    },
    #[error("it has only {found} of the header's {expected} cells; complete it, or delete it")]
    TooFewCells { found: usize, expected: usize },
    #[error("column {column:?}: {cause}")]
    Cell { column: String, cause: CellError },
}

/// Why a cell of a Parquet or Arrow file cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CellError {
    #[error("{class} is none of its {class_count} classes, nor -1 for no label; correct it")]
    UnknownClass { class: String, class_count: usize },
    #[error("its date or time is out of range; correct it")]
    TimeOutOfRange,
    #[error("its type {0} is not read; store it as text, or remove the column")]
    UnsupportedType(String),
    #[error(
        "it makes the row larger than {} MiB or {MAX_VALUES} values; shorten it",
        MAX_RECORD_BYTES >> 20
    )]
    TooLarge,
    /// A nested column has one set of keys for all rows, and is null where a row lacks a key.
    #[error(
        "a nested column cannot tell an option without a description from another row's option; \
         store the column as JSON text"
    )]
    AmbiguousOption,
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
