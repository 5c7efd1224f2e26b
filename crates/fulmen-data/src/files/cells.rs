//! Names and numbers as people type them.

use fulmen_decision::json::{Json, JsonStyle, Object};

/// A name without its case and the marks between its words.
pub(crate) fn folded(name: &str) -> String {
    name.chars()
        .filter(|c| !c.is_whitespace() && !"_-".contains(*c))
        .flat_map(char::to_lowercase)
        .collect()
}

/// The value under `key`, however that is capitalized. It may be null.
pub(crate) fn field<'a>(fields: &'a Object, key: &str) -> Option<&'a Json> {
    fields.get(key).or_else(|| {
        let key = folded(key);
        fields
            .iter()
            .find(|(other, _)| folded(other) == key)
            .map(|(_, value)| value)
    })
}

/// The value under `key` as an id or a group's name.
pub(crate) fn name(fields: &Object, key: &str) -> Option<String> {
    fields
        .get(key)
        .filter(|value| **value != Json::Null)
        .map(|value| value.to_text(JsonStyle::Compact))
}

/// A number, or text that spells one, perhaps with a decimal comma or as a percentage.
pub(crate) fn number(value: &Json) -> Option<f64> {
    let spelled = |text: &str| {
        let (digits, scale) = text
            .trim()
            .strip_suffix('%')
            .map_or((text, 1.0), |digits| (digits, 100.0));
        Some(
            digits
                .trim()
                .replacen(',', ".", 1)
                .replacen('−', "-", 1)
                .parse::<f64>()
                .ok()?
                / scale,
        )
    };
    value
        .as_str()
        .map_or(value.as_f64(), spelled)
        .filter(|number| number.is_finite())
}

/// The list or object that a cell spells in JSON, or else the cell.
pub(crate) fn unpacked(cell: Json) -> Json {
    cell.as_str()
        .filter(|text| text.starts_with(['{', '[']))
        .and_then(|text| Json::parse(text).ok())
        .unwrap_or(cell)
}
