//! The time over which the scored reads of a server's log were served.

use std::fmt;

use fulmen_data::{FIRST_READ_KEY, LAST_READ_KEY, ReadsHeader};
use serde::Serialize;

#[derive(Serialize)]
pub struct ServedSpan {
    first: String,
    last: String,
}

impl ServedSpan {
    /// Returns `None` for reads that have no times.
    pub fn of(header: &ReadsHeader) -> Option<Self> {
        Some(Self {
            first: header.made_from.get(FIRST_READ_KEY)?.clone(),
            last: header.made_from.get(LAST_READ_KEY)?.clone(),
        })
    }
}

impl fmt::Display for ServedSpan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        write!(
            formatter,
            "These questions were served from {first} to {last}."
        )
    }
}
