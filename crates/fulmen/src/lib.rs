//! Decision models in a Rust program: open one, and ask it typed questions about a record.
//!
//! ```
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llama");
//! let model = fulmen::Model::open(folder)?;
//! let response = model.decide(
//!     r#"{"state": "Parcel is late.", "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}}"#,
//! )?;
//! let yes = response["answers"]["late"]["noul"].as_f64().unwrap();
//! assert!((0.0..=1.0).contains(&yes));
//! # Ok::<(), fulmen::Error>(())
//! ```

use fulmen_decision::Request;
use fulmen_engine::{Decider, EngineError, Overrides, Package};
use fulmen_kernels::DeviceName;

/// Why a model could not be opened or a request answered. Its message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Cause);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum Cause {
    Engine(#[from] EngineError),
    Device(#[from] fulmen_kernels::DeviceError),
}

fn wrap(cause: impl Into<Cause>) -> Error {
    Error(cause.into())
}

/// A decision model with its contract and calibration. Threads may share it.
pub struct Model(Decider);

impl Model {
    /// Opens whatever `--model` takes, on the best device present.
    pub fn open(model: &str) -> Result<Self, Error> {
        let package = Package::open(model, &Overrides::default()).map_err(wrap)?;
        Ok(Self(Decider::new(package, &DeviceName::best().open().map_err(wrap)?)))
    }

    /// What the command line would print on opening this model, such as that it is not calibrated.
    pub fn notices(&self) -> Vec<String> {
        self.0.package.answering_notices()
    }

    /// Answers the body of a `POST /v1/systemone` request with that route's response.
    ///
    /// The request is text because key order and the digits of long integers both reach the prompt.
    pub fn decide(&self, request: &str) -> Result<serde_json::Value, Error> {
        let request = Request::parse(request).map_err(|error| wrap(EngineError::from(error)))?;
        Ok(serde_json::json!(self.0.decide(request).map_err(wrap)?))
    }
}
