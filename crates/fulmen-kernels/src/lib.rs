//! The ops that models are written in.
//!
//! Each op in `ops` has a plain Burn version, which runs on any device and is the reference, and a
//! tuned CPU version in `cpu`. All take tokens as rows, `[tokens, width]`, and compute in `f32`.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod cpu;
mod device;
mod ops;
mod tree;

pub use cpu::Isa;
pub use device::{DeviceError, DeviceName};
pub use ops::{Activation, DeltaInputs, LowRank, Mask, Ops, Rotation, Weight, to_vec};
pub use tree::{Branch, TokenTree};
