//! The settings of the functions that run a command's code.

use std::ffi::{OsStr, OsString};

/// A command's flags by their names, with underscores for hyphens. `fulmen COMMAND --help` lists
/// them. Nothing is checked until the settings are used.
///
/// ```
/// let settings = fulmen::Settings::new()
///     .with("data", "train.jsonl")
///     .with("learning_rate", "1e-4")
///     .with("skip_bad", "true");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub(crate) values: Vec<(String, OsString)>,
}

impl Settings {
    /// Returns settings that leave everything at its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a setting, with its value as it would be typed. A flag that takes no value is `true` or
    /// `false`. A setting with several values is added once for each.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.values.push((name.into(), value.as_ref().into()));
        self
    }
}
