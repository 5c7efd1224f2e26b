//! The right answer to a question, from its label and its soft target.
//!
//! A *soft target* is a soft label, which gives each option a share. *Gold* means the right answer.

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{Bounds, first_maximum};

use super::dialects::{ACCEPTED_KEY, Dialect, TIE_BREAKERS_KEY, as_number};
use super::error::LabelError;
use super::option_keys::{LevelNumbers, OptionKeys, number_in};
use super::spelling::fold;
use crate::files::parse_embedded_json;

/// The right answer to one question.
#[derive(Clone, Debug, PartialEq)]
pub struct Gold {
    /// The index of the right option.
    pub option: usize,
    /// The soft label, if the row has one: a probability for each option.
    pub target: Option<Vec<f64>>,
    /// The indices of other options that a benchmark accepts as equally right.
    pub accepted: Box<[usize]>,
}

impl Gold {
    /// The answer that only the option at this index is right.
    pub fn hard(option: usize) -> Self {
        Self {
            option,
            target: None,
            accepted: Box::default(),
        }
    }

    /// The answer that a soft label gives. Its first largest share is the right option.
    pub fn soft(target: Vec<f64>) -> Self {
        let mut gold = Self::hard(first_maximum(&target));
        gold.target = Some(target);
        gold
    }

    /// Combines a label with a soft target. The label says which option is right, whatever the
    /// target's shares are.
    pub(crate) fn new(label: Option<Self>, target: Option<Vec<f64>>) -> Option<Self> {
        match (label, target) {
            (label, None) => label,
            (Some(label), target) if label.target.is_none() => Some(Self { target, ..label }),
            (_, Some(target)) => Some(Self::soft(target)),
        }
    }

    /// Reads a label that may also be a number between two answers, such as 0.7 for a yes/no
    /// question. Such a number is a soft label.
    pub(super) fn of_label_or_fraction(
        keys: &OptionKeys,
        label: &Json,
        numbers: LevelNumbers,
    ) -> Result<Self, LabelError> {
        match keys.index_of(label, numbers) {
            Ok(option) => Ok(Self::hard(option)),
            Err(error @ (LabelError::NotYesOrNo { .. } | LabelError::UnknownLevel { .. })) => {
                keys.fraction(label).map(Self::soft).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    /// The answer to the question `id` in a row that has been translated from `dialect`. Returns
    /// `None` if the row has none.
    pub(super) fn in_row(
        row: &Json,
        dialect: Dialect,
        id: &str,
        keys: &OptionKeys,
    ) -> Result<Option<Self>, LabelError> {
        let entry = |key: &str| row.get(key)?.get(id);
        let numbers = dialect.level_numbers(row);
        let target = entry("targets")
            .map(|target| keys.distribution(target, numbers))
            .transpose()?;
        let label = match entry("labels") {
            None => None,
            Some(label) if dialect.allows_fractional_labels() => {
                Some(Self::of_label_or_fraction(keys, label, numbers)?)
            }
            Some(label) if dialect == Dialect::Fulmen && may_be_from_first_split(row, id) => {
                Some(Self::hard(index_in_first_split(keys, label)?))
            }
            Some(label) => Some(Self::hard(keys.index_of(label, numbers)?)),
        };
        let Some(mut gold) = Self::new(label, target) else {
            return Ok(None);
        };

        if dialect == Dialect::Laya
            && let Some(label) = entry(TIE_BREAKERS_KEY)
        {
            gold.break_tie(Self::of_label_or_fraction(keys, label, numbers)?.option);
        }
        if dialect == Dialect::DecisionIndex
            && let Some(Json::Array(labels)) = entry(ACCEPTED_KEY)
        {
            let options = labels.iter().map(|label| keys.index_of(label, numbers));
            gold.accept(options.collect::<Result<_, _>>()?);
        }
        Ok(Some(gold))
    }

    /// Makes `option` the right one, if its share is as large as that of the present one.
    fn break_tie(&mut self, option: usize) {
        if let Some(target) = &self.target
            && target[option] == target[self.option]
        {
            self.option = option;
        }
    }

    /// Makes exactly these options right.
    fn accept(&mut self, mut options: Vec<usize>) {
        options.sort_unstable();
        options.dedup();
        if let Some(&first) = options.first()
            && !options.contains(&self.option)
        {
            self.option = first;
        }
        options.retain(|&option| option != self.option);
        self.accepted = options.into();
    }

    /// The soft label, or else equal shares for the right ones among `option_count` options.
    pub fn distribution(&self, option_count: usize) -> Vec<f64> {
        if let Some(target) = &self.target {
            return target.clone();
        }
        let share = 1.0 / (1 + self.accepted.len()) as f64;
        let mut distribution = vec![0.0; option_count];
        for &option in self.accepted.iter().chain([&self.option]) {
            distribution[option] = share;
        }
        distribution
    }
}

/// Whether Fulmen 0.1.0 may have written the label of the question `id`. It split a table into rows
/// that have `targets`, and each level's index as text.
fn may_be_from_first_split(row: &Json, id: &str) -> bool {
    row.get("targets").is_some_and(|targets| {
        let target = targets.get(id);
        target.is_none_or(|target| target.get("0").is_some())
    })
}

/// The option that a label of such a row names. There, "3" must not pass for the description of a
/// rating from 1 to 5.
fn index_in_first_split(keys: &OptionKeys, label: &Json) -> Result<usize, LabelError> {
    let index_of = |label: &Json| keys.index_of(label, LevelNumbers::Unstated);
    let as_text = index_of(label)?;
    match index_of(&as_number(label.clone())) {
        Ok(option) if option == as_text => Ok(option),
        _ => Err(LabelError::TextOrSplitIndex {
            label: label.excerpt(),
        }),
    }
}

/// Parses a box question's label: a list of the four edges, or an object of them by name, which may
/// also be JSON text. The label `false` means that the target is not in the image, and gives
/// `None`.
pub(super) fn parse_box_label(label: &Json) -> Result<Option<Bounds>, LabelError> {
    let parsed = parse_embedded_json(label.clone());
    let edges: Option<Vec<f64>> = match parsed.get("box").unwrap_or(&parsed) {
        Json::Array(edges) => edges.iter().map(number_in).collect(),
        by_name @ Json::Object(_) => ["left", "top", "right", "bottom"]
            .iter()
            .map(|edge| number_in(by_name.get(edge)?))
            .collect(),
        absent if fold(&absent.to_text(JsonStyle::Compact)) == "false" => return Ok(None),
        _ => None,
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

/// The label that [`parse_box_label`] reads as `bounds`.
pub(super) fn write_box_label(bounds: Option<Bounds>) -> Json {
    match bounds {
        Some(bounds) => Json::Array(bounds.edges().map(Json::Float).into()),
        None => Json::Bool(false),
    }
}
