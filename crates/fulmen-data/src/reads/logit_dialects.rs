//! Rewrites the lines of kev's `rows.json` and of decisionformer's predictions with the keys of a
//! [logit line](super::logit_lines). Both are other projects that train decision models.

use std::collections::BTreeMap;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{Calibration, QuestionType};

use super::error::{ReadError, ReadsFileError};
use super::read::Read;
use crate::files::{non_null, non_null_text, parse_number};
use crate::rows::INDEX_KEY;

/// A line with the keys of a logit line, and what its tool says about its numbers.
pub(super) struct TranslatedLine {
    pub fields: Object,
    pub tempering: Tempering,
}

/// The temperature that a line's answer was given at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tempering {
    /// The numbers are at temperature 1, and the line names no other.
    None,
    /// The answer was given at this temperature. Logits are raw, and probabilities hold it.
    Stated(f64),
    /// The probabilities are a server's, whose temperature is not known.
    Unknown,
}

/// Whether a line with these keys is one of kev's, which has its probabilities under `p`.
pub(super) fn is_kev_line(has_key: impl Fn(&str) -> bool) -> bool {
    has_key("keys") && has_key("p")
}

pub(super) fn translate(mut fields: Object) -> Result<TranslatedLine, ReadError> {
    let tempering = if is_kev_line(|key| fields.contains_key(key)) {
        translate_kev(&mut fields)?
    } else if fields.contains_key("question_type") && !fields.contains_key("type") {
        translate_decisionformer(&mut fields)?
    } else {
        Tempering::None
    };
    Ok(TranslatedLine { fields, tempering })
}

fn translate_kev(fields: &mut Object) -> Result<Tempering, ReadError> {
    // The record of an unknowable question lacks the facts, so its label is arbitrary.
    if non_null_text(fields, "source").as_deref() == Some("unknowable") {
        fields.insert("label".into(), Json::Null);
    }
    take_index_as_gold(fields, "label");
    rename(
        fields,
        &[("keys", "options"), ("p", "probs"), ("source", "family")],
    );

    let temperature = temperature_under(fields, "inference_temperature")?;
    let (Some(temperature), Some(Json::Array(logits))) = (temperature, fields.get_mut("logits"))
    else {
        return Ok(Tempering::Unknown);
    };
    // kev stores its logits after it has divided them by the temperature.
    for logit in logits {
        if let Some(value) = parse_number(logit) {
            *logit = Json::Float(value * temperature);
        }
    }
    Ok(Tempering::Stated(temperature))
}

fn translate_decisionformer(fields: &mut Object) -> Result<Tempering, ReadError> {
    if fields.contains_key("label_index") || !fields.contains_key("label") {
        take_index_as_gold(fields, "label_index");
    }
    let new_names = [
        ("question_type", "type"),
        ("request_id", "id"),
        ("family", "group"),
        ("task", "family"),
        ("soft_target", "target"),
    ];
    rename(fields, &new_names);
    let temperature = temperature_under(fields, "temperature")?;
    Ok(temperature.map_or(Tempering::None, Tempering::Stated))
}

/// Moves the position of the right option from `key` to `gold`, which is null if there is none.
fn take_index_as_gold(fields: &mut Object, key: &str) {
    let gold = match fields.swap_remove(key) {
        None | Some(Json::Null) => Json::Null,
        Some(index) => Json::Object(Object::from([(INDEX_KEY.into(), index)])),
    };
    fields.insert("gold".into(), gold);
}

fn rename(fields: &mut Object, new_names: &[(&str, &str)]) {
    for &(old, new) in new_names {
        if let Some(value) = fields.swap_remove(old) {
            fields.insert(new.into(), value);
        }
    }
}

fn temperature_under(fields: &Object, key: &'static str) -> Result<Option<f64>, ReadError> {
    let Some(value) = non_null(fields, key) else {
        return Ok(None);
    };
    match parse_number(value) {
        Some(temperature) if temperature > 0.0 => Ok(Some(temperature)),
        _ => Err(ReadError::InvalidTemperature { key }),
    }
}

/// The temperatures that a file's lines were answered at.
#[derive(Default)]
pub(super) struct FileTempering {
    by_type: BTreeMap<QuestionType, Tempering>,
}

impl FileTempering {
    /// Fails if an earlier line of the same type had another temperature.
    pub fn add(&mut self, read: &Read, tempering: Tempering) -> Result<(), ReadsFileError> {
        let is_unknown = tempering == Tempering::Unknown;
        let mixes_unknown = !self.by_type.is_empty() && self.is_unknown() != is_unknown;
        if mixes_unknown || *self.by_type.entry(read.kind).or_insert(tempering) != tempering {
            return Err(ReadsFileError::SeveralTemperatures);
        }
        Ok(())
    }

    pub fn is_unknown(&self) -> bool {
        self.by_type
            .values()
            .any(|&tempering| tempering == Tempering::Unknown)
    }

    /// The stated temperatures, or `None` if the lines state none.
    pub fn calibration(&self) -> Option<Calibration> {
        let mut calibration: Option<Calibration> = None;
        for (&kind, &tempering) in &self.by_type {
            if let Tempering::Stated(temperature) = tempering {
                calibration
                    .get_or_insert_default()
                    .causal
                    .set(kind, temperature);
            }
        }
        calibration
    }
}
