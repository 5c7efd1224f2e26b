//! JSON Lines, a JSON array, or indented objects one after another.

use std::ops::Range;

use fulmen_decision::Request;
use fulmen_decision::json::{Json, Object};
use rayon::prelude::*;
use serde_json::value::RawValue;

use super::Numbered;
use crate::error::within_line;

pub(crate) struct JsonFile {
    text: String,
    /// Each record's first line, and its place in the text.
    records: Vec<(usize, Range<usize>)>,
}

impl JsonFile {
    pub fn new(text: String) -> Result<Self, String> {
        let ending = if text.contains('\n') { '\n' } else { '\r' };
        // Joining files leaves their byte-order marks at the starts of lines.
        let lines = text
            .split(ending)
            .map(|line| line.trim_start_matches('\u{feff}').trim());
        let mut records =
            Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#')));
        let start = |record: &str| record.as_ptr().addr() - text.as_ptr().addr();
        if let Some(first) = records
            .first()
            .filter(|first| first.starts_with('[') || **first == "{")
        {
            let (above, document) = text.split_at(start(first));
            let values: Result<Vec<&RawValue>, _> = match first.starts_with('[') {
                true => serde_json::from_str(document),
                false => serde_json::Deserializer::from_str(document)
                    .into_iter()
                    .collect(),
            };
            let values = values.map_err(|error| {
                let reason = error.to_string();
                let reason = reason.split(" at line ").next().unwrap_or_default();
                format!(
                    "line {} is not valid JSON: {reason}",
                    error.line() + above.matches(ending).count()
                )
            })?;
            records = values.into_iter().map(RawValue::get).collect();
        }
        let numbered = records.iter().scan((1, 0), |(line, counted), record| {
            *line += text[std::mem::replace(counted, start(record))..start(record)]
                .matches(ending)
                .count();
            Some((*line, start(record)..start(record) + record.len()))
        });
        Ok(Self {
            records: numbered.collect(),
            text,
        })
    }

    /// Whether the last line has its ending.
    pub fn is_terminated(&self) -> bool {
        self.text.ends_with(['\n', '\r'])
    }

    /// Each record's text, with its line.
    pub fn records(&self) -> impl Iterator<Item = (usize, &str)> {
        self.records
            .iter()
            .map(|(line, range)| (*line, &self.text[range.clone()]))
    }

    /// Converts the records on all threads.
    pub fn map<T: Send>(
        &self,
        convert: impl Fn(usize, &str) -> Result<T, String> + Sync,
    ) -> Numbered<T> {
        self.records
            .par_iter()
            .map(|(line, range)| (*line, convert(*line, &self.text[range.clone()])))
            .collect()
    }

    /// One record, which must be an object.
    pub fn parse(text: &str) -> Result<Object, String> {
        Request::check_size(text).map_err(|error| error.to_string())?;
        match Json::parse(text).map_err(within_line)? {
            Json::Object(fields) => Ok(fields),
            other => Err(format!(
                "expected a JSON object, and found {}",
                other.excerpt()
            )),
        }
    }
}
