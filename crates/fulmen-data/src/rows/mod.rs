//! Labelled rows: requests with the right answer to each of their questions.

mod dataset;
mod dialects;
mod error;
mod fingerprint;
mod flat_row;
mod held_out;
mod labels;
mod question_file;
mod reader;
mod row;
mod split;
mod template;

pub(crate) use dataset::{DATA_HASH_KEY, REVERSED_SUFFIX, SHARD_KEY};
pub use dataset::{DataShard, Dataset, DatasetSample, ParseShardError};
pub(crate) use error::LabelError;
pub use error::{QuestionFileError, RowError};
pub(crate) use fingerprint::question_fingerprint;
pub use held_out::SeparatedRows;
pub use labels::Gold;
pub(crate) use labels::OptionKeys;
pub(crate) use reader::RowFile;
pub use reader::RowOptions;
pub use row::{Row, Tier};
pub use split::{ParseShareError, SplitPart, SplitShare, split};

#[cfg(test)]
mod tests;
