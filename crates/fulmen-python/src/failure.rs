//! Turns the library's errors and panics into Python's exceptions.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fulmen_data::host::Stopped;
use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyKeyboardInterrupt};
use pyo3::prelude::*;

create_exception!(
    _native,
    Failure,
    PyException,
    "Its arguments are the message, whether a setting was misused, and any result as JSON."
);

/// A failure that is no misuse, and has no result.
pub fn with_message(message: String) -> PyErr {
    Failure::new_err((message, false, None::<String>))
}

pub fn from_error(error: fulmen::Error) -> PyErr {
    let result = error.result().map(ToString::to_string);
    Failure::new_err((error.with_hints(), error.is_misuse(), result))
}

fn from_panic(payload: &(dyn Any + Send)) -> PyErr {
    if payload.is::<Stopped>() {
        return PyKeyboardInterrupt::new_err("stopped");
    }
    let cause = match payload.downcast_ref::<String>() {
        Some(text) => text.as_str(),
        None => payload.downcast_ref::<&str>().copied().unwrap_or_default(),
    };
    with_message(format!("Fulmen panicked, which is a bug: {cause}"))
}

/// Runs `work` with the GIL released. A panic becomes an exception that `except Exception` catches.
pub fn without_gil<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> PyResult<T> + Send,
) -> PyResult<T> {
    match py.detach(|| catch_unwind(AssertUnwindSafe(work))) {
        Ok(outcome) => outcome,
        Err(payload) => Err(from_panic(&*payload)),
    }
}
