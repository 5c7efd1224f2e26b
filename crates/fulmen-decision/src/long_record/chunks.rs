//! Cuts a record into the chunks that selection keeps or drops: paragraphs, lines, sentences or
//! JSON fields.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use regex::Regex;

use crate::json::{Json, JsonStyle};

/// Small neighbours are joined up to this many tokens.
const PACKED_TOKENS: usize = 150;
const MAX_HEADING_CHARACTERS: usize = 120;
/// Estimates of token counts are raised by this factor, so that they are seldom too low.
const ESTIMATE_MARGIN: f64 = 1.05;
/// Text without any break is cut into pieces on the assumption of this many characters to a token.
const CHARACTERS_PER_TOKEN: usize = 3;
/// A path is repeated for every field below it, so only this much of a huge path is kept.
const MAX_PATH_BYTES: usize = 256;

/// The breaks between paragraphs, between lines and between sentences. Text is cut at the end of a
/// pattern's first capture group.
static BREAKS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [
        r"(\n[ \t]*\n)",
        r"(\n)",
        r#"[.!?。！？](\s+)[A-Z0-9"'(\[\u{3040}-\u{9fff}]"#,
    ]
    .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
});

/// Matches a line that looks like a heading, such as `## Terms`, `Notes:` or `2.1. Scope`.
static HEADING: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"#{1,6}\s+\S.*",
        "==.*==",
        "[a-z][a-z0-9 ,&()/'-]{0,60}:",
        r"(section|part|chapter|article)\s+\S.*",
        r"\d+(\.\d+)*[.)]\s+[a-z].{0,80}",
    ];
    Regex::new(&format!(r"(?i)^({})\s*$", forms.join("|"))).expect("a valid pattern")
});

/// Guesses token counts from byte counts.
#[derive(Clone, Copy)]
pub struct TokenEstimator {
    pub tokens_per_byte: f64,
}

impl TokenEstimator {
    pub fn tokens(self, bytes: usize) -> usize {
        (bytes as f64 * self.tokens_per_byte * ESTIMATE_MARGIN) as usize + 1
    }
}

pub struct RecordChunk {
    pub text: String,
    /// The latest heading, or the path of a JSON value; may be empty.
    pub heading: Arc<str>,
    /// Whether this chunk follows the previous chunk in one text, with nothing between.
    pub continues: bool,
    /// The index of the first chunk of this chunk's line, as a long line has several chunks.
    pub line_start: usize,
    /// Whether this chunk is a piece of text, and not a group of fields.
    pub is_prose: bool,
}

/// Collects a record's chunks, in the record's order.
pub struct RecordChunker {
    pub estimator: TokenEstimator,
    /// The most tokens in a chunk.
    pub max_chunk_tokens: usize,
    pub chunks: Vec<RecordChunk>,
}

impl RecordChunker {
    fn fits(&self, bytes: usize) -> bool {
        self.estimator.tokens(bytes) <= self.max_chunk_tokens
    }

    /// Adds the chunks of the JSON value at `path`, such as `orders[2].note`.
    pub fn add(&mut self, value: &Json, path: &str) {
        let dot = if path.is_empty() { "" } else { "." };
        match value {
            Json::Object(entries) => self.add_fields(
                entries
                    .iter()
                    .map(|(key, value)| (format!("{path}{dot}{key}"), value)),
                path,
            ),
            Json::Array(items) => self.add_fields(
                items
                    .iter()
                    .enumerate()
                    .map(|(index, item)| (format!("{path}[{index}]"), item)),
                path,
            ),
            other => self.add_prose(&other.to_text(JsonStyle::Compact), path),
        }
    }

    /// Adds a `path: value` line for each field, and packs neighbouring lines into one chunk. A
    /// field that is too long for a chunk is cut up in turn.
    fn add_fields<'a>(&mut self, fields: impl Iterator<Item = (String, &'a Json)>, parent: &str) {
        let heading = Arc::<str>::from(parent);
        // Whether the last chunk consists of these fields, so that another may be appended to it.
        let mut can_append = false;
        for (path, value) in fields {
            let text = format!("{path}: {}", value.to_text(JsonStyle::Compact));
            let fits_last_chunk = can_append
                && self
                    .chunks
                    .last()
                    .is_some_and(|last| self.fits(last.text.len() + 1 + text.len()));
            let fits_alone = self.fits(text.len());
            if fits_last_chunk && let Some(last) = self.chunks.last_mut() {
                last.text.push('\n');
                last.text.push_str(&text);
            } else if fits_alone {
                self.chunks.push(RecordChunk {
                    text,
                    heading: heading.clone(),
                    continues: false,
                    line_start: self.chunks.len(),
                    is_prose: false,
                });
            } else {
                self.add(value, end_of_path(&path));
            }
            can_append = fits_alone;
        }
    }

    /// Adds the chunks of a text, each under the latest heading in the text.
    fn add_prose(&mut self, text: &str, path: &str) {
        let mut spans = Vec::new();
        self.split(text, 0..text.len(), 0, &mut spans);
        let mut heading = Arc::<str>::from(path);
        let mut previous_end: Option<usize> = None;
        // The first chunk of the line that the previous chunk left unfinished, if it did.
        let mut unfinished_line: Option<usize> = None;
        for span in spans {
            let piece = &text[span.clone()];
            if piece.trim().is_empty() {
                continue;
            }
            if let Some(title) = leading_heading(piece) {
                let separator = if path.is_empty() { "" } else { " > " };
                heading = format!("{path}{separator}{title}").into();
            }
            let is_within_line = !piece.strip_suffix('\n').unwrap_or(piece).contains('\n');
            let is_same_line = is_within_line
                && previous_end.is_some_and(|end| !text[end..span.start].contains('\n'));
            let line_start = match unfinished_line {
                Some(first_chunk) if is_same_line => first_chunk,
                _ => self.chunks.len(),
            };
            self.chunks.push(RecordChunk {
                text: piece.to_owned(),
                heading: heading.clone(),
                continues: previous_end == Some(span.start),
                line_start,
                is_prose: true,
            });
            unfinished_line = (is_within_line && !piece.ends_with('\n')).then_some(line_start);
            previous_end = Some(span.end);
        }
    }

    /// Cuts the bytes `span` of `text` at `BREAKS[level]`, and then at finer breaks, until every
    /// part fits a chunk. The parts are appended to `parts`.
    fn split(&self, text: &str, span: Range<usize>, level: usize, parts: &mut Vec<Range<usize>>) {
        if self.fits(span.len()) {
            parts.push(span);
            return;
        }
        let Some(breaks) = BREAKS.get(level) else {
            // There is no finer break, so the text is cut into pieces of equal length.
            let cuts: Vec<usize> = text[span.clone()]
                .char_indices()
                .step_by(CHARACTERS_PER_TOKEN * self.max_chunk_tokens)
                .map(|(offset, _)| span.start + offset)
                .chain([span.end])
                .collect();
            parts.extend(cuts.array_windows().map(|&[start, end]| start..end));
            return;
        };
        let cuts = breaks
            .captures_iter(&text[span.clone()])
            .filter_map(|found| Some(span.start + found.get(1)?.end()));
        let max_packed_tokens = self.max_chunk_tokens.min(PACKED_TOKENS);
        let mut packed = span.start..span.start;
        for cut in cuts.filter(|&cut| cut < span.end).chain([span.end]) {
            if !packed.is_empty() && self.estimator.tokens(cut - packed.start) > max_packed_tokens {
                self.split(text, packed.clone(), level + 1, parts);
                packed.start = packed.end;
            }
            packed.end = cut;
        }
        self.split(text, packed, level + 1, parts);
    }
}

/// The first line of `text`, if that line is a heading.
fn leading_heading(text: &str) -> Option<&str> {
    let first_line = text.trim().split('\n').next().unwrap_or_default();
    let is_heading =
        first_line.chars().count() < MAX_HEADING_CHARACTERS && HEADING.is_match(first_line);
    is_heading.then_some(first_line.trim())
}

fn end_of_path(path: &str) -> &str {
    &path[path.ceil_char_boundary(path.len().saturating_sub(MAX_PATH_BYTES))..]
}
