//! Writes the file of `fulmen eval --csv`, which has one line for each question's answer.
//!
//! In the header, `family` is the kind of task that a row names, `right` is the labelled option,
//! and `answer` is the model's. `probability` is that of the model's answer, and
//! `right_probability` that of the labelled option. `loss` is the answer's part of the NLL, which
//! is highest where the label is most likely wrong.

use std::io::{self, Write};

use csv::{QuoteStyle, WriterBuilder};
use fulmen_data::{Read, ReadStream, escape_formula};
use fulmen_decision::Calibration;

/// The name of the first column, which numbers the answers from 1. The name also marks the file as
/// Fulmen's, so that a later run may overwrite it.
pub const FORMAT_MARKER: &str = "fulmen_answers";

const HEADER: [&str; 11] = [
    FORMAT_MARKER,
    "id",
    "family",
    "question",
    "type",
    "right",
    "answer",
    "is_right",
    "probability",
    "right_probability",
    "loss",
];

/// Excel needs this at the start of a file to read it as UTF-8.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Writes the answers that `reads` give under the calibration in their header.
pub fn write(reads: &ReadStream, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(BYTE_ORDER_MARK.as_bytes())?;
    let mut writer = WriterBuilder::new()
        .quote_style(QuoteStyle::NonNumeric)
        .from_writer(out);
    writer.write_record(HEADER)?;
    let calibration = reads.header.applicable_calibration();
    for (index, read) in reads.reads("writing the answers").enumerate() {
        let read = read.map_err(io::Error::other)?;
        writer.write_record(answer_cells(
            index + 1,
            &read.biased(&calibration),
            &calibration,
        ))?;
    }
    writer.flush()
}

/// Returns the cells of the line for a biased read, in the order of [`HEADER`].
fn answer_cells(line_number: usize, read: &Read, calibration: &Calibration) -> [String; 11] {
    let log_probabilities = read.log_probabilities(read.temperature(calibration));
    let predicted = read.predicted();
    let right_log_probability = read.right_log_probability(&log_probabilities);
    let correct = if read.is_right() {
        predicted
    } else {
        read.gold
    };
    // The cells about the answer stay empty for a question that the server refused.
    let if_answered = |cell: String| {
        if read.is_refused() {
            String::new()
        } else {
            cell
        }
    };
    [
        line_number.to_string(),
        escape_formula(&read.id),
        escape_formula(read.family.as_deref().unwrap_or_default()),
        escape_formula(&read.question),
        escape_formula(read.kind.name()),
        escape_formula(&read.options[correct]),
        if_answered(escape_formula(&read.options[predicted])),
        u8::from(read.is_right()).to_string(),
        if_answered(round_to_six_decimals(log_probabilities[predicted].exp())),
        if_answered(round_to_six_decimals(right_log_probability.exp())),
        if_answered(round_to_six_decimals(right_log_probability.abs())),
    ]
}

fn round_to_six_decimals(number: f64) -> String {
    ((number * 1e6).round() / 1e6).to_string()
}
