//! The labels for a server's log, by the ids of the requests that they answer.
//!
//! They may be any file of rows. A log knows its questions' options, and no record is needed, so
//! they may also be *bare*: only an id and answers, under `labels` or in columns.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use fulmen_decision::QuestionType;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::sha256;

use super::answer_columns::AnswerColumns;
use super::dialects::Dialect;
use super::error::RowError;
use super::fingerprint::to_hex;
use super::label_file::{LabelFile, LabelRow, OwnAnswer, RowLabels};
use super::labels::Gold;
use super::option_keys::OptionKeys;
use super::reader::RowOptions;
use crate::bad_lines::BadLineList;
use crate::error::DataError;
use crate::files::normalize_name;
use crate::limits::HeldMemory;
use crate::notice::DataNotice;
use crate::reads::{OptionPool, Read};

/// What a log knows about a question besides its read.
pub(crate) struct AnsweredQuestion {
    /// The descriptions of a score's levels. Logs of Fulmen 0.1.0 lack them.
    pub levels: Option<Vec<String>>,
    /// Whether its request had no other, so that a column named `label` can only mean this one.
    pub is_only_question: bool,
}

/// The rows of some files of labels.
#[derive(Default)]
pub(crate) struct RequestLabels {
    /// Each row with the index of its file, by the row's id.
    rows: HashMap<String, (usize, LabelRow)>,
    /// For each file, its bad lines. Some show only when they are joined to a read.
    bad_lines: Vec<BadLineList>,
    hashes: String,
    notices: Vec<DataNotice>,
}

impl RequestLabels {
    /// Loads the files. Their bad lines are reported by [`finish`](Self::finish).
    pub fn open(paths: &[PathBuf], options: &RowOptions) -> Result<Self, DataError> {
        let mut labels = Self::default();
        let mut memory = HeldMemory::new("labels");
        for path in paths {
            labels.add_file(path, options, &mut memory)?;
        }
        Ok(labels)
    }

    fn add_file(
        &mut self,
        path: &Path,
        options: &RowOptions,
        memory: &mut HeldMemory,
    ) -> Result<(), DataError> {
        let file = LabelFile::open(path, options)?;
        let file_index = self.bad_lines.len();
        let mut bad_lines = BadLineList::new(path);
        let mut pool = OptionPool::default();
        for item in file.rows() {
            match item? {
                (line, Err(error)) => bad_lines.push(line, error),
                (line, Ok((id, _))) if self.rows.contains_key(&id) => {
                    bad_lines.push(line, RowError::RepeatedRequestId { id });
                }
                (_, Ok((id, mut row))) => {
                    let bytes = row.share_options(&mut pool) + id.len();
                    memory.add(bytes).map_err(|error| error.in_file(path))?;
                    self.rows.insert(id, (file_index, row));
                }
            }
        }
        self.bad_lines.push(bad_lines);
        self.hashes += &file.sha256;
        self.notices.extend(file.notices);
        Ok(())
    }

    /// A hash of all the files, if there are any.
    pub fn sha256(&self) -> Option<String> {
        match self.bad_lines.len() {
            0 => None,
            1 => Some(self.hashes.clone()),
            _ => Some(sha256(&self.hashes)),
        }
    }

    /// Gives `read` its right answer, and returns whether there is one. A label that does not fit
    /// the question makes its line a bad one.
    pub fn label(&mut self, read: &mut Read, question: AnsweredQuestion) -> bool {
        let Some((file_index, row)) = self.rows.get(&read.id) else {
            return false;
        };
        let gold = match &row.labels {
            RowLabels::Bare(fields) => bare_answer(fields, read, question),
            RowLabels::Own(answers) => {
                let Some(own) = answers.iter().find(|own| own.question == read.question) else {
                    return false;
                };
                if let Some(fingerprint) = own.fingerprint {
                    read.fingerprint = Some(to_hex(fingerprint.as_written));
                    read.normal_fingerprint = fingerprint.other_form().map(to_hex);
                }
                own_answer(own, read, question.levels.as_deref()).map(Some)
            }
        };
        match gold {
            Ok(Some(gold)) => {
                read.gold = gold.option;
                read.target = gold.target;
                read.accepted = gold.accepted;
                true
            }
            Ok(None) => false,
            Err(error) => {
                self.bad_lines[*file_index].push(row.line, error);
                false
            }
        }
    }

    /// Gives `read` the group, family and tier of its row, unless it has its own. A bare column of
    /// such a name is an answer instead, if it names one of the request's `questions`.
    pub fn describe(&self, read: &mut Read, questions: &[String]) {
        let Some((_, row)) = self.rows.get(&read.id) else {
            return;
        };
        let has_bare_columns = row.labels.has_bare_columns();
        let is_metadata = |column: &str| {
            !has_bare_columns || questions.iter().all(|id| normalize_name(id) != column)
        };
        if read.group.is_none() && row.group.is_some() && is_metadata("group") {
            read.group = row.group.clone();
        }
        if read.family.is_none() && row.family.is_some() && is_metadata("family") {
            read.family = row.family.clone();
        }
        read.tier = row.tier.filter(|_| is_metadata("tier"));
    }

    /// Counts the labels that are for none of the `joined` questions, which are by request id.
    pub fn count_unused(&self, joined: &HashMap<&str, HashSet<&str>>) -> usize {
        let mut unused = 0;
        for (id, (_, row)) in &self.rows {
            let questions = joined.get(id.as_str());
            unused += match row.labels.question_ids() {
                Some(ids) => {
                    let is_joined = |id: &str| questions.is_some_and(|all| all.contains(id));
                    ids.into_iter().filter(|id| !is_joined(id)).count()
                }
                None => usize::from(questions.is_none()),
            };
        }
        unused
    }

    /// Returns the notices about the files. Fails if they have bad lines, unless `skip_bad` is set.
    pub fn finish(&mut self, skip_bad: bool) -> Result<Vec<DataNotice>, DataError> {
        let mut notices = std::mem::take(&mut self.notices);
        for bad_lines in self.bad_lines.drain(..) {
            bad_lines.finish(skip_bad.then_some(&mut notices))?;
        }
        Ok(notices)
    }
}

/// Reads a bare row's answer against the options that the log has.
fn bare_answer(
    fields: &Json,
    read: &Read,
    question: AnsweredQuestion,
) -> Result<Option<Gold>, RowError> {
    let id = &read.question;
    let names = question.levels.unwrap_or_else(|| read.options.to_vec());
    let keys = OptionKeys::new(read.kind, names.clone());
    let gold_in = |row: &Json| {
        Gold::in_row(row, Dialect::Fulmen, id, &keys).map_err(|cause| RowError::Label {
            question: id.clone(),
            cause,
        })
    };
    let Some(cells) = fields.as_object().filter(|_| !RowLabels::is_keyed(fields)) else {
        return gold_in(fields);
    };
    let column_keys = OptionKeys::new(read.kind, names);
    let columns = AnswerColumns::of_one(id, column_keys, question.is_only_question)?;
    let answers = columns.read(cells, false)?;
    gold_in(&Json::Object(Object::from([
        ("labels".into(), Json::Object(answers.labels)),
        ("targets".into(), Json::Object(answers.targets)),
    ])))
}

/// Carries the answer to a row's own question over to the question that was served, whose options
/// may be more, or in another order.
fn own_answer(own: &OwnAnswer, read: &Read, levels: Option<&[String]>) -> Result<Gold, RowError> {
    let served = levels.unwrap_or(&read.options);
    let other_question = || RowError::NotTheServedQuestion {
        question: read.question.clone(),
        kind: read.kind,
        options: Json::Array(served.iter().cloned().map(Json::String).collect()).excerpt(),
    };
    if own.kind != read.kind {
        return Err(other_question());
    }
    let has_only_indices = read.kind == QuestionType::Score && levels.is_none();
    if *own.names == *served || (has_only_indices && own.names.len() == served.len()) {
        return Ok(own.gold.clone());
    }
    if has_only_indices {
        return Err(other_question());
    }

    let position = |option: usize| {
        let found = served.iter().position(|name| *name == own.names[option]);
        found.ok_or_else(other_question)
    };
    let mut gold = Gold::hard(position(own.gold.option)?);
    let accepted = own.gold.accepted.iter().map(|&option| position(option));
    gold.accepted = accepted.collect::<Result<_, _>>()?;
    if let Some(own_target) = &own.gold.target {
        let mut target = vec![0.0; served.len()];
        for (option, &share) in own_target.iter().enumerate() {
            if share > 0.0 {
                target[position(option)?] += share;
            }
        }
        gold.target = Some(target);
    }
    Ok(gold)
}
