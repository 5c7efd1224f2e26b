//! The table of serving settings, from which the command line makes its flags.

/// Describes one key of [`Profile`](super::Profile).
pub struct ProfileSetting {
    /// The key in profile files. The setting's flag is the key with hyphens.
    pub key: &'static str,
    /// The environment variable for the setting, if H2O's server has one.
    pub variable: Option<&'static str>,
    /// What the flag's help calls the value.
    pub value_name: &'static str,
    /// The flag's help.
    pub help: &'static str,
}

/// Every setting, in the order of the fields of [`Profile`](super::Profile).
pub const SETTINGS: [ProfileSetting; 27] = [
    ProfileSetting {
        key: "attention_mode",
        variable: None,
        value_name: "MODE",
        help: "one-way or two-way, for requests that name none",
    },
    ProfileSetting {
        key: "context",
        variable: Some("MAX_LEN"),
        value_name: "TOKENS",
        help: "The most tokens in a prompt",
    },
    ProfileSetting {
        key: "two_way_window",
        variable: Some("TWO_WAY_WINDOW"),
        value_name: "TOKENS",
        help: "A longer record is read one-way",
    },
    ProfileSetting {
        key: "max_total_tokens",
        variable: Some("SHIM_AUTO_MAX_TOTAL_TOKENS"),
        value_name: "TOKENS",
        help: "A request whose prompts add up to more is read one-way",
    },
    ProfileSetting {
        key: "selector",
        variable: Some("SHIM_SELECTOR"),
        value_name: "NAME",
        help: "What becomes of a long record: bm25, headtail, or none to refuse it",
    },
    ProfileSetting {
        key: "max_state_tokens",
        variable: Some("SHIM_MAX_STATE_TOKENS"),
        value_name: "TOKENS",
        help: "A record is long if it has more",
    },
    ProfileSetting {
        key: "orders",
        variable: Some("SHIM_READOUT_ORDERS"),
        value_name: "COUNT",
        help: "Read choices with their options reversed too: 1 never, 2 always, auto if unsure",
    },
    ProfileSetting {
        key: "orders_gate",
        variable: Some("SHIM_READOUT_GATE"),
        value_name: "NAME",
        help: "What unsure means for auto: cutoff or margin",
    },
    ProfileSetting {
        key: "orders_cutoff",
        variable: Some("SHIM_READOUT_CUTOFF_CHOICE"),
        value_name: "P",
        help: "Unsure: the top probability is under this",
    },
    ProfileSetting {
        key: "orders_margin",
        variable: Some("SHIM_READOUT_MARGIN"),
        value_name: "P",
        help: "Unsure: the top two probabilities are closer than this",
    },
    ProfileSetting {
        key: "reread_below",
        variable: Some("SHIM_REREAD_BELOW"),
        value_name: "P",
        help: "Read an answer again if its top probability is under this",
    },
    ProfileSetting {
        key: "reread_layout",
        variable: Some("SHIM_REREAD_LAYOUT"),
        value_name: "NAME",
        help: "header (the 31B's) or twice (the 4B's)",
    },
    ProfileSetting {
        key: "reread_combine",
        variable: Some("SHIM_REREAD_COMBINE"),
        value_name: "NAME",
        help: "avg, or weighted for two thirds of the first read",
    },
    ProfileSetting {
        key: "reread_max_tokens",
        variable: Some("SHIM_REREAD_MAX_TOKENS"),
        value_name: "TOKENS",
        help: "A longer request is not read again",
    },
    ProfileSetting {
        key: "temperature",
        variable: Some("SHIM_TEMPERATURE"),
        value_name: "T",
        help: "For every type, instead of the calibration's",
    },
    ProfileSetting {
        key: "temperature_choice",
        variable: Some("SHIM_TEMPERATURE_CHOICE"),
        value_name: "T",
        help: "For choice questions",
    },
    ProfileSetting {
        key: "temperature_noul",
        variable: Some("SHIM_TEMPERATURE_NOUL"),
        value_name: "T",
        help: "For yes/no questions",
    },
    ProfileSetting {
        key: "temperature_score",
        variable: Some("SHIM_TEMPERATURE_SCORE"),
        value_name: "T",
        help: "For score questions",
    },
    ProfileSetting {
        key: "noul_floor",
        variable: Some("SHIM_NOUL_FLOOR"),
        value_name: "P",
        help: "The least sureness that a yes/no answer reports; 0 is off",
    },
    ProfileSetting {
        key: "max_images",
        variable: Some("MAX_IMAGES"),
        value_name: "COUNT",
        help: "The most images in a request; 0 is text only",
    },
    ProfileSetting {
        key: "image_tokens",
        variable: None,
        value_name: "TOKENS",
        help: "The most tokens for one image; 0 is the model's own",
    },
    ProfileSetting {
        key: "max_pixels",
        variable: None,
        value_name: "PIXELS",
        help: "The same as an area",
    },
    ProfileSetting {
        key: "image_temperature",
        variable: Some("SHIM_IMAGE_TEMPERATURE"),
        value_name: "T",
        help: "For every question of a request with an image",
    },
    ProfileSetting {
        key: "image_orders",
        variable: Some("SHIM_IMAGE_ORDERS"),
        value_name: "COUNT",
        help: "As --orders, for requests with an image",
    },
    ProfileSetting {
        key: "image_reread_tokens",
        variable: Some("SHIM_IMAGE_REREAD_BUDGET"),
        value_name: "TOKENS",
        help: "Read an unsure choice or score again with images this large; 0 is off",
    },
    ProfileSetting {
        key: "image_reread_below",
        variable: Some("SHIM_IMAGE_REREAD_BELOW"),
        value_name: "P",
        help: "Unsure: the top probability is under this",
    },
    ProfileSetting {
        key: "boxes",
        variable: Some("LIGHTNING_BOX_ENABLED"),
        value_name: "on|off",
        help: "Whether box questions are answered",
    },
];
