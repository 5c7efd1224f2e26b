//! One model in a comparison of several, in which each is paired with the first.

use fulmen_data::Reads;
use serde::Serialize;

use crate::compared_models::ComparedModels;
use crate::evaluation::Evaluation;
use crate::findings::Finding;
use crate::paired::PairedComparison;

/// A model's scores, and how they differ from those of the first model.
///
/// In `compared` and `against`, `own` is this model and `other` is the first.
#[derive(Serialize)]
pub struct ListedModel<'a> {
    /// The letter by which tables know the model. The first is A.
    pub label: String,
    /// The shortest name that tells the model from the others.
    pub name: String,
    /// The model's reads.
    #[serde(skip)]
    pub reads: &'a Reads,
    /// The scores of all its reads, including those that the first model lacks.
    pub scores: Evaluation,
    /// The warnings about its reads.
    pub findings: Vec<Finding>,
    /// What is recorded about this model and the first. The first itself has `None`.
    pub compared: Option<ComparedModels>,
    /// The differences on the questions that it shares with the first. They are `None` for the
    /// first itself, and if there are only box questions.
    pub against: Option<PairedComparison>,
}

impl ListedModel<'_> {
    /// The label of the model at `index`: A to Z, then A2 to Z2, and so on.
    pub fn label_at(index: usize) -> String {
        const LETTER_COUNT: usize = 26;

        let letter = char::from(b'A' + (index % LETTER_COUNT) as u8);
        match index / LETTER_COUNT {
            0 => letter.to_string(),
            round => format!("{letter}{}", round + 1),
        }
    }

    /// What keeps the pairing with the first model from being exact, if anything does.
    pub fn pairing_note(&self) -> Option<String> {
        let rewording = self.against.as_ref()?.rewording_note();
        let rewording = rewording.map(|note| format!("{} and A: {note}", self.label));
        let notes: Vec<String> = self.unpaired_note().into_iter().chain(rewording).collect();
        (!notes.is_empty()).then(|| notes.join(" "))
    }

    fn unpaired_note(&self) -> Option<String> {
        let against = self.against.as_ref()?;
        let [own_unpaired, first_unpaired] = against.unpaired;
        let label = &self.label;
        let shared = against.count;
        (own_unpaired + first_unpaired > 0).then(|| {
            format!(
                "{label}'s differences are on the {shared} questions that it shares with A. \
                 {own_unpaired} of {label}'s reads and {first_unpaired} of A's have no partner."
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_go_on_after_the_alphabet() {
        let labels = [0, 25, 26, 53].map(ListedModel::label_at);
        assert_eq!(labels, ["A", "Z", "A2", "B3"]);
    }
}
