//! From a file of any known format to rows.

use std::path::{Path, PathBuf};

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::{FormatError, sha256};
use rayon::prelude::*;

use super::dialects::{self, Dialect};
use super::question_file::{self, QuestionFile};
use super::{Row, Tier};
use crate::files::{Content, DataFile, Header, JsonFile, field};
use crate::{DataError, Faults};

/// How files of rows are read.
#[derive(Clone, Debug, Default)]
pub struct RowOptions {
    /// The questions of rows that have none of their own.
    pub questions: Option<PathBuf>,
    /// Whether bad lines are listed and left out, instead of failing the file.
    pub skip_bad: bool,
    /// Whether box questions are wanted. They are scored, but not fitted, gated or trained on.
    pub keeps_boxes: bool,
}

/// Every row of a file, labelled or not.
pub(crate) struct RowFile<T> {
    pub sha256: String,
    pub rows: Vec<T>,
    pub notices: Vec<String>,
}

impl<T: Send> RowFile<T> {
    /// `keep` gets each row, and the same as JSON that needs no other file.
    pub fn open(
        path: &Path,
        options: &RowOptions,
        keep: impl Fn(Row, &Object) -> T + Sync,
    ) -> Result<Self, DataError> {
        let mut shared = options
            .questions
            .as_deref()
            .map(QuestionFile::open)
            .transpose()?;
        let fits = |columns: &[String]| match &shared {
            Some(shared) => columns.iter().any(|column| shared.holds_answers(column)),
            None => QuestionFile::is_needless_for(columns),
        };
        let wanted = shared.as_ref().map_or(
            "the columns text and label (other tables need --questions)".into(),
            |shared| format!("a column of answers, one of {:?}", shared.answer_columns()),
        );
        let (file, mut notices) = (
            DataFile::open(
                path,
                &Header {
                    fits: &fits,
                    wanted,
                },
            )?,
            Vec::new(),
        );
        let first = match &file.content {
            Content::Json(json) => json
                .records()
                .find_map(|(_, text)| JsonFile::parse(text).ok()),
            Content::Table(table) => table.rows.iter().find_map(|(_, row)| row.clone().ok()),
        };
        let (first, beside) = (
            first.unwrap_or_default(),
            path.with_file_name(QuestionFile::BESIDE),
        );
        match &file.content {
            _ if shared.is_some() || first.is_empty() || is_whole(&first) => {}
            Content::Json(_) => {
                shared = (beside.is_file() && beside != path)
                    .then(|| QuestionFile::open(&beside))
                    .transpose()?
            }
            Content::Table(table) => {
                let (inferred, labels) = QuestionFile::infer(&table.rows)
                    .map_err(|reason| FormatError::invalid(path, reason))?;
                notices.push(format!(
                    "{}: asking one choice among its labels, {}; --questions names other questions",
                    path.display(),
                    labels.spell(JsonStyle::Inline)
                ));
                shared = Some(inferred);
            }
        }

        let unread = shared
            .as_ref()
            .filter(|_| !is_whole(&first))
            .and_then(|shared| shared.unread_image(&first));
        notices.extend(unread.map(|advice| format!("{}: {advice}", path.display())));

        let stem = path.file_name().unwrap_or_default().to_string_lossy();
        let tier = stem
            .split(|c: char| !c.is_alphabetic())
            .find_map(Tier::named);
        let convert = |line: usize, fields: Object, is_table: bool| {
            let (whole, is_flat) = self_contained(fields, shared.as_ref(), is_table)?;
            let mut fields = whole.clone();
            let dialect = dialects::translate(&mut fields)?;
            let mut row = Row::new(
                line,
                fields,
                if is_flat { Dialect::Flat } else { dialect },
                path.parent().unwrap_or(Path::new("")),
            )?;
            row.tier = row.tier.or(tier.filter(|_| dialect == Dialect::JevBench));
            Ok(keep(row, &whole))
        };
        let results = match file.content {
            Content::Json(json) => {
                json.map(|line, text| convert(line, JsonFile::parse(text)?, false))
            }
            Content::Table(table) => {
                notices.extend(table.notice(path));
                table
                    .rows
                    .into_par_iter()
                    .map(|(line, row)| (line, row.and_then(|row| convert(line, row, true))))
                    .collect()
            }
        };
        let rows = Faults::sift(path, results, options.skip_bad.then_some(&mut notices))?;
        let sha256 = shared.map_or(file.sha256.clone(), |shared| {
            sha256(file.sha256 + &shared.sha256)
        });
        Ok(Self {
            sha256,
            rows,
            notices,
        })
    }
}

/// Whether a row needs no other file. mlx-decision's `values` need its maps.
fn is_whole(row: &Object) -> bool {
    let is_nested = |value: &Json| {
        matches!(
            crate::files::unpacked(value.clone()),
            Json::Object(_) | Json::Array(_)
        )
    };
    ["questions", "question"]
        .iter()
        .any(|key| field(row, key).is_some_and(is_nested))
        && (!row.contains_key("values")
            || ["labels", "targets"]
                .iter()
                .any(|key| row.contains_key(*key)))
}

/// The row with its questions inside it, and whether its answers came from columns.
fn self_contained(
    mut row: Object,
    shared: Option<&QuestionFile>,
    is_table: bool,
) -> Result<(Object, bool), String> {
    let is_object = |key: &str| field(&row, key).and_then(Json::as_object).is_some();
    match shared.filter(|_| !is_whole(&row)) {
        None if is_table => Ok((question_file::unpack(&row), false)),
        None => Ok((row, false)),
        Some(shared)
            if !is_object("values")
                && ["labels", "targets", "gold", "expected"]
                    .into_iter()
                    .any(is_object) =>
        {
            shared.supplement(&mut row)?;
            Ok((row, false))
        }
        Some(shared) => Ok((shared.complete(&row, is_table)?, true)),
    }
}
