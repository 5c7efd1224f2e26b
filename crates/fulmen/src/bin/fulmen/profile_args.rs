//! `--profile`, a flag for each setting, and the variables of H2O's servers.

use std::env;

use anyhow::{Result, anyhow};
use clap::{Arg, ArgMatches, Command, Error};
use fulmen_decision::{AttentionMode, ProfileChoice, SETTINGS, Setting, Source};

use crate::output::notice;

const PROFILE: &str = "profile";
const HEADING: &str = "Reading (a limit of 0 is none)";
/// Read by `--timeout`.
pub const TIMEOUT_VARIABLE: &str = "SHIM_TIMEOUT";

#[derive(Clone, Default)]
pub struct ProfileArgs {
    name: Option<String>,
    flags: Vec<(&'static Setting, String)>,
}

/// `--context` is a flag of every command that opens a model.
fn with_flags() -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().filter(|setting| setting.key != "context")
}

impl clap::Args for ProfileArgs {
    fn augment_args(command: Command) -> Command {
        let help = "two-way, decision-index (or balanced), decision-index-max, one-way, di, or a profile file";
        let flags = with_flags().map(
            |Setting {
                 key,
                 variable,
                 value_name,
                 help,
             }| {
                let help = variable.map_or(help.to_string(), |variable| {
                    format!("{help} [env: {variable}]")
                });
                // Clap wants a name that lives as long as the program.
                Arg::new(key)
                    .long(&*key.replace('_', "-").leak())
                    .value_name(value_name)
                    .help(help)
                    .allow_negative_numbers(true)
            },
        );
        let profile = Arg::new(PROFILE)
            .long(PROFILE)
            .value_name("NAME")
            .help(help);
        command.args(
            [profile]
                .into_iter()
                .chain(flags)
                .map(|flag| flag.help_heading(HEADING)),
        )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for ProfileArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let flags = with_flags()
            .filter_map(|setting| Some((setting, matches.get_one::<String>(setting.key)?.clone())));
        Ok(Self {
            name: matches.get_one(PROFILE).cloned(),
            flags: flags.collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|fresh| *self = fresh)
    }
}

impl ProfileArgs {
    /// The named profile, with the environment and then the flags on top.
    pub fn choice(&self) -> Result<ProfileChoice> {
        let mut choice = self
            .name
            .as_deref()
            .map_or(Ok(ProfileChoice::default()), ProfileChoice::named)
            .map_err(|reason| anyhow!(reason))?;
        let variables = env::vars_os().map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().into_owned(),
            )
        });
        for (name, value) in variables.filter(|(_, value)| !value.trim().is_empty()) {
            match SETTINGS
                .iter()
                .find(|setting| setting.variable == Some(&name))
            {
                Some(setting) => choice
                    .give(setting, &value, Source::Environment)
                    .map_err(|reason| anyhow!(reason))?,
                None if (name.starts_with("SHIM_") && name != TIMEOUT_VARIABLE)
                    || name == "GPU_UTIL" =>
                {
                    notice(format!("{name} has no effect in Fulmen"))
                }
                None if (name == "PROFILE" && value == "di" && self.name.is_none())
                    || (name == "READING" && value.ends_with("-way")) =>
                {
                    let flag = if name == "PROFILE" {
                        "--profile"
                    } else {
                        "--attention-mode"
                    };
                    notice(format!(
                        "{name} has no effect in Fulmen; pass {flag} {value}"
                    ))
                }
                None => {}
            }
        }
        self.flags
            .iter()
            .try_for_each(|(setting, value)| choice.give(setting, value, Source::Flag))
            .map_err(|reason| anyhow!(reason))?;
        Ok(choice)
    }
}

/// Sets one key as its flag would.
pub fn give_flag(choice: &mut ProfileChoice, key: &str, value: impl ToString) -> Result<()> {
    let setting = SETTINGS
        .iter()
        .find(|setting| setting.key == key)
        .expect("a key of the profile");
    choice
        .give(setting, &value.to_string(), Source::Flag)
        .map_err(|reason| anyhow!(reason))
}

/// Parses a flag's value.
pub fn attention_mode(name: &str) -> Result<AttentionMode, &'static str> {
    AttentionMode::from_name(name).ok_or("use one-way or two-way")
}
