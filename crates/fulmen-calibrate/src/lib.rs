//! Temperature fits and metrics over stored reads.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod fit;
mod metrics;

pub use fit::{CalibrateError, Fit, calibrate};
pub use metrics::{Evaluation, Metrics, evaluate};
