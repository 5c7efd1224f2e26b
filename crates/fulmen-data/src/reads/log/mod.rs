//! The log in which a server stores the logits of the questions that it answers.
//!
//! The log holds neither the requests' records nor any right answers. Labels are joined to it
//! later, by request id and question id. A rotated log is several files, which are its *parts*.

mod join;
mod lines;
mod reader;
mod span;
mod writer;

pub(super) use lines::LogHeader;
pub(super) use reader::LogReader;
pub use span::TimeSpan;
pub use writer::ReadLog;

/// The provenance key for the time of the earliest read that was taken from a log.
pub const FIRST_READ_KEY: &str = "first_read";
/// The provenance key for the time of the latest read that was taken from a log.
pub const LAST_READ_KEY: &str = "last_read";
/// The provenance key for the hash of the files of labels that were joined to a log.
pub(super) const LABELS_HASH_KEY: &str = "labels_sha256";
