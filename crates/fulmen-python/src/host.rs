//! Gives the package the messages and the progress of the running call, and lets it stop that call.
//!
//! The package asks for them, so no thread of Rust ever waits for the GIL.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fulmen_data::host;
use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};

// The levels of Python's `logging`.
const PYTHON_INFO: u8 = 20;
const PYTHON_WARNING: u8 = 30;
const PYTHON_ERROR: u8 = 40;

/// A level of Python's `logging`, and a text.
type Message = (u8, String);

/// The messages that the package has not taken yet.
static MESSAGES: Mutex<Vec<Message>> = Mutex::new(Vec::new());

fn lock_messages() -> MutexGuard<'static, Vec<Message>> {
    MESSAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Adds each `tracing` event to [`MESSAGES`].
struct MessageCollector;

impl<S: Subscriber> Layer<S> for MessageCollector {
    fn on_event(&self, event: &Event<'_>, _context: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => PYTHON_ERROR,
            Level::WARN => PYTHON_WARNING,
            _ => PYTHON_INFO,
        };
        let mut text = EventText(String::new());
        event.record(&mut text);
        lock_messages().push((level, text.0));
    }
}

struct EventText(String);

impl Visit for EventText {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        if field.name() == "message" {
            self.0 = format!("{value:?}");
        }
    }
}

/// How far a running task has come.
#[pyclass(frozen, get_all, module = "fulmen._native")]
pub struct Task {
    id: u64,
    name: String,
    position: u64,
    total: Option<u64>,
    counts_bytes: bool,
    note: String,
}

pub fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(take_over_output, module)?)?;
    module.add_function(wrap_pyfunction!(begin_call, module)?)?;
    module.add_function(wrap_pyfunction!(request_stop, module)?)?;
    module.add_function(wrap_pyfunction!(take_messages, module)?)?;
    module.add_function(wrap_pyfunction!(running_tasks, module)?)
}

/// Keeps messages and progress for the package, instead of writing them to standard error.
#[pyfunction]
fn take_over_output() {
    let subscriber = tracing_subscriber::registry()
        .with(Targets::new().with_target("fulmen", Level::INFO))
        .with(MessageCollector);
    // This fails only if it has been done before.
    _ = tracing::subscriber::set_global_default(subscriber);
    host::take_over_progress();
}

/// Prepares for a long call, in which each name of `stand_ins` means its temporary file.
#[pyfunction]
fn begin_call(stand_ins: BTreeMap<PathBuf, PathBuf>) {
    host::set_stop_requested(false);
    host::set_stand_ins(stand_ins);
}

/// Makes the running call stop at its next step.
#[pyfunction]
fn request_stop() {
    host::set_stop_requested(true);
}

/// Removes and returns the messages so far.
#[pyfunction]
fn take_messages() -> Vec<Message> {
    std::mem::take(&mut *lock_messages())
}

/// The tasks that are running.
#[pyfunction]
fn running_tasks() -> Vec<Task> {
    let states = host::running_tasks().into_iter();
    states
        .map(|state| Task {
            id: state.id,
            name: state.name,
            position: state.position,
            total: state.total,
            counts_bytes: state.counts_bytes,
            note: state.note,
        })
        .collect()
}
