//! The names of scores' levels. Reads and calibrations know a level only by its index, which says
//! little to a person: the index 2 is the level "3" of a rating from 1 to 5.

use std::collections::{BTreeMap, BTreeSet};

use fulmen_decision::{Question, QuestionType, RecordedQuestions, level_name};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Questions that first appear after so many others get no names, which bounds a header's size.
const MAX_QUESTIONS: usize = 100;

/// The names of the levels of score questions, by the question's id.
///
/// An id has an empty list if its levels differ from row to row, or cannot be told apart.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub struct LevelNames(BTreeMap<String, Vec<String>>);

impl LevelNames {
    /// The names in the questions that a model was trained on.
    pub fn of_trained(questions: &RecordedQuestions) -> Self {
        let text = |level: &Value| match level {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let mut names = Self::default();
        for (id, question) in questions {
            // Only a score has a list as its criteria.
            if let Some(levels) = question["criteria"].as_array() {
                names.add(id, &Vec::from_iter(levels.iter().map(text)));
            }
        }
        names
    }

    /// Whether no question has been seen.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each question's id with the names of its levels.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Vec<String>)> {
        self.0.iter()
    }

    /// The names of the levels of question `id`, if it has been seen.
    pub fn get(&self, id: &str) -> Option<&[String]> {
        self.0.get(id).map(Vec::as_slice)
    }

    /// Notes the levels of `question`, if it is a score.
    pub(crate) fn add_question(&mut self, question: &Question) {
        if question.kind == QuestionType::Score {
            self.add(&question.id, &question.option_names());
        }
    }

    /// Notes the descriptions that the levels of question `id` have in one row.
    pub(crate) fn add(&mut self, id: &str, descriptions: &[String]) {
        let names: Vec<String> = descriptions.iter().map(|text| level_name(text)).collect();
        if let Some(known) = self.0.get_mut(id) {
            if *known != names {
                known.clear();
            }
        } else if self.0.len() < MAX_QUESTIONS {
            let distinct = BTreeSet::from_iter(names.iter().filter(|name| !name.is_empty()));
            let are_distinct = distinct.len() == names.len();
            let names = if are_distinct { names } else { Vec::new() };
            self.0.insert(id.to_owned(), names);
        }
    }

    /// Adds the names of other rows. A question on which the two disagree loses its names.
    pub(crate) fn merge(&mut self, other: &Self) {
        for (id, names) in &other.0 {
            self.add(id, names);
        }
    }

    /// Takes from `fallback` the questions that this has not seen.
    pub fn fill_from(&mut self, fallback: Self) {
        for (id, names) in fallback.0 {
            self.0.entry(id).or_insert(names);
        }
    }

    /// The names of the options of one question, whose keys are `options` in any order.
    pub fn of_question(&self, id: &str, kind: QuestionType, options: &[String]) -> OptionNames<'_> {
        // Another tool's file may give a score's levels keys of their own.
        let is_index = |key: &String| key.parse().is_ok_and(|index: usize| index < options.len());
        if kind != QuestionType::Score || !options.iter().all(is_index) {
            return OptionNames::Keys;
        }
        match self.0.get(id) {
            Some(names) if names.len() == options.len() => OptionNames::Levels(names),
            _ => OptionNames::Indices,
        }
    }
}

/// How the options of one question are shown to people.
#[derive(Clone, Copy)]
pub enum OptionNames<'a> {
    /// The options' keys are their names.
    Keys,
    /// The keys are indices into these names.
    Levels(&'a [String]),
    /// The keys are the indices of levels whose names are unknown.
    Indices,
}

impl OptionNames<'_> {
    /// The name of the option with this key.
    pub fn name(self, key: &str) -> String {
        match self {
            Self::Keys => key.to_owned(),
            Self::Levels(names) => {
                let name = key.parse().ok().and_then(|index: usize| names.get(index));
                name.map_or(key, String::as_str).to_owned()
            }
            Self::Indices => format!("index {key}"),
        }
    }

    /// The same numbers under the options' names. A score's are in the order of its levels.
    pub fn rename(self, by_key: &BTreeMap<String, f64>) -> IndexMap<String, f64> {
        let mut entries = Vec::from_iter(by_key);
        if !matches!(self, Self::Keys) {
            entries.sort_by_key(|(key, _)| key.parse::<usize>().ok());
        }
        entries
            .into_iter()
            .map(|(key, &number)| (self.name(key), number))
            .collect()
    }
}
