//! Parses labels and soft targets, in their many spellings, into an option's index and a
//! probability distribution.
//!
//! A *soft target* is a soft label, which gives each option a share. *Gold* means the right answer.

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{Bounds, Question, QuestionType, first_maximum};

use super::error::LabelError;
use crate::files::parse_number;

/// The weights of a soft target must be below this, so that their sum cannot overflow.
const MAX_TARGET_WEIGHT: f64 = 1e300;

/// The right answer to one question.
#[derive(Clone, Debug, PartialEq)]
pub struct Gold {
    /// The index of the right option.
    pub option: usize,
    /// The soft label, if the row has one: a probability for each option.
    pub target: Option<Vec<f64>>,
}

impl Gold {
    /// Parses a question's label and soft target. Returns `None` if it has neither. Without a
    /// label, the target's most probable option is the right one.
    ///
    /// With `allows_fractions`, a label such as 0.7 that names no option counts as a soft target.
    pub(crate) fn new(
        question: &Question,
        label: Option<&Json>,
        target: Option<&Json>,
        allows_fractions: bool,
    ) -> Result<Option<Self>, LabelError> {
        let keys = OptionKeys::of(question);
        let mut target = target.map(|target| keys.distribution(target)).transpose()?;
        let mut option = None;
        if let Some(label) = label {
            match keys.index_of(label) {
                Ok(index) => option = Some(index),
                Err(error) => {
                    if let Some(level) = level_with_description(question, label) {
                        option = Some(level);
                    } else if allows_fractions
                        && let Some(distribution) = keys.fractional_label(label)
                    {
                        target = target.or(Some(distribution));
                    } else {
                        return Err(error);
                    }
                }
            }
        }
        let option = option.or(target.as_deref().map(first_maximum));
        Ok(option.map(|option| Self { option, target }))
    }

    /// The soft label, or else a one-hot distribution over `option_count` options.
    pub fn distribution(&self, option_count: usize) -> Vec<f64> {
        match &self.target {
            Some(target) => target.clone(),
            None => (0..option_count)
                .map(|index| f64::from(index == self.option))
                .collect(),
        }
    }
}

/// Parses a box question's label: a list of the four edges, or an object of them by name. The label
/// `false` means that the target is not in the image, and gives `None`.
pub(super) fn parse_box_label(label: &Json) -> Result<Option<Bounds>, LabelError> {
    let edges: Option<Vec<f64>> = match label.get("box").unwrap_or(label) {
        Json::Bool(false) => return Ok(None),
        Json::Array(edges) => edges.iter().map(Json::as_f64).collect(),
        by_name => ["left", "top", "right", "bottom"]
            .iter()
            .map(|edge| by_name.get(edge)?.as_f64())
            .collect(),
    };
    let bounds = edges
        .and_then(|edges| <[f64; 4]>::try_from(edges).ok())
        .map(Bounds::from);
    match bounds {
        Some(bounds) if bounds.is_valid() => Ok(Some(bounds)),
        _ => Err(LabelError::InvalidBox {
            label: label.excerpt(),
        }),
    }
}

/// Compares two strings, ignoring case and surrounding whitespace.
fn equals_loosely(left: &str, right: &str) -> bool {
    left.trim().to_lowercase() == right.trim().to_lowercase()
}

/// The level of a score question whose description is the label, if exactly one level matches.
fn level_with_description(question: &Question, label: &Json) -> Option<usize> {
    if question.kind != QuestionType::Score {
        return None;
    }
    let text = label.as_str()?;
    let mut matching_levels = (0..question.options.len()).filter(|&level| {
        let description = question.options[level].description.as_str();
        description.is_some_and(|description| equals_loosely(description, text))
    });
    let level = matching_levels.next()?;
    matching_levels.next().is_none().then_some(level)
}

/// The keys of a question's options, against which labels and per-option numbers are parsed.
pub(crate) struct OptionKeys<'a> {
    kind: QuestionType,
    keys: Vec<&'a str>,
}

impl<'a> OptionKeys<'a> {
    pub fn new(kind: QuestionType, keys: &'a [String]) -> Self {
        Self {
            kind,
            keys: keys.iter().map(String::as_str).collect(),
        }
    }

    pub fn of(question: &'a Question) -> Self {
        Self {
            kind: question.kind,
            keys: question
                .options
                .iter()
                .map(|option| option.key.as_str())
                .collect(),
        }
    }

    /// The index of the option that a label names. An exact match wins; otherwise exactly one key
    /// must match loosely.
    pub fn index_of(&self, label: &Json) -> Result<usize, LabelError> {
        let written = label.to_text(JsonStyle::Compact);
        if let Some(index) = self.keys.iter().position(|key| *key == written) {
            return Ok(index);
        }
        let canonical = self.canonical_spelling(label, written);
        let matching: Vec<usize> = (0..self.keys.len())
            .filter(|&index| equals_loosely(self.keys[index], &canonical))
            .collect();
        match matching[..] {
            [] => Err(self.unknown_label(label)),
            [index] => Ok(index),
            [first, second, ..] => Err(LabelError::Ambiguous {
                label: label.excerpt(),
                first: self.keys[first].to_owned(),
                second: self.keys[second].to_owned(),
            }),
        }
    }

    /// Spells a label, whose text is `written`, as a key would: `2.0` as `2`, and `yes` as `true`.
    fn canonical_spelling(&self, label: &Json, written: String) -> String {
        // Spreadsheets and data frames turn a column of integers into floats.
        let text = match parse_number(label) {
            Some(number) if number.fract() == 0.0 && !written.contains('%') => number.to_string(),
            _ => written,
        };
        if self.kind != QuestionType::Noul {
            return text;
        }
        let lowercase = text.trim().to_lowercase();
        match lowercase.as_str() {
            "true" | "yes" | "y" | "1" => "true".into(),
            "false" | "no" | "n" | "0" => "false".into(),
            _ => text,
        }
    }

    fn unknown_label(&self, label: &Json) -> LabelError {
        let label = label.excerpt();
        match self.kind {
            QuestionType::Choice => {
                let keys = self.keys.iter().map(|&key| Json::String(key.into()));
                let options = Json::Array(keys.collect()).excerpt();
                LabelError::UnknownOption { label, options }
            }
            QuestionType::Noul => LabelError::NotYesOrNo { label },
            QuestionType::Score => LabelError::UnknownLevel {
                label,
                last_level: self.keys.len().saturating_sub(1),
            },
        }
    }

    /// The distribution that a single number stands for. For a yes/no question, the number is the
    /// probability of yes. For a score, it is split linearly between the two nearest levels.
    fn fractional_label(&self, label: &Json) -> Option<Vec<f64>> {
        let value = parse_number(label)?;
        let last_index = self.keys.len() as f64 - 1.0;
        if !(0.0..=last_index).contains(&value) {
            return None;
        }
        let distribution = match self.kind {
            QuestionType::Choice => return None,
            QuestionType::Noul => self
                .keys
                .iter()
                .map(|&key| if key == "true" { value } else { 1.0 - value })
                .collect(),
            QuestionType::Score => (0..self.keys.len())
                .map(|level| (1.0 - (level as f64 - value).abs()).max(0.0))
                .collect(),
        };
        Some(distribution)
    }

    /// Parses one number for each option, in the order of the keys. `values` is one of:
    ///
    /// - an object by option, where a missing option gives `None`, and several spellings of one
    ///   option are added up;
    /// - a list in the order of the keys, except that a yes/no list is `[no, yes]`;
    /// - for a yes/no question, the probability of yes.
    pub fn numbers_by_option(&self, values: &Json) -> Result<Vec<Option<f64>>, LabelError> {
        match values {
            Json::Object(entries) => {
                let mut numbers: Vec<Option<f64>> = vec![None; self.keys.len()];
                for (key, value) in entries.iter().filter(|(_, value)| **value != Json::Null) {
                    let index = self.index_of(&Json::String(key.clone()))?;
                    numbers[index] = Some(required_number(value)? + numbers[index].unwrap_or(0.0));
                }
                Ok(numbers)
            }
            Json::Array(list) if list.len() == self.keys.len() => {
                let parse = |value: &Json| required_number(value).map(Some);
                if self.kind == QuestionType::Noul {
                    list.iter().rev().map(parse).collect()
                } else {
                    list.iter().map(parse).collect()
                }
            }
            _ => {
                if self.kind == QuestionType::Noul
                    && let Some(distribution) = self.fractional_label(values)
                {
                    return Ok(distribution.into_iter().map(Some).collect());
                }
                Err(LabelError::WrongShape {
                    option_count: self.keys.len(),
                    found: values.excerpt(),
                })
            }
        }
    }

    /// Parses a soft target and normalizes it to sum to 1. A missing option has the weight 0.
    pub fn distribution(&self, target: &Json) -> Result<Vec<f64>, LabelError> {
        let weights: Vec<f64> = self
            .numbers_by_option(target)?
            .into_iter()
            .map(Option::unwrap_or_default)
            .collect();
        for &weight in &weights {
            if !(0.0..MAX_TARGET_WEIGHT).contains(&weight) {
                return Err(LabelError::InvalidWeight { weight });
            }
        }
        let total: f64 = weights.iter().sum();
        if total == 0.0 {
            return Err(LabelError::ZeroTarget);
        }
        Ok(weights.into_iter().map(|weight| weight / total).collect())
    }
}

fn required_number(value: &Json) -> Result<f64, LabelError> {
    parse_number(value).ok_or_else(|| LabelError::NotANumber {
        value: value.excerpt(),
    })
}
