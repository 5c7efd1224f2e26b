//! Adds hints about command-line flags to errors and notices.
//!
//! The crates behind the `fulmen` library never name a flag, because a user of the library has no
//! flags to pass. Those crates' errors are typed, and the modules here say which flag mends which
//! error.

pub mod data;
pub mod model;

use std::error::Error;

/// The message for the user: the error and its causes, and then the first hint that any of them
/// has. An error that is about a flag itself gets a text that names the flag instead.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    if let Some(message) = model::in_terms_of_flags(error) {
        return message;
    }
    let chain = error_chain(error);

    let mut message = error.to_string();
    for &cause in &chain[1..] {
        // Most of Fulmen's errors quote their cause in their own message.
        let text = cause.to_string();
        if !message.contains(&text) {
            message = format!("{message}: {text}");
        }
    }
    for &cause in &chain {
        message = data::add_hints_inside_lists(cause, message);
    }

    for &cause in &chain {
        if let Some(hint) = model::hint(cause).or_else(|| data::hint(cause)) {
            return format!("{message}; {hint}");
        }
    }
    message
}

/// The error itself, and then its causes from the outermost to the innermost.
fn error_chain<'a>(error: &'a (dyn Error + 'static)) -> Vec<&'a (dyn Error + 'static)> {
    let mut chain = vec![error];
    let mut current = error;
    while let Some(cause) = data::transparent_cause(current).or(current.source()) {
        chain.push(cause);
        current = cause;
    }
    chain
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use fulmen_client::ClientError;
    use fulmen_data::{BadLines, DataError, ReadsFileError, RowError};
    use fulmen_formats::FormatError;
    use fulmen_train::TrainError;

    use super::*;

    #[test]
    fn a_cause_follows_a_context_that_does_not_quote_it() {
        let error = anyhow::anyhow!("the disk is full").context("cannot write");
        assert_eq!(describe(&*error), "cannot write: the disk is full");
    }

    #[test]
    fn a_quoted_cause_is_not_repeated_and_gives_its_hint() {
        let error = DataError::File(FormatError::invalid(
            Path::new("reads.jsonl"),
            ReadsFileError::NeedlessLabels,
        ));
        assert_eq!(
            describe(&error),
            "reads.jsonl: these reads have their labels; leave out --labels and --data"
        );
    }

    #[test]
    fn a_hint_is_found_behind_a_transparent_variant() {
        let error = ClientError::File(FormatError::Occupied { path: "out".into() });
        assert_eq!(
            describe(&error),
            "out already holds files; choose another folder; or pass --overwrite"
        );
    }

    #[test]
    fn each_bad_line_has_its_own_hint() {
        let results = [(2, Err::<(), _>(RowError::IsModelOutput))];
        let error = BadLines::collect_valid(Path::new("rows.jsonl"), results, None).unwrap_err();
        assert_eq!(
            describe(&TrainError::Data(error)),
            "rows.jsonl, line 2: this is a model's answer, and not a labelled row; pass the file \
             as --reads\nmend these lines; or pass --skip-bad to leave them out"
        );
    }
}
