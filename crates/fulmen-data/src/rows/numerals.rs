//! The numbers with which the levels of a score are described, such as the 2 of "2. fair".
//!
//! A level's index counts from 0. If the descriptions count otherwise, a number in a label could
//! mean either.

use std::collections::HashSet;

use fulmen_decision::json::Json;

use super::spelling::normalize;
use crate::files::parse_number;

/// A level whose description has another number than its index.
#[derive(Debug)]
struct MisplacedLevel {
    index: usize,
    numeral: f64,
}

/// How the descriptions of a score's levels are numbered.
#[derive(Debug, Default)]
pub(super) struct Numerals {
    /// The misplaced levels whose numeral could be taken for an index.
    misleading: Vec<MisplacedLevel>,
    /// Whether several levels are misplaced, so that the descriptions are a numbering of their own.
    is_numbering: bool,
}

impl Numerals {
    pub fn of(descriptions: &[String]) -> Self {
        let mut seen = HashSet::new();
        let mut misplaced = Vec::new();
        for (index, description) in descriptions.iter().enumerate() {
            let Some(numeral) = leading_number(description) else {
                continue;
            };
            // Numbers that repeat, as in "1 day" and "1 week", name no level.
            if !seen.insert(numeral.to_bits()) {
                return Self::default();
            }
            if numeral != index as f64 {
                misplaced.push(MisplacedLevel { index, numeral });
            }
        }
        let is_numbering = misplaced.len() > 1;
        let indices = 0.0..=descriptions.len() as f64 - 1.0;
        misplaced.retain(|level| indices.contains(&level.numeral));
        Self {
            misleading: misplaced,
            is_numbering,
        }
    }

    /// Whether no index could be taken for another level's description.
    pub fn agree_with_indices(&self) -> bool {
        self.misleading.is_empty()
    }

    /// The index of a level that makes `number` ambiguous.
    ///
    /// With the levels "1" to "5", even 0 and 5 count as ambiguous. Each fits only one reading, but
    /// taking them would let one file mix both.
    pub fn conflict_with(&self, number: f64) -> Option<usize> {
        let same_number = self.misleading.iter().find(|level| level.numeral == number);
        let any = self.misleading.first().filter(|_| self.is_numbering);
        Some(same_number.or(any)?.index)
    }
}

/// The number that a description is, or starts with. A range, such as "1-2 days", has none.
fn leading_number(description: &str) -> Option<f64> {
    let text = normalize(description);
    if let Some(number) = parse_number(&Json::String(text.clone())) {
        return Some(number);
    }
    let is_digit = |character: char| character.is_ascii_digit();
    let rest = text
        .trim_start_matches(['-', '+'])
        .trim_start_matches(is_digit);
    let goes_on = rest
        .strip_prefix(['-', '–', '.', ','])
        .is_some_and(|after_mark| after_mark.starts_with(is_digit));
    if goes_on {
        return None;
    }
    text[..text.len() - rest.len()].parse().ok()
}
