//! Confidence intervals, verdicts and bands, on simulated reads whose true temperature is known.
//!
//! A read is one question's label logits with its gold (right) answer. A fit's verdict is to keep
//! the shipped temperature or to refit it. A band is a temperature for a range of option counts.

use fulmen_calibrate::{FitOptions, FitVerdict, TemperatureFit, calibrate};
use fulmen_data::{Gold, LogitScale, Read, Reads, ReadsHeader};
use fulmen_decision::{Calibration, QuestionType, softmax};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// The temperature that the simulated model ships with.
const SHIPPED_TEMPERATURE: f64 = 1.4;

/// The shape of a simulated dataset.
#[derive(Debug)]
struct Simulation {
    /// The reads of one group are paraphrases: they have nearly the same logits, and one random
    /// draw decides all their gold answers.
    groups: usize,
    reads_per_group: usize,
    /// Each group's number of options is drawn from these.
    option_counts: &'static [usize],
}

impl Simulation {
    /// Draws a dataset and fits it. `true_temperature` maps a question's number of options to the
    /// temperature at which its gold answer is sampled.
    fn fit(&self, seed: u64, true_temperature: impl Fn(usize) -> f64) -> TemperatureFit {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut reads = Vec::new();
        for group in 0..self.groups {
            let option_count = self.option_counts[rng.random_range(0..self.option_counts.len())];
            let group_logits: Vec<f64> = (0..option_count)
                .map(|_| rng.random_range(-3.5..3.5))
                .collect();
            let draw = rng.random::<f64>();
            for member in 0..self.reads_per_group {
                let logits: Vec<f64> = group_logits
                    .iter()
                    .map(|logit| logit + rng.random_range(-0.3..0.3))
                    .collect();
                let gold = sample_gold(&softmax(&logits, true_temperature(option_count)), draw);
                let options = (0..option_count).map(|option| option.to_string()).collect();
                let id = format!("{group}-{member}");
                let mut read =
                    Read::new(id, "q".into(), QuestionType::Choice, options, logits, gold);
                read.group = Some(group.to_string());
                reads.push(read);
            }
        }

        let mut shipped = Calibration::default();
        shipped.causal.choice = SHIPPED_TEMPERATURE;
        let header = ReadsHeader {
            calibration: Some(shipped),
            ..Default::default()
        };
        first_fit(&Reads::new(header, reads))
    }
}

/// Samples an option by inverting the cumulative distribution at `draw`, which is uniform in 0..1.
pub fn sample_gold(probabilities: &[f64], draw: f64) -> Gold {
    let option = (1..probabilities.len())
        .filter(|&end| probabilities[..end].iter().sum::<f64>() < draw)
        .count();
    Gold::hard(option)
}

fn first_fit(reads: &Reads) -> TemperatureFit {
    let (_, mut fits) = calibrate(reads, FitOptions::default()).unwrap();
    fits.remove(0)
}

fn covers_shipped_temperature(fit: &TemperatureFit) -> bool {
    (fit.interval[0]..=fit.interval[1]).contains(&SHIPPED_TEMPERATURE)
}

#[test]
fn the_interval_covers_the_true_temperature_and_the_verdict_keeps_it() {
    const DATASETS: u64 = 500;
    let simulations = [
        Simulation {
            groups: 200,
            reads_per_group: 1,
            option_counts: &[2, 3, 5],
        },
        Simulation {
            groups: 80,
            reads_per_group: 5,
            option_counts: &[2, 3, 5],
        },
        Simulation {
            groups: 100,
            reads_per_group: 1,
            option_counts: &[2],
        },
    ];
    for simulation in simulations {
        let fits: Vec<TemperatureFit> = (0..DATASETS)
            .map(|seed| simulation.fit(seed, |_| SHIPPED_TEMPERATURE))
            .collect();
        let fraction_where = |predicate: fn(&TemperatureFit) -> bool| {
            fits.iter().filter(|fit| predicate(fit)).count() as f64 / DATASETS as f64
        };
        let covered = fraction_where(covers_shipped_temperature);
        let kept = fraction_where(|fit| fit.verdict == FitVerdict::Keep);
        let banded = fraction_where(|fit| !fit.bands.is_empty());
        println!("{simulation:?}: covered {covered}, kept {kept}, banded {banded}");
        // The interval is a 95% interval. The bounds allow three standard errors over 500 datasets.
        assert!((0.92..=0.98).contains(&covered));
        assert!(kept >= 0.9);
        assert!(banded <= 0.05);
    }
}

/// With over 1,000 groups, the bootstrap resamples pools of several groups, and not single groups.
#[test]
fn the_interval_keeps_its_coverage_when_groups_are_pooled() {
    let simulation = Simulation {
        groups: 2500,
        reads_per_group: 2,
        option_counts: &[2],
    };
    let covered = (0..100)
        .map(|seed| simulation.fit(seed, |_| SHIPPED_TEMPERATURE))
        .filter(covers_shipped_temperature)
        .count();
    // About 95 of the 100 intervals should cover the true temperature.
    assert!((89..100).contains(&covered), "{covered}");
}

#[test]
fn a_wrong_shipped_temperature_is_refitted() {
    let simulation = Simulation {
        groups: 400,
        reads_per_group: 1,
        option_counts: &[4],
    };
    // The true temperature is 2.2, and the shipped one 1.4. One fit of the 20 may miss that.
    let refitted = (0..20)
        .map(|seed| simulation.fit(seed, |_| 2.2))
        .filter(|fit| fit.verdict == FitVerdict::Refit)
        .count();
    assert!(refitted >= 19, "{refitted}");
}

#[test]
fn a_temperature_that_depends_on_the_option_count_gives_bands() {
    let simulation = Simulation {
        groups: 1500,
        reads_per_group: 1,
        option_counts: &[2, 8],
    };
    let true_temperature = |option_count: usize| if option_count == 2 { 0.8 } else { 2.2 };
    let fit = simulation.fit(0, true_temperature);

    assert_eq!(fit.verdict, FitVerdict::Refit);
    let ranges: Vec<[usize; 2]> = fit.bands.iter().map(|band| band.options).collect();
    // These are the two of llama-server's fixed ranges that contain 2 and 8 options.
    assert_eq!(ranges, [[1, 2], [6, 10]]);
    for band in &fit.bands {
        let relative_error = (band.temperature / true_temperature(band.options[1]) - 1.0).abs();
        assert!(relative_error < 0.2, "{band:?}");
    }
}

/// Integer logits and probabilities of two digits make many unrelated reads equal by chance.
#[test]
fn rounded_probabilities_neither_bias_a_fit_nor_count_as_duplicates() {
    const OPTIONS: usize = 6;
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut reads = Vec::new();
    for row in 0..30_000 {
        let logits: Vec<f64> = (0..OPTIONS)
            .map(|_| f64::from(rng.random_range(-4_i32..=4)))
            .collect();
        let probabilities = softmax(&logits, 1.0);
        let gold = sample_gold(&probabilities, rng.random::<f64>());
        let rounded = probabilities
            .iter()
            .map(|probability| (probability * 100.0).round() / 100.0)
            .collect();
        let options = vec![String::new(); OPTIONS];
        let mut read = Read::new(
            row.to_string(),
            "q".into(),
            QuestionType::Choice,
            options,
            rounded,
            gold,
        );
        read.scale = LogitScale::Probabilities;
        reads.push(read);
    }

    let fit = first_fit(&Reads::new(ReadsHeader::default(), reads));
    assert!((fit.temperature - 1.0).abs() < 0.025, "{}", fit.temperature);
    // A duplicate would have joined the group of its original.
    assert_eq!(fit.groups, fit.count);
}
