//! A loaded model.

use std::path::PathBuf;
use std::time::Instant;

use pyo3::prelude::*;

use crate::commands::{SettingPairs, to_settings};
use crate::failure::{from_error, without_gil};

/// The library's model. Requests and responses are JSON text.
#[pyclass(frozen, module = "fulmen._native")]
pub struct Model {
    inner: fulmen::Model,
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, name: &str, settings: SettingPairs) -> PyResult<Self> {
        let settings = to_settings(settings);
        let inner = without_gil(py, || {
            fulmen::Model::open_with_settings(name, &settings).map_err(from_error)
        })?;
        Ok(Self { inner })
    }

    fn notices(&self) -> Vec<String> {
        self.inner.notices()
    }

    fn decide(&self, py: Python<'_>, request: &str) -> PyResult<String> {
        without_gil(py, || {
            self.inner.decide_as_text(request).map_err(from_error)
        })
    }

    /// The seconds that the library alone takes for a request, which the benchmark subtracts.
    fn time_decide(&self, py: Python<'_>, request: &str) -> PyResult<f64> {
        without_gil(py, || {
            let started = Instant::now();
            self.inner.decide(request).map_err(from_error)?;
            Ok(started.elapsed().as_secs_f64())
        })
    }

    fn predict(
        &self,
        py: Python<'_>,
        rows: PathBuf,
        out: PathBuf,
        settings: SettingPairs,
    ) -> PyResult<usize> {
        let settings = to_settings(settings);
        without_gil(py, || {
            let outcome = self.inner.predict_with_settings(rows, out, &settings);
            outcome.map_err(from_error)
        })
    }
}
