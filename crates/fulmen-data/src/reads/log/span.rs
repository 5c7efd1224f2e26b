//! The span of time from which a log's reads are taken.

use fulmen_formats::time::Timestamp;

/// A span that includes both of its ends. The default is all of time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeSpan {
    /// The earliest moment, if there is one.
    pub since: Option<Timestamp>,
    /// The latest moment, if there is one.
    pub until: Option<Timestamp>,
}

impl TimeSpan {
    /// Whether the span has an end on either side.
    pub(crate) fn is_limited(self) -> bool {
        self != Self::default()
    }

    /// Whether `time` is in the span. An unknown time is only in the span of all time.
    pub(super) fn contains(self, time: Option<Timestamp>) -> bool {
        let Some(time) = time else {
            return !self.is_limited();
        };
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time <= until)
    }
}
