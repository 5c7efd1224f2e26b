//! How often a recurring question gets biases, on simulated reads whose true biases are known.

use fulmen_calibrate::{FitOptions, calibrate_questions};
use fulmen_data::{Read, Reads};
use fulmen_decision::{Calibration, QuestionType, softmax};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::simulation::sample_gold;

/// Whether biases are taken on one simulated set. One draw decides the labels of a whole group.
fn takes_biases(seed: u64, groups: usize, reads_per_group: usize, true_biases: [f64; 3]) -> bool {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut reads = Vec::new();
    for group in 0..groups {
        let group_logits: [f64; 3] = std::array::from_fn(|_| rng.random_range(-3.0..3.0));
        let draw: f64 = rng.random();
        for member in 0..reads_per_group {
            let logits: [f64; 3] = group_logits.map(|logit| logit + rng.random_range(-0.3..0.3));
            let drifted: [f64; 3] = std::array::from_fn(|k| logits[k] + true_biases[k]);
            let mut read = Read::new(
                format!("{group}-{member}"),
                "team".into(),
                QuestionType::Choice,
                ["a", "b", "c"].map(String::from).into(),
                logits.into(),
                sample_gold(&softmax(&drifted, 1.0), draw),
            );
            read.group = Some(group.to_string());
            reads.push(read);
        }
    }
    let options = FitOptions {
        per_question: true,
        ..Default::default()
    };
    let mut calibration = Calibration::default();
    calibrate_questions(
        &Reads::new(Default::default(), reads),
        &mut calibration,
        options,
    );
    let own = calibration.causal.questions.first();
    own.is_some_and(|own| !own.biases.is_empty())
}

#[test]
fn without_drift_biases_are_taken_in_at_most_a_tenth_of_the_sets() {
    const SETS: usize = 500;
    for (groups, reads_per_group) in [(100, 1), (30, 4)] {
        let takes = |seed: &usize| takes_biases(*seed as u64, groups, reads_per_group, [0.0; 3]);
        let taken = (0..SETS).filter(takes).count();
        println!("{groups} groups of {reads_per_group}: biases in {taken} of {SETS}");
        assert!(taken <= SETS / 10, "{taken}");
    }
}

#[test]
fn with_drift_biases_are_taken() {
    assert!((0..20).all(|seed| takes_biases(seed, 300, 1, [1.5, 0.0, -1.5])));
}
