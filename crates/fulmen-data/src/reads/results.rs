//! A server's answers, live or in a benchmark's result file, joined to the rows that were asked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{AttentionMode, Question, log_softmax};
use fulmen_formats::{FormatError, sha256};

use super::{DATA, Flaw, Read, ReadsHeader, ReadsOptions, Scale, probabilities};
use crate::files::{JsonFile, name};
use crate::rows::RowFile;
use crate::rows::labels::Options;
use crate::{DataError, Faults, Row};

/// JevBench's, the Decision Index's, and anyone's.
const ID_KEYS: [&str; 3] = ["task_id", "run_id", "id"];

pub(super) fn is_result(fields: &Object) -> bool {
    ["task_id", "run_id", "response"]
        .iter()
        .any(|key| fields.contains_key(*key))
}

/// A read for each question of `row`, from a response of `/v1/systemone`. Fulmen's `debug` gives raw logits.
pub fn reads_of_response(
    row: &Row,
    response: &Json,
    usual_mode: AttentionMode,
) -> Result<Vec<Read>, String> {
    let effort = |key| response.get("effort_used")?.get(key);
    let mode = response
        .get("attention_mode")
        .or(effort("attention_mode"))
        .and_then(|mode| AttentionMode::from_name(mode.as_str()?));
    let counted = response
        .get("usage")
        .and_then(|usage| usage.get("images")?.as_f64());
    let image = counted > Some(0.0) || !row.request.images.is_empty();
    let answers = response
        .get("answers")
        .and_then(Json::as_object)
        .ok_or("the response has no \"answers\"")?;
    let names_second_reads = effort("reread").is_some()
        || answers
            .values()
            .any(|answer| answer.get("orders").is_some());

    let read = |at: usize, question: &Question| {
        let answer = answers.get(&question.id).ok_or("it has no answer")?;
        if let Some(logits) = debug_logits(response, question) {
            return Read {
                image,
                ..row.read(at, mode.unwrap_or(usual_mode), logits)
            }
            .validated();
        }
        let shares = answer
            .get("probabilities")
            .or(answer.get("noul"))
            .ok_or("its answer has no probabilities")?;
        let is_several = |count: Option<&Json>| {
            count
                .and_then(Json::as_f64)
                .is_some_and(|count| count > 1.0)
        };
        let is_reread = matches!(effort("reread").and_then(|reread| reread.get("questions")), Some(Json::Array(ids)) if ids.contains(&Json::String(question.id.clone())));
        let is_averaged = is_reread
            || is_several(answer.get("orders"))
            || (!names_second_reads && is_several(effort("passes_per_decision")));
        Ok(Read {
            image,
            flaw: is_averaged.then_some(Flaw::Averaged),
            ..answered(row, at, shares, mode.unwrap_or(usual_mode))?
        })
    };
    let questions = row.request.questions.iter().enumerate();
    questions
        .map(|(at, question)| {
            read(at, question).map_err(|reason| format!("question {:?}: {reason}", question.id))
        })
        .collect()
}

fn answered(row: &Row, at: usize, shares: &Json, mode: AttentionMode) -> Result<Read, String> {
    let shares = probabilities::validate(Options::of(&row.request.questions[at]).numbers(shares)?)?;
    Ok(Read {
        scale: Scale::Probabilities,
        ..row.read(at, mode, shares)
    })
}

/// The first read's logits, with those of an option's several tokens summed.
fn debug_logits(response: &Json, question: &Question) -> Option<Vec<f64>> {
    let Json::Array(reads) = response.get("debug")?.get(&question.id)? else {
        return None;
    };
    let (Json::Array(logits), Json::Array(owners)) = (
        reads.first()?.get("logits")?,
        reads.first()?.get("label_options")?,
    ) else {
        return None;
    };
    let of_option = |key: &str| {
        let own = logits
            .iter()
            .zip(owners)
            .filter(|(_, owner)| owner.as_str() == Some(key));
        let own: Vec<f64> = own
            .map(|(logit, _)| Some(f64::from(logit.as_f64()? as f32)))
            .collect::<Option<_>>()?;
        Some(own.first()? - log_softmax(&own, 1.0)[0])
    };
    question
        .options
        .iter()
        .map(|option| of_option(&option.key))
        .collect()
}

/// What one line of a result file says.
struct Outcome {
    row: usize,
    model: Option<String>,
    /// Or else the status that says why there are none.
    reads: Result<Vec<Read>, String>,
}

pub(super) fn join(
    path: &Path,
    file: &JsonFile,
    options: &ReadsOptions,
) -> Result<(ReadsHeader, Vec<Read>), DataError> {
    if options.items.is_empty() {
        return Err(FormatError::invalid(
            path,
            "these results hold no right answers; name the items that were asked with --data",
        )
        .into());
    }
    let (mut rows, mut notes, mut hashes, mut by_id) =
        (Vec::new(), Vec::new(), String::new(), HashMap::new());
    for items in &options.items {
        let file = RowFile::open(items, &options.rows, |row, _| row)?;
        let numbered = file.rows.iter().enumerate().map(|(at, row)| {
            match by_id.entry(row.id.clone()).or_insert(rows.len() + at) {
                first if *first == rows.len() + at => (row.line, Ok(())),
                _ => (
                    row.line,
                    Err("an earlier item has its id, so results cannot be joined to it".into()),
                ),
            }
        });
        Faults::sift(items, numbered, options.rows.skip_bad.then_some(&mut notes))?;
        rows.extend(file.rows);
        notes.extend(file.notices);
        hashes += &file.sha256;
    }

    let outcomes = file.map(|_, text| {
        let result = JsonFile::parse(text)?;
        let id = ID_KEYS
            .iter()
            .find_map(|key| name(&result, key))
            .ok_or("it has no \"task_id\", \"run_id\" or \"id\"")?;
        let row = *by_id
            .get(&id)
            .ok_or("no item has its id; name every file of items after --data")?;
        outcome(
            row,
            &rows[row],
            Json::Object(result),
            options.mode.unwrap_or_default(),
        )
    });
    let outcomes = Faults::sift(path, outcomes, options.rows.skip_bad.then_some(&mut notes))?;
    let models = Vec::from_iter(BTreeSet::from_iter(
        outcomes
            .iter()
            .filter(|outcome| outcome.reads.is_ok())
            .filter_map(|outcome| outcome.model.clone()),
    ));
    if models.len() > 1 {
        return Err(FormatError::invalid(
            path,
            format!("it holds the answers of several models, {models:?}; give each its own file"),
        )
        .into());
    }

    // A resumed run asks again what failed, so an id's last answer stands.
    let (lines, mut latest) = (outcomes.len(), BTreeMap::new());
    for Outcome { row, reads, .. } in outcomes {
        if reads.is_ok() || !matches!(latest.get(&row), Some(Ok(_))) {
            latest.insert(row, reads);
        }
    }
    let mut counts = BTreeMap::from([
        (
            "lines repeat an id, whose last answer counts".to_owned(),
            lines - latest.len(),
        ),
        ("items have no result".to_owned(), rows.len() - latest.len()),
        (
            "questions have no right answer, and are left out".to_owned(),
            latest.keys().map(|&at| rows[at].unlabelled).sum(),
        ),
    ]);
    for status in latest.values().filter_map(|reads| reads.as_ref().err()) {
        *counts
            .entry(format!(
                "results are {status:?}; they are left out here, and a board counts them as wrong"
            ))
            .or_default() += 1;
    }
    notes.extend(
        counts
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(what, count)| format!("{}: {count} {what}", path.display())),
    );
    let data = if options.items.len() == 1 {
        hashes
    } else {
        sha256(hashes)
    };
    let header = ReadsHeader {
        model: models.concat(),
        made_from: [(DATA.into(), data)].into(),
        tempered: true,
        notes,
        ..Default::default()
    };
    Ok((header, latest.into_values().flatten().flatten().collect()))
}

fn outcome(at: usize, row: &Row, result: Json, mode: AttentionMode) -> Result<Outcome, String> {
    let response = result.get("response").unwrap_or(&result);
    let is_false = |key| result.get(key) == Some(&Json::Bool(false));
    let reads = match result.get("status").and_then(Json::as_str) {
        Some(status) if !status.eq_ignore_ascii_case("ok") => Err(status.to_owned()),
        _ if is_false("ok") || is_false("valid") => Err("invalid".into()),
        _ => Ok(
            match (
                result.get("probs_as_returned").or(result.get("probs")),
                row.golds.len(),
            ) {
                (_, 0) => Vec::new(),
                (Some(shares), 1) => vec![answered(row, 0, shares, mode)?],
                _ => reads_of_response(row, response, mode)?,
            },
        ),
    };
    Ok(Outcome {
        row: at,
        model: response
            .get("model")
            .and_then(Json::as_str)
            .map(String::from),
        reads,
    })
}
