//! Moments in time, as Fulmen's files store them.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, SubsecRound, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

/// A moment, which is written in UTC to the millisecond, as in `2026-03-01T09:30:00.000Z`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "String", try_from = "String")]
pub struct Timestamp(DateTime<Utc>);

/// The text names no moment.
#[derive(Debug, thiserror::Error)]
#[error(
    "write a date such as 2026-03-01, which is in UTC, or a time with its zone, such as \
     2026-03-01T09:30:00+01:00"
)]
pub struct InvalidTimestamp;

impl Timestamp {
    /// The present moment.
    pub fn now() -> Self {
        Self(DateTime::<Utc>::from(SystemTime::now()).trunc_subsecs(3))
    }

    /// Like [`from_str`](Self::from_str), except that a date stands for its last millisecond.
    pub fn parse_end(text: &str) -> Result<Self, InvalidTimestamp> {
        let start: Self = text.parse()?;
        if parse_date(text).is_none() {
            return Ok(start);
        }
        let rest_of_day = TimeDelta::days(1) - TimeDelta::milliseconds(1);
        let end = start.0.checked_add_signed(rest_of_day);
        end.map(Self).ok_or(InvalidTimestamp)
    }
}

fn parse_date(text: &str) -> Option<NaiveDate> {
    // chrono would also take `26-3-1`, as a day in the first century.
    if text.len() != "YYYY-MM-DD".len() {
        return None;
    }
    text.parse().ok()
}

impl FromStr for Timestamp {
    type Err = InvalidTimestamp;

    /// Parses a time in the form of RFC 3339, or a date, which stands for its start in UTC.
    fn from_str(text: &str) -> Result<Self, InvalidTimestamp> {
        if let Some(date) = parse_date(text) {
            return Ok(Self(date.and_time(NaiveTime::MIN).and_utc()));
        }
        let time = DateTime::parse_from_rfc3339(text).map_err(|_| InvalidTimestamp)?;
        Ok(Self(time.to_utc()))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

impl TryFrom<String> for Timestamp {
    type Error = InvalidTimestamp;

    fn try_from(text: String) -> Result<Self, InvalidTimestamp> {
        text.parse()
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        time.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_spans_its_day_in_utc_and_a_time_needs_its_zone() {
        let start = |text: &str| text.parse::<Timestamp>().unwrap().to_string();
        let end = |text: &str| Timestamp::parse_end(text).unwrap().to_string();
        assert_eq!(start("2028-02-29"), "2028-02-29T00:00:00.000Z");
        assert_eq!(end("2028-02-29"), "2028-02-29T23:59:59.999Z");
        let in_paris = "2026-03-01T00:30:00+01:00";
        assert_eq!(start(in_paris), "2026-02-28T23:30:00.000Z");
        assert_eq!(end(in_paris), start(in_paris));
        for text in ["", "26-3-1", "2026-02-29", "2026-03-01T09:30:00", "March"] {
            assert!(text.parse::<Timestamp>().is_err(), "{text}");
        }
    }
}
