//! What to serve: honest probabilities, the same with a yes/no floor, or whatever scores best on JevBench.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use fulmen_data::{Read, Reads};
use fulmen_decision::{
    Calibration, QuestionType, TEMPERATURE_RANGE, USUAL_NOUL_FLOOR, first_maximum,
};
use serde::{Deserialize, Serialize};

use crate::board::{self, Board};
use crate::groups::Groups;
use crate::metrics::probabilities;
use crate::{Fit, Subject};

/// Temperatures are tried from a quarter of the calibrated one to four times it, in this many steps each way.
const STEPS: i32 = 8;

/// A way to choose temperatures and the floor.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// What the model came with.
    #[serde(skip_deserializing)]
    Shipped,
    /// The fit, without a floor.
    Calibrated,
    /// The fit, with the floor that JevBench rewards.
    Floor,
    /// The highest mean of Intelligence and Calibration.
    Board,
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        fulmen_formats::text::from_value(&name.into())
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One line of the policy table.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct PolicyRow {
    pub policy: Policy,
    #[serde(flatten)]
    pub estimate: Board,
    pub temperatures: Calibration,
}

/// A multiple of the calibrated temperature, and a floor.
#[derive(Clone, Copy)]
struct Candidate {
    factor: f64,
    floor: f64,
}

/// The table, for the `fits` that gave the `calibrated` values.
pub fn policies(reads: &Reads, calibrated: &Calibration, fits: &[Fit]) -> Vec<PolicyRow> {
    // Two-way first: where it has no values of its own, it starts from the one-way ones as they were.
    let modes = Vec::from_iter(
        BTreeSet::from_iter(fits.iter().map(|fit| fit.attention_mode))
            .into_iter()
            .rev(),
    );
    let with_floor = |floor: f64| {
        let mut calibration = calibrated.clone();
        modes
            .iter()
            .for_each(|&mode| calibration.for_mode_mut(mode).noul_floor = floor);
        calibration
    };
    let (mut tuned, mut held_out) = (with_floor(0.0), Vec::new());
    for kind in QuestionType::ALL {
        let is_fitted = fits
            .iter()
            .any(|fit| fit.kind == Subject::Text(kind) && fit.kept.is_none());
        let own = Vec::from_iter(
            reads
                .reads
                .iter()
                .filter(|read| read.kind == kind && read.options.len() > 1),
        );
        let Some((best, axes)) = tune(kind, &own, calibrated, is_fitted) else {
            continue;
        };
        held_out.push(axes);
        for &mode in &modes {
            let temperatures = tuned.for_mode_mut(mode);
            temperatures.change(kind, |temperature| scaled(temperature, best.factor));
            temperatures.noul_floor = temperatures.noul_floor.max(best.floor);
        }
    }
    let rows = [
        (Policy::Shipped, reads.calibration()),
        (Policy::Calibrated, with_floor(0.0)),
        (Policy::Floor, with_floor(USUAL_NOUL_FLOOR)),
        (Policy::Board, tuned),
    ];
    let row = |(
        policy,
        Calibration {
            causal,
            bidirectional,
            ..
        },
    )| {
        let temperatures = Calibration {
            causal,
            bidirectional,
            ..Default::default()
        };
        let mut estimate = Board::estimate(&reads.reads, &temperatures)?;
        if policy == Policy::Board {
            estimate = Board::of_types(
                held_out.iter().copied(),
                estimate.coverage_at_5_percent_error,
            )?;
        }
        Some(PolicyRow {
            policy,
            estimate,
            temperatures,
        })
    };
    rows.into_iter().filter_map(row).collect()
}

fn scaled(temperature: f64, factor: f64) -> f64 {
    (temperature * factor).clamp(*TEMPERATURE_RANGE.start(), *TEMPERATURE_RANGE.end())
}

/// The best candidate, and the axes when each fold gets the best of the others. The best of many flatters itself.
fn tune(
    kind: QuestionType,
    reads: &[&Read],
    calibrated: &Calibration,
    is_fitted: bool,
) -> Option<(Candidate, [f64; 2])> {
    let steps = std::iter::once(0).chain(
        (1..=STEPS)
            .flat_map(|step| [step, -step])
            .filter(|_| is_fitted),
    );
    let floors = if kind == QuestionType::Noul {
        &[0.0, USUAL_NOUL_FLOOR][..]
    } else {
        &[0.0]
    };
    let candidates = Vec::from_iter(steps.flat_map(|step| {
        floors.iter().map(move |&floor| Candidate {
            factor: 4f64.powf(f64::from(step) / f64::from(STEPS)),
            floor,
        })
    }));
    let sums =
        Groups::of(reads.iter().copied()).fold_sums(candidates.len() * board::SUMS, |at, sums| {
            let (read, temperature) = (reads[at], reads[at].temperature(calibrated));
            for (Candidate { factor, floor }, sums) in
                candidates.iter().zip(sums.chunks_mut(board::SUMS))
            {
                board::add(
                    sums,
                    read,
                    &probabilities(
                        read,
                        scaled(temperature, if read.image { 1.0 } else { *factor }),
                        *floor,
                    ),
                );
            }
        });
    let best = |sums: &[f64]| {
        let merit = |sums| {
            board::axes(kind, sums).map_or(0.0, |[intelligence, calibration]| {
                intelligence + calibration
            })
        };
        first_maximum(&Vec::from_iter(sums.chunks(board::SUMS).map(merit)))
    };
    let mut held_out = [0.0; board::SUMS];
    for [own, others] in sums.by_fold() {
        held_out
            .iter_mut()
            .zip(&own[best(&others) * board::SUMS..])
            .for_each(|(sum, value)| *sum += value);
    }
    Some((
        candidates[best(&sums.total())],
        board::axes(kind, &held_out)?,
    ))
}
