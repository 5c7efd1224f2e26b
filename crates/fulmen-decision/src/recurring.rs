//! What a calibration stores for recurring questions: their own temperatures and biases, and the
//! thresholds above which answers may be automated.
//!
//! A question *recurs* if many rows ask it with the same id, type and options.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::attention::AttentionMode;
use crate::calibration::{CalibrationRangeError, Temperatures, check_temperature};
use crate::probabilities::LogitCalibrator;
use crate::question::QuestionType;

/// No bias may be further from 0. Odds of `e^100` already decide every answer.
pub const MAX_BIAS: f64 = 100.0;

/// A GGUF file stores temperatures as `f32`, which changes them by less than this fraction.
const STORAGE_TOLERANCE: f64 = 1e-6;

/// A level's description may be a paragraph, of which only the start is stored and shown.
const MAX_LEVEL_NAME_CHARACTERS: usize = 48;

/// The name of a score's level: the start of its description, on one line.
pub fn level_name(description: &str) -> String {
    let line = Vec::from_iter(description.split_whitespace()).join(" ");
    match line.char_indices().nth(MAX_LEVEL_NAME_CHARACTERS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}

/// What makes two questions the same one.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(deny_unknown_fields)]
pub struct QuestionKey {
    /// The question's id.
    pub id: String,
    /// The question's type.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The keys of the options, sorted, so that their order in a request does not matter.
    #[serde(deserialize_with = "deserialize_sorted")]
    pub options: Vec<String>,
}

fn deserialize_sorted<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let mut options = Vec::<String>::deserialize(from)?;
    options.sort();
    Ok(options)
}

impl QuestionKey {
    /// The key of a question whose `options` are in any order.
    pub fn new(id: &str, kind: QuestionType, options: &[String]) -> Self {
        let mut options = options.to_vec();
        options.sort();
        Self {
            id: id.to_owned(),
            kind,
            options,
        }
    }

    /// The index of an option among the sorted ones.
    pub fn position(&self, option: &str) -> Option<usize> {
        self.options
            .binary_search_by(|known| known.as_str().cmp(option))
            .ok()
    }

    /// Whether `options`, in any order, are those of this question, and the rest agrees too.
    pub fn matches(&self, id: &str, kind: QuestionType, options: &[String]) -> bool {
        self.id == id
            && self.kind == kind
            && self.options.len() == options.len()
            && options.iter().all(|option| self.position(option).is_some())
    }
}

/// The values of one recurring question. Its probabilities are
/// `softmax(logits / temperature + biases)`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct QuestionValues {
    /// The question that these values are for.
    pub question: QuestionKey,
    /// This replaces the temperature of the question's type and band.
    pub temperature: f64,
    /// The bias of each option, by its key. An option that is not listed has 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub biases: BTreeMap<String, f64>,
    /// The [names](level_name) of the levels of the score that was fitted, if they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub levels: Vec<String>,
}

impl QuestionValues {
    /// The bias of the option with this key.
    pub fn bias(&self, option: &str) -> f64 {
        self.biases.get(option).copied().unwrap_or(0.0)
    }

    pub(crate) fn validate(&self) -> Result<(), CalibrationRangeError> {
        check_temperature(self.question.kind.name(), self.temperature)?;
        for (option, bias) in &self.biases {
            if self.question.position(option).is_none() || !(-MAX_BIAS..=MAX_BIAS).contains(bias) {
                return Err(CalibrationRangeError::Bias {
                    question: self.question.id.as_str().into(),
                    option: option.as_str().into(),
                });
            }
        }
        Ok(())
    }
}

/// The questions that share a threshold.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ThresholdScope {
    /// One recurring question.
    Question(QuestionKey),
    /// The questions of a type that have neither values nor a threshold of their own.
    Type(QuestionType),
}

impl ThresholdScope {
    /// The type of the questions.
    pub fn kind(&self) -> QuestionType {
        match self {
            Self::Question(question) => question.kind,
            Self::Type(kind) => *kind,
        }
    }

    /// The question's id, if this is one question.
    pub fn question_id(&self) -> Option<&str> {
        match self {
            Self::Question(question) => Some(&question.id),
            Self::Type(_) => None,
        }
    }
}

impl fmt::Display for ThresholdScope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Question(question) => write!(formatter, "question {:?}", question.id),
            Self::Type(kind) => write!(formatter, "type {kind}"),
        }
    }
}

/// A promise: the answers whose top probability reaches `threshold` are right at least as often as
/// `accuracy` says.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct AutomationThreshold {
    /// The questions that the promise is about.
    pub scope: ThresholdScope,
    /// The mode of the reads that were tested. The promise says nothing about the other one.
    pub attention_mode: AttentionMode,
    /// The promised accuracy.
    pub accuracy: f64,
    /// `None` if no threshold holds, so that no answer is automated.
    pub threshold: Option<f64>,
    /// The [values behind the probabilities](Temperatures::values_behind) that were tested. Under
    /// any others, the threshold does not apply.
    pub tested_with: Vec<f64>,
    /// The [names](level_name) of the levels of the score that was tested, if they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub levels: Vec<String>,
}

impl AutomationThreshold {
    /// The threshold, if `temperatures` give the probabilities that it was tested on.
    pub fn in_force(&self, temperatures: &Temperatures) -> Option<f64> {
        let current = temperatures.values_behind(&self.scope);
        let is_unchanged =
            |(now, tested): (&f64, &f64)| (now - tested).abs() <= STORAGE_TOLERANCE * tested.abs();
        let is_as_tested = current.len() == self.tested_with.len()
            && current.iter().zip(&self.tested_with).all(is_unchanged);
        self.threshold.filter(|_| is_as_tested)
    }

    pub(crate) fn validate(&self) -> Result<(), CalibrationRangeError> {
        let mut values = self.threshold.into_iter().chain([self.accuracy]);
        match values.find(|value| !(0.0..=1.0).contains(value)) {
            Some(found) => Err(CalibrationRangeError::Threshold { found }),
            None => Ok(()),
        }
    }
}

impl Temperatures {
    /// The own values of a question, if it has any.
    pub fn of_question(&self, question: &QuestionKey) -> Option<&QuestionValues> {
        self.questions
            .iter()
            .find(|values| values.question == *question)
    }

    /// Forgets the own values and the threshold of the score `id`, if they are for other `levels`.
    /// A level's key is only its index, so a reversed or another scale would otherwise get them.
    pub fn forget_other_levels(&mut self, id: &str, levels: &[String]) {
        let are_other = |known: &[String]| known.len() == levels.len() && known != levels;
        self.questions
            .retain(|own| own.question.id != id || !are_other(&own.levels));
        self.thresholds.retain(|promise| {
            promise.scope.question_id() != Some(id) || !are_other(&promise.levels)
        });
    }

    /// Withdraws each threshold whose probabilities have changed since its test.
    pub fn withdraw_outdated_thresholds(&mut self) {
        let mut promises = std::mem::take(&mut self.thresholds);
        for promise in &mut promises {
            promise.threshold = promise.in_force(self);
        }
        self.thresholds = promises;
    }

    /// Every number that decides the probabilities of the questions in `scope`, before any floor.
    ///
    /// For a question, that is its temperature and then any biases, in the order of its sorted
    /// options. For a type, it is the temperature, and then each band's range and temperature.
    pub fn values_behind(&self, scope: &ThresholdScope) -> Vec<f64> {
        match scope {
            ThresholdScope::Question(question) => match self.of_question(question) {
                Some(own) => {
                    let mut values = vec![own.temperature];
                    if !own.biases.is_empty() {
                        values.extend(question.options.iter().map(|option| own.bias(option)));
                    }
                    values
                }
                None => {
                    let option_count = question.options.len();
                    vec![LogitCalibrator::new(self, question.kind, option_count, false).temperature]
                }
            },
            ThresholdScope::Type(kind) => {
                let mut bands = Vec::from_iter(self.bands.iter().filter(|band| band.kind == *kind));
                bands.sort_by_key(|band| band.options);
                let mut values = vec![self.of_type(*kind)];
                for band in bands {
                    values.extend(band.options.map(|count| count as f64));
                    values.push(band.temperature);
                }
                values
            }
        }
    }
}
