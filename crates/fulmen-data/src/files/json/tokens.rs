//! The little that is needed of JSON's syntax before an item is parsed.

/// The words that Python's `json.dumps` writes for floats that JSON lacks, and what each becomes.
/// NaN is how pandas marks a missing value. A number past the range of `f64` parses as infinite.
const PYTHON_NUMBERS: [(&str, &str); 2] = [("NaN", "null"), ("Infinity", "1e999")];

/// Follows a text byte by byte, and knows whether it is inside a string.
#[derive(Default)]
pub(super) struct StringTracker {
    is_inside: bool,
    is_escaped: bool,
}

impl StringTracker {
    /// Takes the next byte, and says whether it belongs to a string. The quotation marks do.
    pub fn is_in_string(&mut self, byte: u8) -> bool {
        let was_inside = self.is_inside;
        if self.is_escaped {
            self.is_escaped = false;
        } else if byte == b'"' {
            self.is_inside = !was_inside;
        } else if byte == b'\\' {
            self.is_escaped = was_inside;
        }
        was_inside || self.is_inside
    }
}

/// Replaces the [`PYTHON_NUMBERS`] that stand outside strings.
pub(super) fn replace_python_numbers(text: &str) -> String {
    if !PYTHON_NUMBERS.iter().any(|(word, _)| text.contains(word)) {
        return text.to_owned();
    }
    let bytes = text.as_bytes();
    let mut strings = StringTracker::default();
    let mut replaced = String::with_capacity(text.len());
    let mut copied = 0;
    for (index, &byte) in bytes.iter().enumerate() {
        // A word must start a value, or `1Infinity` would become a number.
        if strings.is_in_string(byte) || (index > 0 && !b":,[- \t\r\n".contains(&bytes[index - 1]))
        {
            continue;
        }
        for (word, replacement) in PYTHON_NUMBERS {
            if bytes[index..].starts_with(word.as_bytes()) {
                replaced += &text[copied..index];
                replaced += replacement;
                copied = index + word.len();
            }
        }
    }
    replaced + &text[copied..]
}
