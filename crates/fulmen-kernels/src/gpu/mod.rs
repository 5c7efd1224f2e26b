//! CubeCL versions of the ops. None is compiled for a number of tokens, so a new length compiles nothing.
//!
//! A kernel takes every size as an argument. It never asks a buffer for its length, which describes the allocation
//! and not the tensor. A test holds all kernels to this.
#![allow(
    clippy::too_many_arguments,
    reason = "a kernel takes its buffers and sizes one by one"
)]
#![allow(
    clippy::manual_is_multiple_of,
    clippy::manual_div_ceil,
    reason = "kernels have no such methods"
)]

mod attention;
mod blocks;
mod bridge;
mod buffer;
mod convolution;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta_rule;
pub(crate) mod glue;
mod join;
mod kernel_times;
mod kv_cache;
mod linear;
mod matmul;
mod rows;
pub mod runtime;
mod sum;

pub(crate) use attention::{Tiles, attention};
pub(crate) use buffer::Buffer;
pub(crate) use convolution::conv_silu;
pub(crate) use delta_rule::{MAX_KEY_DIM, delta_rule};
pub(crate) use join::join;
pub(crate) use kv_cache::Reservation;
pub use linear::PackedWeight;
pub(crate) use linear::trained_linear;
pub(crate) use rows::{gated, rms_norm, rotary};
pub(crate) use sum::sum;
