//! The library's error.

use serde_json::Value;

use crate::cli::hints;

/// The error of every operation in this crate. Its message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<dyn std::error::Error + Send + Sync>);

/// A setting is unknown or missing, or its value is malformed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

/// A command has failed, possibly after it had its result.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct CommandFailure {
    message: String,
    result: Option<Value>,
}

pub(crate) fn into_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error(cause.into())
}

impl Error {
    pub(crate) fn misuse(message: String) -> Self {
        into_error(Misuse(message))
    }

    pub(crate) fn of_command(error: &anyhow::Error, result: Option<Value>) -> Self {
        let message = hints::describe(&**error);
        into_error(CommandFailure { message, result })
    }

    /// Whether a setting is unknown or missing, or has a malformed value. The command would then
    /// exit with code 2.
    pub fn is_misuse(&self) -> bool {
        self.0.is::<Misuse>()
    }

    /// The result of a command that finished its work and then failed a check, such as the manifest
    /// of an export that failed its gate.
    pub fn result(&self) -> Option<&Value> {
        self.0.downcast_ref::<CommandFailure>()?.result.as_ref()
    }

    /// The message as the command prints it, with any advice on its flags.
    pub fn with_hints(&self) -> String {
        hints::describe(&*self.0)
    }
}
