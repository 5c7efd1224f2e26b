//! Results go to standard output, and notices to standard error.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use serde::Serialize;

/// Whether results are for programs or for people.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `result` as JSON, or else `text`.
    pub fn show(self, result: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json {
            print_json(result)
        } else {
            print(text)
        }
    }
}

pub fn print_json(result: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(result)?)
}

pub fn print(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn notice(text: impl Display) {
    fulmen_engine::log(format_args!("notice: {text}"));
}

/// Aligned columns, under a header unless that is empty.
pub fn table(
    header: &[&str],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let mut table = Table::new();
    // A name from a user's file must not steer the terminal.
    let printable = |cell: String| cell.replace(|c: char| c.is_control() && c != '\n', " ");
    table.load_preset(NOTHING).add_rows(
        rows.into_iter()
            .map(|row| Vec::from_iter(row.into_iter().map(printable))),
    );
    if !header.is_empty() {
        table.set_header(header);
    }
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
