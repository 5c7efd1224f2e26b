//! The table of serving settings. Each entry is the only declaration of its setting: it gives the
//! field of [`Profile`], the key in profile files, the flag and the environment variable.
//!
//! [`declare_profile`] explains the form of an entry. The temperatures and the floor have no
//! `bounds` here, because they are checked against the calibration's own ranges.

use super::bounds::{AtMost, Probability, SettingValueError};
use super::declare::{ProfileSetting, declare_profile};
use super::values::{OnOff, Orders, OrdersGate, RereadCombine, RereadLayout, Selector};
use crate::attention::AttentionMode;
use crate::limits::{MAX_IMAGE_TOKENS, MAX_IMAGES};

/// One of Qwen3.5's image tokens covers 32 by 32 pixels.
const MAX_IMAGE_PIXELS: usize = MAX_IMAGE_TOKENS * 32 * 32;

declare_profile! {
    /// The attention mode of requests that name none: one-way or two-way.
    attention_mode: AttentionMode {
        default: AttentionMode::Causal,
        value_name: "MODE",
        variable: None,
    }

    /// The most tokens in a prompt.
    context: usize {
        default: 0,
        value_name: "TOKENS",
        variable: Some("MAX_LEN"),
    }

    /// A record with more tokens than this is read one-way.
    two_way_window: usize {
        default: 0,
        value_name: "TOKENS",
        variable: Some("TWO_WAY_WINDOW"),
    }

    /// A request whose prompts add up to more tokens than this is read one-way.
    max_total_tokens: usize {
        default: 0,
        value_name: "TOKENS",
        variable: Some("SHIM_AUTO_MAX_TOTAL_TOKENS"),
    }

    /// What becomes of a long record: bm25, headtail, or none to refuse it.
    selector: Selector {
        default: Selector::None,
        value_name: "NAME",
        variable: Some("SHIM_SELECTOR"),
    }

    /// A record counts as long if it has more tokens than this.
    max_state_tokens: usize {
        default: 0,
        value_name: "TOKENS",
        variable: Some("SHIM_MAX_STATE_TOKENS"),
    }

    /// Read choices with their options reversed too: 1 never, 2 always, auto if unsure.
    orders: Orders {
        default: Orders::One,
        value_name: "COUNT",
        variable: Some("SHIM_READOUT_ORDERS"),
    }

    /// How auto decides that an answer is unsure: cutoff or margin.
    orders_gate: OrdersGate {
        default: OrdersGate::Cutoff,
        value_name: "NAME",
        variable: Some("SHIM_READOUT_GATE"),
    }

    /// With the cutoff gate, an answer is unsure if its top probability is under this.
    orders_cutoff: f64 {
        default: 0.8,
        bounds: Probability,
        value_name: "P",
        variable: Some("SHIM_READOUT_CUTOFF_CHOICE"),
    }

    /// With the margin gate, an answer is unsure if its top two probabilities are closer than this.
    orders_margin: f64 {
        default: 0.1,
        bounds: Probability,
        value_name: "P",
        variable: Some("SHIM_READOUT_MARGIN"),
    }

    /// Read an answer again if its top probability is under this.
    reread_below: f64 {
        default: 0.0,
        bounds: Probability,
        value_name: "P",
        variable: Some("SHIM_REREAD_BELOW"),
    }

    /// The prompt of a re-read: header (the 31B model's) or twice (the 4B model's).
    reread_layout: RereadLayout {
        default: RereadLayout::Header,
        value_name: "NAME",
        variable: Some("SHIM_REREAD_LAYOUT"),
    }

    /// How a re-read is merged: avg, or weighted to give the first read two thirds.
    reread_combine: RereadCombine {
        default: RereadCombine::Avg,
        value_name: "NAME",
        variable: Some("SHIM_REREAD_COMBINE"),
    }

    /// A request with more tokens than this is not read again.
    reread_max_tokens: usize {
        default: 2000,
        value_name: "TOKENS",
        variable: Some("SHIM_REREAD_MAX_TOKENS"),
    }

    /// The temperature of every question type, instead of the calibration's.
    temperature: Option<f64> {
        default: None,
        value_name: "T",
        variable: Some("SHIM_TEMPERATURE"),
    }

    /// The temperature of choice questions.
    temperature_choice: Option<f64> {
        default: None,
        value_name: "T",
        variable: Some("SHIM_TEMPERATURE_CHOICE"),
    }

    /// The temperature of yes/no questions.
    temperature_noul: Option<f64> {
        default: None,
        value_name: "T",
        variable: Some("SHIM_TEMPERATURE_NOUL"),
    }

    /// The temperature of score questions.
    temperature_score: Option<f64> {
        default: None,
        value_name: "T",
        variable: Some("SHIM_TEMPERATURE_SCORE"),
    }

    /// The lowest confidence that a yes/no answer reports; 0 is off.
    noul_floor: Option<f64> {
        default: None,
        value_name: "P",
        variable: Some("SHIM_NOUL_FLOOR"),
    }

    /// The most images in a request; 0 is text only.
    max_images: usize {
        default: 4,
        bounds: AtMost(MAX_IMAGES),
        value_name: "COUNT",
        variable: Some("MAX_IMAGES"),
    }

    /// The most tokens for one image; 0 is the model's own.
    image_tokens: usize {
        default: 0,
        bounds: AtMost(MAX_IMAGE_TOKENS),
        value_name: "TOKENS",
        variable: None,
    }

    /// The limit on one image, as an area instead of a number of tokens.
    max_pixels: usize {
        default: 0,
        bounds: AtMost(MAX_IMAGE_PIXELS),
        value_name: "PIXELS",
        variable: None,
    }

    /// The temperature of every question in a request with an image.
    image_temperature: Option<f64> {
        default: None,
        value_name: "T",
        variable: Some("SHIM_IMAGE_TEMPERATURE"),
    }

    /// The same as the orders setting, for requests with an image.
    image_orders: Option<Orders> {
        default: None,
        value_name: "COUNT",
        variable: Some("SHIM_IMAGE_ORDERS"),
    }

    /// Read an unsure choice or score again with images this large; 0 is off.
    image_reread_tokens: usize {
        default: 0,
        bounds: AtMost(MAX_IMAGE_TOKENS),
        value_name: "TOKENS",
        variable: Some("SHIM_IMAGE_REREAD_BUDGET"),
    }

    /// An answer about an image is unsure if its top probability is under this.
    image_reread_below: f64 {
        default: 0.8,
        bounds: Probability,
        value_name: "P",
        variable: Some("SHIM_IMAGE_REREAD_BELOW"),
    }

    /// Whether box questions are answered.
    boxes: Option<OnOff> {
        default: None,
        value_name: "on|off",
        variable: Some("LIGHTNING_BOX_ENABLED"),
    }
}
