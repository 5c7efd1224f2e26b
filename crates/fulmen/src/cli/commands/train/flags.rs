//! The training flags. There is one for each key of a recipe's `[train]` table.
//!
//! The flags are generated from [`TrainingSettings::descriptions`], so clap's traits are
//! implemented by hand here.

use clap::{Arg, ArgAction, ArgMatches, Command};
use fulmen_train::{SettingSyntax, TrainingMethod, TrainingSettingDescription, TrainingSettings};

use crate::cli::recipe_switch::RecipeSwitch;

/// The training settings that were given on the command line.
pub struct Flags {
    /// Each setting whose flag was given, with its values as they were typed.
    given: Vec<(TrainingSettingDescription, Vec<String>)>,
}

impl Flags {
    /// Returns the recipe's settings, with each flag that was given in place of the recipe's value.
    pub fn apply_to(self, recipe: TrainingSettings) -> TrainingSettings {
        let mut settings = recipe;
        for (setting, texts) in &self.given {
            for text in texts {
                (setting.set_from_text)(&mut settings, text)
                    .expect("the flag's value parser has accepted this text");
            }
        }
        self.clear_conflicting_recipe_keys(&mut settings);
        settings
    }

    /// Unsets the recipe's keys that cannot be combined with a flag that was given.
    fn clear_conflicting_recipe_keys(&self, settings: &mut TrainingSettings) {
        if self.is_given("method") && settings.method != TrainingMethod::Lora {
            if !self.is_given("rank") {
                settings.rank = None;
            }
            if !self.is_given("alpha") {
                settings.alpha = None;
            }
        }
        if self.is_given("batch") {
            settings.batch_tokens = None;
        }
        if self.is_given("batch_tokens") {
            settings.batch = None;
        }
    }

    fn is_given(&self, key: &str) -> bool {
        self.given.iter().any(|(setting, _)| setting.key == key)
    }
}

fn flag_for(setting: &TrainingSettingDescription) -> Arg {
    // Clap's own help lines have no final period.
    let summary = setting.help.trim_end_matches('.');
    let help = match &setting.default {
        Some(default) => format!("{summary} [default: {default}]"),
        None => summary.to_owned(),
    };
    // Clap needs a name that lives as long as the program.
    let long_name: &'static str = setting.key.replace('_', "-").leak();
    let mut flag = Arg::new(setting.key).long(long_name).help(help);
    if let Some(value_name) = setting.value_name {
        flag = flag.value_name(value_name);
    }
    if setting.key == "batch_tokens" {
        flag = flag.conflicts_with("batch");
    }

    // The text is tried on default settings, so that clap reports a malformed value.
    let set_from_text = setting.set_from_text;
    let check_text = move |text: &str| {
        set_from_text(&mut TrainingSettings::default(), text).map(|()| text.to_owned())
    };
    match setting.syntax {
        SettingSyntax::Single => flag.value_parser(check_text),
        SettingSyntax::Switch => flag.recipe_switch(),
        SettingSyntax::TrueOrFalse => flag.value_parser(["true", "false"]),
        SettingSyntax::Pairs => flag
            .action(ArgAction::Append)
            .value_delimiter(',')
            .value_parser(check_text),
    }
}

/// Returns the values of a setting's flag as they were typed, or `None` if it was not given.
fn given_texts(setting: &TrainingSettingDescription, matches: &ArgMatches) -> Option<Vec<String>> {
    if matches!(setting.syntax, SettingSyntax::Switch) {
        let is_on = matches.get_one::<bool>(setting.key)?;
        return Some(vec![is_on.to_string()]);
    }
    let texts = matches.get_many::<String>(setting.key)?;
    Some(texts.cloned().collect())
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command
            .next_help_heading("Training")
            .allow_negative_numbers(true)
            .args(TrainingSettings::descriptions().iter().map(flag_for))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for setting in TrainingSettings::descriptions() {
            if let Some(texts) = given_texts(&setting, matches) {
                given.push((setting, texts));
            }
        }
        Ok(Self { given })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use serde_json::json;

    use super::*;

    fn command() -> Command {
        Flags::augment_args(Command::new("train").no_binary_name(true))
    }

    /// The settings that result from a recipe's `[train]` table and a command line.
    fn layered(recipe: &str, flags: &[&str]) -> TrainingSettings {
        let matches = command().try_get_matches_from(flags).unwrap();
        let flags = Flags::from_arg_matches(&matches).unwrap();
        flags.apply_to(toml::from_str(recipe).unwrap())
    }

    fn help_of(long_name: &str) -> String {
        let command = command();
        let flag = command
            .get_arguments()
            .find(|flag| flag.get_long() == Some(long_name))
            .unwrap();
        flag.get_help().unwrap().to_string()
    }

    #[test]
    fn every_setting_has_a_flag_with_help() {
        for setting in TrainingSettings::descriptions() {
            let help = help_of(&setting.key.replace('_', "-"));
            assert!(help.starts_with(char::is_alphabetic), "{help}");
        }
    }

    #[test]
    fn the_help_shows_the_real_default() {
        let default = TrainingSettings::default().pass_tokens;
        assert!(help_of("pass-tokens").ends_with(&format!("[default: {default}]")));
    }

    #[test]
    fn a_flag_wins_over_the_recipe() {
        assert_eq!(layered("rank = 4", &["--rank", "8"]).rank, Some(8));
    }

    #[test]
    fn a_flag_that_gives_the_default_wins_over_the_recipe() {
        assert_eq!(layered("seed = 7", &["--seed", "0"]).seed, 0);
    }

    #[test]
    fn a_flag_can_turn_recomputation_off() {
        let settings = layered("recompute = true", &["--recompute", "false"]);
        assert_eq!(settings.recompute, Some(false));
    }

    #[test]
    fn a_switch_turns_its_setting_on() {
        assert!(layered("", &["--shuffle-options"]).shuffle_options);
    }

    #[test]
    fn a_switch_can_turn_the_recipes_setting_off() {
        let settings = layered("shuffle_options = true", &["--shuffle-options=false"]);
        assert!(!settings.shuffle_options);
    }

    #[test]
    fn the_recipe_stays_where_no_flag_is_given() {
        let settings = layered("shuffle_options = true\nclip = 2.0", &["--seed", "1"]);
        assert!(settings.shuffle_options);
        assert_eq!(settings.clip, 2.0);
    }

    #[test]
    fn weights_are_merged_with_the_recipes() {
        let settings = layered(
            "family_weights = { billing = 2.0, legal = 3.0 }",
            &["--family-weights", "legal=4,sales=5"],
        );
        assert_eq!(
            json!(settings.family_weights),
            json!({"billing": 2.0, "legal": 4.0, "sales": 5.0})
        );
    }

    #[test]
    fn another_method_clears_the_recipes_rank() {
        assert_eq!(layered("rank = 4", &["--method", "full"]).rank, None);
    }

    #[test]
    fn a_batch_in_tokens_clears_the_recipes_batch() {
        assert_eq!(layered("batch = 4", &["--batch-tokens", "512"]).batch, None);
    }

    #[test]
    fn a_malformed_value_is_a_usage_error() {
        let outcome = command().try_get_matches_from(["--rank", "many"]);
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), clap::error::ErrorKind::ValueValidation);
    }
}
