//! How well each unit of a record matches a question: BM25, a bonus for ids, and one round of feedback.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use regex::Regex;

use crate::json::{Json, JsonStyle};
use crate::{Question, QuestionType};

// The constants and the word list are those of H2O's selector; see NOTICE.
const K1: f64 = 1.5;
const B: f64 = 0.75;
const OPTION_WEIGHT: f64 = 0.5;
const EXACT_BONUS: f64 = 2.0;
const FEEDBACK_UNITS: usize = 4;
const FEEDBACK_TERMS: usize = 30;
const FEEDBACK_WEIGHT: f64 = 0.3;
const STOP_WORDS: [&str; 40] = [
    "a", "an", "and", "are", "as", "at", "be", "by", "can", "could", "did", "do", "does", "for",
    "from", "how", "in", "is", "it", "its", "of", "on", "or", "should", "that", "the", "this",
    "to", "was", "were", "what", "when", "which", "who", "whom", "whose", "why", "will", "with",
    "would",
];
/// Each is searched for in the whole record.
const MAX_EXACT_STRINGS: usize = 64;

static WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[\p{L}\p{N}]+").expect("a valid pattern"));
/// Ids, dates and numbers.
static EXACT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b([A-Za-z]{1,6}-?\d[\w-]*|\d{4}-\d\d-\d\d|\d+([.,]\d+)*)\b")
        .expect("a valid pattern")
});

/// Chinese, Japanese, Korean and Thai, whose words are matched by pairs of characters.
fn is_unspaced(character: char) -> bool {
    matches!(u32::from(character), 0x0E00..=0x0E7F | 0x3040..=0x30FF | 0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xAC00..=0xD7AF | 0xF900..=0xFAFF)
}

fn terms(lower_case: &str) -> Vec<String> {
    let mut terms = Vec::new();
    for word in WORD.find_iter(lower_case).map(|found| found.as_str()) {
        if !word.chars().any(is_unspaced) {
            terms.extend(
                STOP_WORDS
                    .binary_search(&word)
                    .is_err()
                    .then(|| word.to_owned()),
            );
            continue;
        }
        let characters = Vec::from_iter(word.chars());
        for run in characters.chunk_by(|&a, &b| is_unspaced(a) && is_unspaced(b)) {
            terms.extend(run.windows(run.len().min(2)).map(String::from_iter));
        }
    }
    terms
}

/// The units of one record, by their terms.
pub struct Ranking {
    lower_case: Vec<String>,
    lengths: Vec<usize>,
    /// For each term, the units that hold it and how often.
    postings: HashMap<String, Vec<(usize, f64)>>,
}

impl Ranking {
    pub fn new<'a>(units: impl Iterator<Item = &'a str>) -> Self {
        let lower_case = Vec::from_iter(units.map(str::to_lowercase));
        let (mut lengths, mut postings) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (unit, terms) in lower_case.iter().map(|text| terms(text)).enumerate() {
            lengths.push(terms.len());
            for term in terms {
                let holders = postings.entry(term).or_default();
                match holders.last_mut() {
                    Some((last, count)) if *last == unit => *count += 1.0,
                    _ => holders.push((unit, 1.0)),
                }
            }
        }
        Self {
            lower_case,
            lengths,
            postings,
        }
    }

    /// One score for each unit; 0 for one that matches nothing.
    pub fn scores(&self, question: &Question) -> Vec<f64> {
        let text = |value: &Json| {
            if *value == Json::Null {
                String::new()
            } else {
                value.to_text(JsonStyle::Inline)
            }
        };
        let instructions = question.instructions.as_ref().map(text).unwrap_or_default();
        let options = question.options.iter().map(|option| {
            let is_named = question.kind == QuestionType::Choice
                || (question.kind == QuestionType::Noul && option.description != Json::Null);
            format!(
                "{} {}",
                if is_named { &option.key } else { "" },
                text(&option.description)
            )
        });
        let mut query = BTreeMap::new();
        for (text, weight) in options
            .map(|text| (text, OPTION_WEIGHT))
            .chain([(instructions.clone(), 1.0)])
        {
            query.extend(
                terms(&text.to_lowercase())
                    .into_iter()
                    .map(|term| (term, weight)),
            );
        }
        let exact = BTreeSet::from_iter(
            EXACT
                .find_iter(&instructions)
                .take(MAX_EXACT_STRINGS)
                .map(|found| found.as_str().to_lowercase()),
        );
        let bonus = |unit: &String| {
            EXACT_BONUS * exact.iter().filter(|exact| unit.contains(*exact)).count() as f64
        };
        let mut scores = Vec::from_iter(self.lower_case.iter().map(bonus));
        query
            .iter()
            .for_each(|(term, weight)| self.add_term(term, *weight, &mut scores));

        let best = best_first(&scores).into_iter().take(FEEDBACK_UNITS);
        let related = best
            .flat_map(|unit| terms(&self.lower_case[unit]))
            .filter(|term| !query.contains_key(term));
        let rarest_first =
            BTreeSet::from_iter(related.map(|term| (self.postings[&term].len(), term)));
        rarest_first
            .iter()
            .take(FEEDBACK_TERMS)
            .for_each(|(_, term)| self.add_term(term, FEEDBACK_WEIGHT, &mut scores));
        scores
    }

    fn add_term(&self, term: &str, weight: f64, scores: &mut [f64]) {
        let Some(holders) = self.postings.get(term) else {
            return;
        };
        let (units, found) = (scores.len() as f64, holders.len() as f64);
        let rarity = (1.0 + (units - found + 0.5) / (found + 0.5)).ln();
        let mean_length = self.lengths.iter().sum::<usize>() as f64 / units;
        for &(unit, count) in holders {
            let damping = K1 * (1.0 - B + B * self.lengths[unit] as f64 / mean_length);
            scores[unit] += weight * rarity * count * (K1 + 1.0) / (count + damping);
        }
    }
}

/// The units with a positive score; of equals, the earlier comes first.
pub fn best_first(scores: &[f64]) -> Vec<usize> {
    let mut units = Vec::from_iter((0..scores.len()).filter(|&unit| scores[unit] > 0.0));
    units.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    units
}
