//! Chooses the parts so that they follow each other in time, with the newest rows in the test part.

use std::path::Path;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};
use fulmen_decision::json::Json;
use fulmen_formats::FormatError;
use rayon::prelude::*;

use super::share::SplitShare;
use super::survey::{Group, Survey};
use crate::error::DataError;
use crate::notice::DataNotice;
use crate::rows::error::RowError;
use crate::rows::parser::ParsedRow;

/// The part that gets the newest rows, wherever the shares list it.
const NEWEST_PART: &str = "test";
/// A text such as `03.2024` or `24.12` is more likely a date than a number. A number with a
/// fraction therefore needs this many digits before its point, as a spreadsheet's days have.
const MIN_DIGITS_BEFORE_FRACTION: usize = 5;

/// Why a row has no place in time.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TimeError {
    #[error("its time, {column:?}, is empty; fill it in")]
    Empty { column: String },
    /// The value is not quoted, so that all such lines are listed together.
    #[error(
        "its time, {column:?}, must be a number, or a date with the year first, such as 2025-03-14 \
         or 2025-03-14 09:30:00+01:00"
    )]
    Unknown { column: String },
    #[error("its times are both dates and numbers, from line {line}; write them all in one way")]
    DatesAndNumbers { line: usize },
}

impl TimeError {
    pub(super) fn in_file(self, path: &Path) -> DataError {
        FormatError::invalid(path, self).into()
    }
}

/// When a row came about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RowTime {
    /// The number itself, or for a date the microseconds since 1970.
    pub value: f64,
    pub is_date: bool,
}

impl RowTime {
    pub fn of(row: &ParsedRow, column: &str) -> Result<Self, RowError> {
        let cell = row.cell(column)?;
        Self::parse(cell).ok_or_else(|| {
            let column = column.to_owned();
            RowError::Time(match cell {
                Json::Null => TimeError::Empty { column },
                _ => TimeError::Unknown { column },
            })
        })
    }

    fn parse(cell: &Json) -> Option<Self> {
        let text = cell.as_str().unwrap_or_default().trim();
        if let Some(value) = cell.as_f64().or_else(|| parse_plain_number(text)) {
            return Some(Self {
                value,
                is_date: false,
            });
        }
        Some(Self {
            value: parse_date(text)?.and_utc().timestamp_micros() as f64,
            is_date: true,
        })
    }
}

fn parse_plain_number(text: &str) -> Option<f64> {
    let could_be_date = text.split_once('.').is_some_and(|(whole, fraction)| {
        whole.len() < MIN_DIGITS_BEFORE_FRACTION && fraction != "0"
    });
    let number: f64 = text.parse().ok()?;
    (number.is_finite() && !could_be_date).then_some(number)
}

/// Parses a month, a day or a moment, and gives its start in UTC. A time without a zone counts as
/// UTC. The year must come first, because the day and the month of `03/04/2025` cannot be told.
fn parse_date(text: &str) -> Option<NaiveDateTime> {
    let year = text.get(..4)?;
    if !year.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let text = text
        .trim_end_matches(" UTC")
        .replace('/', "-")
        .replacen('T', " ", 1);
    for format in ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M"] {
        if let Ok(time) = NaiveDateTime::parse_from_str(&text, format) {
            return Some(time);
        }
        if let Ok(time) = DateTime::parse_from_str(&text, &format!("{format}%#z")) {
            return Some(time.naive_utc());
        }
    }
    let day = NaiveDate::parse_from_str(&text, "%Y-%m-%d")
        .or_else(|_| NaiveDate::parse_from_str(&format!("{text}-01"), "%Y-%m-%d"))
        .ok()?;
    Some(day.and_time(NaiveTime::MIN))
}

/// Returns the part of each group. A group counts as being as new as its newest row, so that no row
/// of an earlier part is from the time of a later one.
pub(super) fn assign(groups: &[Group], shares: &[SplitShare]) -> Vec<usize> {
    let mut parts: Vec<usize> = (0..shares.len()).collect();
    parts.sort_by_key(|&part| shares[part].name.eq_ignore_ascii_case(NEWEST_PART));
    let total_rows: usize = groups.iter().map(|group| group.rows).sum();
    let total_weight: f64 = shares.iter().map(|share| share.weight).sum();
    // The number of rows after which each of `parts` ends.
    let mut ends = Vec::new();
    let mut weight = 0.0;
    for &part in &parts {
        weight += shares[part].weight;
        ends.push(total_rows as f64 * weight / total_weight);
    }

    let mut order: Vec<usize> = (0..groups.len()).collect();
    order.par_sort_by(|&left, &right| {
        let by_time = groups[left].time.total_cmp(&groups[right].time);
        by_time.then(groups[left].shuffle_key.cmp(&groups[right].shuffle_key))
    });
    let mut part_of_group = vec![0; groups.len()];
    let mut earlier_rows = 0;
    for group in order {
        let middle = earlier_rows as f64 + groups[group].rows as f64 / 2.0;
        part_of_group[group] = parts[ends.partition_point(|&end| end < middle)];
        earlier_rows += groups[group].rows;
    }
    part_of_group
}

/// Counts the rows that their group has taken into a part that starts after their own time.
pub(super) fn overlap_notice(
    path: &Path,
    survey: &Survey,
    part_of_group: &[usize],
) -> Option<DataNotice> {
    let part_count = part_of_group.iter().max()? + 1;
    let mut starts = vec![f64::INFINITY; part_count];
    for (group, &part) in survey.groups.iter().zip(part_of_group) {
        starts[part] = starts[part].min(group.time);
    }
    let first_start = starts.iter().copied().fold(f64::INFINITY, f64::min);
    let mut count = 0;
    for row in &survey.rows {
        let start = starts[part_of_group[row.group]];
        count += usize::from(start > first_start && row.time < start);
    }
    (count > 0).then(|| {
        DataNotice::Text(format!(
            "{}: {count} older rows are in a later part, with a newer row of their record or group",
            path.display()
        ))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn any_text_is_a_finite_time_or_none(text in "[0-9]{0,4}[0-9é/:.+TZe -]{0,20}") {
            let time = RowTime::parse(&Json::String(text));
            prop_assert!(time.is_none_or(|time| time.value.is_finite()));
        }
    }
}
