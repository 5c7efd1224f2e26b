//! Gathers rows in memory, within the limit on what may be held.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use fulmen_decision::Question;
use fulmen_formats::sha256;

use super::parser::ParsedRow;
use super::row::Row;
use crate::limits::{HeldMemory, LimitError, heap_bytes, json_bytes, text_bytes};

/// Rows whose equal questions are one and the same, even if each row of the file spells them out.
pub(super) struct HeldRows {
    pub rows: Vec<Row>,
    questions_by_hash: HashMap<String, Arc<Question>>,
    memory: HeldMemory,
}

/// The hash of each question that a row spells out. Equal hashes mean equal prompts, which `==`
/// does not, as it ignores the order of an object's keys.
pub(super) struct QuestionHashes(Vec<String>);

impl QuestionHashes {
    pub fn of(parsed: &ParsedRow) -> Self {
        if parsed.shared.is_some() {
            return Self(Vec::new());
        }
        let hash = |question: &Arc<Question>| {
            let json = question.to_json().to_document();
            sha256(format!("{json}{:?}{}", question.threshold, question.id))
        };
        Self(parsed.row.request.questions.iter().map(hash).collect())
    }
}

impl HeldRows {
    /// Makes room for up to `row_count` rows.
    pub fn new(row_count: usize) -> Self {
        Self {
            rows: Vec::with_capacity(row_count.min(HeldMemory::capacity::<Row>())),
            questions_by_hash: HashMap::new(),
            memory: HeldMemory::new("rows"),
        }
    }

    pub fn push(&mut self, mut row: Row, hashes: QuestionHashes) -> Result<(), LimitError> {
        row.golds.shrink_to_fit();
        row.request.questions.shrink_to_fit();
        let mut bytes = row_bytes(&row);
        for (question, hash) in row.request.questions.iter_mut().zip(hashes.0) {
            match self.questions_by_hash.entry(hash) {
                Entry::Occupied(entry) => *question = Arc::clone(entry.get()),
                Entry::Vacant(entry) => {
                    bytes += question_bytes(question) + 2 * text_bytes(entry.key());
                    entry.insert(Arc::clone(question));
                }
            }
        }
        self.memory.add(bytes)?;
        self.rows.push(row);
        Ok(())
    }
}

/// About the memory of a row, without its questions.
fn row_bytes(row: &Row) -> usize {
    let request = &row.request;
    let mut bytes = size_of::<Row>() + json_bytes(&request.state);
    bytes += text_bytes(&row.id) + text_bytes(&row.group) + text_bytes(&row.family);
    bytes += heap_bytes(&request.questions) + heap_bytes(&row.golds);
    for target in row.golds.iter().filter_map(|gold| gold.target.as_deref()) {
        bytes += heap_bytes(target);
    }
    bytes += heap_bytes(&request.boxes) + heap_bytes(&row.gold_boxes);
    bytes += heap_bytes(&request.images);
    for image in request.images.iter().filter(|image| image.path().is_none()) {
        bytes += image.bytes().map_or(0, |file| file.len());
    }
    bytes
}

fn question_bytes(question: &Question) -> usize {
    let mut bytes = size_of::<Question>() + text_bytes(&question.id);
    bytes += question.instructions.as_ref().map_or(0, json_bytes);
    bytes += heap_bytes(&question.options);
    for option in &question.options {
        bytes += text_bytes(&option.key) + json_bytes(&option.description);
    }
    bytes
}
