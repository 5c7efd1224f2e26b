//! Finds an option name that a question has twice. Parsing would silently merge the two options.

use std::collections::HashSet;
use std::fmt;

use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The first key that an object has twice.
struct FirstDuplicateKey(Option<String>);

impl<'de> Deserialize<'de> for FirstDuplicateKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(FirstDuplicateKey(None))
    }
}

impl<'de> Visitor<'de> for FirstDuplicateKey {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, IgnoredAny)) = entries.next_entry::<String, _>()? {
            let duplicate = seen.replace(key);
            if self.0.is_none() {
                self.0 = duplicate;
            }
        }
        Ok(self)
    }
}

/// A name that a question's criteria have twice.
pub struct DuplicateOption {
    pub question_id: String,
    pub name: String,
}

/// Searches the JSON text of a request.
pub fn find_duplicate_option(request: &str) -> Option<DuplicateOption> {
    let questions = raw_field(request, "questions")?;
    for (question_id, question) in raw_fields(questions)? {
        if let Some(criteria) = raw_field(question.get(), "criteria")
            && let Ok(FirstDuplicateKey(Some(name))) = serde_json::from_str(criteria)
        {
            return Some(DuplicateOption { question_id, name });
        }
    }
    None
}

/// The fields of the JSON text of an object, with their values left as text.
fn raw_fields(object: &str) -> Option<IndexMap<String, &RawValue>> {
    serde_json::from_str(object).ok()
}

fn raw_field<'a>(object: &'a str, key: &str) -> Option<&'a str> {
    let value: &'a RawValue = raw_fields(object)?.swap_remove(key)?;
    Some(value.get())
}
