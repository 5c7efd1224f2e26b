//! Labelled datasets and stored model outputs, in the file formats that users have.
//!
//! - A *row* is a record (the text, JSON or images to judge) with questions and their right
//!   answers. A question is a `choice` among named options, a `noul` (yes/no), a `score` on ordered
//!   levels, or a `box` in an image.
//! - A *read* is a model's raw label logits for one labelled question. *Raw* means that no
//!   temperature has been applied.
//! - *Gold* is the right answer, and a *soft target* is a soft label: a share for each option.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod bad_lines;
mod error;
mod files;
pub mod host;
mod level_names;
mod limits;
mod notice;
mod predictions;
mod progress;
mod reads;
mod rows;
mod training_record;

pub use bad_lines::BadLineList;
pub use error::{DataError, MergeConflict};
pub use files::{ExpectedColumns, FileOptions, FileSyntaxError, TextEncoding, UnknownEncoding};
pub use level_names::{LevelNames, OptionNames};
pub use notice::{BadLines, DataNotice};
pub use predictions::{Prediction, PredictionFile, PredictionJournal, escape_formula};
pub use progress::Progress;
pub use reads::{
    BoxAnswer, BoxRead, FIRST_READ_KEY, Flaw, LAST_READ_KEY, LogitScale, OptionList, OptionPool,
    Read, ReadError, ReadJournal, ReadLog, ReadStream, ReadTally, Reads, ReadsFileError,
    ReadsHeader, ReadsOptions, TimeSpan, TrainedOn, mode_of_response, reads_of_response,
};
pub use rows::{ColumnRoles, InferredQuestion, InferredTask, UnlabelledRow, UnlabelledRows};
pub use rows::{
    DATA_HASH_KEY, DataShard, Dataset, DatasetSample, Gold, ParseShardError, ParseShareError,
    QuestionFileError, QuestionServer, Row, RowError, RowOptions, RowStream, SeparatedRows, Split,
    SplitFiles, SplitOptions, SplitPart, SplitShare, Tier, TrainedQuestions,
};
pub use training_record::TrainingRecord;
