//! The hints for errors, notices and findings about files, rows, reads, requests and devices.
//!
//! A hint follows its message after a semicolon. It starts with "or" if the message already offers
//! a fix of its own.
//!
//! A finding is a warning about a set of reads. Items are a benchmark's questions with their right
//! answers, which its files of results lack.

use std::error::Error;

use fulmen_calibrate::Finding;
use fulmen_client::ClientError;
use fulmen_data::ReadsHeader;
use fulmen_data::{
    BadLines, DataError, DataNotice, ExpectedColumns, FileSyntaxError, MergeConflict,
    QuestionFileError, ReadError, Reads, ReadsFileError, RowError,
};
use fulmen_decision::{ContractError, RequestError, RequestSettingError, ServeConfigError};
use fulmen_formats::FormatError;
use fulmen_kernels::DeviceError;
use fulmen_train::TrainError;

/// The hint for `error` itself, whose causes are not looked at.
pub fn hint(error: &(dyn Error + 'static)) -> Option<String> {
    let text = hint_for_type(error, format_hint)
        .or_else(|| hint_for_type(error, data_hint))
        .or_else(|| hint_for_type(error, file_syntax_hint))
        .or_else(|| hint_for_type(error, question_file_hint))
        .or_else(|| hint_for_type(error, row_hint))
        .or_else(|| hint_for_type(error, reads_file_hint))
        .or_else(|| hint_for_type(error, read_hint))
        .or_else(|| hint_for_type(error, request_hint))
        .or_else(|| hint_for_type(error, contract_hint))
        .or_else(|| hint_for_type(error, serve_config_hint))
        .or_else(|| hint_for_type(error, device_hint))?;
    Some(text.to_owned())
}

/// Calls `hint_of` if `error` has the type that it takes.
fn hint_for_type<E: Error + 'static>(
    error: &(dyn Error + 'static),
    hint_of: fn(&E) -> Option<&'static str>,
) -> Option<&'static str> {
    hint_of(error.downcast_ref::<E>()?)
}

/// Returns the error inside an `#[error(transparent)]` variant, which `source()` skips.
pub fn transparent_cause<'a>(
    error: &'a (dyn Error + 'static),
) -> Option<&'a (dyn Error + 'static)> {
    if let Some(TrainError::WriteModel(cause)) = error.downcast_ref() {
        return Some(&**cause);
    }
    match error.downcast_ref::<ClientError>() {
        Some(ClientError::File(cause)) => Some(cause),
        Some(ClientError::Data(cause)) => Some(cause),
        _ => None,
    }
}

/// If `error` lists bad lines or notices, adds the hint of each to `message`, which quotes `error`.
pub fn add_hints_inside_lists(error: &(dyn Error + 'static), mut message: String) -> String {
    match error.downcast_ref::<DataError>() {
        Some(DataError::Lines(lines)) => add_line_hints(lines, &message),
        Some(
            DataError::NoLabelledRows { notices, .. }
            | DataError::NoRows { notices, .. }
            | DataError::NoLabelledReads { notices, .. },
        ) => {
            for notice in notices {
                message = message.replacen(&notice.to_string(), &describe_notice(notice), 1);
            }
            message
        }
        _ => message,
    }
}

/// Adds the hint of each bad line to `message`, which quotes the list of `lines`.
fn add_line_hints(lines: &BadLines, message: &str) -> String {
    let with_hints = lines.list(|cause| match hint(cause) {
        Some(hint) => format!("{cause}; {hint}"),
        None => cause.to_string(),
    });
    message.replacen(&lines.to_string(), &with_hints, 1)
}

/// The text of a notice about a data file, with its hints.
pub fn describe_notice(notice: &DataNotice) -> String {
    match notice {
        DataNotice::SkippedLines(lines) => add_line_hints(lines, &notice.to_string()),
        DataNotice::InferredQuestion { .. } | DataNotice::TrainedQuestion { .. } => {
            format!("{notice}; --questions names other questions")
        }
        DataNotice::ImplicitColumn { key, .. } => {
            format!("{notice}; if it is none, write `{key}: false` in a file of --questions")
        }
        DataNotice::IgnoredImageColumn { .. } => {
            format!("{notice}; if it holds some, name it under \"images\" in a file of --questions")
        }
        DataNotice::Text(text) => text.clone(),
    }
}

/// The result of [`fulmen_calibrate::findings`], with hints in the messages.
pub fn findings(reads: &Reads) -> Vec<Finding> {
    with_hints(fulmen_calibrate::findings(reads), &reads.header)
}

/// Adds hints to the messages of the `findings` about the reads with this `header`.
pub fn with_hints(mut findings: Vec<Finding>, header: &ReadsHeader) -> Vec<Finding> {
    // The list starts with one finding for each of the header's notes.
    for (finding, note) in findings.iter_mut().zip(&header.notes) {
        finding.message = describe_notice(note);
    }
    for finding in &mut findings {
        // `tempered` logits are still divided by a server's unknown temperatures.
        if finding.kind == "tempered" {
            finding.message += "; name them with --applied";
        }
    }
    findings
}

fn format_hint(error: &FormatError) -> Option<&'static str> {
    match error {
        FormatError::Occupied { .. } => Some("or pass --overwrite"),
        FormatError::Importance { .. } => Some("or pass --data instead"),
        FormatError::ForeignFile { .. } => Some("or choose another --out"),
        _ => None,
    }
}

fn data_hint(error: &DataError) -> Option<&'static str> {
    match error {
        DataError::Lines(lines) if lines.are_worth_skipping() => {
            Some("or pass --skip-bad to leave them out")
        }
        DataError::Unmergeable {
            conflict: MergeConflict::DifferentModels { .. },
            ..
        } => Some("or compare them with `eval --against`"),
        _ => None,
    }
}

fn file_syntax_hint(error: &FileSyntaxError) -> Option<&'static str> {
    match error {
        FileSyntaxError::NoHeader { expected, .. }
        | FileSyntaxError::MissingColumns { expected, .. }
        | FileSyntaxError::NoSheetWithHeader { expected, .. } => match expected {
            ExpectedColumns::TextAndLabel => Some("other tables need --questions"),
            ExpectedColumns::OwnQuestions => {
                Some("the model records no questions, so other tables need --questions")
            }
            ExpectedColumns::Record(_) => {
                Some("name other columns under \"state\" in a file of --questions")
            }
            ExpectedColumns::RequestIds => {
                Some("or name that column under \"id\" in a file of --questions")
            }
            _ => None,
        },
        FileSyntaxError::InvalidText { .. } => Some(
            "or name its encoding with --encoding, such as windows-1252 (in a recipe, \
             data.encoding)",
        ),
        FileSyntaxError::SeveralSheets { .. } => {
            Some("name one with --sheet (in a recipe, data.sheet)")
        }
        _ => None,
    }
}

fn question_file_hint(error: &QuestionFileError) -> Option<&'static str> {
    match error {
        QuestionFileError::QuestionPerRow => {
            Some("name the columns under \"state\" in a file of --questions")
        }
        QuestionFileError::UntrainedLabels { .. } => {
            Some("or name its question with --questions (in a recipe, data.questions)")
        }
        QuestionFileError::ClassOrMissing { .. } => {
            Some("name that file with --questions (in a recipe, data.questions)")
        }
        QuestionFileError::TooFewLabels { .. }
        | QuestionFileError::TooManyLabels { .. }
        | QuestionFileError::NestedLabel { .. }
        | QuestionFileError::SeveralTrainedQuestions { .. } => {
            Some("name the questions with --questions")
        }
        _ => None,
    }
}

fn row_hint(error: &RowError) -> Option<&'static str> {
    match error {
        RowError::IsModelOutput => Some("pass the file as --reads"),
        RowError::MissingQuestions => Some("or name their file with --questions"),
        RowError::Request(cause) => request_hint(cause),
        _ => None,
    }
}

fn reads_file_hint(error: &ReadsFileError) -> Option<&'static str> {
    match error {
        ReadsFileError::UnknownFormat => {
            Some("labelled rows go after --data, with --model or --endpoint")
        }
        ReadsFileError::NeedlessLabels => Some("leave out --labels and --data"),
        ReadsFileError::NeedlessApplied => {
            Some("leave out --applied, or name other shipped values with --calibration")
        }
        ReadsFileError::StatedTemperatures => Some("leave out --applied"),
        ReadsFileError::JournalOfAnotherRun => Some("or choose another --out"),
        ReadsFileError::JournalOfOtherActivations { is_fp8: true } => {
            Some("or resume it with --activations fp8")
        }
        ReadsFileError::JournalOfOtherActivations { is_fp8: false } => {
            Some("or resume it with --activations bf16")
        }
        ReadsFileError::ModelChanged { .. } => {
            Some("name one with --endpoint-model, and start again")
        }
        ReadsFileError::UnlabelledLog {
            has_label_files: false,
        } => Some(
            "pass --labels, with rows whose \"id\" is a request's id, and whose \"labels\" or \
             columns name its questions",
        ),
        ReadsFileError::UnlabelledLog {
            has_label_files: true,
        } => Some(
            "--labels must have rows whose \"id\" is a request's id, and whose \"labels\" or \
             columns name its questions",
        ),
        ReadsFileError::NoTimes => Some("leave out --since and --until"),
        ReadsFileError::ResultsWithoutItems => Some("name the items that were asked with --data"),
        _ => None,
    }
}

fn read_hint(error: &ReadError) -> Option<&'static str> {
    match error {
        ReadError::UnknownItem => Some("name every file of items after --data"),
        _ => None,
    }
}

fn request_hint(error: &RequestError) -> Option<&'static str> {
    match error {
        RequestError::TooLong { .. } => {
            Some("or serve with a larger --context or another --selector")
        }
        RequestError::NoRoomForRecord { .. } => Some("or serve with a larger --context"),
        RequestError::RecordTooLong { .. } => Some("or serve with another --selector"),
        RequestError::Setting(RequestSettingError::BoxesOff) => Some("serve it with --boxes on"),
        _ => None,
    }
}

fn contract_hint(error: &ContractError) -> Option<&'static str> {
    match error {
        ContractError::Label { .. } => Some("or pass --contract"),
        ContractError::NoLabels { .. } => Some("pass it with --contract"),
        _ => None,
    }
}

fn serve_config_hint(error: &ServeConfigError) -> Option<&'static str> {
    match error {
        ServeConfigError::UnsupportedPromptKey { .. } => Some("pass that with --contract"),
        _ => None,
    }
}

fn device_hint(error: &DeviceError) -> Option<&'static str> {
    match error {
        DeviceError::NotBuilt(_) | DeviceError::NotFound { .. } => Some("or pass --device cpu"),
        DeviceError::OutOfMemory => Some("or lower --context or --pass-tokens"),
        _ => None,
    }
}
