//! Parses a file of labels for a server's log. Of each row, it keeps only what a log lacks.
//!
//! A row that has questions, or gets them from a file, is parsed as it would be for training. Any
//! other is *bare*, and is read later, against the options that the log has.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_decision::QuestionType;
use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::{FormatError, sha256};

use super::error::RowError;
use super::fingerprint::Fingerprint;
use super::flat_row::has_keyed_answers;
use super::labels::Gold;
use super::metadata_columns::MetadataColumns;
use super::parser::{RecordPosition, RowParser, is_self_contained};
use super::question_file::QuestionFile;
use super::reader::{self, RowOptions, implicit_column_notices};
use super::row::Tier;
use super::shared_questions::named_file;
use super::trained_task::TrainedTask;
use crate::files::{
    DataFile, ExpectedColumns, ExpectedHeader, LineResult, find_field, normalize_name,
    parse_embedded_json,
};
use crate::limits::{heap_bytes, json_bytes, text_bytes};
use crate::notice::DataNotice;
use crate::reads::{OptionList, OptionPool};

/// The keys under which a bare row may hold its answers by question id.
const KEYED_ANSWERS: [&str; 2] = ["labels", "targets"];
const RECORD_KEYS: [&str; 2] = ["state", "text"];
/// A longer cell in a column of one of those names is no label.
const MAX_LABEL_BYTES: usize = 100;

/// What one row says about its request.
pub(super) struct LabelRow {
    pub line: usize,
    pub group: Option<String>,
    pub family: Option<String>,
    pub tier: Option<Tier>,
    pub labels: RowLabels,
}

pub(super) enum RowLabels {
    /// An object with only `labels` and `targets`, or else with the row's cells.
    Bare(Json),
    Own(Vec<OwnAnswer>),
}

/// The right answer to a question that the row itself asks.
pub(super) struct OwnAnswer {
    pub question: String,
    pub kind: QuestionType,
    /// The options' keys, or for a score the descriptions of its levels.
    pub names: OptionList,
    pub gold: Gold,
    /// `None` if the row has no record.
    pub fingerprint: Option<Fingerprint>,
}

impl RowLabels {
    /// Whether the object of a bare row holds its answers by question id, and not in columns.
    pub fn is_keyed(fields: &Json) -> bool {
        let holds_answers = |key: &str| fields.get(key).and_then(Json::as_object).is_some();
        KEYED_ANSWERS.into_iter().any(holds_answers)
    }

    /// Whether the answers are in columns, among which any may be named as a question.
    pub fn has_bare_columns(&self) -> bool {
        matches!(self, Self::Bare(fields) if !Self::is_keyed(fields))
    }

    /// The questions that are answered. A bare row of columns does not say which are questions.
    pub fn question_ids(&self) -> Option<BTreeSet<&str>> {
        match self {
            Self::Own(answers) => Some(answers.iter().map(|own| own.question.as_str()).collect()),
            Self::Bare(fields) if Self::is_keyed(fields) => {
                let keyed = KEYED_ANSWERS.map(|key| fields.get(key).and_then(Json::as_object));
                let answers = keyed.into_iter().flatten().flatten();
                let given = answers.filter(|(_, answer)| **answer != Json::Null);
                Some(given.map(|(id, _)| id.as_str()).collect())
            }
            Self::Bare(_) => None,
        }
    }
}

impl LabelRow {
    /// Makes the row share its options with earlier ones, and returns about the memory it takes.
    pub fn share_options(&mut self, pool: &mut OptionPool) -> usize {
        let mut bytes = size_of::<Self>() + text_bytes(&self.group) + text_bytes(&self.family);
        match &mut self.labels {
            RowLabels::Bare(fields) => bytes += json_bytes(fields),
            RowLabels::Own(answers) => {
                bytes += heap_bytes(answers);
                for own in answers {
                    bytes += text_bytes(&own.question) + pool.share(&mut own.names);
                    bytes += own.gold.target.as_deref().map_or(0, heap_bytes);
                }
            }
        }
        bytes
    }
}

/// An open file of labels.
pub(super) struct LabelFile {
    /// The hash of the file and of its shared questions.
    pub sha256: String,
    pub notices: Vec<DataNotice>,
    file: DataFile,
    parser: RowParser,
    has_shared_questions: bool,
    /// Whether the rows that take the shared questions have a record.
    has_records: bool,
}

impl LabelFile {
    pub fn open(path: &Path, options: &RowOptions) -> Result<Self, FormatError> {
        let mut shared = options
            .questions
            .as_deref()
            .map(QuestionFile::open)
            .transpose()?;
        let file = open_data_file(path, shared.as_ref(), options)?;
        let first_row = file.valid_objects().next().transpose()?.unwrap_or_default();

        // A row without a record is not mlx-decision's, whatever file lies beside it.
        let sidecar = path.with_file_name(QuestionFile::SIDECAR_NAME);
        let may_have_sidecar = !file.is_table() && has_record(&first_row) && sidecar != path;
        if shared.is_none() && may_have_sidecar && sidecar.is_file() {
            shared = Some(QuestionFile::open(&sidecar)?);
        }
        let mut notices = file.notices.clone();
        if !is_self_contained(&first_row) && (file.is_table() || !has_keyed_answers(&first_row)) {
            let by_name = MetadataColumns::by_name();
            let metadata = shared.as_ref().map_or(&by_name, |shared| &shared.metadata);
            notices.extend(implicit_column_notices(path, &file, metadata, &first_row)?);
        }

        let mut has_records = true;
        let mut hash = file.sha256.clone();
        if let Some(shared) = &mut shared {
            hash = sha256(hash + &shared.sha256);
            if shared.state.is_none() && shared.image_columns.is_empty() {
                shared.image_columns = file.image_columns();
            }
            has_records = shared.has_named_record(&first_row);
            if !has_records {
                shared.state = None;
                shared.image_columns.clear();
                shared.instructions_are_templates = false;
            }
        }
        Ok(Self {
            sha256: hash,
            notices,
            has_shared_questions: shared.is_some(),
            has_records,
            parser: RowParser::new(path, shared, &file),
            file,
        })
    }

    /// Streams each row with its id.
    pub fn rows(&self) -> impl Iterator<Item = LineResult<(String, LabelRow), RowError>> {
        self.file.par_map(|line, fields| self.parse(line, fields))
    }

    fn parse(&self, line: usize, mut fields: Object) -> Result<(String, LabelRow), RowError> {
        let has_own_questions = is_self_contained(&fields) || named_file(&fields).is_some();
        if has_own_questions && (has_record(&fields) || !has_keyed_answers(&fields)) {
            return self.parse_with_questions(line, fields, true);
        }
        if has_own_questions || !self.has_shared_questions {
            return parse_bare(line, fields);
        }
        if !self.has_records {
            fields.insert("state".into(), Json::String("unknown".into()));
        }
        self.parse_with_questions(line, fields, self.has_records)
    }

    fn parse_with_questions(
        &self,
        line: usize,
        fields: Object,
        has_record: bool,
    ) -> Result<(String, LabelRow), RowError> {
        // A position serves only to name a row without an id, and to find a row again.
        let position = RecordPosition {
            index: 0,
            line,
            number_on_line: 1,
        };
        let parsed = self.parser.parse(position, fields)?;
        if !parsed.has_own_id {
            return Err(RowError::MissingRequestId);
        }
        let row = parsed.row;
        let mut answers = Vec::with_capacity(row.golds.len());
        for (question, gold) in row.request.questions.iter().zip(row.golds) {
            answers.push(OwnAnswer {
                question: question.id.clone(),
                kind: question.kind,
                names: question.option_names().into(),
                gold,
                fingerprint: has_record.then(|| row.fingerprint.of_question(question)),
            });
        }
        let label_row = LabelRow {
            line,
            group: row.group,
            family: row.family,
            tier: row.tier,
            labels: RowLabels::Own(answers),
        };
        Ok((row.id, label_row))
    }
}

fn has_record(fields: &Object) -> bool {
    RECORD_KEYS
        .into_iter()
        .any(|key| find_field(fields, key).is_some())
}

fn parse_bare(line: usize, mut fields: Object) -> Result<(String, LabelRow), RowError> {
    let text_of = |key: &str| {
        let value = find_field(&fields, key).filter(|value| **value != Json::Null)?;
        Some(value.to_text(JsonStyle::Compact)).filter(|text| !text.is_empty())
    };
    let id = text_of("id").ok_or(RowError::MissingRequestId)?;
    let group = text_of("group");
    let family = text_of("family");
    let tier = text_of("tier").and_then(|name| Tier::from_name(&name));

    let mut keyed = Object::new();
    for key in KEYED_ANSWERS {
        let answers = find_field(&fields, key).cloned().map(parse_embedded_json);
        if let Some(answers @ Json::Object(_)) = answers {
            keyed.insert(key.into(), answers);
        }
    }
    // The record is the largest cell, and is never needed. A question may have its name, though.
    fields.retain(|column, cell| {
        let is_record = RECORD_KEYS.contains(&normalize_name(column).as_str());
        !is_record || cell.to_text(JsonStyle::Compact).len() <= MAX_LABEL_BYTES
    });
    let answers = if keyed.is_empty() { fields } else { keyed };
    let label_row = LabelRow {
        line,
        group,
        family,
        tier,
        labels: RowLabels::Bare(Json::Object(answers)),
    };
    Ok((id, label_row))
}

/// Opens the file. If it is a table, its header must have a column that answers one of the `shared`
/// questions, or else the column `id`.
fn open_data_file(
    path: &Path,
    shared: Option<&QuestionFile>,
    options: &RowOptions,
) -> Result<DataFile, FormatError> {
    if shared.is_some() {
        let trained = TrainedTask::new(&options.trained, true);
        return reader::open_data_file(path, shared, &trained, &options.file);
    }
    let header = ExpectedHeader {
        matches: &|columns| columns.iter().any(|column| normalize_name(column) == "id"),
        columns: ExpectedColumns::RequestIds,
    };
    DataFile::open(path, &header, &options.file)
}
