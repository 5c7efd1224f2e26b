//! A small map that has one value for each question type.

use std::ops::{Index, IndexMut};

use crate::question::QuestionType;

/// One `T` for each [`QuestionType`], indexed by the type: `counts[QuestionType::Noul] += 1`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[allow(missing_docs)]
pub struct ByType<T> {
    pub choice: T,
    pub noul: T,
    pub score: T,
}

impl<T> ByType<T> {
    /// Calls `value_of` for each type, in the order of [`QuestionType::ALL`].
    pub fn from_fn(mut value_of: impl FnMut(QuestionType) -> T) -> Self {
        Self {
            choice: value_of(QuestionType::Choice),
            noul: value_of(QuestionType::Noul),
            score: value_of(QuestionType::Score),
        }
    }

    /// Each type with its value, in the order of [`QuestionType::ALL`].
    pub fn iter(&self) -> impl Iterator<Item = (QuestionType, &T)> {
        QuestionType::ALL
            .into_iter()
            .map(move |kind| (kind, &self[kind]))
    }
}

impl<T> Index<QuestionType> for ByType<T> {
    type Output = T;

    fn index(&self, kind: QuestionType) -> &T {
        match kind {
            QuestionType::Choice => &self.choice,
            QuestionType::Noul => &self.noul,
            QuestionType::Score => &self.score,
        }
    }
}

impl<T> IndexMut<QuestionType> for ByType<T> {
    fn index_mut(&mut self, kind: QuestionType) -> &mut T {
        match kind {
            QuestionType::Choice => &mut self.choice,
            QuestionType::Noul => &mut self.noul,
            QuestionType::Score => &mut self.score,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_keeps_its_own_value() {
        let mut names = ByType::from_fn(QuestionType::name);
        names[QuestionType::Noul] = "yes/no";
        let listed: Vec<&str> = names.iter().map(|(_, name)| *name).collect();
        assert_eq!(listed, ["choice", "yes/no", "score"]);
    }
}
