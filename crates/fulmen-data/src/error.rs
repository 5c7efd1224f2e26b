//! The errors of whole data files. Each error names the file, and every bad line in it.

use std::path::PathBuf;

use fulmen_formats::FormatError;

use crate::notice::{BadLines, DataNotice};

/// Why a data file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DataError {
    /// The file cannot be read, or is wrong as a whole.
    #[error("{0}")]
    File(#[from] FormatError),
    /// Some lines of the file are invalid.
    #[error("{0}\nmend these lines")]
    Lines(BadLines),
    /// A file of rows has no labelled question.
    #[error(
        "{}: no labelled question was found; a row needs \"state\", \"questions\" and \"labels\"{}",
        path.display(),
        on_own_lines(notices)
    )]
    NoLabelledRows {
        /// The file.
        path: PathBuf,
        /// What was skipped in the file, which usually explains the error.
        notices: Vec<DataNotice>,
    },
    /// A file has no row that can be answered.
    #[error("{}: it has no row to answer{}", path.display(), on_own_lines(notices))]
    NoRows {
        /// The file.
        path: PathBuf,
        /// What was skipped in the file, which usually explains the error.
        notices: Vec<DataNotice>,
    },
    /// A file of reads has no labelled read.
    #[error("{}: no read in it has a label{}", path.display(), on_own_lines(notices))]
    NoLabelledReads {
        /// The file.
        path: PathBuf,
        /// What was skipped in the file, which usually explains the error.
        notices: Vec<DataNotice>,
    },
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

fn on_own_lines(notices: &[DataNotice]) -> String {
    let mut text = String::new();
    for notice in notices {
        text += &format!("\n{notice}");
    }
    text
}

/// Why two files of reads cannot be merged. Each message follows the names of the two files.
#[derive(Debug, thiserror::Error)]
pub enum MergeConflict {
    /// The reads do not come from the same model.
    #[error("were read with different {what}; fit each by itself")]
    DifferentModels {
        /// What differs, in the plural, such as `weights` or `adapters`.
        what: &'static str,
    },
    /// The files are shards (ranges of rows) of one dataset, but differ in their attention modes.
    #[error("are shards that were read in different attention modes; read one again")]
    DifferentAttentionModes,
    /// The files overlap. That happens if one is named twice, if one is a shard of the other, or if
    /// the dataset was cut into different numbers of shards, as with `1/2` and `1/3`.
    #[error(
        "hold reads of the same rows; name each shard once, and only shards I/N with the same \
         N"
    )]
    SameRows,
}
