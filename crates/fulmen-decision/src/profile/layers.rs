//! Where each setting comes from: the default, the model, a named profile, the environment or a flag.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_formats::text;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Profile;

/// Some of a [`Profile`]'s values, by key.
pub type ProfileKeys = Map<String, Value>;

const BUILT_IN: [(&[&str], &str); 5] = [
    (
        &["one-way"],
        include_str!("../../../../configs/profiles/one-way.toml"),
    ),
    (
        &["two-way"],
        include_str!("../../../../configs/profiles/two-way.toml"),
    ),
    (
        &["decision-index", "balanced"],
        include_str!("../../../../configs/profiles/decision-index.toml"),
    ),
    (
        &["decision-index-max"],
        include_str!("../../../../configs/profiles/decision-index-max.toml"),
    ),
    (
        &["di"],
        include_str!("../../../../configs/profiles/di.toml"),
    ),
];
/// These suit a profile to a machine and its use, so every profile lets them be changed.
const FREE: [&str; 4] = ["context", "two_way_window", "max_images", "boxes"];

/// A key of [`Profile`]. Its flag is the key with hyphens.
#[allow(missing_docs)]
pub struct Setting {
    pub key: &'static str,
    /// H2O's name for it.
    pub variable: Option<&'static str>,
    pub value_name: &'static str,
    pub help: &'static str,
}

const fn setting(
    key: &'static str,
    variable: &'static str,
    value_name: &'static str,
    help: &'static str,
) -> Setting {
    Setting {
        key,
        variable: if variable.is_empty() {
            None
        } else {
            Some(variable)
        },
        value_name,
        help,
    }
}

/// Every setting.
#[rustfmt::skip]
pub const SETTINGS: [Setting; 27] = [
    setting("attention_mode", "", "MODE", "one-way or two-way, for requests that name none"),
    setting("context", "MAX_LEN", "TOKENS", "The most tokens in a prompt"),
    setting("two_way_window", "TWO_WAY_WINDOW", "TOKENS", "A longer record is read one-way"),
    setting("max_total_tokens", "SHIM_AUTO_MAX_TOTAL_TOKENS", "TOKENS", "A request whose prompts add up to more is read one-way"),
    setting("selector", "SHIM_SELECTOR", "NAME", "What becomes of a long record: bm25, headtail, or none to refuse it"),
    setting("max_state_tokens", "SHIM_MAX_STATE_TOKENS", "TOKENS", "A record is long if it has more"),
    setting("orders", "SHIM_READOUT_ORDERS", "COUNT", "Read choices with their options reversed too: 1 never, 2 always, auto if unsure"),
    setting("orders_gate", "SHIM_READOUT_GATE", "NAME", "What unsure means for auto: cutoff or margin"),
    setting("orders_cutoff", "SHIM_READOUT_CUTOFF_CHOICE", "P", "Unsure: the top probability is under this"),
    setting("orders_margin", "SHIM_READOUT_MARGIN", "P", "Unsure: the top two probabilities are closer than this"),
    setting("reread_below", "SHIM_REREAD_BELOW", "P", "Read an answer again if its top probability is under this"),
    setting("reread_layout", "SHIM_REREAD_LAYOUT", "NAME", "header (the 31B's) or twice (the 4B's)"),
    setting("reread_combine", "SHIM_REREAD_COMBINE", "NAME", "avg, or weighted for two thirds of the first read"),
    setting("reread_max_tokens", "SHIM_REREAD_MAX_TOKENS", "TOKENS", "A longer request is not read again"),
    setting("temperature", "SHIM_TEMPERATURE", "T", "For every type, instead of the calibration's"),
    setting("temperature_choice", "SHIM_TEMPERATURE_CHOICE", "T", "For choice questions"),
    setting("temperature_noul", "SHIM_TEMPERATURE_NOUL", "T", "For yes/no questions"),
    setting("temperature_score", "SHIM_TEMPERATURE_SCORE", "T", "For score questions"),
    setting("noul_floor", "SHIM_NOUL_FLOOR", "P", "The least sureness that a yes/no answer reports; 0 is off"),
    setting("max_images", "MAX_IMAGES", "COUNT", "The most images in a request; 0 is text only"),
    setting("image_tokens", "", "TOKENS", "The most tokens for one image; 0 is the model's own"),
    setting("max_pixels", "", "PIXELS", "The same as an area"),
    setting("image_temperature", "SHIM_IMAGE_TEMPERATURE", "T", "For every question of a request with an image"),
    setting("image_orders", "SHIM_IMAGE_ORDERS", "COUNT", "As --orders, for requests with an image"),
    setting("image_reread_tokens", "SHIM_IMAGE_REREAD_BUDGET", "TOKENS", "Read an unsure choice or score again with images this large; 0 is off"),
    setting("image_reread_below", "SHIM_IMAGE_REREAD_BELOW", "P", "Unsure: the top probability is under this"),
    setting("boxes", "LIGHTNING_BOX_ENABLED", "on|off", "Whether box questions are answered"),
];

/// Where a setting's value came from. Later ones win.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Source {
    Default,
    Model,
    Profile,
    Environment,
    Flag,
}

#[derive(Clone, Debug)]
struct Given {
    key: &'static str,
    value: Value,
    source: Source,
    /// As the user wrote it.
    spelling: String,
}

/// What the user asked for, before the model is known.
#[derive(Clone, Debug, Default)]
pub struct ProfileChoice {
    name: Option<String>,
    keys: ProfileKeys,
    /// Whether the profile also fixes the settings that it does not list.
    is_closed: bool,
    given: Vec<Given>,
}

/// The settings in force.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Resolved {
    pub name: Option<String>,
    pub values: Profile,
    pub sources: IndexMap<&'static str, Source>,
}

fn to_profile(keys: &ProfileKeys) -> Result<Profile, String> {
    let profile: Profile = text::from_value(&json!(keys))?;
    profile.validate().map(|()| profile)
}

/// Checks one value at a time, so that the error can name it.
fn check(keys: &ProfileKeys) -> Result<(), String> {
    keys.iter().try_for_each(|(key, value)| {
        let alone = to_profile(&ProfileKeys::from_iter([(key.clone(), value.clone())]));
        alone
            .map(drop)
            .map_err(|reason| format!("{key}: {}", reason.trim_start_matches(&format!("{key}: "))))
    })
}

impl ProfileChoice {
    /// A built-in profile, or a file.
    pub fn named(name: &str) -> Result<Self, String> {
        let (name, source) = match BUILT_IN.iter().find(|(names, _)| names.contains(&name)) {
            Some((names, source)) => (names[0], (*source).to_owned()),
            None if Path::new(name).exists() => (
                name,
                text::read(Path::new(name)).map_err(|error| error.to_string())?,
            ),
            None => {
                let known = BUILT_IN.map(|(names, _)| names[0]);
                let (meant, known) = (fulmen_formats::did_you_mean(name, known), known.join(", "));
                return Err(format!(
                    "{name} is not a file or a built-in profile{meant}; those are {known}"
                ));
            }
        };
        let invalid = |reason: String| format!("profile {name}: {reason}");
        let mut keys: ProfileKeys =
            toml::from_str(&source).map_err(|error| invalid(error.to_string()))?;
        let is_closed = keys
            .shift_remove("closed")
            .map_or(Some(false), |closed| closed.as_bool());
        let is_closed = is_closed.ok_or_else(|| invalid("closed must be true or false".into()))?;
        check(&keys).map_err(invalid)?;
        Ok(Self {
            name: Some(name.into()),
            keys,
            is_closed,
            given: Vec::new(),
        })
    }

    /// The values that the named profile lists.
    pub fn keys(&self) -> &ProfileKeys {
        &self.keys
    }

    /// Adds a value from the environment or from a flag.
    pub fn give(&mut self, setting: &Setting, text: &str, source: Source) -> Result<(), String> {
        let spelling = match setting.variable.filter(|_| source == Source::Environment) {
            Some(variable) => format!("{variable}={text}"),
            None => format!("--{} {text}", setting.key.replace('_', "-")),
        };
        let text = text.trim();
        let number = text.parse::<u64>().map(Value::from).ok();
        let number = number.or_else(|| {
            text.parse::<f64>()
                .ok()
                .filter(|real| real.is_finite())
                .map(Value::from)
        });
        let value = number.unwrap_or(text.into());
        check(&ProfileKeys::from_iter([(
            setting.key.into(),
            value.clone(),
        )]))
        .map_err(|reason| format!("{spelling}: {reason}"))?;
        self.given.push(Given {
            key: setting.key,
            value,
            source,
            spelling,
        });
        self.given.sort_by_key(|given| given.source);
        Ok(())
    }

    /// Lays the choice over what the model's own files say. Fails if a value conflicts with the named profile.
    pub fn resolve(&self, model: &ProfileKeys) -> Result<Resolved, String> {
        check(model).map_err(|reason| format!("the model's serving settings have {reason}"))?;
        let mut sources: BTreeMap<&str, Source> = model
            .keys()
            .map(|key| (key.as_str(), Source::Model))
            .collect();
        sources.extend(self.keys.keys().map(|key| (key.as_str(), Source::Profile)));
        let mut keys = model.clone();
        keys.extend(self.keys.clone());
        for Given {
            key,
            value,
            source,
            spelling,
        } in &self.given
        {
            let before = to_profile(&keys)?;
            keys.insert((*key).into(), value.clone());
            let is_fixed = (self.is_closed || self.keys.contains_key(*key)) && !FREE.contains(key);
            if let Some(name) = self
                .name
                .as_ref()
                .filter(|_| is_fixed && to_profile(&keys).as_ref() != Ok(&before))
            {
                let own = Some(json!(before)[key].take()).filter(|own| !own.is_null());
                let own = own.map_or("the model's own".into(), |own| own.to_string());
                return Err(format!(
                    "profile {name} sets {key} itself ({own}), and {spelling} would change it; leave out one of them"
                ));
            }
            sources.insert(key, *source);
        }
        let sources = SETTINGS.iter().map(|setting| {
            (
                setting.key,
                sources.get(setting.key).copied().unwrap_or(Source::Default),
            )
        });
        Ok(Resolved {
            name: self.name.clone(),
            values: to_profile(&keys)?,
            sources: sources.collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_a_setting_and_every_built_in_profile_opens() {
        let keys = json!(Profile::default());
        assert!(
            keys.as_object()
                .unwrap()
                .keys()
                .eq(SETTINGS.iter().map(|setting| setting.key))
        );
        for (names, _) in BUILT_IN {
            let opened = names.iter().map(|name| {
                ProfileChoice::named(name)
                    .unwrap()
                    .resolve(&ProfileKeys::new())
                    .unwrap()
            });
            assert!(
                opened
                    .into_iter()
                    .all(|profile| profile.name.as_deref() == Some(names[0])
                        && profile.values != Profile::default())
            );
        }
    }
}
