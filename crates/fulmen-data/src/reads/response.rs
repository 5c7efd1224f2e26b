//! Turns a server's response to a labelled row into reads.

use std::collections::HashMap;

use fulmen_decision::json::Json;
use fulmen_decision::{AttentionMode, Question, log_softmax};

use super::error::ReadError;
use super::probabilities::validate_probabilities;
use super::read::{Flaw, LogitScale, Read};
use crate::rows::{Dialect, LevelNumbers, OptionKeys, Row};

/// Extracts a read for each question of `row` from a response of `/v1/systemone`. `default_mode` is
/// used if the response names no attention mode.
///
/// The reads hold raw logits (before any temperature) if the response has Fulmen's `debug` field,
/// and else probabilities.
pub fn reads_of_response(
    row: &Row,
    response: &Json,
    default_mode: AttentionMode,
) -> Result<Vec<Read>, ReadError> {
    let answers = response
        .get("answers")
        .and_then(Json::as_object)
        .ok_or(ReadError::MissingAnswers)?;
    let mode = mode_of_response(response).unwrap_or(default_mode);
    let image_count = response
        .get("usage")
        .and_then(|usage| usage.get("images")?.as_f64());
    let has_image = image_count.is_some_and(|count| count > 0.0) || !row.request.images.is_empty();

    // If the response reports several passes (reads of one question) without saying for which
    // questions, every answer may be an average.
    let names_reread_questions = effort_used(response, "reread").is_some()
        || answers
            .values()
            .any(|answer| answer.get("orders").is_some());
    let all_are_averaged =
        !names_reread_questions && exceeds_one(effort_used(response, "passes_per_decision"));

    let read_of_question = |index: usize, question: &Question| -> Result<Read, ReadError> {
        let answer = answers.get(&question.id).ok_or(ReadError::Unanswered)?;
        if let Some(logits) = debug_logits(response, question) {
            let read = row.read(index, mode, logits);
            read.validate()?;
            return Ok(read);
        }
        let probabilities = answer
            .get("probabilities")
            .or(answer.get("noul"))
            .ok_or(ReadError::AnswerWithoutProbabilities)?;
        let mut read = read_of_probabilities(row, index, probabilities, mode)?;
        // The Decision Index scores the option that the server chose.
        if row.dialect == Dialect::DecisionIndex
            && let Some(choice) = answer.get("choice").and_then(Json::as_str)
            && let Some(option) = question
                .options
                .iter()
                .position(|option| option.key == choice)
        {
            read.give_tie_to(option);
        }
        if all_are_averaged || was_reread(response, question) || exceeds_one(answer.get("orders")) {
            read.add_flaw(Flaw::Averaged);
        }
        Ok(read)
    };

    let mut reads = Vec::new();
    for (index, question) in row.request.questions.iter().enumerate() {
        let mut read =
            read_of_question(index, question).map_err(|cause| ReadError::InQuestion {
                question: question.id.clone(),
                cause: Box::new(cause),
            })?;
        read.image = has_image;
        reads.push(read);
    }
    Ok(reads)
}

/// The attention mode that a response of `/v1/systemone` names, if it names one.
pub fn mode_of_response(response: &Json) -> Option<AttentionMode> {
    response
        .get("attention_mode")
        .or(effort_used(response, "attention_mode"))
        .and_then(Json::as_str)
        .and_then(AttentionMode::from_name)
}

/// A read of the question at `index` that holds the `probabilities` that a server returned.
pub(super) fn read_of_probabilities(
    row: &Row,
    index: usize,
    probabilities: &Json,
    mode: AttentionMode,
) -> Result<Read, ReadError> {
    let keys = OptionKeys::of(&row.request.questions[index]);
    let by_option = keys.numbers_by_option(probabilities, LevelNumbers::Indices)?;
    let mut read = row.read(index, mode, validate_probabilities(by_option)?);
    read.scale = LogitScale::Probabilities;
    Ok(read)
}

/// A field of `effort_used`, where a server reports how it computed its answers.
fn effort_used<'a>(response: &'a Json, key: &str) -> Option<&'a Json> {
    response.get("effort_used")?.get(key)
}

fn exceeds_one(count: Option<&Json>) -> bool {
    count
        .and_then(Json::as_f64)
        .is_some_and(|count| count > 1.0)
}

/// Whether the response lists `question` among those that the model read a second time.
fn was_reread(response: &Json, question: &Question) -> bool {
    match effort_used(response, "reread").and_then(|reread| reread.get("questions")) {
        Some(Json::Array(ids)) => ids
            .iter()
            .any(|id| id.as_str() == Some(question.id.as_str())),
        _ => false,
    }
}

/// The option logits of a question's first read, from Fulmen's `debug` field. An option with
/// several label tokens gets the log-sum-exp of their logits.
fn debug_logits(response: &Json, question: &Question) -> Option<Vec<f64>> {
    let Json::Array(reads) = response.get("debug")?.get(&question.id)? else {
        return None;
    };
    let first_read = reads.first()?;
    let Json::Array(token_logits) = first_read.get("logits")? else {
        return None;
    };
    let Json::Array(token_options) = first_read.get("label_options")? else {
        return None;
    };

    let mut logits_by_key: HashMap<&str, Vec<f64>> = HashMap::new();
    for (logit, key) in token_logits.iter().zip(token_options) {
        // The server printed an `f32`. Rounding to `f32` again restores its exact value.
        let logit = f64::from(logit.as_f64()? as f32);
        logits_by_key.entry(key.as_str()?).or_default().push(logit);
    }
    let mut option_logits = Vec::new();
    for option in &question.options {
        let logits = logits_by_key.get(option.key.as_str())?;
        // logsumexp(z) = z_0 - log_softmax(z)_0
        option_logits.push(logits[0] - log_softmax(logits, 1.0)[0]);
    }
    Some(option_logits)
}
