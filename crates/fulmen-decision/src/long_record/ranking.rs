//! Scores how well each chunk of a record matches a question: BM25, a bonus for exact ids, and one
//! round of pseudo-relevance feedback, which adds words of the best chunks to the query.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use regex::Regex;

use crate::json::{Json, JsonStyle};
use crate::question::{Question, QuestionType};

// The constants and the word list are those with which H2O's server shortens records; see NOTICE.

/// BM25's saturation of term frequency.
const K1: f64 = 1.5;
/// BM25's normalization by length.
const B: f64 = 0.75;
/// The weight of a term of an option. A term of the instructions has weight 1.
const OPTION_WEIGHT: f64 = 0.5;
/// What a chunk gains for each id, date or number of the instructions that it contains.
const EXACT_BONUS: f64 = 2.0;
/// Feedback adds to the query the rarest terms of this many of the best chunks.
const FEEDBACK_CHUNKS: usize = 4;
const FEEDBACK_TERMS: usize = 30;
const FEEDBACK_WEIGHT: f64 = 0.3;
/// Sorted, for binary search.
const STOP_WORDS: [&str; 40] = [
    "a", "an", "and", "are", "as", "at", "be", "by", "can", "could", "did", "do", "does", "for",
    "from", "how", "in", "is", "it", "its", "of", "on", "or", "should", "that", "the", "this",
    "to", "was", "were", "what", "when", "which", "who", "whom", "whose", "why", "will", "with",
    "would",
];
/// The most ids, dates and numbers that count, as each takes a search of the whole record.
const MAX_EXACT_STRINGS: usize = 64;

static WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[\p{L}\p{N}]+").expect("a valid pattern"));
/// Ids, dates and numbers.
static EXACT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b([A-Za-z]{1,6}-?\d[\w-]*|\d{4}-\d\d-\d\d|\d+([.,]\d+)*)\b")
        .expect("a valid pattern")
});

/// Whether the character is of a script whose words are matched by pairs of characters.
fn is_unspaced(character: char) -> bool {
    matches!(
        u32::from(character),
        0x0E00..=0x0E7F // Thai
        | 0x3040..=0x30FF // Hiragana and Katakana
        | 0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF // Chinese characters
        | 0xAC00..=0xD7AF // Hangul
    )
}

/// The terms of a text: its words without stop words, and character bigrams for unspaced scripts.
fn terms(lower_case: &str) -> Vec<String> {
    let mut terms = Vec::new();
    for word in WORD.find_iter(lower_case).map(|found| found.as_str()) {
        if !word.chars().any(is_unspaced) {
            if STOP_WORDS.binary_search(&word).is_err() {
                terms.push(word.to_owned());
            }
            continue;
        }
        let characters: Vec<char> = word.chars().collect();
        for run in characters.chunk_by(|&a, &b| is_unspaced(a) && is_unspaced(b)) {
            terms.extend(
                run.windows(run.len().min(2))
                    .map(|bigram| bigram.iter().collect::<String>()),
            );
        }
    }
    terms
}

/// An inverted index of the chunks of one record.
#[derive(Default)]
pub struct Bm25Index {
    /// The text of each chunk, in lower case.
    lower_case: Vec<String>,
    /// How many terms each chunk has.
    lengths: Vec<usize>,
    /// For each term, the chunks that hold it and how often.
    postings: HashMap<String, Vec<(usize, f64)>>,
}

impl Bm25Index {
    /// Adds the record's next chunk.
    pub fn add(&mut self, text: &str) {
        let chunk = self.lower_case.len();
        let lower_case = text.to_lowercase();
        let terms = terms(&lower_case);
        self.lower_case.push(lower_case);
        self.lengths.push(terms.len());
        for term in terms {
            let postings_of_term = self.postings.entry(term).or_default();
            match postings_of_term.last_mut() {
                Some((last, count)) if *last == chunk => *count += 1.0,
                _ => postings_of_term.push((chunk, 1.0)),
            }
        }
    }

    /// One score for each chunk; 0 for one that matches nothing.
    pub fn scores(&self, question: &Question) -> Vec<f64> {
        let instructions = question
            .instructions
            .as_ref()
            .map(query_text)
            .unwrap_or_default();
        let query = weighted_query(question, &instructions);
        let mut scores = self.exact_match_bonuses(&instructions);
        for (term, weight) in &query {
            self.add_term(term, *weight, &mut scores);
        }

        // The feedback terms are ordered by how many chunks have them, so the rarest come first.
        let mut feedback_terms = BTreeSet::new();
        for chunk in best_first(&scores).into_iter().take(FEEDBACK_CHUNKS) {
            for term in terms(&self.lower_case[chunk]) {
                if !query.contains_key(&term) {
                    feedback_terms.insert((self.postings[&term].len(), term));
                }
            }
        }
        for (_, term) in feedback_terms.iter().take(FEEDBACK_TERMS) {
            self.add_term(term, FEEDBACK_WEIGHT, &mut scores);
        }
        scores
    }

    /// Each chunk's bonus for the ids, dates and numbers of the instructions that it contains.
    fn exact_match_bonuses(&self, instructions: &str) -> Vec<f64> {
        let wanted: BTreeSet<String> = EXACT
            .find_iter(instructions)
            .take(MAX_EXACT_STRINGS)
            .map(|found| found.as_str().to_lowercase())
            .collect();
        let mut bonuses = Vec::with_capacity(self.lower_case.len());
        for text in &self.lower_case {
            let matches = wanted
                .iter()
                .filter(|exact| text.contains(exact.as_str()))
                .count();
            bonuses.push(EXACT_BONUS * matches as f64);
        }
        bonuses
    }

    /// Adds one term's BM25 score, times `weight`, to each chunk that has the term.
    fn add_term(&self, term: &str, weight: f64, scores: &mut [f64]) {
        let Some(postings_of_term) = self.postings.get(term) else {
            return;
        };
        let chunk_count = scores.len() as f64;
        let chunks_with_term = postings_of_term.len() as f64;
        let idf = (1.0 + (chunk_count - chunks_with_term + 0.5) / (chunks_with_term + 0.5)).ln();
        let mean_length = self.lengths.iter().sum::<usize>() as f64 / chunk_count;
        for &(chunk, count) in postings_of_term {
            let saturation = K1 * (1.0 - B + B * self.lengths[chunk] as f64 / mean_length);
            scores[chunk] += weight * idf * count * (K1 + 1.0) / (count + saturation);
        }
    }
}

fn query_text(value: &Json) -> String {
    match value {
        Json::Null => String::new(),
        other => other.to_text(JsonStyle::Inline),
    }
}

/// The terms of a question with their weights. A term of the instructions keeps its full weight,
/// even if an option has it too.
fn weighted_query(question: &Question, instructions: &str) -> BTreeMap<String, f64> {
    let mut query = BTreeMap::new();
    for option in &question.options {
        // Whether the option's key is searched for too. A score's keys are only level indices.
        let key_counts = match question.kind {
            QuestionType::Choice => true,
            QuestionType::Noul => option.description != Json::Null,
            QuestionType::Score => false,
        };
        let key = if key_counts { option.key.as_str() } else { "" };
        let text = format!("{key} {}", query_text(&option.description));
        for term in terms(&text.to_lowercase()) {
            query.insert(term, OPTION_WEIGHT);
        }
    }
    for term in terms(&instructions.to_lowercase()) {
        query.insert(term, 1.0);
    }
    query
}

/// The chunks with a positive score, the best first. Of equals, the earlier comes first.
pub fn best_first(scores: &[f64]) -> Vec<usize> {
    let mut chunks: Vec<usize> = (0..scores.len())
        .filter(|&chunk| scores[chunk] > 0.0)
        .collect();
    chunks.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    chunks
}
