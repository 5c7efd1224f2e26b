//! Writes JSON exactly as Python's `json.dumps` does.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::Json;

/// The arguments of `json.dumps` that the contracts use.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum JsonStyle {
    /// `separators=(",", ":"), ensure_ascii=False`
    Compact,
    /// `ensure_ascii=False`
    Inline,
    /// `indent=1, ensure_ascii=False`
    Indented,
    /// `indent=1`
    IndentedAscii,
}

impl Json {
    /// The value as Python spells it.
    pub fn spell(&self, style: JsonStyle) -> String {
        self.spell_with(style, "Infinity")
    }

    /// Compact JSON that reads back as this value. A number past the range of `f64` is written as
    /// `1e999`, because Python's `Infinity` is not JSON.
    pub fn to_document(&self) -> String {
        self.spell_with(JsonStyle::Compact, "1e999")
    }

    fn spell_with(&self, style: JsonStyle, infinity: &'static str) -> String {
        let mut writer = PythonJsonWriter {
            style,
            infinity,
            out: String::new(),
        };
        writer.write_value(self, 0);
        writer.out
    }
}

struct PythonJsonWriter {
    style: JsonStyle,
    /// The text for a number past the range of `f64`.
    infinity: &'static str,
    out: String,
}

impl PythonJsonWriter {
    fn write_value(&mut self, value: &Json, depth: usize) {
        match value {
            Json::Null => self.out += "null",
            Json::Bool(flag) => self.out += if *flag { "true" } else { "false" },
            Json::Integer(digits) => self.out += digits,
            Json::Float(number) => self.out += &python_float_repr(*number, self.infinity),
            Json::String(text) => self.write_string(text),
            Json::Array(items) => {
                self.write_container(['[', ']'], items.iter().map(|item| (None, item)), depth)
            }
            Json::Object(entries) => self.write_container(
                ['{', '}'],
                entries.iter().map(|(key, item)| (Some(key), item)),
                depth,
            ),
        }
    }

    /// Writes an array or an object. The entries of an array have no keys.
    fn write_container<'a>(
        &mut self,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
    ) {
        let has_entries = entries.len() > 0;
        self.out.push(open);
        for (index, (key, item)) in entries.enumerate() {
            if index > 0 {
                self.out += if self.style == JsonStyle::Inline {
                    ", "
                } else {
                    ","
                };
            }
            self.write_line_break(depth + 1);
            if let Some(key) = key {
                self.write_string(key);
                self.out += if self.style == JsonStyle::Compact {
                    ":"
                } else {
                    ": "
                };
            }
            self.write_value(item, depth + 1);
        }
        if has_entries {
            self.write_line_break(depth);
        }
        self.out.push(close);
    }

    fn write_line_break(&mut self, depth: usize) {
        if matches!(self.style, JsonStyle::Indented | JsonStyle::IndentedAscii) {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(' ', depth));
        }
    }

    fn write_string(&mut self, text: &str) {
        // serde_json escapes the same characters as Python, in the same way.
        let quoted = serde_json::to_string(text).expect("a string serializes");
        if self.style != JsonStyle::IndentedAscii {
            self.out.push_str(&quoted);
            return;
        }
        for character in quoted.chars() {
            if character < '\x7f' {
                self.out.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(self.out, "\\u{unit:04x}").expect("a string takes any text");
            }
        }
    }
}

/// Python's `repr`: the shortest digits that read back, in exponent form below 1e-4 and from 1e16.
fn python_float_repr(number: f64, infinity: &str) -> String {
    let sign = if number.is_sign_negative() { "-" } else { "" };
    // Where two shortest spellings are equally near, serde_json takes the even one as Python does.
    // The standard library takes the larger.
    let Some(shortest) =
        serde_json::Number::from_f64(number.abs()).map(|number| number.to_string())
    else {
        return format!("{sign}{infinity}");
    };
    let (mantissa, exponent) = shortest.split_once('e').unwrap_or((&shortest, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    // Find the significant digits, and the power of ten of the first one.
    let padded = [whole, fraction].concat();
    let digits = padded.trim_matches('0');
    if digits.is_empty() {
        return format!("{sign}0.0");
    }
    let leading_zeros = padded.len() - padded.trim_start_matches('0').len();
    let exponent: isize = exponent.parse().expect("a decimal exponent");
    let exponent = exponent + whole.len() as isize - leading_zeros as isize - 1;
    match exponent {
        // For example, 0.00123.
        -4..0 => format!(
            "{sign}0.{}{digits}",
            "0".repeat(exponent.unsigned_abs() - 1)
        ),
        // For example, 123.0 or 1.23. Both sides of the point are padded with zeros.
        0..16 => {
            let width = exponent as usize + 1;
            let (whole, fraction) = digits.split_at(width.min(digits.len()));
            format!("{sign}{whole:0<width$}.{fraction:0<1}")
        }
        // For example, 1e+16 or 1.23e-05.
        _ => {
            let (first, rest) = digits.split_at(1);
            let point = if rest.is_empty() { "" } else { "." };
            format!("{sign}{first}{point}{rest}e{exponent:+03}")
        }
    }
}
