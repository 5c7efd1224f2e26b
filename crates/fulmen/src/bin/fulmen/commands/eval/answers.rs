//! Each question's answer as CSV.

use std::io::{self, Write};

use csv::{QuoteStyle, WriterBuilder};
use fulmen_data::Reads;
use fulmen_decision::first_maximum;

/// The name of the first column, which counts the lines. An earlier file of answers is known by it, and replaced.
pub const MARK: &str = "fulmen_answers";

/// A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text.
fn as_text(cell: &str) -> String {
    let is_formula =
        cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula {
        format!("'{cell}")
    } else {
        cell.into()
    }
}

pub fn write(reads: &Reads, out: &mut dyn Write) -> io::Result<()> {
    // Excel needs the byte-order mark to read UTF-8.
    out.write_all("\u{feff}".as_bytes())?;
    let (mut table, calibration) = (
        WriterBuilder::new()
            .quote_style(QuoteStyle::NonNumeric)
            .from_writer(out),
        reads.calibration(),
    );
    table.write_record([
        MARK,
        "id",
        "family",
        "question",
        "type",
        "right",
        "answer",
        "is_right",
        "probability",
        "right_probability",
    ])?;
    for (number, read) in (1u64..).zip(&reads.reads) {
        let logs = read.log_probabilities(read.temperature(&calibration));
        let (top, family) = (
            first_maximum(&logs),
            read.family.as_deref().unwrap_or_default(),
        );
        let names = [
            &read.id,
            family,
            &read.question,
            read.kind.name(),
            &read.options[read.gold],
            &read.options[top],
        ]
        .map(as_text);
        let numbers = [
            f64::from(top == read.gold),
            logs[top].exp(),
            logs[read.gold].exp(),
        ]
        .map(|number| ((number * 1e6).round() / 1e6).to_string());
        table.write_record([number.to_string()].iter().chain(&names).chain(&numbers))?;
    }
    table.flush()
}
