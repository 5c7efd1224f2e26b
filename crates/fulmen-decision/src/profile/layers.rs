//! Combines the layers that a setting can come from. Each layer overrides those before it: the
//! default, the model's files, a named profile, the environment, and the flags.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_formats::{FormatError, did_you_mean, text};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::bounds::SettingValueError;
use super::declare::ProfileSetting;
use super::settings::{Profile, SETTINGS};

/// Some of a [`Profile`]'s values, by key.
pub type ProfileKeys = Map<String, Value>;

struct BuiltInProfile {
    name: &'static str,
    /// A second name that selects the same profile.
    alias: Option<&'static str>,
    toml: &'static str,
}

const BUILT_IN: [BuiltInProfile; 5] = [
    BuiltInProfile {
        name: "one-way",
        alias: None,
        toml: include_str!("../../../../configs/profiles/one-way.toml"),
    },
    BuiltInProfile {
        name: "two-way",
        alias: None,
        toml: include_str!("../../../../configs/profiles/two-way.toml"),
    },
    BuiltInProfile {
        name: "decision-index",
        alias: Some("balanced"),
        toml: include_str!("../../../../configs/profiles/decision-index.toml"),
    },
    BuiltInProfile {
        name: "decision-index-max",
        alias: None,
        toml: include_str!("../../../../configs/profiles/decision-index-max.toml"),
    },
    BuiltInProfile {
        name: "di",
        alias: None,
        toml: include_str!("../../../../configs/profiles/di.toml"),
    },
];

/// These settings suit a profile to a machine and its use, so every profile lets them be changed.
const ALWAYS_OVERRIDABLE: [&str; 4] = ["context", "two_way_window", "max_images", "boxes"];

/// Why the serving settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ProfileError {
    #[error(
        "{name} is not a file or a built-in profile{}; those are {}",
        did_you_mean(.name, built_in_names()),
        built_in_names().join(", ")
    )]
    NotFound { name: String },
    #[error("{0}")]
    Unreadable(Box<FormatError>),
    #[error("profile {name}: {cause}")]
    NotToml {
        name: String,
        cause: Box<toml::de::Error>,
    },
    #[error("profile {name}: closed must be true or false")]
    ClosedNotBoolean { name: String },
    #[error("profile {name}: {cause}")]
    InvalidInProfile { name: String, cause: InvalidSetting },
    #[error("the model's serving settings have {0}")]
    InvalidInModel(InvalidSetting),
    /// `as_typed` is the flag or the environment variable, with its value.
    #[error("{as_typed}: {cause}")]
    InvalidOverride {
        as_typed: String,
        cause: InvalidSetting,
    },
    #[error(
        "profile {name} sets {key} itself ({fixed_value}), and {as_typed} would change it; leave \
         out one of them"
    )]
    Conflict {
        name: String,
        key: &'static str,
        fixed_value: String,
        as_typed: String,
    },
    /// The layers' values are valid one by one, but not together.
    #[error(transparent)]
    InvalidCombination(#[from] SettingValueError),
}

/// One key whose value is refused.
#[derive(Debug, thiserror::Error)]
#[error("{key}: {cause}")]
pub struct InvalidSetting {
    key: String,
    cause: SettingValueError,
}

/// The layer that a setting's value came from. Later variants override earlier ones.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum SettingSource {
    Default,
    Model,
    Profile,
    Environment,
    Flag,
}

/// A value from an environment variable or a flag.
#[derive(Clone, Debug)]
struct SettingOverride {
    key: &'static str,
    value: Value,
    source: SettingSource,
    /// The variable or the flag with its value, as the user wrote it.
    as_typed: String,
}

/// The named profile and the single settings that the user asked for, before the model is known.
#[derive(Clone, Debug, Default)]
pub struct ProfileChoice {
    name: Option<String>,
    /// The values that the named profile lists.
    keys: ProfileKeys,
    /// Whether the named profile is *closed*, which means that it also refuses changes to the
    /// settings that it does not list.
    is_closed: bool,
    /// The environment's values, and then the flags'.
    overrides: Vec<SettingOverride>,
}

/// The settings in force.
#[derive(Clone, Debug)]
pub struct ResolvedProfile {
    /// The name of the profile, if the user chose one.
    pub name: Option<String>,
    /// The value of every setting.
    pub values: Profile,
    /// Where each value came from, by its key.
    pub sources: IndexMap<&'static str, SettingSource>,
}

impl ProfileChoice {
    /// Opens the built-in profile of this name, or else the profile file at this path.
    pub fn named(name_or_path: &str) -> Result<Self, ProfileError> {
        for profile in &BUILT_IN {
            if profile.name == name_or_path || profile.alias == Some(name_or_path) {
                return Self::from_toml(profile.name.to_owned(), profile.toml);
            }
        }
        let name = name_or_path.to_owned();
        let path = Path::new(name_or_path);
        if !path.exists() {
            return Err(ProfileError::NotFound { name });
        }
        let source = text::read(path).map_err(|error| ProfileError::Unreadable(Box::new(error)))?;
        Self::from_toml(name, &source)
    }

    fn from_toml(name: String, source: &str) -> Result<Self, ProfileError> {
        let mut keys = match toml::from_str::<ProfileKeys>(source) {
            Ok(keys) => keys,
            Err(error) => {
                let cause = Box::new(error);
                return Err(ProfileError::NotToml { name, cause });
            }
        };
        let is_closed = match keys.shift_remove("closed") {
            None => false,
            Some(Value::Bool(is_closed)) => is_closed,
            Some(_) => return Err(ProfileError::ClosedNotBoolean { name }),
        };
        if let Err(cause) = check_each_setting(&keys) {
            return Err(ProfileError::InvalidInProfile { name, cause });
        }
        Ok(Self {
            name: Some(name),
            keys,
            is_closed,
            overrides: Vec::new(),
        })
    }

    /// The values that the named profile lists.
    pub fn keys(&self) -> &ProfileKeys {
        &self.keys
    }

    /// Adds a value from the environment or from a flag. `text` is the value as the user typed it.
    pub fn add_override(
        &mut self,
        setting: &ProfileSetting,
        text: &str,
        source: SettingSource,
    ) -> Result<(), ProfileError> {
        let as_typed = match (source, setting.variable) {
            (SettingSource::Environment, Some(variable)) => format!("{variable}={text}"),
            _ => format!("--{} {text}", setting.key.replace('_', "-")),
        };
        let value = number_or_string(text.trim());
        if let Err(cause) = check_setting(setting.key, &value) {
            return Err(ProfileError::InvalidOverride { as_typed, cause });
        }
        self.overrides.push(SettingOverride {
            key: setting.key,
            value,
            source,
            as_typed,
        });
        self.overrides.sort_by_key(|entry| entry.source);
        Ok(())
    }

    /// Lays this choice over the settings in the model's own files. Fails if an override would
    /// change a value that the named profile fixes.
    pub fn resolve(&self, model_keys: &ProfileKeys) -> Result<ResolvedProfile, ProfileError> {
        check_each_setting(model_keys).map_err(ProfileError::InvalidInModel)?;
        let mut keys = model_keys.clone();
        let mut source_by_key: BTreeMap<&str, SettingSource> = BTreeMap::new();
        for key in model_keys.keys() {
            source_by_key.insert(key.as_str(), SettingSource::Model);
        }
        for (key, value) in &self.keys {
            keys.insert(key.clone(), value.clone());
            source_by_key.insert(key.as_str(), SettingSource::Profile);
        }
        for entry in &self.overrides {
            let before = parse_profile(&keys)?;
            keys.insert(entry.key.to_owned(), entry.value.clone());
            self.check_conflict(entry, &before, &parse_profile(&keys)?)?;
            source_by_key.insert(entry.key, entry.source);
        }

        let mut sources = IndexMap::new();
        for setting in SETTINGS {
            let source = source_by_key.get(setting.key).copied();
            sources.insert(setting.key, source.unwrap_or(SettingSource::Default));
        }
        Ok(ResolvedProfile {
            name: self.name.clone(),
            values: parse_profile(&keys)?,
            sources,
        })
    }

    /// Fails if `entry`, which turned `before` into `after`, changed a value that the named profile
    /// fixes. Parsed profiles are compared, so another spelling of the same value is no conflict.
    fn check_conflict(
        &self,
        entry: &SettingOverride,
        before: &Profile,
        after: &Profile,
    ) -> Result<(), ProfileError> {
        let Some(name) = &self.name else {
            return Ok(());
        };
        let is_fixed = self.is_closed || self.keys.contains_key(entry.key);
        if !is_fixed || ALWAYS_OVERRIDABLE.contains(&entry.key) || before == after {
            return Ok(());
        }
        let fixed_values = json!(before);
        let fixed_value = match &fixed_values[entry.key] {
            Value::Null => "the model's own".to_owned(),
            value => value.to_string(),
        };
        Err(ProfileError::Conflict {
            name: name.clone(),
            key: entry.key,
            fixed_value,
            as_typed: entry.as_typed.clone(),
        })
    }
}

fn built_in_names() -> Vec<&'static str> {
    BUILT_IN.iter().map(|profile| profile.name).collect()
}

/// The JSON value that a flag's or a variable's text stands for.
fn number_or_string(text: &str) -> Value {
    if let Ok(integer) = text.parse::<u64>() {
        return Value::from(integer);
    }
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() => Value::from(number),
        _ => Value::from(text),
    }
}

/// The profile that has these values, and the defaults for the other keys.
fn parse_profile(keys: &ProfileKeys) -> Result<Profile, SettingValueError> {
    let profile: Profile = serde_json::from_value(Value::Object(keys.clone()))
        .map_err(SettingValueError::Unreadable)?;
    profile.validate()?;
    Ok(profile)
}

/// Checks one value in an otherwise default profile, so that any error is about this key.
fn check_setting(key: &str, value: &Value) -> Result<(), InvalidSetting> {
    let mut keys = ProfileKeys::new();
    keys.insert(key.to_owned(), value.clone());
    match parse_profile(&keys) {
        Ok(_) => Ok(()),
        Err(cause) => Err(InvalidSetting {
            key: key.to_owned(),
            cause,
        }),
    }
}

fn check_each_setting(keys: &ProfileKeys) -> Result<(), InvalidSetting> {
    for (key, value) in keys {
        check_setting(key, value)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_a_profile_is_a_setting() {
        let profile = json!(Profile::default());
        let profile_keys: Vec<&String> = profile.as_object().unwrap().keys().collect();
        let setting_keys: Vec<&str> = SETTINGS.iter().map(|setting| setting.key).collect();
        assert_eq!(profile_keys, setting_keys);
    }

    #[test]
    fn the_default_profile_is_valid() {
        Profile::default().validate().unwrap();
    }

    #[test]
    fn a_value_outside_its_bounds_is_refused() {
        let error = check_setting("orders_cutoff", &json!(1.5)).unwrap_err();
        assert_eq!(error.to_string(), "orders_cutoff: it must be from 0 to 1");
    }

    #[test]
    fn every_built_in_profile_opens_under_each_of_its_names() {
        for built_in in &BUILT_IN {
            for name in [Some(built_in.name), built_in.alias].into_iter().flatten() {
                let choice = ProfileChoice::named(name).unwrap();
                let profile = choice.resolve(&ProfileKeys::new()).unwrap();
                assert_eq!(profile.name.as_deref(), Some(built_in.name));
                assert_ne!(profile.values, Profile::default());
            }
        }
    }
}
