//! The flags and environment variables that set a profile, which holds a model's serving settings.
//!
//! There is `--profile`, and one flag for each entry of [`SETTINGS`]. The environment variables are
//! those of H2O's servers, where `SHIM_` stands for the shim, their HTTP front end. The flags are
//! generated from that table, so clap's traits are implemented by hand here.

use std::env;

use anyhow::{Result, anyhow};
use clap::{Arg, ArgMatches, Command};
use fulmen_decision::{AttentionMode, ProfileChoice, ProfileSetting, SETTINGS, SettingSource};

use crate::cli::output::notice;

const PROFILE_FLAG: &str = "profile";
/// `docs/serving.md` lists the settings of each named profile.
const PROFILE_HELP: &str = "A set of the settings below: two-way, decision-index (or balanced), \
                            decision-index-max, one-way, di, or a profile file";
const HELP_HEADING: &str = "Reading (a limit of 0 means no limit)";
/// The environment variable of the server's `--timeout`, which is not part of the profile.
pub const TIMEOUT_VARIABLE: &str = "SHIM_TIMEOUT";

/// The values of `--profile` and of the settings' flags.
#[derive(Clone, Default)]
pub struct ProfileArgs {
    profile_name: Option<String>,
    /// Each setting whose flag was given, with its value as it was typed.
    flags: Vec<(&'static ProfileSetting, String)>,
}

/// Returns the settings that get a flag here. `--context` is left out, because every command that
/// opens a model already has it.
fn settings_with_flags() -> impl Iterator<Item = &'static ProfileSetting> {
    SETTINGS.iter().filter(|setting| setting.key != "context")
}

fn flag_for(setting: &'static ProfileSetting) -> Arg {
    // Clap's own help lines have no final period.
    let summary = setting.help.trim_end_matches('.');
    let help = match setting.variable {
        Some(variable) => format!("{summary} [env: {variable}]"),
        None => summary.to_owned(),
    };
    // Clap needs a name that lives as long as the program.
    let long_name: &'static str = setting.key.replace('_', "-").leak();
    Arg::new(setting.key)
        .long(long_name)
        .value_name(setting.value_name)
        .help(help)
        .help_heading(HELP_HEADING)
        .allow_negative_numbers(true)
}

impl clap::Args for ProfileArgs {
    fn augment_args(command: Command) -> Command {
        let profile_flag = Arg::new(PROFILE_FLAG)
            .long(PROFILE_FLAG)
            .value_name("NAME")
            .help(PROFILE_HELP)
            .help_heading(HELP_HEADING);
        command
            .arg(profile_flag)
            .args(settings_with_flags().map(flag_for))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for ProfileArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Vec::new();
        for setting in settings_with_flags() {
            if let Some(value) = matches.get_one::<String>(setting.key) {
                flags.push((setting, value.clone()));
            }
        }
        Ok(Self {
            profile_name: matches.get_one(PROFILE_FLAG).cloned(),
            flags,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl ProfileArgs {
    /// Starts from the named profile, then applies the environment variables, and then the flags.
    pub fn resolve(&self) -> Result<ProfileChoice> {
        let mut profile = match &self.profile_name {
            Some(name) => ProfileChoice::named(name)?,
            None => ProfileChoice::default(),
        };
        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy().into_owned();
            let value = value.to_string_lossy().into_owned();
            // A blank variable counts as unset.
            if value.trim().is_empty() {
                continue;
            }
            let setting = SETTINGS
                .iter()
                .find(|setting| setting.variable == Some(name.as_str()));
            match setting {
                Some(setting) => set(&mut profile, setting, &value, SettingSource::Environment)?,
                None => self.warn_if_ignored(&name, &value),
            }
        }
        for (setting, value) in &self.flags {
            set(&mut profile, setting, value, SettingSource::Flag)?;
        }
        Ok(profile)
    }

    /// Prints a notice for an environment variable that H2O's servers read, but Fulmen ignores.
    fn warn_if_ignored(&self, name: &str, value: &str) {
        // `GPU_UTIL` is the share of the GPU's memory that H2O's vLLM may take.
        let has_no_equivalent =
            (name.starts_with("SHIM_") && name != TIMEOUT_VARIABLE) || name == "GPU_UTIL";
        // Other programs also use the names `PROFILE` and `READING`, so the value is checked too.
        // `di` is the name of one of H2O's profiles.
        if has_no_equivalent {
            notice(format!("{name} has no effect in Fulmen"));
        } else if name == "PROFILE" && value == "di" && self.profile_name.is_none() {
            notice(format!(
                "{name} has no effect in Fulmen; pass --profile {value}"
            ));
        } else if name == "READING" && value.ends_with("-way") {
            notice(format!(
                "{name} has no effect in Fulmen; pass --attention-mode {value}"
            ));
        }
    }
}

fn set(
    profile: &mut ProfileChoice,
    setting: &ProfileSetting,
    value: &str,
    source: SettingSource,
) -> Result<()> {
    profile
        .add_override(setting, value, source)
        .map_err(|reason| anyhow!(reason))
}

/// Sets the profile's setting `key` as if its flag had been given with `value`.
pub fn set_from_flag(profile: &mut ProfileChoice, key: &str, value: impl ToString) -> Result<()> {
    let setting = SETTINGS
        .iter()
        .find(|setting| setting.key == key)
        .expect("the key is one of the profile's settings");
    set(profile, setting, &value.to_string(), SettingSource::Flag)
}

/// The value of a flag is not the name of an attention mode.
#[derive(Debug, thiserror::Error)]
#[error("use one-way or two-way")]
pub struct AttentionModeFlagError;

/// Parses a flag's value: `one-way` is causal attention, and `two-way` is bidirectional attention.
pub fn parse_attention_mode(name: &str) -> Result<AttentionMode, AttentionModeFlagError> {
    AttentionMode::from_name(name).ok_or(AttentionModeFlagError)
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use fulmen_decision::ProfileKeys;

    use super::*;

    fn command() -> Command {
        ProfileArgs::augment_args(Command::new("serve"))
    }

    #[test]
    fn every_setting_but_the_context_has_a_flag_with_help() {
        let command = command();
        for setting in SETTINGS.iter().filter(|setting| setting.key != "context") {
            let long_name = setting.key.replace('_', "-");
            let flag = command
                .get_arguments()
                .find(|flag| flag.get_long() == Some(long_name.as_str()))
                .unwrap();
            let help = flag.get_help().unwrap().to_string();
            assert!(help.starts_with(char::is_alphabetic), "{long_name}: {help}");
        }
    }

    #[test]
    fn a_flag_wins_over_the_models_own_value() {
        let matches = command()
            .try_get_matches_from(["serve", "--max-images", "2"])
            .unwrap();
        let flags = ProfileArgs::from_arg_matches(&matches).unwrap();
        let mut model_keys = ProfileKeys::new();
        model_keys.insert("max_images".to_owned(), 1.into());

        let profile = flags.resolve().unwrap().resolve(&model_keys).unwrap();
        assert_eq!(profile.values.max_images, 2);
    }
}
