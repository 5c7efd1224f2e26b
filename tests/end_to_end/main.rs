//! The `fulmen` binary and its crates against stored oracle results. `tests/oracles` made the fixtures.

mod bad_input;
mod calibration;
mod command_line;
mod compatibility;
mod contracts;
mod devices;
mod downloads;
mod fp8;
mod gates;
mod images;
mod layout;
mod manifests;
mod manual;
mod mixes;
mod models;
mod releases;
mod server;
mod support;
mod training;
mod vectors;
mod weights;
