//! The macro that turns the table of training settings into code.

/// Expands to `Some(value)`, or to `None` if it is given no value.
macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

/// Generates `TrainingSettings`, its `Default`, and its methods `check_bounds` and `descriptions`
/// from entries such as:
///
/// ```text
/// /// The help, which is also the field's documentation.
/// rank: Option<usize> {
///     default: None,
///     when_unset: DEFAULT_RANK,    // Optional: what the help shows for a default of `None`.
///     bounds: OneTo(MAX_RANK),     // Optional.
///     value_name: "RANK",          // Left out for a `bool`, whose flag takes no value.
/// }
/// ```
///
/// A `#[serde(...)]` attribute may follow the help. The type must implement `SettingValue`.
macro_rules! declare_training_settings {
    ($(
        $(#[doc = $help:literal])+
        $(#[serde($($serde_options:tt)+)])?
        $key:ident: $value_type:ty {
            default: $default:expr,
            $(when_unset: $when_unset:expr,)?
            $(bounds: $bounds:expr,)?
            $(value_name: $value_name:literal,)?
        }
    )+) => {
        /// The hyperparameters of a run. Where a value is `None`, its default depends on the
        /// method, the model or the data.
        #[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
        #[serde(default, deny_unknown_fields, expecting = "struct Settings")]
        pub struct TrainingSettings {
            $(
                $(#[doc = $help])+
                $(#[serde($($serde_options)+)])?
                pub $key: $value_type,
            )+
        }

        impl Default for TrainingSettings {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }

        impl TrainingSettings {
            /// Fails on the first setting that is outside its bounds.
            fn check_bounds(&self) -> Result<(), TrainingSettingsError> {
                $(
                    $(Bounded::check(&self.$key, stringify!($key), $bounds)?;)?
                )+
                Ok(())
            }

            /// Describes every setting, in the order of the fields.
            pub fn descriptions() -> Vec<TrainingSettingDescription> {
                let defaults = Self::default();
                vec![$(
                    TrainingSettingDescription {
                        key: stringify!($key),
                        syntax: <$value_type as SettingValue>::SYNTAX,
                        value_name: optional!($($value_name)?),
                        help: concat!($($help),+).trim_ascii(),
                        default: defaults.$key.help_text()
                            .or(optional!($($when_unset.to_string())?)),
                        set_from_text: |settings, text| settings.$key.set_from_text(text),
                    },
                )+]
            }
        }
    };
}

pub(super) use {declare_training_settings, optional};
