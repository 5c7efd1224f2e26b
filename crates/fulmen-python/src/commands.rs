//! The `fulmen` command, and the library's functions that run one of its subcommands.

use std::ffi::OsString;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fulmen::Settings;
use fulmen::cli::in_process::KnownSettings;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::failure::{from_error, without_gil};

/// Each setting's name and value. A setting with several values occurs once for each.
pub type SettingPairs = Vec<(String, OsString)>;

pub fn to_settings(pairs: SettingPairs) -> Settings {
    let mut settings = Settings::new();
    for (name, value) in pairs {
        settings = settings.with(&name, value);
    }
    settings
}

pub fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(run_command_line, module)?)?;
    module.add_function(wrap_pyfunction!(run_function, module)?)?;
    module.add_function(wrap_pyfunction!(setting_names, module)?)?;
    module.add_function(wrap_pyfunction!(check_setting_names, module)?)
}

/// Runs the `fulmen` command, and returns its exit code.
#[pyfunction]
#[pyo3(name = "main")]
fn run_command_line(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    /// The code with which a Rust program exits after a panic.
    const PANIC_EXIT_CODE: u8 = 101;

    py.detach(|| {
        let outcome = catch_unwind(AssertUnwindSafe(|| fulmen::cli::main(arguments)));
        // Rust flushes its own buffer at the end of a Rust program only.
        _ = std::io::stdout().flush();
        outcome.unwrap_or(PANIC_EXIT_CODE)
    })
}

/// Runs `train`, `calibrate`, `evaluate` or `export`, and returns the result as JSON.
#[pyfunction]
fn run_function(py: Python<'_>, function: &str, settings: SettingPairs) -> PyResult<String> {
    let settings = to_settings(settings);
    without_gil(py, || {
        let outcome = match function {
            "train" => fulmen::train(&settings),
            "calibrate" => fulmen::calibrate(&settings),
            "evaluate" => fulmen::evaluate(&settings),
            "export" => fulmen::export(&settings),
            _ => return Err(unknown_function(function)),
        };
        Ok(outcome.map_err(from_error)?.to_string())
    })
}

/// The names of the settings that a function takes.
#[pyfunction]
fn setting_names(function: &str) -> PyResult<Vec<String>> {
    Ok(known_settings(function)?.names())
}

/// Fails with a suggestion if one of the names is no setting of the function.
#[pyfunction]
fn check_setting_names(function: &str, names: Vec<String>) -> PyResult<()> {
    let known = known_settings(function)?;
    for name in names {
        known.check_name(&name).map_err(from_error)?;
    }
    Ok(())
}

fn known_settings(function: &str) -> PyResult<KnownSettings> {
    KnownSettings::of_function(function).ok_or_else(|| unknown_function(function))
}

fn unknown_function(function: &str) -> PyErr {
    PyValueError::new_err(format!("there is no function {function:?}"))
}
