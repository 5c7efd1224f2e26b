//! Templates in which `{column}` stands for a row's cell, as in the task files of the training tool
//! laya-finetune.

use fulmen_decision::json::{Json, JsonStyle, Object};

use super::error::RowError;
use crate::files::find_field;

/// The cell of a column that the row must have.
pub(super) fn required_cell<'a>(cells: &'a Object, column: &str) -> Result<&'a Json, RowError> {
    find_field(cells, column).ok_or_else(|| missing_column(cells, column))
}

/// The error for a row that lacks `column`. It lists the columns that the row has.
pub(super) fn missing_column(cells: &Object, column: &str) -> RowError {
    RowError::MissingColumn {
        column: column.to_owned(),
        available: column_names(cells),
    }
}

/// The names of a row's columns, for a message.
pub(super) fn column_names(cells: &Object) -> String {
    Json::Array(cells.keys().cloned().map(Json::String).collect()).excerpt()
}

/// Replaces each `{column}` with that column's cell, or with nothing if the cell is empty.
///
/// `{{` and `}}` are literal braces. Braces inside a cell are not expanded.
pub(super) fn fill_template(template: &str, cells: &Object) -> Result<String, RowError> {
    let mut text = String::new();
    let mut rest = template;
    while let Some(position) = rest.find(['{', '}']) {
        text += &rest[..position];
        let (brace, after_brace) = rest[position..].split_at(1);
        if let Some(after_escape) = after_brace.strip_prefix(brace) {
            text += brace;
            rest = after_escape;
        } else if brace == "{"
            && let Some((column, after_placeholder)) = after_brace.split_once('}')
        {
            let cell = required_cell(cells, column)?;
            if *cell != Json::Null {
                text += &cell.to_text(JsonStyle::Compact);
            }
            rest = after_placeholder;
        } else {
            return Err(RowError::LoneBrace {
                template: template.to_owned(),
            });
        }
    }
    Ok(text + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cells() -> Object {
        Object::from([
            ("A".into(), Json::String("{b}".into())),
            ("b".into(), Json::Null),
        ])
    }

    #[test]
    fn braces_inside_a_cell_are_not_expanded() {
        assert_eq!(
            fill_template("{{é}} {a}{b}.", &cells()).unwrap(),
            "{é} {b}."
        );
    }

    #[test]
    fn an_unknown_column_is_an_error() {
        let error = fill_template("{c}", &cells()).unwrap_err();
        assert!(matches!(error, RowError::MissingColumn { column, .. } if column == "c"));
    }

    #[test]
    fn a_lone_brace_is_an_error() {
        let error = fill_template("{a", &cells()).unwrap_err();
        assert!(matches!(error, RowError::LoneBrace { .. }));
    }
}
