//! A record divided into the units that selection keeps or drops: paragraphs, lines, sentences or fields.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use regex::Regex;

use crate::json::{Json, JsonStyle};

/// Small neighbours are joined up to this many tokens.
const PACKED_TOKENS: usize = 150;
const MAX_HEADING_CHARACTERS: usize = 120;

/// From coarse to fine. Text is cut at the end of the first group.
static BREAKS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [
        r"(\n[ \t]*\n)",
        r"(\n)",
        r#"[.!?。！？](\s+)[A-Z0-9"'(\[\u{3040}-\u{9fff}]"#,
    ]
    .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
});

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
pub struct Estimate {
    pub tokens_per_byte: f64,
}

impl Estimate {
    pub fn tokens(self, bytes: usize) -> usize {
        (bytes as f64 * self.tokens_per_byte * 1.05) as usize + 1
    }
}

pub struct Unit {
    pub text: String,
    /// The latest heading, or the path of a JSON value; may be empty.
    pub heading: Arc<str>,
    /// Whether it follows the previous unit in one text, with nothing between.
    pub continues: bool,
    /// Units that are parts of one line have the same number here: the index of the first.
    pub line: usize,
    /// Whether it is a piece of text, and not a group of fields.
    pub is_prose: bool,
}

pub struct Divider {
    pub estimate: Estimate,
    /// The most tokens in a unit.
    pub size: usize,
    pub units: Vec<Unit>,
}

impl Divider {
    fn fits(&self, bytes: usize) -> bool {
        self.estimate.tokens(bytes) <= self.size
    }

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
                    .map(|(at, item)| (format!("{path}[{at}]"), item)),
                path,
            ),
            other => self.add_prose(&other.to_text(JsonStyle::Compact), path),
        }
    }

    fn add_fields<'a>(&mut self, fields: impl Iterator<Item = (String, &'a Json)>, parent: &str) {
        let (heading, mut is_open) = (Arc::<str>::from(parent), false);
        for (path, value) in fields {
            let text = format!("{path}: {}", value.to_text(JsonStyle::Compact));
            let has_room = is_open
                && self
                    .units
                    .last()
                    .is_some_and(|group| self.fits(group.text.len() + 1 + text.len()));
            is_open = self.fits(text.len());
            match self.units.last_mut() {
                Some(group) if has_room => group.text.extend(["\n", &text]),
                _ if is_open => self.units.push(Unit {
                    text,
                    heading: heading.clone(),
                    continues: false,
                    line: self.units.len(),
                    is_prose: false,
                }),
                _ => self.add(value, &shortened(&path)),
            }
        }
    }

    fn add_prose(&mut self, text: &str, path: &str) {
        let mut spans = Vec::new();
        self.divide(text, 0..text.len(), 0, &mut spans);
        let mut heading = Arc::<str>::from(path);
        // Where the previous unit ended, and the first unit of the line that it left unfinished.
        let (mut previous_end, mut open_line) = (None, None);
        for span in spans
            .into_iter()
            .filter(|span| !text[span.clone()].trim().is_empty())
        {
            let piece = &text[span.clone()];
            let first_line = piece.trim().split('\n').next().unwrap_or_default();
            if first_line.chars().count() < MAX_HEADING_CHARACTERS && HEADING.is_match(first_line) {
                heading = format!(
                    "{path}{}{}",
                    if path.is_empty() { "" } else { " > " },
                    first_line.trim()
                )
                .into();
            }
            let is_within_line = !piece.strip_suffix('\n').unwrap_or(piece).contains('\n');
            let is_same_line = is_within_line
                && previous_end.is_some_and(|end| !text[end..span.start].contains('\n'));
            let line = open_line
                .filter(|_| is_same_line)
                .unwrap_or(self.units.len());
            open_line = (is_within_line && !piece.ends_with('\n')).then_some(line);
            let continues = previous_end.replace(span.end) == Some(span.start);
            self.units.push(Unit {
                text: piece.into(),
                heading: heading.clone(),
                continues,
                line,
                is_prose: true,
            });
        }
    }

    /// Cuts `span` at breaks of this level and finer ones, until every part fits.
    fn divide(&self, text: &str, span: Range<usize>, level: usize, parts: &mut Vec<Range<usize>>) {
        if self.fits(span.len()) {
            return parts.push(span);
        }
        let Some(breaks) = BREAKS.get(level) else {
            let starts = Vec::from_iter(
                text[span.clone()]
                    .char_indices()
                    .step_by(3 * self.size)
                    .map(|(at, _)| span.start + at)
                    .chain([span.end]),
            );
            return parts.extend(starts.array_windows().map(|&[start, end]| start..end));
        };
        let cuts = breaks
            .captures_iter(&text[span.clone()])
            .filter_map(|found| Some(span.start + found.get(1)?.end()));
        let mut packed = span.start..span.start;
        for cut in cuts.filter(|&cut| cut < span.end).chain([span.end]) {
            if !packed.is_empty()
                && self.estimate.tokens(cut - packed.start) > self.size.min(PACKED_TOKENS)
            {
                self.divide(text, packed.clone(), level + 1, parts);
                packed.start = packed.end;
            }
            packed.end = cut;
        }
        self.divide(text, packed, level + 1, parts);
    }
}

/// A path is repeated for every field below it, so a huge key must not be.
fn shortened(path: &str) -> String {
    const MAX_PATH_BYTES: usize = 256;
    path[path.ceil_char_boundary(path.len().saturating_sub(MAX_PATH_BYTES))..].into()
}
