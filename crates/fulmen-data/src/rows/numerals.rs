//! The numbers with which the levels of a score are described, such as the 2 of "2. fair".
//!
//! A level's index counts from 0. If the descriptions count otherwise, a number in a label could
//! mean either. A *numeral* is a number that could stand for its level. A number that a description
//! merely mentions, as "within 24 hours" does, is none.

use std::collections::HashMap;

use super::spelling::normalize;

/// Further numbers of one description are not looked at.
const MAX_NUMBERS_PER_LEVEL: usize = 8;

/// A number in a description, or a range such as "1-2".
#[derive(Clone, Copy, Debug)]
struct Number {
    low: f64,
    high: f64,
    /// Whether no word comes before it.
    is_leading: bool,
    /// Whether no word comes after it.
    is_trailing: bool,
}

impl Number {
    fn key(&self) -> [u64; 2] {
        [self.low.to_bits(), self.high.to_bits()]
    }

    /// Whether counting up or down by `steps` leads from this number to `other`.
    fn is_steps_from(&self, other: &Self, steps: usize) -> bool {
        (other.low - self.high).max(self.low - other.high) == steps as f64
    }
}

/// A numeral that is not its level's index.
#[derive(Debug)]
struct MisplacedNumeral {
    level: usize,
    numeral: Number,
}

/// What makes a number ambiguous as a label.
pub(super) enum Conflict {
    /// The number is a numeral of the level at this index.
    Level(usize),
    /// The levels have a numbering of their own.
    Numbering,
}

/// How the descriptions of a score's levels are numbered.
#[derive(Debug, Default)]
pub(super) struct Numerals {
    /// The misplaced numerals that could be taken for an index.
    misleading: Vec<MisplacedNumeral>,
    /// Whether several levels are misplaced, so that the descriptions are a numbering of their own.
    is_numbering: bool,
    has_numbers: bool,
}

impl Numerals {
    pub fn of(descriptions: &[String]) -> Self {
        let numbers: Vec<Vec<Number>> = descriptions.iter().map(|text| numbers_in(text)).collect();
        let has_numbers = numbers.iter().any(|level| !level.is_empty());
        let mut misplaced = Vec::new();
        let mut misplaced_levels = 0;
        for (level, numerals) in numerals_among(numbers).into_iter().enumerate() {
            let is_index = |numeral: &Number| [numeral.low, numeral.high] == [level as f64; 2];
            if numerals.is_empty() || numerals.iter().any(is_index) {
                continue;
            }
            misplaced_levels += 1;
            for numeral in numerals {
                misplaced.push(MisplacedNumeral { level, numeral });
            }
        }
        let last_index = descriptions.len() as f64 - 1.0;
        misplaced.retain(|found| found.numeral.low <= last_index && found.numeral.high >= 0.0);
        Self {
            is_numbering: misplaced_levels > 1 && !misplaced.is_empty(),
            misleading: misplaced,
            has_numbers,
        }
    }

    /// Whether any description has a number, be it a numeral or not.
    pub fn has_numbers(&self) -> bool {
        self.has_numbers
    }

    /// What makes `number` ambiguous, if anything does.
    ///
    /// With the levels "1" to "5", even 0 and 5 count as ambiguous. Each fits only one reading, but
    /// taking them would let one file mix both.
    pub fn conflict_with(&self, number: f64) -> Option<Conflict> {
        let has_number =
            |found: &&MisplacedNumeral| (found.numeral.low..=found.numeral.high).contains(&number);
        match self.misleading.iter().find(has_number) {
            Some(found) => Some(Conflict::Level(found.level)),
            None => self.is_numbering.then_some(Conflict::Numbering),
        }
    }
}

/// Keeps the numerals among each level's numbers. Those are a number that starts its description,
/// numbers that end several descriptions, and numbers that count along with the levels.
fn numerals_among(mut levels: Vec<Vec<Number>>) -> Vec<Vec<Number>> {
    let mut occurrences: HashMap<[u64; 2], usize> = HashMap::new();
    for number in levels.iter().flatten() {
        *occurrences.entry(number.key()).or_default() += 1;
    }
    // A number that repeats beside words, as in "1 day" and "1 week", names no level.
    for numbers in &mut levels {
        numbers.retain(|number| {
            occurrences[&number.key()] == 1 || (number.is_leading && number.is_trailing)
        });
    }

    let numbered: Vec<usize> = (0..levels.len())
        .filter(|&level| !levels[level].is_empty())
        .collect();
    let has_trailing = |numbers: &&Vec<Number>| numbers.iter().any(|number| number.is_trailing);
    let several_trail = levels.iter().filter(has_trailing).count() > 1;
    let mut numerals = vec![Vec::new(); levels.len()];
    for (position, &level) in numbered.iter().enumerate() {
        let neighbours = &numbered[position.saturating_sub(1)..numbered.len().min(position + 2)];
        for number in &levels[level] {
            let counts_along = neighbours.iter().any(|&other| {
                let steps = level.abs_diff(other);
                let mut others = levels[other].iter();
                steps > 0 && others.any(|next| number.is_steps_from(next, steps))
            });
            if number.is_leading || (number.is_trailing && several_trail) || counts_along {
                numerals[level].push(*number);
            }
        }
    }
    numerals
}

/// The numbers and ranges of a description. A percentage is a fraction of 1, as it is in a label.
fn numbers_in(description: &str) -> Vec<Number> {
    let text = normalize(description);
    let mut numbers = Vec::new();
    let mut rest = text.as_str();
    while let Some(start) = rest.find(|character: char| character.is_ascii_digit())
        && numbers.len() < MAX_NUMBERS_PER_LEVEL
    {
        let before = &text[..text.len() - rest.len() + start];
        let (mut first, after) = split_number(&rest[start..]);
        let before_sign = before.strip_suffix(['-', '−']);
        if before_sign.is_some_and(|text| !text.ends_with(char::is_alphanumeric)) {
            first = -first;
        }
        let (last, after) = end_of_range(after).unwrap_or((first, after));
        let is_percentage = after.trim_start().starts_with('%');
        let divisor = if is_percentage { 100.0 } else { 1.0 };
        numbers.push(Number {
            low: first.min(last) / divisor,
            high: first.max(last) / divisor,
            is_leading: !before.contains(char::is_alphanumeric),
            is_trailing: !after.contains(char::is_alphanumeric),
        });
        rest = after;
    }
    numbers
}

/// The number at the start of `text`, which must be a digit, and the text after it.
fn split_number(text: &str) -> (f64, &str) {
    let digit_count = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let (whole, rest) = text.split_at(digit_count(text));
    let after_mark = rest.strip_prefix(['.', ',']).unwrap_or_default();
    let (fraction, after) = after_mark.split_at(digit_count(after_mark));
    let (digits, after) = match fraction.len() {
        0 => (whole.to_owned(), rest),
        3 if rest.starts_with(',') => (format!("{whole}{fraction}"), after),
        _ => (format!("{whole}.{fraction}"), after),
    };
    (digits.parse().expect("digits are a number"), after)
}

/// If `text` goes on as "-5" or " to 5" do, that number and the text after it.
fn end_of_range(text: &str) -> Option<(f64, &str)> {
    let text = text.trim_start();
    let after_mark = text.strip_prefix(['-', '–']).or(text.strip_prefix("to"))?;
    let end = after_mark.trim_start();
    end.starts_with(|character: char| character.is_ascii_digit())
        .then(|| split_number(end))
}
