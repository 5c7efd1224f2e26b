//! Decides which option a label means. Every label goes through here: those of JSON rows and
//! tables, the keys of soft labels and of probabilities, and the labels of logits and of a log.

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_decision::{Question, QuestionType};

use super::error::LabelError;
use super::numerals::{Conflict, Numerals};
use super::spelling::{NameIndex, NameMatch, fold, normalize};
use crate::files::parse_number;

/// The key of a label that says that it is a level's index, as in `{"index": 2}`.
pub(crate) const INDEX_KEY: &str = "index";
/// The weights of a soft label must be below this, so that their sum cannot overflow.
const MAX_WEIGHT: f64 = 1e300;
/// Shares that sum to less than this are not a whole distribution that was merely rounded.
const MIN_WHOLE_TOTAL: f64 = 0.95;

/// What the source of a label says about a number that stands for a score's level.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum LevelNumbers {
    /// The source's format defines such a number as the level's index. Such a format also says that
    /// an option which a soft label leaves out has no share.
    Indices,
    /// The number may as well be the level's description, as in a rating from 1 to 5.
    Unstated,
}

/// The options of one question, against which labels are read. Build it once for a question that
/// many rows share: a label is then found in the same time, however many options there are.
#[derive(Debug)]
pub(crate) struct OptionKeys {
    kind: QuestionType,
    /// The options' keys, or for a score the descriptions of its levels.
    names: NameIndex,
    numerals: Numerals,
}

impl OptionKeys {
    /// `names` are the options' keys, or for a score the descriptions of its levels.
    pub fn new(kind: QuestionType, names: Vec<String>) -> Self {
        let numerals = match kind {
            QuestionType::Score => Numerals::of(&names),
            QuestionType::Choice | QuestionType::Noul => Numerals::default(),
        };
        Self {
            kind,
            names: NameIndex::new(names),
            numerals,
        }
    }

    pub fn of(question: &Question) -> Self {
        Self::new(question.kind, question.option_names())
    }

    pub fn names(&self) -> &[String] {
        self.names.names()
    }

    /// Whether `text` is exactly an option's name.
    pub(super) fn has_name(&self, text: &str) -> bool {
        self.names.contains(text)
    }

    /// The index of the option that a label names. An option's exact text wins.
    pub fn index_of(&self, label: &Json, numbers: LevelNumbers) -> Result<usize, LabelError> {
        let index = match self.kind {
            QuestionType::Choice => self.named_by(label)?,
            QuestionType::Noul => self.yes_or_no(label),
            QuestionType::Score => self.level(label, numbers)?,
        };
        index.ok_or_else(|| self.unknown_label(label))
    }

    /// The option whose name is the label's text.
    fn named_by(&self, label: &Json) -> Result<Option<usize>, LabelError> {
        find_name(&self.names, label)
    }

    fn yes_or_no(&self, label: &Json) -> Option<usize> {
        let key = match fold(&label.to_text(JsonStyle::Compact)).as_str() {
            "true" | "yes" | "y" | "1" => "true",
            "false" | "no" | "n" | "0" => "false",
            _ => return None,
        };
        self.names().iter().position(|name| name == key)
    }

    fn level(&self, label: &Json, numbers: LevelNumbers) -> Result<Option<usize>, LabelError> {
        if let Some(index) = label.get(INDEX_KEY) {
            return Ok(self.level_at(index));
        }
        let is_number = label.as_f64().is_some();
        if is_number && numbers == LevelNumbers::Indices {
            return Ok(self.level_at(label));
        }
        if !is_number && let Some(level) = self.named_by(label)? {
            return Ok(Some(level));
        }
        self.check_unambiguous(label)?;
        match self.level_at(label) {
            // A number that is no index may be a description, as 20 is among 10, 20 and 30.
            None if is_number => self.named_by(label),
            level => Ok(level),
        }
    }

    /// The level whose index is `value`.
    fn level_at(&self, value: &Json) -> Option<usize> {
        let number = position_in(value)?;
        let is_index = number.fract() == 0.0 && (0.0..self.names().len() as f64).contains(&number);
        is_index.then_some(number as usize)
    }

    /// Fails if `label` is a number that could be an index, or count as the descriptions do.
    fn check_unambiguous(&self, label: &Json) -> Result<(), LabelError> {
        match number_in(label).and_then(|number| self.numerals.conflict_with(number)) {
            None => Ok(()),
            Some(Conflict::Level(level)) => Err(LabelError::AmbiguousLevel {
                label: label.excerpt(),
                level: Json::String(self.names()[level].clone()).excerpt(),
            }),
            Some(Conflict::Numbering) => Err(LabelError::NumberedLevels {
                label: label.excerpt(),
                levels: self.names_excerpt(),
            }),
        }
    }

    fn names_excerpt(&self) -> String {
        // An excerpt is short, so a few names are enough to fill it.
        let first_names = self.names().iter().take(64).cloned().map(Json::String);
        Json::Array(first_names.collect()).excerpt()
    }

    fn unknown_label(&self, label: &Json) -> LabelError {
        let label = label.excerpt();
        let names = self.names_excerpt();
        match self.kind {
            QuestionType::Choice => LabelError::UnknownOption {
                label,
                options: names,
            },
            QuestionType::Noul => LabelError::NotYesOrNo { label },
            QuestionType::Score => LabelError::UnknownLevel {
                label,
                levels: names,
                last_level: self.names().len().saturating_sub(1),
            },
        }
    }

    /// The distribution that a single number stands for. For a yes/no question, the number is the
    /// probability of yes. For a score, it is split linearly between the two nearest levels.
    pub(super) fn fraction(&self, label: &Json) -> Option<Vec<f64>> {
        let value = match self.kind {
            QuestionType::Score => position_in(label)?,
            QuestionType::Choice | QuestionType::Noul => number_in(label)?,
        };
        let last_index = self.names().len() as f64 - 1.0;
        if !(0.0..=last_index).contains(&value) {
            return None;
        }
        let distribution = match self.kind {
            QuestionType::Choice => return None,
            QuestionType::Noul => self
                .names()
                .iter()
                .map(|key| if key == "true" { value } else { 1.0 - value })
                .collect(),
            QuestionType::Score => (0..self.names().len())
                .map(|level| (1.0 - (level as f64 - value).abs()).max(0.0))
                .collect(),
        };
        Some(distribution)
    }

    /// Parses one number for each option, in the options' order. `values` is one of:
    ///
    /// - an object by option, where a missing option gives `None`, and several spellings of one
    ///   option are added up;
    /// - a list in the options' order, except that a yes/no list is `[no, yes]`;
    /// - for a yes/no question, the probability of yes.
    pub fn numbers_by_option(
        &self,
        values: &Json,
        numbers: LevelNumbers,
    ) -> Result<Vec<Option<f64>>, LabelError> {
        match values {
            Json::Object(entries) => {
                let keys_are_indices = self.keys_are_indices(entries, numbers)?;
                let mut by_option: Vec<Option<f64>> = vec![None; self.names().len()];
                for (key, value) in entries.iter().filter(|(_, value)| **value != Json::Null) {
                    let key = Json::String(key.clone());
                    let index = match self.level_at(&key) {
                        Some(index) if keys_are_indices => index,
                        _ => self.index_of(&key, numbers)?,
                    };
                    *by_option[index].get_or_insert(0.0) += required_number(value)?;
                }
                Ok(by_option)
            }
            Json::Array(list) if list.len() == self.names().len() => {
                let parse = |value: &Json| required_number(value).map(Some);
                if self.kind == QuestionType::Noul {
                    list.iter().rev().map(parse).collect()
                } else {
                    list.iter().map(parse).collect()
                }
            }
            _ => {
                if self.kind == QuestionType::Noul
                    && let Some(distribution) = self.fraction(values)
                {
                    return Ok(distribution.into_iter().map(Some).collect());
                }
                Err(LabelError::WrongShape {
                    option_count: self.names().len(),
                    found: values.excerpt(),
                })
            }
        }
    }

    /// Whether the keys of an object are the indices of a score's levels. A key is always text, so
    /// only all keys together can show that. Fails if they could be descriptions as well.
    fn keys_are_indices(
        &self,
        entries: &Object,
        numbers: LevelNumbers,
    ) -> Result<bool, LabelError> {
        if self.kind != QuestionType::Score {
            return Ok(false);
        }
        let keys: Vec<Json> = entries.keys().cloned().map(Json::String).collect();
        if !keys.iter().all(|key| self.level_at(key).is_some()) {
            return Ok(false);
        }
        let is_description = |key: &Json| !matches!(self.named_by(key), Ok(None));
        let lists_all_indices =
            keys.len() == self.names().len() && !keys.iter().all(is_description);
        if numbers == LevelNumbers::Unstated && !lists_all_indices {
            for key in &keys {
                self.check_unambiguous(key)?;
            }
        }
        Ok(true)
    }

    /// Parses a soft label and normalizes it to sum to 1.
    pub fn distribution(
        &self,
        target: &Json,
        numbers: LevelNumbers,
    ) -> Result<Vec<f64>, LabelError> {
        let by_option = self.numbers_by_option(target, numbers)?;
        self.complete_shares(by_option, 0.0, numbers)
    }

    /// The distribution that gives these shares to the options, where `unused` is the share of
    /// values that are no option. The missing side of a yes/no question gets what is left of 1. Any
    /// other missing option gets nothing, which is refused if much is left.
    pub(super) fn complete_shares(
        &self,
        shares: Vec<Option<f64>>,
        unused: f64,
        numbers: LevelNumbers,
    ) -> Result<Vec<f64>, LabelError> {
        let total = shares.iter().flatten().sum::<f64>() + unused;
        let missing_count = shares.iter().filter(|share| share.is_none()).count();
        let is_one_side = self.kind == QuestionType::Noul && missing_count == 1;
        let missing_share = if is_one_side { 1.0 - total } else { 0.0 };
        let weight = |share: Option<f64>| share.unwrap_or(missing_share.max(0.0));
        let distribution = normalize_weights(shares.into_iter().map(weight).collect())?;
        let is_partial = !is_one_side && missing_count > 0 && total < MIN_WHOLE_TOTAL;
        if is_partial && numbers == LevelNumbers::Unstated {
            return Err(LabelError::PartialShares);
        }
        Ok(distribution)
    }

    /// A label for the option at `index`, which means that option in every row of Fulmen's format.
    /// An index is written as text only where no level has a number that it could be taken for.
    pub(super) fn write_label(&self, index: usize) -> Json {
        if !self.numerals.has_numbers() {
            return Json::String(self.key(index));
        }
        let entry = (INDEX_KEY.to_owned(), Json::Integer(index.to_string()));
        Json::Object(Object::from([entry]))
    }

    /// Like [`write_label`](Self::write_label), for a soft label.
    pub(super) fn write_target(&self, distribution: &[f64]) -> Json {
        let shares = distribution.iter().copied().map(Json::Float);
        if self.numerals.has_numbers() {
            return Json::Array(shares.collect());
        }
        let keys = (0..distribution.len()).map(|index| self.key(index));
        Json::Object(keys.zip(shares).collect())
    }

    /// The key of the option at `index` in a server's answer.
    fn key(&self, index: usize) -> String {
        match self.kind {
            QuestionType::Score => index.to_string(),
            QuestionType::Choice | QuestionType::Noul => self.names()[index].clone(),
        }
    }
}

/// The position of the name that `label` stands for. Fails if it could be several.
pub(super) fn find_name(names: &NameIndex, label: &Json) -> Result<Option<usize>, LabelError> {
    match names.find(&label.to_text(JsonStyle::Compact)) {
        None => Ok(None),
        Some(NameMatch::One(index)) => Ok(Some(index)),
        Some(NameMatch::Several(first, second)) => Err(LabelError::Ambiguous {
            label: label.excerpt(),
            first: names.names()[first].clone(),
            second: names.names()[second].clone(),
        }),
    }
}

/// Divides the weights of a soft label by their sum.
fn normalize_weights(weights: Vec<f64>) -> Result<Vec<f64>, LabelError> {
    for &weight in &weights {
        if !(0.0..MAX_WEIGHT).contains(&weight) {
            return Err(LabelError::InvalidWeight { weight });
        }
    }
    let total: f64 = weights.iter().sum();
    if total == 0.0 {
        return Err(LabelError::ZeroTarget);
    }
    Ok(weights.into_iter().map(|weight| weight / total).collect())
}

/// The number that a value is, or that its text spells.
pub(super) fn number_in(value: &Json) -> Option<f64> {
    match value.as_str() {
        Some(text) if !text.is_ascii() => parse_number(&Json::String(normalize(text))),
        _ => parse_number(value),
    }
}

/// The place on a score's scale that a value gives. A percentage gives none.
fn position_in(value: &Json) -> Option<f64> {
    let is_percentage = value
        .as_str()
        .is_some_and(|text| text.contains(['%', '％']));
    number_in(value).filter(|_| !is_percentage)
}

pub(super) fn required_number(value: &Json) -> Result<f64, LabelError> {
    number_in(value).ok_or_else(|| LabelError::NotANumber {
        value: value.excerpt(),
    })
}
