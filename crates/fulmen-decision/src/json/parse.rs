//! Builds a [`Json`] from text.
//!
//! serde_json checks the syntax and unescapes the strings. It cannot build the values, because it
//! rounds a long integer to a float.

use serde::de::IgnoredAny;

use super::{Json, JsonError, MAX_DEPTH, MAX_VALUES, Object};

/// The way from a document's top to a value: a key for each object, and `None` for each array.
pub type KeyPath = [Option<String>];

impl Json {
    /// Parses one JSON document.
    pub fn parse(text: &str) -> Result<Self, JsonError> {
        Self::parse_noting_repeats(text, &mut |_, _| {})
    }

    /// Parses one JSON document, and calls `on_repeat` with an object's path and a key whenever
    /// that object repeats that key. The result no longer shows the repetition.
    pub(crate) fn parse_noting_repeats(
        text: &str,
        on_repeat: &mut dyn FnMut(&KeyPath, &str),
    ) -> Result<Self, JsonError> {
        serde_json::from_str::<IgnoredAny>(text).map_err(JsonError::Syntax)?;
        let mut builder = ValueBuilder {
            rest: text,
            path: Vec::new(),
            value_count: 0,
            on_repeat,
        };
        builder.value()
    }
}

/// Reads values from the start of a text whose syntax is known to be valid.
struct ValueBuilder<'a> {
    rest: &'a str,
    path: Vec<Option<String>>,
    value_count: usize,
    on_repeat: &'a mut dyn FnMut(&KeyPath, &str),
}

/// In valid JSON, commas and colons say no more than white space does.
fn is_separator(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\n' | '\r' | ',' | ':')
}

impl ValueBuilder<'_> {
    /// Moves to the next token, and consumes it if it is `bracket`.
    fn take(&mut self, bracket: char) -> bool {
        self.rest = self.rest.trim_start_matches(is_separator);
        let Some(rest) = self.rest.strip_prefix(bracket) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn value(&mut self) -> Result<Json, JsonError> {
        self.value_count += 1;
        if self.value_count > MAX_VALUES {
            return Err(JsonError::TooManyValues);
        }
        if self.take('[') {
            self.array()
        } else if self.take('{') {
            self.object()
        } else if self.rest.starts_with('"') {
            self.string().map(Json::String)
        } else {
            Ok(self.scalar())
        }
    }

    fn check_depth(&self) -> Result<(), JsonError> {
        if self.path.len() == MAX_DEPTH {
            return Err(JsonError::TooDeep);
        }
        Ok(())
    }

    fn array(&mut self) -> Result<Json, JsonError> {
        self.check_depth()?;
        let mut items = Vec::new();
        self.path.push(None);
        while !self.take(']') {
            items.push(self.value()?);
        }
        self.path.pop();
        Ok(Json::Array(items))
    }

    fn object(&mut self) -> Result<Json, JsonError> {
        self.check_depth()?;
        let mut entries = Object::new();
        while !self.take('}') {
            let key = self.string()?;
            if entries.contains_key(&key) {
                (self.on_repeat)(&self.path, &key);
            }
            self.path.push(Some(key));
            let value = self.value()?;
            let key = self.path.pop().flatten().expect("the key was just pushed");
            entries.insert(key, value);
        }
        Ok(Json::Object(entries))
    }

    fn string(&mut self) -> Result<String, JsonError> {
        let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
        // The syntax has been checked, so only unescaping can still fail.
        let Some(Ok(text)) = strings.next() else {
            return Err(JsonError::LoneSurrogate);
        };
        self.rest = &self.rest[strings.byte_offset()..];
        Ok(text)
    }

    fn scalar(&mut self) -> Json {
        let ends_token = |character| is_separator(character) || matches!(character, ']' | '}');
        let length = self.rest.find(ends_token).unwrap_or(self.rest.len());
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest;
        match token {
            "null" => Json::Null,
            "true" => Json::Bool(true),
            "false" => Json::Bool(false),
            "-0" => Json::Integer("0".to_owned()),
            _ if token.contains(['.', 'e', 'E']) => {
                Json::Float(token.parse().expect("a JSON number is a float"))
            }
            _ => Json::Integer(token.to_owned()),
        }
    }
}
