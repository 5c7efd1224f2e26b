//! The calibrations that a user can choose to serve: the fitted temperatures, the same with a
//! yes/no floor, or whatever scores best on the JevBench leaderboard.
//!
//! A *floor* raises the confidence of every yes/no answer to at least a fixed value.
//!
//! Each such choice is a *policy*. *The board* is the JevBench leaderboard, which scores a model on
//! two axes: Intelligence (accuracy beyond chance) and Calibration. JevBench counts every yes/no
//! answer between 0.2 and 0.8 as wrong, so a floor just over 0.8 raises Intelligence, at some cost
//! in Calibration.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use fulmen_data::{Read, Reads};
use fulmen_decision::{
    AttentionMode, BENCHMARK_NOUL_FLOOR, Calibration, QuestionType, TEMPERATURE_RANGE,
    first_maximum,
};
use fulmen_formats::did_you_mean;
use serde::{Deserialize, Serialize};

use crate::board::{BoardAxes, BoardEstimate, BoardSums, BoardTally};
use crate::bootstrap::Accumulate;
use crate::fit::{FitSubject, TemperatureFit};
use crate::groups::ReadGroups;
use crate::metrics::ScaledRead;

/// The grid search for the leaderboard multiplies and divides a temperature by at most this.
const MAX_FACTOR: f64 = 4.0;
/// The number of log-spaced grid points on either side of the calibrated temperature.
const GRID_STEPS: i32 = 8;

/// A way to choose the temperatures and the yes/no floor.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CalibrationPolicy {
    /// The values that the model came with. A user cannot select this policy.
    #[serde(skip_deserializing)]
    Shipped,
    /// The fitted temperatures, without a floor.
    Calibrated,
    /// The fitted temperatures, with the floor that JevBench rewards.
    Floor,
    /// The values with the highest mean of JevBench's Intelligence and Calibration.
    Board,
}

/// A name that is no [`CalibrationPolicy`].
#[derive(Debug, thiserror::Error)]
#[error(
    "unknown variant `{name}`{}, expected one of `calibrated`, `floor`, `board`",
    did_you_mean(name, ["calibrated", "floor", "board"])
)]
pub struct UnknownPolicy {
    name: String,
}

impl FromStr for CalibrationPolicy {
    type Err = UnknownPolicy;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        serde_json::from_value(name.into()).map_err(|_| UnknownPolicy { name: name.into() })
    }
}

impl fmt::Display for CalibrationPolicy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One row of the policy table.
#[derive(Clone, Debug, Serialize)]
pub struct PolicyRow {
    /// The policy that this row describes.
    pub policy: CalibrationPolicy,
    /// The estimated leaderboard scores under the policy.
    #[serde(flatten)]
    pub estimate: BoardEstimate,
    /// The temperatures and floors that the policy chooses.
    pub temperatures: Calibration,
}

impl PolicyRow {
    /// Scores `reads` under `calibration`. Returns `None` if no question has several options.
    fn new(policy: CalibrationPolicy, calibration: Calibration, reads: &[Read]) -> Option<Self> {
        // A row shows only the values, without the report of how they were fitted.
        let temperatures = Calibration {
            causal: calibration.causal,
            bidirectional: calibration.bidirectional,
            ..Default::default()
        };
        let mut tally = BoardTally::default();
        for read in reads {
            tally.add(&read.biased(&temperatures), &temperatures);
        }
        Some(Self {
            policy,
            estimate: tally.estimate()?,
            temperatures,
        })
    }
}

/// Scores every policy on `reads`. `calibrated` and `fits` are the results of
/// [`calibrate`](crate::calibrate) for the same reads.
pub(crate) fn policy_table(
    reads: &Reads,
    calibrated: &Calibration,
    fits: &[TemperatureFit],
) -> Vec<PolicyRow> {
    // The order is reversed to put the bidirectional mode first. If that has no values of its own,
    // it must copy the causal values before those are changed.
    let fitted_modes: BTreeSet<_> = fits.iter().map(|fit| fit.attention_mode).collect();
    let modes: Vec<AttentionMode> = fitted_modes.into_iter().rev().collect();

    let without_floor = with_floor(calibrated, &modes, 0.0);
    let floored = with_floor(calibrated, &modes, BENCHMARK_NOUL_FLOOR);
    let rows = [
        PolicyRow::new(
            CalibrationPolicy::Shipped,
            reads.calibration(),
            &reads.reads,
        ),
        PolicyRow::new(CalibrationPolicy::Calibrated, without_floor, &reads.reads),
        PolicyRow::new(CalibrationPolicy::Floor, floored, &reads.reads),
        board_row(&reads.reads, calibrated, fits, &modes),
    ];
    rows.into_iter().flatten().collect()
}

fn with_floor(calibration: &Calibration, modes: &[AttentionMode], floor: f64) -> Calibration {
    let mut calibration = calibration.clone();
    for &mode in modes {
        calibration.for_mode_mut(mode).noul_floor = floor;
    }
    calibration
}

/// The row of [`CalibrationPolicy::Board`], from a grid search for each question type.
fn board_row(
    reads: &[Read],
    calibrated: &Calibration,
    fits: &[TemperatureFit],
    modes: &[AttentionMode],
) -> Option<PolicyRow> {
    let mut tuned = with_floor(calibrated, modes, 0.0);
    let mut out_of_fold_axes = Vec::new();
    let biased_reads = Read::all_biased(reads, calibrated);
    for kind in QuestionType::ALL {
        let is_fitted = fits
            .iter()
            .any(|fit| fit.kind == FitSubject::Text(kind) && fit.succeeded());
        let reads_of_type: Vec<&Read> = biased_reads
            .iter()
            .filter(|read| read.kind == kind && read.options.len() > 1)
            .collect();
        let grid = search_grid(kind, is_fitted);
        let Some(search) = grid_search(kind, &reads_of_type, calibrated, &grid) else {
            continue;
        };
        for &mode in modes {
            let temperatures = tuned.for_mode_mut(mode);
            temperatures.change(kind, |temperature| scaled(temperature, search.best.factor));
            temperatures.noul_floor = temperatures.noul_floor.max(search.best.floor);
        }
        out_of_fold_axes.push(search.out_of_fold);
    }

    // The in-sample scores of the best of many grid points are optimistic, so the row reports the
    // cross-validated axes instead.
    let mut row = PolicyRow::new(CalibrationPolicy::Board, tuned, reads)?;
    let coverage = row.estimate.coverage;
    row.estimate = BoardEstimate::mean_of_types(&out_of_fold_axes, coverage)?;
    Some(row)
}

/// Multiplies a temperature by `factor`, within the allowed range.
fn scaled(temperature: f64, factor: f64) -> f64 {
    (temperature * factor).clamp(*TEMPERATURE_RANGE.start(), *TEMPERATURE_RANGE.end())
}

/// One setting that the grid search tries.
#[derive(Clone, Copy)]
struct GridPoint {
    /// The multiplier of the calibrated temperature.
    factor: f64,
    /// The yes/no floor, or 0 for none.
    floor: f64,
}

/// The settings to try for a question type. The smallest changes come first, so that they win
/// ties. A type whose temperature could not be fitted keeps that temperature.
fn search_grid(kind: QuestionType, is_fitted: bool) -> Vec<GridPoint> {
    let mut steps = vec![0];
    if is_fitted {
        steps.extend((1..=GRID_STEPS).flat_map(|step| [step, -step]));
    }
    let mut grid = Vec::new();
    for step in steps {
        let factor = MAX_FACTOR.powf(f64::from(step) / f64::from(GRID_STEPS));
        grid.push(GridPoint { factor, floor: 0.0 });
        if kind == QuestionType::Noul {
            grid.push(GridPoint {
                factor,
                floor: BENCHMARK_NOUL_FLOOR,
            });
        }
    }
    grid
}

struct GridSearchResult {
    /// The best grid point on all reads.
    best: GridPoint,
    /// The scores when each fold is served with the best grid point of the other folds.
    out_of_fold: BoardAxes,
}

/// Searches `grid` for the highest sum of the two axes. Returns `None` if there are no reads.
fn grid_search(
    kind: QuestionType,
    reads: &[&Read],
    calibrated: &Calibration,
    grid: &[GridPoint],
) -> Option<GridSearchResult> {
    let zero = vec![BoardSums::default(); grid.len()];
    let fold_sums = ReadGroups::new(reads).sum_by_fold(zero, |index, sums_by_point| {
        let read = reads[index];
        let calibrated_temperature = read.temperature(calibrated);
        // The own temperatures of images and of recurring questions are not searched.
        let own_values = read
            .asked()
            .own_values(calibrated.for_mode(read.attention_mode));
        let is_fixed = read.image || own_values.is_some();
        for (point, sums) in grid.iter().zip(sums_by_point.iter_mut()) {
            let factor = if is_fixed { 1.0 } else { point.factor };
            let temperature = scaled(calibrated_temperature, factor);
            let answer = ScaledRead { read, temperature };
            sums.add_answer(read, &answer.served_probabilities(point.floor));
        }
    });

    let mut out_of_fold = BoardSums::default();
    for fold in fold_sums.by_fold() {
        let chosen = best_grid_index(kind, &fold.training);
        out_of_fold.accumulate(&fold.held_out[chosen]);
    }
    Some(GridSearchResult {
        best: grid[best_grid_index(kind, &fold_sums.total())],
        out_of_fold: out_of_fold.axes(kind)?,
    })
}

/// The index of the grid point whose two axes have the highest sum.
fn best_grid_index(kind: QuestionType, sums_by_point: &[BoardSums]) -> usize {
    let objectives: Vec<f64> = sums_by_point
        .iter()
        .map(|sums| match sums.axes(kind) {
            Some(axes) => axes.intelligence + axes.calibration,
            None => 0.0,
        })
        .collect();
    first_maximum(&objectives)
}
