//! The ops that models are written in.
//!
//! Each op in `ops` has a plain Burn version, which runs on any device and is the reference, and a
//! CubeCL one in `gpu`. The large ones also have a tuned CPU version in `cpu`. All take tokens as rows, `[tokens, width]`, and compute in `f32`, except
//! that the CPU multiplies by quantized weights in 16-bit integers, and tensor cores by any in `bf16`.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod cpu;
mod device;
#[cfg(feature = "gpu")]
mod gpu;
mod ops;
mod timings;
mod tree;
mod twins;

pub use device::{DeviceError, DeviceName, MAX_GPU_VALUES, Requirement};
pub use fulmen_simd::Isa;
pub use ops::{
    Activation, DeltaInputs, KvRows, LowRank, Mask, Ops, Rotation, Weight, to_vec, try_to_vec,
};
pub use timings::{Timings, Totals, measure_peaks};
pub use tree::{Branch, TokenTree};
pub use twins::{Agreement, compare_kernels};
