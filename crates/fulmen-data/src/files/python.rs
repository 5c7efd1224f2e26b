//! Parses the text that Python prints for a dict or a list. pandas and `datasets` write a nested
//! cell that way to CSV files and workbooks, as in `{'late': True}`.

use fulmen_decision::json::{Json, JsonStyle, MAX_DEPTH, MAX_VALUES, Object};

use super::spelling;

/// The value of a Python literal, or `None` if `text` is not one within the limits of JSON.
pub(super) fn parse_literal(text: &str) -> Option<Json> {
    let mut parser = LiteralParser {
        rest: text,
        values: 0,
    };
    let value = parser.value(0)?;
    parser.rest.trim().is_empty().then_some(value)
}

struct LiteralParser<'a> {
    rest: &'a str,
    values: usize,
}

impl<'a> LiteralParser<'a> {
    fn value(&mut self, depth: usize) -> Option<Json> {
        self.values += 1;
        if depth >= MAX_DEPTH || self.values > MAX_VALUES {
            return None;
        }
        if self.skip("{") {
            return self.dict(depth).map(spelling::object_or_image);
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.skip(open) {
                let items = self.items(close, |parser| parser.value(depth + 1));
                return items.map(Json::Array);
            }
        }
        if self.rest.starts_with(['\'', '"']) {
            return self.string().map(Json::String);
        }
        match self.word() {
            "None" | "nan" | "NaT" => Some(Json::Null),
            "True" | "np.True_" => Some(Json::Bool(true)),
            "False" | "np.False_" => Some(Json::Bool(false)),
            "b" => self.bytes().map(Json::String),
            word if word == "array" || word.starts_with("np.") => self.numpy_value(depth),
            word => number(word),
        }
    }

    fn dict(&mut self, depth: usize) -> Option<Object> {
        let entries = self.items("}", |parser| {
            let key = parser.value(depth + 1)?.to_text(JsonStyle::Compact);
            parser.skip(":").then_some(())?;
            Some((key, parser.value(depth + 1)?))
        })?;
        Some(entries.into_iter().collect())
    }

    /// Parses items that are separated by commas, and the bracket after them.
    fn items<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.skip(close) {
            items.push(item(self)?);
            if !self.skip(",") {
                return self.skip(close).then_some(items);
            }
        }
        Some(items)
    }

    /// The value in the parentheses of `np.float64(0.5)` or `array([1, 2], dtype=object)`.
    fn numpy_value(&mut self, depth: usize) -> Option<Json> {
        self.skip("(").then_some(())?;
        let value = self.value(depth + 1)?;
        if self.skip(",") && self.skip("dtype=") {
            self.rest = &self.rest[self.rest.find(')')?..];
        }
        self.skip(")").then_some(value)
    }

    fn bytes(&mut self) -> Option<String> {
        let characters = self.string()?;
        let bytes: Result<Vec<u8>, _> = characters.chars().map(u8::try_from).collect();
        Some(spelling::binary(&bytes.ok()?))
    }

    fn string(&mut self) -> Option<String> {
        let mut characters = self.rest.chars();
        let quote = characters.next().filter(|&c| c == '\'' || c == '"')?;
        let mut text = String::new();
        loop {
            match characters.next()? {
                '\\' => text.push(unescape(&mut characters)?),
                character if character == quote => break,
                character => text.push(character),
            }
        }
        self.rest = characters.as_str();
        Some(text)
    }

    /// Takes a name or a number.
    fn word(&mut self) -> &'a str {
        let is_end = |c: char| !c.is_ascii_alphanumeric() && !"._+-".contains(c);
        let end = self.rest.find(is_end).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        word
    }

    /// Skips any space, and then `token` if that comes next.
    fn skip(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        let after = self.rest.strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }
}

/// Python spells numbers as JSON does, except that NumPy's arrays write 1.0 as `1.`.
fn number(word: &str) -> Option<Json> {
    let zero = if word.ends_with('.') { "0" } else { "" };
    let value = Json::parse(&format!("{word}{zero}")).ok()?;
    value.as_f64().map(|_| value)
}

/// The character of the escape sequence after a backslash.
fn unescape(characters: &mut std::str::Chars) -> Option<char> {
    let digit_count = match characters.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        literal @ ('\\' | '\'' | '"') => return Some(literal),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    let mut code = 0;
    for _ in 0..digit_count {
        code = code * 16 + characters.next()?.to_digit(16)?;
    }
    char::from_u32(code)
}
