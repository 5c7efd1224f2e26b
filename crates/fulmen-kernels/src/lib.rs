//! The ops that models are written in.
//!
//! Each op in `ops` has a plain Burn version, which runs on any device and is the reference, and a
//! tuned CPU version in `cpu`. All take tokens as rows, `[tokens, width]`, and compute in `f32`, except
//! that the CPU multiplies by quantized weights in 16-bit integers.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod cpu;
mod device;
mod ops;
mod timings;
mod tree;

pub use device::{DeviceError, DeviceName};
pub use fulmen_simd::Isa;
pub use ops::{Activation, DeltaInputs, LowRank, Mask, Ops, Rotation, Weight, to_vec};
pub use timings::{Timings, Totals, measure_peaks};
pub use tree::{Branch, TokenTree};
