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

mod error;
mod files;
mod notice;
mod reads;
mod rows;
mod training_record;

pub use error::{DataError, MergeConflict};
pub use files::{ExpectedColumns, FileOptions, FileSyntaxError, TextEncoding, UnknownEncoding};
pub use notice::{BadLines, DataNotice};
pub use reads::{
    BoxAnswer, BoxRead, Flaw, LogitScale, Read, ReadError, ReadJournal, ReadLog, Reads,
    ReadsFileError, ReadsHeader, ReadsOptions, TrainedOn, mode_of_response, reads_of_response,
};
pub use rows::{
    DataShard, Dataset, DatasetSample, Gold, ParseShardError, ParseShareError, QuestionFileError,
    QuestionServer, Row, RowError, RowOptions, SeparatedRows, SplitPart, SplitShare, Tier,
    TrainedQuestions, split,
};
pub use training_record::TrainingRecord;
