//! A model's calibration, and the result of fitting one.

use std::path::Path;

use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use serde_json::Value;

use crate::error::{Error, into_error};

/// A model's temperatures, and its yes/no floor: the least probability that the likelier side of a
/// yes/no answer is given.
#[derive(Clone, Debug)]
pub struct Calibration(pub(crate) fulmen_decision::Calibration);

/// The result of [`Model::fit`](crate::Model::fit).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// The model's calibration, with a new temperature wherever the rows justify one.
    pub calibration: Calibration,
    /// An object with `fits` and `findings`, as `fulmen calibrate --json` prints them. Each fit has
    /// a temperature, its confidence interval, and the verdict to keep or replace the current one.
    pub evidence: Value,
}

impl Calibration {
    /// Reads a file that [`save`](Self::save) or `fulmen calibrate --out` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        fulmen_decision::Calibration::open(path.as_ref())
            .map(Self)
            .map_err(into_error)
    }

    /// Writes the file atomically. An existing file is replaced only if it is a calibration too.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        check_writable(path, fulmen_decision::Calibration::FORMAT).map_err(into_error)?;
        self.0.save(path).map_err(into_error)
    }
}
