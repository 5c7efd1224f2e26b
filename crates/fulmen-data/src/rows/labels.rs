//! From a label or a soft target, in its many spellings, to an option's index and a distribution.

use fulmen_decision::json::{Json, JsonStyle};
use fulmen_decision::{Bounds, Question, QuestionType, first_maximum};

use crate::files::number;

/// The right answer to one question.
#[derive(Clone, Debug, PartialEq)]
pub struct Gold {
    /// The index of the right option.
    pub option: usize,
    /// A soft label, if the row has one: a probability for each option.
    pub target: Option<Vec<f64>>,
}

impl Gold {
    /// `None` if there is neither a label nor a target.
    pub(crate) fn new(
        question: &Question,
        label: Option<&Json>,
        target: Option<&Json>,
        has_fractions: bool,
    ) -> Result<Option<Self>, String> {
        let options = Options::of(question);
        let mut target = target
            .map(|target| options.distribution(target))
            .transpose()?;
        let mut option = None;
        if let Some(label) = label {
            match (
                options.index(label),
                level_named(question, label),
                options.between(label).filter(|_| has_fractions),
            ) {
                (Ok(at), ..) | (_, Some(at), _) => option = Some(at),
                (.., Some(shares)) => target = target.or(Some(shares)),
                (Err(reason), None, None) => return Err(reason),
            }
        }
        Ok(option
            .or(target.as_deref().map(first_maximum))
            .map(|option| Self { option, target }))
    }

    /// The soft label, or else all of the probability on the right one of `options` options.
    pub fn distribution(&self, options: usize) -> Vec<f64> {
        self.target.clone().unwrap_or_else(|| {
            (0..options)
                .map(|at| f64::from(at == self.option))
                .collect()
        })
    }
}

/// A box question's label. `false` says that its target is not in the image.
pub(super) fn bounds(label: &Json) -> Result<Option<Bounds>, String> {
    let edges: Option<Vec<f64>> = match label.get("box").unwrap_or(label) {
        Json::Bool(false) => return Ok(None),
        Json::Array(edges) => edges.iter().map(Json::as_f64).collect(),
        named => ["left", "top", "right", "bottom"]
            .iter()
            .map(|edge| named.get(edge)?.as_f64())
            .collect(),
    };
    let bounds = edges
        .and_then(|edges| <[f64; 4]>::try_from(edges).ok())
        .map(Bounds::from)
        .filter(|bounds| bounds.is_sound());
    bounds.map(Some).ok_or_else(|| format!("the label {} must be false, or left, top, right and bottom as fractions from 0 to 1 that enclose an area", label.excerpt()))
}

fn is_alike(name: &str, spelled: &str) -> bool {
    name.trim().to_lowercase() == spelled.trim().to_lowercase()
}

/// The one level of a score whose description is the label.
fn level_named(question: &Question, label: &Json) -> Option<usize> {
    let text = label
        .as_str()
        .filter(|_| question.kind == QuestionType::Score)?;
    let describes = |&at: &usize| {
        question.options[at]
            .description
            .as_str()
            .is_some_and(|level| is_alike(level, text))
    };
    let mut levels = (0..question.options.len()).filter(describes);
    levels.next().filter(|_| levels.next().is_none())
}

/// The keys of a question's options.
pub(crate) struct Options<'a> {
    kind: QuestionType,
    keys: Vec<&'a str>,
}

impl<'a> Options<'a> {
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

    /// Which option a label names.
    pub fn index(&self, label: &Json) -> Result<usize, String> {
        let written = label.to_text(JsonStyle::Compact);
        if let Some(at) = self.keys.iter().position(|key| *key == written) {
            return Ok(at);
        }
        // Table tools turn a column of integers into floats.
        let whole = number(label)
            .filter(|number| number.fract() == 0.0 && !written.contains('%'))
            .map(|number| number.to_string());
        let spelled = match (
            self.kind,
            whole
                .as_ref()
                .unwrap_or(&written)
                .trim()
                .to_lowercase()
                .as_str(),
        ) {
            (QuestionType::Noul, "true" | "yes" | "y" | "1") => "true",
            (QuestionType::Noul, "false" | "no" | "n" | "0") => "false",
            _ => whole.as_ref().unwrap_or(&written),
        };
        let mut alike = (0..self.keys.len()).filter(|&at| is_alike(self.keys[at], spelled));
        let expected = match (alike.next(), alike.next(), self.kind) {
            (Some(at), None, _) => return Ok(at),
            (Some(first), Some(second), _) => {
                format!(
                    "spelled exactly, as it could be {:?} or {:?}",
                    self.keys[first], self.keys[second]
                )
            }
            (.., QuestionType::Choice) => {
                format!(
                    "one of its options, {}",
                    Json::Array(
                        self.keys
                            .iter()
                            .map(|&key| Json::String(key.into()))
                            .collect()
                    )
                    .excerpt()
                )
            }
            (.., QuestionType::Noul) => "true or false".into(),
            (.., QuestionType::Score) => {
                format!(
                    "a level's index, from 0 to {}",
                    self.keys.len().saturating_sub(1)
                )
            }
        };
        Err(format!("the label {} must be {expected}", label.excerpt()))
    }

    /// The shares that a number stands for: a probability of yes, or a point between two levels.
    fn between(&self, label: &Json) -> Option<Vec<f64>> {
        let point =
            number(label).filter(|point| (0.0..=self.keys.len() as f64 - 1.0).contains(point))?;
        match self.kind {
            QuestionType::Choice => None,
            QuestionType::Noul => Some(
                self.keys
                    .iter()
                    .map(|&key| if key == "true" { point } else { 1.0 - point })
                    .collect(),
            ),
            QuestionType::Score => Some(
                (0..self.keys.len())
                    .map(|level| (1.0 - (level as f64 - point).abs()).max(0.0))
                    .collect(),
            ),
        }
    }

    /// One number for each option, or `None` where an object lacks its key. A yes/no list is `[no, yes]`.
    pub fn numbers(&self, given: &Json) -> Result<Vec<Option<f64>>, String> {
        let valid = |value: &Json| {
            number(value)
                .map(Some)
                .ok_or_else(|| format!("{} is not a number", value.excerpt()))
        };
        match given {
            Json::Object(entries) => {
                let mut numbers = vec![None; self.keys.len()];
                for (key, value) in entries.iter().filter(|(_, value)| **value != Json::Null) {
                    let at = self.index(&Json::String(key.clone()))?;
                    numbers[at] = valid(value)?.map(|value| value + numbers[at].unwrap_or(0.0));
                }
                Ok(numbers)
            }
            Json::Array(values) if values.len() == self.keys.len() => match self.kind {
                QuestionType::Noul => values.iter().rev().map(valid).collect(),
                _ => values.iter().map(valid).collect(),
            },
            _ => match self
                .between(given)
                .filter(|_| self.kind == QuestionType::Noul)
            {
                Some(shares) => Ok(shares.into_iter().map(Some).collect()),
                None => Err(format!(
                    "expected a share for each of its {} options, and found {}",
                    self.keys.len(),
                    given.excerpt()
                )),
            },
        }
    }

    /// A soft target, normalized. A missing key is 0.
    pub fn distribution(&self, target: &Json) -> Result<Vec<f64>, String> {
        let shares = Vec::from_iter(
            self.numbers(target)?
                .into_iter()
                .map(Option::unwrap_or_default),
        );
        if let Some(share) = shares.iter().find(|share| !(0.0..1e300).contains(*share)) {
            return Err(format!("its target holds {share}; use a number from 0"));
        }
        match shares.iter().sum::<f64>() {
            0.0 => Err("its target is all zeros; give some option a share".into()),
            total => Ok(shares.into_iter().map(|share| share / total).collect()),
        }
    }
}
