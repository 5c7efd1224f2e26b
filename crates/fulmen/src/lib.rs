//! Decision models in a Rust program: open one, ask it typed questions about a record, and fit its temperatures.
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
//!
//! Requests, rows and calibration files are those of the `fulmen` command, whose manual describes them. Progress of
//! long work goes to standard error.

use std::path::Path;

use fulmen_calibrate::{FitOptions, calibrate, findings};
use fulmen_data::{Dataset, RowOptions};
use fulmen_decision::Request;
use fulmen_engine::{Decider, Devices, Overrides, Package};
use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use serde_json::{Value, json};

/// Why something could not be done. Its message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<dyn std::error::Error + Send + Sync>);

fn wrap(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error(cause.into())
}

/// A decision model with its contract and calibration. Threads may share it.
pub struct Model(Decider);

/// A model's temperatures and yes/no floor.
#[derive(Clone, Debug)]
pub struct Calibration(fulmen_decision::Calibration);

/// The result of [`Model::fit`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// The model's values, but for those that the rows give cause to change.
    pub calibration: Calibration,
    /// `fits` and `findings`, as `fulmen calibrate --json` prints them: each temperature, its interval and its verdict.
    pub evidence: Value,
}

impl Model {
    /// Opens a checkpoint, adapter or release folder, a GGUF file or a hub id, on the best device present.
    pub fn open(model: &str) -> Result<Self, Error> {
        let package = Package::open(model, &Overrides::default()).map_err(wrap)?;
        Devices::open(&[], None, false)
            .and_then(|devices| devices.load(package))
            .map(Self)
            .map_err(wrap)
    }

    /// What the command line would print about this model, such as that it is not calibrated.
    pub fn notices(&self) -> Vec<String> {
        self.0
            .package
            .notices_for_answers(self.0.calibration().is_some())
    }

    /// Answers the body of a `POST /v1/systemone` request with that route's response.
    ///
    /// The request is text because key order and the digits of long integers both reach the prompt.
    pub fn decide(&self, request: &str) -> Result<Value, Error> {
        Ok(json!(
            self.0
                .decide(Request::parse(request).map_err(wrap)?)
                .map_err(wrap)?
        ))
    }

    /// Reads a file of labelled rows, and fits a temperature for each question type. The model stays as it is.
    ///
    /// ```
    /// # let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    /// # let (folder, rows) = (format!("{root}/tests/fixtures/gemma4"), format!("{root}/calibration/sample/calibration.jsonl"));
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let file = scratch.path().join("calibration.json");
    /// let model = fulmen::Model::open(&folder)?;
    /// let fit = model.fit(rows)?;
    /// assert_eq!(fit.evidence["fits"][0]["type"], "choice");
    ///
    /// fit.calibration.save(&file)?;
    /// model.set_calibration(fulmen::Calibration::open(&file)?);
    /// assert!(model.notices().iter().all(|notice| !notice.contains("not calibrated")));
    /// # Ok::<(), fulmen::Error>(())
    /// ```
    pub fn fit(&self, rows: impl AsRef<Path>) -> Result<Fit, Error> {
        let data = Dataset::open(rows.as_ref(), &RowOptions::default()).map_err(wrap)?;
        let mut reads = self.0.read(&data).map_err(wrap)?;
        reads.header.calibration = self.0.calibration().as_deref().cloned();
        let (calibration, fits) = calibrate(&reads, FitOptions::default()).map_err(wrap)?;
        Ok(Fit {
            calibration: Calibration(calibration),
            evidence: json!({"fits": fits, "findings": findings(&reads)}),
        })
    }

    /// Gives later answers another calibration.
    pub fn set_calibration(&self, calibration: Calibration) {
        self.0.set_calibration(Some(calibration.0));
    }
}

impl Calibration {
    /// Reads a file that [`save`](Self::save) or `fulmen calibrate --out` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        fulmen_decision::Calibration::open(path.as_ref())
            .map(Self)
            .map_err(wrap)
    }

    /// Writes the file whole or not at all. It replaces nothing but another calibration.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        check_writable(path, fulmen_decision::Calibration::FORMAT)
            .and_then(|()| self.0.save(path))
            .map_err(wrap)
    }
}
