//! Two sets of reads on the questions that they share, with paired intervals.

use std::collections::{BTreeMap, HashMap, VecDeque};

use fulmen_data::{Read, Reads};
use fulmen_decision::{QuestionType, first_maximum};
use indexmap::IndexMap;
use serde::Serialize;

use crate::CalibrateError;
use crate::groups::{Groups, MIN_GROUPS};
use crate::metrics::{self, Metrics, SUMS, Truth};

const METRICS: [&str; 4] = ["accuracy", "nll", "brier", "ece"];

/// One metric on both sides.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Difference {
    pub own: f64,
    pub other: f64,
    /// `own` less `other`.
    pub difference: f64,
    pub interval: [f64; 2],
    pub within_noise: bool,
}

/// The comparison of `eval --against`.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Against {
    /// The other model's name.
    pub model: String,
    /// How many questions both read.
    pub count: usize,
    /// How many reads of each side have no partner.
    pub unpaired: [usize; 2],
    pub same_answers: f64,
    pub overall: IndexMap<&'static str, Difference>,
    pub by_type: BTreeMap<QuestionType, IndexMap<&'static str, Difference>>,
}

/// Pairs reads by their row's id and their question's, or by fingerprint where both sides have them.
pub fn against(own: &Reads, other: &Reads) -> Result<Against, CalibrateError> {
    let by_content = own
        .reads
        .iter()
        .chain(&other.reads)
        .all(|read| read.fingerprint.is_some());
    let by_id = pair(own, other, |read| (&read.id, Some(&read.question)));
    let is_same = |(own, other): &(&Read, &Read)| own.fingerprint == other.fingerprint;
    // Ids that only count lines say nothing once a file is sorted or cut.
    let pairs = match by_content && (by_id.is_empty() || !by_id.iter().all(is_same)) {
        true => Some(pair(own, other, |read| {
            (read.fingerprint.as_ref().unwrap_or(&read.id), None)
        }))
        .filter(|pairs| !pairs.is_empty())
        .unwrap_or(by_id),
        false => by_id,
    };
    if pairs.is_empty() {
        return Err(CalibrateError::Unpaired(
            "they share no question; read the same rows with both models".into(),
        ));
    }
    let key = |read: &Read, at: usize| read.options[at].clone();
    if let Some((read, _)) = pairs
        .iter()
        .find(|(own, other)| own.kind != other.kind || key(own, own.gold) != key(other, other.gold))
    {
        return Err(CalibrateError::Unpaired(format!(
            "question {:?} of row {:?} has another right answer in each; read the same rows with both models",
            read.question, read.id
        )));
    }

    let calibrations = [own.calibration(), other.calibration()];
    let differences = |pairs: &[(&Read, &Read)]| {
        let groups = Groups::of(pairs.iter().map(|(own, _)| *own));
        let sums = groups.sums(2 * SUMS, |at, sums| {
            for ((read, calibration), sums) in <[&Read; 2]>::from(pairs[at])
                .into_iter()
                .zip(&calibrations)
                .zip(sums.chunks_mut(SUMS))
            {
                metrics::add(sums, read, read.temperature(calibration), Truth::Hard);
            }
        });
        let sides = |sums: &[f64]| {
            [&sums[..SUMS], &sums[SUMS..]]
                .map(Metrics::of)
                .map(|side| [side.accuracy, side.nll, side.brier, side.ece])
        };
        let intervals: [_; 4] = sums.intervals(|sums| {
            let [own, other] = sides(sums);
            std::array::from_fn(|at| own[at] - other[at])
        });
        let [own, other] = sides(&sums.total());
        let difference = |at: usize| {
            let [low, high] = intervals[at];
            Difference {
                own: own[at],
                other: other[at],
                difference: own[at] - other[at],
                interval: [low, high],
                within_noise: groups.count < MIN_GROUPS || (low..=high).contains(&0.0),
            }
        };
        IndexMap::from_iter(
            METRICS
                .into_iter()
                .enumerate()
                .map(|(at, name)| (name, difference(at))),
        )
    };
    let by_type = QuestionType::ALL.into_iter().map(|kind| {
        (
            kind,
            Vec::from_iter(pairs.iter().copied().filter(|(own, _)| own.kind == kind)),
        )
    });
    let answer = |read: &Read| key(read, first_maximum(&read.logits));
    Ok(Against {
        model: other.header.model.clone(),
        count: pairs.len(),
        unpaired: [own, other].map(|side| side.reads.len() - pairs.len()),
        same_answers: pairs
            .iter()
            .filter(|(own, other)| answer(own) == answer(other))
            .count() as f64
            / pairs.len() as f64,
        overall: differences(&pairs),
        by_type: by_type
            .filter(|(_, pairs)| !pairs.is_empty())
            .map(|(kind, pairs)| (kind, differences(&pairs)))
            .collect(),
    })
}

/// Reads with the same key are paired in their order.
fn pair<'a>(
    own: &'a Reads,
    other: &'a Reads,
    key: impl Fn(&'a Read) -> (&'a String, Option<&'a String>),
) -> Vec<(&'a Read, &'a Read)> {
    let mut waiting: HashMap<_, VecDeque<&Read>> = HashMap::new();
    other
        .reads
        .iter()
        .for_each(|read| waiting.entry(key(read)).or_default().push_back(read));
    own.reads
        .iter()
        .filter_map(|read| Some((read, waiting.get_mut(&key(read))?.pop_front()?)))
        .collect()
}
