//! The comparison of `fulmen eval --against`: two sets of reads, scored on the questions that they
//! share, with a paired bootstrap interval for each difference.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

use fulmen_data::{Read, Reads};
use fulmen_decision::{Calibration, QuestionType};
use indexmap::IndexMap;
use serde::Serialize;

use crate::bootstrap::Accumulate;
use crate::error::CalibrateError;
use crate::groups::{MIN_GROUPS, ReadGroups};
use crate::metrics::{LabelKind, MetricSums, Metrics, ScaledRead};

/// One metric for both sets of reads.
#[derive(Clone, Debug, Serialize)]
pub struct MetricDifference {
    /// The metric for the reads that are being evaluated.
    pub own: f64,
    /// The metric for the reads that they are compared against.
    pub other: f64,
    /// `own - other`.
    pub difference: f64,
    /// The 95% confidence interval of the difference.
    pub interval: [f64; 2],
    /// Whether the interval contains 0, or there are too few groups to tell.
    pub within_noise: bool,
    /// The side with the better score, unless the difference is within noise.
    pub better: Option<ComparedSide>,
}

/// One of two sets of reads that are compared.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ComparedSide {
    /// The reads that are being evaluated, which reports call A.
    Own,
    /// The reads that they are compared against, which reports call B.
    Other,
}

/// Which values of a metric are the good ones.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Goal {
    High,
    Low,
}

/// The differences between two sets of reads on the questions that they share.
#[derive(Clone, Debug, Serialize)]
pub struct PairedComparison {
    /// The other model's name.
    pub model: String,
    /// The number of shared questions.
    pub count: usize,
    /// The number of reads without a partner, as `[own, other]`.
    pub unpaired: [usize; 2],
    /// The number of pairs that share only their ids, and differ in the record or the question.
    pub reworded: usize,
    /// The fraction of the shared questions that both models answer alike.
    pub same_answers: f64,
    /// The differences over all shared questions, by the metric's name.
    pub overall: IndexMap<&'static str, MetricDifference>,
    /// The differences for each question type.
    pub by_type: BTreeMap<QuestionType, IndexMap<&'static str, MetricDifference>>,
}

impl PairedComparison {
    /// A sentence on the pairs whose two sides were not asked the same, if there are any.
    pub fn rewording_note(&self) -> Option<String> {
        (self.reworded > 0).then(|| {
            format!(
                "In {} of the pairs, the two sides had other options, wordings or records, which \
                 may explain a difference.",
                self.reworded
            )
        })
    }
}

/// The two reads of one shared question.
#[derive(Clone, Copy)]
struct ReadPair<'a> {
    own: &'a Read,
    other: &'a Read,
}

impl ReadPair<'_> {
    fn has_same_label(&self) -> bool {
        self.own.kind == self.other.kind && self.own.gold_key() == self.other.gold_key()
    }

    fn is_reworded(&self) -> bool {
        let own = self.own.fingerprint.as_ref();
        let fingerprints = own.zip(self.other.fingerprint.as_ref());
        fingerprints.is_some_and(|(own, other)| own != other)
    }

    fn has_same_answer(&self) -> bool {
        let own_answer = &self.own.options[self.own.predicted()];
        let other_answer = &self.other.options[self.other.predicted()];
        own_answer == other_answer
    }
}

/// Compares `own` with `other` on the questions that both have read.
pub fn compare_paired(own: &Reads, other: &Reads) -> Result<PairedComparison, CalibrateError> {
    let own_calibration = own.calibration();
    let other_calibration = other.calibration();
    let own_reads = Read::all_biased(&own.reads, &own_calibration);
    let other_reads = Read::all_biased(&other.reads, &other_calibration);
    let mut pairs = pair_reads(&own_reads, &other_reads);
    // A refused question has no probabilities to compare.
    pairs.retain(|pair| !pair.own.is_refused() && !pair.other.is_refused());
    if pairs.is_empty() {
        return Err(CalibrateError::NoSharedQuestions);
    }
    if let Some(pair) = pairs.iter().find(|pair| !pair.has_same_label()) {
        return Err(CalibrateError::ConflictingLabels {
            question: pair.own.question.clone(),
            row: pair.own.id.clone(),
        });
    }

    let mut by_type = BTreeMap::new();
    for kind in QuestionType::ALL {
        let pairs_of_type: Vec<ReadPair> = pairs
            .iter()
            .copied()
            .filter(|pair| pair.own.kind == kind)
            .collect();
        if !pairs_of_type.is_empty() {
            let differences =
                metric_differences(&pairs_of_type, &own_calibration, &other_calibration);
            by_type.insert(kind, differences);
        }
    }

    let count = pairs.len();
    let same_answers = pairs.iter().filter(|pair| pair.has_same_answer()).count();
    Ok(PairedComparison {
        model: other.header.model.clone(),
        count,
        unpaired: [own.reads.len() - count, other.reads.len() - count],
        reworded: pairs.iter().filter(|pair| pair.is_reworded()).count(),
        same_answers: same_answers as f64 / count as f64,
        overall: metric_differences(&pairs, &own_calibration, &other_calibration),
        by_type,
    })
}

/// Pairs reads by their row and question ids, or by fingerprint (a hash of the question and its
/// record) if the ids prove unreliable.
///
/// Ids that are only line numbers pair the wrong reads once a file has been sorted or cut.
fn pair_reads<'a>(own: &'a [Read], other: &'a [Read]) -> Vec<ReadPair<'a>> {
    let by_id = pair_by_key(own, other, |read| (&read.id, &read.question));
    let ids_are_reliable = !by_id.is_empty()
        && by_id
            .iter()
            .all(|pair| pair.own.fingerprint == pair.other.fingerprint);
    let all_have_fingerprints = own
        .iter()
        .chain(other)
        .all(|read| read.fingerprint.is_some());
    if all_have_fingerprints && !ids_are_reliable {
        let by_fingerprint = pair_by_key(own, other, |read| &read.fingerprint);
        if !by_fingerprint.is_empty() {
            return by_fingerprint;
        }
    }
    by_id
}

/// Pairs the reads that have equal keys. Several reads with one key are paired in their order.
fn pair_by_key<'a, K: Eq + Hash>(
    own: &'a [Read],
    other: &'a [Read],
    key: impl Fn(&'a Read) -> K,
) -> Vec<ReadPair<'a>> {
    let mut unpaired: HashMap<K, VecDeque<&Read>> = HashMap::new();
    for read in other {
        unpaired.entry(key(read)).or_default().push_back(read);
    }
    let mut pairs = Vec::new();
    for read in own {
        if let Some(partner) = unpaired.get_mut(&key(read)).and_then(VecDeque::pop_front) {
            pairs.push(ReadPair {
                own: read,
                other: partner,
            });
        }
    }
    pairs
}

/// The sums of both sides over the same questions, so that they are resampled together.
#[derive(Clone, Default)]
struct PairedSums {
    own: MetricSums,
    other: MetricSums,
}

impl Accumulate for PairedSums {
    fn accumulate(&mut self, addend: &Self) {
        self.own.accumulate(&addend.own);
        self.other.accumulate(&addend.other);
    }
}

struct PairedMetrics {
    own: Metrics,
    other: Metrics,
}

impl PairedSums {
    fn metrics(&self) -> PairedMetrics {
        PairedMetrics {
            own: self.own.metrics(),
            other: self.other.metrics(),
        }
    }
}

/// The difference in each metric, by the metric's name.
fn metric_differences(
    pairs: &[ReadPair],
    own_calibration: &Calibration,
    other_calibration: &Calibration,
) -> IndexMap<&'static str, MetricDifference> {
    let own_reads: Vec<&Read> = pairs.iter().map(|pair| pair.own).collect();
    let groups = ReadGroups::new(&own_reads);
    let cluster_sums = groups.sum_by_cluster(PairedSums::default(), |index, sums| {
        let own = ScaledRead::new(pairs[index].own, own_calibration);
        let other = ScaledRead::new(pairs[index].other, other_calibration);
        sums.own.add_answer(own, LabelKind::Hard);
        sums.other.add_answer(other, LabelKind::Hard);
    });
    let observed = cluster_sums.total().metrics();
    let bootstrap = cluster_sums.bootstrap(PairedSums::metrics);

    let difference_in = |goal: Goal, metric: fn(&Metrics) -> f64| {
        let own = metric(&observed.own);
        let other = metric(&observed.other);
        let [low, high] =
            bootstrap.interval(|replicate| metric(&replicate.own) - metric(&replicate.other));
        let within_noise = groups.count < MIN_GROUPS || (low..=high).contains(&0.0);
        let better = if (own > other) == (goal == Goal::High) {
            ComparedSide::Own
        } else {
            ComparedSide::Other
        };
        MetricDifference {
            own,
            other,
            difference: own - other,
            interval: [low, high],
            within_noise,
            better: (!within_noise).then_some(better),
        }
    };
    IndexMap::from([
        (
            "accuracy",
            difference_in(Goal::High, |metrics| metrics.accuracy),
        ),
        ("nll", difference_in(Goal::Low, |metrics| metrics.nll)),
        ("brier", difference_in(Goal::Low, |metrics| metrics.brier)),
        ("ece", difference_in(Goal::Low, |metrics| metrics.ece)),
    ])
}
