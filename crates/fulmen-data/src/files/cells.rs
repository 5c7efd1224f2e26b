//! Lenient access to fields and cells, for names and numbers that people type by hand.

use fulmen_decision::json::{Json, JsonStyle, Object};

use super::python::parse_literal;

/// Lowercases a name and removes whitespace, `_` and `-`, so that `Row ID` equals `row_id`.
pub(crate) fn normalize_name(name: &str) -> String {
    normalized_chars(name).collect()
}

fn normalized_chars(name: &str) -> impl Iterator<Item = char> {
    name.chars()
        .filter(|c| !c.is_whitespace() && !matches!(c, '_' | '-'))
        .flat_map(char::to_lowercase)
}

/// The value under `key`, or else under the first key that equals it after [`normalize_name`]. The
/// value may be null.
pub(crate) fn find_field<'a>(fields: &'a Object, key: &str) -> Option<&'a Json> {
    if let Some(value) = fields.get(key) {
        return Some(value);
    }
    fields
        .iter()
        .find(|(name, _)| normalized_chars(name).eq(normalized_chars(key)))
        .map(|(_, value)| value)
}

/// The value under exactly `key`, unless it is null.
pub(crate) fn non_null<'a>(fields: &'a Object, key: &str) -> Option<&'a Json> {
    fields.get(key).filter(|value| **value != Json::Null)
}

/// The value under exactly `key` as text, unless it is null. Ids and group names may be numbers.
pub(crate) fn non_null_text(fields: &Object, key: &str) -> Option<String> {
    non_null(fields, key).map(|value| value.to_text(JsonStyle::Compact))
}

/// The value of a finite number, or of a string that holds one.
pub(crate) fn parse_number(value: &Json) -> Option<f64> {
    let number = match value.as_str() {
        Some(text) => parse_number_text(text)?,
        None => value.as_f64()?,
    };
    number.is_finite().then_some(number)
}

/// Parses a number that may have a decimal comma, a Unicode minus sign or a percent sign.
fn parse_number_text(text: &str) -> Option<f64> {
    let (digits, divisor) = match text.trim().strip_suffix('%') {
        Some(digits) => (digits, 100.0),
        None => (text, 1.0),
    };
    let ascii = digits.trim().replacen(',', ".", 1).replacen('−', "-", 1);
    let number: f64 = ascii.parse().ok()?;
    Some(number / divisor)
}

/// Parses a cell whose text is an array or object, in JSON or as Python prints it. Any other cell
/// is returned unchanged.
pub(crate) fn parse_embedded_json(cell: Json) -> Json {
    cell.as_str()
        .filter(|text| text.starts_with(['{', '[']))
        .and_then(|text| Json::parse(text).ok().or_else(|| parse_literal(text)))
        .unwrap_or(cell)
}
