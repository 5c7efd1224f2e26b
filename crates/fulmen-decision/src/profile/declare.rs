//! The macro that turns the table of serving settings into code.

/// Describes one key of [`Profile`](super::Profile). The command line builds a flag from it.
pub struct ProfileSetting {
    /// The key in profile files. The setting's flag is the key with hyphens.
    pub key: &'static str,
    /// The environment variable for the setting, if H2O's server has one.
    pub variable: Option<&'static str>,
    /// What the flag's help calls the value.
    pub value_name: &'static str,
    /// The flag's help, which is the doc comment of the setting.
    pub help: &'static str,
}

/// Generates `Profile`, its `Default`, `Profile::check_bounds` and `SETTINGS` from entries such as:
///
/// ```text
/// /// The help, which is also the field's documentation.
/// max_images: usize {
///     default: 4,
///     bounds: AtMost(MAX_IMAGES),    // Optional.
///     value_name: "COUNT",
///     variable: Some("MAX_IMAGES"),
/// }
/// ```
macro_rules! declare_profile {
    ($(
        $(#[doc = $help:literal])+
        $key:ident: $value_type:ty {
            default: $default:expr,
            $(bounds: $bounds:expr,)?
            value_name: $value_name:literal,
            variable: $variable:expr,
        }
    )+) => {
        /// The settings of a server, which `docs/serving.md` explains. A limit of 0 is no limit.
        #[derive(Clone, Debug, serde::Deserialize, PartialEq, serde::Serialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Profile {
            $(
                $(#[doc = $help])+
                pub $key: $value_type,
            )+
        }

        impl Default for Profile {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }

        impl Profile {
            /// Fails on the first setting that is outside its bounds.
            pub(super) fn check_bounds(&self) -> Result<(), SettingValueError> {
                $(
                    $($bounds.check(self.$key)?;)?
                )+
                Ok(())
            }
        }

        /// Every setting, in the order of the fields of [`Profile`].
        pub const SETTINGS: &[ProfileSetting] = &[$(
            ProfileSetting {
                key: stringify!($key),
                variable: $variable,
                value_name: $value_name,
                help: concat!($($help),+).trim_ascii(),
            },
        )+];
    };
}

pub(super) use declare_profile;
