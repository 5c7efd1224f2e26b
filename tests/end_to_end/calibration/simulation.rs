//! Intervals, verdicts and bands on simulated reads of a known temperature.

use fulmen_calibrate::{Fit, FitOptions, Verdict, calibrate};
use fulmen_data::{Gold, Read, Reads, ReadsHeader};
use fulmen_decision::{Calibration, QuestionType, softmax};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const SETS: usize = 500;
const TRUE_TEMPERATURE: f64 = 1.4;

/// A group's reads are paraphrases: nearly the same logits, and one draw for all their answers.
fn fit_simulated(
    seed: usize,
    [groups, size]: [usize; 2],
    counts: &[usize],
    truth: impl Fn(usize) -> f64,
) -> Fit {
    let (mut random, mut reads) = (Xoshiro256PlusPlus::seed_from_u64(seed as u64), Vec::new());
    for group in 0..groups {
        let count = counts[random.random_range(0..counts.len())];
        let (shared, draw) = (
            Vec::from_iter((0..count).map(|_| random.random_range(-3.5..3.5))),
            random.random::<f64>(),
        );
        for member in 0..size {
            let logits = Vec::from_iter(
                shared
                    .iter()
                    .map(|logit| logit + random.random_range(-0.3..0.3)),
            );
            let shares = softmax(&logits, truth(count));
            let option = (1..count)
                .filter(|&end| shares[..end].iter().sum::<f64>() < draw)
                .count();
            let options = (0..count).map(|option| option.to_string()).collect();
            let read = Read::new(
                format!("{group}-{member}"),
                "q".into(),
                QuestionType::Choice,
                options,
                logits,
                Gold {
                    option,
                    target: None,
                },
            );
            reads.push(Read {
                group: Some(group.to_string()),
                ..read
            });
        }
    }
    let mut shipped = Calibration::default();
    shipped.causal.choice = TRUE_TEMPERATURE;
    let reads = Reads::new(
        ReadsHeader {
            calibration: Some(shipped),
            ..Default::default()
        },
        reads,
    );
    calibrate(&reads, FitOptions::default())
        .unwrap()
        .1
        .remove(0)
}

#[test]
fn the_interval_covers_the_true_temperature_and_the_verdict_keeps_it() {
    for (shape, counts) in [
        ([200, 1], &[2, 3, 5][..]),
        ([80, 5], &[2, 3, 5]),
        ([100, 1], &[2]),
    ] {
        let fits = Vec::from_iter(
            (0..SETS).map(|seed| fit_simulated(seed, shape, counts, |_| TRUE_TEMPERATURE)),
        );
        let share = |holds: fn(&Fit) -> bool| {
            fits.iter().filter(|fit| holds(fit)).count() as f64 / SETS as f64
        };
        let covered = share(|fit| (fit.interval[0]..=fit.interval[1]).contains(&TRUE_TEMPERATURE));
        let (kept, banded) = (
            share(|fit| fit.verdict == Verdict::Keep),
            share(|fit| !fit.bands.is_empty()),
        );
        println!(
            "{shape:?} groups and rows, {counts:?} options: covered {covered}, kept {kept}, banded {banded}"
        );
        assert!((0.92..=0.98).contains(&covered) && kept >= 0.9 && banded <= 0.05);
    }
}

#[test]
fn pooled_groups_keep_the_interval_honest() {
    let fits = (0..100).map(|seed| fit_simulated(seed, [2500, 2], &[2], |_| TRUE_TEMPERATURE));
    let covered = fits
        .filter(|fit| (fit.interval[0]..=fit.interval[1]).contains(&TRUE_TEMPERATURE))
        .count();
    assert!((89..100).contains(&covered), "{covered}");
}

#[test]
fn a_wrong_temperature_is_refitted_and_real_bands_are_found() {
    let fits = (0..20).map(|seed| fit_simulated(seed, [400, 1], &[4], |_| 2.2));
    assert!(fits.filter(|fit| fit.verdict == Verdict::Refit).count() >= 19);

    let truth = |count| if count == 2 { 0.8 } else { 2.2 };
    let fit = fit_simulated(0, [1500, 1], &[2, 8], truth);
    assert_eq!(
        (
            fit.verdict,
            Vec::from_iter(fit.bands.iter().map(|band| band.options))
        ),
        (Verdict::Refit, vec![[1, 2], [6, 10]])
    );
    assert!(
        fit.bands
            .iter()
            .all(|band| (band.temperature / truth(band.options[1]) - 1.0).abs() < 0.2),
        "{:?}",
        fit.bands
    );
}

#[test]
fn two_digits_and_coarse_logits_neither_bend_a_fit_nor_look_like_repeats() {
    let (mut random, mut reads) = (Xoshiro256PlusPlus::seed_from_u64(1), Vec::new());
    for row in 0..30_000 {
        let shares = softmax(
            &[(); 6].map(|()| f64::from(random.random_range(-4..=4))),
            1.0,
        );
        let draw = random.random::<f64>();
        let gold = Gold {
            option: (1..6)
                .filter(|&end| shares[..end].iter().sum::<f64>() < draw)
                .count(),
            target: None,
        };
        let rounded = shares
            .iter()
            .map(|share| (share * 100.0).round() / 100.0)
            .collect();
        let read = Read::new(
            row.to_string(),
            "q".into(),
            QuestionType::Choice,
            vec![String::new(); 6],
            rounded,
            gold,
        );
        reads.push(Read {
            scale: fulmen_data::Scale::Probabilities,
            ..read
        });
    }
    let fit = calibrate(
        &Reads::new(ReadsHeader::default(), reads),
        FitOptions::default(),
    )
    .unwrap()
    .1
    .remove(0);
    assert!(
        (fit.temperature - 1.0).abs() < 0.025 && fit.groups == fit.count,
        "{} {}",
        fit.temperature,
        fit.groups
    );
}
