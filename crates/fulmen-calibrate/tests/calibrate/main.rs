//! Tests of `fulmen-calibrate` as a library. They need no model, so they build without Burn.

mod questions;
mod simulation;
