//! Prints a command's result to standard output, and its notices to standard error.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use fulmen_loader::ModelNotice;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::hints;

/// Whether standard output carries a file that the command writes, and so must carry nothing else.
static STANDARD_OUTPUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);
/// Whether a result has been printed as JSON, which no second document may follow.
static JSON_IS_PRINTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The JSON text of the result that this thread's command has shown as [`OutputFormat::Kept`].
    static KEPT_RESULT: Cell<Option<String>> = const { Cell::new(None) };
}

/// Leaves standard output to a file that the command writes there.
pub fn print_results_to_standard_error() {
    STANDARD_OUTPUT_IS_TAKEN.store(true, Ordering::Relaxed);
}

/// Whether a command prints its result as JSON for programs, or as text for people.
#[derive(Clone, Copy)]
pub enum OutputFormat {
    Json,
    Text,
    /// Nothing is printed. The library gets the JSON from [`take_kept_result`].
    Kept,
}

impl OutputFormat {
    /// Prints either `result` as JSON, or `text`.
    pub fn show(self, result: &impl Serialize, text: impl Display) -> Result<()> {
        match self {
            Self::Json => print_json(result),
            Self::Text => print(text),
            Self::Kept => {
                // As a `Value`, an `f32` would gain digits that `--json` does not print.
                KEPT_RESULT.set(Some(serde_json::to_string(result)?));
                Ok(())
            }
        }
    }

    /// Prints either the report's JSON, or its sections with blank lines between them.
    pub fn show_report(self, report: &CommandReport) -> Result<()> {
        self.show(&report.json, report.sections.join("\n\n"))
    }
}

/// A result that a command builds step by step, in both output formats.
pub struct CommandReport {
    /// The object that `--json` prints.
    pub json: Value,
    /// The paragraphs and tables of the text output.
    pub sections: Vec<String>,
}

impl CommandReport {
    /// Starts a report with the fields of the object `json`, and no text.
    pub fn new(json: Value) -> Self {
        Self {
            json,
            sections: Vec::new(),
        }
    }
}

/// Removes and returns the result that this thread's command has shown, if it got that far.
pub fn take_kept_result() -> Result<Option<Value>> {
    let text = KEPT_RESULT.take();
    Ok(text
        .as_deref()
        .map(serde_json::from_str::<Value>)
        .transpose()?)
}

pub fn print_json(result: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(result)?;
    JSON_IS_PRINTED.store(true, Ordering::Relaxed);
    print(text)
}

/// Prints a failure as JSON, unless the command has printed its result before it failed.
pub fn print_json_error(message: &str) {
    if !JSON_IS_PRINTED.load(Ordering::Relaxed) {
        // The message is on standard error too, so nothing is lost if this fails.
        _ = print_json(&json!({"error": {"message": message}}));
    }
}

/// Prints a line. A closed pipe, as in `fulmen ... | head`, is not an error.
pub fn print(text: impl Display) -> Result<()> {
    let outcome = if STANDARD_OUTPUT_IS_TAKEN.load(Ordering::Relaxed) {
        writeln!(std::io::stderr(), "{text}")
    } else {
        writeln!(std::io::stdout(), "{text}")
    };
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Tells the user about something that does not stop the command.
pub fn notice(text: impl Display) {
    tracing::warn!("{text}");
}

/// Prints each of `texts` as a notice.
pub fn notices(texts: impl IntoIterator<Item = impl Display>) {
    for text in texts {
        notice(text);
    }
}

/// Prints each of a model's notices, with the flags that concern it.
pub fn model_notices(typed_notices: &[ModelNotice]) {
    for model_notice in typed_notices {
        notice(hints::describe(model_notice));
    }
}

/// Formats rows as aligned columns. An empty `header` gives a table without a header line.
pub fn table(
    header: &[&str],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    const COLUMN_GAP: u16 = 2;

    let mut table = Table::new();
    table.load_preset(NOTHING);
    for row in rows {
        let cells: Vec<String> = row.into_iter().map(without_control_characters).collect();
        table.add_row(cells);
    }
    if !header.is_empty() {
        table.set_header(header);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
    table.trim_fmt()
}

/// Keeps a name from a user's file from sending escape sequences to the terminal.
fn without_control_characters(cell: String) -> String {
    cell.replace(|c: char| c.is_control() && c != '\n', " ")
}
