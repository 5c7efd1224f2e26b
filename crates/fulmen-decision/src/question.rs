//! The questions of a request, and their types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::json::{Json, JsonStyle};

/// The kind of answer that a question with options wants.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum QuestionType {
    /// One of several named options.
    Choice,
    /// Yes or no.
    Noul,
    /// One of several ordered levels.
    Score,
}

impl QuestionType {
    /// Every type, in the order in which files and reports list them.
    pub const ALL: [Self; 3] = [Self::Choice, Self::Noul, Self::Score];

    /// The type's name in requests and files.
    pub fn name(self) -> &'static str {
        match self {
            Self::Choice => "choice",
            Self::Noul => "noul",
            Self::Score => "score",
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

impl fmt::Display for QuestionType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// One possible answer to a question.
#[derive(Clone, Debug, PartialEq)]
pub struct AnswerOption {
    /// A choice's name, `true` or `false`, or a score level's index.
    pub key: String,
    /// What the option means, or `null` if the request does not say.
    pub description: Json,
}

/// A question that is answered by a probability for each of its options.
#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    /// The key of the question's answer in the response. The model never sees it.
    pub id: String,
    /// The kind of answer.
    pub kind: QuestionType,
    /// What is asked. `None` means that the key is absent, which differs from an explicit `null`.
    pub instructions: Option<Json>,
    /// The options in the prompt's order. A yes/no question has `true` and then `false`.
    pub options: Vec<AnswerOption>,
    /// The least probability at which the answer's `decision` is true. It is compared with the
    /// probability of yes, or for other types with the top probability.
    pub threshold: Option<f64>,
}

impl Question {
    /// The index of `true` among a yes/no question's options.
    pub(crate) const YES: usize = 0;
    /// The index of `false` among a yes/no question's options.
    pub(crate) const NO: usize = 1;

    /// The names by which people refer to the options: a score's descriptions, or else the keys.
    pub fn option_names(&self) -> Vec<String> {
        let options = self.options.iter();
        match self.kind {
            QuestionType::Score => options
                .map(|level| level.description.to_text(JsonStyle::Compact))
                .collect(),
            QuestionType::Choice | QuestionType::Noul => {
                options.map(|option| option.key.clone()).collect()
            }
        }
    }
}

/// A question that asks where in an image something is.
#[derive(Clone, Debug, PartialEq)]
pub struct BoxQuestion {
    /// The key of the question's answer in the response.
    pub id: String,
    /// What to find.
    pub instructions: Json,
}
