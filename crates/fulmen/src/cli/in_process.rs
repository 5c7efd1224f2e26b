//! Runs a command for the library. Its [`Settings`] are parsed as its flags, and its result is
//! returned instead of printed.

use std::ffi::{OsStr, OsString};

use clap::{Arg, Args, Command};
use fulmen_formats::did_you_mean;
use serde_json::Value;

use crate::cli::commands::calibrate::CalibrateCommand;
use crate::cli::commands::eval::EvalCommand;
use crate::cli::commands::export::ExportCommand;
use crate::cli::commands::train::TrainCommand;
use crate::cli::describe_misuse;
use crate::cli::model_args::InferenceArgs;
use crate::cli::output::{OutputFormat, take_kept_result};
use crate::cli::row_args::RowArgs;
use crate::{Error, Settings};

/// The settings that one function of the library takes, which are the flags of a command.
pub struct KnownSettings(Command);

impl KnownSettings {
    fn from_flags<T: Args>() -> Self {
        Self(T::augment_args(Command::new("fulmen").no_binary_name(true)))
    }

    /// The settings of the library's function with this name. `open` and `predict` are those of a
    /// model.
    pub fn of_function(name: &str) -> Option<Self> {
        match name {
            "train" => Some(Self::from_flags::<TrainCommand>()),
            "calibrate" => Some(Self::from_flags::<CalibrateCommand>()),
            "evaluate" => Some(Self::from_flags::<EvalCommand>()),
            "export" => Some(Self::from_flags::<ExportCommand>()),
            "open" => Some(Self::from_flags::<InferenceArgs>()),
            "predict" => Some(Self::from_flags::<RowArgs>()),
            _ => None,
        }
    }

    /// The names of the settings. A hidden flag exists only to be refused, and is left out.
    pub fn names(&self) -> Vec<String> {
        let flags = self.0.get_arguments().filter(|flag| !flag.is_hide_set());
        flags.map(setting_name).collect()
    }

    /// Fails with a suggestion if there is no such setting.
    pub fn check_name(&self, name: &str) -> Result<(), Error> {
        self.flag(name).map(drop)
    }

    fn flag(&self, name: &str) -> Result<&Arg, Error> {
        let mut flags = self.0.get_arguments();
        flags
            .find(|flag| setting_name(flag) == name)
            .ok_or_else(|| {
                let suggestion = did_you_mean(name, self.names());
                Error::misuse(format!("there is no setting {name:?}{suggestion}"))
            })
    }

    /// Spells the settings as a command line, in which no value can be mistaken for a flag.
    fn command_line(&self, settings: &Settings) -> Result<Vec<OsString>, Error> {
        let mut arguments = Vec::new();
        let mut positional_values = Vec::new();
        for (name, value) in &settings.values {
            let flag = self.flag(name)?;
            let Some(long_name) = flag.get_long() else {
                positional_values.push(value.clone());
                continue;
            };
            let mut argument = OsString::from(format!("--{long_name}"));
            if flag.get_action().takes_values() {
                argument.push("=");
                argument.push(value);
                arguments.push(argument);
            } else if is_switched_on(name, value)? {
                arguments.push(argument);
            }
        }
        if !positional_values.is_empty() {
            arguments.push("--".into());
            arguments.extend(positional_values);
        }
        Ok(arguments)
    }
}

fn setting_name(flag: &Arg) -> String {
    let name = flag.get_long().unwrap_or(flag.get_id().as_str());
    name.replace('-', "_")
}

fn is_switched_on(name: &str, value: &OsStr) -> Result<bool, Error> {
    match value.to_str() {
        Some("true") => Ok(true),
        Some("false") => Ok(false),
        _ => Err(Error::misuse(format!(
            "the setting {name:?} is true or false, and not {value:?}"
        ))),
    }
}

/// Parses `settings` as the flags `T`.
pub(crate) fn parse<T: Args>(settings: &Settings) -> Result<T, Error> {
    let known = KnownSettings::from_flags::<T>();
    let arguments = known.command_line(settings)?;
    known
        .0
        .try_get_matches_from(arguments)
        .and_then(|matches| T::from_arg_matches(&matches))
        .map_err(|error| Error::misuse(describe_misuse(&error)))
}

/// Runs the command `T`, and returns what it prints under `--json`.
pub(crate) fn run<T: Args>(
    settings: &Settings,
    run_command: impl FnOnce(T, OutputFormat) -> anyhow::Result<()>,
) -> Result<Value, Error> {
    let outcome = run_command(parse(settings)?, OutputFormat::Kept);
    let result = take_kept_result().map_err(|error| Error::of_command(&error, None))?;
    match outcome {
        Ok(()) => Ok(result.unwrap_or_default()),
        Err(error) => Err(Error::of_command(&error, result)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command_line(values: &[(&str, &str)]) -> Result<Vec<OsString>, Error> {
        let mut settings = Settings::new();
        for (name, value) in values {
            settings = settings.with(name, value);
        }
        KnownSettings::from_flags::<TrainCommand>().command_line(&settings)
    }

    #[test]
    fn no_value_can_be_mistaken_for_a_flag() {
        let arguments = command_line(&[("recipe", "--help"), ("out", "--overwrite")]).unwrap();
        assert_eq!(arguments, ["--out=--overwrite", "--", "--help"]);
    }

    #[test]
    fn a_switch_is_given_only_if_it_is_true() {
        let values = [
            ("dry_run", "true"),
            ("overwrite", "false"),
            ("recompute", "false"),
        ];
        let arguments = command_line(&values).unwrap();
        assert_eq!(arguments, ["--dry-run", "--recompute=false"]);
        assert!(command_line(&[("dry_run", "no")]).unwrap_err().is_misuse());
    }

    #[test]
    fn a_mistyped_setting_gets_a_suggestion() {
        let error = command_line(&[("learning_rat", "1")]).unwrap_err();
        assert_eq!(
            error.to_string(),
            "there is no setting \"learning_rat\" (did you mean learning_rate?)"
        );
    }
}
