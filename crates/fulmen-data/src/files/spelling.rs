//! Writes the values that JSON has no type for as a person would, the same way for every format.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, FixedOffset, NaiveDateTime, NaiveTime};
use fulmen_decision::json::{Json, Object};

pub(super) const NANOSECONDS_PER_SECOND: u32 = 1_000_000_000;
/// The units of a duration above seconds, with the seconds in each.
const DURATION_UNITS: [(&str, u32); 3] = [("day", 86_400), ("hour", 3600), ("minute", 60)];

/// A float, or null for NaN, which is how pandas marks a missing number.
pub(super) fn float(number: f64) -> Json {
    if number.is_nan() {
        Json::Null
    } else {
        Json::Float(number)
    }
}

/// Rounds to a number of significant decimal digits.
pub(super) fn round_to_digits(number: f64, digits: usize) -> f64 {
    let decimals = digits - 1;
    format!("{number:.decimals$e}").parse().unwrap_or(number)
}

/// Such as `2024-03-05 14:30:00`. Midnight is left out, because spreadsheets and pandas store a
/// plain date as its midnight.
pub(super) fn date_time(moment: NaiveDateTime) -> String {
    if moment.time() == NaiveTime::MIN {
        moment.date().to_string()
    } else {
        moment.to_string()
    }
}

/// Such as `2024-03-05 14:30:00+01:00`. Returns `None` if that time is out of range.
pub(super) fn zoned_date_time(utc: NaiveDateTime, offset: FixedOffset) -> Option<String> {
    let local = utc.checked_add_offset(offset)?;
    Some(format!("{local}{offset}"))
}

/// A time since 1970, with its zone's offset from UTC if it has one. Returns `None` if either is
/// out of range.
pub fn timestamp(microseconds: i64, offset_seconds: Option<i32>) -> Option<String> {
    let moment = DateTime::from_timestamp_micros(microseconds)?.naive_utc();
    match offset_seconds {
        Some(seconds) => zoned_date_time(moment, FixedOffset::east_opt(seconds)?),
        None => Some(date_time(moment)),
    }
}

/// Such as `2 days` or `1 hour 30 minutes 0.5 seconds`.
pub fn duration(nanoseconds: i128) -> String {
    let with_unit = |count: &str, unit: &str| {
        let plural = if count == "1" { "" } else { "s" };
        format!("{count} {unit}{plural}")
    };
    let mut seconds = nanoseconds.unsigned_abs() / u128::from(NANOSECONDS_PER_SECOND);
    let fraction = nanoseconds.unsigned_abs() % u128::from(NANOSECONDS_PER_SECOND);
    let mut parts = Vec::new();
    for (unit, unit_seconds) in DURATION_UNITS {
        let count = seconds / u128::from(unit_seconds);
        seconds %= u128::from(unit_seconds);
        if count > 0 {
            parts.push(with_unit(&count.to_string(), unit));
        }
    }
    if seconds > 0 || fraction > 0 || parts.is_empty() {
        let count = format!("{seconds}.{fraction:09}");
        let count = count.trim_end_matches('0').trim_end_matches('.');
        parts.push(with_unit(count, "second"));
    }
    let sign = if nanoseconds < 0 { "minus " } else { "" };
    format!("{sign}{}", parts.join(" "))
}

/// Bytes as the text that they hold, or else as a data URI.
pub(super) fn binary(bytes: &[u8]) -> String {
    let media_type = match (fulmen_image::media_type(bytes), str::from_utf8(bytes)) {
        (Some(media_type), _) => media_type,
        (None, Ok(text)) => return text.to_owned(),
        (None, Err(_)) => "application/octet-stream",
    };
    format!("data:{media_type};base64,{}", STANDARD.encode(bytes))
}

/// Hugging Face `datasets` stores an image as an object of `bytes` and `path`, either of which may
/// be null. Such an object becomes the image's data URI or path, and any other stays as it is.
pub(super) fn object_or_image(mut entries: Object) -> Json {
    let is_file = entries.len() == 2 && entries.contains_key("path");
    let key = match entries.get("bytes") {
        Some(Json::Null) if is_file => "path",
        Some(Json::String(text)) if is_file && text.starts_with("data:") => "bytes",
        _ => return Json::Object(entries),
    };
    entries.swap_remove(key).unwrap_or(Json::Null)
}
