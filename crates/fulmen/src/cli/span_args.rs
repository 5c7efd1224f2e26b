//! The flags that take a span of time from a server's log.

use fulmen_data::TimeSpan;
use fulmen_formats::time::Timestamp;

#[derive(Clone, clap::Args)]
pub struct SpanArgs {
    /// Of a server's log, take only the reads from this day or time on, such as 2026-03-01 (in UTC)
    /// or 2026-03-01T09:30:00+01:00
    #[arg(
        long,
        value_name = "DATE",
        requires = "reads",
        conflicts_with_all = ["model", "endpoint"]
    )]
    since: Option<Timestamp>,
    /// Of a server's log, take only the reads up to and including this day or time
    #[arg(
        long,
        value_name = "DATE",
        value_parser = Timestamp::parse_end,
        requires = "reads",
        conflicts_with_all = ["model", "endpoint"]
    )]
    until: Option<Timestamp>,
}

impl SpanArgs {
    pub fn to_span(&self) -> TimeSpan {
        TimeSpan {
            since: self.since,
            until: self.until,
        }
    }
}
