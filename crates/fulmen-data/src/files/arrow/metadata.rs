//! What Hugging Face `datasets` and pandas record in a schema's metadata, beyond Arrow's types.

use std::collections::HashMap;

use arrow_schema::{FieldRef, Schema};
use fulmen_decision::json::{Json, JsonStyle};
use serde::Deserialize;

use super::extensions::{Period, opaque_type};

/// What a column's values stand for. A list has the feature of its items.
pub(super) enum Feature {
    /// Arrow's type says everything.
    Plain,
    /// An integer is an index into these names.
    ClassLabel(Vec<String>),
    /// A string is JSON text.
    Json,
    /// A struct holds an image file, or its path.
    Image,
    /// An integer counts periods of this length.
    Period(Period),
    /// The values are of the extension type with this name, which cannot be spelled.
    Opaque(String),
    /// A struct, with the feature of each field.
    Fields(HashMap<String, Feature>),
}

impl Feature {
    /// The feature of each of the schema's fields.
    pub fn of_fields(schema: &Schema) -> Vec<Self> {
        let metadata = parse_metadata(schema, "huggingface");
        let features = metadata.get("info").and_then(|info| info.get("features"));
        let feature_of = |name: &str| features?.get(name).map(Self::parse);
        let of_field = |field: &FieldRef| match (Period::of(field), opaque_type(field)) {
            (Some(period), _) => Self::Period(period),
            (None, Some(name)) => Self::Opaque(name.to_owned()),
            (None, None) => feature_of(field.name()).unwrap_or(Self::Plain),
        };
        schema.fields().iter().map(of_field).collect()
    }

    fn parse(feature: &Json) -> Self {
        let entries = match feature {
            Json::Object(entries) => entries,
            Json::Array(items) => return items.first().map_or(Self::Plain, Self::parse),
            _ => return Self::Plain,
        };
        match (
            feature.get("_type").and_then(Json::as_str),
            feature.get("names"),
        ) {
            (Some("ClassLabel"), Some(Json::Array(names))) => {
                let names = names.iter().map(|name| name.to_text(JsonStyle::Compact));
                Self::ClassLabel(names.collect())
            }
            (Some("Image"), _) => Self::Image,
            (Some("Json"), _) => Self::Json,
            // Each kind of list describes its items under `feature`.
            (Some(_), _) => feature.get("feature").map_or(Self::Plain, Self::parse),
            (None, _) => Self::Fields(
                entries
                    .iter()
                    .map(|(name, field)| (name.clone(), Self::parse(field)))
                    .collect(),
            ),
        }
    }

    /// The feature of a struct's field.
    pub fn field(&self, name: &str) -> &Self {
        match self {
            Self::Fields(fields) => fields.get(name).unwrap_or(&Self::Plain),
            _ => &Self::Plain,
        }
    }
}

/// A named index of evenly spaced numbers, such as ids. pandas stores no column for it.
#[derive(Deserialize)]
pub(super) struct RangeIndex {
    pub name: String,
    start: i64,
    step: i64,
}

impl RangeIndex {
    pub fn of(schema: &Schema) -> Option<Self> {
        let metadata = parse_metadata(schema, "pandas");
        let indexes = metadata.get("index_columns")?.to_document();
        let [index]: [Self; 1] = serde_json::from_str(&indexes).ok()?;
        schema.index_of(&index.name).is_err().then_some(index)
    }

    /// The index of the row that has `earlier_rows` above it.
    pub fn value(&self, earlier_rows: usize) -> Json {
        let value = i128::from(self.start) + i128::from(self.step) * earlier_rows as i128;
        Json::Integer(value.to_string())
    }
}

/// The JSON that a library has stored under `key`, or else null.
fn parse_metadata(schema: &Schema, key: &str) -> Json {
    let text = schema.metadata().get(key);
    text.and_then(|text| Json::parse(text).ok())
        .unwrap_or(Json::Null)
}
