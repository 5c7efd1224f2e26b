//! Use decision models from Rust: open a model, ask it typed questions about a record (any text or
//! JSON), and fit its temperatures. [`train`], [`calibrate`], [`evaluate`] and [`export`] run the
//! `fulmen` command's own code, with its flags as their [`Settings`].
//!
//! ```
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llama");
//! let model = fulmen::Model::open(folder)?;
//! let response = model.decide(
//!     r#"{
//!         "state": "Parcel is late.",
//!         "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}
//!     }"#,
//! )?;
//! let yes = response["answers"]["late"]["noul"].as_f64().unwrap();
//! assert!((0.0..=1.0).contains(&yes));
//! # Ok::<(), fulmen::Error>(())
//! ```
//!
//! `state` is the record, and `noul` is the type of a yes/no question. Requests, labelled rows and
//! calibration files have the same formats as in the `fulmen` command, whose manual describes them.
//! Long operations report their progress on standard error. Other messages, such as a GPU's memory
//! plan, are events of the `tracing` crate.

mod calibration;
#[doc(hidden)]
#[allow(
    rustdoc::bare_urls,
    reason = "the comments on flags are their help in a terminal"
)]
pub mod cli;
mod commands;
mod error;
mod model;
mod model_options;
mod settings;

pub use calibration::{Calibration, Fit};
pub use commands::{calibrate, evaluate, export, train};
pub use error::Error;
pub use model::Model;
pub use model_options::{Activations, ModelOptions};
pub use settings::Settings;
