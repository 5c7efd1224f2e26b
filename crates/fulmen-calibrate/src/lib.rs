//! Temperature fits, scores, comparisons and reports over stored reads.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod against;
mod board;
mod boxes;
mod compare;
mod evaluation;
mod findings;
mod fit;
mod groups;
mod metrics;
mod policy;
pub mod report;

pub use against::{Against, Difference, against};
pub use board::Board;
pub use boxes::BoxScores;
pub use compare::{Reading, compare, mean_change};
pub use evaluation::{Evaluation, Order, evaluate};
pub use findings::{Finding, findings};
pub use fit::{BandFit, Fit, FitOptions, Subject, Verdict, calibrate};
pub use metrics::Metrics;
pub use policy::{Policy, PolicyRow, policies};

/// Why reads cannot be fitted or compared.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CalibrateError {
    #[error("no temperature could be fitted ({0})")]
    NothingFitted(String),
    #[error("the two sets of reads cannot be compared: {0}")]
    Unpaired(String),
}
