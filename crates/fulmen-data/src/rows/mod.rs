//! Labelled rows: requests with the right answer to each of their questions.

mod answer_columns;
mod dataset;
mod dialects;
mod error;
mod fingerprint;
mod flat_row;
mod held_out;
mod labels;
mod metadata_columns;
mod numerals;
mod one_question_rows;
mod option_keys;
mod question_file;
mod question_syntax;
mod reader;
mod row;
mod spelling;
mod split;
mod table_question;
mod template;

pub(crate) use dataset::{DATA_HASH_KEY, REVERSED_SUFFIX, SHARD_KEY};
pub use dataset::{DataShard, Dataset, DatasetSample, ParseShardError};
pub(crate) use dialects::Dialect;
pub(crate) use error::LabelError;
pub use error::{QuestionFileError, RowError};
pub(crate) use fingerprint::question_fingerprint;
pub use held_out::SeparatedRows;
pub use labels::Gold;
pub(crate) use option_keys::{INDEX_KEY, LevelNumbers, OptionKeys};
pub(crate) use reader::RowFile;
pub use reader::RowOptions;
pub use row::{Row, Tier};
pub use split::{ParseShareError, SplitPart, SplitShare, split};
pub use table_question::{QuestionServer, TrainedQuestions};

#[cfg(test)]
mod tests;
