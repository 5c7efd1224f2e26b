//! Temperature fits, metrics and comparisons over stored reads.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod bootstrap;
mod compare;
mod fit;
mod metrics;

pub use compare::{Reading, compare, mean_change};
pub use fit::{CalibrateError, Fit, calibrate};
pub use metrics::{Evaluation, Metrics, evaluate};
