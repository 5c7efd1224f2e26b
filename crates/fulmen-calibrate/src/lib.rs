//! Temperature scaling, thresholds, calibration metrics, model comparisons and HTML reports.
//!
//! Everything here works on *reads*. A read is the raw label logits of one labelled question,
//! before any temperature, so this crate needs no model and no tensors.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod automation;
mod board;
mod bootstrap;
mod boxes;
mod by_question;
mod choice;
mod compare;
mod compared_models;
mod duplicates;
mod error;
mod evaluation;
mod evaluator;
mod findings;
mod fit;
mod groups;
mod listed_model;
mod metrics;
mod paired;
mod policy;
mod questions;
pub mod report;
mod statistics;
mod values;

pub use automation::{InvalidAccuracy, PromiseCheck, TargetAccuracy, ThresholdTest};
pub use board::{BoardEstimate, Coverage};
pub use boxes::BoxScores;
pub use by_question::{OptionShare, QuestionScores};
pub use choice::CalibrationChoice;
pub use compare::{CalibratedReads, compare, compare_served, mean_change};
pub use compared_models::{ComparedFact, ComparedModels, NamedReads, distinct_names};
pub use error::CalibrateError;
pub use evaluation::{Evaluation, Mistake, OptionOrderEffect, evaluate};
pub use evaluator::Evaluator;
pub use findings::{Finding, ReadChecks, findings};
pub use fit::{BandFit, FitOptions, FitSubject, FitVerdict, TemperatureFit, calibrate};
pub use listed_model::ListedModel;
pub use metrics::Metrics;
pub use paired::{ComparedSide, MetricDifference, PairedComparison, compare_paired};
pub use policy::{CalibrationPolicy, PolicyRow, UnknownPolicy};
pub use questions::{HeldOutScores, QuestionEvidence, QuestionFit, calibrate_questions};
pub use values::{ChosenValue, ValueKind, ValueSetting, ValueVerdict};
