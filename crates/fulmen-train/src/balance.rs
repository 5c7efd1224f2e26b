//! Orders an epoch's rows so that any few consecutive ones have about the usual shares of labels.
//!
//! At first, a base model's hidden state hardly depends on the record. Most of a gradient then only
//! pulls towards whichever labels its batch happens to have, and that noise drowns what the records
//! say. In a balanced order it cancels within a few steps.

use std::collections::{BTreeMap, VecDeque};

use fulmen_decision::QuestionType;

/// The next row is chosen among this many. A run of one label must be longer to get through.
const CANDIDATES: usize = 64;

/// The right answer to one question of a row.
pub struct Label<'a> {
    pub kind: QuestionType,
    /// The probability of each option.
    pub target: &'a [f64],
}

/// A value for each label of the questions that have one type and one number of options.
#[derive(Default)]
struct ByLabel(BTreeMap<(QuestionType, usize), Vec<f64>>);

impl ByLabel {
    fn of(&mut self, label: &Label) -> &mut [f64] {
        let option_count = label.target.len();
        let entry = self.0.entry((label.kind, option_count));
        entry.or_insert_with(|| vec![0.0; option_count])
    }
}

/// How much more of each label a row has than its questions usually do.
fn excess(label: &Label, totals: &mut ByLabel) -> Vec<f64> {
    let totals = totals.of(label);
    let question_count: f64 = totals.iter().sum();
    let shares = totals.iter().map(|total| total / question_count);
    let pairs = label.target.iter().zip(shares);
    pairs.map(|(own, usual)| own - usual).collect()
}

/// Reorders shuffled `rows`. Each next row is the one that most offsets the labels before it.
pub fn balance<'a>(rows: Vec<usize>, labels_of: impl Fn(usize) -> Vec<Label<'a>>) -> Vec<usize> {
    let mut totals = ByLabel::default();
    for label in rows.iter().flat_map(|&row| labels_of(row)) {
        add(totals.of(&label), label.target);
    }

    let mut surplus = ByLabel::default();
    let mut waiting = VecDeque::from(rows);
    let mut ordered = Vec::with_capacity(waiting.len());
    while !waiting.is_empty() {
        let mut best = 0;
        let mut least_overlap = f64::INFINITY;
        for (position, &row) in waiting.iter().take(CANDIDATES).enumerate() {
            let mut overlap = 0.0;
            for label in labels_of(row) {
                overlap += dot(surplus.of(&label), &excess(&label, &mut totals));
            }
            if overlap < least_overlap {
                best = position;
                least_overlap = overlap;
            }
        }
        let row = waiting.remove(best).expect("it is one of the candidates");
        for label in labels_of(row) {
            add(surplus.of(&label), &excess(&label, &mut totals));
        }
        ordered.push(row);
    }
    ordered
}

fn add(sums: &mut [f64], terms: &[f64]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::seq::SliceRandom;

    use super::*;

    /// One row in four says yes.
    fn labels_of(row: usize) -> Vec<Label<'static>> {
        let is_yes = row.is_multiple_of(4);
        vec![Label {
            kind: QuestionType::Noul,
            target: if is_yes { &[1.0, 0.0] } else { &[0.0, 1.0] },
        }]
    }

    /// The most by which the count of yeses so far is ever off its usual share.
    fn largest_surplus(rows: &[usize]) -> f64 {
        let mut surplus = 0.0;
        let mut largest: f64 = 0.0;
        for &row in rows {
            surplus += labels_of(row)[0].target[0] - 0.25;
            largest = largest.max(f64::abs(surplus));
        }
        largest
    }

    #[test]
    fn every_row_is_kept_and_labels_stay_nearer_their_shares() {
        let mut shuffled: Vec<usize> = (0..400).collect();
        shuffled.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(0));
        let mut balanced = balance(shuffled.clone(), labels_of);
        assert!(largest_surplus(&shuffled) > 3.0);
        assert!(largest_surplus(&balanced) < 1.0);
        balanced.sort_unstable();
        assert!(balanced.into_iter().eq(0..400));
    }
}
