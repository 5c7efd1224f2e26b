//! Joins a benchmark's result file, which holds a server's answers, to the labelled *items* (rows)
//! that the server was asked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use fulmen_decision::AttentionMode;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::{FormatError, sha256};

use super::collection::{ParsedReads, ReadsHeader, ReadsOptions};
use super::error::{ReadError, ReadsFileError};
use super::held::HeldReads;
use super::read::{Flaw, Read};
use super::response::{read_of_probabilities, reads_of_response};
use crate::error::DataError;
use crate::files::{JsonFile, non_null_text};
use crate::level_names::LevelNames;
use crate::notice::{BadLines, DataNotice};
use crate::rows::{DATA_HASH_KEY, Dataset, Row};

/// The keys under which a result names its item: JevBench's, the Decision Index's, and the generic.
const ID_KEYS: [&str; 3] = ["task_id", "run_id", "id"];

/// Whether an object is a line of a result file.
pub(super) fn is_result(fields: &Object) -> bool {
    ["task_id", "run_id", "response"]
        .iter()
        .any(|key| fields.contains_key(*key))
}

/// The labelled rows of all files of items.
struct BenchmarkItems {
    rows: Vec<Row>,
    /// The index in `rows` of the first row with each id.
    index_by_id: HashMap<String, usize>,
    /// The hash of the one file, or of the concatenated hashes of several.
    sha256: String,
}

impl BenchmarkItems {
    fn load(options: &ReadsOptions, notes: &mut Vec<DataNotice>) -> Result<Self, DataError> {
        let mut rows = Vec::new();
        let mut index_by_id = HashMap::new();
        let mut hashes = String::new();
        for path in &options.items {
            let file = Dataset::open_all(path, &options.rows)?;
            rows.reserve_exact(file.rows.len());
            let mut duplicates = Vec::new();
            for row in file.rows {
                let first_index = *index_by_id.entry(row.id.clone()).or_insert(rows.len());
                if first_index != rows.len() {
                    duplicates.push((row.line, Err::<(), _>(ReadError::DuplicateItem)));
                }
                rows.push(row);
            }
            BadLines::collect_valid(
                path,
                duplicates,
                options.rows.skip_bad.then_some(&mut *notes),
            )?;
            notes.extend(file.notices);
            hashes += &file.sha256;
        }
        if options.items.len() > 1 {
            hashes = sha256(hashes);
        }
        Ok(Self {
            rows,
            index_by_id,
            sha256: hashes,
        })
    }
}

/// How the request for one item ended.
enum ItemOutcome {
    Answered(Vec<Read>),
    Failed { status: String },
}

impl ItemOutcome {
    fn is_answered(&self) -> bool {
        matches!(self, Self::Answered(_))
    }
}

/// One line of a result file.
struct ItemResult {
    /// The item's index in [`BenchmarkItems::rows`].
    row_index: usize,
    /// The name of the model that answered, if the result has it.
    model: Option<String>,
    outcome: ItemOutcome,
}

/// Parses a result file into reads, with the labels from `options.items`.
pub(super) fn parse_results(
    path: &Path,
    file: &JsonFile,
    options: &ReadsOptions,
    held: &mut HeldReads,
) -> Result<ParsedReads, DataError> {
    if options.items.is_empty() {
        return Err(FormatError::invalid(path, ReadsFileError::ResultsWithoutItems).into());
    }
    let mut notes = Vec::new();
    let items = BenchmarkItems::load(options, &mut notes)?;
    let default_mode = options.mode.unwrap_or_default();
    let lines = file.par_map(|_, text| parse_result(text, &items, default_mode));
    let mut results = Vec::new();
    let skip_notices = options.rows.skip_bad.then_some(&mut notes);
    BadLines::keep_valid(path, lines, skip_notices, |mut result| {
        if let ItemOutcome::Answered(reads) = &mut result.outcome {
            reads.shrink_to_fit();
            for read in reads {
                held.admit(path, read)?;
            }
        }
        results.push(result);
        Ok(())
    })?;
    let model = single_model(path, &results)?;

    let line_count = results.len();
    let outcomes = final_outcomes(results);
    notes.extend(coverage_notes(path, &items.rows, &outcomes, line_count));
    let mut reads = Vec::new();
    for (row_index, outcome) in outcomes {
        match outcome {
            ItemOutcome::Answered(item_reads) => reads.extend(item_reads),
            ItemOutcome::Failed { .. } => {
                for mut read in refused_reads(&items.rows[row_index], default_mode) {
                    held.admit(path, &mut read)?;
                    reads.push(read);
                }
            }
        }
    }
    // Refusals alone have no probabilities to score or to fit.
    if reads.iter().all(Read::is_refused) {
        reads.clear();
    }
    let mut levels = LevelNames::default();
    for question in items.rows.iter().flat_map(|row| &row.request.questions) {
        levels.add_question(question);
    }
    let header = ReadsHeader {
        model,
        made_from: [(DATA_HASH_KEY.into(), items.sha256)].into(),
        tempered: true,
        notes,
        levels,
        ..Default::default()
    };
    Ok(ParsedReads { header, reads })
}

/// A read for each question of an item that the server did not answer.
fn refused_reads(row: &Row, mode: AttentionMode) -> Vec<Read> {
    let mut reads = Vec::new();
    for (index, question) in row.request.questions.iter().enumerate() {
        let mut read = row.read(index, mode, vec![0.0; question.options.len()]);
        read.tie_winner = None;
        read.add_flaw(Flaw::Refused);
        reads.push(read);
    }
    reads
}

fn parse_result(
    text: &str,
    items: &BenchmarkItems,
    default_mode: AttentionMode,
) -> Result<ItemResult, ReadError> {
    let fields = JsonFile::parse_object(text)?;
    let id = ID_KEYS
        .iter()
        .find_map(|key| non_null_text(&fields, key))
        .ok_or(ReadError::MissingResultId)?;
    let row_index = *items.index_by_id.get(&id).ok_or(ReadError::UnknownItem)?;
    let row = &items.rows[row_index];

    let result = Json::Object(fields);
    let response = result.get("response").unwrap_or(&result);
    let outcome = if let Some(status) = failure_status(&result) {
        ItemOutcome::Failed {
            status: status.to_owned(),
        }
    } else if row.golds.is_empty() {
        ItemOutcome::Answered(Vec::new())
    } else if row.golds.len() == 1
        && let Some(probabilities) = result.get("probs_as_returned").or(result.get("probs"))
    {
        ItemOutcome::Answered(vec![read_of_probabilities(
            row,
            0,
            probabilities,
            default_mode,
        )?])
    } else if result.get("predicted").is_some() && response.get("answers").is_none() {
        return Err(ReadError::LabelOnly);
    } else {
        ItemOutcome::Answered(reads_of_response(row, response, default_mode)?)
    };
    Ok(ItemResult {
        row_index,
        model: response
            .get("model")
            .and_then(Json::as_str)
            .map(String::from),
        outcome,
    })
}

/// The status of a result that has no answer, or `None` if the request succeeded.
fn failure_status(result: &Json) -> Option<&str> {
    let is_false = |key: &str| result.get(key) == Some(&Json::Bool(false));
    match result.get("status").and_then(Json::as_str) {
        Some(status) if !status.eq_ignore_ascii_case("ok") => Some(status),
        _ if is_false("ok") || is_false("valid") => Some("invalid"),
        _ => None,
    }
}

/// The name of the model that answered, which is empty if no result has one. Fails if the results
/// name several models.
fn single_model(path: &Path, results: &[ItemResult]) -> Result<String, FormatError> {
    let distinct: BTreeSet<&str> = results
        .iter()
        .filter(|result| result.outcome.is_answered())
        .filter_map(|result| result.model.as_deref())
        .collect();
    let models: Vec<&str> = distinct.into_iter().collect();
    match models[..] {
        [] => Ok(String::new()),
        [model] => Ok(model.to_owned()),
        _ => {
            let models = models.iter().map(|&model| model.to_owned()).collect();
            Err(FormatError::invalid(
                path,
                ReadsFileError::SeveralModels { models },
            ))
        }
    }
}

/// The outcome of each item by its row index. A resumed benchmark run asks failed items again, so
/// an item may have several results. Its last answer wins, or else its last failure.
fn final_outcomes(results: Vec<ItemResult>) -> BTreeMap<usize, ItemOutcome> {
    let mut outcomes: BTreeMap<usize, ItemOutcome> = BTreeMap::new();
    for result in results {
        let was_answered = outcomes
            .get(&result.row_index)
            .is_some_and(ItemOutcome::is_answered);
        if result.outcome.is_answered() || !was_answered {
            outcomes.insert(result.row_index, result.outcome);
        }
    }
    outcomes
}

/// Notes for the user about the results and items that gave no read, in alphabetical order.
fn coverage_notes(
    path: &Path,
    rows: &[Row],
    outcomes: &BTreeMap<usize, ItemOutcome>,
    line_count: usize,
) -> Vec<DataNotice> {
    let repeated = line_count - outcomes.len();
    let without_result = rows.len() - outcomes.len();
    let mut counts: BTreeMap<String, usize> = BTreeMap::from([
        (
            "lines repeat an id, whose last answer counts".into(),
            repeated,
        ),
        ("items have no result".into(), without_result),
    ]);
    for (&row_index, outcome) in outcomes {
        let row = &rows[row_index];
        let description = format!(
            "questions that {} are left out",
            row.dialect.why_unlabelled()
        );
        *counts.entry(description).or_default() += row.unlabelled;
        if let ItemOutcome::Failed { status } = outcome {
            let description = format!(
                "results are {status:?}; as on a board, they count as wrong answers, and fits leave \
                 them out"
            );
            *counts.entry(description).or_default() += 1;
        }
    }
    counts
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(|(description, count)| format!("{}: {count} {description}", path.display()))
        .map(DataNotice::Text)
        .collect()
}
