//! Splits a JSON file into its *items*, which are its top-level values or its array's elements. The
//! file may be JSON Lines, one array, or a sequence of pretty-printed objects.

use std::ops::Range;

use fulmen_decision::Request;
use fulmen_decision::json::{Json, Object};
use rayon::prelude::*;
use serde_json::value::RawValue;

use super::error::{FileSyntaxError, LineResults, LineSyntaxError};

/// The text of a JSON file, with the position of each item. Items are parsed on demand.
pub(crate) struct JsonFile {
    text: String,
    /// The number of each item's first line, and the item's byte range in `text`.
    items: Vec<(usize, Range<usize>)>,
}

impl JsonFile {
    /// Finds the items in `text`. Empty lines and lines that start with `#` are skipped.
    pub fn new(text: String) -> Result<Self, FileSyntaxError> {
        let line_ending = if text.contains('\n') { '\n' } else { '\r' };
        // Concatenating files leaves their byte-order marks at the starts of lines.
        let mut item_texts: Vec<&str> = text
            .split(line_ending)
            .map(|line| line.trim_start_matches('\u{feff}').trim())
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .collect();
        // Every item is a slice of `text`, so its address gives its offset.
        let offset_of = |item: &str| item.as_ptr().addr() - text.as_ptr().addr();

        // The items of an array or of pretty-printed objects may span lines.
        if let Some(&first_line) = item_texts.first()
            && (first_line.starts_with('[') || first_line == "{")
        {
            let (preamble, document) = text.split_at(offset_of(first_line));
            let values: Result<Vec<&RawValue>, _> = if first_line.starts_with('[') {
                serde_json::from_str(document)
            } else {
                serde_json::Deserializer::from_str(document)
                    .into_iter()
                    .collect()
            };
            let values = values.map_err(|cause| FileSyntaxError::InvalidJson {
                line: cause.line() + preamble.matches(line_ending).count(),
                cause,
            })?;
            item_texts = values.into_iter().map(RawValue::get).collect();
        }

        let mut items = Vec::with_capacity(item_texts.len());
        let mut line = 1;
        let mut previous_start = 0;
        for item in item_texts {
            let start = offset_of(item);
            line += text[previous_start..start].matches(line_ending).count();
            items.push((line, start..start + item.len()));
            previous_start = start;
        }
        Ok(Self { text, items })
    }

    /// Whether the last line has a line ending.
    pub fn is_terminated(&self) -> bool {
        self.text.ends_with(['\n', '\r'])
    }

    /// The line number and the text of each item.
    pub fn items(&self) -> impl Iterator<Item = (usize, &str)> {
        self.items
            .iter()
            .map(|(line, range)| (*line, &self.text[range.clone()]))
    }

    /// The first item that is a valid JSON object, from which callers tell the kind of file.
    pub fn first_object(&self) -> Option<Object> {
        self.items()
            .find_map(|(_, text)| Self::parse_object(text).ok())
    }

    /// Calls `convert` with the line number and the text of each item, in parallel.
    pub fn par_map<T: Send, E: Send>(
        &self,
        convert: impl Fn(usize, &str) -> Result<T, E> + Sync,
    ) -> LineResults<T, E> {
        self.items
            .par_iter()
            .map(|(line, range)| (*line, convert(*line, &self.text[range.clone()])))
            .collect()
    }

    /// Parses one item, which must be an object.
    pub fn parse_object(text: &str) -> Result<Object, LineSyntaxError> {
        Request::check_size(text).map_err(LineSyntaxError::TooLarge)?;
        match Json::parse(text).map_err(LineSyntaxError::InvalidJson)? {
            Json::Object(fields) => Ok(fields),
            other => Err(LineSyntaxError::NotAnObject {
                excerpt: other.excerpt(),
            }),
        }
    }
}
