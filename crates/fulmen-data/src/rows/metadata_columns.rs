//! The plain columns that describe a row, and are neither its record nor its answers.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use fulmen_decision::json::{Json, JsonStyle, Object};

use super::answer_columns::AnswerColumns;
use super::error::{QuestionFileError, RowError};
use super::template::required_cell;
use crate::files::{find_field, normalize_name};
use crate::notice::DataNotice;

pub(super) const KEYS: [&str; 4] = ["id", "group", "family", "tier"];

/// The columns from which a row gets some of [`KEYS`].
pub(super) struct MetadataColumns {
    /// Each key for which the file of questions names a column, with that column.
    named: Vec<(&'static str, String)>,
    /// The keys about which the file says nothing. Each is taken from a column of its own name.
    implicit: Vec<&'static str>,
    /// The keys that are read. The columns of the others need not exist.
    wanted: &'static [&'static str],
}

impl MetadataColumns {
    /// Reads the keys from a file of questions, where each is a column's name, or false for none.
    pub fn new(document: &Json, answers: &AnswerColumns) -> Result<Self, QuestionFileError> {
        let mut named = Vec::new();
        let mut implicit = Vec::new();
        for key in KEYS {
            match document.as_object().and_then(|fields| fields.get(key)) {
                None if !answers.contains(key) => implicit.push(key),
                None | Some(Json::Null | Json::Bool(false)) => {}
                Some(Json::String(column)) => named.push((key, column.clone())),
                Some(_) => return Err(QuestionFileError::InvalidMetadataColumn { key }),
            }
        }
        Ok(Self {
            named,
            implicit,
            wanted: &KEYS,
        })
    }

    pub fn read_only_id(&mut self) {
        self.wanted = &["id"];
    }

    /// These columns as a file of questions gives them.
    pub fn to_settings(&self) -> Object {
        let mut settings = Object::new();
        for key in KEYS.into_iter().filter(|key| !self.implicit.contains(key)) {
            settings.insert(key.into(), Json::Bool(false));
        }
        for (key, column) in &self.named {
            settings.insert((*key).into(), Json::String(column.clone()));
        }
        settings
    }

    /// The columns of a table without a file of questions, which are all taken by their name.
    pub fn by_name() -> Self {
        Self {
            named: Vec::new(),
            implicit: KEYS.into(),
            wanted: &KEYS,
        }
    }

    pub fn contains(&self, column: &str) -> bool {
        let name = normalize_name(column);
        let is_named = |(_, column): &(&str, String)| normalize_name(column) == name;
        KEYS.contains(&name.as_str()) || self.named.iter().any(is_named)
    }

    /// The keys that `row` has values for.
    pub fn read(&self, row: &Object) -> Result<Object, RowError> {
        let mut values = Object::new();
        for &key in self.wanted {
            let value = match self.named.iter().find(|(named, _)| *named == key) {
                Some((_, column)) => Some(required_cell(row, column)?),
                None if self.implicit.contains(&key) => find_field(row, key),
                None => None,
            };
            if let Some(value) = value {
                values.insert(key.into(), value.clone());
            }
        }
        Ok(values)
    }

    /// Replaces the keys of `row` that the file of questions says something about.
    pub fn apply_to(&self, row: &mut Object) -> Result<(), RowError> {
        let mut values = self.read(row)?;
        for key in KEYS.into_iter().filter(|key| !self.implicit.contains(key)) {
            row.retain(|column, _| normalize_name(column) != key);
            row.extend(values.swap_remove_entry(key));
        }
        Ok(())
    }

    /// Starts to count the values of the columns that are taken by their name alone, among those of
    /// `first_row`.
    pub fn census(&self, first_row: &Object) -> ImplicitColumns {
        let mut columns = Vec::new();
        for column in first_row.keys() {
            let name = normalize_name(column);
            if let Some(&key) = self.implicit.iter().find(|&&key| key == name) {
                columns.push(ImplicitColumn {
                    key,
                    column: column.clone(),
                    value_hashes: HashSet::new(),
                    filled_cells: 0,
                });
            }
        }
        ImplicitColumns {
            columns,
            hasher: RandomState::new(),
        }
    }
}

/// Counts the values of the columns that are taken by their name alone. A column `Group` may well
/// be a customer's segment, and would then leave a split or an interval with three groups.
pub(super) struct ImplicitColumns {
    columns: Vec<ImplicitColumn>,
    hasher: RandomState,
}

struct ImplicitColumn {
    key: &'static str,
    column: String,
    value_hashes: HashSet<u64>,
    filled_cells: usize,
}

impl ImplicitColumns {
    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    pub fn add(&mut self, row: &Object) {
        for column in &mut self.columns {
            if let Some(cell) = row.get(&column.column)
                && *cell != Json::Null
            {
                let hash = self.hasher.hash_one(cell.to_text(JsonStyle::Compact));
                column.value_hashes.insert(hash);
                column.filled_cells += 1;
            }
        }
    }

    /// A notice for each column that has values. Ids that all differ change nothing, and get none.
    pub fn notices(&self, path: &Path) -> Vec<DataNotice> {
        let mut notices = Vec::new();
        for column in &self.columns {
            let value_count = column.value_hashes.len();
            let is_plain_id = column.key == "id" && value_count == column.filled_cells;
            if value_count > 0 && !is_plain_id {
                notices.push(DataNotice::ImplicitColumn {
                    path: path.into(),
                    column: column.column.clone(),
                    key: column.key.into(),
                    value_count,
                    row_count: column.filled_cells,
                });
            }
        }
        notices
    }
}
