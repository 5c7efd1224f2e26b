//! Reads: the raw label logits of labelled questions. *Raw* means that no temperature has been
//! applied. With reads, temperatures can be fitted and answers scored without running the model
//! again.

mod boxes;
mod collection;
mod error;
mod expected;
mod held;
mod journal;
mod log;
mod logit_dialects;
mod logit_lines;
mod merge;
mod mixing;
mod open;
mod option_list;
mod probabilities;
mod read;
mod response;
mod results;
mod stored;
mod stream;
mod trained_on;

pub use boxes::{BoxAnswer, BoxRead};
pub use collection::{Reads, ReadsHeader, ReadsOptions};
pub use error::{ReadError, ReadsFileError};
pub use journal::ReadJournal;
pub use log::{FIRST_READ_KEY, LAST_READ_KEY, ReadLog, TimeSpan};
pub(crate) use mixing::have_same_inputs;
pub use option_list::{OptionList, OptionPool};
pub use read::{Flaw, LogitScale, Read};
pub use response::{mode_of_response, reads_of_response};
pub use stream::{ReadStream, ReadTally};
pub use trained_on::TrainedOn;
