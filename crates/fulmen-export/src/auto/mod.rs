//! `auto:SIZE`: a type for each group of matrices, chosen by its measured effect on the answers.
//!
//! Each group is quantized alone, to the two types nearest the budget's bits per weight, and the change in
//! probabilities is measured. Its other types are estimated from their squared error, and measured if they get
//! chosen. Independent errors add in squares, so the sum of squared changes is minimized. The result then has
//! to beat the largest standard mix that fits, on rows that took no part in the choice.

mod allocate;
mod groups;

use std::collections::BTreeMap;
use std::io;

use std::sync::Arc;

use fulmen_calibrate::{Reading, mean_change};
use fulmen_data::{Dataset, Read};
use fulmen_decision::{AttentionMode, Prompt};
use fulmen_engine::{EngineError, ImageEncoder, Package, Progress};
use fulmen_formats::manifest::{Candidate, GroupChoice, Search};
use fulmen_formats::{Encoding, Importance};
use fulmen_kernels::Ops;
use fulmen_models::{Assignment, Mix, Precision};

pub use groups::Sizes;

use crate::target::Budget;
use crate::{ExportError, Plan};
use allocate::{Choice, allocate};
use groups::Group;

/// Read for each type that is tried on each group.
const PROBE_QUESTIONS: usize = 80;
/// The first measures two types of each group, and the others the types that were chosen on an estimate.
const ROUNDS: usize = 3;
const FINAL_QUESTIONS: usize = 320;
/// Of each matrix, for the squared error of each type.
const SAMPLED_ROWS: usize = 32;

pub struct Outcome {
    pub assignment: Assignment,
    /// The standard mix whose `general.file_type` the file takes.
    pub nearest: Mix,
    pub report: Search,
}

/// Rows, and the source's reads of them.
struct Yardstick<'a> {
    package: &'a Package,
    importance: Option<&'a Importance>,
    ops: &'a Ops,
    encoder: Arc<ImageEncoder>,
    rows: Dataset,
    prompts: Vec<Vec<Prompt>>,
    reference: Vec<Read>,
}

impl<'a> Yardstick<'a> {
    fn new(
        package: &'a Package,
        importance: Option<&'a Importance>,
        ops: &'a Ops,
        rows: Dataset,
    ) -> Result<Self, ExportError> {
        let (prompts, progress) = (
            rows.prompts(&package.prompter)?,
            Progress::steps("reading the source", rows.question_count()),
        );
        let mut yardstick = Self {
            package,
            importance,
            ops,
            encoder: package.image_encoder(ops),
            rows,
            prompts,
            reference: Vec::new(),
        };
        yardstick.reference = yardstick.read(&Assignment::new(), &progress)?;
        Ok(yardstick)
    }

    fn read(&self, assignment: &Assignment, progress: &Progress) -> Result<Vec<Read>, EngineError> {
        let model = self.package.load_with(
            self.ops,
            &self.package.convert(assignment, self.importance, || ())?,
        );
        self.package
            .engine_of(model, self.encoder.clone())
            .read_rows(
                &self.rows.rows,
                &self.prompts,
                AttentionMode::Causal,
                progress,
            )
    }

    /// For each trial, the mean change in probability when its matrices are quantized.
    fn changes(&self, task: &str, trials: &[Assignment]) -> Result<Vec<f64>, EngineError> {
        let progress = Progress::steps(task, trials.len() * self.rows.question_count());
        let reference = Reading {
            reads: &self.reference,
            calibration: &self.package.calibration(),
        };
        trials
            .iter()
            .map(|trial| Ok(mean_change(reference, &self.read(trial, &progress)?)))
            .collect()
    }
}

/// What is known of one group's types.
struct Findings<'a> {
    group: &'a Group,
    squared_errors: Vec<f64>,
    /// The mean change in probability of each type that was tried.
    changes: BTreeMap<Encoding, f64>,
}

impl<'a> Findings<'a> {
    fn new(package: &Package, group: &'a Group) -> Result<Self, EngineError> {
        let error = |&encoding: &Encoding| {
            let matrices = group.assign(encoding).into_iter();
            matrices
                .map(|(name, storage)| {
                    package
                        .recode(&name, storage, None)
                        .squared_error(SAMPLED_ROWS)
                })
                .sum()
        };
        let errors = group.types.iter().map(error).collect::<io::Result<_>>();
        Ok(Self {
            group,
            squared_errors: errors.map_err(|error| EngineError::Weights(error.to_string()))?,
            changes: BTreeMap::new(),
        })
    }

    /// The size and the squared change of each type: measured, or else in proportion to its squared error.
    fn choices(&self) -> Vec<Choice> {
        let types = || self.group.types.iter().zip(&self.squared_errors);
        let measured = |encoding| self.changes.get(encoding).map(|change| change * change);
        let ratios = types()
            .filter(|(_, error)| **error > 0.0)
            .filter_map(|(encoding, error)| Some(measured(encoding)? / error));
        let sensitivity = ratios.clone().sum::<f64>() / ratios.count().max(1) as f64;
        let choice = |(encoding, error)| Choice {
            harm: measured(encoding).unwrap_or(sensitivity * error),
            bytes: self.group.bytes(*encoding),
        };
        types().map(choice).collect()
    }
}

pub fn search(
    plan: &Plan,
    budget: &Budget,
    importance: Option<&Importance>,
    ops: &Ops,
) -> Result<Outcome, ExportError> {
    let sizes = plan.sizes()?;
    let budget_bytes = sizes.check(budget)?;
    let rows = plan.rows.calibration.expect("the plan checked for rows");
    let [probe_rows, others] = rows.sample(PROBE_QUESTIONS);
    let [final_rows, _] = if others.rows.len() < probe_rows.rows.len() {
        rows
    } else {
        &others
    }
    .sample(FINAL_QUESTIONS);
    let yardstick = |rows| Yardstick::new(plan.package, importance, ops, rows);

    let (own, groups) = choose(
        &yardstick(probe_rows)?,
        &sizes.groups,
        budget_bytes - sizes.fixed,
    )?;
    let standard = sizes.largest_mix_within(budget_bytes);
    let rivals = standard.map(|mix| (Precision::Gguf(mix).to_string(), sizes.assign(mix)));
    let (names, mixes): (Vec<_>, Vec<_>) =
        [("auto".to_owned(), own)].into_iter().chain(rivals).unzip();
    let changes = yardstick(final_rows)?.changes("comparing the mixes", &mixes)?;
    let candidates = names.into_iter().zip(changes).zip(mixes);
    let mut ranked = Vec::from_iter(candidates.map(|((mix, mean_change), types)| {
        (
            Candidate {
                mix,
                bytes: sizes.file(&types),
                mean_change,
            },
            types,
        )
    }));
    ranked.sort_by(|(a, _), (b, _)| a.mean_change.total_cmp(&b.mean_change));
    let (candidates, mut mixes): (Vec<_>, Vec<_>) = ranked.into_iter().unzip();
    Ok(Outcome {
        assignment: mixes.swap_remove(0),
        nearest: standard.unwrap_or(Mix::IQ3_XXS),
        report: Search {
            budget_bytes,
            groups,
            candidates,
        },
    })
}

/// A type for each group, within `room` bytes in all.
fn choose(
    yardstick: &Yardstick,
    groups: &[Group],
    room: u64,
) -> Result<(Assignment, Vec<GroupChoice>), EngineError> {
    let mut findings = groups
        .iter()
        .map(|group| Findings::new(yardstick.package, group))
        .collect::<Result<Vec<_>, _>>()?;
    let share = room as f64 / groups.iter().map(Group::values).sum::<usize>() as f64;
    let nearest = groups.iter().enumerate().flat_map(|(at, group)| {
        group
            .types_around(share)
            .into_iter()
            .map(move |encoding| (at, encoding))
    });
    let mut wanted = Vec::from_iter(nearest);
    for round in 1..=ROUNDS {
        wanted.retain(|(at, encoding)| !findings[*at].changes.contains_key(encoding));
        let trials = Vec::from_iter(
            wanted
                .iter()
                .map(|&(at, encoding)| groups[at].assign(encoding)),
        );
        let changes = yardstick.changes(
            &format!("measuring groups, round {round} of {ROUNDS}"),
            &trials,
        )?;
        wanted
            .iter()
            .zip(changes)
            .for_each(|(&(at, encoding), change)| {
                _ = findings[at].changes.insert(encoding, change)
            });
        let chosen = allocate(
            &Vec::from_iter(findings.iter().map(Findings::choices)),
            room,
        );
        wanted = chosen
            .into_iter()
            .enumerate()
            .map(|(at, choice)| (at, groups[at].types[choice]))
            .collect();
    }
    let report = wanted.iter().map(|&(at, encoding)| GroupChoice {
        tensors: groups[at].name.clone(),
        encoding: encoding.to_string(),
        mean_change: findings[at]
            .changes
            .iter()
            .map(|(encoding, change)| (encoding.to_string(), *change))
            .collect(),
    });
    Ok((
        wanted
            .iter()
            .flat_map(|&(at, encoding)| groups[at].assign(encoding))
            .collect(),
        report.collect(),
    ))
}
