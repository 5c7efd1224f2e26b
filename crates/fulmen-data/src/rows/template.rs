//! Text with `{column}` in it, as in laya-finetune's tasks.

use fulmen_decision::json::{Json, JsonStyle, Object};

use crate::files::field;

/// The cell of a column that the row must have.
pub(super) fn cell<'a>(cells: &'a Object, column: &str) -> Result<&'a Json, String> {
    field(cells, column).ok_or_else(|| {
        let columns = Json::Array(cells.keys().cloned().map(Json::String).collect());
        format!(
            "it has no {column:?}, only {}; correct the name in the questions' file",
            columns.excerpt()
        )
    })
}

/// Puts each cell in place of its name. Doubled braces stand for themselves, and a cell's own braces stay text.
pub(super) fn fill(template: &str, cells: &Object) -> Result<String, String> {
    let (mut text, mut rest) = (String::new(), template);
    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = rest[at..].split_at(1);
        text += &rest[..at];
        rest = match (
            after.strip_prefix(brace),
            after.split_once('}').filter(|_| brace == "{"),
        ) {
            (Some(after), _) => {
                text += brace;
                after
            }
            (None, Some((column, after))) => {
                text.extend(
                    Some(cell(cells, column)?)
                        .filter(|cell| **cell != Json::Null)
                        .map(|cell| cell.to_text(JsonStyle::Compact)),
                );
                after
            }
            (None, None) => {
                return Err(format!(
                    "the template {template:?} has a lone brace; double it"
                ));
            }
        };
    }
    Ok(text + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_never_a_template() {
        let cells = Object::from([
            ("A".into(), Json::String("{b}".into())),
            ("b".into(), Json::Null),
        ]);
        assert_eq!(fill("{{é}} {a}{b}.", &cells).unwrap(), "{é} {b}.");
        assert!(
            fill("{c}", &cells).unwrap_err().contains("no \"c\"")
                && fill("{a", &cells).unwrap_err().contains("lone brace")
        );
    }
}
