//! Repeated option names, which parsing would merge without a word.

use std::collections::HashSet;
use std::fmt;

use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The first key that an object has twice.
struct Repeat(Option<String>);

impl<'de> Deserialize<'de> for Repeat {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Repeat(None))
    }
}

impl<'de> Visitor<'de> for Repeat {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, IgnoredAny)) = entries.next_entry::<String, _>()? {
            self.0 = self.0.or(seen.replace(key));
        }
        Ok(self)
    }
}

/// The id of a question in a request's text, and a name that its criteria have twice.
pub fn repeated_option(request: &str) -> Option<(String, String)> {
    fn fields(object: &str) -> Option<IndexMap<String, &RawValue>> {
        serde_json::from_str(object).ok()
    }

    fields(fields(request)?.get("questions")?.get())?
        .into_iter()
        .find_map(|(id, question)| {
            let Repeat(name) =
                serde_json::from_str(fields(question.get())?.get("criteria")?.get()).ok()?;
            Some((id, name?))
        })
}
