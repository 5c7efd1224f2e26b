//! Removes the nulls with which a nested column fills the keys that only other rows have.
//!
//! A column of structs has one set of keys for all rows. Where the keys are question ids or
//! options, as in `questions` and `labels`, a row would otherwise get those of all other rows.

use arrow_schema::DataType;
use fulmen_decision::json::Json;

use super::item_type;
use crate::files::error::CellError;

/// The columns whose keys are a row's own. A null in any other column is part of the record.
const KEYED_COLUMNS: [&str; 6] = [
    "questions",
    "question",
    "labels",
    "targets",
    "gold",
    "expected",
];

/// Removes the padding from a cell of `column`, which has the type `data_type`.
pub(super) fn remove(column: &str, cell: &mut Json, data_type: &DataType) -> Result<(), CellError> {
    let is_keyed = |name: &&str| name.eq_ignore_ascii_case(column);
    if data_type.is_nested() && KEYED_COLUMNS.iter().any(is_keyed) {
        remove_nulls(cell, data_type)?;
    }
    Ok(())
}

fn remove_nulls(value: &mut Json, data_type: &DataType) -> Result<(), CellError> {
    // A yes/no question has its two options whatever its criteria are.
    let is_noul = value.get("type").and_then(Json::as_str) == Some("noul");
    match (value, data_type, item_type(data_type)) {
        (Json::Object(entries), DataType::Struct(fields), _) => {
            for (entry, field) in entries.values_mut().zip(fields) {
                // A null is also how a choice lists an option that has no description.
                if field.name() == "criteria"
                    && !is_noul
                    && has_null_field(entry, field.data_type())
                {
                    return Err(CellError::AmbiguousOption);
                }
                remove_nulls(entry, field.data_type())?;
            }
            entries.retain(|_, entry| *entry != Json::Null);
        }
        (Json::Array(items), _, Some(item_type)) => {
            for item in items {
                remove_nulls(item, item_type)?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn has_null_field(value: &Json, data_type: &DataType) -> bool {
    match (value, data_type) {
        (Json::Object(entries), DataType::Struct(_)) => {
            entries.values().any(|entry| *entry == Json::Null)
        }
        _ => false,
    }
}
