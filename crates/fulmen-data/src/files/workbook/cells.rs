//! Converts a workbook's cells to JSON values.

use calamine::{Data, ExcelDateTime};
use chrono::NaiveDateTime;
use fulmen_decision::json::Json;

use crate::files::spelling::{self, NANOSECONDS_PER_SECOND};
use crate::files::table::tidy_text;

/// A spreadsheet shows at most this many digits, which hides the rounding errors of its formulas.
const SHOWN_DIGITS: usize = 15;
/// Every whole number up to this size is exact in an `f64`.
const MAX_EXACT_INTEGER: f64 = (1_u64 << 53) as f64;

pub(super) fn to_json(cell: &Data) -> Json {
    let text = match cell {
        // pandas too reads an error, such as `#N/A`, as a missing value.
        Data::Empty | Data::Error(_) => return Json::Null,
        Data::Bool(flag) => return Json::Bool(*flag),
        Data::Int(number) => return Json::Integer(number.to_string()),
        Data::Float(number) => return to_number(*number),
        Data::DateTime(moment) => match excel_time(moment) {
            Some(text) => text,
            None => return to_number(moment.as_f64()),
        },
        Data::DateTimeIso(text) => match text.parse::<NaiveDateTime>() {
            Ok(moment) => spelling::date_time(moment),
            Err(_) => text.clone(),
        },
        Data::DurationIso(text) => ods_time(text).unwrap_or_else(|| text.clone()),
        Data::String(text) => tidy_text(text),
    };
    if text.is_empty() {
        Json::Null
    } else {
        Json::String(text)
    }
}

/// A workbook stores every number as a float, and shows a whole one without a fraction.
fn to_number(number: f64) -> Json {
    let is_integer = |number: f64| number.fract() == 0.0 && number.abs() <= MAX_EXACT_INTEGER;
    let shown = if is_integer(number) {
        number
    } else {
        spelling::round_to_digits(number, SHOWN_DIGITS)
    };
    if is_integer(shown) {
        Json::Integer((shown as i64).to_string())
    } else {
        spelling::float(shown)
    }
}

/// Excel stores a date, a time of day or a duration as a number of days.
fn excel_time(moment: &ExcelDateTime) -> Option<String> {
    if moment.is_duration() {
        let milliseconds = moment.as_duration()?.num_milliseconds();
        return Some(spelling::duration(i128::from(milliseconds) * 1_000_000));
    }
    let date_time = moment.as_datetime()?;
    Some(if (0.0..1.0).contains(&moment.as_f64()) {
        date_time.time().to_string()
    } else {
        spelling::date_time(date_time)
    })
}

/// OpenDocument stores both a time of day and a duration as text such as `PT14H30M00S`. Less than
/// a day is written as a clock shows it, which suits both.
fn ods_time(text: &str) -> Option<String> {
    let (sign, magnitude) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (hours, rest) = magnitude.strip_prefix("PT")?.split_once('H')?;
    let (minutes, rest) = rest.split_once('M')?;
    let hours: u32 = hours.parse().ok()?;
    let minutes: u8 = minutes.parse().ok()?;
    let seconds = rest.strip_suffix('S')?;
    if sign > 0 && hours < 24 {
        return Some(format!("{hours:02}:{minutes:02}:{seconds:0>2}"));
    }
    let seconds: f64 = seconds.parse().ok()?;
    let whole_seconds = i128::from(hours) * 3600 + i128::from(minutes) * 60;
    let nanoseconds = (seconds * f64::from(NANOSECONDS_PER_SECOND)).round() as i64;
    let total = whole_seconds * i128::from(NANOSECONDS_PER_SECOND) + i128::from(nanoseconds);
    Some(spelling::duration(sign * total))
}
