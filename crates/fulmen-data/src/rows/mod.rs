//! Labelled rows: requests with the right answer to each of their questions.

mod answer_columns;
mod dataset;
mod dialects;
mod error;
mod fingerprint;
mod flat_row;
mod held;
mod held_out;
mod inferred_task;
mod label_file;
mod labels;
mod links;
mod metadata_columns;
mod numerals;
mod option_keys;
mod parser;
mod question_file;
mod question_syntax;
mod reader;
mod request_labels;
mod row;
mod shard;
mod shared_questions;
mod spelling;
mod split;
mod stream;
mod summary;
mod table_question;
mod template;
mod trained_task;
mod unlabelled;

pub use dataset::{Dataset, DatasetSample};
pub(crate) use dialects::Dialect;
pub(crate) use error::LabelError;
pub use error::{QuestionFileError, RowError};
pub(crate) use fingerprint::to_hex;
pub use held_out::SeparatedRows;
pub use inferred_task::{ColumnRoles, InferredQuestion, InferredTask};
pub use labels::Gold;
pub(crate) use option_keys::{INDEX_KEY, LevelNumbers, OptionKeys};
pub use reader::RowOptions;
pub(crate) use request_labels::{AnsweredQuestion, RequestLabels};
pub use row::{Row, Tier};
pub use shard::{DataShard, ParseShardError};
pub use split::{ParseShareError, Split, SplitFiles, SplitOptions, SplitPart, SplitShare};
pub use stream::{DATA_HASH_KEY, RowStream};
pub(crate) use stream::{REVERSED_SUFFIX, SHARD_KEY};
pub use table_question::{QuestionServer, TrainedQuestions};
pub use unlabelled::{UnlabelledRow, UnlabelledRows};

#[cfg(test)]
mod tests;
