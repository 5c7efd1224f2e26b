//! [`ConfigSection`] reads a JSON config, and notes which of its keys were asked for.

use std::cell::RefCell;
use std::rc::Rc;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::harmless::HARMLESS_CONFIG_KEYS;
use crate::config_error::ConfigError;

/// One object of a JSON config. A key's *name* is its path from the root, as in
/// `text_config.head_dim`.
#[derive(Clone)]
pub(crate) struct ConfigSection<'a> {
    /// What precedes each key in its name.
    prefix: String,
    /// An object, or null for a section that the config lacks.
    keys: &'a Value,
    /// Whether each name is known, for all sections of the config that have been opened.
    is_known: Rc<RefCell<IndexMap<String, bool>>>,
}

impl<'a> ConfigSection<'a> {
    pub fn root(keys: &'a Value) -> Self {
        Self::open(String::new(), keys, Rc::default())
    }

    fn open(
        prefix: String,
        keys: &'a Value,
        is_known: Rc<RefCell<IndexMap<String, bool>>>,
    ) -> Self {
        let section = Self {
            prefix,
            keys,
            is_known,
        };
        for key in section.keys() {
            let name = section.name(key);
            section.is_known.borrow_mut().entry(name).or_insert(false);
        }
        section
    }

    /// The object under `key`, which is empty if the key is absent or null.
    pub fn section(&self, key: &str) -> Result<Self, ConfigError> {
        let keys = self.value(key);
        if !keys.is_object() && !keys.is_null() {
            return Err(ConfigError::NotAnObject {
                key: self.name(key),
            });
        }
        let prefix = format!("{}.", self.name(key));
        Ok(Self::open(prefix, keys, Rc::clone(&self.is_known)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let keys = self.keys.as_object().into_iter().flatten();
        keys.map(|(key, _)| key.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.keys().next().is_none()
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// The value of `key`, which is null if it is absent. The key is known from now on.
    pub fn value(&self, key: &str) -> &'a Value {
        self.is_known.borrow_mut().insert(self.name(key), true);
        &self.keys[key]
    }

    /// The value of `key`, unless it is absent or null.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ConfigError> {
        serde_json::from_value(self.value(key).clone()).map_err(|cause| ConfigError::WrongType {
            key: self.name(key),
            cause,
        })
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T, ConfigError> {
        self.optional(key)?.ok_or_else(|| ConfigError::MissingKey {
            key: self.name(key),
        })
    }

    /// A flag whose default is true. Python takes a null as false.
    pub fn is_true_or_absent(&self, key: &str) -> Result<bool, ConfigError> {
        let flag = self.optional(key)?;
        Ok(flag.unwrap_or(self.keys.get(key).is_none()))
    }

    /// Refuses any value of `key` but the one that Fulmen implements. The key may be absent.
    pub fn require(&self, key: &str, supported: impl Into<Value>) -> Result<(), ConfigError> {
        self.require_one_of(key, [supported])
    }

    /// Like [`require`](Self::require), for several values that mean the same.
    pub fn require_one_of<T: Into<Value>>(
        &self,
        key: &str,
        supported: impl IntoIterator<Item = T>,
    ) -> Result<(), ConfigError> {
        let supported: Vec<Value> = supported.into_iter().map(Into::into).collect();
        if supported.iter().any(|value| self.agrees_with(key, value)) {
            return Ok(());
        }
        Err(ConfigError::UnsupportedValue {
            key: self.name(key),
            found: self.value(key).to_string(),
            supported: supported.iter().map(Value::to_string).collect(),
        })
    }

    /// Like [`require`](Self::require), for a key whose other values turn on a `feature`.
    pub fn require_off(
        &self,
        key: &str,
        off: impl Into<Value>,
        feature: &'static str,
    ) -> Result<(), ConfigError> {
        if self.agrees_with(key, &off.into()) {
            return Ok(());
        }
        Err(ConfigError::UnsupportedFeature {
            key: self.name(key),
            found: self.value(key).to_string(),
            feature,
        })
    }

    fn agrees_with(&self, key: &str, supported: &Value) -> bool {
        let found = self.value(key);
        if found.is_null() {
            // Python takes a null as false, so null does not stand for a default that is true.
            return self.keys.get(key).is_none() || *supported != true;
        }
        // JSON's `1` and `1.0` are different values to serde, but the same number.
        found == supported || (found.is_number() && found.as_f64() == supported.as_f64())
    }

    /// Makes keys known that cannot change a logit.
    pub fn skip(&self, keys: &[&str]) {
        for key in keys {
            self.value(key);
        }
    }

    /// Skips what transformers may save in the config of any model or of any of its parts.
    pub fn skip_common_keys(&self) {
        for keys in HARMLESS_CONFIG_KEYS {
            self.skip(keys);
        }
    }

    /// The names that nothing has asked for, in all sections that have been opened.
    pub fn unknown_keys(&self) -> Vec<String> {
        let is_known = self.is_known.borrow();
        let unknown = is_known.iter().filter(|(_, is_known)| !**is_known);
        unknown.map(|(name, _)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_required_number_may_be_written_without_a_fraction() {
        let config = json!({"one": 1, "two": 2});
        let keys = ConfigSection::root(&config);
        assert!(keys.require("one", 1.0).is_ok());
        assert!(keys.require("two", 1.0).is_err());
    }

    #[test]
    fn null_stands_for_any_default_but_true() {
        let config = json!({"key": null});
        let keys = ConfigSection::root(&config);
        assert!(keys.require("key", false).is_ok());
        assert!(keys.require("key", true).is_err());
        assert!(keys.require("absent", true).is_ok());
    }

    #[test]
    fn a_key_is_unknown_until_it_is_asked_for() {
        let config = json!({"a": 1, "b": {"a": 2, "c": null}, "d": {"e": 3}});
        let keys = ConfigSection::root(&config);
        keys.section("b").unwrap().skip(&["a"]);
        assert_eq!(keys.unknown_keys(), ["a", "d", "b.c"]);
    }
}
